//! The CSV file that `--schedule` writes, from which anyone can check a simulation's result.

use std::path::{Path, PathBuf};

use allot_sim::Start;
use anyhow::{Context, Result, ensure};

use crate::show::{join, spreadsheet_text};

pub struct Schedule<'a>(Option<&'a Path>);

impl<'a> Schedule<'a> {
    pub fn to(path: Option<&'a Path>, inputs: impl Iterator<Item = &'a PathBuf>) -> Result<Self> {
        if let Some(existing) = path.and_then(|path| path.canonicalize().ok()) {
            let mut inputs = inputs.filter_map(|input| input.canonicalize().ok());
            let is_an_input = inputs.any(|input| input == existing);
            ensure!(!is_an_input, "--schedule would write over {}", existing.display());
        }
        Ok(Self(path))
    }

    pub fn write(self, starts: &[Start]) -> Result<()> {
        let Some(path) = self.0 else { return Ok(()) };
        let write = || {
            let mut file = csv::Writer::from_path(path)?;
            file.write_record(["job", "start_s", "nodes", "gpus"])?;
            for Start { job, time, node, gpus } in starts {
                let time = time.map(|time| (time.0 as f64 / 1e3).to_string()).unwrap_or_default();
                let node = spreadsheet_text(node.as_deref().unwrap_or_default());
                file.write_record([&*spreadsheet_text(job), &time, &node, &join(gpus, " ")])?;
            }
            anyhow::Ok(file.flush()?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

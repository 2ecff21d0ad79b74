//! Finds the script of a job with a `workdir`, so that the script can be shipped as it is at submission.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use allot_model::{Launch, SCRIPT_FOLDER, inner_path, script_position};

/// A larger file is a program with its data appended, and not something that people edit.
const LARGEST_SCRIPT: u64 = 8 << 20;

/// The first line of a file, or the start of that line.
pub fn first_line(path: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(path)?.take(256).read_to_end(&mut start)?;
    Ok(start.split(|byte| *byte == b'\n').next().unwrap_or_default().to_vec())
}

/// Returns the script's path on this machine, and the name of the input that carries it. A script that is not
/// here, or is installed outside the `workdir`, belongs to the node.
pub fn find(launch: &Launch) -> Option<(PathBuf, String)> {
    let workdir = Path::new(launch.workdir.as_ref()?);
    if launch.inputs.iter().any(|input| Path::new(&input.name).starts_with(SCRIPT_FOLDER)) {
        return None;
    }
    let local = |word: &str| {
        let path = workdir.join(word);
        let is_small_file =
            path.metadata().is_ok_and(|found| found.is_file() && found.len() <= LARGEST_SCRIPT);
        let line = (is_small_file && path.starts_with(workdir)).then(|| first_line(&path).ok())??;
        Some((path, line))
    };
    let is_script = |word: &str| local(word).is_some_and(|(_, line)| line.starts_with(b"#!"));
    let at = script_position(&launch.command, is_script)?;
    let (path, _) = local(&launch.command[at])?;
    let name = path.file_name()?.to_str()?;
    // The agent takes the first argument with this file name for the script.
    let first = launch.command.iter().position(|word| Path::new(word).file_name() == path.file_name());
    let input = inner_path("", &format!("{SCRIPT_FOLDER}/{name}")).ok().filter(|_| first == Some(at))?;
    Some((path, input))
}

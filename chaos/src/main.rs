//! Runs a real cluster through faults, and checks what its clients and tasks saw. See `docs/chaos.md`.

mod check;
mod history;
mod launch;
mod nemesis;
mod options;
mod progress;
mod rig;
mod run;
mod task;
mod timeline;
mod workload;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::history::History;
use crate::options::{Options, Role};
use crate::progress::note;

fn main() -> ExitCode {
    let options = Options::parse();
    let passed = match (&options.role, &options.check) {
        (Some(Role::Task(task)), _) => task.run().map(|()| true),
        (Some(Role::Drive { settings }), _) => run::drive(settings).map(|()| true),
        (None, Some(folder)) => check_history(folder),
        (None, None) => launch::launch(&options).and_then(|folder| check_history(&folder)),
    };
    match passed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            note(format_args!("error: {error:#}"));
            ExitCode::from(2)
        }
    }
}

/// Checks the history in `folder`, draws its timeline, prints the verdict, and returns whether it passed.
fn check_history(folder: &Path) -> Result<bool> {
    let history = History::load(folder)?;
    let violations = check::check(&history);
    let page = folder.join("timeline.svg");
    std::fs::write(&page, timeline::draw(&history, &violations)?).context("cannot write the timeline")?;

    let mut out = std::io::stdout().lock();
    writeln!(out, "{}", history.summary())?;
    if !history.setup.left_out.is_empty() {
        writeln!(out, "Left out: {}", history.setup.left_out.join("; "))?;
    }
    for same in violations.chunk_by(|a, b| a.property == b.property) {
        writeln!(out, "VIOLATED {} times: {}", same.len(), same[0].property)?;
        for violation in same.iter().take(5) {
            writeln!(out, "  {:7.2}s  {}", history.seconds(violation.at), violation.evidence)?;
        }
    }
    let verdict = if violations.is_empty() { "No violation" } else { "FAILED" };
    writeln!(out, "{verdict}. The timeline is {}", page.display())?;
    Ok(violations.is_empty())
}

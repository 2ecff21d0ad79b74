//! Joins this program's input, output and signals to processes in running tasks.

mod job_input;
mod job_terminal;
mod output;
mod steps;
mod targets;

use std::collections::BTreeMap;
use std::time::Duration;

use allot_api::{Step, StepEnd};
use allot_stdio::Terminal;
use anyhow::Result;
pub use job_input::JobInput;
pub use job_terminal::run_on_terminal;
pub use steps::{Streams, exec};
pub use targets::{describe, first_of, keep_own_gang, running_tasks};
use tokio::select;

/// The exit code when a session ends before its command does, as with ssh.
const DISCONNECTED_CODE: u8 = 255;
/// How long the node may take, once a process has ended, to say how much input it read.
const LAST_INPUT_TIMEOUT: Duration = Duration::from_secs(10);

/// The variables that describe the user's terminal to a remote program.
pub fn terminal_variables() -> BTreeMap<String, String> {
    let own =
        ["TERM", "COLORTERM"].into_iter().filter_map(|name| Some((name.into(), std::env::var(name).ok()?)));
    [("TERM".into(), "xterm".into())].into_iter().chain(own).collect()
}

/// Runs a session on the step's terminal, and returns how the step ended, or `None` if the user disconnected.
async fn interact(step: Step) -> Result<Option<StepEnd>> {
    let Step { input, output, control } = step;
    let terminal = Terminal::open()?;
    select! {
        ends = output::print(vec![(control.attempt(), output)], None) => Ok(ends?.pop().map(|(_, end)| end)),
        left = terminal.drive(input, &control) => Ok(left.map(|()| None)?),
    }
}

//! Replays real workloads through the production policy. The policy sees a task only once it has arrived.

mod openb;
mod swf;

use allot_model::file::{GroupDraft, JobDraft, ParseError};
use allot_model::{Invalid, JobSpec};

pub use openb::{Nodes, PackingReport, Tasks, pack};
pub use swf::{Log, LogReport};

/// A job of one task, whose request and time limit the caller fills in.
fn plain_job() -> Result<JobSpec, Invalid> {
    let common = GroupDraft { command: Some(vec!["job".into()]), ..GroupDraft::default() };
    JobDraft { common, ..JobDraft::default() }.resolve()
}

fn parse_error(line: usize, message: impl ToString) -> ParseError {
    ParseError { line: Some(line), message: message.to_string() }
}

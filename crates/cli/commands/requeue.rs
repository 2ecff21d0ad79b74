use std::process::ExitCode;

use allot_model::{JobChange, JobRef, TaskChoice};
use anyhow::Result;

use super::changes::change_job;
use crate::connection::connect;
use crate::show::Format;

/// Stop a job's running tasks, and let them wait to run again
///
/// A requeue spends no retry, and checkpoints are saved. Once this command has returned, the tasks run again
/// however they exit, so a task may requeue itself. A gang is requeued whole.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot requeue 12
  allot requeue $ALLOT_JOB_ID --task $ALLOT_TASK_INDEX")]
pub struct Requeue {
    /// A job id or key
    job: JobRef,
    /// Only these tasks, such as 3, 3-5,9 or GROUP.3 (repeatable)
    #[arg(long = "task", short, value_name = "N")]
    tasks: Vec<TaskChoice>,
}

impl Requeue {
    pub async fn run(self, format: Format) -> Result<ExitCode> {
        change_job(&connect()?, &self.job, JobChange::Requeue(self.tasks), format).await?;
        Ok(ExitCode::SUCCESS)
    }
}

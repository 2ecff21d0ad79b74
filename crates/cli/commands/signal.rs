use std::process::ExitCode;

use allot_model::{JobRef, SignalTarget, TaskChoice};
use anyhow::Result;
use serde_json::json;

use crate::connection::connect;
use crate::session::{describe, running_tasks};
use crate::show::{Format, plural, print_error};

const FAILURES_SHOWN: usize = 10;

/// Send a signal to a job's running tasks
///
/// A task that the signal kills has failed. To stop tasks, use `allot cancel` or `allot requeue`.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot signal 12 USR1
  allot signal train QUIT --task 3 --to all")]
pub struct Signal {
    /// A job id or key
    job: JobRef,
    /// A name, such as USR1 or SIGTERM, or Linux's number
    signal: allot_model::Signal,
    /// Only these tasks, such as 3, 3-5,9 or GROUP.3
    #[arg(long, short, value_name = "N")]
    task: Option<TaskChoice>,
    /// Which processes get it: the task's first process, its steps, or all
    #[arg(long, value_name = "task|steps|all", default_value_t)]
    to: SignalTarget,
}

impl Signal {
    pub async fn run(self, format: Format) -> Result<ExitCode> {
        let client = connect()?;
        let tasks = running_tasks(&client, &self.job, self.task.as_ref()).await?;
        let results =
            client.steps().signal_tasks(tasks.iter().map(|task| task.id), self.signal, self.to).await;
        let (mut signalled, mut failures) = (Vec::new(), Vec::new());
        for (task, result) in tasks.iter().zip(results) {
            match result {
                Ok(()) => signalled.push(task),
                // The first tasks to get the signal may end the others, as in a gang.
                Err(error) => failures.push((task, error)),
            }
        }
        failures.retain(|(_, error)| {
            signalled.is_empty() || allot_stdio::unless_ended::<()>(Err(error.clone())).is_err()
        });
        let code = if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
        for (task, error) in failures.into_iter().take(FAILURES_SHOWN) {
            print_error(&anyhow::Error::from(error).context(describe(task)));
        }
        let Some(first) = signalled.first() else { return Ok(code) };
        let (id, signal) = (first.id.task.job, self.signal.to_string());
        let listed = signalled.iter().map(|task| json!({ "group": task.group, "index": task.id.task.index }));
        format.report(
            json!({ "id": id, "signal": signal, "tasks": Vec::from_iter(listed) }),
            format_args!("sent {signal} to {} of job {id}", plural(signalled.len() as u64, "task")),
        )?;
        Ok(code)
    }
}

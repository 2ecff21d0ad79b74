//! Gives the first process of a new job this program's terminal.

use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use allot_api::{Client, StepControl, TaskAttempt, TaskFilter};
use allot_model::{End, JobId};
use allot_stdio::{unless_ended, window_size};
use anyhow::Result;
use tokio::select;
use tokio::time::timeout;

use super::{DISCONNECTED_CODE, interact};
use crate::show::{PipeClosed, note, print_error};
use crate::signals::{PIPE_CLOSED_CODE, StopSignals};
use crate::watch::{self, Followed, ProgressMeter};

/// A user who disconnects because the cluster does not answer must get their shell back soon.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);

/// Runs a session on the terminal of the job's first task, and returns this command's exit code. If the session
/// ends first, the job is cancelled.
pub async fn run_on_terminal(client: &Client, job: JobId, signals: &mut StopSignals) -> ExitCode {
    let mut control = None;
    let ended = select! {
        ended = session(client, job, &mut control) => ended,
        code = signals.next() => Ok(Ended::Left(code)),
    };
    let ended = ended.unwrap_or_else(|error| {
        if error.is::<PipeClosed>() {
            return Ended::Left(PIPE_CLOSED_CODE.into());
        }
        print_error(&error);
        Ended::Left(DISCONNECTED_CODE.into())
    });
    if let Ended::Left(_) = ended {
        match timeout(LEAVE_TIMEOUT, client.cancel(&job.into(), None)).await {
            Ok(Ok(_)) => note!("cancelled job {job}"),
            _ => note!("job {job} may still be running; see `allot status {job}`"),
        }
    }
    // This hangs up the terminal, since an interactive shell ignores the cancellation's SIGTERM.
    if let Some(control) = control {
        control.close().await;
    }
    let (Ended::Finished(code) | Ended::Left(code)) = ended;
    code
}

#[derive(Clone, Copy)]
enum Ended {
    Finished(ExitCode),
    Left(ExitCode),
}

async fn session(client: &Client, job: JobId, control: &mut Option<StepControl>) -> Result<Ended> {
    let relay = client.steps();
    let (mut after, mut own_code) = (0, None);
    while let Some(attempt) = explain_until_placed(client, job, after).await? {
        after = attempt.id.number;
        watch::warn_of_unenforced_for(client, job).await;
        // The terminal stays in its usual mode until here, so that Ctrl-C cancels a job that is waiting.
        let Some(step) = unless_ended(relay.attach(attempt.id, Some(window_size())).await)? else { continue };
        *control = Some(step.control.clone());
        let Some(ended) = interact(step).await? else { return Ok(Ended::Left(DISCONNECTED_CODE.into())) };
        own_code = ended.end.exit_code().filter(|code| *code != 0);
    }
    let job = client.wait(job).await?;
    // The terminal's output is logged as standard output, so standard error has only what the node said.
    let failure = watch::report_failures(client, &job, true).await?;
    // The user's own process gives the code, also in a gang that would otherwise give 1.
    let own_code = own_code.filter(|code| failure.and_then(End::exit_code) == Some(*code));
    let code = own_code.unwrap_or_else(|| Followed { job, incomplete: false }.exit_code(failure));
    Ok(Ended::Finished(code.into()))
}

async fn explain_until_placed(client: &Client, job: JobId, after: u32) -> Result<Option<TaskAttempt>> {
    let meter = ProgressMeter::new(client, 1);
    let explaining = async {
        meter.update(&client.job(&job.into()).await?);
        Ok::<_, allot_api::Error>(())
    };
    let filter = TaskFilter::default();
    let mut placing = pin!(client.next_attempt(job, &filter, after));
    select! {
        attempt = &mut placing => Ok(attempt?),
        _ = explaining => Ok(placing.await?),
    }
}

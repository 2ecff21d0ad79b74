//! Finds the running attempts that a command is aimed at.

use std::time::Duration;

use allot_api::{Client, TaskAttempt, TaskFilter};
use allot_model::{JobRef, TaskChoice};
use anyhow::{Result, bail, ensure};
use tokio::time::{Instant, timeout_at};

use crate::show::{note, printable};

/// A command that follows `allot submit` at once must not fail because the job is still being placed.
const PLACEMENT_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns the attempts of the chosen tasks, which must all be running, or else of every running task. There is
/// at least one.
pub async fn running_tasks(
    client: &Client,
    job: &JobRef,
    choice: Option<&TaskChoice>,
) -> Result<Vec<TaskAttempt>> {
    let deadline = Instant::now() + PLACEMENT_TIMEOUT;
    if let Some(attempts) = find(client, job, choice).await? {
        return Ok(attempts);
    }
    let mut view = client.job(job).await?;
    while !view.state.is_finished() {
        if let Some(attempts) = find(client, job, choice).await? {
            return Ok(attempts);
        }
        if view.tasks.waiting == 0 {
            break;
        }
        let Ok(changed) = timeout_at(deadline, client.job_changed(&view)).await else { break };
        view = changed?;
    }
    let id = view.id;
    match choice {
        _ if view.state.is_finished() => bail!("job {id} has finished"),
        None => bail!("no task of job {id} is running; `allot why {id}` says why"),
        Some(choice) if choice.indexes.count() == 1 => {
            bail!("job {id} has no running task {choice}; see `allot tasks {id}`")
        }
        Some(choice) => {
            bail!("not all of the tasks {choice} of job {id} are running; see `allot tasks {id}`")
        }
    }
}

async fn find(
    client: &Client,
    job: &JobRef,
    choice: Option<&TaskChoice>,
) -> Result<Option<Vec<TaskAttempt>>> {
    let filter = choice.map_or_else(TaskFilter::default, |choice| TaskFilter {
        group: choice.group.as_deref().map(Into::into),
        index: (choice.indexes.count() == 1).then(|| choice.indexes.last()),
    });
    let mut attempts = client.attempts(job.clone(), &filter).await?;
    let Some(TaskChoice { indexes, .. }) = choice else {
        return Ok((!attempts.is_empty()).then_some(attempts));
    };
    attempts.retain(|attempt| indexes.contains(attempt.id.task.index));
    if let (Some(first), Some(last)) = (attempts.first(), attempts.last()) {
        ensure!(
            first.group == last.group,
            "name the task's group too, as in {}.{indexes}",
            printable(&first.group)
        );
    }
    Ok((attempts.len() == indexes.count() as usize).then_some(attempts))
}

/// Inside a sweep of gangs, keeps only the caller's gang. The job's other gangs run other points of the sweep.
pub fn keep_own_gang(attempts: &mut Vec<TaskAttempt>) {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let [job, group, index] = ["ALLOT_JOB_ID", "ALLOT_GROUP", "ALLOT_TASK_INDEX"].map(variable);
    let is_caller = |attempt: &&TaskAttempt| {
        let task = attempt.id.task;
        task.job.to_string() == job && attempt.group == group && task.index.to_string() == index
    };
    let gang =
        |it: &TaskAttempt| (it.id.task.group, it.rank.and_then(|rank| it.id.task.index.checked_sub(rank)));
    if !variable("ALLOT_GANG_INDEX").is_empty()
        && let Some(own) = attempts.iter().find(is_caller).map(gang)
    {
        attempts.retain(|attempt| gang(attempt) == own);
    }
}

/// Keeps only the first attempt, and says which it is unless that is obvious: the only one, or a gang's leader.
pub fn first_of(mut attempts: Vec<TaskAttempt>) -> Vec<TaskAttempt> {
    let is_one_gang = attempts.iter().zip(0..).all(|(attempt, rank)| attempt.rank == Some(rank));
    if let [first, _, ..] = &attempts[..]
        && !is_one_gang
    {
        note!(
            "using {}, the first of {} that are running; --task chooses another",
            describe(first),
            attempts.len()
        );
    }
    attempts.truncate(1);
    attempts
}

/// Names a task in a message, as `--task` would.
pub fn describe(attempt: &TaskAttempt) -> String {
    let task = attempt.id.task;
    let group = if task.group == 0 { String::new() } else { format!("{}.", attempt.group) };
    printable(&format!("task {group}{} of job {}", task.index, task.job))
}

use std::io::{IsTerminal, stderr, stdin};
use std::process::ExitCode;
use std::time::Duration;

use allot_api::Client;
use allot_model::{JobChange, JobFilter, JobRef, JobView, Progress, TaskChoice, parse_duration};
use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::changes;
use crate::connection::connect;
use crate::job_filters::JobFilters;
use crate::show::{self, Format, Row, Table, note, plural, printable};

const SHOWN_BEFORE_ASKING: usize = 20;

/// Cancel jobs or tasks: they get SIGTERM, and SIGKILL after a grace period
///
/// Filters select among the unfinished jobs that you may cancel. On a terminal, you are asked to confirm if
/// they select more than one.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot cancel 12 13
  allot cancel nightly --grace 0s
  allot cancel sweep --task 3,10-19
  allot cancel --name 'train-*' --state waiting")]
pub struct Cancel {
    /// Job ids or keys
    #[arg(value_name = "JOB", required_unless_present = "filters", conflicts_with = "filters")]
    jobs: Vec<JobRef>,
    /// Cancel only these tasks of one job, such as 3, 3-5,9 or GROUP.3 (repeatable)
    #[arg(long = "task", short, value_name = "N", conflicts_with = "filters")]
    tasks: Vec<TaskChoice>,
    /// The time between SIGTERM and SIGKILL [default: the job's grace period]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    filters: JobFilters,
}

impl Cancel {
    pub async fn run(self, format: Format) -> Result<ExitCode> {
        let client = connect()?;
        if !self.tasks.is_empty() {
            let [job] = &self.jobs[..] else { bail!("--task takes one job") };
            let change = JobChange::CancelTasks { tasks: self.tasks, grace: self.grace };
            return changes::change_job(&client, job, change, format).await.map(|_| ExitCode::SUCCESS);
        }
        let matched = if self.jobs.is_empty() {
            choose(&client, self.filters.into_filter()?, self.yes).await?
        } else {
            Vec::new()
        };
        let matched =
            matched.iter().map(|job| (job.id.into(), printable(&format!(" ({} of {})", job.name, job.user))));
        let mut results = Vec::new();
        let mut code = ExitCode::SUCCESS;
        for (job, detail) in self.jobs.into_iter().map(|job| (job, String::new())).chain(matched) {
            match show::unless_refused(client.cancel(&job, self.grace).await)? {
                Some(job) if format.json => {
                    results.push(json!({ "id": job.id, "already_finished": job.already_finished }));
                }
                Some(job) if job.already_finished => note!("job {} had already finished", job.id),
                Some(job) => note!("cancelled job {}{detail}", job.id),
                None => code = ExitCode::FAILURE,
            }
        }
        if format.json {
            show::json(&results)?;
        }
        Ok(code)
    }
}

async fn choose(client: &Client, mut filter: JobFilter, is_confirmed: bool) -> Result<Vec<JobView>> {
    ensure!(
        !filter.states.iter().any(|state| state.is_finished()),
        "only waiting and running jobs can be cancelled"
    );
    if filter.states.is_empty() {
        filter.states = vec![Progress::Waiting, Progress::Running];
    }
    let mut jobs = client.managed_jobs(filter).all().await?;
    if jobs.is_empty() {
        note!("no live job that you may cancel passes those filters");
    } else if jobs.len() > 1 && !is_confirmed && stdin().is_terminal() && stderr().is_terminal() {
        let table = Table::default().render(jobs.iter().take(SHOWN_BEFORE_ASKING).map(Row::cells));
        show::write_note(format!("{table}Cancel {}? [y/N] ", plural(jobs.len() as u64, "job")).as_bytes());
        let answer = stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was cancelled");
    }
    // Cancel the newest first. Otherwise the end of one job could start a later job that depends on it.
    jobs.reverse();
    Ok(jobs)
}

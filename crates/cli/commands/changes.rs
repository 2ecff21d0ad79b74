//! `retry`, `update`, `hold` and `release`.

use std::process::ExitCode;
use std::time::Duration;

use allot_api::Client;
use allot_model::{
    JobChange, JobChanged, JobRef, JobUpdate, QueuePath, Resource, TaskChoice, parse_amount, parse_duration,
};
use anyhow::Result;

use super::wait::wait_for;
use crate::connection::connect;
use crate::job_flags::parse_count;
use crate::show::{self, Format, note, printable};

/// Run a job's failed tasks again, and revive the jobs that waited for it
///
/// What succeeded is kept. In a job that was cancelled or reached its max_failures, all the rest runs.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot retry sweep --wait
  allot retry 12 --task 3,7 --memory 8Gi")]
pub struct Retry {
    /// An id or a key
    job: JobRef,
    /// Only these, such as 3, 3-5,9 or GROUP.3; a cancelled one runs again too (repeatable)
    #[arg(long = "task", short, value_name = "N")]
    tasks: Vec<TaskChoice>,
    /// For each task of their groups from now on
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_amount(&Resource::Memory, text))]
    memory: Option<u64>,
    /// The same
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    time_limit: Option<Duration>,
    /// Then do as `allot wait` does
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    format: Format,
}

/// Change a live job
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot update 12 --priority 10 --time-limit 4h
  allot update etl --group load --count 200")]
pub struct Update {
    /// An id or a key
    job: JobRef,
    /// Higher goes first within the queue
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Move it there, while none of its tasks runs
    #[arg(long, short)]
    queue: Option<QueuePath>,
    /// For each attempt, running ones too, from its start
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    time_limit: Option<Duration>,
    /// How many tasks; no fewer than have started
    #[arg(long, short = 'n', value_name = "N", value_parser = parse_count)]
    count: Option<u32>,
    /// The group whose count or time limit it is
    #[arg(long)]
    group: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Hold {
    /// Ids or keys
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<JobRef>,
    #[command(flatten)]
    format: Format,
}

pub(super) async fn make(
    client: &Client,
    job: &JobRef,
    change: JobChange,
    format: Format,
) -> Result<JobChanged> {
    let changed = tell(client, job, change).await?;
    if format.json {
        show::json(&changed)?;
    }
    Ok(changed)
}

async fn tell(client: &Client, job: &JobRef, change: JobChange) -> Result<JobChanged> {
    let changed = client.change_job(job, change.clone()).await?;
    note!("{}", printable(&change.describe(changed.job.id, changed.job.tasks)));
    changed.job.revived.iter().for_each(|job| note!("job {job} had given up, and waits again"));
    show::warn(&changed.warnings);
    Ok(changed.job)
}

impl Retry {
    pub async fn run(self) -> Result<ExitCode> {
        let client = connect()?;
        let change = JobChange::Retry { tasks: self.tasks, memory: self.memory, time_limit: self.time_limit };
        let changed = make(&client, &self.job, change, self.format).await?;
        if self.wait {
            wait_for(&client, &[changed.id.into()], Format { json: false }).await
        } else {
            Ok(ExitCode::SUCCESS)
        }
    }
}

impl Update {
    pub async fn run(self) -> Result<()> {
        let Self { job, priority, queue, time_limit, count, group, format } = self;
        let change =
            JobChange::Update(JobUpdate { priority, queue, time_limit, count, group: group.map(Into::into) });
        make(&connect()?, &job, change, format).await.map(drop)
    }
}

impl Hold {
    pub async fn run(self, is_held: bool) -> Result<ExitCode> {
        let client = connect()?;
        let mut results = Vec::new();
        for job in &self.jobs {
            match tell(&client, job, JobChange::Hold(is_held)).await {
                Ok(changed) => results.push(changed),
                Err(error) if matches!(error.downcast_ref(), Some(allot_api::Error::Refused { .. })) => {
                    show::complain(&error)
                }
                Err(error) => return Err(error),
            }
        }
        if self.format.json {
            show::json(&results)?;
        }
        Ok(u8::from(results.len() < self.jobs.len()).into())
    }
}

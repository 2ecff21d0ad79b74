use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;

use allot_api::Client;
use allot_model::{JobRef, JobView, Progress};
use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::connection::connect;
use crate::show::{self, Format, PipeClosed};
use crate::watch::{ProgressMeter, report_failures};

const CALLS_AT_ONCE: usize = 16;
const REDRAW_PERIOD: Duration = Duration::from_millis(100);

/// Wait for jobs to finish; the exit code is 0 only if all of them succeeded
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot wait 12 13 nightly
  allot wait $(allot submit etl.toml) && echo done")]
pub struct Wait {
    /// Job ids or keys
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<JobRef>,
}

impl Wait {
    pub async fn run(self, format: Format) -> Result<ExitCode> {
        wait_for(&connect()?, &self.jobs, format).await
    }
}

pub(super) async fn wait_for(client: &Client, jobs: &[JobRef], format: Format) -> Result<ExitCode> {
    // All the jobs are looked up first, so that a mistyped one is not reported hours later.
    let lookups = stream::iter(jobs).map(|job| client.job(job));
    let mut jobs: Vec<_> = lookups.buffered(CALLS_AT_ONCE).try_collect().await?;
    let mut seen = BTreeSet::new();
    jobs.retain(|job| seen.insert(job.id));

    let meter = ProgressMeter::new(client, jobs.iter().map(|job| u64::from(job.tasks.total())).sum());
    jobs.iter().for_each(|job| meter.update(job));
    let waits = stream::iter(jobs).map(|job| finish(client, job, &meter));
    let jobs: Vec<_> = waits.buffered(CALLS_AT_ONCE).try_collect().await?;
    drop(meter);

    if format.json {
        // A closed pipe is ignored, so that the exit code still says whether the jobs succeeded.
        show::json(&jobs).or_else(|error| error.downcast::<PipeClosed>().map(drop))?;
    }
    for job in &jobs {
        report_failures(client, job, true).await?;
    }
    Ok(u8::from(jobs.iter().any(|job| job.state != Progress::Succeeded)).into())
}

async fn finish(client: &Client, mut job: JobView, meter: &ProgressMeter) -> Result<JobView> {
    while !job.state.is_finished() {
        job = match (job.started_at, meter.has_bar()) {
            (None, _) => client.job_changed(&job).await?,
            (Some(_), false) => client.wait(job.id).await?,
            (Some(_), true) => {
                tokio::time::sleep(REDRAW_PERIOD).await;
                client.job_changed(&job).await?
            }
        };
        meter.update(&job);
    }
    Ok(job)
}

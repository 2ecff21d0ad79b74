use allot_model::{Overlap, Recurrence, ScheduleView};
use anyhow::Result;
use serde_json::json;

use crate::connection::connect;
use crate::job_flags::JobFlags;
use crate::show::{self, Cell, Format, Listing, Row, from_now, left, note, optional, right};
use crate::upload::Uploader;

/// Submit a job repeatedly on a cron schedule, or list the schedules
#[derive(clap::Args)]
#[command(
    visible_alias = "schedules",
    after_help = "Examples:
  allot schedule add nightly --cron '30 2 * * *' --time-zone Europe/Paris etl.toml
  allot schedule ls
  allot jobs --schedule nightly"
)]
pub struct Schedule {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a schedule, or replace your schedule of that name. Each run is a separate job
    #[command(override_usage = "allot schedule add NAME --cron WHEN [OPTIONS] (JOB.toml | -- CMD...)")]
    #[command(after_help = "Examples:
  allot schedule add report --cron '0 9 * * MON-FRI' --time-zone America/New_York -- ./report.sh
  allot schedule add sync --cron '*/5 * * * *' --overlap skip sync.toml")]
    Add {
        #[arg(value_name = "NAME")]
        schedule: String,
        /// A cron expression: an optional second, then minute, hour, day, month and weekday; or a name such
        /// as @daily
        #[arg(long, value_name = "WHEN")]
        cron: String,
        /// The time zone of the cron expression
        #[arg(long, value_name = "ZONE", default_value = "UTC")]
        time_zone: String,
        /// What to do if the previous run has not finished: start anyway, skip this run, wait for it, or
        /// cancel it
        #[arg(long, value_name = "allow|skip|wait|replace", default_value = "allow")]
        overlap: Overlap,
        #[command(flatten)]
        job: Box<JobFlags>,
    },
    /// List every user's schedules
    #[command(after_help = "Example:\n  allot schedule ls")]
    Ls,
    /// Remove a schedule. Jobs that it has already submitted continue
    #[command(after_help = "Example:\n  allot schedule rm nightly")]
    Rm {
        name: String,
        /// The schedule's owner, for admins [default: you]
        #[arg(long)]
        user: Option<String>,
    },
}

impl Schedule {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = connect()?;
        match self.action.unwrap_or(Action::Ls) {
            Action::Ls => {
                let if_empty = "no schedules; see `allot schedule add --help`";
                Listing::print_pages(client.schedules(), format, if_empty).await
            }
            Action::Add { schedule, cron, time_zone, overlap, job } => {
                let [name, cron, time_zone] = [schedule, cron, time_zone].map(Into::into);
                let recurrence = Recurrence { name, cron, time_zone, overlap };
                allot_scheduler::next_firing(&recurrence, Default::default()).and(recurrence.check())?;
                let mut uploader = Uploader::for_a_schedule();
                let spec = job.resolve(&mut uploader)?;
                uploader.upload_missing(&client, spec.blobs()).await?;
                let set = client.set_schedule(&recurrence, &spec).await?;
                show::warn(&set.warnings);
                note!("schedule {} first runs at {} ({})", recurrence.name, set.first, from_now(set.first));
                format.print(json!({ "name": recurrence.name, "next": set.first }), "")
            }
            Action::Rm { name, user } => {
                client.remove_schedule(&name, user.as_deref()).await?;
                note!("removed schedule {name}");
                format.print(json!({ "removed": name }), "")
            }
        }
    }
}

impl Row for ScheduleView {
    fn cells(&self) -> Vec<Cell> {
        let Recurrence { name, cron, time_zone, overlap } = &self.recurrence;
        vec![
            left("NAME", name),
            left("USER", &self.user),
            left("CRON", cron),
            left("TIME ZONE", time_zone),
            left("OVERLAP", overlap),
            right("NEXT", optional(self.next.map(from_now))),
            right("RUNS", self.runs),
            right("SKIPPED", self.skipped),
            right("LAST JOB", optional(self.last_job)),
            left("TROUBLE", optional(self.trouble.as_ref())),
        ]
    }
}

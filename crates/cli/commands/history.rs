use std::io::{IsTerminal, stdout};

use allot_model::{JobView, Period, Spent};
use anyhow::Result;
use serde::Serialize;

use super::dates::Dates;
use crate::connection::connect;
use crate::job_filters::JobFilters;
use crate::show::{
    Cell, CsvWriter, Field, Format, Listing, Record, Row, elapsed, left, note, optional, pairs, right,
};

/// How many jobs a person at a terminal sees, unless they ask for dates or for more.
const SHOWN_BY_DEFAULT: u32 = 50;

/// List finished jobs of any age, oldest first
///
/// The dates select jobs by when they finished. On a terminal, a table without dates has only the last 50 jobs.
/// With --json, each job is the object that `allot status --json` prints.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot history
  allot history --since 30d --label project=atlas --state failed
  allot history --since 2026-11-01 --until 2026-11-30 --csv > november.csv")]
pub struct History {
    #[command(flatten)]
    dates: Dates,
    /// List only the last N jobs
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    limit: Option<u32>,
    /// List every job, even on a terminal
    #[arg(long, short, conflicts_with = "limit")]
    all: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    filters: JobFilters,
}

impl History {
    pub async fn run(self, format: Format) -> Result<()> {
        let period = self.dates.period()?;
        let filter = self.filters.into_filter()?;
        let is_for_a_person = !self.csv && !format.json && stdout().is_terminal();
        let is_shortened = is_for_a_person && !self.all && period == Period::default();
        let client = connect()?;
        let mut output =
            if self.csv { Output::Csv(CsvWriter::default()) } else { Output::List(Listing::new(format)) };
        let Some(limit) = self.limit.or(is_shortened.then_some(SHOWN_BY_DEFAULT)) else {
            let mut pages = client.finished_jobs(filter, period);
            while let Some(page) = pages.next().await? {
                output.add(page)?;
            }
            return output.finish();
        };
        let jobs = client.last_finished_jobs(filter, period, limit).await?;
        let may_have_more = self.limit.is_none() && jobs.len() == limit as usize;
        output.add(jobs)?;
        output.finish()?;
        if may_have_more {
            note!("These are the last {limit}. For earlier jobs, add --since DATE or --all.");
        }
        Ok(())
    }
}

enum Output {
    Csv(CsvWriter<JobView>),
    List(Listing),
}

impl Output {
    fn add(&mut self, jobs: Vec<JobView>) -> Result<()> {
        match self {
            Self::Csv(writer) => writer.add(&jobs),
            Self::List(listing) => listing.add(&Vec::from_iter(jobs.into_iter().map(Finished))),
        }
    }

    fn finish(self) -> Result<()> {
        match self {
            Self::Csv(writer) => writer.finish(),
            Self::List(listing) => listing.finish("no finished job matches"),
        }
    }
}

/// A job, with the columns that matter once it has finished.
#[derive(Serialize)]
#[serde(transparent)]
struct Finished(JobView);

impl Row for Finished {
    fn cells(&self) -> Vec<Cell> {
        let Self(job) = self;
        vec![
            right("ID", job.id),
            left("NAME", &job.name),
            left("QUEUE", &job.queue),
            left("USER", &job.user),
            left("STATE", job.state).coloured_by(job.state),
            right("TASKS", job.tasks.total()),
            right("FAILED", job.tasks.failed).red_if(job.tasks.failed > 0),
            right("TIME", optional(elapsed(job))),
            left("FINISHED", optional(job.finished_at)),
            left("LABELS", pairs(&job.labels, ",")),
        ]
    }
}

impl Record for JobView {
    const TITLES: &[&str] = &[
        "id",
        "key",
        "name",
        "user",
        "queue",
        "labels",
        "state",
        "reason",
        "submitted_at",
        "started_at",
        "finished_at",
        "expires_at",
        "tasks",
        "succeeded",
        "failed",
        "cancelled",
        "preemptions",
        "run_time_us",
        "cpu_time_us",
        "peak_memory",
    ];

    fn fields(&self) -> Vec<Field> {
        let mut used = Spent::default();
        self.groups.iter().for_each(|group| used.add(group.used));
        vec![
            Field::plain(self.id),
            Field::text(optional(self.key.as_ref())),
            Field::text(&self.name),
            Field::text(&self.user),
            Field::text(&self.queue),
            Field::text(pairs(&self.labels, ",")),
            Field::plain(self.state),
            Field::text(optional(self.reason.as_ref())),
            Field::plain(self.submitted_at),
            Field::plain(optional(self.started_at)),
            Field::plain(optional(self.finished_at)),
            Field::plain(optional(self.expires_at)),
            Field::plain(self.tasks.total()),
            Field::plain(self.tasks.succeeded),
            Field::plain(self.tasks.failed),
            Field::plain(self.tasks.cancelled),
            Field::plain(self.preemptions),
            Field::plain(used.run_time_us),
            Field::plain(used.cpu_time_us),
            Field::plain(used.peak_memory),
        ]
    }
}

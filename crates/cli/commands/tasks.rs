use std::time::Duration;

use allot_model::{JobRef, Progress, TaskView};
use anyhow::Result;
use serde::Serialize;

use crate::connection::connect;
use crate::job_filters::state_parser;
use crate::show::{Cell, Format, Listing, Row, ago, left, now, optional, right, size, span, values};

/// List a job's tasks, with the times and measured usage of each one's latest attempt
///
/// MEMORY is what a running task uses now, and the peak of one that has ended.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot tasks 12
  allot tasks nightly --state failed --json | jq '.[].index'")]
pub struct Tasks {
    /// A job id or key
    job: JobRef,
    /// Only the tasks in this state
    #[arg(long, ignore_case = true, value_parser = state_parser())]
    state: Option<Progress>,
}

impl Tasks {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = connect()?;
        // Later calls use the id, because a key may pass to a newer job between pages.
        let job = client.job(&self.job).await?;
        let if_empty = format!("job {} has no {} tasks", job.id, self.state.map_or("", Progress::as_str));
        let mut pages = client.tasks(job.id, self.state);
        if job.groups.iter().all(|group| group.gang_size.is_none()) {
            return Listing::print_pages(pages, format, &if_empty).await;
        }
        let mut listing = Listing::new(format);
        while let Some(page) = pages.next().await? {
            listing.add(&Vec::from_iter(page.into_iter().map(WithRank)))?;
        }
        listing.finish(&if_empty)
    }
}

/// A task of a job that has gangs.
#[derive(Serialize)]
struct WithRank(TaskView);

impl Row for WithRank {
    fn cells(&self) -> Vec<Cell> {
        let mut cells = self.0.cells();
        cells.insert(2, right("RANK", optional(self.0.rank)));
        cells
    }
}

impl Row for TaskView {
    fn cells(&self) -> Vec<Cell> {
        let end = self.finished_at.or_else(|| (self.state == Progress::Running).then(now));
        let run_time = self.started_at.zip(end).map(|(start, end)| span(end.since(start)));
        vec![
            left("GROUP", &self.group),
            right("INDEX", self.index),
            left("STATE", self.state).coloured_by(self.state),
            right("ATTEMPT", optional((self.attempt > 0).then_some(self.attempt))),
            left("NODE", optional(self.node.as_ref())),
            right("STARTED", optional(self.started_at.map(ago))),
            right("TIME", optional(run_time)),
            right("CPU", optional(self.cpu_time_us.map(Duration::from_micros).map(span))),
            right("MEMORY", optional(self.peak_memory.or(self.memory).map(size))),
            left("RESULT", optional(self.end)),
            left("VALUES", values(&self.values, 200)),
        ]
    }
}

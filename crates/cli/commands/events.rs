use std::fmt::Display;

use allot_api::{Code, Error};
use allot_model::{EventView, JobRef};
use anyhow::Result;

use crate::connection::connect;
use crate::show::{self, Cell, Format, Listing, Row, Table, left, say};

/// Show the cluster's recent events
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot events
  allot events --job nightly -f
  allot events -f --json | jq 'select(.kind == \"node_lost\")'")]
pub struct Events {
    /// Only the events of the job with this id or key
    #[arg(long)]
    job: Option<JobRef>,
    /// How many of the newest events to show
    #[arg(long, short = 'n', value_name = "N", default_value_t = 2000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=2000))]
    limit: u32,
    /// Keep printing new events; with --json, print one object per line
    #[arg(long, short)]
    follow: bool,
}

impl Events {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = connect()?;
        let job = match &self.job {
            Some(job) => Some(client.job(job).await?.id),
            None => None,
        };
        let mut page = client.recent_events(job, self.limit).await?;
        if !self.follow {
            return Listing::print(&page.events, format, "no recent events");
        }
        let mut table = Table::default();
        if page.events.is_empty() && !format.json {
            show::write_stdout(table.render_heading(&cells("", "", "")).as_bytes())?;
        }
        loop {
            if format.json {
                page.events.iter().try_for_each(|event| say!("{}", serde_json::to_string(event)?))?;
            } else {
                show::write_stdout(table.render(page.events.iter().map(Row::cells)).as_bytes())?;
            }
            let seen = page.cursor;
            page = match client.events_after(job, seen).await {
                Err(Error::Refused { code: Code::OutOfRange, .. }) => {
                    show::warn(["some events may have been missed: the server no longer has them"]);
                    let mut page = client.recent_events(job, 0).await?;
                    page.events.retain(|event| event.cursor > seen);
                    page
                }
                other => other?,
            };
        }
    }
}

impl Row for EventView {
    fn cells(&self) -> Vec<Cell> {
        cells(self.time, &self.kind, &self.message)
    }
}

fn cells(time: impl Display, kind: &str, message: &str) -> Vec<Cell> {
    vec![left("TIME", time), left("KIND", kind), left("WHAT HAPPENED", message)]
}

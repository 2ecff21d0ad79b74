use allot_model::AuditEntry;
use anyhow::Result;

use super::dates::Dates;
use crate::connection::connect;
use crate::show::{Cell, CsvWriter, Field, Format, Listing, Record, Row, left, optional, pairs, right};

/// Show who changed what, oldest first; an admin sees everyone's actions, and a user their own
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot audit --since 7d
  allot audit --user ana --since 2026-11 --until 2026-11 --csv > ana.csv
  allot audit --json | jq '.[] | select(.action == \"token_created\")'")]
pub struct Audit {
    #[command(flatten)]
    dates: Dates,
    /// Only what this user did
    #[arg(long, short)]
    user: Option<String>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

impl Audit {
    pub async fn run(self, format: Format) -> Result<()> {
        let period = self.dates.period()?;
        let mut pages = connect()?.audit(self.user, period);
        if !self.csv {
            return Listing::print_pages(pages, format, "no entry of the audit log matches").await;
        }
        let mut writer = CsvWriter::default();
        while let Some(page) = pages.next().await? {
            writer.add(&page)?;
        }
        writer.finish()
    }
}

impl Row for AuditEntry {
    fn cells(&self) -> Vec<Cell> {
        vec![
            left("TIME", self.at),
            left("USER", &self.user),
            left("ACTION", &self.action),
            right("JOB", optional(self.job)),
            left("DETAILS", pairs(&self.details, ", ")),
        ]
    }
}

impl Record for AuditEntry {
    const TITLES: &[&str] = &["at", "user", "action", "job", "details"];

    fn fields(&self) -> Vec<Field> {
        vec![
            Field::plain(self.at),
            Field::text(&self.user),
            Field::text(&self.action),
            Field::plain(optional(self.job)),
            Field::text(pairs(&self.details, ",")),
        ]
    }
}

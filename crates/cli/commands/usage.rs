use std::time::Duration;

use allot_model::{Dimension, Timestamp, UsageReport, UsageRow, parse_duration};
use anyhow::Result;

use crate::connection::connect;
use crate::show::{self, Cell, Format, Listing, Row, left, note, optional, pairs, right, spreadsheet_text};

/// Show resource-hours and cost by queue, user and pool
///
/// Usage is what tasks requested, multiplied by how long they ran. It is kept for 400 days, even after the
/// jobs are deleted. A task's cost is its pool's `cost` per node-hour, multiplied by the largest fraction of
/// any of the node's resources that it requested.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot usage
  allot usage --since 30d --by user
  allot usage --since 30d --csv > usage.csv")]
pub struct Usage {
    /// How far back to go
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = parse_duration)]
    since: Duration,
    /// The dimensions to group by
    #[arg(long, value_name = "WHAT,...", value_delimiter = ',', default_value = "queue,user,pool")]
    by: Vec<Dimension>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

/// A row with its period. The requested period is rounded outwards, so an export must say what it covers.
#[derive(serde::Serialize)]
struct Dated {
    #[serde(flatten)]
    row: UsageRow,
    since: Timestamp,
    until: Timestamp,
}

impl Usage {
    pub async fn run(self, format: Format) -> Result<()> {
        let report = connect()?.usage(self.since, &self.by).await?;
        if self.csv {
            return show::write_stdout(&as_csv(&report)?);
        }
        if format.json {
            let UsageReport { since, until, rows } = report;
            return show::json(&Vec::from_iter(rows.into_iter().map(|row| Dated { row, since, until })));
        }
        if !report.rows.is_empty() {
            note!("From {} to {}", report.since, report.until);
        }
        Listing::print(&report.rows, format, "nothing has run in that time")
    }
}

fn as_csv(UsageReport { since, until, rows }: &UsageReport) -> Result<Vec<u8>> {
    let others = std::collections::BTreeSet::from_iter(rows.iter().flat_map(|row| row.other_hours.keys()));
    let fixed =
        ["queue", "user", "pool", "since", "until", "cpu_hours", "memory_gib_hours", "gpu_hours", "cost"];
    let mut file = csv::Writer::from_writer(Vec::new());
    let other_titles = others.iter().map(|name| format!("{name}_hours"));
    file.write_record(fixed.map(String::from).into_iter().chain(other_titles))?;
    for row in rows {
        let names =
            [row.queue.as_ref().map(|queue| queue.as_str()), row.user.as_deref(), row.pool.as_deref()];
        let mut record = Vec::from(names.map(|name| spreadsheet_text(name.unwrap_or_default()).into_owned()));
        record.extend([since, until].map(ToString::to_string));
        let other_hours = others.iter().map(|name| row.other_hours.get(*name).copied().unwrap_or(0.0));
        let figures = [row.cpu_hours, row.memory_gib_hours, row.gpu_hours, row.cost];
        record.extend(figures.into_iter().chain(other_hours).map(|figure| format!("{figure:.6}")));
        file.write_record(record)?;
    }
    Ok(file.into_inner()?)
}

impl Row for UsageRow {
    fn cells(&self) -> Vec<Cell> {
        let round = |figure: f64| format!("{figure:.*}", if 0.0 < figure && figure < 0.1 { 4 } else { 2 });
        vec![
            left("QUEUE", optional(self.queue.as_ref())),
            left("USER", optional(self.user.as_ref())),
            left("POOL", optional(self.pool.as_ref())),
            right("CPU HOURS", round(self.cpu_hours)),
            right("GiB HOURS", round(self.memory_gib_hours)),
            right("GPU HOURS", round(self.gpu_hours)),
            right("COST", round(self.cost)),
            left(
                "OTHER HOURS",
                pairs(self.other_hours.iter().map(|(name, hours)| (name, round(*hours))), ","),
            ),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_is_a_formula() {
        let row = UsageRow {
            user: Some("=1+1".into()),
            pool: Some("@a,b".into()),
            other_hours: [("tpu".into(), 2.0)].into(),
            ..UsageRow::default()
        };
        let report = UsageReport { since: Timestamp(0), until: Timestamp(1000), rows: vec![row] };
        let text = String::from_utf8(as_csv(&report).unwrap()).unwrap();
        let period = format!("{},{}", report.since, report.until);
        let end =
            format!(",tpu_hours\n,'=1+1,\"'@a,b\",{period},0.000000,0.000000,0.000000,0.000000,2.000000\n");
        assert!(text.ends_with(&end), "{text}");
    }
}

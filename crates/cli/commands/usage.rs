use std::collections::BTreeSet;

use allot_model::{Date, Grouping, QueuePath, Timestamp, UsageQuery, UsageReport, UsageRow, parse_label};
use anyhow::Result;

use crate::connection::connect;
use crate::job_filters::label_filter;
use crate::show::{self, Cell, Field, Format, Table, csv_rows, left, note, optional, pairs, right};

/// Show resource-hours and cost by queue, user, pool and label
///
/// Usage is what tasks requested, multiplied by how long they ran. A task's cost is its pool's `cost` per
/// node-hour, multiplied by the largest fraction of any of the node's resources that it requested.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot usage
  allot usage --since 30d --by user
  allot usage --since 2026-11-01 --until 2026-11-30 --by label:project --csv > november.csv")]
pub struct Usage {
    /// Start at this date, such as 2026-12-01, '2026-12-01 09:30' or 30d for that long ago; it is in UTC
    /// unless it has an offset [default: 7 days before the end]
    #[arg(long, value_name = "DATE")]
    since: Option<Date>,
    /// End at this date; a day or a month without a time is included whole [default: now]
    #[arg(long, value_name = "DATE")]
    until: Option<Date>,
    /// What to group by: any of queue, user, pool and label:KEY
    #[arg(long, value_name = "WHAT,...", value_delimiter = ',', default_value = "queue,user,pool")]
    by: Vec<Grouping>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Only this user's usage
    #[arg(long, short, help_heading = "Filters")]
    user: Option<String>,
    /// Only the usage of this queue and the queues below it
    #[arg(long, short, help_heading = "Filters")]
    queue: Option<QueuePath>,
    /// Only the usage in this pool
    #[arg(long, help_heading = "Filters")]
    pool: Option<String>,
    /// Only the usage of jobs with this label, as in project=atlas (repeatable)
    #[arg(long = "label", short, value_name = "K=V", value_parser = parse_label, help_heading = "Filters")]
    labels: Vec<(String, String)>,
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
        let Self { since, until, by, csv, user, queue, pool, labels } = self;
        let now = show::now();
        let labels = label_filter(labels)?;
        let query = UsageQuery { user, queue, pool, labels, ..UsageQuery::grouped(&by, since, until, now)? };
        let keys = query.by_labels.clone();
        let unfiltered = UsageQuery { since: query.since, by: query.by.clone(), ..UsageQuery::default() };
        let client = connect()?;
        // A plain span works at every cluster version, and is measured by the servers' clock.
        let report = if query == unfiltered && matches!(since, None | Some(Date::Ago(_))) {
            client.usage(now.since(query.since), &query.by).await?
        } else {
            client.usage_matching(query).await?
        };
        if csv {
            return show::write_stdout(&as_csv(&report, &keys)?);
        }
        let UsageReport { since, until, rows } = report;
        if format.json {
            return show::json(&Vec::from_iter(rows.into_iter().map(|row| Dated { row, since, until })));
        }
        if rows.is_empty() {
            note!("nothing has run in that time");
            return Ok(());
        }
        note!("From {since} to {until}");
        show::write_stdout(Table::default().render(rows.iter().map(|row| cells(row, &keys))).as_bytes())
    }
}

/// Each of the label `keys` gets a column. They follow the fixed columns, whose positions scripts rely on.
fn as_csv(UsageReport { since, until, rows }: &UsageReport, keys: &[String]) -> Result<Vec<u8>> {
    let others = BTreeSet::from_iter(rows.iter().flat_map(|row| row.other_hours.keys()));
    let fixed =
        ["queue", "user", "pool", "since", "until", "cpu_hours", "memory_gib_hours", "gpu_hours", "cost"];
    let mut heading = Vec::from(fixed.map(Field::plain));
    heading.extend(others.iter().map(|name| Field::text(format!("{name}_hours"))));
    heading.extend(keys.iter().map(|key| Field::text(format!("label:{key}"))));
    let record = |row: &UsageRow| {
        let names = [optional(row.queue.as_ref()), optional(row.user.as_ref()), optional(row.pool.as_ref())];
        let mut fields = Vec::from(names.map(Field::text));
        fields.extend([since, until].map(Field::plain));
        let other_hours = others.iter().map(|name| row.other_hours.get(*name).copied().unwrap_or(0.0));
        let figures = [row.cpu_hours, row.memory_gib_hours, row.gpu_hours, row.cost];
        fields.extend(figures.into_iter().chain(other_hours).map(|it| Field::plain(format!("{it:.6}"))));
        fields.extend(keys.iter().map(|key| Field::text(optional(row.labels.get(key)))));
        fields
    };
    csv_rows([heading].into_iter().chain(rows.iter().map(record)))
}

fn cells(row: &UsageRow, keys: &[String]) -> Vec<Cell> {
    let round = |figure: f64| format!("{figure:.*}", if 0.0 < figure && figure < 0.1 { 4 } else { 2 });
    let mut cells = vec![
        left("QUEUE", optional(row.queue.as_ref())),
        left("USER", optional(row.user.as_ref())),
        left("POOL", optional(row.pool.as_ref())),
    ];
    cells.extend(keys.iter().map(|key| left(key.to_uppercase(), optional(row.labels.get(key)))));
    cells.extend([
        right("CPU HOURS", round(row.cpu_hours)),
        right("GiB HOURS", round(row.memory_gib_hours)),
        right("GPU HOURS", round(row.gpu_hours)),
        right("COST", round(row.cost)),
        left("OTHER HOURS", pairs(row.other_hours.iter().map(|(name, hours)| (name, round(*hours))), ",")),
    ]);
    cells
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_is_a_formula() {
        let row = UsageRow {
            user: Some("=1+1".into()),
            pool: Some("@a,b".into()),
            labels: [("team".into(), "-2+3".into())].into(),
            other_hours: [("tpu".into(), 2.0)].into(),
            ..UsageRow::default()
        };
        let report = UsageReport { since: Timestamp(0), until: Timestamp(1000), rows: vec![row] };
        let text = String::from_utf8(as_csv(&report, &["team".into()]).unwrap()).unwrap();
        let period = format!("{},{}", report.since, report.until);
        let figures = "0.000000,0.000000,0.000000,0.000000,2.000000";
        let end = format!(",tpu_hours,label:team\n,'=1+1,\"'@a,b\",{period},{figures},'-2+3\n");
        assert!(text.ends_with(&end), "{text}");
    }
}

//! The output of `run --dry-run` and `submit --dry-run`.

use std::collections::VecDeque;

use allot_api::Client;
use allot_model::{JobSpec, List, Resources, Start};
use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::show::{self, Format, plural, printable, say};
use crate::upload::Uploader;

/// How many rows are shown from each end of a list. A row of units or of totals would be among them.
const ROWS_AT_EACH_END: usize = 2;
const LONGEST_VALUE: usize = 80;

/// Prints the resolved job. The result of the dry run is in comments, so the whole output is a valid job
/// file.
pub async fn print(client: &Client, spec: &JobSpec, uploader: &Uploader, format: Format) -> Result<()> {
    let (dry_run, spec) = client.rehearse_with_defaults(spec).await?;
    let mut total = Resources::ZERO;
    spec.groups.iter().for_each(|group| total.add_times(&group.request, group.count.into()));
    let lists = spec.groups.iter().filter_map(|group| Some((&group.name, group.sweep()?.list.as_ref()?)));
    let samples =
        Vec::from_iter(lists.map(|(group, list)| (group, list, first_and_last(uploader.rows(list)))));
    if format.json {
        let mut all = serde_json::to_value(&dry_run)?;
        all["spec"] = spec.to_file().into();
        all["tasks"] = spec.task_count().into();
        all["total"] = serde_json::to_value(&total)?;
        let rows = samples.iter().flat_map(|(group, list, rows)| {
            rows.iter().map(
                move |(number, row)| json!({ "group": group, "row": number, "values": by_name(list, row) }),
            )
        });
        all["rows"] = rows.collect();
        return show::json(&all);
    }
    say!("{}\n# Queue: {}", spec.to_file(), dry_run.queue)?;
    let asks = if spec.task_count() == 1 { "asks" } else { "ask" };
    let whole =
        if spec.groups.iter().any(|group| group.exclusive) { "whole nodes with at least " } else { "" };
    say!(
        "# It has {}, which {asks} for {whole}{} in all.",
        plural(spec.task_count(), "task"),
        total.rounded()
    )?;
    for (group, list, rows) in &samples {
        let of_group = if spec.groups.len() > 1 { format!(" of group {group}") } else { String::new() };
        say!("# The list{of_group} has {}.", plural(list.row_count(), "row"))?;
        for (number, row) in rows {
            let short = |value: &str| String::from_iter(value.chars().take(LONGEST_VALUE));
            let values = list.names.iter().zip(row).map(|(name, value)| format!("{name}={}", short(value)));
            say!("#   row {number}: {}", printable(&Vec::from_iter(values).join(" ")))?;
        }
    }
    match (dry_run.starts, dry_run.tasks_now) {
        (Start::Now, 0) => say!("# It would start now.")?,
        (Start::Now, tasks) => say!("# It would start now, with {}.", plural(tasks, "task"))?,
        (Start::Later, _) => say!("# It would start later:")?,
        (Start::Never, _) => say!("# It would never start, as things stand:")?,
    }
    let reasons =
        dry_run.reasons.iter().map(|reason| match reason.group.as_ref().filter(|_| spec.groups.len() > 1) {
            Some(group) => format!("group {group}: {}", reason.message),
            None => reason.message.clone(),
        });
    let lines = if dry_run.reasons.is_empty() { dry_run.warnings.clone() } else { reasons.collect() };
    lines.iter().try_for_each(|line| say!("#   {}", printable(line)))
}

/// Returns the rows at both ends, with their numbers from 1.
fn first_and_last<T>(rows: impl Iterator<Item = T>) -> VecDeque<(u64, T)> {
    let mut kept = VecDeque::new();
    for numbered in (1..).zip(rows) {
        if kept.len() == 2 * ROWS_AT_EACH_END {
            kept.remove(ROWS_AT_EACH_END);
        }
        kept.push_back(numbered);
    }
    kept
}

fn by_name(list: &List, row: &[&str]) -> Map<String, Value> {
    list.names.iter().cloned().zip(row.iter().copied().map(Value::from)).collect()
}

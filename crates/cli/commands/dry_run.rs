//! The output of `run --dry-run` and `submit --dry-run`.

use allot_api::Client;
use allot_model::{JobSpec, Resources, Start};
use anyhow::Result;

use crate::show::{self, Format, plural, printable, say};

/// Prints the resolved job. The result of the dry run is in comments, so the whole output is a valid job
/// file.
pub async fn print(client: &Client, spec: &JobSpec, format: Format) -> Result<()> {
    let dry_run = client.rehearse(spec).await?;
    let mut total = Resources::ZERO;
    spec.groups.iter().for_each(|group| total.add_times(&group.request, group.count.into()));
    if format.json {
        let mut all = serde_json::to_value(&dry_run)?;
        all["spec"] = spec.to_file().into();
        all["tasks"] = spec.task_count().into();
        all["total"] = serde_json::to_value(&total)?;
        return show::json(&all);
    }
    say!("{}\n# Queue: {}", spec.to_file(), dry_run.queue)?;
    say!("# It has {}, which ask for {} in all.", plural(spec.task_count(), "task"), total.rounded())?;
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

//! What `submit --dry-run` says.

use allot_api::Client;
use allot_model::{JobSpec, Resources, Start};
use anyhow::Result;

use crate::show::{self, Format, plural, printable, say};

/// The verdict is in comments, so that all of it is a job file.
pub(super) async fn rehearse(client: &Client, spec: &JobSpec, format: Format) -> Result<()> {
    let rehearsal = client.rehearse(spec).await?;
    let mut total = Resources::ZERO;
    spec.groups.iter().for_each(|group| total.add_times(&group.request, group.count.into()));
    if format.json {
        let mut all = serde_json::to_value(&rehearsal)?;
        all["spec"] = spec.to_file().into();
        all["tasks"] = spec.task_count().into();
        all["total"] = serde_json::to_value(&total)?;
        return show::json(&all);
    }
    say!("{}\n# Queue: {}", spec.to_file(), rehearsal.queue)?;
    say!("# It has {}, which ask for {} in all.", plural(spec.task_count(), "task"), total.rounded())?;
    match (rehearsal.starts, rehearsal.tasks_now) {
        (Start::Now, 0) => say!("# It would start now.")?,
        (Start::Now, tasks) => say!("# It would start now, with {}.", plural(tasks, "task"))?,
        (Start::Later, _) => say!("# It would start later:")?,
        (Start::Never, _) => say!("# It would never start, as things stand:")?,
    }
    let reasons = rehearsal.reasons.iter().map(|reason| {
        match reason.group.as_ref().filter(|_| spec.groups.len() > 1) {
            Some(group) => format!("group {group}: {}", reason.message),
            None => reason.message.clone(),
        }
    });
    let lines = if rehearsal.reasons.is_empty() { rehearsal.warnings.clone() } else { reasons.collect() };
    lines.iter().try_for_each(|line| say!("#   {}", printable(line)))
}

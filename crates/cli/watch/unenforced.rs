//! Tells a waiting user that their tasks run without limits.

use std::collections::BTreeSet;

use allot_api::Client;
use allot_model::{JobId, NodeView};

use crate::show::{self, plural};

/// Prints one line if any of the nodes cannot enforce a limit, and returns whether it did.
pub fn warn_of_unenforced<'a>(nodes: impl Iterator<Item = &'a NodeView>) -> bool {
    let nodes = Vec::from_iter(nodes.filter(|node| !node.unenforced.is_empty()));
    let Some(first) = nodes.first() else { return false };
    let limits = BTreeSet::from_iter(nodes.iter().flat_map(|node| &node.unenforced).map(|limit| &**limit));
    let others = match nodes.len() as u64 - 1 {
        0 => String::new(),
        count => format!(" and {}", plural(count, "other node")),
    };
    show::warn([format!(
        "limits are not enforced on {}{others} ({}), for lack of a cgroup",
        first.name,
        Vec::from_iter(limits).join(", ")
    )]);
    true
}

/// Does the same for the nodes of a job's first page of tasks. An error is left to the code that follows the job.
pub async fn warn_of_unenforced_for(client: &Client, job: JobId) -> bool {
    let Ok(Some(tasks)) = client.tasks(job, None).next().await else { return false };
    let names = BTreeSet::from_iter(tasks.into_iter().filter_map(|task| task.node));
    client.nodes_named(&names).await.is_ok_and(|nodes| warn_of_unenforced(nodes.iter()))
}

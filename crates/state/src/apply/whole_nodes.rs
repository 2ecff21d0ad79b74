//! Gives an `exclusive` group the size of node that the leader has chosen for it.

use allot_model::{Hardware, JobId, JobSpec};
use serde::{Deserialize, Serialize};

use super::Applier;
use crate::{Job, State};

/// The range of nodes that a group's tasks take whole. Each task is charged for `smallest`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupSize {
    pub job: JobId,
    pub group: u32,
    pub smallest: Hardware,
    pub largest: Hardware,
}

impl Applier<'_> {
    /// Skips a group that has a running or nominated task, since usage is counted from the request.
    pub(super) fn size_whole_nodes(&mut self, sizes: &[GroupSize]) {
        for of_job in sizes.chunk_by(|a, b| a.job == b.job) {
            let Some(job) = self.state.jobs.get(of_job[0].job).filter(|job| job.is_live()) else { continue };
            let mut spec = JobSpec::clone(&job.spec);
            for &GroupSize { group, smallest, largest, .. } in of_job {
                let request = smallest.resources();
                if self.state.may_size_whole_nodes(job, group)
                    && request.is_valid()
                    && request.check_node().is_ok()
                {
                    spec.groups[group as usize].set_node_size(smallest, largest);
                }
            }
            if spec != *job.spec {
                self.state.jobs.replace_spec(job.id, spec, |_, _| {});
            }
        }
    }
}

impl State {
    /// Whether the group takes whole nodes, and their size may change now.
    pub fn may_size_whole_nodes(&self, job: &Job, group: u32) -> bool {
        let Some(tasks) = job.groups.get(group as usize) else { return false };
        job.spec.groups[group as usize].exclusive
            && tasks.counts().running == 0
            && self.nodes.nominations_of(job.id).all(|(_, nomination)| nomination.group != group)
    }
}

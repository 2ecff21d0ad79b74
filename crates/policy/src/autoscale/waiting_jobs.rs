//! Which autoscaled pools have any waiting job that could use a new node.
//!
//! Sizing a pool reads every job. This lets it skip a pool, such as one of GPUs, for as long as the backlog is of
//! no use to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{Filter, JobId, Name};
use allot_state::{Job, NodeSpec, State};

use crate::feasibility::may_use;

#[derive(Default)]
pub(super) struct WaitingJobs {
    seen: Option<State>,
    /// Each autoscaled pool's `node`, and the jobs with waiting tasks that have a group which could run on it.
    pools: BTreeMap<Name, (NodeSpec, BTreeSet<JobId>)>,
}

impl WaitingJobs {
    /// Reads the jobs that have changed, or all of them if the settings of a pool or a queue have.
    pub(super) fn catch_up(&mut self, state: &State) {
        let seen = self.seen.replace(state.clone()).filter(|seen| has_same_settings(seen, state));
        let changed = match seen {
            Some(seen) => state.jobs().all().changed_since(seen.jobs().all()),
            None => {
                self.pools.clear();
                for (pool, scaling) in state.queues().rules().scaled() {
                    let node = NodeSpec::from_template(&scaling.node, Name::default(), pool.clone());
                    self.pools.insert(pool.clone(), (node, BTreeSet::new()));
                }
                state.jobs().live().map(|job| job.id).collect()
            }
        };
        for id in changed {
            let waiting = state.jobs().get(id).filter(|job| job.counts().waiting > 0);
            for (node, jobs) in self.pools.values_mut() {
                if waiting.is_some_and(|job| could_use(state, job, node)) {
                    jobs.insert(id);
                } else {
                    jobs.remove(&id);
                }
            }
        }
    }

    pub(super) fn has_any_for(&self, pool: &Name) -> bool {
        self.pools.get(pool).is_some_and(|(_, jobs)| !jobs.is_empty())
    }
}

/// A queue that was added or removed does not count, since its jobs have changed too.
fn has_same_settings(seen: &State, state: &State) -> bool {
    let (old, new) = (seen.queues(), state.queues());
    let mut changed = new.all().changed_since(old.all()).into_iter();
    Arc::ptr_eq(old.rules(), new.rules())
        && changed.all(|id| old.get(id).zip(new.get(id)).is_none_or(|(old, new)| old == new))
}

fn could_use(state: &State, job: &Job, node: &NodeSpec) -> bool {
    job.spec.groups.iter().zip(0..).any(|(spec, group)| {
        spec.asked().fits_in(&node.capacity)
            && may_use(state, job, group, &node.pool)
            && node.passes(&Filter { largest: None, ..state.filter(job, group) })
    })
}

//! What each queue, and each user in it, has running and waiting.

use std::sync::Arc;

use allot_model::{Name, QueueId, Resource, Resources, TaskCounts};

use super::{Queues, ancestors};
use crate::resource_usage::Entry;
use crate::{CompactMap, Job, ResourceUsage};

/// A user and a pool.
pub(crate) type Occupant = (Name, Name);

/// Sums over a queue's whole subtree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueTotals {
    /// One in which it has nothing is left out.
    pub pools: CompactMap<Name, ResourceUsage>,
    /// In a leaf, by user and pool.
    pub users: CompactMap<Occupant, ResourceUsage>,
    pub running: u64,
    pub waiting: u64,
    pub running_jobs: u64,
    pub waiting_jobs: u64,
}

impl Queues {
    /// `None` if it has no live job.
    pub fn totals(&self, id: QueueId) -> Option<&QueueTotals> {
        self.tallies.get(&id).map(Arc::as_ref)
    }

    pub fn pool_usage(&self, id: QueueId, pool: &str) -> Option<&ResourceUsage> {
        self.totals(id)?.pools.get(pool)
    }

    pub fn usage(&self, id: QueueId, pool: &str) -> Option<&Resources> {
        self.pool_usage(id, pool).map(|footprint| &footprint.live)
    }

    /// Moves a job's tasks in the tallies. `None` stands for a job that is not live.
    pub(crate) fn recount(&mut self, leaf: QueueId, before: Option<TaskCounts>, after: Option<TaskCounts>) {
        if before.is_none() {
            self.empty_since.remove(&leaf);
        }
        let parts = |counts: Option<TaskCounts>| {
            counts.map_or([0; 4], |counts| {
                [
                    counts.running.into(),
                    counts.waiting.into(),
                    (counts.running > 0).into(),
                    (counts.running == 0).into(),
                ]
            })
        };
        let (before, after): ([u64; 4], [u64; 4]) = (parts(before), parts(after));
        for queue in ancestors(&self.by_id, leaf) {
            let tally = Arc::make_mut(self.tallies.or_insert_with(queue.id, Arc::default));
            let sums =
                [&mut tally.running, &mut tally.waiting, &mut tally.running_jobs, &mut tally.waiting_jobs];
            for ((sum, before), after) in sums.into_iter().zip(before).zip(after) {
                *sum = (*sum + after).saturating_sub(before);
            }
            if tally.running_jobs + tally.waiting_jobs == 0 {
                self.tallies.remove(&queue.id);
            }
        }
    }

    pub(crate) fn book(&mut self, leaf: QueueId, occupant: &Occupant, entry: Entry, request: &Resources) {
        for queue in ancestors(&self.by_id, leaf) {
            let Some(tally) = self.tallies.get_mut(&queue.id).map(Arc::make_mut) else { continue };
            book(&mut tally.pools, &occupant.1, entry, request);
            if queue.id == leaf {
                let before = tally.users.len();
                book(&mut tally.users, occupant, entry, request);
                if tally.users.len() > before {
                    self.leaves_of.insert((occupant.clone(), leaf));
                } else if tally.users.len() < before {
                    self.leaves_of.remove(&(occupant.clone(), leaf));
                }
            }
        }
    }

    /// The first queue above the job whose `max` or `user_max` `amount` more would pass, on top of what `counted` makes of each footprint.
    pub(crate) fn cap_passed(
        &self,
        job: &Job,
        (pool, capacity): (&Name, &Resources),
        amount: &Resources,
        counted: impl Fn(&ResourceUsage) -> Resources,
    ) -> Option<QueueId> {
        let capacity = &*self.rules().largest(pool, capacity);
        let passes = |footprint: &dyn Fn() -> ResourceUsage, cap: &dyn Fn(&Resource) -> Option<u64>| {
            amount.iter().any(|(resource, more)| {
                cap(&resource)
                    .is_some_and(|cap| counted(&footprint()).get(&resource).saturating_add(more) > cap)
            })
        };
        let queue = self.ancestors(job.queue).find(|queue| {
            let settings = &queue.settings;
            let all = || self.pool_usage(queue.id, pool).cloned().unwrap_or_default();
            passes(&all, &|resource| settings.cap(pool, capacity, resource))
                || passes(&|| self.of_user(&job.user, pool, queue.id), &|resource| {
                    settings.user_cap(capacity, resource)
                })
        });
        queue.map(|queue| queue.id)
    }

    /// Summed over the subtree of `queue`.
    pub fn of_user(&self, user: &Name, pool: &Name, queue: QueueId) -> ResourceUsage {
        let occupant = (user.clone(), pool.clone());
        let key = |leaf| (occupant.clone(), QueueId(leaf));
        let mut sum = ResourceUsage::default();
        for (_, leaf) in self.leaves_of.range(key(0)..=key(u64::MAX)) {
            if self.ancestors(*leaf).any(|above| above.id == queue)
                && let Some(footprint) = self.totals(*leaf).and_then(|tally| tally.users.get(&occupant))
            {
                sum.add(footprint);
            }
        }
        sum
    }
}

/// Keeps no zeros, so that a rebuilt index equals one that was kept up.
fn book<K: Ord + Clone>(
    footprints: &mut CompactMap<K, ResourceUsage>,
    key: &K,
    entry: Entry,
    request: &Resources,
) {
    let footprint = footprints.or_default(key);
    footprint.book(entry, request);
    if footprint.is_empty() {
        footprints.remove(key);
    }
}

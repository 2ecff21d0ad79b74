//! Finds what has changed in the state, and has each pool read only that.

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_model::{JobId, Name, NodeId, QueueId};
use allot_state::{BudgetId, State};
use imbl::ordmap::DiffItem;

use super::Ledger;
use super::pool::Pool;
use crate::shares::{DemandDelta, LeafDemand};

const EMPTY_POOLS_KEPT: usize = 16;
/// An empty pool is kept until it has missed changes to this many jobs, or to more than are live. Catching up
/// would then cost as much as building it again.
const MISSED_JOBS_KEPT: usize = 64;

/// A pool that has lost its last node. It is kept so that its next node does not have to read every job.
pub(super) struct EmptyPool {
    pool: Pool,
    missed_jobs: BTreeSet<JobId>,
}

/// What differs between two states, or was changed by the last round's decisions.
struct Changes {
    jobs: Vec<JobId>,
    nodes: Vec<NodeId>,
    /// A node has become schedulable or ceased to be, or its spec has changed.
    has_node_event: bool,
    /// The users who have become some node's `only_user`, or no longer are.
    owners: Vec<Name>,
    /// The queues and users whose past usage has changed.
    charged: Vec<(QueueId, Option<Name>)>,
    /// `None` stands for every budget.
    budgets: Option<BTreeSet<BudgetId>>,
}

impl Changes {
    fn new(seen: &State, state: &State, mut jobs: Vec<JobId>, mut nodes: Vec<NodeId>) -> Self {
        jobs.extend(state.jobs().all().changed_since(seen.jobs().all()));
        nodes.extend(state.nodes().all().changed_since(seen.nodes().all()));
        sort_and_dedup(&mut jobs);
        sort_and_dedup(&mut nodes);
        let has_node_event = nodes.iter().any(|id| {
            let [old, new] =
                [seen, state].map(|state| state.nodes().get(*id).filter(|node| node.is_schedulable()));
            old.map(|node| Arc::as_ptr(&node.spec)) != new.map(|node| Arc::as_ptr(&node.spec))
        });
        let owners =
            seen.nodes().only_users().diff(state.nodes().only_users()).filter_map(|change| match change {
                DiffItem::Add(name, _) | DiffItem::Remove(name, _) => Some(name.clone()),
                DiffItem::Update { .. } => None,
            });
        // A step shows what no job's change does, such as a wall clock that has been set.
        let budgets = (state.usage_stepped_at() == seen.usage_stepped_at()).then(|| {
            let changed = jobs.iter().take_while(|_| state.has_budgets());
            let changed = changed.filter_map(|id| state.jobs().get(*id).or(seen.jobs().get(*id)));
            let accounts = BTreeSet::from_iter(changed.map(|job| (job.queue, &job.user)));
            // A queue that has been removed is found only in the older state.
            let queues =
                |leaf| if state.queues().get(leaf).is_some() { state.queues() } else { seen.queues() };
            accounts.into_iter().flat_map(|(leaf, user)| queues(leaf).budgets_of(leaf, user)).collect()
        });
        let charged = state.past_usage_changed_since(seen);
        Self { jobs, nodes, has_node_event, owners: owners.collect(), charged, budgets }
    }
}

impl Ledger {
    /// Catches up with `state`, and returns the changes in demand.
    pub fn sync(&mut self, state: &State) -> DemandDelta {
        let jobs = std::mem::take(&mut self.touched_jobs);
        let nodes = std::mem::take(&mut self.touched_nodes);
        let mut is_reset = true;
        if let Some(seen) = self.seen.replace(state.clone()) {
            let changes = Changes::new(&seen, state, jobs, nodes);
            let clocks = seen.queues().clocks().diff(state.queues().clocks());
            self.mark_clocks_dirty(clocks.map(|change| {
                let (DiffItem::Add(id, _) | DiffItem::Remove(id, _) | DiffItem::Update { new: (id, _), .. }) =
                    change;
                id.clone()
            }));
            if changes.has_node_event || changes.budgets.as_ref().is_none_or(|budgets| !budgets.is_empty()) {
                self.admitter.review_skipped();
            }
            is_reset = self.read_queues(&seen, state) || changes.has_node_event;
            self.read_pools(&seen, state, &changes);
            self.whole_nodes.read_nodes(&changes.nodes, is_reset, &seen, state);
            // A job that waits for admission is skipped until it has a size of node.
            if self.whole_nodes.read_jobs(changes.jobs.iter().copied(), state) {
                self.admitter = Default::default();
            }
        } else {
            self.whole_nodes.read_jobs(state.jobs().live().map(|job| job.id), state);
        }
        for (name, capacity) in state.nodes().pools() {
            if !self.pools.contains_key(name) {
                self.pools.insert(name.clone(), Pool::build(name, capacity, state, self.is_sizing));
                is_reset = true;
            }
        }
        if is_reset {
            self.mark_clocks_dirty(state.queues().clocks().keys().cloned());
        }
        let mut leaves = Vec::new();
        for (name, pool) in &mut self.pools {
            let demands = pool.take_demands(is_reset).into_iter();
            leaves.extend(demands.map(|(queue, demand)| LeafDemand { queue, pool: name.clone(), demand }));
        }
        DemandDelta { queues: state.queues().clone(), pools: state.nodes().pools().clone(), is_reset, leaves }
    }

    /// Drops every pool if the settings of a pool or a queue have changed. Returns whether the queue tree or its
    /// rules have changed at all.
    fn read_queues(&mut self, seen: &State, state: &State) -> bool {
        let (old, new) = (seen.queues().rules(), state.queues().rules());
        let mut changed = !Arc::ptr_eq(old, new);
        let mut is_outdated =
            changed && (old.pools != new.pools || old.closes_unnamed_pools != new.closes_unnamed_pools);
        for id in state.queues().all().changed_since(seen.queues().all()) {
            match (seen.queues().get(id), state.queues().get(id)) {
                (old, new) if old == new => continue,
                (None, _) => {}
                (_, Some(_)) => is_outdated = true,
                (_, None) => {
                    let empty = self.empty_pools.iter_mut().map(|empty| &mut empty.pool);
                    self.pools.values_mut().chain(empty).for_each(|pool| pool.accounts.retire(id));
                }
            }
            changed = true;
        }
        if is_outdated {
            self.pools.clear();
            self.empty_pools.clear();
        }
        if changed {
            self.admitter = Default::default();
        }
        changed
    }

    fn read_pools(&mut self, seen: &State, state: &State, changes: &Changes) {
        let capacities = state.nodes().pools();
        let emptied = self.pools.extract_if(.., |name, _| !capacities.contains_key(name));
        self.empty_pools.extend(emptied.map(|(_, mut pool)| {
            pool.accounts.budgets.suspend();
            EmptyPool { pool, missed_jobs: BTreeSet::new() }
        }));
        let empty = self.empty_pools.iter_mut().map(|empty| &mut empty.pool);
        for pool in self.pools.values_mut().chain(empty) {
            changes.nodes.iter().for_each(|id| pool.read_node(*id, state.nodes().get(*id)));
            changes.owners.iter().for_each(|name| pool.accounts.read_owner(name, state));
        }
        for pool in self.pools.values_mut() {
            pool.accounts.budgets.follow(state, changes.budgets.as_ref());
            catch_up(pool, changes.jobs.iter().copied(), seen, state, changes);
        }
        self.empty_pools.iter_mut().for_each(|empty| empty.missed_jobs.extend(&changes.jobs));
        for EmptyPool { mut pool, missed_jobs } in
            self.empty_pools.extract_if(.., |empty| capacities.contains_key(&empty.pool.name))
        {
            pool.accounts.budgets.follow(state, None);
            catch_up(&mut pool, missed_jobs.into_iter(), seen, state, changes);
            self.pools.insert(pool.name.clone(), pool);
        }
        let most_missed = state.jobs().live_count().max(MISSED_JOBS_KEPT);
        self.empty_pools.retain(|empty| empty.missed_jobs.len() <= most_missed);
        self.empty_pools.drain(..self.empty_pools.len().saturating_sub(EMPTY_POOLS_KEPT));
    }
}

/// Reads the rest of the changes into a pool that has nodes, and has read those.
fn catch_up(
    pool: &mut Pool,
    jobs: impl Iterator<Item = JobId>,
    seen: &State,
    state: &State,
    changes: &Changes,
) {
    if let Some(capacity) =
        state.nodes().pools().get(&pool.name).filter(|now| **now != pool.accounts.capacity)
    {
        pool.resize(capacity, state);
    }
    pool.accounts.read_past(state, seen, &changes.charged);
    let others = if changes.has_node_event { pool.jobs_that_depend_on_nodes() } else { Vec::new() };
    jobs.chain(others).for_each(|id| pool.read_job(id, state));
    pool.settle(state);
}

fn sort_and_dedup<T: Ord>(ids: &mut Vec<T>) {
    ids.sort_unstable();
    ids.dedup();
}

//! The accounts of one pool: what each queue, user and job uses, and what it has waiting.
//!
//! The tree runs from the root through queues to a leaf's users, their families, the lines of each family, and
//! the groups in each line.
//!
//! - `records` defines the accounts, and `lines` the lines and families, which it parks and stops.
//! - `update` keeps the accounts in step with the jobs, and `node_events` with the nodes.
//! - `ordering` and `comparison` rank the asks, with the past usage that `past` keeps. `fit_checks` finds asks
//!   that would give a misleading rank.
//! - `caps` checks the caps, and `charges` charges the budgets.

mod caps;
mod charges;
mod comparison;
mod fit_checks;
mod lines;
mod node_events;
mod ordering;
mod past;
mod records;
mod update;

use std::collections::BTreeSet;

use allot_model::{JobId, Name, QueueId, Resources, Timestamp};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::ask::{Ask, UserId};
use super::budgets::Budgets;
use super::shapes::Shapes;
use crate::bounds::Entitlement;
use crate::dominant_share::{Contention, Ratio};
use crate::nodes::GpuTasks;
use crate::shares::ShareAllocation;
use fit_checks::FitChecks;

pub(crate) use caps::Cap;
pub(crate) use lines::LineState;
pub(crate) use past::Rival;
pub(crate) use records::{JobAccount, QueueAccount, Usage, UserAccount};

#[derive(Default)]
pub(crate) struct Accounts {
    pub(crate) pool: Name,
    pub(crate) capacity: Resources,
    /// The capacity that users and jobs are scored against. It is in proportion to `capacity`, so they need no
    /// new scores when a node like the others comes or goes.
    scale: Resources,
    pub(crate) shapes: Shapes,
    pub(crate) budgets: Budgets,
    /// A queue's account is opened when the first job arrives below it.
    pub(crate) queues: FxHashMap<QueueId, QueueAccount>,
    pub(crate) users: Slab<UserAccount>,
    /// One user name has an account in each leaf that it uses.
    users_by_name: FxHashMap<Name, Vec<UserId>>,
    /// The users whose ranks depend on the capacity, because they have lines and a score that is not zero.
    contenders: BTreeSet<UserId>,
    /// The step of past usage that the accounts have read.
    past_read_at: Timestamp,
    pub(crate) jobs: FxHashMap<JobId, JobAccount>,
    /// The leaves whose demand may have changed.
    pub(crate) dirty_leaves: BTreeSet<QueueId>,
    /// The queues that have parked families, and whose usage has fallen or whose caps have changed.
    usage_fell: BTreeSet<QueueId>,
    retired: Vec<QueueId>,
    pub(crate) fit_checks: FitChecks,
    /// How many GPU tasks of each kind are running or waiting.
    pub(crate) gpu_tasks: GpuTasks,
}

impl Accounts {
    pub(crate) fn new(pool: Name, capacity: Resources) -> Self {
        Self { pool, scale: capacity.clone(), capacity, ..Self::default() }
    }

    /// The weighted dominant share that the queue would have among its siblings with this usage.
    pub(crate) fn weighted_share(
        &self,
        queue: &QueueAccount,
        usage: &Resources,
        request: &Resources,
    ) -> Ratio {
        let parent = queue.queue.parent.filter(|_| !queue.queue.leaf).and_then(|id| self.queues.get(&id));
        let uncontended = Contention::default();
        let contention = parent.map_or(&uncontended, |parent| &parent.contention);
        queue.for_weight(queue.dominant_share(contention, usage, request, &self.capacity))
    }

    /// Whether `leaf` is `queue` or lies below it.
    pub(crate) fn is_below(&self, leaf: QueueId, queue: QueueId) -> bool {
        self.queues[&leaf].path.contains(&queue)
    }

    pub(crate) fn leaf_of(&self, ask: Ask) -> QueueId {
        self.users[ask.line.user].leaf
    }

    /// The accounts of the queue, its parent, and so on up to the root.
    pub(crate) fn ancestors(&self, queue: QueueId) -> impl Iterator<Item = &QueueAccount> {
        std::iter::successors(self.queues.get(&queue), |account| self.queues.get(&account.queue.parent?))
    }

    pub(crate) fn set_shares(&mut self, allocation: ShareAllocation) {
        let mut reranked = Vec::new();
        for (queue, entitlement) in allocation.entitlements {
            if let Some(account) = self.queues.get_mut(&queue) {
                account.set_entitlement(entitlement);
                reranked.extend(account.past_role.is_below_half_life.then_some(queue));
            }
        }
        let parent = self.queues.get_mut(&allocation.parent);
        if let Some(parent) = parent.filter(|parent| parent.contention != allocation.contention) {
            parent.contention = allocation.contention;
            reranked.extend(&parent.subtrees);
        }
        self.reindex_queues(reranked);
    }

    /// Notes that a queue was removed. Its account stays until its last jobs have been read.
    pub(crate) fn retire(&mut self, queue: QueueId) {
        self.retired.push(queue);
    }

    pub(crate) fn close_retired(&mut self) {
        for id in std::mem::take(&mut self.retired) {
            self.dirty_leaves.remove(&id);
            self.set_request_kinds(id, BTreeSet::new());
            let parent = self.queues.remove(&id).and_then(|account| account.queue.parent);
            if let Some(parent) = parent.and_then(|parent| self.queues.get_mut(&parent)) {
                parent.subtrees.remove(&id);
            }
        }
    }

    /// Replaces the sets of resources that a leaf's waiting tasks request, in the leaf and in the queues
    /// above it.
    pub(crate) fn set_request_kinds(&mut self, leaf: QueueId, kinds: BTreeSet<Resources>) {
        let Some(account) = self.queues.get(&leaf).filter(|account| account.queue.leaf) else { return };
        if account.request_kinds.keys().eq(&kinds) {
            return;
        }
        let before: Vec<_> = account.request_kinds.keys().cloned().collect();
        for queue in account.path.clone() {
            let Some(account) = self.queues.get_mut(&queue) else { continue };
            kinds.iter().for_each(|kind| *account.request_kinds.entry(kind.clone()).or_default() += 1);
            account.request_kinds.retain(|kind, leaves| {
                *leaves -= u32::from(before.contains(kind));
                *leaves > 0
            });
        }
    }

    pub(crate) fn clear_entitlements(&mut self) {
        self.queues.values_mut().for_each(|account| account.set_entitlement(Entitlement::default()));
        let reranked = self.queues.values().filter(|account| account.past_role.is_below_half_life);
        self.reindex_queues(Vec::from_iter(reranked.map(|account| account.queue.id)));
    }
}

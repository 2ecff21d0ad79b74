//! The work of one parent queue in a scheduling round.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{Clock, ClusterRules, Name, QueueId, Resource, Resources};
use allot_state::{ClockId, Queue};

use super::fill::{self, Sibling};
use super::messages::{
    ByPool, ClockChanges, DemandDelta, LeafDemand, QueueStatus, ShareAllocation, StarvationInput,
};
use crate::bounds::{Entitlement, QueueLimits};
use crate::dominant_share::Contention;
use crate::starvation::Thresholds;

/// A parent queue and its children. It does the work of the children that are leaves, and says which of the
/// other children must be called. A subtree in which nothing changed is never called.
///
/// The calls in a round are [`Self::apply_delta`], [`Self::set_child_demand`] for each child that it
/// returned, [`Self::demand`], and later [`Self::divide`] and [`Self::check_starvation`].
#[derive(Default)]
pub struct Subtree {
    id: QueueId,
    children: BTreeMap<QueueId, Arc<Queue>>,
    rules: Arc<ClusterRules>,
    pools: BTreeMap<Name, PoolShares>,
    /// The child subtrees that have a change to handle in this round.
    dirty: BTreeSet<QueueId>,
}

/// The children's demands and shares in one pool.
#[derive(Default)]
struct PoolShares {
    capacity: Resources,
    limits: QueueLimits,
    /// The most that the parent's `user_max` lets its users have in total.
    ceiling: Option<Resources>,
    entitlement: Entitlement,
    /// The children that have demand, or had some when shares were last divided.
    active: BTreeMap<QueueId, Child>,
    changed: bool,
}

struct Child {
    queue: Arc<Queue>,
    limits: QueueLimits,
    demand: Resources,
    /// The entitlement as of when shares were last divided.
    entitlement: Entitlement,
}

impl Subtree {
    pub fn new(id: QueueId) -> Self {
        Self { id, ..Self::default() }
    }

    /// Whether `id` is a child that is itself a parent.
    pub fn has_subtree(&self, id: QueueId) -> bool {
        self.children.get(&id).is_some_and(|child| !child.leaf)
    }

    /// Records the demands of this queue's leaves, and returns the rest of the delta split by child subtree.
    pub fn apply_delta(&mut self, mut delta: DemandDelta) -> Vec<(QueueId, DemandDelta)> {
        let mut routed = BTreeMap::<QueueId, Vec<LeafDemand>>::new();
        if delta.is_reset {
            self.reset(&delta);
            let parents = self.children.values().filter(|child| !child.leaf);
            routed.extend(parents.map(|child| (child.id, Vec::new())));
        }
        for leaf in std::mem::take(&mut delta.leaves) {
            match delta.queues.ancestors(leaf.queue).find(|queue| queue.parent == Some(self.id)) {
                Some(child) if child.leaf => self.set_demand(child.id, &leaf.pool, leaf.demand),
                Some(child) => routed.entry(child.id).or_default().push(leaf),
                None if leaf.queue == self.id => {
                    self.pools.entry(leaf.pool).and_modify(|shares| shares.ceiling = Some(leaf.demand));
                }
                None => {}
            }
        }
        self.dirty.extend(routed.keys());
        routed.into_iter().map(|(child, leaves)| (child, DemandDelta { leaves, ..delta.clone() })).collect()
    }

    /// Records the demand of a child subtree.
    pub fn set_child_demand(&mut self, child: QueueId, demand: ByPool) {
        for (pool, demand) in demand {
            self.set_demand(child, &pool, demand);
        }
    }

    pub fn demand(&self) -> ByPool {
        self.pools.iter().map(|(pool, shares)| (pool.clone(), shares.demand())).collect()
    }

    /// Divides `share` among the children, adds the result to `out`, and returns the shares of the child
    /// subtrees that must divide theirs in turn.
    pub fn divide(&mut self, share: &ByPool, out: &mut Vec<ShareAllocation>) -> Vec<(QueueId, ByPool)> {
        for (pool, shares) in &mut self.pools {
            let demand = shares.demand();
            let mut share = share.get(pool).cloned().unwrap_or_default();
            share.lower_to(&demand);
            let entitlement = Entitlement { demand, share };
            if !std::mem::take(&mut shares.changed) && entitlement == shares.entitlement {
                continue;
            }
            shares.entitlement = entitlement.clone();
            let (contention, moved) = shares.divide();
            let is_leaf = |(id, _): &(QueueId, _)| self.children.get(id).is_some_and(|child| child.leaf);
            let (mut entitlements, parents): (Vec<_>, Vec<_>) = moved.into_iter().partition(is_leaf);
            self.dirty.extend(parents.into_iter().map(|(child, _)| child));
            entitlements.push((self.id, entitlement));
            out.push(ShareAllocation { parent: self.id, pool: pool.clone(), contention, entitlements });
        }
        std::mem::take(&mut self.dirty).into_iter().map(|child| (child, self.share_of(child))).collect()
    }

    /// Adds to `changes` the children's clocks that must start or stop, and returns the rest of the input
    /// split by child subtree.
    pub fn check_starvation(
        &self,
        StarvationInput { queues, statuses }: StarvationInput,
        changes: &mut ClockChanges,
    ) -> Vec<(QueueId, StarvationInput)> {
        let mut routed = BTreeMap::<QueueId, Vec<QueueStatus>>::new();
        for status in statuses {
            match queues.ancestors(status.queue).find(|queue| queue.parent == Some(self.id)) {
                Some(child) if child.id == status.queue => {
                    let active = self.pools.get(&status.pool).and_then(|shares| shares.active.get(&child.id));
                    for &clock in Clock::ALL {
                        let is_running = active.is_some_and(|active| active.is_starved(clock, &status));
                        let id = ClockId { queue: child.id, pool: status.pool.clone(), clock };
                        changes.extend(
                            (is_running != queues.clocks().contains_key(&id)).then_some((id, is_running)),
                        );
                    }
                }
                Some(child) => routed.entry(child.id).or_default().push(status),
                None => {}
            }
        }
        let input = |statuses| StarvationInput { queues: queues.clone(), statuses };
        routed.into_iter().map(|(child, statuses)| (child, input(statuses))).collect()
    }

    fn share_of(&self, child: QueueId) -> ByPool {
        let share = |(pool, shares): (&Name, &PoolShares)| {
            Some((pool.clone(), shares.active.get(&child)?.entitlement.share.clone()))
        };
        self.pools.iter().filter_map(share).collect()
    }

    fn reset(&mut self, delta: &DemandDelta) {
        self.children = delta.queues.children(self.id).map(|child| (child.id, child.clone())).collect();
        self.rules = delta.queues.rules().clone();
        self.dirty.clear();
        self.pools.clear();
        let Some(queue) = delta.queues.get(self.id) else { return };
        for (pool, capacity) in &delta.pools {
            let limits = QueueLimits::new(queue, &self.rules, pool, capacity);
            let shares =
                PoolShares { capacity: capacity.clone(), limits, changed: true, ..Default::default() };
            self.pools.insert(pool.clone(), shares);
        }
    }

    fn set_demand(&mut self, child: QueueId, pool: &Name, demand: Resources) {
        let (Some(queue), Some(shares)) = (self.children.get(&child), self.pools.get_mut(pool)) else {
            return;
        };
        if shares.active.get(&child).map_or(&Resources::ZERO, |active| &active.demand) == &demand {
            return;
        }
        shares.changed = true;
        let entry = shares.active.entry(child).or_insert_with(|| Child {
            queue: queue.clone(),
            limits: QueueLimits::new(queue, &self.rules, pool, &shares.capacity),
            demand: Resources::ZERO,
            entitlement: Entitlement::default(),
        });
        entry.demand = demand;
    }
}

impl PoolShares {
    fn demand(&self) -> Resources {
        let mut demand = Resources::ZERO;
        self.active.values().for_each(|child| demand.add(&child.demand));
        self.limits.cap.clip(&mut demand);
        if let Some(ceiling) = &self.ceiling {
            demand.lower_to(ceiling);
        }
        demand
    }

    /// Returns the contention among the children, and the entitlements that changed.
    fn divide(&mut self) -> (Contention, Vec<(QueueId, Entitlement)>) {
        let mut wanted = Resources::ZERO;
        self.active.values().for_each(|child| wanted.add(&child.demand));
        let mut contention = Contention::default();
        let mut shares = vec![Resources::ZERO; self.active.len()];
        for (resource, _) in wanted.iter() {
            let siblings: Vec<_> = self.active.values().map(|child| child.as_sibling(&resource)).collect();
            let (amounts, per_weight) = fill::divide(self.entitlement.share.get(&resource), &siblings);
            shares.iter_mut().zip(amounts).for_each(|(share, amount)| share.set(&resource, amount));
            let fraction = per_weight.map(|amount| amount.divided_by(self.capacity.get(&resource)));
            contention.0.extend(fraction.map(|fraction| (resource, fraction)));
        }
        let mut moved = Vec::new();
        for (child, share) in self.active.values_mut().zip(shares) {
            if child.entitlement.share != share || child.entitlement.demand != child.demand {
                child.entitlement = Entitlement { demand: child.demand.clone(), share };
                moved.push((child.queue.id, child.entitlement.clone()));
            }
        }
        self.active.retain(|_, child| !child.demand.is_zero());
        (contention, moved)
    }
}

impl Child {
    fn is_starved(&self, clock: Clock, status: &QueueStatus) -> bool {
        let thresholds = Thresholds::new(&self.queue, &self.limits, &self.entitlement);
        thresholds.has(clock)
            && status.request_kinds.iter().any(|request| thresholds.is_under(clock, &status.usage, request))
    }

    fn as_sibling(&self, resource: &Resource) -> Sibling {
        Sibling {
            weight: self.queue.settings.weight.0,
            guarantee: self.limits.guarantee.get(resource).unwrap_or(0),
            demand: self.demand.get(resource),
        }
    }
}

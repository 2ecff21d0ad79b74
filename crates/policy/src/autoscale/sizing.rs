//! Decides how many nodes each pool should provision.
//!
//! It adds imaginary nodes to a copy of the state, lets the allocator fill them, and counts the nodes that
//! were used. So whatever would keep a task off a real node also keeps a node from being provisioned for it:
//! a closed pool, a selector, a gang's `within`, a cap, a budget, a limit on jobs, or a dependency.

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_model::{Name, Scaling, Timestamp};
use allot_state::{
    Command, EntryHeader, Node, NodeSpec, ProvisionStage, ProvisionedNode, Queues, Scale, State,
};

use super::deliveries::{Expectations, is_trial_due};
use crate::planner::Planner;

/// This is enough for any gang. If more nodes are needed, the next check finds that out.
const NODES_AT_ONCE: u64 = 2048;
const ROUNDS: usize = 16;

/// What justifies a new node.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// Work would start on the node at once.
    Running,
    /// Work would start on the node, or it would be reserved for a gang that also needs busy nodes. Without
    /// the reservation, small tasks would never leave all those nodes free at once.
    Reserving,
}

/// What to order now.
#[derive(Default)]
pub(super) struct Orders {
    pub(super) steps: Vec<Scale>,
    /// The log time at which waiting work may become able to start though nothing else changes, as when a budget
    /// renews.
    pub(super) valid_until: Option<Timestamp>,
    /// Whether a new node would have been reserved.
    would_reserve: bool,
}

/// A pool for which `has_work` is false grows only to its `min_nodes`.
pub(super) fn orders(state: &State, has_work: &dyn Fn(&Name) -> bool, now: Timestamp) -> Orders {
    let orders = orders_for(Purpose::Running, state, has_work, now);
    if orders.steps.is_empty() && orders.would_reserve {
        orders_for(Purpose::Reserving, state, has_work, now)
    } else {
        orders
    }
}

/// Tries the cheapest pool first, and gives each later pool only the remaining work.
fn orders_for(purpose: Purpose, state: &State, has_work: &dyn Fn(&Name) -> bool, now: Timestamp) -> Orders {
    let rules = state.queues().rules();
    let headroom = |pool: &Name, scaling: &Scaling| match state.provisioning().failures.get(pool) {
        Some(failure) if failure.until > now => 0,
        _ => scaling.max_nodes.saturating_sub(state.pool_size(pool)),
    };
    let mut steps = Vec::new();
    let expected = Expectations::new(state);
    let mut projection = None::<Projection>;
    for (pool, scaling) in rules.scaled().into_iter().filter(|(pool, scaling)| headroom(pool, scaling) > 0) {
        let mut count = 0;
        if waiting(state) > 0 && has_work(pool) {
            let projection = projection
                .get_or_insert_with(|| Projection::with_booting_nodes(purpose, state, &expected, now));
            count = projection.grow(pool, scaling, &expected, headroom(pool, scaling));
        }
        let short = scaling.min_nodes.saturating_sub(staying(state, pool));
        let count = count.max(short.min(headroom(pool, scaling)));
        steps.extend((count > 0).then(|| Scale::Provision { pool: pool.clone(), count }));
    }
    let valid_until = projection.as_ref().and_then(|projection| projection.wake);
    Orders {
        steps,
        valid_until,
        would_reserve: projection.is_some_and(|projection| projection.would_reserve),
    }
}

/// How many of the pool's nodes are not being removed.
pub(super) fn staying(state: &State, pool: &str) -> u32 {
    let count = |stage| state.provisioning().count(pool, stage);
    state.pool_size(pool) - count(ProvisionStage::Retiring) - count(ProvisionStage::Unwanted)
}

/// The nodes that have been requested but have not joined yet.
pub(super) fn booting(state: &State) -> impl Iterator<Item = (&Name, &ProvisionedNode)> {
    state.provisioning().nodes.iter().filter(|(_, node)| node.stage == ProvisionStage::Requested)
}

pub(super) fn waiting(state: &State) -> u64 {
    state.queues().totals(Queues::ROOT).map_or(0, |totals| totals.waiting)
}

/// A copy of the state with imaginary nodes.
#[derive(Clone)]
struct Projection {
    purpose: Purpose,
    would_reserve: bool,
    wake: Option<Timestamp>,
    state: State,
    now: Timestamp,
}

impl Projection {
    fn with_booting_nodes(purpose: Purpose, state: &State, expected: &Expectations, now: Timestamp) -> Self {
        let mut projection = Self { purpose, would_reserve: false, wake: None, state: state.clone(), now };
        for (name, node) in booting(state) {
            let spec = expected.node(&node.pool, &node.template);
            projection.apply(Command::Join(NodeSpec { name: name.clone(), ..spec }));
        }
        projection.settle();
        projection
    }

    /// Adds the nodes that waiting work would use, and returns their number.
    fn grow(&mut self, pool: &Name, scaling: &Scaling, expected: &Expectations, headroom: u32) -> u32 {
        let most = waiting(&self.state).min(NODES_AT_ONCE).min(headroom.into()) as u32;
        let like = expected.node(pool, &scaling.node);
        let promised = NodeSpec::from_template(&scaling.node, Name::default(), pool.clone());
        match self.add_used(&like, most) {
            // One node shows whether the provider has been mended. No work counts on it until it has joined.
            0 if like != promised && is_trial_due(expected.state, pool, self.now) => {
                self.clone().add_used(&promised, most).min(1)
            }
            count => count,
        }
    }

    fn add_used(&mut self, like: &NodeSpec, mut count: u32) -> u32 {
        let pool = &like.pool;
        // With fewer nodes tasks may be placed differently, so this repeats until every node is used.
        while count > 0 {
            let mut copy = self.clone();
            // The space in the name ensures that no real node has it.
            let names: Vec<Name> = (0..count).map(|number| format!("{pool} {number}").into()).collect();
            for name in &names {
                copy.apply(Command::Join(NodeSpec { name: name.clone(), ..like.clone() }));
            }
            copy.settle();
            let nodes = Vec::from_iter(names.iter().filter_map(|name| copy.state.nodes().named(name)));
            let is_scaled =
                |other: &Name| other != pool && self.state.queues().rules().scaling(other).is_some();
            let other_pools = self.state.reservations().iter().filter(|(other, _)| is_scaled(other));
            let elsewhere =
                Vec::from_iter(other_pools.flat_map(|(_, all)| all).map(|one| (one.job, one.group)));
            let reservations = copy.state.reservations_in(pool).iter();
            let reservations = reservations.filter(|own| !elsewhere.contains(&(own.job, own.group)));
            let reserved = BTreeSet::from_iter(reservations.flat_map(|reservation| &reservation.nodes));
            self.wake = copy.wake;
            self.would_reserve |= nodes.iter().any(|node| reserved.contains(&node.id));
            let is_used = |node: &&Arc<Node>| {
                !node.attempts.is_empty() || self.purpose == Purpose::Reserving && reserved.contains(&node.id)
            };
            let used = nodes.into_iter().filter(is_used).count() as u32;
            if used == count {
                self.state = copy.state;
                break;
            }
            count = used;
        }
        count
    }

    fn settle(&mut self) {
        let mut planner = Planner::for_sizing();
        for _ in 0..ROUNDS {
            let decisions = planner.allocate(&self.state, self.now);
            if decisions.is_empty() {
                self.wake = self.wake.into_iter().chain(planner.ledger.next_wake(self.now)).min();
                break;
            }
            for decision in decisions {
                self.apply(Command::Decide { leader_epoch: self.state.leader_epoch(), decision });
            }
        }
    }

    fn apply(&mut self, command: Command) {
        let header = EntryHeader { index: self.state.index(), stamp: self.state.stamp_at(self.now) };
        let _ = self.state.apply(header, command, &mut Vec::new());
    }
}

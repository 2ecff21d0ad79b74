//! How many nodes each pool should buy.
//!
//! It imagines new nodes on a copy of the state, lets the allocator fill them, and counts those that it used.
//! So whatever would keep a task off a real node keeps one from being bought: a closed pool, a selector, a cap,
//! a limit on jobs, a dependency.

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_model::{Name, Scaling, Timestamp};
use allot_state::{Command, EntryHeader, Node, NodeSpec, ProvisionStage, Queues, Scale, State};

use crate::Planner;

/// Enough for any gang. What more is needed is found the next time.
const NODES_AT_ONCE: u64 = 2048;
const ROUNDS: usize = 16;

/// What a new node is worth buying for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// Work that would start at once.
    Running,
    /// That, or to be kept for a gang that also needs busy nodes. Small tasks would never let those be free all at once.
    Keeping,
}

pub(super) fn orders(state: &State, now: Timestamp) -> Vec<Scale> {
    match orders_for(Purpose::Running, state, now) {
        (orders, true) if orders.is_empty() => orders_for(Purpose::Keeping, state, now).0,
        (orders, _) => orders,
    }
}

/// The cheapest pool is tried first, and the next gets only the work that is left. Also says whether room would
/// have been kept on a new node.
fn orders_for(purpose: Purpose, state: &State, now: Timestamp) -> (Vec<Scale>, bool) {
    let rules = state.queues().rules();
    let headroom = |pool: &Name, scaling: &Scaling| match state.provisioning().failures.get(pool) {
        Some(failure) if failure.until > now => 0,
        _ => scaling.max_nodes.saturating_sub(state.pool_size(pool)),
    };
    let mut orders = Vec::new();
    let mut future = None::<Future>;
    for (pool, scaling) in rules.scaled().into_iter().filter(|(pool, scaling)| headroom(pool, scaling) > 0) {
        let mut count = 0;
        if waiting(state) > 0 {
            let future = future.get_or_insert_with(|| Future::with_those_on_their_way(purpose, state, now));
            count = future.grow(pool, scaling, headroom(pool, scaling));
        }
        let going = state.provisioning().count(pool, ProvisionStage::Retiring)
            + state.provisioning().count(pool, ProvisionStage::Unwanted);
        let short = scaling.min_nodes.saturating_sub(state.pool_size(pool) - going);
        let count = count.max(short.min(headroom(pool, scaling)));
        orders.extend((count > 0).then(|| Scale::Provision { pool: pool.clone(), count }));
    }
    (orders, future.is_some_and(|future| future.would_keep))
}

pub(super) fn waiting(state: &State) -> u64 {
    state.queues().totals(Queues::ROOT).map_or(0, |tally| tally.waiting)
}

#[derive(Clone)]
struct Future {
    purpose: Purpose,
    would_keep: bool,
    state: State,
    now: Timestamp,
}

impl Future {
    fn with_those_on_their_way(purpose: Purpose, state: &State, now: Timestamp) -> Self {
        let mut future = Self { purpose, would_keep: false, state: state.clone(), now };
        for (name, machine) in state
            .provisioning()
            .nodes
            .iter()
            .filter(|(_, machine)| machine.stage == ProvisionStage::Requested)
        {
            future.apply(Command::Join(NodeSpec::like(
                &machine.template,
                name.clone(),
                machine.pool.clone(),
            )));
        }
        future.settle();
        future
    }

    /// Adds the nodes that waiting work would use, and returns how many.
    fn grow(&mut self, pool: &Name, scaling: &Scaling, headroom: u32) -> u32 {
        let mut most = waiting(&self.state).min(NODES_AT_ONCE).min(headroom.into()) as u32;
        // If the provider's nodes have fallen short of the template, so may the next.
        let siblings =
            self.state.provisioning().of(pool).filter(|(_, machine)| machine.template == scaling.node);
        let sibling = siblings
            .filter_map(|(name, _)| self.state.nodes().named(name))
            .find(|node| !node.spec.satisfies_template(&scaling.node));
        if let Some(sibling) = sibling {
            most = self
                .clone()
                .add_used(&NodeSpec { pool: pool.clone(), ..NodeSpec::clone(&sibling.spec) }, most);
        }
        self.add_used(&NodeSpec::like(&scaling.node, Name::default(), pool.clone()), most)
    }

    fn add_used(&mut self, like: &NodeSpec, mut count: u32) -> u32 {
        let pool = &like.pool;
        // With fewer nodes, tasks may be placed otherwise.
        while count > 0 {
            let mut trial = self.clone();
            // No agent can have such a name.
            let names: Vec<Name> = (0..count).map(|number| format!("{pool} {number}").into()).collect();
            names
                .iter()
                .for_each(|name| trial.apply(Command::Join(NodeSpec { name: name.clone(), ..like.clone() })));
            trial.settle();
            let nodes = Vec::from_iter(names.iter().filter_map(|name| trial.state.nodes().named(name)));
            let reservations = trial.state.reservations_in(pool).iter().filter(|own| {
                let mut elsewhere = self
                    .state
                    .reservations()
                    .iter()
                    .filter(|(other, _)| {
                        *other != pool && self.state.queues().rules().scaling(other).is_some()
                    })
                    .flat_map(|(_, theirs)| theirs);
                elsewhere.all(|other| (other.job, other.group) != (own.job, own.group))
            });
            let kept = BTreeSet::from_iter(reservations.flat_map(|reservation| &reservation.nodes));
            self.would_keep |= nodes.iter().any(|node| kept.contains(&node.id));
            let is_used = |node: &&Arc<Node>| {
                !node.attempts.is_empty() || self.purpose == Purpose::Keeping && kept.contains(&node.id)
            };
            let used = nodes.into_iter().filter(is_used).count() as u32;
            if used == count {
                self.state = trial.state;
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
                break;
            }
            decisions.into_iter().for_each(|decision| {
                self.apply(Command::Decide { leader_epoch: self.state.leader_epoch(), decision })
            });
        }
    }

    fn apply(&mut self, command: Command) {
        let moment = EntryHeader { index: self.state.index(), stamp: self.state.stamp_at(self.now) };
        let _ = self.state.apply(moment, command, &mut Vec::new());
    }
}

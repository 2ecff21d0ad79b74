//! Growing pools for work that waits, and giving back the nodes that idle.

mod sizing;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{Name, Scaling, Timestamp, format_duration};
use allot_state::{
    DrainStage, Generation, Node, ProvisionStage, ProvisionedNode, Provisioning, Scale, State,
};

use crate::Planner;

/// A lost node takes a place under `max_nodes`, and its tasks have gone elsewhere.
const LOST_TIMEOUT: Duration = Duration::from_secs(60);
/// For a node to save its tasks' output.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(600);

/// A new one only starts the idle nodes' timeouts afresh.
#[derive(Default)]
pub struct Autoscaler {
    /// Each as it has been since that log time. A task that came and went between two looks has changed it too.
    idle: BTreeMap<Name, (Arc<Node>, Timestamp)>,
    /// The circumstances in which no pool had to grow.
    content_with: Option<Circumstances>,
    wake: Option<Timestamp>,
}

#[derive(PartialEq)]
struct Circumstances {
    era: Generation,
    waiting: u64,
    fleet: Provisioning,
    backing_off: usize,
}

impl Autoscaler {
    /// Whether there is anything to look after.
    pub fn is_needed(state: &State) -> bool {
        !state.provisioning().nodes.is_empty()
            || state.queues().rules().pools.values().any(|pool| pool.scaling.is_some())
    }

    /// The log time at which another look is due, even if nothing changes.
    pub fn wake(&self) -> Option<Timestamp> {
        self.wake
    }

    /// `now` is log time.
    pub fn decide(&mut self, state: &State, now: Timestamp) -> Vec<Scale> {
        self.wake = None;
        let steps = [self.give_up(state, now), self.shrink(state, now)].concat();
        // Those may change what there is room to buy.
        if steps.is_empty() { self.grow(state, now) } else { steps }
    }

    fn grow(&mut self, state: &State, now: Timestamp) -> Vec<Scale> {
        let backing_off = state
            .provisioning()
            .failures
            .values()
            .filter(|failure| !self.has_come(failure.until, now))
            .count();
        let era = state.generation();
        let waiting = sizing::waiting(state);
        let fleet = state.provisioning().clone();
        let circumstances = Some(Circumstances { era, waiting, fleet, backing_off });
        if circumstances == self.content_with {
            return Vec::new();
        }
        let orders = sizing::orders(state, now);
        self.content_with = circumstances.filter(|_| orders.is_empty());
        orders
    }

    fn give_up(&mut self, state: &State, now: Timestamp) -> Vec<Scale> {
        let mut late = BTreeMap::<(&Name, Duration), Vec<Name>>::new();
        for (name, machine) in state
            .provisioning()
            .nodes
            .iter()
            .filter(|(_, machine)| machine.stage == ProvisionStage::Requested)
        {
            let scaling = state.queues().rules().scaling(&machine.pool);
            let timeout = scaling.map_or(Scaling::DEFAULT_BOOT_TIMEOUT, |scaling| scaling.boot_timeout);
            if self.has_come(machine.since + timeout, now) {
                late.entry((&machine.pool, timeout)).or_default().push(name.clone());
            }
        }
        let give_up = |((pool, timeout), nodes): ((&Name, _), Vec<Name>)| {
            let cause = format!("node {} did not join within {}", nodes[0], format_duration(timeout)).into();
            Scale::GiveUp { pool: pool.clone(), nodes, cause }
        };
        late.into_iter().map(give_up).collect()
    }

    fn shrink(&mut self, state: &State, now: Timestamp) -> Vec<Scale> {
        let mut steps = Vec::new();
        let mut was_idle = std::mem::take(&mut self.idle);
        let mut surplus = BTreeMap::<&Name, u32>::new();
        let mut kept = BTreeMap::new();
        for (name, machine) in &state.provisioning().nodes {
            let Some(node) = state.nodes().named(name).filter(|node| node.usage.is_empty()) else {
                continue;
            };
            if machine.stage == ProvisionStage::Retiring {
                let is_drained =
                    node.drain.as_ref().is_some_and(|drain| matches!(drain.stage, DrainStage::Done { .. }));
                let is_over =
                    is_drained || !node.is_ready() || self.has_come(machine.since + DRAIN_TIMEOUT, now);
                steps.extend(is_over.then(|| Scale::Deprovision(name.clone())));
            } else if let Some(timeout) = idle_timeout(state, machine, node) {
                let since = was_idle
                    .remove(name)
                    .filter(|(was, _)| Arc::ptr_eq(was, node))
                    .map_or(now, |(_, since)| since);
                self.idle.insert(name.clone(), (node.clone(), since));
                let surplus =
                    surplus.entry(&machine.pool).or_insert_with(|| surplus_of(state, &machine.pool));
                if *surplus == 0 && node.is_schedulable() || !self.has_come(since + timeout, now) {
                    continue;
                }
                // A reservation is looked at only when another task wants its room, so the log's may be long out of date.
                let is_kept =
                    state.reservations_in(&machine.pool).iter().any(|kept| kept.nodes.contains(&node.id))
                        && kept
                            .entry(&machine.pool)
                            .or_insert_with(|| Planner::for_sizing().kept_nodes(state, &machine.pool, now))
                            .contains(&node.id);
                if is_kept {
                    self.idle.insert(name.clone(), (node.clone(), now));
                    self.has_come(now + timeout, now);
                } else {
                    *surplus = surplus.saturating_sub(1);
                    steps.push(Scale::Retire(name.clone()));
                }
            }
        }
        steps
    }

    /// If it has not, it will wake for it.
    fn has_come(&mut self, time: Timestamp, now: Timestamp) -> bool {
        if time > now {
            self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
        }
        time <= now
    }
}

pub(crate) fn would_grow(state: &State, pool: &Name, now: Timestamp) -> bool {
    sizing::orders(state, now)
        .iter()
        .any(|order| matches!(order, Scale::Provision { pool: growing, .. } if growing == pool))
}

/// `None` for a node that is empty and yet wanted.
fn idle_timeout(state: &State, machine: &ProvisionedNode, node: &Node) -> Option<Duration> {
    let scaling = state.queues().rules().scaling(&machine.pool);
    let timeout = scaling.map_or(Scaling::DEFAULT_IDLE_TIMEOUT, |scaling| scaling.idle_timeout);
    if !node.is_ready() {
        return Some(timeout.min(LOST_TIMEOUT));
    }
    // An admin who drains a node wants to look at it.
    node.drain.is_none().then_some(timeout)
}

/// How many nodes the pool may give back. None while others are coming, since a gang may need them all.
fn surplus_of(state: &State, pool: &str) -> u32 {
    let fleet = state.provisioning();
    let least = state.queues().rules().scaling(pool).map_or(0, |scaling| scaling.min_nodes);
    let staying = state.pool_size(pool)
        - fleet.count(pool, ProvisionStage::Retiring)
        - fleet.count(pool, ProvisionStage::Unwanted);
    if fleet.count(pool, ProvisionStage::Requested) > 0 { 0 } else { staying.saturating_sub(least) }
}

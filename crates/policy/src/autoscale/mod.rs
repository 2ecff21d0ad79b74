//! Autoscaling: grows pools for waiting work, and removes nodes that stay idle.

mod deliveries;
mod sizing;
mod waiting_jobs;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{Name, Scaling, Timestamp, format_duration};
use allot_state::{
    DrainStage, Generation, Node, ProvisionStage, ProvisionedNode, Provisioning, Scale, State,
};

use crate::planner::Planner;
pub(crate) use deliveries::why_nodes_differ;
use sizing::Orders;
use waiting_jobs::WaitingJobs;

/// A lost node is removed after this time. It counts towards `max_nodes`, and its tasks have moved elsewhere.
const LOST_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a retiring node has to save its tasks' output.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(600);

/// Replacing an autoscaler with a new one only restarts the idle nodes' timeouts.
#[derive(Default)]
pub struct Autoscaler {
    /// Each idle node, with the log time since which it has been unchanged. A task that started and ended
    /// between two checks also counts as a change.
    idle: BTreeMap<Name, (Arc<Node>, Timestamp)>,
    /// The inputs of the last check that found that no pool had to grow, and the log time at which that finding
    /// expires.
    unchanged_inputs: Option<(Inputs, Option<Timestamp>)>,
    waiting_jobs: WaitingJobs,
    wake: Option<Timestamp>,
}

#[derive(PartialEq)]
struct Inputs {
    generation: Generation,
    waiting: u64,
    /// This changes when a task's back-off ends, or its job stops avoiding a node.
    next_timer: Option<Timestamp>,
    provisioning: Provisioning,
    /// How many back-offs and waits for a trial have yet to end.
    pauses: usize,
}

impl Autoscaler {
    /// Whether the cluster has any autoscaled pool or provisioned node.
    pub fn is_needed(state: &State) -> bool {
        !state.provisioning().nodes.is_empty()
            || state.queues().rules().pools.values().any(|pool| pool.scaling.is_some())
    }

    /// The log time at which another check is due, even if nothing changes.
    pub fn wake(&self) -> Option<Timestamp> {
        self.wake
    }

    /// Returns the next scaling steps at log time `now`.
    pub fn decide(&mut self, state: &State, now: Timestamp) -> Vec<Scale> {
        self.wake = None;
        self.waiting_jobs.catch_up(state);
        let steps = [self.give_up(state, now), self.shrink(state, now)].concat();
        // These steps may change how many nodes can be provisioned, so growth waits for the next check.
        if steps.is_empty() { self.grow(state, now) } else { steps }
    }

    fn grow(&mut self, state: &State, now: Timestamp) -> Vec<Scale> {
        let provisioning = state.provisioning().clone();
        let waiting = sizing::waiting(state);
        let backoffs = provisioning.failures.values().map(|failure| failure.until);
        let trials =
            provisioning.deliveries.values().filter(|_| waiting > 0).map(|delivery| delivery.retry_at);
        let pauses = backoffs.chain(trials).filter(|until| !self.has_come(*until, now)).count();
        let inputs = Inputs {
            generation: state.generation(),
            waiting,
            next_timer: state.next_timer(),
            provisioning,
            pauses,
        };
        let known =
            self.unchanged_inputs.as_ref().filter(|(known, _)| *known == inputs).map(|(_, until)| *until);
        if known.is_some_and(|until| until.is_none_or(|until| !self.has_come(until, now))) {
            return Vec::new();
        }
        let Orders { steps, valid_until, .. } =
            sizing::orders(state, &|pool| self.waiting_jobs.has_any_for(pool), now);
        self.wake = self.wake.into_iter().chain(valid_until).min();
        self.unchanged_inputs = steps.is_empty().then_some((inputs, valid_until));
        steps
    }

    fn give_up(&mut self, state: &State, now: Timestamp) -> Vec<Scale> {
        let mut late = BTreeMap::<(&Name, Duration), Vec<Name>>::new();
        for (name, provisioned) in sizing::booting(state) {
            let scaling = state.queues().rules().scaling(&provisioned.pool);
            let timeout = scaling.map_or(Scaling::DEFAULT_BOOT_TIMEOUT, |scaling| scaling.boot_timeout);
            if self.has_come(provisioned.since + timeout, now) {
                late.entry((&provisioned.pool, timeout)).or_default().push(name.clone());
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
        let mut reserved = BTreeMap::new();
        for (name, provisioned) in &state.provisioning().nodes {
            let Some(node) = state.nodes().named(name).filter(|node| node.usage.is_empty()) else {
                continue;
            };
            if provisioned.stage == ProvisionStage::Retiring {
                let is_drained =
                    node.drain.as_ref().is_some_and(|drain| matches!(drain.stage, DrainStage::Done { .. }));
                let is_over =
                    is_drained || !node.is_ready() || self.has_come(provisioned.since + DRAIN_TIMEOUT, now);
                steps.extend(is_over.then(|| Scale::Deprovision(name.clone())));
            } else if let Some(timeout) = idle_timeout(state, provisioned, node) {
                let unchanged = was_idle.remove(name).filter(|(was, _)| Arc::ptr_eq(was, node));
                let since = unchanged.map_or(now, |(_, since)| since);
                self.idle.insert(name.clone(), (node.clone(), since));
                let pool = &provisioned.pool;
                let surplus = surplus.entry(pool).or_insert_with(|| surplus_of(state, pool));
                if *surplus == 0 && node.is_schedulable() || !self.has_come(since + timeout, now) {
                    continue;
                }
                // A reservation is reviewed only when another task wants its resources, so the one in the log
                // may be long out of date.
                let is_in_log =
                    state.reservations_in(pool).iter().any(|logged| logged.nodes.contains(&node.id));
                let review = || Planner::for_sizing().reserved_nodes(state, pool, now);
                if is_in_log && reserved.entry(pool).or_insert_with(review).contains(&node.id) {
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

    /// Whether `time` has come. If it has not, the autoscaler asks to be woken then.
    fn has_come(&mut self, time: Timestamp, now: Timestamp) -> bool {
        if time > now {
            self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
        }
        time <= now
    }
}

pub(crate) fn would_grow(state: &State, pool: &Name, now: Timestamp) -> bool {
    sizing::orders(state, &|_| true, now)
        .steps
        .iter()
        .any(|order| matches!(order, Scale::Provision { pool: growing, .. } if growing == pool))
}

/// How long an empty node may stay idle. Returns `None` if it must be kept.
fn idle_timeout(state: &State, provisioned: &ProvisionedNode, node: &Node) -> Option<Duration> {
    let scaling = state.queues().rules().scaling(&provisioned.pool);
    let timeout = scaling.map_or(Scaling::DEFAULT_IDLE_TIMEOUT, |scaling| scaling.idle_timeout);
    if !node.is_ready() {
        return Some(timeout.min(LOST_TIMEOUT));
    }
    // An admin who drains a node wants to inspect it.
    node.drain.is_none().then_some(timeout)
}

/// How many nodes the pool may remove. That is zero while other nodes are booting, since a gang may need them
/// all.
fn surplus_of(state: &State, pool: &str) -> u32 {
    let least = state.queues().rules().scaling(pool).map_or(0, |scaling| scaling.min_nodes);
    let is_growing = state.provisioning().count(pool, ProvisionStage::Requested) > 0;
    if is_growing { 0 } else { sizing::staying(state, pool).saturating_sub(least) }
}

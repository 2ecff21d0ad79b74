//! Reservations and backfill: keeps resources for a task or gang that is first in order but does not fit, and
//! says which tasks may use them meanwhile.
//!
//! The running tasks' time limits say when enough will be free. If tasks have no limits, the start time is
//! unknown. A reservation is then made only after `reserve_after`, on the nodes where the fewest tasks must
//! end, and away from tasks that seem to run for ever.

use std::cmp::Reverse;
use std::time::Duration;

use allot_model::{AttemptId, NodeId, QueueId, Resources, Timestamp};
use allot_state::{Job, State, TaskPlacement};
use rustc_hash::{FxHashMap, FxHashSet};

use super::accounts::Accounts;
use super::ask::Ask;
use super::pool::Pool;
use crate::need::{Need, Part};
use crate::nodes::picker::ReservedNodes;
use crate::nodes::{NodeInfo, PoolNodes};

/// A plan considers the nodes that the reservation had before, and then the nodes with the most free. It
/// compares at least `NODES_COMPARED` promising nodes, and visits at most `NODES_LOOKED_AT` more than a gang
/// needs. Since the previous nodes are always considered, the start time never moves later.
const NODES_COMPARED: usize = 32;
const NODES_LOOKED_AT: usize = 1024;

/// When a running task will free its resources.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum EndTime {
    By(Timestamp),
    Unknown,
    /// The task has no time limit, and has been running for much of the reserver's wait.
    LongRunning,
}

/// The log time by which the reserver will start, if that is known.
#[derive(Clone, Copy)]
pub(crate) struct StartTime(pub(crate) Option<Timestamp>);

impl StartTime {
    pub(crate) fn left(self, now: Timestamp) -> Option<Duration> {
        self.0.map(|start| start.since(now))
    }

    /// Whether a task that starts now will end in time, and so may backfill. While the start time is unknown,
    /// any time limit is enough, since the start time becomes known once only tasks with limits are left.
    pub(crate) fn leaves_time_for(self, need: &Need, now: Timestamp) -> bool {
        need.time_limit.is_some_and(|limit| self.0.is_none_or(|start| now + limit <= start))
    }
}

/// Where and when a reserver is expected to start.
pub(crate) struct ReservationPlan {
    pub(crate) start: StartTime,
    pub(crate) reserved: ReservedNodes,
    /// The reservation waits for a task that may never end.
    pub(crate) is_open_ended: bool,
}

impl ReservationPlan {
    pub(crate) fn nodes(&self) -> Vec<NodeId> {
        let mut nodes: Vec<_> = self.reserved.keys().copied().collect();
        nodes.sort_unstable();
        nodes
    }
}

/// A reservation for a task that a cap stops. What is left under the cap is kept for that task.
pub(crate) struct CapReservation {
    pub(crate) head: Ask,
    pub(crate) start: StartTime,
    per_user: bool,
    lack: Resources,
}

impl CapReservation {
    /// Whether this reservation stops another ask under the same cap.
    pub(crate) fn bars(&self, ask: Ask, accounts: &Accounts, now: Timestamp) -> bool {
        let need = accounts.shapes.need(ask.line.shape);
        let name = |ask: Ask| &accounts.users[ask.line.user].name;
        (!self.per_user || name(ask) == name(self.head))
            && self.lack.overlaps(&need.total)
            && !self.start.leaves_time_for(need, now)
            && accounts.compare(self.head, ask).is_ahead()
    }
}

/// A task that runs on a node, or that this round has placed there.
struct Occupant<'a> {
    ends: EndTime,
    request: &'a Resources,
    devices: u64,
}

/// A place and time at which one task could start. The least is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Opening {
    when: EndTime,
    /// How many tasks with no time limit must end first.
    unknowns: usize,
    is_new: bool,
    node: NodeId,
    ordinal: usize,
    devices: u64,
}

/// Estimates where and when one waiting task or gang, the `head`, can start.
pub(crate) struct Estimator<'a> {
    state: &'a State,
    accounts: &'a Accounts,
    nodes: &'a PoolNodes,
    /// The placements of this round, which are not in the state yet.
    planned: &'a [TaskPlacement],
    now: Timestamp,
    head: Ask,
    /// A task with no time limit that started before this time is long-running. It is `None` until
    /// `reserve_after` has passed.
    long_running_before: Option<Timestamp>,
}

impl<'a> Estimator<'a> {
    pub(crate) fn new(
        state: &'a State,
        Pool { accounts, nodes, .. }: &'a Pool,
        planned: &'a [TaskPlacement],
        head: Ask,
        now: Timestamp,
    ) -> Self {
        let long_running_before = state.jobs().get(head.job).and_then(|job| {
            let since = job.groups[head.group as usize].waiting_since();
            state.queues().get(job.queue)?.settings.reserve_after.after(since).filter(|due| *due <= now)?;
            // The longer the job has waited, the longer a task must have run to count as long-running. Tasks
            // that do end eventually stop counting, so the reservation does not keep moving between nodes.
            Some(since + now.since(since) / 2)
        });
        Self { state, accounts, nodes, planned, now, head, long_running_before }
    }

    /// Returns `None` if no nodes are suitable, or if it is too soon to reserve without a known start time.
    ///
    /// An open-ended reservation may keep resources idle for ever. So a second may be planned `beside` it,
    /// and the second must not be open-ended.
    pub(crate) fn plan(
        &self,
        previous: &[NodeId],
        beside: Option<&ReservationPlan>,
    ) -> Option<ReservationPlan> {
        if beside.is_some_and(|first| !first.is_open_ended) {
            return None;
        }
        let need = self.accounts.shapes.need(self.head.line.shape);
        let plan = self.nodes.in_either_order(need, |parts| self.plan_parts(parts, previous, beside))?;
        let is_allowed = match self.state.queues().rules().scaling(&self.accounts.pool) {
            // Whole nodes would be paid for while idle, so the reservation must not last much longer than the
            // gang has already waited.
            Some(scaling) if need.one_task().is_none() => {
                let since =
                    self.state.jobs().get(self.head.job)?.groups[self.head.group as usize].waiting_since();
                let latest = self.now + self.now.since(since).max(scaling.idle_timeout);
                !plan.is_open_ended && plan.start.0.is_none_or(|start| start <= latest)
            }
            _ => !plan.is_open_ended || beside.is_none(),
        };
        is_allowed.then_some(plan)
    }

    fn plan_parts(
        &self,
        parts: &[Part],
        previous: &[NodeId],
        beside: Option<&ReservationPlan>,
    ) -> Option<ReservationPlan> {
        let mut reserved = ReservedNodes::default();
        let mut last = EndTime::By(Timestamp(0));
        let mut planned = FxHashMap::<NodeId, Vec<TaskPlacement>>::default();
        self.planned.iter().for_each(|placement| planned.entry(placement.node).or_default().push(*placement));
        for part in parts {
            let mut openings = self.openings(part, previous, beside, &reserved, &planned);
            openings.sort_unstable();
            for opening in openings.get(..part.count as usize)? {
                let info = self.nodes.info(opening.node)?;
                let later = reserved.entry(opening.node).or_insert_with(|| info.clone());
                later.add_projected(&part.request, opening.devices);
                last = last.max(opening.when);
            }
        }
        for (node, info) in &mut reserved {
            for Occupant { ends, request, devices } in self.occupants(*node, &planned) {
                if ends <= last && ends < EndTime::Unknown {
                    info.remove_projected(request, devices);
                }
            }
        }
        let start = StartTime(if let EndTime::By(start) = last { Some(start) } else { None });
        Some(ReservationPlan { start, reserved, is_open_ended: last == EndTime::LongRunning })
    }

    /// Returns `None` unless a cap of `queue` stops the head now, and will allow it once other tasks have
    /// ended.
    pub(crate) fn plan_under_cap(&self, queue: QueueId) -> Option<CapReservation> {
        let accounts = self.accounts;
        let user = self.head.line.user;
        let need = accounts.shapes.need(self.head.line.shape);
        let is_possible = accounts.caps(user).all(|cap| !cap.limit.forbids(&need.total));
        let cap = accounts.blocking_cap(self.head.line);
        let cap = cap.filter(|cap| cap.queue == queue && is_possible && self.nodes.could_fit(need))?;
        let bound = accounts.users_below(cap.queue, self.state.queues());
        let bound = bound.filter(|other| !cap.per_user || other.name == accounts.users[user].name);
        let running: FxHashSet<_> = bound.flat_map(|user| &user.running).copied().collect();
        let mut occupants = Vec::new();
        for job in running.iter().filter_map(|id| self.state.jobs().get(*id)) {
            let here = job.live_attempts().filter(|(_, attempt)| self.nodes.info(attempt.node).is_some());
            occupants.extend(here.filter_map(|(id, _)| self.occupant(job, id)));
        }
        let planned = self.planned.iter().filter(|placement| running.contains(&placement.job));
        occupants.extend(planned.flat_map(|placement| self.planned_occupants(placement)));
        occupants.sort_by_key(|occupant| occupant.ends);
        let mut lack = cap.limit.lack(&cap.usage.projected, &need.total);
        let mut last = EndTime::By(Timestamp(0));
        for occupant in occupants {
            if !lack.is_zero() {
                lack.subtract(occupant.request);
                last = occupant.ends;
            }
        }
        let start = match last {
            EndTime::By(start) if lack.is_zero() => Some(start),
            _ => self.long_running_before.map(|_| None)?,
        };
        let lack = cap.limit.lack(&cap.usage.committed(), &need.total);
        Some(CapReservation { head: self.head, start: StartTime(start), per_user: cap.per_user, lack })
    }

    fn openings(
        &self,
        part: &Part,
        previous: &[NodeId],
        beside: Option<&ReservationPlan>,
        reserved: &ReservedNodes,
        planned: &FxHashMap<NodeId, Vec<TaskPlacement>>,
    ) -> Vec<Opening> {
        let on = |node: NodeId| {
            let is_taken = beside.is_some_and(|first| first.reserved.contains_key(&node));
            match reserved.get(&node).or(self.nodes.info(node)) {
                Some(info) if info.spec.passes(&part.filter) && !is_taken => {
                    let is_new = previous.binary_search(&node).is_err();
                    self.openings_on(node, is_new, info.clone(), part, self.occupants(node, planned))
                }
                _ => Vec::new(),
            }
        };
        let mut openings = Vec::new();
        let mut seen = FxHashSet::default();
        let mut promising_nodes = 0;
        let mut promising = 0;
        self.nodes.visit_most_free(part, |node| {
            if seen.insert(node) {
                let found = on(node);
                let good = found.iter().filter(|opening| opening.when != EndTime::LongRunning).count();
                promising_nodes += usize::from(good > 0);
                promising += good;
                openings.extend(found);
            }
            let wanted = 2 * part.count as usize;
            // A reservation with no known start time is not allowed yet, so a long search would be wasted.
            let most = if self.long_running_before.is_some() { NODES_LOOKED_AT } else { NODES_COMPARED };
            (promising_nodes < NODES_COMPARED || promising < wanted) && seen.len() < most + wanted
        });
        openings.extend(previous.iter().filter(|node| !seen.contains(node)).flat_map(|node| on(*node)));
        openings
    }

    /// Lets the node's tasks end one by one, and records an opening whenever another task of `part` fits.
    fn openings_on(
        &self,
        node: NodeId,
        is_new: bool,
        mut info: NodeInfo,
        part: &Part,
        occupants: Vec<Occupant>,
    ) -> Vec<Opening> {
        let mut openings = Vec::new();
        let may_wait = |task: &Occupant| task.ends < EndTime::Unknown || self.long_running_before.is_some();
        let mut occupants = occupants.into_iter().take_while(may_wait);
        let mut when = EndTime::By(Timestamp(0));
        let mut unknowns = 0;
        while openings.len() < part.count as usize {
            if let Some(devices) = info.projected_fit(&part.request) {
                info.add_projected(&part.request, devices);
                openings.push(Opening { when, unknowns, is_new, node, ordinal: openings.len(), devices });
                continue;
            }
            let Some(occupant) = occupants.next() else { break };
            // There is no need to wait for a task that frees nothing that is lacking.
            if occupant.ends < EndTime::Unknown
                || info.slots_lacking() > 0
                || occupant.devices != 0 && info.projected_devices(&part.request).is_none()
                || info.lack(&part.request).overlaps(occupant.request)
            {
                info.remove_projected(occupant.request, occupant.devices);
                when = occupant.ends;
                unknowns += usize::from(occupant.ends >= EndTime::Unknown);
            }
        }
        openings
    }

    /// The node's tasks, by earliest end and then by largest request.
    fn occupants(&self, node: NodeId, planned: &FxHashMap<NodeId, Vec<TaskPlacement>>) -> Vec<Occupant<'a>> {
        let ids = self.state.nodes().get(node).into_iter().flat_map(|node| node.attempts.keys());
        let live = ids.filter_map(|id| self.occupant(self.state.jobs().get(id.task.job)?, *id));
        let planned = planned.get(&node).into_iter().flatten();
        let mut occupants = Vec::from_iter(live.chain(planned.flat_map(|own| self.planned_occupants(own))));
        occupants.sort_by_key(|occupant| (occupant.ends, Reverse(occupant.request)));
        occupants
    }

    /// Returns `None` for an attempt that is stopping, since its resources already count as freed.
    fn occupant(&self, job: &'a Job, id: AttemptId) -> Option<Occupant<'a>> {
        let spec = &job.spec.groups[id.task.group as usize];
        let attempt = job.attempt(id).filter(|attempt| attempt.stop_cause.is_none())?;
        let ends = match attempt.stop {
            Some(_) => EndTime::By(Timestamp(0)),
            None => self.end_of(attempt.started_at, spec.time_limit),
        };
        Some(Occupant { ends, request: &spec.request, devices: attempt.devices })
    }

    fn planned_occupants(&self, placement: &TaskPlacement) -> impl Iterator<Item = Occupant<'a>> {
        let spec = self.state.jobs().get(placement.job).map(|job| &job.spec.groups[placement.group as usize]);
        (0..placement.count).filter_map(move |_| {
            let ends = self.end_of(self.now, spec?.time_limit);
            Some(Occupant { ends, request: &spec?.request, devices: placement.devices })
        })
    }

    fn end_of(&self, start: Timestamp, limit: Option<Duration>) -> EndTime {
        match limit {
            Some(limit) => EndTime::By(start + limit),
            None if Some(start) < self.long_running_before => EndTime::LongRunning,
            None => EndTime::Unknown,
        }
    }
}

impl Pool {
    /// The pool's reservations, each with its ask and its plan as of `now`.
    pub(crate) fn plan_reservations(&self, state: &State, now: Timestamp) -> Vec<(Ask, ReservationPlan)> {
        let mut plans = Vec::<(Ask, ReservationPlan)>::new();
        for reservation in state.reservations_in(&self.name) {
            let Some(ask) = self.reserver_ask(reservation) else { continue };
            let first = plans.first().map(|(_, plan)| plan);
            let plan = Estimator::new(state, self, &[], ask, now).plan(&reservation.nodes, first);
            plans.extend(plan.map(|plan| (ask, plan)));
        }
        plans
    }
}

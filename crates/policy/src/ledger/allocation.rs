//! One round of allocating one pool's free resources, with reservations and backfill.

use allot_model::{JobId, NodeId, QueueId, Timestamp};
use allot_state::{Queues, Reservation, State, TaskPlacement};
use rustc_hash::{FxHashMap, FxHashSet};

use super::accounts::LineState;
use super::ask::{Ask, LineId};
use super::pool::Pool;
use super::reservation::{CapReservation, Estimator, ReservationPlan};
use crate::need::Need;
use crate::nodes::GpuWorkload;
use crate::nodes::picker::{Fit, ReservedNodes};

/// After this many lines have been barred from reserved resources, it is faster to check by shape whether all
/// the rest are barred too.
const BARRED_BEFORE_CHECKING_ALL: usize = 16;
/// A round stops trying to make new reservations after this many have failed.
const MOST_FAILED_RESERVATIONS: usize = 4;

/// A task or gang that has a reservation. A pool has one, and may have a second while the first is
/// open-ended.
struct Reserver {
    reservation: Reservation,
    /// The plan is computed only when another task first wants the resources.
    plan: Option<ReservationPlan>,
}

/// One round of allocation in one pool. An ask is *barred* if it fits but must yield to a reservation.
pub(super) struct Allocation<'a> {
    pool: &'a mut Pool,
    state: &'a State,
    now: Timestamp,
    placements: Vec<TaskPlacement>,
    /// The index in `placements` to which further tasks of a group on a node are added.
    placement_at: FxHashMap<(JobId, u32, NodeId), usize>,
    workload: GpuWorkload,
    reservers: Vec<Reserver>,
    /// The lines for which no reservation could be planned in this round.
    unreservable: FxHashSet<LineId>,
    cap_reservations: FxHashMap<QueueId, Option<CapReservation>>,
    /// The lines that are parked for this round, because they would take resources that are reserved for
    /// another.
    barred: Vec<LineId>,
}

impl<'a> Allocation<'a> {
    pub(super) fn new(pool: &'a mut Pool, state: &'a State, now: Timestamp) -> Self {
        let reservations = state.reservations_in(&pool.name).iter().cloned();
        let workload =
            if pool.packs_gpus { GpuWorkload::of(&pool.accounts.gpu_tasks) } else { Default::default() };
        Self {
            reservers: reservations.map(|reservation| Reserver { reservation, plan: None }).collect(),
            workload,
            pool,
            state,
            now,
            placements: Vec::new(),
            placement_at: FxHashMap::default(),
            unreservable: FxHashSet::default(),
            cap_reservations: FxHashMap::default(),
            barred: Vec::new(),
        }
    }

    /// Repeatedly places the best ask that fits, and subtracts the placed tasks from `budget`.
    pub(super) fn allocate(mut self, budget: &mut usize) -> (Vec<TaskPlacement>, Vec<Reservation>) {
        self.placements = self.pool.start_nominated(self.state, *budget);
        *budget = budget.saturating_sub(self.placements.len());
        if self.pool.accounts.shapes.any_fits(&self.pool.nodes) {
            self.pool.accounts.fit_checks.renew();
        }
        while *budget > 0
            && let Some(ask) = self.next_that_fits()
        {
            match self.serve(ask) {
                Some(tasks) => *budget = budget.saturating_sub(tasks),
                None if self.barred.len() == BARRED_BEFORE_CHECKING_ALL && self.all_are_barred() => break,
                None => {
                    self.pool.accounts.set_parked(ask.line, true);
                    self.barred.push(ask.line);
                }
            }
        }
        self.reservers.retain(|reserver| self.pool.reserver_ask(&reserver.reservation).is_some());
        self.reserve_for_a_gang_to_grow_into();
        self.barred.iter().for_each(|line| self.pool.accounts.set_parked(*line, false));
        self.placements.extend(self.pool.start_nominated_elsewhere(self.state, budget));
        (self.placements, self.reservers.into_iter().map(|reserver| reserver.reservation).collect())
    }

    /// Returns the best ask that can start now, and parks the better ones that cannot.
    fn next_that_fits(&mut self) -> Option<Ask> {
        let Pool { accounts, nodes, .. } = &mut *self.pool;
        loop {
            let unchecked = accounts.fit_checks.next_to_check();
            let ask = accounts.next_ask(Queues::ROOT)?;
            let line = unchecked.unwrap_or(ask.line);
            let fits = accounts.shapes.fits(line.shape, nodes);
            // In a full pool this ends the round, without parking the whole backlog.
            if !fits && !accounts.shapes.any_fits(nodes) {
                return None;
            }
            let need = accounts.shapes.need(line.shape);
            match accounts.blocking_cap(line).map(|cap| cap.queue) {
                _ if !fits && !nodes.could_fit(need) => accounts.park_infeasible(line),
                None if fits && unchecked.is_none() => return Some(ask),
                None if fits => {}
                capped_by => accounts.park(line, capped_by),
            }
        }
    }

    /// Places the ask, or a reserver that comes before it. Returns the number of tasks placed, or `None` if
    /// the ask is barred.
    fn serve(&mut self, ask: Ask) -> Option<usize> {
        let reservers = self.review_reservations(ask);
        for (at, &reserver) in reservers.iter().enumerate() {
            if self.pool.overtakes(ask, reserver, self.state, self.now) {
                continue;
            }
            if self.pool.accounts.shapes.fits(reserver.line.shape, &self.pool.nodes)
                && let Some(tasks) = self.place(reserver, &reservers[..at])
            {
                return Some(tasks);
            }
            if self.pool.accounts.would_cap(ask, reserver) {
                return None;
            }
        }
        if self.is_reserved_under_a_cap(ask) {
            return None;
        }
        let placed = self.place(ask, &reservers);
        // An ask that fits only in reserved resources is in effect blocked, so it may get a reservation too.
        if placed.is_none() && self.can_add_reservation() {
            self.reserve(ask, self.reservers.len());
        }
        placed
    }

    /// Gives a reservation to the first blocked ask, if that comes before `ask`, and returns the reservers'
    /// asks. A reserver keeps its reservation as dominant shares change, or else small tasks would always get
    /// ahead of it again.
    fn review_reservations(&mut self, ask: Ask) -> Vec<Ask> {
        let reservers = self.renew_reservations();
        let mut passed = Vec::new();
        while let Some(blocked) = self.pool.first_blocked()
            && self.pool.accounts.compare(blocked, ask).is_ahead()
            && self.unreservable.len() < MOST_FAILED_RESERVATIONS
        {
            let outranks = |other: &Ask| self.pool.accounts.compare(blocked, *other).outranks();
            let next = self.can_add_reservation().then_some(reservers.len());
            let Some(at) = reservers.iter().position(outranks).or(next) else { break };
            if reservers[..at].iter().all(|ahead| ahead.line != blocked.line) && self.reserve(blocked, at) {
                break;
            }
            // The line is parked for a moment, to see which blocked line comes after it.
            self.pool.accounts.set_state(blocked.line, LineState::Parked);
            passed.push(blocked.line);
        }
        passed.into_iter().for_each(|line| self.pool.accounts.set_state(line, LineState::Blocked));
        self.renew_reservations()
    }

    /// An autoscaled pool is seldom large enough for a gang unless nodes are reserved. So the gang gets a
    /// reservation even if no other task wants the resources.
    fn reserve_for_a_gang_to_grow_into(&mut self) {
        if self.reservers.is_empty()
            && self.state.queues().rules().scaling(&self.pool.name).is_some()
            && let Some(first) =
                self.pool.first_blocked().or_else(|| self.pool.accounts.next_ask(Queues::ROOT))
            && self.pool.accounts.shapes.need(first.line.shape).one_task().is_none()
            && self.pool.waits_only_for_resources(first)
        {
            self.reserve(first, 0);
        }
    }

    /// Ends each reservation whose task no longer waits only for resources, or for which no plan exists.
    /// Returns the asks of the remaining reservers.
    fn renew_reservations(&mut self) -> Vec<Ask> {
        let mut asks = Vec::new();
        for Reserver { mut reservation, plan } in std::mem::take(&mut self.reservers) {
            let ask = self.pool.reserver_ask(&reservation);
            let Some(ask) = ask.filter(|_| self.can_add_reservation()) else { continue };
            let plan = plan.or_else(|| {
                self.plan(ask, &reservation.nodes, self.reservers.len())
                    .inspect(|plan| reservation.nodes = plan.nodes())
            });
            if plan.is_some() {
                self.reservers.push(Reserver { reservation, plan });
                asks.push(ask);
            }
        }
        asks
    }

    fn can_add_reservation(&self) -> bool {
        match &self.reservers[..] {
            [only] => only.plan.as_ref().is_some_and(|plan| plan.is_open_ended),
            reservers => reservers.is_empty(),
        }
    }

    /// Makes the ask the reserver at position `at`, if a reservation can be planned for it.
    fn reserve(&mut self, ask: Ask, at: usize) -> bool {
        let Some(plan) = self.plan(ask, &[], at) else { return false };
        let reservation = Reservation { job: ask.job, group: ask.group, nodes: plan.nodes() };
        self.reservers.truncate(at);
        self.reservers.push(Reserver { reservation, plan: Some(plan) });
        true
    }

    fn plan(&mut self, ask: Ask, previous: &[NodeId], at: usize) -> Option<ReservationPlan> {
        let has_given_up = previous.is_empty() && self.unreservable.len() >= MOST_FAILED_RESERVATIONS;
        if has_given_up || self.unreservable.contains(&ask.line) {
            return None;
        }
        let first = self.reservers[..at].first().and_then(|first| first.plan.as_ref());
        let plan =
            Estimator::new(self.state, self.pool, &self.placements, ask, self.now).plan(previous, first);
        self.unreservable.extend(plan.is_none().then_some(ask.line));
        plan
    }

    /// The nodes of each reservation that `need` must yield to, because it would still be running when the
    /// reserver is due to start.
    fn reserved_from(&self, need: &Need, yields: impl Fn(usize) -> bool) -> [Option<&ReservedNodes>; 2] {
        [0, 1].map(|at| {
            let plan = self.reservers.get(at)?.plan.as_ref()?;
            (!plan.start.leaves_time_for(need, self.now) && yields(at)).then_some(&plan.reserved)
        })
    }

    /// Whether the ask would use what is left under a cap that an earlier ask is waiting for.
    fn is_reserved_under_a_cap(&mut self, ask: Ask) -> bool {
        let Self { pool, state, now, placements, cap_reservations, .. } = self;
        let accounts = &pool.accounts;
        accounts.ancestors(accounts.leaf_of(ask)).filter(|account| account.is_capped()).any(|account| {
            let plan = cap_reservations.entry(account.queue.id).or_insert_with(|| {
                let head = accounts.first_parked(account)?;
                Estimator::new(state, pool, placements, head, *now).plan_under_cap(account.queue.id)
            });
            let barring = plan.as_ref().filter(|plan| plan.bars(ask, accounts, *now));
            barring.is_some_and(|plan| !pool.overtakes(ask, plan.head, state, *now))
        })
    }

    fn all_are_barred(&self) -> bool {
        let is_barred =
            |need: &Need| !self.pool.nodes.picker_excluding(self.reserved_from(need, |_| true)).fits(need);
        !self.reservers.is_empty()
            && self.pool.starved(self.state, self.now).next().is_none()
            && self.pool.accounts.shapes.active().all(|(_, need)| is_barred(need))
    }

    /// Places the ask outside the reservations of `ahead`, except those that it may overtake. `ahead` is a
    /// prefix of the reservers.
    fn place(&mut self, ask: Ask, ahead: &[Ask]) -> Option<usize> {
        let Pool { accounts, nodes, locality, .. } = &*self.pool;
        let need = &*accounts.shapes.need(ask.line.shape).clone();
        let reserved = self.reserved_from(need, |at| {
            ahead.get(at).is_some_and(|reserver| !self.pool.overtakes(ask, *reserver, self.state, self.now))
        });
        let picker = nodes.picker_excluding(reserved);
        let yields = reserved.map(|reserved| reserved.is_some());
        let spec = &accounts.jobs[&ask.job].spec;
        match need.one_task() {
            Some(part) => {
                let inputs = spec.groups[ask.group as usize].inputs();
                let local = locality.best(inputs, part, picker, self.state.blobs());
                self.assign(ask, need, local.or_else(|| picker.choose(part, &self.workload))?, yields);
            }
            None => picker.gang(need)?.into_iter().for_each(|fit| self.assign(ask, need, fit, yields)),
        }
        self.pool.accounts.update_job(ask.job, |group, tasks| {
            tasks.waiting -= u32::from(group == ask.group);
            tasks.here.live +=
                need.parts.iter().find(|part| ask.group + part.offset == group).map_or(0, |part| part.count);
        });
        self.reservers
            .retain(|Reserver { reservation: own, .. }| (own.job, own.group) != (ask.job, ask.group));
        Some(need.tasks() as usize)
    }

    /// Records one task in the pool and in the plan. `yields` says which reservations the task keeps out of.
    fn assign(&mut self, ask: Ask, need: &Need, Fit { offset, node, devices }: Fit, yields: [bool; 2]) {
        let Some(part) = need.parts.iter().find(|part| part.offset == offset) else { return };
        self.pool.nodes.update(node, |info| info.take(&part.request, devices));
        for (reserver, yields) in self.reservers.iter_mut().zip(yields) {
            let Some(plan) = &mut reserver.plan else { continue };
            let Some(later) = plan.reserved.get_mut(&node) else { continue };
            if yields {
                later.add_projected(&part.request, devices);
            } else if !plan.start.leaves_time_for(need, self.now) {
                reserver.plan = None;
            }
        }
        let group = ask.group + offset;
        match self.placement_at.get(&(ask.job, group, node)) {
            Some(&at) if devices == 0 => self.placements[at].count += 1,
            _ => {
                self.placement_at.insert((ask.job, group, node), self.placements.len());
                let placement =
                    TaskPlacement { job: ask.job, group, node, count: 1, devices, nomination: None };
                self.placements.push(placement);
            }
        }
    }
}

//! Explains why one task or gang does not start in one pool.

use allot_model::{Clock, QueueId, Reason, Resources, Timeout, Timestamp};
use allot_state::{ClockId, Job, Queue, Queues, State};

use crate::bounds::Limit;
use crate::feasibility::{exceeded_cap, why_unfit};
use crate::ledger::accounts::Usage;
use crate::ledger::ask::Ask;
use crate::ledger::pending_claims::Shortlist;
use crate::ledger::pool::Pool;
use crate::ledger::reservation::Estimator;
use crate::need::Need;
use crate::preempt::{Claim, Mode, Preemptor, Scope, Scratch};
use crate::starvation::fires_at;

pub(super) struct PoolExplainer<'a> {
    pub(super) state: &'a State,
    pub(super) pool: &'a mut Pool,
    pub(super) job: &'a Job,
    pub(super) group: u32,
    pub(super) need: &'a Need,
    pub(super) now: Timestamp,
}

/// Reports a cap that the need exceeds by itself in a pool of that capacity.
pub(super) fn forbidding_cap(
    state: &State,
    job: &Job,
    need: &Need,
    pool: &str,
    capacity: &Resources,
) -> Option<Reason> {
    let (queue, per_user, limit) = exceeded_cap(state, job, &need.total, pool, capacity)?;
    Some(cap_reason(queue, per_user.then_some(job), &limit, &Resources::ZERO, need))
}

/// `user_of` is the waiting job if the cap is on its user, and `None` if the cap is on the queue.
fn cap_reason(queue: &Queue, user_of: Option<&Job>, limit: &Limit, usage: &Resources, need: &Need) -> Reason {
    let request = need.total.of_those_in(&limit.lack(usage, &need.total));
    Reason::Capped {
        queue: queue.path.clone(),
        user: user_of.map(|job| job.user.clone()),
        usage: usage.of_those_in(&request),
        limit: limit.amounts(&request),
        request,
    }
}

impl PoolExplainer<'_> {
    pub(super) fn reasons(mut self) -> Vec<Reason> {
        let request = self.need.total.clone();
        if !self.pool.nodes.could_fit(self.need) {
            return Vec::from_iter(why_unfit(self.state, self.need, |pool| *pool == *self.pool.name));
        }
        let Pool { name, accounts, .. } = &*self.pool;
        if let Some(reason) = forbidding_cap(self.state, self.job, self.need, name, &accounts.capacity) {
            return vec![reason];
        }
        let Some(leaf) = self.state.queues().get(self.job.queue).filter(|_| self.job.admitted) else {
            return vec![Reason::Starting];
        };
        if let Some(capped) = self.capped() {
            return [vec![capped], self.behind(leaf.id), self.claims(leaf)].concat();
        }
        if self.pool.nodes.picker().fits(self.need) {
            return vec![self.reserved_for_another().unwrap_or(Reason::Starting)];
        }
        let account = &self.pool.accounts.queues[&leaf.id];
        let usage = account.usage.projected.of_those_in(&request);
        let share = account.entitlement.share.of_those_in(&request);
        let under_share = leaf.settings.preemption.fair_share_timeout == Timeout::NEVER
            && account.thresholds().is_under(Clock::FairShare, &usage, &request);
        let no_fit = match self.need.one_task() {
            Some(part) => {
                Reason::InsufficientResources { request, most_free: self.pool.nodes.most_free(part) }
            }
            None => Reason::GangInsufficientResources { tasks: self.need.tasks(), request },
        };
        let has_nominations = !account.usage.nominated.is_zero();
        let mut reasons =
            vec![no_fit, Reason::Share { queue: leaf.path.clone(), usage, share, has_nominations }];
        let behind = self.behind(Queues::ROOT);
        match self.reserved(behind.is_empty()) {
            Some(reserved) => reasons.insert(1, reserved),
            None => reasons.extend(behind),
        }
        let claims = self.claims(leaf);
        // If no other queue uses what the task requests, the queue's share and clocks are irrelevant.
        let usage = |queue| &self.pool.accounts.queues[&queue].usage.projected;
        let has_competitors = usage(Queues::ROOT).minus(usage(leaf.id)).overlaps(&self.need.total);
        let has_no_claim = self.state.nodes().nominations_of(self.job.id).next().is_none()
            && claims.iter().all(|claim| matches!(claim, Reason::WithinQueueOff { .. }));
        if has_competitors && has_no_claim {
            reasons.push(Reason::NoClaim { queue: leaf.path.clone(), under_share });
        }
        [reasons, claims].concat()
    }

    fn capped(&self) -> Option<Reason> {
        let accounts = &self.pool.accounts;
        let user = accounts.jobs.get(&self.job.id)?.user;
        let cap = accounts.capped_by(user, &self.need.total, Usage::committed)?;
        let queue = &accounts.queues[&cap.queue].queue;
        Some(cap_reason(
            queue,
            cap.per_user.then_some(self.job),
            cap.limit,
            &cap.usage.committed(),
            self.need,
        ))
    }

    fn ask(&self) -> Option<Ask> {
        self.pool.accounts.ask_of(self.job.id, self.group)
    }

    /// Reports the job's reservation. The first ask in order gets one as soon as another ask wants the same
    /// resources, so that case is reported too.
    fn reserved(&self, is_first: bool) -> Option<Reason> {
        let ask = self.ask()?;
        let mut plans = self.pool.plan_reservations(self.state, self.now);
        let outranks = |(other, _): &(Ask, _)| self.pool.accounts.compare(ask, *other).outranks();
        let plan = match plans.iter().position(|(reserver, _)| *reserver == ask) {
            Some(at) => plans.swap_remove(at).1,
            None if is_first && plans.first().is_none_or(outranks) => {
                Estimator::new(self.state, self.pool, &[], ask, self.now)
                    .plan(&[], None)
                    .filter(|plan| plan.start.0.is_some())?
            }
            None => return None,
        };
        let nodes = plan.nodes();
        let node = self.state.nodes().name_of(*nodes.first()?)?.clone();
        Some(Reason::Reserved { node, nodes: nodes.len() as u64, left: plan.start.left(self.now) })
    }

    fn reserved_for_another(&mut self) -> Option<Reason> {
        let ask = self.ask()?;
        let capped: Vec<_> = self.pool.accounts.caps(ask.line.user).map(|cap| cap.queue).collect();
        let firsts: Vec<_> =
            capped.into_iter().filter_map(|queue| Some((queue, self.first_competitor(queue)?))).collect();
        let Pool { accounts, nodes, .. } = &*self.pool;
        let yields_to = |head| head != ask && !self.pool.overtakes(ask, head, self.state, self.now);
        let plans = self.pool.plan_reservations(self.state, self.now);
        let mut reserved = [None; 2];
        for ((reserver, plan), at) in plans.iter().zip(0..2).filter(|((reserver, _), _)| yields_to(*reserver))
        {
            reserved[at] = (!plan.start.leaves_time_for(self.need, self.now)).then_some(&plan.reserved);
            if accounts.would_cap(ask, *reserver) || !nodes.picker_excluding(reserved).fits(self.need) {
                return Some(Reason::ReservedForOther { job: reserver.job, left: plan.start.left(self.now) });
            }
        }
        firsts.into_iter().filter(|(_, first)| yields_to(*first)).find_map(|(queue, first)| {
            let plan = Estimator::new(self.state, self.pool, &[], first, self.now).plan_under_cap(queue)?;
            let reason = Reason::ReservedForOther { job: first.job, left: plan.start.left(self.now) };
            plan.bars(ask, accounts, self.now).then_some(reason)
        })
    }

    /// The job that is first in order in the leaf, and the one that is first below `top`, unless they are
    /// this job.
    fn behind(&mut self, top: QueueId) -> Vec<Reason> {
        let mut reasons: Vec<_> =
            [self.job.queue, top].into_iter().filter_map(|queue| self.first_below(queue)).collect();
        reasons.dedup();
        reasons
    }

    fn first_below(&mut self, queue: QueueId) -> Option<Reason> {
        let first = self.first_competitor(queue).filter(|ask| ask.job != self.job.id)?;
        let Job { id, user, queue_path, .. } = &**self.state.jobs().get(first.job)?;
        let because = self.pool.accounts.compare(first, self.ask()?).reason();
        Some(Reason::Behind { job: *id, user: user.clone(), queue: queue_path.clone(), because })
    }

    /// The first ask below `queue` that competes for the same resources. It may be this job's.
    fn first_competitor(&mut self, queue: QueueId) -> Option<Ask> {
        let Pool { accounts, nodes, .. } = &mut *self.pool;
        let own_user = accounts.jobs.get(&self.job.id)?.user;
        let mut parked = Vec::new();
        let first = loop {
            let Some(ask) = accounts.next_ask(queue) else { break None };
            let need = accounts.shapes.need(ask.line.shape);
            let cap = accounts.blocking_cap(ask.line);
            // An ask that waits under the same cap competes for what is freed under that cap.
            let competes = cap.is_none_or(|cap| {
                accounts.is_below(self.job.queue, cap.queue) && (!cap.per_user || ask.line.user == own_user)
            });
            if ask.job == self.job.id || competes && nodes.could_fit(need) {
                break Some(ask);
            }
            accounts.set_parked(ask.line, true);
            parked.push(ask.line);
        };
        parked.into_iter().for_each(|line| self.pool.accounts.set_parked(line, false));
        first
    }

    /// Reports the running starvation clocks, and what preemption would do for those that have fired.
    fn claims(&mut self, leaf: &Queue) -> Vec<Reason> {
        let mut reasons = Vec::new();
        let mut starved = None;
        for account in self.pool.accounts.ancestors(leaf.id) {
            for &clock in Clock::ALL.iter().filter(|clock| account.is_under(**clock, &self.need.total)) {
                let id = ClockId { queue: account.queue.id, pool: self.pool.name.clone(), clock };
                let Some(fires) = fires_at(self.state.queues(), &id) else { continue };
                let left = fires.since(self.now);
                starved = starved.or(left.is_zero().then_some(id.queue));
                let entitled = account.thresholds().amounts(clock, &self.need.total);
                let usage = account.usage.projected.of_those_in(&entitled);
                reasons.push(Reason::Starving {
                    queue: account.queue.path.clone(),
                    clock,
                    usage,
                    entitled,
                    left,
                });
            }
        }
        reasons.extend(starved.and_then(|starved| self.preemption_outcome(leaf, Scope::Across(starved))));
        let settings = leaf.settings.preemption;
        let due = settings.within_queue_timeout.after(self.job.groups[self.group as usize].waiting_since());
        let queue = leaf.path.clone();
        let protected = !settings.preemptable;
        match due.filter(|_| settings.within_queue && !protected).map(|due| due.since(self.now)) {
            _ if !self.outranks_any() => {}
            Some(left) => {
                reasons.push(Reason::WithinQueue { queue, left });
                if left.is_zero() {
                    reasons.extend(self.preemption_outcome(leaf, Scope::Within));
                }
            }
            None => reasons.push(Reason::WithinQueueOff { queue, protected }),
        }
        reasons
    }

    fn preemption_outcome(&mut self, leaf: &Queue, scope: Scope) -> Option<Reason> {
        let state = self.state;
        let claim = Claim { job: self.job, group: self.group, need: self.need, scope };
        let scratch = &mut Scratch::default();
        let mut preemptor = Preemptor { state, pool: self.pool, mode: Mode::Observing, scratch };
        let Some(plan) = preemptor.plan(claim, &mut Shortlist::default()) else {
            let (eligible, exempt) = preemptor.search(claim)?.count_eligible();
            return Some(Reason::NoVictims { eligible, exempt });
        };
        let leaves = plan.victims.iter().filter_map(|(id, _)| Some(state.jobs().get(id.task.job)?.queue));
        let mut queues = leaves.chain([leaf.id]).filter_map(|id| state.queues().get(id));
        let observed = queues.any(|queue| queue.settings.preemption.observe_only);
        let victims = plan.victims.len() as u32;
        preemptor.roll_back(plan);
        Some(if victims == 0 { Reason::AwaitingExits } else { Reason::Preempting { victims, observed } })
    }

    fn outranks_any(&mut self) -> bool {
        let claim = Claim { job: self.job, group: self.group, need: self.need, scope: Scope::Within };
        let scratch = &mut Scratch::default();
        Preemptor { state: self.state, pool: self.pool, mode: Mode::Observing, scratch }.outranks_any(claim)
    }
}

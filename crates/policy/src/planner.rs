//! Whole rounds on one thread.

use std::collections::BTreeMap;

use allot_model::{
    Bounds, Clock, ClockView, DEFAULT_POOL, Explanation, JobId, Name, NodeId, QueueId, QueuePoolView,
    QueueView, Resources, Timestamp,
};
use allot_state::{ClockId, Decision, Job, Queue, Queues, State};

use crate::preempt::fires_at;
use crate::{ByPool, ClockChanges, Division, Ledger, News, Subtree, Watch, why};

pub struct Round {
    /// In the order in which they must be applied.
    pub decisions: Vec<Decision>,
    /// The log time at which another round is due, even if nothing changes.
    pub wake: Option<Timestamp>,
}

/// Does by recursion what the leader's actors do by messages, with the same parts.
#[derive(Default)]
pub struct Planner {
    epoch: Option<u64>,
    ledger: Ledger,
    subtrees: BTreeMap<QueueId, Subtree>,
}

impl Planner {
    /// `now` is log time, here and below.
    pub fn round(&mut self, state: &State, now: Timestamp) -> Round {
        self.follow(state);
        let mut decisions = self.ledger.allocate(now);
        let mut changes = ClockChanges::new();
        let watch = self.ledger.watch();
        self.watch(Queues::ROOT, watch, &mut changes);
        decisions.extend(self.ledger.set_clocks(changes));
        let preemptions = self.ledger.preempt(now);
        let wake = if preemptions.unfinished { Some(now) } else { self.ledger.next_deadline(now) };
        decisions.extend(preemptions.into_decisions());
        Round { decisions, wake }
    }

    pub(crate) fn for_sizing() -> Self {
        Self { ledger: Ledger::for_sizing(), ..Self::default() }
    }

    /// Only gives out free room.
    pub(crate) fn allocate(&mut self, state: &State, now: Timestamp) -> Vec<Decision> {
        self.follow(state);
        self.ledger.allocate(now)
    }

    /// The nodes on which room is kept in the pool, and not in doubt.
    pub(crate) fn kept_nodes(&mut self, state: &State, pool: &str, now: Timestamp) -> Vec<NodeId> {
        self.follow(state);
        let bookings = self.ledger.pools.get(pool).into_iter().flat_map(|pool| pool.bookings(state, now));
        bookings
            .filter(|(_, booking)| !booking.is_doubtful)
            .flat_map(|(_, booking)| booking.kept.into_keys())
            .collect()
    }

    /// Every queue with its usage and share, each parent just before its subtree.
    pub fn queue_views(&mut self, state: &State, now: Timestamp) -> Vec<QueueView> {
        self.follow(state);
        state.queues().in_tree_order().map(|queue| self.queue_view(state, queue, now)).collect()
    }

    /// The queue's share as of the last round, summed over the pools.
    pub fn share(&self, queue: QueueId) -> Resources {
        let entitlements = self.ledger.pools.keys().filter_map(|pool| self.ledger.entitlement(queue, pool));
        entitlements.fold(Resources::ZERO, |sum, entitlement| sum.plus(&entitlement.share))
    }

    pub fn explain(&mut self, state: &State, job: &Job, now: Timestamp) -> Explanation {
        self.follow(state);
        let findings = why::explain(&mut self.ledger, state, job, now).into_iter();
        let reasons = findings.map(|(group, pool, reason)| {
            reason.view(group.map(|at| job.spec.groups[at as usize].name.clone()), pool, state.stamp_at(now))
        });
        let preemptions = job.preempted.iter().map(|record| (**record).clone()).collect();
        Explanation { job: job.summary(), reasons: reasons.collect(), preemptions }
    }

    /// The first waiting job of each user and size of task in a pool, in the order in which they would be offered room.
    pub fn turns(&mut self, state: &State, pool: &str) -> Vec<JobId> {
        self.follow(state);
        let Some(pool) = self.ledger.pools.get_mut(pool) else { return Vec::new() };
        pool.accounts.unpark_below(Queues::ROOT, state.queues());
        let offers = std::iter::from_fn(|| {
            pool.accounts.next_offer(Queues::ROOT).inspect(|offer| pool.accounts.set_parked(offer.line, true))
        });
        let jobs = offers.map(|offer| offer.job).collect();
        pool.accounts.unpark_below(Queues::ROOT, state.queues());
        jobs
    }

    fn follow(&mut self, state: &State) {
        if self.epoch.replace(state.epoch()).is_some_and(|epoch| epoch != state.epoch()) {
            *self = Self { epoch: self.epoch, ..Self::default() };
        }
        let news = self.ledger.follow(state);
        if news.is_empty() {
            return;
        }
        if news.afresh {
            self.subtrees.clear();
        }
        let capacity = news.capacity();
        let mut divisions = Vec::new();
        self.gather(Queues::ROOT, news);
        self.divide(Queues::ROOT, &capacity, &mut divisions);
        self.ledger.adopt(divisions);
    }

    fn subtree(&mut self, id: QueueId) -> &mut Subtree {
        self.subtrees.entry(id).or_insert_with(|| Subtree::new(id))
    }

    fn gather(&mut self, id: QueueId, news: News) -> ByPool {
        for (child, news) in self.subtree(id).hear(news) {
            let demand = self.gather(child, news);
            self.subtree(id).hear_from(child, demand);
        }
        self.subtree(id).demand()
    }

    fn divide(&mut self, id: QueueId, share: &ByPool, divisions: &mut Vec<Division>) {
        for (child, share) in self.subtree(id).divide(share, divisions) {
            self.divide(child, &share, divisions);
        }
    }

    fn watch(&mut self, id: QueueId, watch: Watch, changes: &mut ClockChanges) {
        for (child, watch) in self.subtree(id).watch(watch, changes) {
            self.watch(child, watch, changes);
        }
    }

    fn queue_view(&self, state: &State, queue: &Queue, now: Timestamp) -> QueueView {
        let default_pool = Name::from(DEFAULT_POOL);
        let names = state.nodes().pools().keys().chain(queue.settings.pools.keys()).chain([&default_pool]);
        let pools: BTreeMap<_, _> =
            names.map(|pool| (pool.clone(), self.pool_view(state, queue, pool, now))).collect();
        let mut usage = Resources::ZERO;
        let mut share = Resources::ZERO;
        for pool in pools.values() {
            usage.add(&pool.usage);
            share.add(&pool.share);
        }
        let tally = state.queues().totals(queue.id).cloned().unwrap_or_default();
        QueueView {
            path: queue.path.clone(),
            leaf: queue.leaf,
            draining: queue.draining,
            created: queue.created,
            starved: pools.values().flat_map(|pool| &pool.clocks).any(|clock| clock.left.is_zero()),
            preemption: queue.settings.preemption,
            weight: queue.settings.weight,
            running: tally.running,
            waiting: tally.waiting,
            running_jobs: tally.running_jobs,
            waiting_jobs: tally.waiting_jobs,
            usage,
            share,
            pools,
        }
    }

    fn pool_view(&self, state: &State, queue: &Queue, pool: &Name, now: Timestamp) -> QueuePoolView {
        let written = |bounds: Bounds| {
            bounds.iter().map(|(resource, bound)| (resource.to_string(), bound.format(resource))).collect()
        };
        let entitlement = self.ledger.entitlement(queue.id, pool).cloned().unwrap_or_default();
        let bounds = queue.settings.bounds_in(pool);
        let clocks = Clock::ALL.iter().filter_map(|&clock| {
            let id = ClockId { queue: queue.id, pool: pool.clone(), clock };
            let since = *state.queues().clocks().get(&id)?;
            let fires = fires_at(state.queues(), &id)?;
            Some(ClockView {
                clock,
                since: state.stamp_at(since),
                fires_at: state.stamp_at(fires),
                left: fires.since(now),
            })
        });
        let capacity = state.nodes().pools().get(pool).cloned().unwrap_or_default();
        let largest = state.queues().rules().largest(pool, &capacity);
        let amounts = |bounds: &Bounds, of: &Resources| {
            bounds.iter().map(|(resource, bound)| (resource.clone(), bound.of(of.get(resource)))).collect()
        };
        QueuePoolView {
            guaranteed_now: amounts(&bounds.guaranteed, &capacity),
            max_now: amounts(&bounds.max, &largest),
            clocks: clocks.collect(),
            usage: state.queues().usage(queue.id, pool).cloned().unwrap_or_default(),
            demand: entitlement.demand,
            share: entitlement.share,
            guaranteed: written(bounds.guaranteed),
            max: written(bounds.max),
        }
    }
}

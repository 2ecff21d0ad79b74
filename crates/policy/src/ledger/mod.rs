//! The scheduler's working copy of the state, indexed for placing tasks.

pub(crate) mod accounts;
mod allocation;
pub(crate) mod booking;
mod demand;
mod holds;
pub(crate) mod offer;
pub(crate) mod pool;
pub(crate) mod room;
mod shapes;
mod warmth;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use allot_model::{JobId, Name, NodeId, QueueId, Resources, Timestamp};
use allot_state::{Admission, ClockId, Decision, State, TaskPlacement};
use imbl::OrdMap;
use imbl::ordmap::DiffItem;

use crate::preempt::{self, Mode, Preemptions};
use crate::shares::{ClockChanges, Division, Entitlement, LeafNews, News, Standing, Watch};
use crate::{admission, starvation};
use allocation::Allocation;
use pool::Pool;

/// Keeps one plan well inside one log entry. What is left over goes in the next round.
pub const PLACEMENTS_PER_PLAN: usize = 8192;
const CLOCKS_AT_ONCE: usize = 2048;

/// A round may change what claims see in a way that only the next state shows. They wait for that
/// state, but never twice running, so that a busy cluster still serves them.
#[derive(Clone, Copy, Default, PartialEq)]
enum Claims {
    #[default]
    Heard,
    PutOff,
    Overdue,
}

/// Follows the state by comparing its versions, so keeping up costs what changed and no more.
///
/// A plan is written into the ledger as it is made. Whatever it touched is read again from the
/// next state, so a run that was rejected, or never proposed, needs no undoing.
#[derive(Default)]
pub struct Ledger {
    seen: Option<State>,
    pub(crate) pools: BTreeMap<Name, Pool>,
    touched_jobs: Vec<JobId>,
    touched_nodes: Vec<NodeId>,
    /// The queues, each in a pool, whose clocks in the log may be wrong.
    doubted: BTreeSet<(QueueId, Name)>,
    /// The version in which no job could be admitted.
    shut_gate: Option<Admission>,
    /// The last plan left room that waiting tasks could use.
    plan_was_full: bool,
    claims: Claims,
    /// It only finds how few nodes would do, and leaves out the work that none should be bought for.
    is_sizing: bool,
}

impl Ledger {
    pub(crate) fn for_sizing() -> Self {
        Self { is_sizing: true, ..Self::default() }
    }

    /// Catches up with `state`, and returns what the queues must hear of.
    pub fn follow(&mut self, state: &State) -> News {
        let mut jobs = std::mem::take(&mut self.touched_jobs);
        let mut nodes = std::mem::take(&mut self.touched_nodes);
        let mut afresh = true;
        if let Some(seen) = self.seen.replace(state.clone()) {
            jobs.extend(state.jobs().all().changed_since(seen.jobs().all()));
            nodes.extend(state.nodes().all().changed_since(seen.nodes().all()));
            self.doubt(changed_keys(seen.queues().clocks(), state.queues().clocks()));
            afresh = self.discard_outdated(&seen, state);
        }
        put_in_order(&mut jobs);
        put_in_order(&mut nodes);
        for pool in self.pools.values_mut() {
            nodes.iter().for_each(|id| pool.read_node(*id, state.nodes().get(*id)));
            jobs.iter().for_each(|id| pool.read_job(*id, state));
            afresh |= pool.reopen();
        }
        for (name, capacity) in state.nodes().pools() {
            if !self.pools.contains_key(name) {
                self.pools.insert(name.clone(), Pool::build(name, capacity, state, self.is_sizing));
                afresh = true;
            }
        }
        if afresh {
            self.doubt(state.queues().clocks().keys().cloned());
            self.shut_gate = None;
        }
        let mut leaves = Vec::new();
        for (name, pool) in &mut self.pools {
            let demands = pool.take_demands(afresh).into_iter();
            leaves.extend(demands.map(|(queue, demand)| LeafNews { queue, pool: name.clone(), demand }));
        }
        News { queues: state.queues().clone(), pools: state.nodes().pools().clone(), afresh, leaves }
    }

    /// Takes in what the queues made of the news.
    pub fn adopt(&mut self, divisions: Vec<Division>) {
        for division in divisions {
            if let Some(pool) = self.pools.get_mut(&division.pool) {
                pool.adopt(division);
            }
        }
    }

    /// Gives out free room until no waiting task fits or the plan is full, gives up holds that are
    /// of no more use, and admits jobs. The decisions do not depend on each other.
    pub fn allocate(&mut self, now: Timestamp) -> Vec<Decision> {
        let mut plan = Vec::new();
        let mut released = Vec::new();
        let mut budget = PLACEMENTS_PER_PLAN;
        let Some(state) = self.seen.clone() else { return Vec::new() };
        let gone = state.reservations().keys().filter(|pool| !self.pools.contains_key(*pool));
        let mut reserved: Vec<_> = gone.map(|pool| (pool.clone(), Vec::new())).collect();
        let is_sizing = self.is_sizing;
        let mut held_back = Vec::new();
        self.in_each_pool(|pool| {
            held_back
                .iter()
                .for_each(|&(job, group)| pool.accounts.amend(job, group, |tasks| tasks.waiting = 0));
            let (runs, reservations) = Allocation::new(pool, &state, now).run(&mut budget);
            if reservations != state.reservations_in(&pool.name) {
                reserved.push((pool.name.clone(), reservations));
            }
            if is_sizing {
                held_back.extend(pool.held_back());
            }
            released.extend(pool.holds.release(&mut pool.accounts, &mut pool.room));
            pool.docket.drop_idle(&pool.accounts);
            plan.extend(&runs);
            runs
        });
        self.touched_jobs.extend(held_back.into_iter().map(|(job, _)| job));
        self.plan_was_full = budget == 0;
        self.claims = if self.claims == Claims::PutOff { Claims::Overdue } else { Claims::Heard };
        // A hold that is spent elsewhere leaves its own node.
        let homes = plan.iter().filter_map(|run: &TaskPlacement| {
            Some(state.nodes().nomination(run.job, run.nomination?)?.0.id).filter(|home| *home != run.node)
        });
        let vacated: Vec<_> = homes.chain(released.iter().map(|(node, ..)| *node)).collect();
        self.put_claims_off(!vacated.is_empty());
        self.touched_nodes.extend(vacated);
        self.touched_jobs.extend(released.iter().map(|(_, job, _)| *job));
        let released: Vec<_> =
            released.into_iter().map(|(_, job, hold)| (job, hold)).take(PLACEMENTS_PER_PLAN).collect();
        let decisions = [
            some(plan, Decision::Plan),
            some(released, Decision::ReleaseNominations),
            some(self.admit(), Decision::Admit),
            some(reserved, Decision::Reserve),
        ];
        decisions.into_iter().flatten().collect()
    }

    /// After [`Self::allocate`]: what the queues must see to run their clocks. A queue that is
    /// short only between one task's exit and the next one's start does not starve.
    pub fn watch(&mut self) -> Watch {
        let mut restless = std::mem::take(&mut self.doubted);
        self.pools.values_mut().for_each(|pool| pool.take_restless(&mut restless));
        let standing = |(queue, pool): (QueueId, Name)| {
            let known = self.pools.get(&pool).and_then(|pool| pool.standing(queue));
            known.unwrap_or(Standing { queue, pool, usage: Resources::ZERO, asks: Vec::new() })
        };
        let queues = self.seen.as_ref().map(|state| state.queues().clone()).unwrap_or_default();
        Watch { queues, standings: restless.into_iter().map(standing).collect() }
    }

    /// Takes in what the queues made of the watch. They are asked again until the log agrees.
    pub fn set_clocks(&mut self, mut changes: ClockChanges) -> Option<Decision> {
        self.doubt(changes.iter().map(|(id, _)| id.clone()));
        // A clock with no timeout has fired already, and its claim comes before any within a queue.
        let settings = |id: &ClockId| Some(self.seen.as_ref()?.queues().get(id.queue)?.settings.preemption);
        let is_instant = |id: &ClockId| {
            settings(id).is_some_and(|own| starvation::timeout(&own, id.clock).0 == Some(Duration::ZERO))
        };
        self.put_claims_off(changes.iter().any(|(id, starts)| *starts && is_instant(id)));
        changes.truncate(CLOCKS_AT_ONCE);
        some(changes, Decision::Clocks)
    }

    /// Whether [`Self::preempt`] has anything to look at.
    pub fn has_claims(&self, now: Timestamp) -> bool {
        !self.plan_was_full
            && self.claims != Claims::PutOff
            && self.deadlines().any(|deadline| deadline <= now)
    }

    /// The log time, after `now`, at which a claim will next fall due.
    pub fn next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        self.deadlines().filter(|deadline| *deadline > now).min()
    }

    /// After [`Self::watch`]: serves the claims that are due at log time `now`.
    pub fn preempt(&mut self, now: Timestamp) -> Preemptions {
        let mut found = Preemptions::default();
        let Some(state) = self.seen.clone().filter(|_| self.has_claims(now)) else { return found };
        for mode in [Mode::Real, Mode::Observing] {
            if mode == Mode::Real || found.met_observers {
                self.in_each_pool(|pool| preempt::serve(pool, &state, now, mode, &mut found));
            }
        }
        for (victim, node) in std::mem::take(&mut found.taken) {
            self.touched_jobs.push(victim.task.job);
            self.touched_nodes.push(node);
        }
        found
    }

    fn put_claims_off(&mut self, is_wise: bool) {
        if is_wise && self.claims == Claims::Heard {
            self.claims = Claims::PutOff;
        }
    }

    fn deadlines(&self) -> impl Iterator<Item = Timestamp> {
        let across =
            self.seen.iter().flat_map(|state| preempt::clocks(state.queues()).map(|(_, fires)| fires));
        across.chain(self.pools.values().flat_map(|pool| pool.docket.deadlines()))
    }

    /// A task that is open to several pools waits in each, until `place` gives it room in one. The cheapest goes first.
    fn in_each_pool(&mut self, mut place: impl FnMut(&mut Pool) -> Vec<TaskPlacement>) {
        let mut pools: Vec<_> = self.pools.values_mut().collect();
        if let Some(rules) = self.seen.as_ref().map(|state| state.queues().rules()) {
            pools.sort_by(|a, b| rules.rank(&a.name).cmp(&rules.rank(&b.name)));
        }
        for at in 0..pools.len() {
            for run in place(pools[at]) {
                let others = pools.iter_mut().enumerate().filter(|(other, _)| *other != at);
                others.for_each(|(_, pool)| pool.withdraw(&run));
                self.touched_jobs.push(run.job);
                self.touched_nodes.push(run.node);
            }
        }
    }

    fn admit(&mut self) -> Vec<JobId> {
        let Some(state) = self.seen.as_ref() else { return Vec::new() };
        if self.shut_gate.as_ref().is_some_and(|gate| gate.ptr_eq(state.admission())) {
            return Vec::new();
        }
        let admitted = admission::choose(state, &self.pools, PLACEMENTS_PER_PLAN);
        self.shut_gate = admitted.is_empty().then(|| state.admission().clone());
        admitted
    }

    fn doubt(&mut self, clocks: impl Iterator<Item = ClockId>) {
        self.doubted.extend(clocks.map(|id| (id.queue, id.pool)));
    }

    pub(crate) fn entitlement(&self, queue: QueueId, pool: &str) -> Option<&Entitlement> {
        self.pools.get(pool)?.accounts.entitlement(queue)
    }

    /// Drops the pools in which every load is out of date, because their capacity, their settings or some
    /// queue's changed. Returns whether the tree or the pools differ at all.
    fn discard_outdated(&mut self, seen: &State, state: &State) -> bool {
        let mut reshaped = !Arc::ptr_eq(seen.queues().rules(), state.queues().rules());
        let pools_before = self.pools.len();
        if reshaped && seen.queues().rules().pools != state.queues().rules().pools {
            self.pools.clear();
        }
        for id in state.queues().all().changed_since(seen.queues().all()) {
            match (seen.queues().get(id), state.queues().get(id)) {
                (old, new) if old == new => continue,
                (None, _) => {}
                (_, Some(_)) => self.pools.clear(),
                (_, None) => self.pools.values_mut().for_each(|pool| pool.accounts.retire(id)),
            }
            reshaped = true;
        }
        self.pools.retain(|name, pool| state.nodes().pools().get(name) == Some(pool.accounts.capacity()));
        reshaped || self.pools.len() != pools_before
    }
}

/// No decision is made of no parts.
pub(crate) fn some<T>(parts: Vec<T>, decision: impl Fn(Vec<T>) -> Decision) -> Option<Decision> {
    (!parts.is_empty()).then(|| decision(parts))
}

fn put_in_order<T: Ord>(ids: &mut Vec<T>) {
    ids.sort_unstable();
    ids.dedup();
}

fn changed_keys<'a, K: Ord + Clone, V: PartialEq>(
    old: &'a OrdMap<K, V>,
    new: &'a OrdMap<K, V>,
) -> impl Iterator<Item = K> {
    old.diff(new).map(|change| match change {
        DiffItem::Add(key, _) | DiffItem::Remove(key, _) | DiffItem::Update { new: (key, _), .. } => {
            key.clone()
        }
    })
}

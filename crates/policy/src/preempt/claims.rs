//! Whose claim comes next: across queues first, then within them.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::{Clock, QueueId, Resources, Timestamp, Weight};
use allot_state::{Preemption, State, TaskPlacement};

use super::rules::Scope;
use super::search::{Scratch, Survey};
use super::suit::Court;
use super::{Case, Mode, Preemptions};
use crate::ledger::accounts::Stakes;
use crate::ledger::offer::{LineId, Offer, ShapeId};
use crate::ledger::pool::Pool;
use crate::load::{Ratio, load};

/// The allocator waits for a pass, so one is cut short after this many claims or steps of search.
const CLAIMS_PER_PASS: usize = 16_384;
const EFFORT_PER_PASS: u64 = 4_000_000;

struct Pass<'a, 'b> {
    state: &'a State,
    pool: &'b mut Pool,
    now: Timestamp,
    mode: Mode,
    found: &'b mut Preemptions,
    scratch: Scratch<'a>,
    surveys: BTreeMap<Case, Survey>,
    /// Those for which there was room when the pass began.
    fitting: BTreeSet<ShapeId>,
    /// The lines that have had their last turn.
    aside: Vec<LineId>,
    /// The claimants that have room coming.
    served: Vec<TaskPlacement>,
}

/// Serves one pool's claims, and writes the outcome into it. Returns the tasks that no longer wait.
pub(crate) fn serve(
    pool: &mut Pool,
    state: &State,
    now: Timestamp,
    mode: Mode,
    found: &mut Preemptions,
) -> Vec<TaskPlacement> {
    let mut scratch = Scratch::default();
    found.taken.iter().for_each(|(victim, _)| scratch.tenants.take(*victim));
    let surveys = if mode == Mode::Real { std::mem::take(&mut pool.docket.surveys) } else { BTreeMap::new() };
    let fitting = pool
        .accounts
        .shapes
        .open()
        .filter(|(_, need)| pool.room.all().fits(need))
        .map(|(shape, _)| shape)
        .collect();
    let mut pass = Pass {
        state,
        pool,
        now,
        mode,
        found,
        scratch,
        surveys,
        fitting,
        aside: Vec::new(),
        served: Vec::new(),
    };
    pass.across_queues();
    pass.end_turn();
    let due = pass.pool.docket.leaves.iter().filter(|(_, from)| **from <= now);
    for leaf in due.map(|(leaf, _)| *leaf).collect::<Vec<_>>() {
        pass.within_queue(leaf);
        pass.end_turn();
    }
    pass.finish()
}

impl<'a> Pass<'a, '_> {
    /// The starved queues take turns, task by task, so that scarce victims are shared between them.
    fn across_queues(&mut self) {
        let mut fired = BTreeMap::<QueueId, Vec<Clock>>::new();
        for id in self
            .pool
            .starved(self.state, self.now)
            .filter(|id| self.pool.accounts.queues.contains_key(&id.queue))
        {
            fired.entry(id.queue).or_default().push(id.clock);
        }
        let mut turns =
            BTreeSet::from_iter(fired.iter().filter_map(|(queue, clocks)| self.turn(*queue, clocks)));
        turns.iter().for_each(|(.., queue)| self.pool.accounts.unpark_below(*queue, self.state.queues()));
        while !self.is_cut_short()
            && let Some((.., queue)) = turns.pop_first()
        {
            let Some(offer) = self.pool.accounts.next_offer(queue) else { continue };
            let accounts = &self.pool.accounts;
            let request = accounts.shapes.request(offer.line.shape);
            let starved = accounts
                .lineage(accounts.users[offer.line.user].leaf)
                .map(|account| account.queue.id)
                .find(|above| {
                    fired.get(above).is_some_and(|clocks| self.short_of(*above, clocks, request).is_some())
                });
            if starved.is_none_or(|starved| self.claim(offer, Scope::Across(starved)).is_err()) {
                self.set_aside(offer.line);
            }
            turns.extend(self.turn(queue, &fired[&queue]));
        }
    }

    /// Least first: those under a guarantee, then by usage over share. `None` once it has what it is owed.
    fn turn(&self, queue: QueueId, clocks: &[Clock]) -> Option<(Clock, Ratio, QueueId)> {
        let account = &self.pool.accounts.queues[&queue];
        let clock = account.asks.keys().filter_map(|ask| self.short_of(queue, clocks, ask)).min()?;
        let share = &account.entitlement.share;
        Some((clock, load(&account.stakes.usage, share, share, Weight::ONE), queue))
    }

    fn short_of(&self, queue: QueueId, clocks: &[Clock], ask: &Resources) -> Option<Clock> {
        let account = &self.pool.accounts.queues[&queue];
        clocks.iter().copied().find(|clock| account.floors().is_under(*clock, &account.stakes.usage, ask))
    }

    fn within_queue(&mut self, leaf: QueueId) {
        let timeout =
            self.state.queues().get(leaf).map(|queue| queue.settings.preemption.within_queue_timeout);
        let mut again = None::<Timestamp>;
        self.pool.accounts.unpark_below(leaf, self.state.queues());
        while let Some(offer) = self.pool.accounts.next_offer(leaf) {
            if self.is_cut_short() {
                return;
            }
            let since =
                self.state.jobs().get(offer.job).map(|job| job.groups[offer.group as usize].waiting_since());
            let due = timeout.zip(since).and_then(|(timeout, since)| timeout.after(since));
            let retry = match due.filter(|due| *due <= self.now).map(|_| self.claim(offer, Scope::Within)) {
                Some(Ok(())) => continue,
                Some(Err(Unmet::NoClaim)) => None,
                Some(Err(Unmet::NoVictims)) | None => due,
            };
            again = again.into_iter().chain(retry).min();
            self.set_aside(offer.line);
        }
        match again {
            Some(from) => self.pool.docket.leaves.insert(leaf, from),
            None => self.pool.docket.leaves.remove(&leaf),
        };
    }

    fn claim(&mut self, offer: Offer, scope: Scope) -> Result<(), Unmet> {
        let job = self.state.jobs().get(offer.job).ok_or(Unmet::NoClaim)?;
        if self.mode == Mode::Real
            && self.pool.accounts.queues[&job.queue].queue.settings.preemption.observe_only
        {
            self.scratch.met_observers = true;
            return Err(Unmet::NoVictims);
        }
        let need = self.pool.accounts.shapes.need(offer.line.shape).clone();
        let claimant = (&**job, offer.group);
        // What fits and yet waits is leaving that room to another, and must not kill for it.
        let fits = self.fitting.contains(&offer.line.shape);
        if fits && self.pool.accounts.capped_by(offer.line.user, &need.total, Stakes::committed).is_none() {
            return Err(Unmet::NoVictims);
        }
        let survey = self.surveys.entry((offer.line, scope == Scope::Within)).or_default();
        let mut court =
            Court { state: self.state, pool: self.pool, mode: self.mode, scratch: &mut self.scratch };
        if scope == Scope::Within
            && court.search(claimant, &need, scope, |search| search.outranks_any()) != Some(true)
        {
            return Err(Unmet::NoClaim);
        }
        let suit = court.hear(claimant, &need, scope, survey).ok_or(Unmet::NoVictims)?;
        let runs: Vec<_> = suit.preemptions.iter().map(Preemption::as_placement).collect();
        if fits && self.state.check_start(&runs).is_ok() {
            court.take_back(suit);
            return Err(Unmet::NoVictims);
        }
        self.pool.accounts.amend(offer.job, offer.group, |tasks| tasks.waiting -= 1);
        self.served.extend(runs);
        self.found.taken.extend(suit.victims);
        if suit.preemptions.iter().any(|preemption| self.is_news(preemption)) {
            self.found.chosen.push(suit.preemptions);
        }
        Ok(())
    }

    /// A claimant that needs no victim just waits, since the allocator will give that room to
    /// whoever deserves it most. And what was only observed is recorded once.
    fn is_news(&self, preemption: &Preemption) -> bool {
        preemption.attempts().any(|id| {
            let attempt = self.state.jobs().get(id.task.job).and_then(|job| job.attempt(id));
            attempt.is_some_and(|attempt| !(preemption.observed && attempt.observed))
        })
    }

    fn is_cut_short(&mut self) -> bool {
        let is_spent = self.found.chosen.len() >= CLAIMS_PER_PASS
            || self.found.effort + self.scratch.effort >= EFFORT_PER_PASS;
        self.found.cut_short |= is_spent;
        is_spent
    }

    fn set_aside(&mut self, line: LineId) {
        self.pool.accounts.set_parked(line, true);
        self.aside.push(line);
    }

    fn end_turn(&mut self) {
        self.aside.drain(..).for_each(|line| self.pool.accounts.set_parked(line, false));
    }

    fn finish(self) -> Vec<TaskPlacement> {
        if self.mode == Mode::Real {
            self.found.unfinished |=
                self.pool.docket.close_pass(self.found.cut_short, self.surveys, self.state.index());
        }
        self.found.effort += self.scratch.effort;
        self.found.met_observers |= self.scratch.met_observers;
        self.served
    }
}

enum Unmet {
    /// Only a change in its own queue could give it one.
    NoClaim,
    NoVictims,
}

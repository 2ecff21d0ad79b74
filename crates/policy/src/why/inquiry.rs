//! Why one task or gang does not start in one pool.

use allot_model::{Clock, QueueId, Reason, Resources, Timeout, Timestamp};
use allot_state::{ClockId, Job, Queue, Queues, State};

use crate::bounds::{Limit, QueueLimits};
use crate::ledger::accounts::Stakes;
use crate::ledger::booking::{Booking, Outlook, Start};
use crate::ledger::offer::Offer;
use crate::ledger::pool::Pool;
use crate::need::Need;
use crate::preempt::{Court, Mode, Scope, Scratch, Survey, fires_at};
use crate::prospects::obstacle;

pub(super) struct Inquiry<'a> {
    pub(super) state: &'a State,
    pub(super) pool: &'a mut Pool,
    pub(super) job: &'a Job,
    pub(super) group: u32,
    pub(super) need: &'a Need,
    pub(super) now: Timestamp,
}

/// `user_of` is the job, if the cap is on its user.
pub(super) fn cap_reason(
    queue: &Queue,
    user_of: Option<&Job>,
    limit: &Limit,
    usage: &Resources,
    request: &Resources,
) -> Reason {
    let request = request.of_those_in(&limit.lack(usage, request));
    Reason::Capped {
        queue: queue.path.clone(),
        user: user_of.map(|job| job.user.clone()),
        usage: usage.of_those_in(&request),
        limit: limit.amounts(&request),
        request,
    }
}

impl<'a> Inquiry<'a> {
    fn request(&self) -> &'a Resources {
        &self.need.total
    }

    pub(super) fn reasons(mut self) -> Vec<Reason> {
        let request = self.request().clone();
        if !self.pool.room.could_hold(self.need) {
            return Vec::from_iter(obstacle(self.state, self.need, |pool| *pool == *self.pool.name));
        }
        if let Some(reason) = self.forbidden() {
            return vec![reason];
        }
        let Some(leaf) = self.state.queues().get(self.job.queue).filter(|_| self.job.admitted) else {
            return vec![Reason::Starting];
        };
        if let Some(capped) = self.capped() {
            return [vec![capped], self.behind(leaf.id), self.claims(leaf)].concat();
        }
        if self.pool.room.all().fits(self.need) {
            return vec![self.kept_for_another().unwrap_or(Reason::Starting)];
        }
        let account = &self.pool.accounts.queues[&leaf.id];
        let usage = account.stakes.usage.of_those_in(&request);
        let share = account.entitlement.share.of_those_in(&request);
        let under_share = leaf.settings.preemption.fair_share_timeout == Timeout::NEVER
            && account.floors().is_under(Clock::FairShare, &usage, &request);
        let no_room = match self.need.one_task() {
            Some(part) => Reason::NoRoom { request, most_free: self.pool.room.most_free(part) },
            None => Reason::GangNoRoom { tasks: self.need.tasks(), request },
        };
        let mut reasons = vec![
            no_room,
            Reason::Share { queue: leaf.path.clone(), usage, share, holds: !account.stakes.held.is_zero() },
        ];
        let behind = self.behind(Queues::ROOT);
        match self.reserved(behind.is_empty()) {
            Some(reserved) => reasons.insert(1, reserved),
            None => reasons.extend(behind),
        }
        let claims = self.claims(leaf);
        // With nobody outside the queue to take from, its share and its clocks are beside the point.
        let usage = |queue| &self.pool.accounts.queues[&queue].stakes.usage;
        let has_rivals = usage(Queues::ROOT).minus(usage(leaf.id)).overlaps(self.request());
        let is_waiting_in_vain = self.state.nodes().nominations_of(self.job.id).next().is_none()
            && claims.iter().all(|claim| matches!(claim, Reason::WithinQueueOff { .. }));
        reasons.extend(
            (has_rivals && is_waiting_in_vain)
                .then(|| Reason::NoClaim { queue: leaf.path.clone(), under_share }),
        );
        [reasons, claims].concat()
    }

    /// A cap that one task would pass on its own.
    fn forbidden(&self) -> Option<Reason> {
        self.state.queues().ancestors(self.job.queue).find_map(|queue| {
            let limits = QueueLimits::new(
                &queue.settings,
                self.state.queues().rules(),
                &self.pool.name,
                self.pool.accounts.capacity(),
            );
            let (per_user, limit) = limits.forbids(self.request())?;
            Some(cap_reason(queue, per_user.then_some(self.job), limit, &Resources::ZERO, self.request()))
        })
    }

    fn capped(&self) -> Option<Reason> {
        let accounts = &self.pool.accounts;
        let cap =
            accounts.capped_by(accounts.jobs.get(&self.job.id)?.user, self.request(), Stakes::committed)?;
        let queue = &accounts.queues[&cap.queue].queue;
        Some(cap_reason(
            queue,
            cap.per_user.then_some(self.job),
            cap.limit,
            &cap.stakes.committed(),
            self.request(),
        ))
    }

    fn offer(&self) -> Option<Offer> {
        self.pool.accounts.offer_of(self.job.id, self.group)
    }

    fn outlook(&self, head: Offer) -> Outlook<'_> {
        Outlook::new(self.state, (&self.pool.accounts, &self.pool.room), &[], head, self.now)
    }

    fn left(&self, start: Start) -> Option<std::time::Duration> {
        start.0.map(|start| start.since(self.now))
    }

    /// Room is kept for the first in turn from the moment that another wants it.
    fn reserved(&self, is_first: bool) -> Option<Reason> {
        let offer = self.offer()?;
        let mut bookings = self.pool.bookings(self.state, self.now);
        let outranks = |(holder, _): &(Offer, Booking)| self.pool.accounts.compare(offer, *holder).outranks();
        let booking = match bookings.iter().position(|(holder, _)| *holder == offer) {
            Some(at) => bookings.swap_remove(at).1,
            None if is_first && bookings.first().is_none_or(outranks) => {
                self.outlook(offer).book(&[], None).filter(|booking| booking.start.0.is_some())?
            }
            None => return None,
        };
        let nodes = booking.nodes();
        let node = self.state.nodes().name_of(*nodes.first()?)?.clone();
        Some(Reason::Reserved { node, nodes: nodes.len() as u64, left: self.left(booking.start) })
    }

    fn kept_for_another(&mut self) -> Option<Reason> {
        let offer = self.offer()?;
        let capped: Vec<_> = self.pool.accounts.caps(offer.line.user).map(|cap| cap.queue).collect();
        let firsts: Vec<_> =
            capped.into_iter().filter_map(|queue| Some((queue, self.first_rival(queue)?))).collect();
        let Pool { accounts, room, .. } = &*self.pool;
        let yields_to = |head| head != offer && !self.pool.overtakes(offer, head, self.state, self.now);
        let bookings = self.pool.bookings(self.state, self.now);
        let mut kept = [None; 2];
        let on_nodes = bookings.iter().zip(0..kept.len()).find(|((holder, booking), at)| {
            kept[*at] = (yields_to(*holder) && !booking.start.leaves_time_for(self.need, self.now))
                .then_some(&booking.kept);
            yields_to(*holder) && (accounts.would_cap(offer, *holder) || !room.leaving(kept).fits(self.need))
        });
        let mut under_caps = firsts
            .into_iter()
            .filter(|(_, first)| yields_to(*first))
            .filter_map(|(queue, first)| self.outlook(first).book_cap(queue));
        let (head, start) =
            on_nodes.map(|((holder, booking), _)| (*holder, booking.start)).or_else(|| {
                under_caps
                    .find(|booking| booking.bars(offer, accounts, self.now))
                    .map(|booking| (booking.head, booking.start))
            })?;
        Some(Reason::KeptFor { job: head.job, left: self.left(start) })
    }

    /// The job whose turn it is in the leaf, and below `top`, where that is another.
    fn behind(&mut self, top: QueueId) -> Vec<Reason> {
        let mut reasons: Vec<_> =
            [self.job.queue, top].into_iter().filter_map(|queue| self.first_below(queue)).collect();
        reasons.dedup();
        reasons
    }

    fn first_below(&mut self, queue: QueueId) -> Option<Reason> {
        let first = self.first_rival(queue).filter(|offer| offer.job != self.job.id)?;
        let other = self.state.jobs().get(first.job)?;
        let because = self.pool.accounts.compare(first, self.offer()?).reason();
        Some(Reason::Behind {
            job: other.id,
            user: other.user.clone(),
            queue: other.queue_path.clone(),
            because,
        })
    }

    /// The first in turn below `queue` that wants the same room, which may be the job's own.
    fn first_rival(&mut self, queue: QueueId) -> Option<Offer> {
        let Pool { accounts, room, .. } = &mut *self.pool;
        let own_user = accounts.jobs.get(&self.job.id)?.user;
        let mut aside = Vec::new();
        let first = loop {
            let Some(offer) = accounts.next_offer(queue) else { break None };
            let need = accounts.shapes.need(offer.line.shape);
            let cap = accounts.capped_by(offer.line.user, &need.total, Stakes::committed);
            // One that waits under the same cap is a rival for what it frees.
            let is_rival = cap.is_none_or(|cap| {
                accounts.is_below(self.job.queue, cap.queue) && (!cap.per_user || offer.line.user == own_user)
            });
            if offer.job == self.job.id || is_rival && room.could_hold(need) {
                break Some(offer);
            }
            accounts.set_parked(offer.line, true);
            aside.push(offer.line);
        };
        aside.into_iter().for_each(|line| self.pool.accounts.set_parked(line, false));
        first
    }

    /// Its clocks, and what becomes of those that have fired.
    fn claims(&mut self, leaf: &Queue) -> Vec<Reason> {
        let mut reasons = Vec::new();
        let mut starved = None;
        for account in self.pool.accounts.lineage(leaf.id) {
            let floors = account.floors();
            let usage = &account.stakes.usage;
            for &clock in Clock::ALL.iter().filter(|clock| floors.is_under(**clock, usage, self.request())) {
                let id = ClockId { queue: account.queue.id, pool: self.pool.name.clone(), clock };
                let Some(left) = fires_at(self.state.queues(), &id).map(|fires| fires.since(self.now)) else {
                    continue;
                };
                let owed = floors.owed(clock, self.request());
                starved = starved.or(left.is_zero().then_some(id.queue));
                reasons.push(Reason::Starving {
                    queue: account.queue.path.clone(),
                    clock,
                    usage: usage.of_those_in(&owed),
                    owed,
                    left,
                });
            }
        }
        reasons.extend(starved.and_then(|starved| self.prospect(leaf, Scope::Across(starved))));
        let settings = leaf.settings.preemption;
        let due = settings.within_queue_timeout.after(self.job.groups[self.group as usize].waiting_since());
        let queue = leaf.path.clone();
        let protected = !settings.preemptable;
        match due.filter(|_| settings.within_queue && !protected).map(|due| due.since(self.now)) {
            _ if !self.outranks_any() => {}
            Some(left) => {
                reasons.push(Reason::WithinQueue { queue, left });
                reasons.extend(left.is_zero().then(|| self.prospect(leaf, Scope::Within)).flatten());
            }
            None => reasons.push(Reason::WithinQueueOff { queue, protected }),
        }
        reasons
    }

    fn prospect(&mut self, leaf: &Queue, scope: Scope) -> Option<Reason> {
        let state = self.state;
        let claimant = (self.job, self.group);
        let mut court =
            Court { state, pool: self.pool, mode: Mode::Observing, scratch: &mut Scratch::default() };
        let Some(suit) = court.hear(claimant, self.need, scope, &mut Survey::default()) else {
            let (lawful, spared) = court.search(claimant, self.need, scope, |search| search.census())?;
            return Some(Reason::NoVictims { lawful, spared });
        };
        let leaves =
            suit.victims.iter().filter_map(|(victim, _)| Some(state.jobs().get(victim.task.job)?.queue));
        let observed = leaves
            .chain([leaf.id])
            .any(|id| state.queues().get(id).is_some_and(|queue| queue.settings.preemption.observe_only));
        let victims = suit.victims.len() as u32;
        court.take_back(suit);
        Some(if victims == 0 { Reason::RoomComing } else { Reason::Preempting { victims, observed } })
    }

    fn outranks_any(&mut self) -> bool {
        let mut court = Court {
            state: self.state,
            pool: self.pool,
            mode: Mode::Observing,
            scratch: &mut Scratch::default(),
        };
        court.search((self.job, self.group), self.need, Scope::Within, |search| search.outranks_any())
            == Some(true)
    }
}

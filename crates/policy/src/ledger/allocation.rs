//! One round of giving out one pool's free room.

use allot_model::{JobId, NodeId, QueueId, Timestamp};
use allot_state::{Queues, Reservation, State, TaskPlacement};
use rustc_hash::{FxHashMap, FxHashSet};

use super::accounts::Stakes;
use super::booking::{Booking, CapBooking, Outlook};
use super::offer::{LineId, Offer};
use super::pool::Pool;
use super::room::{Kept, Mix, Seat};
use crate::need::Need;

/// After so many lines have been barred from kept room, it is quicker to ask the shapes whether any is not.
const BARRED_BEFORE_A_SURVEY: usize = 16;
/// In a round, it gives up looking for one that room can be kept for after so many.
const UNBOOKABLE_AT_MOST: usize = 4;

/// One for which the pool keeps room. There may be a second while the first one's booking is doubtful.
struct Holder {
    reservation: Reservation,
    /// Worked out when another task first wants the room.
    booking: Option<Booking>,
}

pub(super) struct Allocation<'a> {
    pool: &'a mut Pool,
    state: &'a State,
    now: Timestamp,
    runs: Vec<TaskPlacement>,
    /// The run to which more of a group's tasks on a node are added.
    run_at: FxHashMap<(JobId, u32, NodeId), usize>,
    mix: Mix,
    holders: Vec<Holder>,
    unbookable: FxHashSet<LineId>,
    cap_bookings: FxHashMap<QueueId, Option<CapBooking>>,
    /// Set aside for this round, since they would take what is kept for another.
    barred: Vec<LineId>,
}

impl<'a> Allocation<'a> {
    pub(super) fn new(pool: &'a mut Pool, state: &'a State, now: Timestamp) -> Self {
        let holders = state
            .reservations_in(&pool.name)
            .iter()
            .map(|reservation| Holder { reservation: reservation.clone(), booking: None })
            .collect();
        Self {
            mix: if pool.weighs_gpus { Mix::of(&pool.accounts.gpu_tasks) } else { Mix::default() },
            pool,
            state,
            now,
            holders,
            runs: Vec::new(),
            run_at: FxHashMap::default(),
            unbookable: FxHashSet::default(),
            cap_bookings: FxHashMap::default(),
            barred: Vec::new(),
        }
    }

    /// Places one task after another, each the best offer that fits, and counts them off `budget`.
    pub(super) fn run(mut self, budget: &mut usize) -> (Vec<TaskPlacement>, Vec<Reservation>) {
        let Pool { holds, accounts, room, .. } = &mut *self.pool;
        holds.start(self.state, accounts, room, &mut self.runs, *budget);
        *budget = budget.saturating_sub(self.runs.len());
        if accounts.shapes.any_fits(room) {
            accounts.doubts.renew();
        }
        while *budget > 0
            && let Some(offer) = self.next_that_fits()
        {
            match self.serve(offer) {
                Some(tasks) => *budget = budget.saturating_sub(tasks),
                None if self.barred.len() == BARRED_BEFORE_A_SURVEY && self.all_are_barred() => break,
                None => {
                    self.pool.accounts.set_parked(offer.line, true);
                    self.barred.push(offer.line);
                }
            }
        }
        self.holders.retain(|holder| self.pool.holders_offer(&holder.reservation).is_some());
        self.reserve_for_a_gang_to_grow_into();
        let Pool { holds, accounts, room, .. } = &mut *self.pool;
        self.barred.iter().for_each(|line| accounts.set_parked(*line, false));
        holds.start_elsewhere(self.state, accounts, room, &mut self.runs, budget);
        (self.runs, self.holders.into_iter().map(|holder| holder.reservation).collect())
    }

    /// The best offer that can start now. Those before it are parked.
    fn next_that_fits(&mut self) -> Option<Offer> {
        let Pool { accounts, room, .. } = &mut *self.pool;
        loop {
            let doubted = accounts.doubts.next_to_check();
            let offer = accounts.next_offer(Queues::ROOT)?;
            let line = doubted.unwrap_or(offer.line);
            let fits = accounts.shapes.fits(line.shape, room);
            // In a full pool this ends the round, without setting the whole backlog aside.
            (fits || accounts.shapes.any_fits(room)).then_some(())?;
            let need = accounts.shapes.need(line.shape);
            match accounts.capped_by(line.user, &need.total, Stakes::committed).map(|cap| cap.queue) {
                _ if !fits && !room.could_hold(need) => accounts.shelve(line),
                None if fits && doubted.is_none() => return Some(offer),
                None if fits => {}
                capped_by => accounts.park(line, capped_by),
            }
        }
    }

    /// Places the offer, or a holder before it. Returns how many tasks that was, or `None` if it is barred.
    fn serve(&mut self, offer: Offer) -> Option<usize> {
        let holders = self.review_holders(offer);
        for (at, &holder) in holders.iter().enumerate() {
            if self.pool.overtakes(offer, holder, self.state, self.now) {
                continue;
            }
            if self.pool.accounts.shapes.fits(holder.line.shape, &self.pool.room)
                && let Some(tasks) = self.place(holder, &holders[..at])
            {
                return Some(tasks);
            }
            if self.pool.accounts.would_cap(offer, holder) {
                return None;
            }
        }
        if self.is_kept_under_a_cap(offer) {
            return None;
        }
        let placed = self.place(offer, &holders);
        // One that fits only in kept room is as good as stuck.
        if placed.is_none() && self.has_vacancy() {
            self.reserve(offer, self.holders.len());
        }
        placed
    }

    /// Gives a reservation to the first in turn of those that do not fit, if that comes before `offer`, and returns
    /// the holders. A holder keeps its own as loads shift, or small tasks would always come first again.
    fn review_holders(&mut self, offer: Offer) -> Vec<Offer> {
        let holders = self.renew_holders();
        let mut passed = Vec::new();
        while let Some(stuck) = self.pool.first_stuck()
            && self.pool.accounts.compare(stuck, offer).is_ahead()
            && self.unbookable.len() < UNBOOKABLE_AT_MOST
        {
            let outranked =
                holders.iter().position(|holder| self.pool.accounts.compare(stuck, *holder).outranks());
            let Some(at) = outranked.or(self.has_vacancy().then_some(holders.len())) else { break };
            if holders[..at].iter().all(|holder| holder.line != stuck.line) && self.reserve(stuck, at) {
                break;
            }
            self.pool.accounts.set_stuck(stuck.line, false);
            passed.push(stuck.line);
        }
        passed.into_iter().for_each(|line| self.pool.accounts.set_stuck(line, true));
        self.renew_holders()
    }

    /// A pool that grows is seldom large enough for a gang unless room is kept, whether or not another wants it.
    fn reserve_for_a_gang_to_grow_into(&mut self) {
        if self.holders.is_empty()
            && self.state.queues().rules().scaling(&self.pool.name).is_some()
            && let Some(first) =
                self.pool.first_stuck().or_else(|| self.pool.accounts.next_offer(Queues::ROOT))
            && self.pool.accounts.shapes.need(first.line.shape).one_task().is_none()
            && self.pool.waits_only_for_room(first)
        {
            self.reserve(first, 0);
        }
    }

    /// Ends the reservations of those that no longer wait only for room, or for which none can be kept.
    fn renew_holders(&mut self) -> Vec<Offer> {
        let mut offers = Vec::new();
        for Holder { mut reservation, booking } in std::mem::take(&mut self.holders) {
            let Some(offer) = self.pool.holders_offer(&reservation).filter(|_| self.has_vacancy()) else {
                continue;
            };
            let booking = booking.or_else(|| {
                self.book(offer, &reservation.nodes, self.holders.len())
                    .inspect(|booking| reservation.nodes = booking.nodes())
            });
            if booking.is_some() {
                self.holders.push(Holder { reservation, booking });
                offers.push(offer);
            }
        }
        offers
    }

    fn has_vacancy(&self) -> bool {
        match &self.holders[..] {
            [only] => only.booking.as_ref().is_some_and(|booking| booking.is_doubtful),
            holders => holders.is_empty(),
        }
    }

    /// Makes it the holder at that position, if room can be kept for it.
    fn reserve(&mut self, offer: Offer, at: usize) -> bool {
        let Some(booking) = self.book(offer, &[], at) else { return false };
        let reservation = Reservation { job: offer.job, group: offer.group, nodes: booking.nodes() };
        self.holders.truncate(at);
        self.holders.push(Holder { reservation, booking: Some(booking) });
        true
    }

    fn book(&mut self, offer: Offer, previous: &[NodeId], at: usize) -> Option<Booking> {
        if self.unbookable.contains(&offer.line)
            || previous.is_empty() && self.unbookable.len() >= UNBOOKABLE_AT_MOST
        {
            return None;
        }
        let first = self.holders[..at].first().and_then(|first| first.booking.as_ref());
        let booking =
            Outlook::new(self.state, (&self.pool.accounts, &self.pool.room), &self.runs, offer, self.now)
                .book(previous, first);
        self.unbookable.extend(booking.is_none().then_some(offer.line));
        booking
    }

    /// Each holder's room, if such a task would still be there at its start and must leave it.
    fn kept_from(&self, need: &Need, yields: impl Fn(usize) -> bool) -> [Option<&Kept>; 2] {
        [0, 1].map(|at| {
            let booking = self.holders.get(at)?.booking.as_ref()?;
            (!booking.start.leaves_time_for(need, self.now) && yields(at)).then_some(&booking.kept)
        })
    }

    fn is_kept_under_a_cap(&mut self, offer: Offer) -> bool {
        let accounts = &self.pool.accounts;
        accounts.lineage(accounts.users[offer.line.user].leaf).filter(|account| account.is_capped()).any(
            |account| {
                let booking = self.cap_bookings.entry(account.queue.id).or_insert_with(|| {
                    Outlook::new(
                        self.state,
                        (accounts, &self.pool.room),
                        &self.runs,
                        accounts.first_parked(account)?,
                        self.now,
                    )
                    .book_cap(account.queue.id)
                });
                booking.as_ref().is_some_and(|booking| {
                    booking.bars(offer, accounts, self.now)
                        && !self.pool.overtakes(offer, booking.head, self.state, self.now)
                })
            },
        )
    }

    fn all_are_barred(&self) -> bool {
        let is_barred = |need: &Need| !self.pool.room.leaving(self.kept_from(need, |_| true)).fits(need);
        !self.holders.is_empty()
            && self.pool.starved(self.state, self.now).next().is_none()
            && self.pool.accounts.shapes.open().all(|(_, need)| is_barred(need))
    }

    /// It leaves their room to those `ahead`, which are the first of the holders, unless it overtakes them.
    fn place(&mut self, offer: Offer, ahead: &[Offer]) -> Option<usize> {
        let Pool { accounts, room, warmth, .. } = &*self.pool;
        let need = &*accounts.shapes.need(offer.line.shape).clone();
        let kept = self.kept_from(need, |at| {
            ahead.get(at).is_some_and(|holder| !self.pool.overtakes(offer, *holder, self.state, self.now))
        });
        let seating = room.leaving(kept);
        let yields = kept.map(|kept| kept.is_some());
        let spec = &accounts.jobs[&offer.job].spec;
        match need.one_task() {
            Some(part) => {
                let warm = warmth.best(
                    spec.groups[offer.group as usize].inputs(),
                    part,
                    (room, seating),
                    self.state.blobs(),
                );
                self.seat(offer, need, warm.or_else(|| seating.best(part, &self.mix))?, yields);
            }
            None => seating.gang(need)?.into_iter().for_each(|seat| self.seat(offer, need, seat, yields)),
        }
        self.pool.accounts.amend_unit(offer.job, |group, tasks| {
            tasks.waiting -= u32::from(group == offer.group);
            tasks.here.live += need
                .parts
                .iter()
                .find(|part| offer.group + part.offset == group)
                .map_or(0, |part| part.count);
        });
        self.holders
            .retain(|holder| (holder.reservation.job, holder.reservation.group) != (offer.job, offer.group));
        Some(need.tasks() as usize)
    }

    fn seat(&mut self, offer: Offer, need: &Need, Seat { offset, node, devices }: Seat, yields: [bool; 2]) {
        let Some(part) = need.parts.iter().find(|part| part.offset == offset) else { return };
        self.pool.room.amend(node, |space| space.take(&part.request, devices));
        for (holder, yields) in self.holders.iter_mut().zip(yields) {
            let Some(booking) = &mut holder.booking else { continue };
            let Some(later) = booking.kept.get_mut(&node) else { continue };
            if yields {
                later.expect(&part.request, devices);
            } else if !booking.start.leaves_time_for(need, self.now) {
                holder.booking = None;
            }
        }
        let run = TaskPlacement {
            job: offer.job,
            group: offer.group + offset,
            node,
            count: 1,
            devices,
            nomination: None,
        };
        match self.run_at.get(&(run.job, run.group, node)) {
            Some(&at) if devices == 0 => self.runs[at].count += 1,
            _ => {
                self.run_at.insert((run.job, run.group, node), self.runs.len());
                self.runs.push(run);
            }
        }
    }
}

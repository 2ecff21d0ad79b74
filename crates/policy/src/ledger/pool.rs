//! One pool: its free room, and the accounts of those who want it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{Clock, JobId, Name, NodeId, Packing, QueueId, Resources, Timestamp};
use allot_state::{ClockId, Job, Node, Reservation, State, TaskPlacement};

use super::accounts::{Accounts, QueueAccount, Stakes};
use super::booking::{Booking, Outlook};
use super::demand;
use super::holds::Holds;
use super::offer::{Offer, UserId};
use super::room::Room;
use super::warmth::Warmth;
use crate::need::Need;
use crate::preempt::{Docket, clocks};
use crate::prospects::suits;
use crate::shares::{Division, Standing};

pub(crate) struct Pool {
    pub(crate) name: Name,
    pub(crate) room: Room,
    pub(crate) accounts: Accounts,
    pub(super) holds: Holds,
    pub(super) warmth: Warmth,
    /// Whether tasks go where they spoil the fewest GPUs, rather than on the fewest nodes.
    pub(super) weighs_gpus: bool,
    pub(crate) docket: Docket,
    /// The nodes with more room than when they were last read.
    gained: Vec<NodeId>,
    reshaped: bool,
    /// The queues whose demand or share has moved since their clocks were last seen to.
    restless: BTreeSet<QueueId>,
}

impl Pool {
    pub(crate) fn build(name: &Name, capacity: &Resources, state: &State, is_sizing: bool) -> Self {
        let packing = state
            .queues()
            .rules()
            .pools
            .get(name)
            .filter(|_| !is_sizing)
            .map_or(Packing::Pack, |pool| pool.packing);
        let mut pool = Self {
            name: name.clone(),
            room: Room::new(capacity.clone(), packing),
            weighs_gpus: !is_sizing,
            accounts: Accounts::new(name.clone(), capacity.clone()),
            holds: Holds::default(),
            warmth: Warmth::default(),
            docket: Docket::default(),
            gained: Vec::new(),
            reshaped: false,
            restless: BTreeSet::new(),
        };
        state.nodes().all().values().for_each(|node| pool.read_node(node.id, Some(node)));
        state.jobs().live().for_each(|job| pool.read_job(job.id, state));
        pool.reopen();
        pool
    }

    pub(crate) fn read_node(&mut self, id: NodeId, node: Option<&Arc<Node>>) {
        let node = node.filter(|node| node.is_schedulable() && node.spec.pool == self.name);
        let change = self.room.set(id, node.map(AsRef::as_ref));
        self.holds.read_node(id, node);
        self.warmth.read_node(id, node.map(|node| &node.cached_blobs));
        self.gained.extend(change.gained_room.then_some(id));
        self.reshaped |= change.reshaped;
    }

    pub(crate) fn read_job(&mut self, id: JobId, state: &State) {
        let job = state.jobs().get(id).filter(|job| job.is_live() && job.admitted);
        let is_open = job.is_some_and(|job| state.is_open(&self.name, job));
        // What runs in a pool that has since been closed to it still counts there.
        let job = job.filter(|job| {
            is_open || job.groups.iter().any(|group| group.task_usage(&self.name) != Default::default())
        });
        let may_start = |job: &Job, group| is_open && suits(state, job, group, &self.name);
        self.accounts.read_job(id, job.map(AsRef::as_ref), may_start, state.queues());
    }

    /// After reading: brings back the work that may fit now. Returns whether the sizes or labels of
    /// the nodes have changed, and so perhaps any leaf's demand.
    pub(crate) fn reopen(&mut self) -> bool {
        let lines = self.accounts.shapes.reopen(&std::mem::take(&mut self.gained), self.reshaped, &self.room);
        self.room.tidy(self.accounts.shapes.filters());
        self.accounts.unpark(lines);
        self.accounts.close_retired();
        std::mem::take(&mut self.reshaped)
    }

    /// The demand of each leaf that has changed, or of all if the queues start `afresh`; and the
    /// most that each parent above them can want, if it has a `user_max`.
    pub(crate) fn take_demands(&mut self, afresh: bool) -> Vec<(QueueId, Resources)> {
        let mut leaves = std::mem::take(&mut self.accounts.stirred);
        if afresh {
            self.accounts.forget_entitlements();
            leaves.extend(
                self.accounts
                    .queues
                    .values()
                    .filter(|account| account.queue.leaf)
                    .map(|account| account.queue.id),
            );
        }
        self.restless.extend(&leaves);
        self.docket.stir(leaves.iter().filter_map(|leaf| self.accounts.queues.get(leaf)));
        let above = leaves.iter().flat_map(|leaf| self.accounts.lineage(*leaf).skip(1));
        let capped: BTreeMap<_, _> = above
            .filter(|parent| !parent.limits.user_cap.is_empty())
            .map(|parent| (parent.queue.id, parent))
            .collect();
        let ceilings =
            capped.into_iter().map(|(id, parent)| (id, demand::ceiling(parent, &self.accounts, &self.room)));
        leaves
            .iter()
            .map(|&leaf| (leaf, demand::of_leaf(leaf, &self.accounts, &self.room)))
            .chain(ceilings)
            .collect()
    }

    pub(super) fn adopt(&mut self, division: Division) {
        self.restless.extend(division.entitlements.iter().map(|(queue, _)| *queue));
        self.accounts.adopt(division);
    }

    /// Adds the queues that have a clock and may have come to need it started or stopped.
    pub(super) fn take_restless(&mut self, queues: &mut BTreeSet<(QueueId, Name)>) {
        self.restless.extend(&self.accounts.stirred);
        for id in std::mem::take(&mut self.restless) {
            let has_clock =
                |account: &&QueueAccount| Clock::ALL.iter().any(|clock| account.floors().has(*clock));
            let mut watched = self.accounts.lineage(id).filter(has_clock).peekable();
            if watched.peek().is_some() {
                queues.extend(watched.map(|account| (account.queue.id, self.name.clone())));
                self.accounts.set_asks(id, demand::asks(id, &self.accounts, &self.room));
            }
        }
    }

    pub(super) fn standing(&self, queue: QueueId) -> Option<Standing> {
        let account = self.accounts.queues.get(&queue)?;
        let usage = account.stakes.usage.clone();
        let asks = account.asks.keys().cloned().collect();
        Some(Standing { queue, pool: self.name.clone(), usage, asks })
    }

    /// Takes tasks that another pool has placed out of those that wait here.
    pub(super) fn withdraw(&mut self, run: &TaskPlacement) {
        if run.nomination.is_none() {
            self.accounts
                .amend(run.job, run.group, |tasks| tasks.waiting = tasks.waiting.saturating_sub(run.count));
        }
    }

    /// The first in turn of those that have been parked for want of room, and want nothing else.
    pub(super) fn first_stuck(&mut self) -> Option<Offer> {
        loop {
            let offer = self.accounts.first_stuck()?;
            let need = self.accounts.shapes.need(offer.line.shape);
            match self
                .accounts
                .capped_by(offer.line.user, &need.total, Stakes::committed)
                .map(|cap| cap.queue)
            {
                Some(queue) => self.accounts.park(offer.line, Some(queue)),
                None => return Some(offer),
            }
        }
    }

    /// `None` unless the holder still waits, and only for room.
    pub(crate) fn holders_offer(&self, reservation: &Reservation) -> Option<Offer> {
        self.accounts
            .offer_of(reservation.job, reservation.group)
            .filter(|offer| self.waits_only_for_room(*offer))
    }

    pub(super) fn waits_only_for_room(&self, offer: Offer) -> bool {
        let need = self.accounts.shapes.need(offer.line.shape);
        self.accounts.capped_by(offer.line.user, &need.total, Stakes::committed).is_none()
            && self.room.could_hold(need)
    }

    /// Those for which room is kept, as of `now`.
    pub(crate) fn bookings(&self, state: &State, now: Timestamp) -> Vec<(Offer, Booking)> {
        let mut bookings = Vec::<(Offer, Booking)>::new();
        for reservation in state.reservations_in(&self.name) {
            let first = bookings.first().map(|(_, booking)| booking);
            let book = |holder| {
                Outlook::new(state, (&self.accounts, &self.room), &[], holder, now)
                    .book(&reservation.nodes, first)
            };
            let booked = self.holders_offer(reservation).and_then(|holder| Some((holder, book(holder)?)));
            bookings.extend(booked);
        }
        bookings
    }

    /// Whether it could run here but for a cap that is written for every pool. No dearer pool should grow for it then.
    pub(crate) fn holds_back(&self, user: UserId, need: &Need) -> bool {
        let Some(cap) = self.accounts.capped_by(user, &need.total, Stakes::committed) else { return false };
        let own = self.accounts.queues[&cap.queue].queue.settings.pools.get(&self.name);
        (cap.per_user || own.is_none_or(|own| own.max.is_empty()))
            && cap.limit.admits(&Resources::ZERO, &need.total) > 0
            && self.room.could_hold(need)
    }

    /// The groups that it holds back.
    pub(super) fn held_back(&self) -> impl Iterator<Item = (JobId, u32)> {
        let lines = self.accounts.users.iter().flat_map(move |(id, user)| {
            user.lines
                .iter()
                .filter(move |(shape, _)| self.holds_back(id, self.accounts.shapes.need(**shape)))
        });
        lines.flat_map(|(_, line)| line.offers.iter()).map(|offer| (offer.job, offer.group))
    }

    /// Whether `offer` may take the room that is kept for `holder`: it outranks it, or could preempt it.
    pub(crate) fn overtakes(&self, offer: Offer, holder: Offer, state: &State, now: Timestamp) -> bool {
        let is_below =
            |of: Offer, queue| self.accounts.is_below(self.accounts.users[of.line.user].leaf, queue);
        let is_short = |id: &ClockId| {
            let account = &self.accounts.queues[&id.queue];
            account.floors().is_under(
                id.clock,
                &account.stakes.usage,
                self.accounts.shapes.request(offer.line.shape),
            )
        };
        self.accounts.compare(offer, holder).outranks()
            || self
                .starved(state, now)
                .any(|id| is_below(offer, id.queue) && !is_below(holder, id.queue) && is_short(id))
    }

    /// The clocks that have fired here.
    pub(crate) fn starved<'a>(&self, state: &'a State, now: Timestamp) -> impl Iterator<Item = &'a ClockId> {
        clocks(state.queues())
            .filter(move |(id, fires)| *fires <= now && id.pool == self.name)
            .map(|(id, _)| id)
    }
}

//! Whose task comes next. Every level keeps its children's offers in order, so a change ranks only its own path again.

use std::cmp::Reverse;

use allot_model::{JobId, Order, Precedence, QueueId, QueueSettings, Resources, Timestamp, Weight};
use allot_state::Queues;

use super::{Accounts, Lane, QueueAccount, UserAccount};
use crate::ledger::offer::{LineId, Offer, Party, ShapeId, UserId};
use crate::load::{Level, Ratio, guarantee_used, load};
use crate::need::Need;

/// Under `shortest_first`, a job counts as having come later by this many times its limit. So those that come
/// together go shortest first, and none is passed for longer than a few times what it asks for itself.
const DELAY_PER_LIMIT: u32 = 4;

/// What orders one user's jobs of one priority.
pub(super) fn job_load(
    leaf: &QueueSettings,
    (usage, submitted_at): (&Resources, Timestamp),
    need: &Need,
    capacity: &Resources,
) -> Ratio {
    match leaf.order {
        Order::Fair => {
            let [used, asked] =
                [usage, &need.total].map(|amount| load(amount, &need.total, capacity, Weight::ONE));
            // Or a gang whose small driver runs would for ever stand behind new jobs.
            if used < asked { Ratio::ZERO } else { used }
        }
        Order::Fifo => Ratio::ZERO,
        Order::ShortestFirst => {
            let delay = need
                .time_limit
                .map_or(leaf.ageing, |limit| limit.saturating_mul(DELAY_PER_LIMIT).min(leaf.ageing));
            Ratio::new((submitted_at + delay).0, 1u8)
        }
    }
}

/// A user's best offer, as it stands among those of the leaf's other users.
pub(super) fn among_users(
    best: Offer,
    request: &Resources,
    usage: &Resources,
    leaf: &QueueSettings,
    capacity: &Resources,
) -> Offer {
    let class = if leaf.precedence == Precedence::PriorityFirst { best.class } else { 0 };
    Offer { class, load: load(usage, request, capacity, Weight::ONE), ..best }
}

/// A queue's best offer, as it stands among those of its siblings. `level` is their parent's.
pub(super) fn among_queues(
    best: Offer,
    request: &Resources,
    account: &QueueAccount,
    level: &Level,
    capacity: &Resources,
) -> Offer {
    let usage = &account.stakes.usage;
    let (class, load) = match guarantee_used(&account.limits.guarantee, usage, request, capacity) {
        Some(used) => (0, used),
        None => (1, account.load(level, usage, request, capacity)),
    };
    // Priority is a matter within a queue: it must not win room from another.
    Offer { class, load, priority: Reverse(0), ..best }
}

impl Accounts {
    /// The task whose turn it is, of those below `queue`.
    pub(crate) fn next_offer(&self, queue: QueueId) -> Option<Offer> {
        self.queues.get(&queue)?.offers.open.best()
    }

    /// The same of those that are parked for want of room.
    pub(crate) fn first_stuck(&self) -> Option<Offer> {
        self.queues.get(&Queues::ROOT)?.offers.stuck.best()
    }

    /// The same of those below the queue that are parked, for want of room or by its caps.
    pub(crate) fn first_parked(&self, account: &QueueAccount) -> Option<Offer> {
        let lines =
            account.parked.iter().filter_map(|line| self.users.get(line.user)?.lines.get(&line.shape));
        let offers = lines.filter_map(|line| line.offers.best()).chain(account.offers.stuck.best());
        let is_possible =
            |offer: &Offer| account.limits.forbids(self.shapes.request(offer.line.shape)).is_none();
        offers
            .filter(is_possible)
            .reduce(|first, other| if self.compare(other, first).is_ahead() { other } else { first })
    }

    /// `None` unless the group has a task that could start here.
    pub(crate) fn offer_of(&self, job: JobId, group: u32) -> Option<Offer> {
        self.jobs.get(&job)?.groups.get(group as usize)?.filed
    }

    /// Sets a line aside until there is room for it or, if `capped_by` names a queue, until that uses less.
    pub(crate) fn park(&mut self, line: LineId, capped_by: Option<QueueId>) {
        match capped_by.and_then(|queue| self.queues.get_mut(&queue)) {
            Some(account) => drop(account.parked.insert(line)),
            None => self.shapes.park(line),
        }
        self.set_lane(line, if capped_by.is_some() { Lane::Aside } else { Lane::Stuck });
    }

    /// Sets aside a line that no node could hold.
    pub(crate) fn shelve(&mut self, line: LineId) {
        self.shapes.park(line);
        self.set_lane(line, Lane::Aside);
    }

    /// Brings back these `lines`, and those under caps that may have eased. A line that has gone
    /// is passed over, and one that is still stuck is parked again when its turn comes.
    pub(crate) fn unpark(&mut self, mut lines: Vec<LineId>) {
        for queue in std::mem::take(&mut self.relieved) {
            lines.extend(
                self.queues
                    .get_mut(&queue)
                    .into_iter()
                    .flat_map(|account| std::mem::take(&mut account.parked)),
            );
        }
        lines.into_iter().for_each(|line| self.set_parked(line, false));
    }

    /// Brings back every line below `queue`, whatever it was parked for.
    pub(crate) fn unpark_below(&mut self, queue: QueueId, queues: &Queues) {
        let Some(account) = self.queues.get(&queue) else { return };
        let lines = account.users.values().flat_map(|&user| {
            let parked = self.users[user].lines.iter().filter(|(_, line)| line.lane != Lane::Open);
            parked.map(move |(&shape, _)| LineId { user, shape })
        });
        lines.collect::<Vec<_>>().into_iter().for_each(|line| self.set_parked(line, false));
        queues.children(queue).for_each(|child| self.unpark_below(child.id, queues));
    }

    pub(crate) fn set_parked(&mut self, id: LineId, parked: bool) {
        self.set_lane(id, if parked { Lane::Aside } else { Lane::Open });
    }

    /// Takes a line out of those that are stuck, to see who comes after it, or puts it back.
    pub(crate) fn set_stuck(&mut self, id: LineId, stuck: bool) {
        self.set_lane(id, if stuck { Lane::Stuck } else { Lane::Aside });
    }

    fn set_lane(&mut self, id: LineId, lane: Lane) {
        let Some(user) = self.users.get_mut(id.user) else { return };
        if let Some(line) = user.lines.get_mut(&id.shape) {
            line.lane = lane;
            user.refile_line(id.shape);
            self.refile_user(id.user);
        }
    }

    pub(super) fn refile_user(&mut self, id: UserId) {
        let user = &mut self.users[id];
        let Some(leaf) = self.queues.get_mut(&user.leaf) else { return };
        let usage = &user.stakes.usage;
        let settings = &leaf.queue.settings;
        leaf.offers.refile(&mut user.filed, &user.offers, |best| {
            among_users(best, self.shapes.request(best.line.shape), usage, settings, &self.capacity)
        });
        let offer = user.filed.open;
        let waiting = (user.lines.keys().copied(), &self.shapes);
        self.doubts.review(Party::User(id), offer.map(|offer| offer.line), waiting, |_| false);
        let leaf = user.leaf;
        self.refile_lineage(leaf);
    }

    pub(super) fn refile_lineage(&mut self, queue: QueueId) {
        let mut next = Some(queue);
        while let Some(queue) = next {
            next = self.refile_queue(queue);
        }
    }

    /// Returns the queue's parent.
    pub(super) fn refile_queue(&mut self, id: QueueId) -> Option<QueueId> {
        let parent_id = self.queues.get(&id)?.queue.parent?;
        let [Some(account), Some(parent)] = self.queues.get_disjoint_mut([&id, &parent_id]) else {
            return None;
        };
        let mut filed = std::mem::take(&mut account.filed);
        parent.offers.refile(&mut filed, &account.offers, |best| {
            among_queues(best, self.shapes.request(best.line.shape), account, &parent.level, &self.capacity)
        });
        let offer = filed.open;
        account.filed = filed;
        let is_within = |request: &Resources| {
            guarantee_used(&account.limits.guarantee, &account.stakes.usage, request, &self.capacity)
                .is_some()
        };
        let waiting = (account.shapes.keys().copied(), &self.shapes);
        let could_beat = |other: &Resources| offer.is_some_and(|offer| offer.class > 0) && is_within(other);
        self.doubts.review(Party::Queue(id), offer.map(|offer| offer.line), waiting, could_beat);
        Some(parent_id)
    }
}

impl UserAccount {
    pub(super) fn refile_line(&mut self, shape: ShapeId) {
        let Some(line) = self.lines.get_mut(&shape) else { return };
        self.offers.open.refile(&mut line.filed.open, line.offers.best().filter(|_| line.lane == Lane::Open));
        self.offers
            .stuck
            .refile(&mut line.filed.stuck, line.offers.best().filter(|_| line.lane == Lane::Stuck));
        if line.waiting == 0 {
            self.lines.remove(&shape);
        }
    }
}

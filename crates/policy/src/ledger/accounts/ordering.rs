//! Keeps the asks in order.
//!
//! Every entity keeps its children's asks sorted, so a change re-ranks only its own path to the root.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use allot_model::{JobId, Precedence, QueueId, Resources};
use allot_state::Queues;

use super::Accounts;
use super::records::{QueueAccount, UserAccount};
use crate::dominant_share::{dominant_share, guarantee_used};
use crate::ledger::ask::{Ask, Entity, UserId};

impl Accounts {
    /// The first active ask below `queue`.
    pub(crate) fn next_ask(&self, queue: QueueId) -> Option<Ask> {
        self.queues.get(&queue).filter(|account| !account.is_barred)?.asks.active.best()
    }

    /// Takes the active asks below a queue out of the order, or puts them back.
    pub(crate) fn set_queue_barred(&mut self, queue: QueueId, is_barred: bool) {
        self.queues.entry(queue).and_modify(|account| account.is_barred = is_barred);
        self.reindex_queues(vec![queue]);
    }

    /// The first of the asks that are blocked for lack of free resources.
    pub(crate) fn first_blocked(&self) -> Option<Ask> {
        self.queues.get(&Queues::ROOT)?.asks.blocked.best()
    }

    /// The first of the asks below the queue that are blocked, or that are parked by the queue's caps.
    pub(crate) fn first_parked(&self, account: &QueueAccount) -> Option<Ask> {
        let asks = self.capped_asks(account).chain(account.asks.blocked.best());
        let is_possible = |ask: &Ask| account.limits.forbids(self.shapes.request(ask.line.shape)).is_none();
        asks.filter(is_possible)
            .reduce(|first, other| if self.compare(other, first).is_ahead() { other } else { first })
    }

    /// The group's ask, or `None` if the group has no task that could start in this pool.
    pub(crate) fn ask_of(&self, job: JobId, group: u32) -> Option<Ask> {
        Some(self.jobs.get(&job)?.groups.get(group as usize)?.indexed.as_ref()?.scored(&self.scale))
    }

    /// Ranks a user's best ask among those of the leaf's other users.
    pub(super) fn rank_user(&self, user: &UserAccount, leaf: &QueueAccount, best: Ask) -> Ask {
        let request = self.shapes.request(best.line.shape);
        let score = match leaf.past_role.blends_children {
            true => self.blend_of_user(user, request, 1),
            false => dominant_share(&user.usage.projected, request, &self.scale),
        };
        let class = if leaf.queue.settings.precedence == Precedence::PriorityFirst { best.class } else { 0 };
        Ask { class, score, past: user.past.rank, ..best }
    }

    /// Ranks a queue's best ask among those of its siblings.
    pub(super) fn rank_queue(&self, account: &QueueAccount, parent: &QueueAccount, best: Ask) -> Ask {
        let usage = &account.usage.projected;
        let request = self.shapes.request(best.line.shape);
        let share = || account.dominant_share(&parent.contention, usage, request, &self.capacity);
        let guaranteed = guarantee_used(&account.limits.guarantee, usage, request, &self.capacity);
        let is_blended =
            guaranteed.is_none() && parent.past_role.blends_children && !self.is_owed(account, best);
        let (class, score) = match guaranteed {
            Some(used) => (0, used),
            None if is_blended => (1, self.blend_of_queue(account, parent, request, 1)),
            None => (1, account.for_weight(share())),
        };
        // Priority applies only within a queue. It must not win resources from another queue.
        Ask { class, is_blended, score, priority: Reverse(0), past: account.past.rank, ..best }
    }

    /// Ranks the user again, and the queues above.
    pub(super) fn reindex_user(&mut self, id: UserId) {
        let mut next = Some(self.reindex_in_leaf(id));
        while let Some(queue) = next {
            next = self.reindex_in_parent(queue);
        }
    }

    /// As [`Self::reindex_user`] for each user, but ranks each queue only once.
    pub(super) fn reindex_users(&mut self, mut users: Vec<UserId>) {
        users.sort_unstable();
        users.dedup();
        let leaves = users.into_iter().map(|id| self.reindex_in_leaf(id)).collect();
        self.reindex_queues(leaves);
    }

    /// Ranks these queues and those above them again, each only once.
    pub(super) fn reindex_queues(&mut self, queues: Vec<QueueId>) {
        let with_depth = |id| Some((self.queues.get(&id)?.path.len(), id));
        let mut queues = BTreeSet::from_iter(queues.into_iter().filter_map(with_depth));
        while let Some((depth, id)) = queues.pop_last() {
            queues.extend(self.reindex_in_parent(id).map(|parent| (depth - 1, parent)));
        }
    }

    /// Returns the leaf.
    fn reindex_in_leaf(&mut self, id: UserId) -> QueueId {
        let user = &self.users[id];
        let Some(leaf) = self.queues.get(&user.leaf) else { return user.leaf };
        let asks = user.asks.best(|best| self.rank_user(user, leaf, best));
        let line = asks.active.map(|ask| ask.line);
        let is_blended = leaf.past_role.blends_children;
        self.fit_checks.review(Entity::User(id), line, &user.sizes, &self.shapes, |_| is_blended);
        let user = &mut self.users[id];
        if let Some(leaf) = self.queues.get_mut(&user.leaf) {
            leaf.asks.reindex(&mut user.indexed, asks);
        }
        let is_contender = !user.lines.is_empty() && (is_blended || !user.usage.projected.is_zero());
        if std::mem::replace(&mut user.is_contender, is_contender) != is_contender {
            _ = if is_contender { self.contenders.insert(id) } else { self.contenders.remove(&id) };
        }
        user.leaf
    }

    /// Returns the parent.
    fn reindex_in_parent(&mut self, id: QueueId) -> Option<QueueId> {
        let account = self.queues.get(&id)?;
        let parent_id = account.queue.parent?;
        let parent = self.queues.get(&parent_id)?;
        let mut asks = account.asks.best(|best| self.rank_queue(account, parent, best));
        asks.active.take_if(|_| account.is_barred);
        let is_within = |request: &Resources| {
            guarantee_used(&account.limits.guarantee, &account.usage.projected, request, &self.capacity)
                .is_some()
        };
        let could_beat = |other: &Resources| {
            asks.active.is_some_and(|ask| ask.is_blended || ask.class > 0 && is_within(other))
        };
        let line = asks.active.map(|ask| ask.line);
        self.fit_checks.review(Entity::Queue(id), line, &account.sizes, &self.shapes, could_beat);
        if let [Some(account), Some(parent)] = self.queues.get_disjoint_mut([&id, &parent_id]) {
            parent.asks.reindex(&mut account.indexed, asks);
        }
        Some(parent_id)
    }
}

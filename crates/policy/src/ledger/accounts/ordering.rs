//! Keeps the asks in order, and parks those that cannot start.
//!
//! Every entity keeps its children's asks sorted, so a change re-ranks only its own path to the root.

use std::cmp::Reverse;

use allot_model::{JobId, Precedence, QueueId, QueueSettings, Resources};
use allot_state::Queues;

use super::Accounts;
use super::records::{LineState, QueueAccount, UserAccount};
use crate::dominant_share::{Contention, dominant_share, guarantee_used};
use crate::ledger::ask::{Ask, Entity, LineId, ShapeId, UserId};

/// Ranks a user's best ask among those of the leaf's other users.
pub(super) fn among_users(
    best: Ask,
    request: &Resources,
    usage: &Resources,
    leaf: &QueueSettings,
    capacity: &Resources,
) -> Ask {
    let class = if leaf.precedence == Precedence::PriorityFirst { best.class } else { 0 };
    Ask { class, score: dominant_share(usage, request, capacity), ..best }
}

impl QueueAccount {
    /// Ranks the queue's best ask among those of its siblings. `parent` is the contention in their parent.
    pub(super) fn rank(
        &self,
        best: Ask,
        request: &Resources,
        parent: &Contention,
        capacity: &Resources,
    ) -> Ask {
        let usage = &self.usage.projected;
        let (class, score) = match guarantee_used(&self.limits.guarantee, usage, request, capacity) {
            Some(used) => (0, used),
            None => (1, self.weighted_share(parent, usage, request, capacity)),
        };
        // Priority applies only within a queue. It must not win resources from another queue.
        Ask { class, score, priority: Reverse(0), ..best }
    }
}

impl Accounts {
    /// The first active ask below `queue`.
    pub(crate) fn next_ask(&self, queue: QueueId) -> Option<Ask> {
        self.queues.get(&queue)?.asks.active.best()
    }

    /// The first of the asks that are blocked for lack of free resources.
    pub(crate) fn first_blocked(&self) -> Option<Ask> {
        self.queues.get(&Queues::ROOT)?.asks.blocked.best()
    }

    /// The first of the asks below the queue that are blocked, or that are parked by the queue's caps.
    pub(crate) fn first_parked(&self, account: &QueueAccount) -> Option<Ask> {
        let lines =
            account.parked.iter().filter_map(|line| self.users.get(line.user)?.lines.get(&line.shape));
        let asks = lines.filter_map(|line| line.asks.best()).chain(account.asks.blocked.best());
        let is_possible = |ask: &Ask| account.limits.forbids(self.shapes.request(ask.line.shape)).is_none();
        asks.filter(is_possible)
            .reduce(|first, other| if self.compare(other, first).is_ahead() { other } else { first })
    }

    /// The group's ask, or `None` if the group has no task that could start in this pool.
    pub(crate) fn ask_of(&self, job: JobId, group: u32) -> Option<Ask> {
        self.jobs.get(&job)?.groups.get(group as usize)?.indexed
    }

    /// Parks a line until resources are free for it or, if `capped_by` names a queue, until that queue's
    /// usage falls.
    pub(crate) fn park(&mut self, line: LineId, capped_by: Option<QueueId>) {
        match capped_by.and_then(|queue| self.queues.get_mut(&queue)) {
            Some(account) => drop(account.parked.insert(line)),
            None => self.shapes.park(line),
        }
        self.set_state(line, if capped_by.is_some() { LineState::Parked } else { LineState::Blocked });
    }

    /// Parks a line that would fit on no node even if the pool were empty.
    pub(crate) fn park_infeasible(&mut self, line: LineId) {
        self.shapes.park(line);
        self.set_state(line, LineState::Parked);
    }

    /// Unparks `lines`, and the lines under caps whose usage has fallen. A line that no longer exists is
    /// skipped. A line that still cannot start is parked again when it comes first.
    pub(crate) fn unpark(&mut self, mut lines: Vec<LineId>) {
        for queue in std::mem::take(&mut self.usage_fell) {
            if let Some(account) = self.queues.get_mut(&queue) {
                lines.extend(std::mem::take(&mut account.parked));
            }
        }
        lines.into_iter().for_each(|line| self.set_parked(line, false));
    }

    /// Unparks every line below `queue`, whatever it was parked for.
    pub(crate) fn unpark_below(&mut self, queue: QueueId, queues: &Queues) {
        let Some(account) = self.queues.get(&queue) else { return };
        let lines = account.users.values().flat_map(|&user| {
            let parked = self.users[user].lines.iter().filter(|(_, line)| line.state != LineState::Active);
            parked.map(move |(&shape, _)| LineId { user, shape })
        });
        lines.collect::<Vec<_>>().into_iter().for_each(|line| self.set_parked(line, false));
        queues.children(queue).for_each(|child| self.unpark_below(child.id, queues));
    }

    pub(crate) fn set_parked(&mut self, id: LineId, parked: bool) {
        self.set_state(id, if parked { LineState::Parked } else { LineState::Active });
    }

    pub(crate) fn set_state(&mut self, id: LineId, state: LineState) {
        let Some(user) = self.users.get_mut(id.user) else { return };
        if let Some(line) = user.lines.get_mut(&id.shape) {
            line.state = state;
            user.reindex_line(id.shape);
            self.reindex_user(id.user);
        }
    }

    pub(super) fn reindex_user(&mut self, id: UserId) {
        let user = &mut self.users[id];
        let Some(leaf) = self.queues.get_mut(&user.leaf) else { return };
        let usage = &user.usage.projected;
        let settings = &leaf.queue.settings;
        leaf.asks.reindex(&mut user.indexed, &user.asks, |best| {
            among_users(best, self.shapes.request(best.line.shape), usage, settings, &self.capacity)
        });
        let line = user.indexed.active.map(|ask| ask.line);
        self.fit_checks.review(Entity::User(id), line, user.lines.keys().copied(), &self.shapes, |_| false);
        let leaf = user.leaf;
        self.reindex_ancestors(leaf);
    }

    pub(super) fn reindex_ancestors(&mut self, queue: QueueId) {
        let mut next = Some(queue);
        while let Some(queue) = next {
            next = self.reindex_queue(queue);
        }
    }

    /// Ranks the queue's asks again in its parent, and returns the parent.
    pub(super) fn reindex_queue(&mut self, id: QueueId) -> Option<QueueId> {
        let parent_id = self.queues.get(&id)?.queue.parent?;
        let [Some(account), Some(parent)] = self.queues.get_disjoint_mut([&id, &parent_id]) else {
            return None;
        };
        let mut indexed = std::mem::take(&mut account.indexed);
        parent.asks.reindex(&mut indexed, &account.asks, |best| {
            account.rank(best, self.shapes.request(best.line.shape), &parent.contention, &self.capacity)
        });
        let ask = indexed.active;
        account.indexed = indexed;
        let is_within = |request: &Resources| {
            guarantee_used(&account.limits.guarantee, &account.usage.projected, request, &self.capacity)
                .is_some()
        };
        let waiting = account.shapes.keys().copied();
        let could_beat = |other: &Resources| ask.is_some_and(|ask| ask.class > 0) && is_within(other);
        self.fit_checks.review(Entity::Queue(id), ask.map(|ask| ask.line), waiting, &self.shapes, could_beat);
        Some(parent_id)
    }
}

impl UserAccount {
    pub(super) fn reindex_line(&mut self, shape: ShapeId) {
        let Some(line) = self.lines.get_mut(&shape) else { return };
        let best_if = |state| line.asks.best().filter(|_| line.state == state);
        self.asks.active.reindex(&mut line.indexed.active, best_if(LineState::Active));
        self.asks.blocked.reindex(&mut line.indexed.blocked, best_if(LineState::Blocked));
        if line.waiting == 0 {
            self.lines.remove(&shape);
        }
    }
}

//! Past usage, as the order of service sees it. Fair shares, starvation and preemption never see it.
//!
//! By default it only breaks ties. Below a queue with a `usage_half_life`, an entity's score is a blend of its
//! past and its present usage.

use std::time::Duration;

use allot_model::{Clock, Name, QueueId, Resources, Timeout, Weight};
use allot_state::{Job, PastUsage, Queue, State};

use super::Accounts;
use super::records::{QueueAccount, Usage, UserAccount};
use crate::dominant_share::{FULL, Ratio, dominant_share};
use crate::ledger::ask::{Ask, UserId};

/// Past usage counts for this many times as much as present usage. With no present usage in the score, whoever
/// is behind would take the whole pool, and with long tasks would end up far ahead.
const PAST_PARTS: u128 = 31;
/// A side is a rival only if it would stay ahead after growing by one part in this many, and by one more task. Keeping
/// gaps idles resources and slows rounds, which a small difference is not worth.
const GROWTH_MARGIN: u64 = 4;
/// Past usage has a finer unit than a dominant share.
const UNITS_PER_SHARE: u64 = PastUsage::WHOLE / FULL;

/// The past usage of a queue or a user, as of the last step.
#[derive(Clone, Copy, Default)]
pub(super) struct Past {
    /// Usage for weight, in a form that changes only when the entity is charged. The least has used least.
    pub(super) rank: u128,
    /// The decayed mean of the entity's dominant share. It is up to date only where it is blended.
    mean: u64,
}

impl Past {
    pub(super) fn of_queue(state: &State, queue: &Queue, pool: &str) -> Self {
        Self::new(state.past_usage(queue.id, None, pool), queue.settings.weight, state)
    }

    pub(super) fn of_user(state: &State, leaf: QueueId, user: &Name, pool: &str) -> Self {
        Self::new(state.past_usage(leaf, Some(user), pool), Weight::ONE, state)
    }

    fn new(usage: PastUsage, weight: Weight, state: &State) -> Self {
        Self { rank: usage.rank(weight), mean: usage.at(state.usage_stepped_at()) }
    }

    fn blend(self, dominant_share: Ratio) -> Ratio {
        Ratio::new(
            u128::from(self.mean) * PAST_PARTS + u128::from(dominant_share.times(UNITS_PER_SHARE)),
            1u8,
        )
    }
}

/// What past usage means for one queue.
#[derive(Clone, Copy)]
pub(super) struct PastRole {
    /// The scores of the queue's children, or of a leaf's users, are blends.
    pub(super) blends_children: bool,
    /// Some queue above blends its children, so this queue's fair share can affect the order.
    pub(super) is_below_half_life: bool,
}

impl PastRole {
    pub(super) fn new(queue: &Queue, parent: Option<Self>) -> Self {
        let own = queue.settings.preemption;
        // Preemption between users would take back whatever past usage gave to one of them.
        let evens_out_users =
            queue.leaf && own.within_queue && own.preemptable && own.within_queue_timeout != Timeout::NEVER;
        Self {
            blends_children: queue.settings.usage_half_life.is_some() && !evens_out_users,
            is_below_half_life: parent
                .is_some_and(|parent| parent.blends_children || parent.is_below_half_life),
        }
    }
}

/// A waiting task whose side is well ahead of another's, where past usage counts.
pub(crate) struct Rival {
    pub(crate) ask: Ask,
    pub(crate) half_life: Duration,
    /// The queue at which the two sides part.
    pub(crate) parent: QueueId,
    /// The side's queue. It is `None` if the two are users of one leaf.
    queue: Option<QueueId>,
}

impl Rival {
    /// Whether the job is on the rival's side.
    pub(crate) fn has(&self, job: &Job, accounts: &Accounts) -> bool {
        accounts.jobs.get(&job.id).is_some_and(|own| match self.queue {
            Some(queue) => accounts.is_below(job.queue, queue),
            None => own.user == self.ask.line.user,
        })
    }
}

impl Accounts {
    /// The queue's score once it has started this many more tasks. A score counts the task that it is for, or else
    /// the side with the larger tasks would overshoot by more at each turn.
    pub(super) fn blend_of_queue(
        &self,
        account: &QueueAccount,
        parent: &QueueAccount,
        request: &Resources,
        tasks: u64,
    ) -> Ratio {
        let mut usage = account.usage.projected.clone();
        usage.add_times(request, tasks);
        account.for_weight(account.past.blend(account.dominant_share(
            &parent.contention,
            &usage,
            request,
            &self.capacity,
        )))
    }

    /// As [`Self::blend_of_queue`], for a user.
    pub(super) fn blend_of_user(&self, user: &UserAccount, request: &Resources, tasks: u64) -> Ratio {
        let mut usage = user.usage.projected.clone();
        usage.add_times(request, tasks);
        user.past.blend(dominant_share(&usage, request, &self.capacity))
    }

    /// Whether the ask's side at `top` must be served before past usage counts. That is so if a queue on its path
    /// is entitled to more, and the queues above that one, up to `top`, are under their fair shares.
    pub(super) fn is_owed(&self, top: &QueueAccount, ask: Ask) -> bool {
        let request = self.shapes.request(ask.line.shape);
        for id in &self.queues[&self.leaf_of(ask)].path[top.path.len() - 1..] {
            let account = &self.queues[id];
            if account.is_entitled(request) {
                return true;
            }
            if !account.thresholds().is_under_share(&account.usage.projected, request) {
                break;
            }
        }
        false
    }

    /// Whether a queue at or below `top` is entitled to more for its first active ask.
    pub(crate) fn has_entitled_below(&self, top: QueueId) -> bool {
        self.queues.values().filter(|account| account.path.contains(&top)).any(|account| {
            account
                .asks
                .active
                .best()
                .is_some_and(|ask| account.is_entitled(self.shapes.request(ask.line.shape)))
        })
    }

    /// The rivals of an ask, from its leaf up: at each queue that blends, the first ask of another side, if that has more
    /// such tasks waiting.
    pub(crate) fn rivals(&self, ask: Ask) -> Vec<Rival> {
        let user = &self.users[ask.line.user];
        let leaf = &self.queues[&user.leaf];
        let request = self.shapes.request(ask.line.shape);
        let mut rivals = Vec::new();
        if !(leaf.past_role.blends_children || leaf.past_role.is_below_half_life)
            || self.ancestors(user.leaf).any(|account| account.is_entitled(request))
        {
            return rivals;
        }
        for parent in self.ancestors(user.leaf).filter(|account| account.past_role.blends_children) {
            // A ledger that only answers questions has found no ask to be blocked.
            for other in [parent.asks.blocked.best(), parent.asks.active.best()].into_iter().flatten() {
                let their_user = &self.users[other.line.user];
                let their_leaf = &self.queues[&their_user.leaf];
                let wanted = self.shapes.request(other.line.shape);
                let [ours, theirs] = [leaf, their_leaf].map(|leaf| leaf.path.get(parent.path.len()).copied());
                let well_ahead = |usage: &Usage| 2 + usage.projected.count_fitting(wanted) / GROWTH_MARGIN;
                let is_ahead = match ours.zip(theirs) {
                    Some((ours, theirs)) => {
                        let blend = |id, request, tasks| {
                            self.blend_of_queue(&self.queues[&id], parent, request, tasks)
                        };
                        ours != theirs
                            && blend(theirs, wanted, well_ahead(&self.queues[&theirs].usage))
                                < blend(ours, request, 1)
                    }
                    None => {
                        other.line.user != ask.line.user
                            && self.blend_of_user(their_user, wanted, well_ahead(&their_user.usage))
                                < self.blend_of_user(user, request, 1)
                    }
                };
                if let Some(half_life) = parent.queue.settings.usage_half_life
                    && is_ahead
                    && their_user.sizes.get(wanted).is_some_and(|tasks| *tasks > 1)
                    && their_leaf.queue.settings.reserve_after != Timeout::NEVER
                    && self.blocking_cap(other.line).is_none()
                    && self.compare(other, ask).is_ahead()
                {
                    rivals.push(Rival { ask: other, half_life, parent: parent.queue.id, queue: theirs });
                }
            }
        }
        rivals
    }

    /// Reads past usage again if the state has taken a step. `charged` lists the accounts that have changed since
    /// the state `since`.
    pub(crate) fn read_past(&mut self, state: &State, since: &State, charged: &[(QueueId, Option<Name>)]) {
        let read_at = std::mem::replace(&mut self.past_read_at, state.usage_stepped_at());
        if read_at == self.past_read_at && charged.is_empty() {
            return;
        }
        let has_missed_steps = read_at != since.usage_stepped_at();
        let (mut queues, mut users) = (Vec::new(), Vec::<UserId>::new());
        for (queue, user) in charged {
            match user {
                Some(name) => users.extend(self.queues.get(queue).and_then(|leaf| leaf.users.get(name))),
                None => queues.push(*queue),
            }
        }
        // A blend changes at every step, since the past decays.
        for account in self.queues.values() {
            let role = account.past_role;
            queues.extend((has_missed_steps || role.is_below_half_life).then_some(account.queue.id));
            if has_missed_steps || role.blends_children {
                users.extend(account.users.values());
            }
        }
        for id in &queues {
            if let Some(account) = self.queues.get_mut(id) {
                account.past = Past::of_queue(state, &account.queue, &self.pool);
            }
        }
        for &id in &users {
            let user = &mut self.users[id];
            user.past = Past::of_user(state, user.leaf, &user.name, &self.pool);
        }
        users.retain(|id| !self.users[*id].lines.is_empty());
        self.reindex_users(users);
        self.reindex_queues(queues);
    }
}

impl QueueAccount {
    /// Whether the queue lacks its guarantee, or could preempt for its fair share. If past usage kept a task of such
    /// a queue waiting, preemption would take back what it gave to others.
    fn is_entitled(&self, request: &Resources) -> bool {
        self.limits.guarantee.binding(request).next().is_some() && self.is_under(Clock::Guarantee, request)
            || self.thresholds().has(Clock::FairShare) && self.is_under(Clock::FairShare, request)
    }
}

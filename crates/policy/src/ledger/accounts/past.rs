//! Past usage, as the order of service sees it. Fair shares, starvation and preemption never see it.
//!
//! By default it only breaks ties. Below a queue with a `usage_half_life`, an entity's score is a blend of its
//! past and its present usage.

use allot_model::{Clock, Name, QueueId, Timeout, Weight};
use allot_state::{PastUsage, Queue, State};

use super::Accounts;
use super::records::QueueAccount;
use crate::dominant_share::{FULL, Ratio};
use crate::ledger::ask::{Ask, UserId};

/// Past usage counts for this many times as much as present usage. With no present usage in the score, whoever
/// is behind would take the whole pool, and with long tasks would end up far ahead.
const PAST_PARTS: u128 = 31;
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

    pub(super) fn blend(self, dominant_share: Ratio) -> Ratio {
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

impl Accounts {
    /// Whether the ask's side at `top` must be served before past usage counts. That is so if a queue on its path
    /// lacks its guarantee or could preempt for its fair share, and the queues above that one, up to `top`, are
    /// under their fair shares. If past usage came first there, preemption would take back what it gave.
    pub(super) fn is_owed(&self, top: &QueueAccount, ask: Ask) -> bool {
        let request = self.shapes.request(ask.line.shape);
        for id in &self.queues[&self.leaf_of(ask)].path[top.path.len() - 1..] {
            let account = &self.queues[id];
            let thresholds = account.thresholds();
            let has_guarantee = account.limits.guarantee.binding(request).next().is_some();
            if has_guarantee && account.is_under(Clock::Guarantee, request)
                || thresholds.has(Clock::FairShare) && account.is_under(Clock::FairShare, request)
            {
                return true;
            }
            if !thresholds.is_under_share(&account.usage.projected, request) {
                break;
            }
        }
        false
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

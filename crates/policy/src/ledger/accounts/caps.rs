//! The caps above a user in a leaf: each queue's `max` and `user_max`.

use std::borrow::Cow;

use allot_model::{QueueId, Resources};

use allot_state::Queues;

use super::{Accounts, Stakes, UserAccount};
use crate::bounds::Limit;
use crate::ledger::offer::{Offer, UserId};

pub(crate) struct Cap<'a> {
    pub(crate) queue: QueueId,
    pub(crate) per_user: bool,
    pub(crate) limit: &'a Limit,
    /// Of those that it binds.
    pub(crate) stakes: Cow<'a, Stakes>,
}

impl Accounts {
    /// From the leaf up.
    pub(crate) fn caps(&self, user: UserId) -> impl Iterator<Item = Cap<'_>> {
        self.lineage(self.users[user].leaf).flat_map(move |account| {
            let queue = account.queue.id;
            let limits = &account.limits;
            let limits = [(true, &limits.user_cap), (false, &limits.cap)].into_iter();
            limits.filter(|(_, limit)| !limit.is_empty()).map(move |(per_user, limit)| {
                let stakes = if per_user {
                    Cow::Owned(self.stakes_below(user, queue))
                } else {
                    Cow::Borrowed(&account.stakes)
                };
                Cap { queue, per_user, limit, stakes }
            })
        })
    }

    /// The first cap that does not allow `request` on top of what `counted` makes of its stakes.
    pub(crate) fn capped_by(
        &self,
        user: UserId,
        request: &Resources,
        counted: impl Fn(&Stakes) -> Resources,
    ) -> Option<Cap<'_>> {
        self.caps(user).find(|cap| cap.limit.admits(&counted(&cap.stakes), request) == 0)
    }

    /// Whether starting `offer` would leave a cap too little for `other`.
    pub(crate) fn would_cap(&self, offer: Offer, other: Offer) -> bool {
        let [(own, more), (theirs, wanted)] =
            [offer, other].map(|of| (&self.users[of.line.user], self.shapes.request(of.line.shape)));
        self.caps(other.line.user).any(|cap| {
            self.is_below(own.leaf, cap.queue)
                && (!cap.per_user || own.name == theirs.name)
                && cap.limit.admits(&cap.stakes.committed().plus(more), wanted) == 0
        })
    }

    pub(crate) fn users_below(&self, queue: QueueId, queues: &Queues) -> impl Iterator<Item = &UserAccount> {
        let mut unvisited = vec![queue];
        let accounts = std::iter::from_fn(move || {
            let id = unvisited.pop()?;
            unvisited
                .extend(queues.children(id).map(|child| child.id).filter(|id| self.queues.contains_key(id)));
            self.queues.get(&id)
        });
        accounts.flat_map(|account| account.users.values()).map(|id| &self.users[*id])
    }

    pub(crate) fn is_below(&self, leaf: QueueId, queue: QueueId) -> bool {
        self.queues[&leaf].path.contains(&queue)
    }

    /// What the same person has in all the leaves below `queue`.
    fn stakes_below(&self, user: UserId, queue: QueueId) -> Stakes {
        let mut sum = Stakes::default();
        for account in self.namesakes[&self.users[user].name].iter().map(|id| &self.users[*id]) {
            if self.is_below(account.leaf, queue) {
                sum.shift(&Stakes::default(), &account.stakes);
            }
        }
        sum
    }
}

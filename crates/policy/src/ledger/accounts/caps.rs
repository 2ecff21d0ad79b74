//! The caps that apply to a user in a leaf: the `max` and `user_max` of the leaf and of each queue above it.

use std::borrow::Cow;

use allot_model::{QueueId, Resources};
use allot_state::Queues;

use super::Accounts;
use super::records::{Usage, UserAccount};
use crate::bounds::Limit;
use crate::ledger::ask::{LineId, UserId};

pub(crate) struct Cap<'a> {
    pub(crate) queue: QueueId,
    pub(crate) per_user: bool,
    pub(crate) limit: &'a Limit,
    /// The usage that counts against the cap.
    pub(crate) usage: Cow<'a, Usage>,
}

impl Accounts {
    /// The caps on the user, from the leaf up to the root.
    pub(crate) fn caps(&self, user: UserId) -> impl Iterator<Item = Cap<'_>> {
        self.ancestors(self.users[user].leaf).flat_map(move |account| {
            let queue = account.queue.id;
            let limits = &account.limits;
            let limits = [(true, &limits.user_cap), (false, &limits.cap)].into_iter();
            limits.filter(|(_, limit)| !limit.is_empty()).map(move |(per_user, limit)| {
                let usage = if per_user {
                    Cow::Owned(self.usage_below(user, queue))
                } else {
                    Cow::Borrowed(&account.usage)
                };
                Cap { queue, per_user, limit, usage }
            })
        })
    }

    /// The first cap that does not allow `request`. `counted` says which part of the usage counts against a
    /// cap.
    pub(crate) fn capped_by(
        &self,
        user: UserId,
        request: &Resources,
        counted: impl Fn(&Usage) -> Resources,
    ) -> Option<Cap<'_>> {
        self.caps(user).find(|cap| cap.limit.admits(&counted(&cap.usage), request) == 0)
    }

    /// The first cap that stops a task of the line from starting now.
    pub(crate) fn blocking_cap(&self, line: LineId) -> Option<Cap<'_>> {
        self.capped_by(line.user, self.shapes.request(line.shape), Usage::committed)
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

    /// The usage of the same user name, summed over all the leaves below `queue`.
    fn usage_below(&self, user: UserId, queue: QueueId) -> Usage {
        let mut sum = Usage::default();
        for account in self.users_by_name[&self.users[user].name].iter().map(|id| &self.users[*id]) {
            if self.is_below(account.leaf, queue) {
                sum.replace(&Usage::default(), &account.usage);
            }
        }
        sum
    }
}

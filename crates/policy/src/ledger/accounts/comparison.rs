//! Compares two asks at the point where their paths from the root diverge.

use allot_model::{Name, OrderingCause, QueueId};

use super::Accounts;
use crate::ledger::ask::Ask;
use crate::order::{score_reason, shorter_jobs_overtake};

pub(crate) struct Comparison<'a> {
    own: Ask,
    other: Ask,
    /// What a difference in class, and a difference in score, mean at that point of the tree.
    by_class: OrderingCause,
    by_score: OrderingCause,
    /// The other ask's side: a queue, or a leaf and a user. Jobs of one user have no past usage to compare.
    other_side: Option<(QueueId, Option<&'a Name>)>,
    scores_include_past: bool,
    /// The asks are one user's, in a leaf where being ahead is enough to outrank.
    order_outranks: bool,
}

impl Comparison<'_> {
    pub(crate) fn is_ahead(&self) -> bool {
        self.own < self.other
    }

    /// Whether the first ask is ahead for a lasting reason, and not merely by usage or by age.
    pub(crate) fn outranks(&self) -> bool {
        self.own.class < self.other.class || self.order_outranks && self.is_ahead()
    }

    /// Why the first ask is ahead.
    pub(crate) fn reason(&self) -> OrderingCause {
        let Self { own, other, .. } = self;
        let by_past = match self.other_side {
            Some((_, Some(_))) => OrderingCause::UserPastUsage,
            _ => OrderingCause::QueuePastUsage,
        };
        if own.class != other.class {
            self.by_class
        } else if (own.is_blended, own.score) != (other.is_blended, other.score) {
            if self.scores_include_past && own.past < other.past { by_past } else { self.by_score }
        } else if own.priority != other.priority {
            OrderingCause::Priority
        } else if own.past != other.past {
            by_past
        } else {
            OrderingCause::Age
        }
    }

    /// The queue, or the leaf and the user, whose past usage puts the other ask behind.
    pub(crate) fn past_usage_of_other(&self) -> Option<(QueueId, Option<Name>)> {
        let is_cause = matches!(self.reason(), OrderingCause::QueuePastUsage | OrderingCause::UserPastUsage);
        self.other_side.filter(|_| is_cause).map(|(queue, user)| (queue, user.cloned()))
    }
}

impl Accounts {
    pub(crate) fn compare(&self, own: Ask, other: Ask) -> Comparison<'_> {
        let asks = [own, other].map(|ask| self.ask_of(ask.job, ask.group).unwrap_or(ask));
        let leaves = asks.map(|ask| &self.queues[&self.leaf_of(ask)]);
        let mut comparison = Comparison {
            own: asks[0],
            other: asks[1],
            by_class: OrderingCause::Priority,
            by_score: score_reason(leaves[0].queue.settings.order),
            other_side: None,
            scores_include_past: false,
            order_outranks: own.line.user == other.line.user
                && shorter_jobs_overtake(leaves[0].queue.settings.order),
        };
        if let Some(depth) = leaves[0].path.iter().zip(&leaves[1].path).position(|(a, b)| a != b) {
            let parent = &self.queues[&leaves[0].path[depth - 1]];
            let rank = |at: usize| self.rank_queue(&self.queues[&leaves[at].path[depth]], parent, asks[at]);
            [comparison.own, comparison.other] = [0, 1].map(rank);
            comparison.by_class = OrderingCause::Guarantee;
            comparison.by_score = OrderingCause::QueueDominantShare;
            comparison.other_side = Some((leaves[1].path[depth], None));
            comparison.scores_include_past = comparison.own.is_blended && comparison.other.is_blended;
        } else if own.line.user != other.line.user {
            let rank = |ask: Ask| self.rank_user(&self.users[ask.line.user], leaves[0], ask);
            [comparison.own, comparison.other] = asks.map(rank);
            comparison.by_score = OrderingCause::UserDominantShare;
            comparison.other_side = Some((leaves[1].queue.id, Some(&self.users[other.line.user].name)));
            comparison.scores_include_past = leaves[0].past_role.blends_children;
        }
        comparison
    }
}

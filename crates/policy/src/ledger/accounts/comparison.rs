//! Compares two asks at the point where their paths from the root diverge.

use allot_model::OrderingCause;

use super::Accounts;
use super::ordering::among_users;
use crate::ledger::ask::Ask;
use crate::order::{balances_jobs, score_reason};

pub(crate) struct Comparison {
    own: Ask,
    other: Ask,
    /// What a difference in class, and a difference in score, mean at that point of the tree.
    by_class: OrderingCause,
    by_score: OrderingCause,
    /// The order of the two asks does not change as tasks start and end.
    is_fixed: bool,
}

impl Comparison {
    pub(crate) fn is_ahead(&self) -> bool {
        self.own < self.other
    }

    /// Whether the first ask is ahead for a lasting reason, and not merely by the present dominant shares.
    pub(crate) fn outranks(&self) -> bool {
        self.own.class < self.other.class || self.is_fixed && self.is_ahead()
    }

    pub(crate) fn reason(&self) -> OrderingCause {
        if self.own.class != self.other.class {
            self.by_class
        } else if self.own.score != self.other.score {
            self.by_score
        } else if self.own.priority != self.other.priority {
            OrderingCause::Priority
        } else {
            OrderingCause::Age
        }
    }
}

impl Accounts {
    pub(crate) fn compare(&self, own: Ask, other: Ask) -> Comparison {
        let asks = [own, other].map(|ask| self.ask_of(ask.job, ask.group).unwrap_or(ask));
        let leaves = asks.map(|ask| &self.queues[&self.leaf_of(ask)]);
        let settings = &leaves[0].queue.settings;
        let request = |ask: Ask| self.shapes.request(ask.line.shape);
        let fork = leaves[0].path.iter().zip(&leaves[1].path).position(|(a, b)| a != b);
        let ([own, other], by_class, by_score, is_fixed) = match fork {
            Some(depth) => {
                let contention = &self.queues[&leaves[0].path[depth - 1]].contention;
                let ranked = [0, 1].map(|at| {
                    let account = &self.queues[&leaves[at].path[depth]];
                    account.rank(asks[at], request(asks[at]), contention, &self.capacity)
                });
                (ranked, OrderingCause::Guarantee, OrderingCause::QueueDominantShare, false)
            }
            None if own.line.user != other.line.user => {
                let usage = |ask: Ask| &self.users[ask.line.user].usage.projected;
                let ranked =
                    asks.map(|ask| among_users(ask, request(ask), usage(ask), settings, &self.capacity));
                (ranked, OrderingCause::Priority, OrderingCause::UserDominantShare, false)
            }
            None => {
                (asks, OrderingCause::Priority, score_reason(settings.order), !balances_jobs(settings.order))
            }
        };
        Comparison { own, other, by_class, by_score, is_fixed }
    }
}

//! Everything that depends on a leaf queue's `order` setting, which orders one user's jobs of equal priority.
//!
//! Every match here is exhaustive, so the compiler lists what a new order must define.

use allot_model::{Order, OrderingCause, QueueSettings, Resources, Timestamp};

use crate::dominant_share::{Ratio, dominant_share};
use crate::need::Need;

/// Under `shortest_first`, a job counts as submitted later by this many times its time limit. Jobs that
/// arrive together thus run shortest first, and no job is overtaken for longer than a few times its own
/// limit.
const DELAY_PER_LIMIT: u32 = 4;

/// The score that orders one user's waiting jobs of equal priority. The lowest goes first, and the older job
/// wins a tie.
pub(crate) fn job_score(
    leaf: &QueueSettings,
    usage: &Resources,
    submitted_at: Timestamp,
    need: &Need,
    capacity: &Resources,
) -> Ratio {
    match leaf.order {
        Order::Fair => {
            let [used, asked] =
                [usage, &need.total].map(|amount| dominant_share(amount, &need.total, capacity));
            // Without this, a gang whose small driver is running would stay behind new jobs for ever.
            if used < asked { Ratio::ZERO } else { used }
        }
        Order::Fifo => Ratio::ZERO,
        Order::ShortestFirst => {
            let delay = need.time_limit.map_or(leaf.ageing, |limit| limit.saturating_mul(DELAY_PER_LIMIT));
            Ratio::new((submitted_at + delay.min(leaf.ageing)).0, 1u8)
        }
    }
}

/// Whether jobs are ordered by their usage, which changes as their tasks start and end.
///
/// If so, a job may preempt another job of the same user and priority, and the job with the highest dominant
/// share is the first victim. If not, the order of two jobs is fixed, and the newest job is the first victim.
pub(crate) fn balances_jobs(order: Order) -> bool {
    match order {
        Order::Fair => true,
        Order::Fifo | Order::ShortestFirst => false,
    }
}

/// What a user is told when one job is ahead of another because of [`job_score`].
pub(crate) fn score_reason(order: Order) -> OrderingCause {
    match order {
        Order::Fair => OrderingCause::JobDominantShare,
        // Under FIFO all scores are equal, so this reason is never given.
        Order::Fifo => OrderingCause::Age,
        Order::ShortestFirst => OrderingCause::TimeLimit,
    }
}

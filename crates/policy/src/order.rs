//! Everything that depends on a leaf queue's `order` setting, which orders one user's jobs of equal priority.
//!
//! Every match here is exhaustive, so the compiler lists what a new order must define.

use std::time::Duration;

use allot_model::{Order, OrderingCause, QueueSettings, Timestamp};

use crate::dominant_share::Ratio;
use crate::need::Need;

/// Under `shortest_first`, a job counts as submitted later by this many times its time limit, up to `LONGEST_DELAY`.
/// Jobs that arrive together thus run shortest first, and no job is overtaken for long.
const DELAY_PER_LIMIT: u32 = 8;
const LONGEST_DELAY: Duration = Duration::from_secs(4 * 86_400);
/// Its promised start is later than its earliest by its wait again, plus this many times its limit, up to `MOST_SLACK`.
const SLACK_PER_LIMIT: u32 = 4;
const MOST_SLACK: Duration = Duration::from_secs(18 * 3600);

/// The score that orders one user's waiting jobs of equal priority, unless [`balances_jobs`] is true. The lowest goes
/// first, and the older job wins a tie.
pub(crate) fn job_score(leaf: &QueueSettings, submitted_at: Timestamp, need: &Need) -> Ratio {
    match leaf.order {
        Order::Fair | Order::Fifo => Ratio::ZERO,
        Order::ShortestFirst => {
            let by_limit = |limit: Duration| limit.saturating_mul(DELAY_PER_LIMIT).min(LONGEST_DELAY);
            let delay = need.time_limit.map_or(leaf.ageing, by_limit).min(leaf.ageing);
            Ratio::new((submitted_at + delay).0, 1u8)
        }
    }
}

/// How much later than its earliest start, which is `wait` from now, a reserver's start is promised.
///
/// Most tasks end long before their limits. A promise of the earliest start therefore keeps resources idle from tasks
/// that would have ended in time. `shortest_first` lets more of them backfill, the longer the reserver is itself.
pub(crate) fn slack(leaf: &QueueSettings, need: &Need, wait: Duration) -> Duration {
    match leaf.order {
        Order::Fair | Order::Fifo => Duration::ZERO,
        Order::ShortestFirst => {
            let for_its_length = need.time_limit.unwrap_or_default().saturating_mul(SLACK_PER_LIMIT);
            wait.saturating_add(for_its_length).min(MOST_SLACK).min(leaf.ageing)
        }
    }
}

/// Whether a job that is ahead of another of the same user may take its reservation, as one of higher priority may.
pub(crate) fn shorter_jobs_overtake(order: Order) -> bool {
    match order {
        Order::Fair | Order::Fifo => false,
        Order::ShortestFirst => true,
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

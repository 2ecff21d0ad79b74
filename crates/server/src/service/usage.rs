//! Past usage and past preemptions.

use allot_model::{HistoryView, Preempted, QueuePath, Timestamp, UsageQuery, UsageReport};
use allot_state::Rejection;

use super::page_size;
use crate::auth::Caller;
use crate::error::Result;
use crate::threads::run_blocking;

impl Caller {
    /// Sums what was used over the last `span`. A dimension that is repeated counts once.
    pub async fn get_usage(self, query: UsageQuery) -> Result<UsageReport> {
        let mut distinct = Vec::new();
        for dimension in query.by {
            if !distinct.contains(&dimension) {
                distinct.push(dimension);
            }
        }
        let now = self.state.clock_at(self.server().now());
        let since =
            Timestamp(now.0.saturating_sub(allot_api::millis(self.server().now().since(query.since))));
        run_blocking(move || self.state.usage_report(since, now, &distinct)).await
    }

    pub fn get_history(&self, path: QueuePath) -> Result<Vec<HistoryView>> {
        let queue = self.state.queues().at(&path).ok_or_else(|| self.refuse(Rejection::NoSuchQueue(path)))?;
        Ok(self.server().history.of(&self.state, queue))
    }

    /// The newest preemption is first.
    pub fn list_preemptions(&self, limit: u32) -> Vec<Preempted> {
        let newest = self.state.preemptions().iter().rev().take(page_size(limit));
        newest.map(|record| (**record).clone()).collect()
    }
}

//! Past usage and past preemptions.

use allot_model::{Dimension, HistoryView, Period, Preempted, QueuePath, UsageQuery, UsageReport, limits};
use allot_state::Rejection;

use super::page_size;
use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::threads::run_blocking;

impl Caller {
    pub async fn get_usage(self, mut query: UsageQuery) -> Result<UsageReport> {
        query.by = Dimension::ALL.iter().copied().filter(|it| query.by.contains(it)).collect();
        if query.by_labels.len() > limits::JOB_LABELS {
            return Err(Error::invalid_argument(format!(
                "more than {} labels to group by",
                limits::JOB_LABELS
            )));
        }
        let (state, asked, now) = (self.state.clone(), query.clone(), self.server().now());
        let sums = run_blocking(move || state.recent_usage(asked, now)).await?;
        let report = self.server().add_archived_usage(&self.state, sums).await?.finish();
        if report.rows.is_empty() {
            self.check_queue_exists(query.queue.as_ref(), Period::default()).await?;
            self.check_user_exists(query.user.as_deref(), Period::default()).await?;
            self.check_pool_exists(query.pool.as_deref())?;
        }
        Ok(report)
    }

    pub fn get_history(&self, path: QueuePath) -> Result<Vec<HistoryView>> {
        let queue = self.state.queues().at(&path).ok_or_else(|| self.refuse(Rejection::NoSuchQueue(path)))?;
        Ok(self.server().history.of(&self.state, queue, self.server().now()))
    }

    /// The newest preemption is first.
    pub fn list_preemptions(&self, limit: u32) -> Vec<Preempted> {
        let newest = self.state.preemptions().iter().rev().take(page_size(limit));
        newest.map(|record| (**record).clone()).collect()
    }
}

//! Batches the exits of very short tasks that started together, since a commit costs the servers more than such a
//! task costs the node.

use std::collections::HashSet;
use std::time::Duration;

use allot_model::AttemptId;
use tokio::time::Instant;

/// How long after a batch's first start its exits may be delayed. A task that runs longer is never delayed on its
/// own account.
const WINDOW: Duration = Duration::from_millis(15);

#[derive(Default)]
pub struct ExitBatch {
    until: Option<Instant>,
    running: HashSet<AttemptId>,
    has_exits: bool,
}

impl ExitBatch {
    pub fn started(&mut self, id: AttemptId, now: Instant) {
        if self.running.is_empty() || self.until < Some(now) {
            *self = Self { until: Some(now + WINDOW), ..Self::default() };
        }
        self.running.insert(id);
    }

    pub fn ended(&mut self, id: AttemptId) {
        self.has_exits |= self.running.remove(&id);
    }

    /// Returns the time until which exits should wait for the rest of the batch, if they should wait.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        self.until.filter(|until| now < *until && self.has_exits && !self.running.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{JobId, TaskId};

    use super::*;

    #[test]
    fn an_exit_waits_only_for_those_that_started_with_it_and_not_for_long() {
        let [a, b] =
            [0, 1].map(|index| AttemptId { task: TaskId { job: JobId(1), group: 0, index }, number: 1 });
        let mut batch = ExitBatch::default();
        let now = Instant::now();
        batch.started(a, now);
        batch.started(b, now);
        assert_eq!(batch.deadline(now), None);
        batch.ended(a);
        assert_eq!([now, now + WINDOW].map(|time| batch.deadline(time)), [Some(now + WINDOW), None]);
        batch.ended(b);
        assert_eq!(batch.deadline(now), None);
    }
}

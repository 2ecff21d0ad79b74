//! Very short tasks that start together end together. Their exits are reported as one, since a commit costs the
//! servers more than such a task costs the node.

use std::collections::HashSet;
use std::time::Duration;

use allot_model::AttemptId;
use tokio::time::Instant;

/// From a wave's first start. No exit is held back past it, so a longer task's never waits for its own sake.
const LENGTH: Duration = Duration::from_millis(15);

#[derive(Default)]
pub struct Wave {
    until: Option<Instant>,
    running: HashSet<AttemptId>,
    has_exits: bool,
}

impl Wave {
    pub fn started(&mut self, id: AttemptId, now: Instant) {
        if self.running.is_empty() || self.until < Some(now) {
            *self = Self { until: Some(now + LENGTH), ..Self::default() };
        }
        self.running.insert(id);
    }

    pub fn ended(&mut self, id: AttemptId) {
        self.has_exits |= self.running.remove(&id);
    }

    /// Until when exits should wait for the rest.
    pub fn gathers_until(&self, now: Instant) -> Option<Instant> {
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
        let mut wave = Wave::default();
        let now = Instant::now();
        [a, b].into_iter().for_each(|id| wave.started(id, now));
        assert_eq!(wave.gathers_until(now), None);
        wave.ended(a);
        assert_eq!([now, now + LENGTH].map(|time| wave.gathers_until(time)), [Some(now + LENGTH), None]);
        wave.ended(b);
        assert_eq!(wave.gathers_until(now), None);
    }
}

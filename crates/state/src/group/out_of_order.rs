//! Tasks that do not simply start in order of index, because they are released one by one, cancelled singly
//! or retried.

use allot_model::{End, NodeId, Progress, Timestamp};

use super::task::{Phase, RetryCounters, Task};
use super::{AttemptOutcome, DependencyState, Group};

impl Group {
    pub(crate) fn wait_per_index(&mut self) {
        self.after_each.get_or_insert_default();
    }

    /// Whether the group has an `after_each` dependency that may still release tasks.
    pub(crate) fn waits_per_index(&self) -> bool {
        self.after_each.as_ref().is_some_and(|after_each| !after_each.is_over)
    }

    /// Whether an unstarted task will never run, because its `after_each` dependency has ended without
    /// releasing it.
    pub(crate) fn is_never_released(&self, index: u32) -> bool {
        self.after_each.as_ref().is_some_and(|wait| wait.is_over && !wait.released.contains(&index))
    }

    /// Whether the tasks that have had an attempt are exactly the first `started`, and all the rest are in
    /// the same state.
    pub(crate) fn is_in_order(&self) -> bool {
        self.after_each.is_none() && !self.has_cancelled_ahead && self.indexes.is_none()
    }

    pub(crate) fn succeeded(&self) -> impl Iterator<Item = u32> {
        let ranges = self.finished.ranges(0).filter(|(_, last)| last.progress() == Progress::Succeeded);
        ranges.flat_map(|(indexes, _)| indexes)
    }

    pub(crate) fn release_task(&mut self, index: u32, clock: Timestamp) {
        if self.waits_per_index() && self.is_untouched(index) {
            self.restart_wait_if_idle(clock);
            self.after_each.get_or_insert_default().released.insert(index);
        }
    }

    /// Ends the `after_each` dependency. The tasks that it has not released count as cancelled.
    pub(crate) fn end_per_index_wait(&mut self) {
        let never_released = self.unreleased();
        if let Some(wait) = &mut self.after_each {
            wait.is_over = true;
        }
        self.unstarted -= never_released;
        self.counts.waiting -= never_released;
        self.counts.cancelled += never_released;
    }

    /// Cancels a waiting task. Returns None if the task was not waiting, and otherwise the end of its
    /// back-off, if it had one.
    pub(crate) fn cancel_task(&mut self, index: u32) -> Option<Option<Timestamp>> {
        let (last, until) = match self.active.get(&index).map(|task| &task.phase) {
            Some(Phase::Waiting { last, until }) => (*last, *until),
            None if self.unstarted > 0 && self.is_untouched(index) && !self.is_never_released(index) => {
                if let Some(wait) = &mut self.after_each {
                    wait.released.remove(&index);
                }
                self.unstarted -= 1;
                self.has_cancelled_ahead = true;
                (AttemptOutcome { attempt: 0, node: NodeId(0), end: End::Cancelled }, None)
            }
            _ => return None,
        };
        self.ready.remove(&index);
        self.counts.waiting -= 1;
        self.finish(index, AttemptOutcome { end: End::Cancelled, ..last });
        Some(until)
    }

    /// Puts a finished task back to waiting, with its retry counters reset. The caller must then rebuild the
    /// indexes.
    pub(crate) fn reopen(&mut self, index: u32) {
        if let Some(last) = self.finished.remove(index) {
            let phase = Phase::Waiting { last, until: None };
            self.active.insert(index, Task { phase, retries: RetryCounters::default() });
        }
    }

    /// Makes the group wait for its dependencies again. The caller must then rebuild the indexes.
    pub(crate) fn wait_again(&mut self, has_dependencies: bool, clock: Timestamp) {
        self.dependencies = if has_dependencies && self.counts.running == 0 {
            DependencyState::Blocked
        } else {
            DependencyState::Met
        };
        if let Some(wait) = &mut self.after_each {
            wait.is_over = false;
        }
        self.restart_wait_if_idle(clock);
    }

    /// The lowest count that the group could be resized to.
    pub(crate) fn least_count(&self) -> u32 {
        let finished = self.finished.ranges(self.started).last().map(|(indexes, _)| indexes.end);
        let active = self.active.keys().next_back().map(|index| index + 1);
        finished.max(active).unwrap_or(0).max(self.started)
    }
}

//! Tasks that do not simply start in order of index, because they are released one by one, cancelled singly
//! or retried.

use allot_model::Timestamp;

use super::task::Phase;
use super::{DependencyState, Group};
use crate::maps::IndexSet;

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
        self.after_each.as_ref().is_some_and(|wait| wait.is_over && !wait.released.contains(index))
    }

    /// Those of the tasks that have not started, and still may.
    pub(crate) fn pending_in(&self, tasks: &IndexSet) -> IndexSet {
        match &self.after_each {
            _ if self.unstarted == 0 => IndexSet::default(),
            Some(wait) if wait.is_over => tasks.intersection(&wait.released),
            _ => self.tasks.unstarted_in(tasks),
        }
    }

    pub(crate) fn release_task(&mut self, index: u32, clock: Timestamp) {
        if self.waits_per_index() && self.tasks.is_unstarted(index) {
            self.restart_wait_if_idle(clock);
            self.after_each.get_or_insert_default().released.insert(index..index + 1);
        }
    }

    pub(crate) fn release_tasks(&mut self, tasks: &IndexSet, clock: Timestamp) {
        let unstarted = self.tasks.unstarted_in(tasks);
        if !unstarted.is_empty() {
            self.restart_wait_if_idle(clock);
            let wait = self.after_each.get_or_insert_default();
            wait.released = wait.released.union(&unstarted);
        }
    }

    /// Withdraws the release of every other task. The caller must then rebuild the indexes.
    pub(crate) fn keep_released(&mut self, tasks: &IndexSet) {
        if let Some(wait) = &mut self.after_each {
            wait.released = wait.released.intersection(tasks);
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

    /// Cancels those of the tasks that wait. Returns the back-offs that this ends, as [`Self::backoffs`] does.
    pub(crate) fn cancel_tasks(&mut self, tasks: &IndexSet) -> Vec<(u32, Timestamp)> {
        let pending = self.pending_in(tasks);
        if let Some(wait) = &mut self.after_each {
            wait.released = wait.released.difference(&pending);
        }
        self.unstarted = self.unstarted.saturating_sub(pending.len());
        self.has_cancelled_ahead |= !pending.is_empty();
        let inactive = pending.union(&tasks.intersection(&self.tasks.reopened));
        self.tasks.cancel(&inactive);
        self.counts.waiting = self.counts.waiting.saturating_sub(inactive.len());
        self.counts.cancelled += inactive.len();

        let waiting = self.tasks.active_in(tasks).filter_map(|(index, task)| match task.phase {
            Phase::Waiting { last, until } => Some((index, last, until)),
            _ => None,
        });
        let mut backoffs = Vec::new();
        for (index, last, until) in Vec::from_iter(waiting) {
            self.ready.remove(&index);
            self.counts.waiting -= 1;
            self.finish(index, last.cancelled());
            backoffs.extend(until.map(|until| (index, until)));
        }
        backoffs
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
        let active = self.tasks.active.keys().next_back().map_or(0, |index| index + 1);
        self.tasks.ended().end().max(active).max(self.started)
    }
}

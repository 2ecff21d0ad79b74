//! Tasks that leave the order of their indexes: released one by one, cancelled, or run again.

use allot_model::{End, NodeId, Progress, Timestamp};

use super::{Following, Group, Phase, Setbacks, Task, Turn};
use crate::AttemptOutcome;

impl Group {
    pub(crate) fn follow(&mut self) {
        self.following.get_or_insert_default();
    }

    /// Whether its tasks may still be released.
    pub(crate) fn is_following(&self) -> bool {
        self.following.as_ref().is_some_and(|following| !following.is_over)
    }

    /// Whether a task that has never run is one that nothing will release.
    pub(crate) fn is_unreached(&self, index: u32) -> bool {
        self.following
            .as_ref()
            .is_some_and(|following| following.is_over && !following.released.contains(&index))
    }

    /// Whether all that come after its first `started` are alike, and none of those before is untouched.
    pub(crate) fn is_in_order(&self) -> bool {
        self.following.is_none() && !self.has_strays && self.indexes.is_none()
    }

    pub(crate) fn succeeded(&self) -> impl Iterator<Item = u32> {
        self.finished
            .ranges(0)
            .filter(|(_, outcome)| outcome.progress() == Progress::Succeeded)
            .flat_map(|(indexes, _)| indexes)
    }

    pub(crate) fn release_task(&mut self, index: u32, clock: Timestamp) {
        if self.is_following() && self.is_untouched(index) {
            if self.startable() == 0 {
                self.waiting_since = clock;
            }
            self.following.iter_mut().for_each(|following| _ = following.released.insert(index));
        }
    }

    /// Those that have not been released never run.
    pub(crate) fn stop_following(&mut self) {
        let unreached = self.unreleased();
        self.following.iter_mut().for_each(|following| following.is_over = true);
        self.fresh -= unreached;
        self.counts.waiting -= unreached;
        self.counts.cancelled += unreached;
    }

    /// Of a task that is not running. Returns whether it was waiting, and the end of its back-off.
    pub(crate) fn cancel_task(&mut self, index: u32) -> Option<Option<Timestamp>> {
        let (last, until) = match self.open.get(&index).map(|task| &task.phase) {
            Some(Phase::Waiting { last, until }) => (*last, *until),
            None if self.fresh > 0 && self.is_untouched(index) && !self.is_unreached(index) => {
                self.following.iter_mut().for_each(|following| _ = following.released.remove(&index));
                self.fresh -= 1;
                self.has_strays = true;
                (AttemptOutcome { attempt: 0, node: NodeId(0), end: End::Cancelled }, None)
            }
            _ => return None,
        };
        self.ready.remove(&index);
        self.counts.waiting -= 1;
        self.finish(index, AttemptOutcome { end: End::Cancelled, ..last });
        Some(until)
    }

    /// Lets a finished task wait again, with all its retries. The indexes must then be rebuilt.
    pub(crate) fn reopen(&mut self, index: u32) {
        if let Some(last) = self.finished.remove(index) {
            self.open.insert(
                index,
                Task { phase: Phase::Waiting { last, until: None }, setbacks: Setbacks::default() },
            );
        }
    }

    /// Takes back its verdict on what it waits for. The indexes must then be rebuilt.
    pub(crate) fn wait_again(&mut self, has_dependencies: bool, clock: Timestamp) {
        self.turn = if has_dependencies && self.counts.running == 0 { Turn::Blocked } else { Turn::Free };
        self.following.iter_mut().for_each(|Following { is_over, .. }| *is_over = false);
        if self.startable() == 0 {
            self.waiting_since = clock;
        }
    }

    /// The least that its count could be.
    pub(crate) fn least_count(&self) -> u32 {
        let finished = self.finished.ranges(self.started).last().map(|(indexes, _)| indexes.end);
        let open = self.open.keys().next_back().map(|index| index + 1);
        finished.max(open).unwrap_or(0).max(self.started)
    }
}

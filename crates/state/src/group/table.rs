//! The state of each task that has had an attempt or has been cancelled.
//!
//! Only an attempt gives a task a record of its own. Cancelling and retrying move whole sets of indexes, so their
//! cost does not depend on how many tasks they name.

use std::fmt;
use std::ops::Range;

use allot_model::{End, NodeId, Progress};

use super::outcomes::{AttemptOutcome, Outcomes};
use super::task::Task;
use crate::CompactMap;
use crate::maps::IndexSet;

const NEVER_STARTED: AttemptOutcome = AttemptOutcome { attempt: 0, node: NodeId(0), end: End::Cancelled };

/// A task is active, or has ended, or is not in the table. One that has ended is finished, unless it has been
/// reopened or reset since.
#[derive(Clone, Default)]
pub(crate) struct TaskTable {
    /// The tasks that run, or that wait for an automatic retry.
    pub(crate) active: CompactMap<u32, Task>,
    /// The last attempt of each ended task that has had one. If the task is in `cancelled`, that is its exit
    /// reason, whatever is recorded here.
    pub(super) outcomes: Outcomes,
    // These three divide the ended tasks by how they ended.
    pub(super) succeeded: IndexSet,
    pub(super) failed: IndexSet,
    pub(super) cancelled: IndexSet,
    /// The tasks that a user has retried, which may start at once.
    pub(crate) reopened: IndexSet,
    /// The tasks that wait for their dependencies again, and count as if they had never started.
    pub(crate) reset: IndexSet,
    /// The tasks that have been reopened at any time. Format version 1 keeps an empty page for them.
    pub(super) once_reopened: IndexSet,
}

impl TaskTable {
    /// The outcome of a task that has ended, even if it is to run again.
    pub(crate) fn outcome(&self, index: u32) -> Option<AttemptOutcome> {
        let last = self.outcomes.get(index);
        if self.cancelled.contains(index) { Some(last.unwrap_or(NEVER_STARTED).cancelled()) } else { last }
    }

    pub(crate) fn ended(&self) -> IndexSet {
        self.succeeded.union(&self.failed).union(&self.cancelled)
    }

    pub(crate) fn finished(&self) -> IndexSet {
        self.only_finished(&self.ended())
    }

    /// The finished tasks that are in this state.
    pub(crate) fn finished_as(&self, state: Progress) -> IndexSet {
        match state {
            Progress::Succeeded => self.only_finished(&self.succeeded),
            Progress::Failed => self.only_finished(&self.failed),
            Progress::Cancelled => self.only_finished(&self.cancelled),
            Progress::Waiting | Progress::Running => IndexSet::default(),
        }
    }

    fn only_finished(&self, ended: &IndexSet) -> IndexSet {
        ended.difference(&self.reopened).difference(&self.reset)
    }

    pub(super) fn is_unstarted(&self, index: u32) -> bool {
        !self.active.contains_key(&index) && (self.outcome(index).is_none() || self.reset.contains(index))
    }

    /// Those of `tasks` that have never started or been cancelled, or that have been reset.
    pub(crate) fn unstarted_in(&self, tasks: &IndexSet) -> IndexSet {
        let active: IndexSet = self.active_in(tasks).map(|(index, _)| index).collect();
        tasks.difference(&self.ended().difference(&self.reset)).difference(&active)
    }

    pub(crate) fn active_in<'a>(&'a self, tasks: &'a IndexSet) -> impl Iterator<Item = (u32, &'a Task)> {
        let near = self.active.range(tasks.first().unwrap_or(0)..tasks.end());
        near.filter(|(index, _)| tasks.contains(**index)).map(|(index, task)| (*index, task))
    }

    /// The lowest index from `index` on that is not in the table.
    pub(super) fn next_absent(&self, mut index: u32) -> u32 {
        loop {
            let sets = [&self.succeeded, &self.failed, &self.cancelled];
            let gap = sets.iter().fold(index, |index, set| set.next_gap(index));
            if gap == index && !self.active.contains_key(&index) {
                return index;
            }
            index = gap.max(index + 1);
        }
    }

    /// Whether any of these ended tasks has had an attempt.
    pub(crate) fn has_attempt_in(&self, tasks: &IndexSet) -> bool {
        self.runs(tasks).any(|(_, outcome)| outcome.attempt > 0)
    }

    /// The outcomes of these ended tasks, in the longest ranges that have the same one.
    pub(super) fn runs(
        &self,
        tasks: &IndexSet,
    ) -> impl Iterator<Item = (Range<u32>, AttemptOutcome)> + use<'_> {
        let mut attempts = self.outcomes.ranges(tasks.first().unwrap_or(u32::MAX)).peekable();
        let mut ranges = tasks.ranges(0);
        let mut left = 0..0;
        let mut same_until = 0;
        let mut is_cancelled = false;
        let pieces = std::iter::from_fn(move || {
            if left.start == left.end {
                left = ranges.next()?;
            }
            let start = left.start;
            if start >= same_until {
                let next_cancelled = self.cancelled.next_from(start).unwrap_or(u32::MAX);
                is_cancelled = next_cancelled == start;
                same_until = if is_cancelled { self.cancelled.next_gap(start) } else { next_cancelled };
            }
            while attempts.next_if(|(indexes, _)| indexes.end <= start).is_some() {}
            let (end, outcome) = match attempts.peek() {
                Some((indexes, outcome)) if indexes.start <= start => (indexes.end, *outcome),
                later => (later.map_or(u32::MAX, |(indexes, _)| indexes.start), NEVER_STARTED),
            };
            left.start = end.min(same_until).min(left.end);
            Some((start..left.start, if is_cancelled { outcome.cancelled() } else { outcome }))
        });
        let mut pieces = pieces.peekable();
        std::iter::from_fn(move || {
            let (mut run, outcome) = pieces.next()?;
            while let Some((next, _)) = pieces.next_if(|(next, own)| next.start == run.end && *own == outcome)
            {
                run.end = next.end;
            }
            Some((run, outcome))
        })
    }

    /// Ends an active task.
    pub(super) fn finish(&mut self, index: u32, outcome: AttemptOutcome) {
        self.active.remove(&index);
        self.outcomes.insert(index..index + 1, outcome);
        let set = match outcome.progress() {
            Progress::Succeeded => &mut self.succeeded,
            Progress::Cancelled => &mut self.cancelled,
            _ => &mut self.failed,
        };
        set.insert(index..index + 1);
    }

    /// Takes a task that is about to start out of the ended ones, and returns its outcome if it was among them.
    pub(super) fn take_ended(&mut self, index: u32) -> Option<AttemptOutcome> {
        let outcome = self.outcome(index)?;
        self.outcomes.remove(index);
        let Self { succeeded, failed, cancelled, reopened, reset, .. } = self;
        [succeeded, failed, cancelled, reopened, reset].into_iter().for_each(|set| set.remove(index));
        Some(outcome)
    }

    /// None of the tasks may be active.
    pub(super) fn cancel(&mut self, tasks: &IndexSet) {
        for set in [&mut self.succeeded, &mut self.failed, &mut self.reopened, &mut self.reset] {
            *set = set.difference(tasks);
        }
        self.cancelled = self.cancelled.union(tasks);
    }

    /// Reopens those of the tasks that are finished. The caller must then rebuild the group's indexes.
    pub(crate) fn reopen(&mut self, tasks: &IndexSet) {
        self.reopened = self.reopened.union(&tasks.intersection(&self.finished()));
        self.once_reopened = self.once_reopened.union(&self.reopened);
    }

    /// The tasks must have ended. The caller must then rebuild the group's indexes.
    pub(crate) fn reset(&mut self, tasks: &IndexSet) {
        self.reopened = self.reopened.difference(tasks);
        self.reset = self.reset.union(tasks);
    }

    /// The number of ended tasks that have a record of their own.
    pub(crate) fn records(&self) -> u32 {
        self.outcomes.len()
    }

    /// The number of allocations that the sets take.
    pub(crate) fn branches(&self) -> u32 {
        let sets = [&self.succeeded, &self.failed, &self.cancelled, &self.reopened, &self.reset];
        sets.into_iter().map(IndexSet::branches).sum()
    }
}

/// Tables are compared, shown and stored by their tasks' states, since the fields also depend on how those arose.
impl PartialEq for TaskTable {
    fn eq(&self, other: &Self) -> bool {
        (&self.active, &self.reopened, &self.reset) == (&other.active, &other.reopened, &other.reset)
            && self.runs(&self.ended()).eq(other.runs(&other.ended()))
    }
}

impl Eq for TaskTable {}

impl fmt::Debug for TaskTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskTable")
            .field("active", &self.active)
            .field("ended", &Vec::from_iter(self.runs(&self.ended())))
            .field("reopened", &self.reopened)
            .field("reset", &self.reset)
            .finish()
    }
}

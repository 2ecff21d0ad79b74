//! The tasks of one group. Those that have never run are only a number.

mod changes;

use std::time::Duration;

use allot_model::{
    Digest, End, GroupSpec, Indexes, Name, NodeId, NominationId, Progress, Retry, Spent, TaskCounts,
    Timestamp, limits,
};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::finished::Finished;
use crate::resource_usage::Entry;
use crate::{AttemptOutcome, Claim, CompactMap, TaskPlacement, TaskUsage};

/// How many of a task's attempts before the last are remembered, and for how many of a group's tasks.
const EARLIER_ATTEMPTS: usize = 16;
const TASKS_WITH_EARLIER_ATTEMPTS: usize = 10_000;
/// More than any task may have.
const ATTEMPTS_SKIPPED: u32 = 100_000;

/// An order to end an attempt. Its room stays in use until the agent reports the exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub end: End,
    pub grace: Duration,
}

impl Stop {
    /// A later order may hasten an earlier one, but not put it off, nor bring back what was cancelled.
    pub(crate) fn after(self, earlier: Option<Self>) -> Self {
        earlier.map_or(self, |earlier| Self {
            end: if earlier.end == End::Cancelled { earlier.end } else { self.end },
            grace: earlier.grace.min(self.grace),
        })
    }
}

/// Why an attempt's room counts as being on its way back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopCause {
    /// With no more grace than a victim gets. One that has more may still be preempted.
    Cancelled,
    Preempted {
        node: NodeId,
        hold: NominationId,
    },
}

/// A live attempt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub node: NodeId,
    /// In log time.
    pub started_at: Timestamp,
    pub stop: Option<Stop>,
    pub stop_cause: Option<StopCause>,
    /// If a claim started it.
    pub claim: Option<Claim>,
    /// It is on record as a victim under `observe_only`.
    pub observed: bool,
    /// Its adapter says that it must not be preempted.
    pub protected: bool,
    /// The node's GPUs that it has, as a mask. With a request for less than one, it shares that one.
    pub devices: u64,
    /// The index of the group's task behind which it is queued on its agent.
    pub behind: Option<u32>,
}

/// What a task's latest attempt left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outputs {
    pub attempt: u32,
    /// Of a tar archive.
    pub digest: Digest,
    /// Bit N is set if the Nth of the group's `outputs` matched nothing.
    pub missing: u64,
}

/// A task that has had an attempt and is not finished.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Task {
    pub(crate) phase: Phase,
    setbacks: Setbacks,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Live(Attempt),
    /// After `last`, and not before log time `until`.
    Waiting {
        last: AttemptOutcome,
        until: Option<Timestamp>,
    },
    /// Its process has gone. It counts as running until the rest of its gang has gone too.
    Halted(AttemptOutcome),
}

/// Each kind has its own limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Setbacks {
    failures: u32,
    losses: u32,
    preemptions: u32,
    /// Those preemptions that were of an attempt which a claim had started.
    disputes: u32,
}

/// What becomes of a task when an attempt ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sequel {
    Finished,
    Waits { until: Option<Timestamp> },
}

/// Of a group whose tasks each wait for the one of their index in another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Following {
    /// Those that may start, and have not.
    released: OrdSet<u32>,
    /// The other group has finished, so no more will be.
    is_over: bool,
}

/// Where a group stands with those that it waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Turn {
    #[default]
    Free,
    Blocked,
    /// A dependency can no longer be met, so none of its tasks ever runs.
    Skipped,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    /// If they are not those from 0.
    indexes: Option<Indexes>,
    /// Its first so many tasks have had their turn to start.
    passed: u32,
    /// No task past its first so many has had an attempt.
    started: u32,
    /// Some task past `passed` has been cancelled on its own, and perhaps retried.
    has_strays: bool,
    following: Option<Following>,
    max_running: Option<u32>,
    pub(crate) is_held: bool,
    /// Attempts up to this number are from before a restore, and new ones are numbered after it.
    inherited: u32,
    turn: Turn,
    pub(crate) open: CompactMap<u32, Task>,
    pub(crate) finished: Finished,
    /// So that the output of an attempt that was retried can still be found.
    earlier: OrdMap<u32, Vec<AttemptOutcome>>,
    /// By index.
    pub outputs: OrdMap<u32, Outputs>,
    /// By the attempts that have ended.
    pub spent: Spent,
    /// The log time since which some task has been able to start.
    pub(crate) waiting_since: Timestamp,
    /// The open tasks that may start again now.
    #[serde(skip)]
    ready: OrdSet<u32>,
    /// How many tasks have never run and still may.
    #[serde(skip)]
    fresh: u32,
    #[serde(skip)]
    counts: TaskCounts,
    /// By pool, in order, with no zeros.
    #[serde(skip)]
    task_usage: Vec<(Name, TaskUsage)>,
}

impl Group {
    pub(crate) fn new(spec: &GroupSpec, clock: Timestamp) -> Self {
        let count = spec.count;
        Self {
            indexes: spec.indexes.clone(),
            max_running: spec.max_running,
            following: spec.after_each.map(|_| Following::default()),
            turn: if spec.after.is_empty() { Turn::Free } else { Turn::Blocked },
            waiting_since: clock,
            fresh: count,
            counts: TaskCounts { waiting: count, ..TaskCounts::default() },
            ..Self::default()
        }
    }

    pub fn started(&self) -> u32 {
        self.started
    }

    pub fn counts(&self) -> TaskCounts {
        self.counts
    }

    /// The waiting tasks that are not backing off, and for which no room is held.
    pub fn startable(&self) -> u32 {
        if self.is_blocked() || self.is_held {
            return 0;
        }
        let room = self.max_running.map_or(u32::MAX, |most| most.saturating_sub(self.counts.running));
        (self.fresh - self.unreleased() + self.ready.len() as u32)
            .min(room)
            .saturating_sub(self.task_usage.iter().map(|(_, tasks)| tasks.nominated).sum())
    }

    /// How many tasks wait for the one of their index in another group.
    pub fn unreleased(&self) -> u32 {
        self.following.as_ref().map_or(0, |it| self.fresh.saturating_sub(it.released.len() as u32))
    }

    pub fn progress(&self) -> Progress {
        self.counts.progress()
    }

    /// Whether it waits for another group.
    pub fn is_blocked(&self) -> bool {
        self.turn == Turn::Blocked
    }

    pub fn is_skipped(&self) -> bool {
        self.turn == Turn::Skipped
    }

    pub(crate) fn release(&mut self, clock: Timestamp) {
        self.turn = Turn::Free;
        self.waiting_since = clock;
    }

    pub(crate) fn skip(&mut self) {
        self.cancel_waiting();
        self.turn = Turn::Skipped;
    }

    pub fn live_count(&self) -> u32 {
        self.task_usage.iter().map(|(_, tasks)| tasks.live).sum()
    }

    /// The index and the end of each member that waits for the rest of its gang to go.
    pub(crate) fn halted(&self) -> impl Iterator<Item = (u32, End)> {
        self.open.iter().filter_map(|(index, task)| match task.phase {
            Phase::Halted(last) => Some((*index, last.end)),
            _ => None,
        })
    }

    pub fn waiting_since(&self) -> Timestamp {
        self.waiting_since
    }

    pub fn task_usage(&self, pool: &str) -> TaskUsage {
        self.task_usage.iter().find(|(name, _)| **name == *pool).map(|(_, tasks)| *tasks).unwrap_or_default()
    }

    pub(crate) fn book(&mut self, pool: &Name, entry: Entry) {
        let at = self.task_usage.binary_search_by(|(name, _)| name.cmp(pool)).unwrap_or_else(|at| {
            self.task_usage.insert(at, (pool.clone(), TaskUsage::default()));
            at
        });
        self.task_usage[at].1.book(entry);
        self.task_usage.retain(|(_, tasks)| *tasks != TaskUsage::default());
    }

    pub(crate) fn live_mut(&mut self, index: u32) -> Option<&mut Attempt> {
        match &mut self.open.get_mut(&index)?.phase {
            Phase::Live(attempt) => Some(attempt),
            _ => None,
        }
    }

    pub fn live(&self, index: u32) -> Option<&Attempt> {
        match &self.open.get(&index)?.phase {
            Phase::Live(attempt) => Some(attempt),
            _ => None,
        }
    }

    pub fn live_attempts(&self) -> impl Iterator<Item = (u32, &Attempt)> {
        self.open.iter().filter_map(|(index, task)| match &task.phase {
            Phase::Live(attempt) => Some((*index, attempt)),
            _ => None,
        })
    }

    /// Each task that is backing off, with the log time at which that ends.
    pub fn backoffs(&self) -> impl Iterator<Item = (u32, Timestamp)> {
        self.open.iter().filter_map(|(index, task)| match task.phase {
            Phase::Waiting { until, .. } => Some((*index, until?)),
            _ => None,
        })
    }

    /// Whether the attempt was started before a restore, so that it may have run and been forgotten since.
    pub fn is_inherited(&self, number: u32) -> bool {
        number <= self.inherited
    }

    pub(crate) fn skip_attempts(&mut self, more: u32) {
        self.inherited = self
            .inherited
            .saturating_add(ATTEMPTS_SKIPPED)
            .saturating_add(more)
            .min(u32::MAX - ATTEMPTS_SKIPPED);
    }

    /// The number of the first attempt on record from `number` on, where numbers have been skipped.
    pub(crate) fn across_gap(&self, index: u32, number: u32, latest: u32) -> u32 {
        if number == 0 || number >= latest || !self.is_inherited(number) {
            return number;
        }
        let recorded = self.earlier.get(&index).into_iter().flatten().map(|outcome| outcome.attempt);
        recorded.filter(|&attempt| attempt >= number).min().unwrap_or(latest)
    }

    pub(crate) fn earlier(&self, index: u32, number: u32) -> Option<AttemptOutcome> {
        self.earlier.get(&index)?.iter().copied().find(|outcome| outcome.attempt == number)
    }

    /// Starts the startable task of lowest index, and returns that and the attempt's number.
    pub(crate) fn start(
        &mut self,
        TaskPlacement { node, devices, .. }: TaskPlacement,
        claim: Option<Claim>,
        clock: Timestamp,
    ) -> Option<(u32, u32)> {
        let (index, number, setbacks) = if let Some(index) = self.ready.remove_min() {
            let Task { phase: Phase::Waiting { last, .. }, setbacks } = *self.open.get(&index)? else {
                return None;
            };
            self.remember(index, last);
            (index, last.attempt + 1, setbacks)
        } else {
            let left = self.fresh.checked_sub(1)?;
            let index = self.next_fresh()?;
            self.fresh = left;
            (index, 1, Setbacks::default())
        };
        self.started =
            self.started.max(self.indexes.as_ref().map_or(index, |indexes| indexes.position(index)) + 1);
        let number = number.max(self.inherited + 1);
        let claim = claim.map(|claim| claim.after_disputes(setbacks.disputes));
        let attempt = Attempt {
            number,
            node,
            started_at: clock,
            stop: None,
            stop_cause: None,
            claim,
            observed: false,
            protected: false,
            devices,
            behind: None,
        };
        self.open.insert(index, Task { phase: Phase::Live(attempt), setbacks });
        self.counts.waiting -= 1;
        self.counts.running += 1;
        Some((index, number))
    }

    fn next_fresh(&mut self) -> Option<u32> {
        if let Some(following) = &mut self.following {
            return following.released.remove_min();
        }
        loop {
            let index =
                self.indexes.as_ref().map_or(Some(self.passed), |indexes| indexes.nth(self.passed))?;
            self.passed += 1;
            if !self.has_strays || self.is_untouched(index) {
                return Some(index);
            }
        }
    }

    fn is_untouched(&self, index: u32) -> bool {
        !self.open.contains_key(&index) && self.finished.get(index).is_none()
    }

    /// Notes that the process of the task's live attempt has gone.
    pub(crate) fn halt(&mut self, index: u32, end: End) {
        if let Some(task) = self.open.get_mut(&index)
            && let Phase::Live(attempt) = &task.phase
        {
            task.setbacks.disputes += u32::from(end == End::Preempted && attempt.claim.is_some());
            task.phase = Phase::Halted(AttemptOutcome { attempt: attempt.number, node: attempt.node, end });
        }
    }

    /// Settles what becomes of a halted task. `cause` is its own end, or its gang's. With no `retry` it never runs again.
    pub(crate) fn conclude(
        &mut self,
        index: u32,
        cause: End,
        retry: Option<Retry>,
        cancelled: bool,
        clock: Timestamp,
    ) -> Option<(AttemptOutcome, Sequel)> {
        let task = self.open.get_mut(&index)?;
        let Phase::Halted(halted) = task.phase else { return None };
        let mut last = halted;
        let mut sequel = retry.map_or(Sequel::Finished, |retry| task.setbacks.after(cause, retry, clock));
        if cancelled && (sequel != Sequel::Finished || cause.is_loss()) {
            last.end = End::Cancelled;
            sequel = Sequel::Finished;
        }
        match sequel {
            Sequel::Finished => self.finish(index, last),
            Sequel::Waits { until } => {
                task.phase = Phase::Waiting { last, until };
                self.counts.waiting += 1;
                if until.is_none() {
                    self.make_ready(index, clock);
                }
            }
        }
        if self.max_running == Some(self.counts.running) {
            self.waiting_since = clock;
        }
        self.counts.running -= 1;
        Some((halted, sequel))
    }

    pub(crate) fn end_backoff(&mut self, index: u32, clock: Timestamp) {
        if let Some(Task { phase: Phase::Waiting { until, .. }, .. }) = self.open.get_mut(&index) {
            *until = None;
            self.make_ready(index, clock);
        }
    }

    /// Of a driven job, which has no task that waits again.
    pub(crate) fn resize(&mut self, count: u32, clock: Timestamp) {
        if self.startable() == 0 {
            self.waiting_since = clock;
        }
        self.fresh = count.saturating_sub(self.started);
        self.counts.waiting = self.fresh;
    }

    pub(crate) fn cancel_waiting(&mut self) {
        for (&index, task) in self.open.clone().iter() {
            if let Phase::Waiting { last, .. } = task.phase {
                self.finish(index, AttemptOutcome { end: End::Cancelled, ..last });
            }
        }
        self.counts.cancelled += std::mem::take(&mut self.fresh);
        self.counts.waiting = 0;
        self.ready.clear();
        if self.is_blocked() {
            self.turn = Turn::Free;
        }
    }

    pub(crate) fn rebuild_indexes(&mut self, count: u32, cancelled: bool) {
        (self.counts, self.ready) = Default::default();
        for (indexes, outcome) in self.finished.clone().ranges(0) {
            self.count_finished(outcome, indexes.end - indexes.start);
        }
        for (&index, task) in self.open.clone().iter() {
            match task.phase {
                Phase::Live(_) | Phase::Halted(_) => self.counts.running += 1,
                Phase::Waiting { until, .. } => {
                    self.counts.waiting += 1;
                    self.ready.extend(until.is_none().then_some(index));
                }
            }
        }
        let untouched = count.saturating_sub(self.counts.total());
        self.fresh = match &self.following {
            _ if cancelled || self.is_skipped() => 0,
            Some(following) if following.is_over => following.released.len() as u32,
            _ => untouched,
        };
        self.counts.waiting += self.fresh;
        self.counts.cancelled += untouched - self.fresh;
    }

    fn finish(&mut self, index: u32, outcome: AttemptOutcome) {
        self.open.remove(&index);
        if self.open.is_empty() {
            // An emptied set keeps its last node, which a finished job would carry for days.
            self.ready = OrdSet::new();
        }
        self.finished.insert(index, outcome);
        self.count_finished(outcome, 1);
    }

    fn count_finished(&mut self, outcome: AttemptOutcome, tasks: u32) {
        match outcome.progress() {
            Progress::Succeeded => self.counts.succeeded += tasks,
            Progress::Cancelled => self.counts.cancelled += tasks,
            _ => self.counts.failed += tasks,
        }
    }

    fn make_ready(&mut self, index: u32, clock: Timestamp) {
        if self.startable() == 0 {
            self.waiting_since = clock;
        }
        self.ready.insert(index);
    }

    fn remember(&mut self, index: u32, outcome: AttemptOutcome) {
        if outcome.attempt == 0 {
            return;
        }
        let outcomes = self.earlier.entry(index).or_default();
        if outcomes.len() == EARLIER_ATTEMPTS {
            outcomes.remove(0);
        }
        outcomes.push(outcome);
        if self.earlier.len() > TASKS_WITH_EARLIER_ATTEMPTS
            && let Some(&(lowest, _)) = self.earlier.get_min()
        {
            self.earlier.remove(&lowest);
        }
    }
}

impl Setbacks {
    fn after(&mut self, end: End, retry: Retry, clock: Timestamp) -> Sequel {
        let (suffered, limit) = match end {
            End::Exited(0) | End::Cancelled | End::Released => return Sequel::Finished,
            _ if end.is_loss() => (&mut self.losses, limits::LOSSES_PER_TASK),
            End::Preempted => (&mut self.preemptions, limits::PREEMPTIONS_PER_TASK),
            _ => (&mut self.failures, retry.limit),
        };
        if *suffered >= limit {
            return Sequel::Finished;
        }
        *suffered += 1;
        let backs_off = !end.is_loss() && end != End::Preempted && !retry.backoff.is_zero();
        Sequel::Waits { until: backs_off.then(|| clock + retry.delay(self.failures)) }
    }
}

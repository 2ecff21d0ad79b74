//! Attempts ending, and jobs finishing.

use std::ops::Range;
use std::time::Duration;

use allot_model::{AttemptId, End, Event, JobId, NodeId, TaskCounts, TaskId};

use super::Step;
use crate::group::Sequel;
use crate::{Attempt, Exit, Stop, StopCause};

/// So that no single command pays for a great many back-offs that end together.
const BACKOFFS_AT_ONCE: usize = 4096;

impl Step<'_> {
    pub(super) fn take_exit(&mut self, node: NodeId, Exit { attempt, end, spent }: Exit) {
        if self.state.nodes.get(node).is_some_and(|node| node.attempts.contains_key(&attempt))
            && let Some(job) = self.state.jobs.get_mut(attempt.task.job)
        {
            job.groups[attempt.task.group as usize].spent.add(spent);
        }
        self.end_attempt(node, attempt, end);
    }

    /// Does nothing unless the attempt is live on that node, so a late or repeated result changes none.
    pub(super) fn end_attempt(&mut self, node_id: NodeId, id: AttemptId, end: End) {
        let state = &mut *self.state;
        let task = id.task;
        let attempt = state.jobs.get(task.job).and_then(|job| job.attempt(id));
        let Some(attempt) = attempt.filter(|attempt| attempt.node == node_id).cloned() else { return };
        state.strike_attempt(id, &attempt);
        let Some(job) = state.jobs.get_mut(task.job) else { return };
        let before = job.counts();
        let gang = job.spec.gang_of(task.group);
        job.groups[task.group as usize].halt(task.index, end);
        match gang {
            Some(gang) => self.leave_gang(task.job, gang, &attempt, end),
            None => self.conclude(
                task,
                end,
                task.group,
                attempt.stop.is_some_and(|stop| stop.end == End::Cancelled),
            ),
        }
        if !matches!(attempt.stop_cause, Some(StopCause::Preempted { .. })) {
            self.next_generation();
        }
        self.recount(task.job, before);
        self.limit_failures(task.job, before);
    }

    fn limit_failures(&mut self, id: JobId, before: TaskCounts) {
        let Some(job) = self.state.jobs.get(id).filter(|job| job.is_live() && !job.cancelled) else { return };
        let Some(most) = job.spec.max_failures else { return };
        let failures = job.counts().failed;
        if failures > before.failed && failures >= most {
            self.state.jobs.get_mut(id).into_iter().for_each(|job| job.gave_up = true);
            self.events.push(Event::JobGaveUp { job: id, failures });
            self.cancel_tasks(id, None);
        }
    }

    /// After a member's process has gone. One that did not succeed takes the others with it, and when the last
    /// has gone, all share one fate.
    fn leave_gang(&mut self, id: JobId, gang: Range<u32>, attempt: &Attempt, end: End) {
        let Some(job) = self.state.jobs.get(id).cloned() else { return };
        let groups = || gang.clone().map(|at| (at, &job.groups[at as usize]));
        if groups().all(|(_, group)| group.live_count() == 0) {
            let members =
                || groups().flat_map(|(at, group)| group.halted().map(move |(index, end)| (at, index, end)));
            // A member often dies of its peer's loss or preemption, which must not cost the gang a retry.
            let weight = |end: &End| {
                (*end == End::Cancelled, *end == End::Preempted, end.is_loss(), !end.is_success())
            };
            let cause = members().map(|(.., end)| end).max_by_key(weight).unwrap_or(end);
            members().for_each(|(group, index, _)| {
                self.conclude(TaskId { job: id, group, index }, cause, gang.start, false)
            });
            return;
        }
        let all_are_told = |stop: Stop| matches!(stop.end, End::GangFailed | End::Preempted | End::Cancelled);
        if !end.is_success() && !attempt.stop.is_some_and(all_are_told) {
            for (fellow, _) in job.attempts_in(gang).filter(|(_, fellow)| fellow.stop.is_none()) {
                let grace = job.spec.groups[fellow.task.group as usize].grace;
                self.state.stop(fellow, Stop { end: End::GangFailed, grace }, None);
            }
        }
    }

    /// Finishes a halted task or lets it wait again, as `cause` and the retries of group `ruled_by` say.
    fn conclude(&mut self, task: TaskId, cause: End, ruled_by: u32, is_cancelled: bool) {
        let state = &mut *self.state;
        let Some(job) = state.jobs.get_mut(task.job) else { return };
        let group = &mut job.groups[task.group as usize];
        let retry = job.spec.groups[ruled_by as usize].retry;
        let retry = (!job.spec.driven).then_some(retry);
        let Some((last, sequel)) =
            group.conclude(task.index, cause, retry, job.cancelled || is_cancelled, state.clock)
        else {
            return;
        };
        job.preemptions += u64::from(last.end == End::Preempted);
        self.events.push(Event::TaskEnded {
            attempt: AttemptId { task, number: last.attempt },
            group: job.spec.groups[task.group as usize].name.clone(),
            node: state.nodes.name_of(last.node).cloned().unwrap_or_default(),
            end: last.end,
            runs_again: sequel != Sequel::Finished,
        });
        let is_over = group.progress().is_finished();
        let has_succeeded = sequel == Sequel::Finished && last.end.is_success();
        if has_succeeded {
            state.release_followers(task);
        }
        if is_over {
            state.jobs.get_mut(task.job).into_iter().for_each(|job| job.review_groups(state.clock));
        }
        if let Sequel::Waits { until: Some(until) } = sequel {
            state.jobs.backoffs.insert((until, task));
        }
    }

    /// Waiting tasks end at once. Running ones keep their room until their agents report them gone.
    pub(super) fn cancel_tasks(&mut self, id: JobId, grace: Option<Duration>) {
        let state = &mut *self.state;
        state.release_holds_of(id);
        let Some(job) = state.jobs.get_mut(id) else { return };
        let (before, backoffs): (_, Vec<_>) = (job.counts(), job.backoffs().collect());
        let live: Vec<_> = job.live_attempts().map(|(attempt, _)| attempt).collect();
        job.cancelled = true;
        job.groups.iter_mut().for_each(crate::Group::cancel_waiting);
        let spec = job.spec.clone();
        let victims_grace = state.queues.get(job.queue).map(|queue| queue.settings.preemption.grace);
        for id in live {
            let grace = grace.unwrap_or(spec.groups[id.task.group as usize].grace);
            let departure = (Some(grace) <= victims_grace).then_some(StopCause::Cancelled);
            state.stop(id, Stop { end: End::Cancelled, grace }, departure);
        }
        for backoff in backoffs {
            state.jobs.backoffs.remove(&backoff);
        }
        self.next_generation();
        self.recount(id, before);
    }

    pub(super) fn end_backoffs(&mut self) {
        let jobs = &mut self.state.jobs;
        for _ in 0..BACKOFFS_AT_ONCE {
            let Some(&(until, task)) =
                jobs.backoffs.get_min().filter(|(until, _)| *until <= self.state.clock)
            else {
                break;
            };
            jobs.backoffs.remove(&(until, task));
            if let Some(job) = jobs.get_mut(task.job) {
                job.groups[task.group as usize].end_backoff(task.index, self.state.clock);
                self.state.generation.0 += 1;
            }
        }
    }

    /// After a live job's counts have changed.
    pub(super) fn recount(&mut self, id: JobId, before: TaskCounts) {
        if self.tally(id, before) {
            self.tell_dependents(id);
        }
    }

    /// Carries the change up its queues. If that was its last task, finishes the job and returns true.
    pub(super) fn tally(&mut self, id: JobId, before: TaskCounts) -> bool {
        let state = &mut *self.state;
        let Some(job) = state.jobs.get(id) else { return false };
        let queue = job.queue;
        let progress = job.progress();
        state.queues.recount(queue, Some(before), (!progress.is_finished()).then(|| job.counts()));
        if progress.is_finished() {
            state.admission.remove(job, &state.queues);
            for digest in job.spec.blobs() {
                state.blobs.refer(digest, Some(state.clock), |references| references.jobs -= 1);
            }
            state.jobs.finish(id, state.stamp);
            self.events.push(Event::JobFinished { job: id, state: progress });
            self.events.extend(
                state
                    .queues
                    .vacate(queue, state.clock)
                    .into_iter()
                    .map(|queue| Event::QueueDrained { queue }),
            );
        }
        progress.is_finished()
    }
}

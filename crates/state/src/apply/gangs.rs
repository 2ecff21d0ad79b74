//! What the members of a running gang share: their ports, and their result.

use std::collections::BTreeSet;

use allot_model::{AttemptId, End, Event, JobSpec, NodeId, Progress, TaskId};

use super::Applier;
use crate::maps::IndexSet;
use crate::{Attempt, GangPorts, Job, State, Stop};

/// Widens a choice of a group's tasks to the whole gangs that they are in, if the group is a sweep of gangs.
pub(super) fn with_whole_gangs(spec: &JobSpec, group: usize, tasks: IndexSet) -> IndexSet {
    let Some(size) = spec.groups[group].gang_size else { return tasks };
    let mut whole = IndexSet::default();
    for range in tasks.ranges(0) {
        whole.insert(range.start / size * size..range.end.next_multiple_of(size));
    }
    whole
}

impl Job {
    /// Whether the task is in a gang whose result is that of another member.
    pub(super) fn follows_leader(&self, task: TaskId) -> bool {
        self.spec.ends_with_leader(task.group) && self.spec.leader_of(task) != Some(task)
    }

    /// The number that `max_failures` limits. In a sweep of gangs a gang is one failure, however many members failed.
    pub(super) fn failures(&self) -> u32 {
        let of_group = |at: usize| match self.spec.groups[at].gang_size {
            Some(size) => {
                with_whole_gangs(&self.spec, at, self.groups[at].tasks.finished_as(Progress::Failed)).len()
                    / size
            }
            None => self.groups[at].counts().failed,
        };
        (0..self.groups.len()).map(of_group).sum()
    }

    fn has_live_member(&self, task: TaskId) -> bool {
        if self.spec.groups[task.group as usize].gang_size.is_some() {
            return self.gang_attempts(task).next().is_some();
        }
        self.spec.unit_of(task.group).any(|group| self.groups[group as usize].live_count() > 0)
    }
}

impl State {
    /// The first report wins, so that an agent that restarts cannot move the ports under members that have started.
    pub(super) fn set_gang_ports(&mut self, node: NodeId, leader: AttemptId, ports: GangPorts) {
        let job = self
            .jobs
            .get(leader.task.job)
            .filter(|job| job.attempt(leader).is_some_and(|it| it.node == node));
        let awaits = |job: &Job| job.attempt(leader).is_some_and(|attempt| attempt.awaits_gang_ports);
        if job.is_some_and(|job| awaits(job) && job.rank(leader.task) == Some(0)) {
            self.end_wait_for_ports(leader.task, Some(ports));
        }
    }

    fn end_wait_for_ports(&mut self, leader: TaskId, ports: Option<GangPorts>) {
        let Some(job) = self.jobs.get_mut(leader.job) else { return };
        let mut nodes = BTreeSet::new();
        for id in Vec::from_iter(job.gang_attempts(leader).map(|(id, _)| id)) {
            if let Some(attempt) = job.attempt_mut(id) {
                (attempt.gang_ports, attempt.awaits_gang_ports) = (ports, false);
                nodes.insert(attempt.node);
            }
        }
        nodes.into_iter().for_each(|node| self.nodes.revise(node));
    }
}

impl Applier<'_> {
    /// Makes the members of a gang, which have started since `first_event`, wait for their ports if rank 0's agent is
    /// one that picks them.
    pub(super) fn await_gang_ports(&mut self, first_event: usize) {
        let state = &mut *self.state;
        let started = self.events[first_event..].iter().filter_map(|event| match event {
            Event::TaskStarted { attempt, .. } => Some(*attempt),
            _ => None,
        });
        let Some(first) = started.clone().next().filter(|_| state.version() >= 2) else { return };
        let leaders_node = || {
            let job = state.jobs.get(first.task.job).filter(|job| !job.spec.driven)?;
            let leader = job.spec.leader_of(first.task)?;
            state.nodes.get(job.groups[leader.group as usize].live(leader.index)?.node)
        };
        if leaders_node().is_some_and(|node| node.spec.agent_version.0 >= 2)
            && let Some(job) = state.jobs.get_mut(first.task.job)
        {
            started.for_each(|id| job.attempt_mut(id).into_iter().for_each(|it| it.awaits_gang_ports = true));
        }
    }

    /// Handles the exit of a gang's member. A member that did not succeed stops the others, and so does the leader of
    /// a gang that ends with it. Once the last has exited, all the members finish or are retried together.
    pub(super) fn leave_gang(&mut self, task: TaskId, attempt: &Attempt, end: End) {
        let Some(job) = self.state.jobs.get(task.job).cloned() else { return };
        if !job.has_live_member(task) {
            // A whole job's cancellation is recorded in the job, but one gang's only in its attempts.
            let is_cancelled = job.spec.groups[task.group as usize].gang_size.is_some()
                && attempt.stop.is_some_and(|stop| stop.end == End::Cancelled);
            return self.resolve_gang(&job, task, end, is_cancelled);
        }
        let is_leader = job.spec.leader_of(task) == Some(task);
        if is_leader && attempt.awaits_gang_ports {
            self.state.end_wait_for_ports(task, None);
        }
        let stops_whole_gang = |stop: Stop| {
            matches!(stop.end, End::GangFailed | End::Preempted | End::Cancelled | End::LeaderEnded(()))
        };
        let end = match end.is_success() {
            true if is_leader && job.spec.ends_with_leader(task.group) => End::LeaderEnded(()),
            false if !attempt.stop.is_some_and(stops_whole_gang) && !attempt.requeued => End::GangFailed,
            _ => return,
        };
        for (member, live) in job.gang_attempts(task).filter(|(_, member)| member.stop.is_none()) {
            let grace = job.spec.groups[member.task.group as usize].grace;
            let end = self.state.end_known_to(live.node, end, End::GangFailed);
            self.state.stop(member, Stop { end, grace }, None);
        }
    }

    fn resolve_gang(&mut self, job: &Job, last: TaskId, last_end: End, is_cancelled: bool) {
        let mut members = Vec::from_iter(job.gang_exits(last));
        if let [(_, leaders_end), others @ ..] = &mut members[..]
            && leaders_end.is_success()
            && job.spec.ends_with_leader(last.group)
            && let Some(job) = self.state.jobs.get_mut(last.job)
        {
            // Members often fail as their leader goes away. That is no failure of the gang, but a lost output is.
            let stands = |end: End| {
                end.is_success() || matches!(end, End::Cancelled | End::Requeued(()) | End::OutputsNotSaved)
            };
            for (member, end) in others.iter_mut().filter(|(_, end)| !stands(*end)) {
                *end = End::LeaderEnded(());
                job.groups[member.group as usize].replace_exit(member.index, *end);
            }
        }
        // A member often fails because its peer was lost or preempted, and that must not count as a retry for the
        // gang.
        let weight = |end: &End| {
            let is_requeued = *end == End::Requeued(());
            (*end == End::Cancelled, is_requeued, *end == End::Preempted, end.is_loss(), !end.is_success())
        };
        let cause = members.iter().map(|(_, end)| *end).max_by_key(weight).unwrap_or(last_end);
        let retry_group = job.spec.unit_of(last.group).start;
        for (member, _) in members {
            self.resolve_exit(member, cause, retry_group, is_cancelled);
        }
    }
}

//! Changes to attempts while they run: requeues, the facts that agents report, and records of access.

use std::collections::BTreeSet;

use allot_model::{AttemptId, End, Event, Identity, JobAccess, NodeId, TaskChoice, UpdateError};

use super::Applier;
use super::updates::merge;
use crate::constants::ACCESS_TEXT_BYTES;
use crate::{
    Access, Attempt, AttemptFact, AttemptLocation, CommandResult, Job, Rejection, Reply, State, Stop, StopCause,
};

impl Attempt {
    /// A requeue outranks whatever exit follows it. A task that is cancelled, lost or preempted meanwhile keeps that
    /// reason.
    pub(super) fn exit_reason(&self, reported: End) -> End {
        let is_victim = reported == End::Preempted && matches!(self.stop_cause, Some(StopCause::Preempted { .. }));
        let is_cancelled = self.stop.is_some_and(|stop| stop.end == End::Cancelled);
        if self.requeued && !(is_victim || is_cancelled || reported.is_loss()) { End::Requeued(()) } else { reported }
    }
}

impl State {
    /// An agent of version 1 cannot decode a newer exit reason, and is told `older` in its place.
    pub(super) fn end_known_to(&self, node: NodeId, end: End, older: End) -> End {
        let is_old = self.nodes.get(node).is_some_and(|node| node.spec.agent_version.0 < 2);
        if is_old { older } else { end }
    }

    pub(super) fn record_fact(&mut self, fact: AttemptFact) -> Result<(), Rejection> {
        ensure!(self.version() >= 2, Rejection::Malformed);
        match fact {
            AttemptFact::GangPorts { node, attempt, ports } => self.set_gang_ports(node, attempt, ports),
            AttemptFact::InputConsumed(attempt) => self.consume_input(attempt)?,
        }
        Ok(())
    }

    /// Refuses if another attempt is to follow, so that the client keeps the whole input for that one.
    fn consume_input(&mut self, id: AttemptId) -> Result<(), Rejection> {
        let Some(job) = self.jobs.get(id.task.job).filter(|job| !job.input_consumed) else { return Ok(()) };
        ensure!(job.spec.stdin().needs_client() && id.number > 0, Rejection::Malformed);
        let is_last = match job.attempt_location(id.task.group, id.task.index, id.number) {
            Some(AttemptLocation::Live { .. }) => !job.live_attempts().any(|(_, attempt)| attempt.requeued),
            Some(AttemptLocation::Ended { last, .. }) => last,
            _ => false,
        };
        ensure!(is_last, Rejection::AttemptOver);
        if let Some(job) = self.jobs.get_mut(id.task.job) {
            job.input_consumed = true;
            // A finished job may be on its way to the archive, which must not keep it without this.
            job.results.revision += 1;
        }
        Ok(())
    }
}

impl Applier<'_> {
    /// Stops the chosen tasks, each with the rest of its gang, so that they wait again. Returns how many there are.
    pub(super) fn requeue(&mut self, job: &Job, choices: &[TaskChoice]) -> Result<u32, Rejection> {
        let state = &mut *self.state;
        ensure!(state.version() >= 2, Rejection::Malformed);
        let chosen = merge(&job.find_tasks(choices, state.limits())?);
        // A gang is known by its leader, and any other task by itself.
        let unit_of = |id: AttemptId| job.spec.leader_of(id.task).unwrap_or(id.task);
        let is_chosen = |id: &AttemptId| {
            choices.is_empty() || chosen.get(&(id.task.group as usize)).is_some_and(|it| it.contains(id.task.index))
        };
        let units = BTreeSet::from_iter(job.live_attempts().map(|(id, _)| id).filter(is_chosen).map(unit_of));
        let is_finishing = |stop: Stop| matches!(stop.end, End::Cancelled | End::LeaderEnded(()));
        let attempts = Vec::from_iter(
            job.live_attempts()
                .filter(|(id, attempt)| units.contains(&unit_of(*id)) && !attempt.stop.is_some_and(is_finishing)),
        );
        ensure!(!attempts.is_empty(), job.refusal(UpdateError::NothingToRequeue(())));
        let groups = BTreeSet::from_iter(units.iter().map(|unit| unit.group));
        for group in groups.into_iter().flat_map(|group| job.spec.unit_of(group)) {
            let spec = &job.spec.groups[group as usize];
            ensure!(!spec.no_rerun, job.refusal(UpdateError::NoRerun(spec.name.clone())));
        }
        ensure!(!job.input_consumed, job.refusal(UpdateError::InputConsumed(())));
        for &(id, attempt) in &attempts {
            if attempt.stop.is_none() {
                let grace = state.allowed_grace(id, job.spec.groups[id.task.group as usize].grace);
                let end = state.end_known_to(attempt.node, End::Requeued(()), End::Preempted);
                state.stop(id, Stop { end, grace }, None);
            }
            if let Some(attempt) = state.jobs.get_mut(job.id).and_then(|job| job.attempt_mut(id)) {
                attempt.requeued = true;
            }
        }
        Ok(attempts.len() as u32)
    }

    pub(super) fn record_access(&mut self, author: &Identity, Access { job, access }: Access) -> CommandResult {
        let text = match &access {
            JobAccess::Exec { command: text, .. } | JobAccess::PortForward(text) => &**text,
            JobAccess::Signal(..) | JobAccess::Attach => "",
        };
        ensure!(self.state.version() >= 2 && text.len() <= ACCESS_TEXT_BYTES, Rejection::Malformed);
        let job = self.state.jobs.find(&job.into(), &author.user)?;
        ensure!(
            self.state.may_access(author, job),
            Rejection::NotOwner { job: job.id, owner: self.state.users.owner_name(job) }
        );
        ensure!(job.is_live(), Rejection::AttemptOver);
        self.events.push(Event::JobAccessed { job: job.id, by: author.user.clone(), access });
        Ok(Reply::Done)
    }
}

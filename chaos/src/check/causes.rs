//! Checks that a task is stopped or run again only for a cause. A fault of the servers is a cause only for a
//! leased task.

use super::{Checker, Property};
use crate::history::{Attempt, Call, FaultKind, NEVER, Origin, Queue, Reply, SECOND, Time};
use crate::rig::{BALANCER, NODES};

/// The time allowed for a decision to reach a node, or for a signal to reach a task, on a busy machine.
const SLACK: Time = 5 * SECOND;

impl Checker<'_> {
    pub(super) fn check_stops(&mut self) {
        for attempts in self.tasks() {
            for attempt in &attempts {
                let next = attempts.iter().find(|other| other.origin.attempt > attempt.origin.attempt);
                // A task that gets SIGKILL cannot record when it died. One that was alive at the end of the
                // run did not die.
                let vanished = (attempt.to + SLACK < self.history.end).then_some(attempt.to + SLACK);
                let death = attempt.terminated.or(vanished).filter(|_| !attempt.done);
                if let Some(at) =
                    death.filter(|at| !self.was_cancelled(attempt, *at) && !self.may_move(attempt, *at))
                {
                    self.report(Property::StopHasCause, at.min(attempt.to), format!("{attempt} was stopped"));
                } else if let Some(next) = next.filter(|next| !self.may_move(attempt, next.from)) {
                    self.report(
                        Property::StopHasCause,
                        next.from,
                        format!("{attempt} was followed by {next}"),
                    );
                }
            }
            if attempts[0].origin.attempt > 1 && !self.may_have_moved_unseen(attempts[0]) {
                self.report(
                    Property::StopHasCause,
                    attempts[0].from,
                    format!("nothing ran before {}", attempts[0]),
                );
            }
        }
    }

    /// An earlier attempt can have ended before its process left a mark, on any node.
    fn may_have_moved_unseen(&self, first: &Attempt) -> bool {
        let from = self.jobs.get(&*first.origin.job).map_or(0, |(_, submission)| submission.from);
        NODES.into_iter().any(|node| {
            let origin = Origin { node: node.into(), ..first.origin.clone() };
            self.may_move(&Attempt { origin, from, ..Attempt::default() }, first.from)
        })
    }

    fn was_cancelled(&self, attempt: &Attempt, by: Time) -> bool {
        let cancel = Call::Cancel(attempt.origin.job.clone());
        self.history.ops.iter().any(|op| op.call == cancel && op.from < by)
    }

    /// Whether something before `by` gave the servers the right to end the attempt and make another.
    fn may_move(&self, attempt: &Attempt, by: Time) -> bool {
        let Some(job) = self.job_of(attempt) else { return true };
        self.node_may_be_lost(attempt, by)
            || self.node_was_drained(attempt, by)
            || (job.queue == Queue::Batch && self.urgent_work_waited(attempt, by))
            // Any fault may keep a lease from being renewed.
            || (job.stop && self.history.faults.iter().any(|fault| self.may_affect(fault.from, fault.to, attempt, by)))
    }

    /// Only a fault between a node and all the servers counts, and only if it lasted a third of the node
    /// timeout. The node may spend the rest of the timeout finding a server that works.
    pub(super) fn node_may_be_lost(&self, attempt: &Attempt, by: Time) -> bool {
        self.history.faults.iter().any(|fault| {
            let on_its_way =
                fault.targets.iter().any(|target| [&*attempt.origin.node, BALANCER].contains(&&**target));
            (fault.kind == FaultKind::Stall || (on_its_way && fault.kind != FaultKind::LostReplies))
                && fault.to - fault.from > self.history.setup.node_timeout / 3
                && self.may_affect(fault.from, fault.to, attempt, by)
        })
    }

    fn node_was_drained(&self, attempt: &Attempt, by: Time) -> bool {
        let ops = &self.history.ops;
        let node = &attempt.origin.node;
        ops.iter().filter(|op| matches!(&op.call, Call::Drain(drained) if drained == node)).any(|drain| {
            let resume = Call::Resume(node.clone());
            let resumed =
                ops.iter().find(|op| op.call == resume && op.from >= drain.to && op.reply == Reply::Done);
            self.may_affect(drain.from, resumed.map_or(NEVER, |op| op.to), attempt, by)
        })
    }

    fn urgent_work_waited(&self, victim: &Attempt, by: Time) -> bool {
        self.jobs.values().filter(|(job, _)| job.queue == Queue::Urgent).any(|(job, submission)| {
            let seen_finished = self.history.ops.iter().find(
                |op| matches!(&op.reply, Reply::Job(seen) if seen.name == job.name && seen.is_finished()),
            );
            self.may_affect(submission.from, seen_finished.map_or(NEVER, |op| op.to), victim, by)
        })
    }

    /// Whether something that lasted from `from` to `to` can have affected the attempt before `by`. Effects
    /// are delayed for as long as the cluster is down, so they are possible until a later submission was
    /// acknowledged.
    fn may_affect(&self, from: Time, to: Time, attempt: &Attempt, by: Time) -> bool {
        let worked_again = || {
            let later = &self.history.ops[self.history.ops.partition_point(|op| op.to < to)..];
            later
                .iter()
                .find(|op| op.from >= to && matches!(op.reply, Reply::Submitted(_)))
                .map_or(NEVER, |op| op.to)
        };
        from < by && attempt.from < worked_again() + SLACK
    }
}

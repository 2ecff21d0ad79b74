//! Usage changes here and nowhere else, so it is always the sum of the live attempts and the holds.

use allot_model::{AttemptId, JobId, NodeId, Resources};

use crate::resource_usage::{Entry, Stake};

use crate::{Attempt, State, Stop, StopCause};

impl State {
    /// Enters a change in a group's stake on a node and its GPUs, with the group, the node, the user and the queues.
    pub(super) fn book(&mut self, job: JobId, group: u32, seat: (NodeId, u64), entry: Entry) {
        let Some(job) = self.jobs.get_mut(job) else { return };
        let spec = &job.spec.groups[group as usize];
        if let Some(pool) = self.nodes.book(seat, entry, spec) {
            let occupant = (job.user.clone(), pool.clone());
            self.queues.book(job.queue, &occupant, entry, &spec.request);
            self.usage.book((job.queue, &job.queue_path), &occupant, entry, &spec.request, self.clock);
            job.groups[group as usize].book(pool, entry);
        }
    }

    /// Orders a live attempt to stop. It keeps its first `departure`.
    pub(super) fn stop(&mut self, id: AttemptId, stop: Stop, departure: Option<StopCause>) {
        let Some(attempt) = self.jobs.get_mut(id.task.job).and_then(|job| job.attempt_mut(id)) else {
            return;
        };
        attempt.stop = Some(stop.after(attempt.stop));
        let seat = (attempt.node, attempt.devices);
        let departure = departure.filter(|_| attempt.stop_cause.is_none());
        attempt.stop_cause = attempt.stop_cause.or(departure);
        self.nodes.attach(attempt.node, id, attempt.stop);
        self.book_departure(id, seat, departure, true);
    }

    /// Takes back the order to stop.
    pub(super) fn reprieve(&mut self, id: AttemptId) {
        let Some(attempt) = self.jobs.get_mut(id.task.job).and_then(|job| job.attempt_mut(id)) else {
            return;
        };
        let seat = (attempt.node, attempt.devices);
        let departure = attempt.stop_cause.take();
        attempt.stop = None;
        self.nodes.attach(seat.0, id, None);
        self.book_departure(id, seat, departure, false);
    }

    pub(crate) fn restore_attempt(&mut self, id: AttemptId, attempt: &Attempt) {
        self.nodes.attach(attempt.node, id, attempt.stop);
        self.book(id.task.job, id.task.group, (attempt.node, attempt.devices), Entry::Add(Stake::Live, 1));
        self.book_departure(id, (attempt.node, attempt.devices), attempt.stop_cause, true);
    }

    pub(super) fn strike_attempt(&mut self, id: AttemptId, attempt: &Attempt) {
        self.book_departure(id, (attempt.node, attempt.devices), attempt.stop_cause, false);
        self.book(id.task.job, id.task.group, (attempt.node, attempt.devices), Entry::Remove(Stake::Live));
        self.nodes.detach(attempt.node, id);
    }

    fn book_departure(
        &mut self,
        id: AttemptId,
        from: (NodeId, u64),
        departure: Option<StopCause>,
        is_live: bool,
    ) {
        let Some(departure) = departure else { return };
        let entry = if is_live { Entry::Add(Stake::Leaving, 1) } else { Entry::Remove(Stake::Leaving) };
        self.book(id.task.job, id.task.group, from, entry);
        if let StopCause::Preempted { node, hold } = departure
            && let Some(job) = self.jobs.get(id.task.job)
        {
            let request = &job.spec.groups[id.task.group as usize].request;
            let covers = if node == from.0 { request.clone() } else { Resources::ZERO };
            self.nodes.count_victim(node, hold, &covers, is_live);
        }
    }
}

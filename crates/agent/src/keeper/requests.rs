//! Carries out the agent's requests.

use std::collections::HashMap;
use std::io;

use allot_api::proto::StepRequest;
use allot_model::{AttemptId, End, JobId, TaskId};
use prost::Message;

use super::Keeper;
use super::spawn::StartError;
use crate::journal::{Entry, Record};
use crate::protocol::{KeeperEvent, KeeperRequest, ProcessSpec, Stop};
use crate::tag::Tag;

impl Keeper {
    fn entry(&self, id: AttemptId) -> Option<Entry> {
        self.journal.state().attempts.get(&id).copied()
    }

    pub(super) fn handle_request(&mut self, request: KeeperRequest) {
        match request {
            KeeperRequest::Observed(revision) => self.journal.record(Record::Observed(revision)),
            // A keeper that is shutting down starts nothing. The agent repeats the request to the next keeper.
            KeeperRequest::Start(id, spec) => {
                if self.entry(id).is_none() && !self.shutting_down {
                    self.start(id, spec);
                }
            }
            KeeperRequest::Stop(id, Stop { end, grace }) => match self.entry(id) {
                Some(Entry::Live { tag, .. }) => self.supervisor.stop(tag, end, Some(grace)),
                Some(Entry::Ended(_)) => {}
                None => self.end_unstarted(id, end),
            },
            KeeperRequest::StopSuperseded(id) => {
                if let Some(Entry::Live { tag, .. }) = self.entry(id) {
                    self.supervisor.stop(tag, End::NodeLost, None);
                }
            }
            KeeperRequest::SetTimeLimit(id, limit) => {
                if let Some(Entry::Live { tag, .. }) = self.entry(id) {
                    self.supervisor.limit(tag, limit);
                }
            }
            KeeperRequest::Forget(id) => {
                if let Some(Entry::Ended(_)) = self.entry(id) {
                    self.journal.record(Record::Forgotten(id));
                    self.supervisor.scratch.release(id);
                }
            }
            KeeperRequest::ReaderProgress { job, offsets } => self.reader_progressed(job, offsets),
            KeeperRequest::RenewLeases(sent_at) => self.supervisor.leases.renew(sent_at),
            KeeperRequest::Shutdown { grace } => self.shut_down(Some(grace)),
            KeeperRequest::Step(encoded) => match StepRequest::decode(encoded) {
                Ok(request) => self.supervisor.handle_step(request, self.journal.state()),
                Err(error) => {
                    self.outbox.push(KeeperEvent::Warning(format!("a step's request is garbled: {error}")))
                }
            },
            KeeperRequest::Reachable(is_reachable) => self.supervisor.steps.is_reachable = is_reachable,
        }
    }

    fn reader_progressed(&mut self, job: JobId, offsets: Vec<(AttemptId, [u64; 2])>) {
        let offsets: HashMap<_, _> = offsets.into_iter().collect();
        let first = AttemptId { task: TaskId { job, group: 0, index: 0 }, number: 0 };
        let attempts = self.journal.state().attempts.range(first..);
        for (id, entry) in attempts.take_while(|(id, _)| id.task.job == job) {
            if let Entry::Live { tag, .. } = entry {
                let read_to = offsets.get(id).copied().unwrap_or_default();
                self.supervisor.reader_progressed(*tag, read_to);
            }
        }
    }

    fn start(&mut self, id: AttemptId, spec: Box<ProcessSpec>) {
        if spec.lease.is_some_and(|length| self.supervisor.leases.end_of(length).is_none()) {
            return self.end_unstarted(id, End::LeaseExpired);
        }
        self.supervisor.scratch.wait_for_space();
        self.supervisor.note_arrival(&spec.user);
        let tag = Tag::random();
        self.journal.record(Record::Starting(id, tag));
        let started = match self.journal.flush().and_then(|()| self.directory.create_attempt_dir(id)) {
            Ok(()) => self.supervisor.start(id, tag, spec),
            // The attempt has been here before, although the journal no longer says so. It must not start twice.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return self.ended(id, End::NodeLost);
            }
            Err(error) => Err(StartError::disk(error)),
        };
        match started {
            Ok(Some(main)) => self.journal.record(Record::Started(id, main)),
            Ok(None) => {}
            Err(error) => self.could_not_start(id, error),
        }
    }

    fn end_unstarted(&mut self, id: AttemptId, end: End) {
        // If this fails, the attempt's output is reported as missing rather than empty, which is harmless.
        let _ = self.directory.create_attempt_dir(id);
        self.ended(id, end);
    }
}

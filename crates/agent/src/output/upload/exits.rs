//! Sends each exit with its log, or once the log has been uploaded.

use std::io;

use allot_api::proto;
use allot_model::{AttemptId, End};

use super::log::{Log, Stage};
use super::{LogUploader, pack};

/// The most bytes of logs in one heartbeat, give or take one log.
const HEARTBEAT_BYTES: usize = 512 << 10;

impl LogUploader {
    /// Whether [`Self::exits_to_send`] has exits left from earlier calls.
    pub fn has_exits(&self) -> bool {
        !self.exits.is_empty()
    }

    /// Takes the exits that are due, and returns those for the next heartbeat. The others come from later calls, in
    /// order, so a repeated exit never overtakes one that has not been sent.
    ///
    /// Small logs are read on this thread. They have just been written, so that costs less than waking another.
    pub fn exits_to_send(&mut self, due: Vec<proto::Exit>) -> Vec<proto::Exit> {
        if self.node.is_none() {
            return due;
        }
        for exit in due {
            let Some(id) = exit.attempt.map(AttemptId::from) else { continue };
            if self.logs.entry(id).or_insert_with(|| Log::new(id)).exit.replace(exit).is_none() {
                self.exits.push_back(id);
            }
        }
        let mut to_send = Vec::new();
        let mut bytes = 0;
        while bytes < HEARTBEAT_BYTES
            && to_send.len() < allot_model::limits::TASKS_PER_NODE
            && let Some(id) = self.exits.pop_front()
        {
            let Some(log) = self.logs.get_mut(&id) else { continue };
            let Some(mut exit) = log.exit.take() else { continue };
            if matches!(log.stage, Stage::Open | Stage::Inline) {
                (log.stage, exit.log) = match pack::inline(&self.directory.attempt(id)) {
                    Ok(Some(inline)) => (Stage::Inline, Some(inline)),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {
                        (Stage::Done, (!may_have_printed(&exit)).then(Default::default))
                    }
                    Ok(None) | Err(_) => (Stage::Ended, None),
                };
            }
            if log.stage == Stage::Ended && !log.has_waited {
                log.exit = Some(exit);
                log.enqueue(&mut self.queue);
                self.held.insert(id);
                continue;
            }
            bytes += exit.log.as_ref().map_or(0, |log| log.stdout.len() + log.stderr.len());
            to_send.push(exit);
        }
        to_send
    }

    /// Lets an exit be sent, if it is waiting for its log's upload.
    pub(super) fn release(&mut self, id: AttemptId) {
        if self.held.remove(&id)
            && let Some(log) = self.logs.get_mut(&id)
        {
            log.has_waited = true;
            self.exits.push_back(id);
            if log.stage == Stage::Ended {
                self.mark(id);
            }
        }
    }
}

/// An attempt with no directory has an empty log if it was stopped before its start. Otherwise its log was deleted.
fn may_have_printed(exit: &proto::Exit) -> bool {
    // A keeper measures every attempt that it ran, unless the keeper died.
    exit.spent.is_some() || exit.end == Some(End::NodeLost.into())
}

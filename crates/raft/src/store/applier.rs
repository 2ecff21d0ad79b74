//! The thread that owns the state machine.

use std::io;
use std::sync::mpsc::Receiver;

use bytes::Bytes;
use openraft::storage::EntryResponder;
use openraft::{EntryPayload, LogIdOptionExt};
use tokio::sync::{oneshot, watch};

use super::snapshots::SnapshotFile;
use crate::StateMachine;
use crate::traits::SnapshotWriter;
use crate::types::{Entry, SnapshotMeta, StoredMembership, Types, entry_size};

/// How far the state machine has got.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// The last index that the state machine published.
    pub published: Option<u64>,
    /// The stamp of the last entry in the published state.
    pub stamp_ms: Option<u64>,
    /// The total size of the entries that it has applied since it started.
    pub applied_bytes: u64,
}

pub enum Command {
    Apply(Vec<EntryResponder<Types>>, oneshot::Sender<()>),
    Restore(SnapshotFile, oneshot::Sender<()>),
    Capture(oneshot::Sender<(SnapshotMeta, SnapshotWriter)>),
    Describe(oneshot::Sender<SnapshotMeta>),
    Close,
}

pub struct Applier {
    pub machine: Box<dyn StateMachine>,
    pub commands: Receiver<Command>,
    /// The last entry and the last membership that were applied.
    pub position: SnapshotMeta,
    pub progress: watch::Sender<Progress>,
}

impl Applier {
    pub fn run(&mut self) -> io::Result<()> {
        loop {
            // If nobody waits for an answer, the replica is stopping and `Close` will follow, so the error is
            // ignored.
            match self.commands.recv().unwrap_or(Command::Close) {
                Command::Apply(entries, done) => self.apply(entries).map(|()| done.send(()))?.ok(),
                Command::Restore(snapshot, done) => self.restore(snapshot).map(|()| done.send(()))?.ok(),
                Command::Capture(done) => done.send((self.position.clone(), self.machine.snapshot())).ok(),
                Command::Describe(done) => done.send(self.position.clone()).ok(),
                Command::Close => return Ok(()),
            };
        }
    }

    fn apply(&mut self, entries: Vec<EntryResponder<Types>>) -> io::Result<()> {
        let mut answers = Vec::new();
        let mut bytes = 0;
        for (entry, responder) in entries {
            let index = entry.log_id.index;
            bytes += entry_size(&entry) as u64;
            let failed = |error| io::Error::other(format!("cannot apply entry {index}: {error}"));
            let replies = self.apply_entry(entry).map_err(failed)?;
            answers.extend(responder.map(|responder| (responder, replies)));
        }
        self.publish(bytes);
        for (responder, replies) in answers {
            responder.send(replies);
        }
        Ok(())
    }

    fn apply_entry(&mut self, Entry { log_id, payload }: Entry) -> io::Result<Vec<Bytes>> {
        self.position.last_log_id = Some(log_id);
        match payload {
            EntryPayload::Blank => Ok(Vec::new()),
            EntryPayload::Membership(membership) => {
                self.position.last_membership = StoredMembership::new(Some(log_id), membership);
                Ok(Vec::new())
            }
            EntryPayload::Normal(batch) => {
                let replies = self.machine.apply(log_id.index, batch.time_ms, &batch.proposals)?;
                let got = replies.len();
                let expected = batch.proposals.len();
                ensure!(got == expected, io::Error::other(format!("{got} replies to {expected} proposals")));
                Ok(replies)
            }
        }
    }

    fn restore(&mut self, snapshot: SnapshotFile) -> io::Result<()> {
        let index = snapshot.meta.last_log_id.index().unwrap_or_default();
        let failed =
            |error| io::Error::other(format!("cannot restore the snapshot of entry {index}: {error}"));
        self.machine.restore(index, &mut snapshot.body()).map_err(failed)?;
        self.position = snapshot.meta;
        self.publish(0);
        Ok(())
    }

    fn publish(&mut self, applied_bytes: u64) {
        let Some(index) = self.position.last_log_id.index() else { return };
        self.machine.publish(index);
        self.progress.send_modify(|progress| {
            progress.published = Some(index);
            progress.stamp_ms = self.machine.stamp_ms();
            progress.applied_bytes += applied_bytes;
        });
        metrics::gauge!("allot_raft_applied_index").set(index as f64);
    }
}

//! Implements openraft's state machine traits, as a handle on the applier's thread and on the snapshots.

use std::io;
use std::sync::{Arc, mpsc};

use futures_util::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::applier::{Applier, Command, Progress};
use super::snapshots::{Snapshot, SnapshotFile, Snapshots};
use crate::StateMachine;
use crate::lifecycle::{Lifecycle, blocking, stopped};
use crate::traits::SnapshotWriter;
use crate::types::{LogId, SnapshotMeta, StoredMembership, Types, entry_size};

/// A backlog is applied and published in runs of about this size.
const RUN_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct StateMachineHandle {
    /// This never has more than one command, because openraft waits for each.
    commands: mpsc::Sender<Command>,
    snapshots: Arc<Snapshots>,
    pub progress: watch::Receiver<Progress>,
    lifecycle: Lifecycle,
}

impl StateMachineHandle {
    pub(super) fn start(
        machine: Box<dyn StateMachine>,
        snapshots: Arc<Snapshots>,
        lifecycle: &Lifecycle,
    ) -> io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let (report, progress) = watch::channel(Progress::default());
        let applier =
            Applier { machine, commands: inbox, position: SnapshotMeta::default(), progress: report };
        lifecycle.spawn_thread("raft-apply", applier, Applier::run)?;
        Ok(Self { commands, snapshots, progress, lifecycle: lifecycle.clone() })
    }

    pub(super) fn close(&self) {
        self.commands.send(Command::Close).ok();
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> io::Result<T> {
        let (done, answer) = oneshot::channel();
        if self.commands.send(command(done)).is_ok()
            && let Ok(answer) = answer.await
        {
            return Ok(answer);
        }
        // The thread is ending. Wait for it to record the cause, before openraft reports a vaguer error.
        self.lifecycle.stopping().await;
        Err(stopped())
    }

    async fn write_snapshot<T: Send + 'static>(
        &self,
        write: impl FnOnce(&Snapshots) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let snapshots = self.snapshots.clone();
        let written = blocking(move || write(&snapshots)).await;
        written.inspect_err(|error| self.lifecycle.fail(self.snapshots.write_failure(error)))
    }
}

impl RaftStateMachine<Types> for StateMachineHandle {
    type SnapshotData = SnapshotFile;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let position = self.ask(Command::Describe).await?;
        Ok((position.last_log_id, position.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        loop {
            let mut run = Vec::new();
            let mut bytes = 0;
            while bytes < RUN_BYTES
                && let Some(next) = entries.try_next().await?
            {
                bytes += entry_size(&next.0);
                run.push(next);
            }
            if !run.is_empty() {
                self.ask(|done| Command::Apply(run, done)).await?;
            }
            if bytes < RUN_BYTES {
                return Ok(());
            }
        }
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        let captured = Mutex::new(self.ask(Command::Capture).await.ok());
        SnapshotBuilder { captured, state_machine: self.clone() }
    }

    async fn install_snapshot(&mut self, _: &SnapshotMeta, snapshot: SnapshotFile) -> io::Result<()> {
        let kept = snapshot.clone();
        self.write_snapshot(move |snapshots| snapshots.keep(&kept)).await?;
        self.ask(|done| Command::Restore(snapshot, done)).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.snapshots.current().map(Snapshot::from))
    }
}

impl From<SnapshotFile> for Snapshot {
    fn from(snapshot: SnapshotFile) -> Self {
        Self { meta: snapshot.meta.clone(), snapshot }
    }
}

pub struct SnapshotBuilder {
    /// This is None if the applier has stopped. The mutex is only there to make the type `Sync`.
    captured: Mutex<Option<(SnapshotMeta, SnapshotWriter)>>,
    state_machine: StateMachineHandle,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = SnapshotFile;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (meta, write_state) = self.captured.lock().take().ok_or_else(stopped)?;
        let snapshot =
            self.state_machine.write_snapshot(|snapshots| snapshots.save(meta, write_state)).await?;
        metrics::counter!("allot_raft_snapshots_total", "source" => "local").increment(1);
        Ok(snapshot.into())
    }
}

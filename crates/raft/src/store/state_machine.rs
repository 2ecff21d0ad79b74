//! The machine as openraft sees it: a handle on the applier's thread and on the snapshots.

use std::io;
use std::sync::{Arc, Mutex, mpsc};

use futures_util::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use tokio::sync::{oneshot, watch};

use super::applier::{Applier, Command, Progress};
use super::lock;
use super::snapshots::{SnapshotFile, Snapshots};
use crate::Machine;
use crate::consensus::{LogId, Snapshot, SnapshotMeta, StoredMembership, Types, weight};
use crate::hooks::Capture;
use crate::lifecycle::{Lifecycle, blocking, stopped};

/// A backlog is applied and published in runs of about this weight.
const RUN_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct StateMachine {
    /// Holds one command at most, as openraft waits for each.
    commands: mpsc::Sender<Command>,
    snapshots: Arc<Snapshots>,
    progress: watch::Receiver<Progress>,
    lifecycle: Lifecycle,
}

impl StateMachine {
    pub(super) fn start(
        machine: Box<dyn Machine>,
        snapshots: Arc<Snapshots>,
        lifecycle: &Lifecycle,
    ) -> io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let (report, progress) = watch::channel(Progress::default());
        lifecycle.spawn_thread("raft-apply", Applier::new(machine, inbox, report), Applier::run)?;
        Ok(Self { commands, snapshots, progress, lifecycle: lifecycle.clone() })
    }

    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.clone()
    }

    pub(super) fn close(&self) {
        self.commands.send(Command::Close).ok();
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> io::Result<T> {
        let (done, answer) = oneshot::channel();
        let answer = match self.commands.send(command(done)) {
            Ok(()) => answer.await.ok(),
            Err(_) => None,
        };
        if answer.is_none() {
            // The thread is ending. Let it say why, before openraft reports a vaguer error.
            self.lifecycle.stopping().await;
        }
        answer.ok_or_else(stopped)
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

impl RaftStateMachine<Types> for StateMachine {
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
                bytes += weight(&next.0);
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
        SnapshotBuilder {
            captured: Mutex::new(self.ask(Command::Capture).await.ok()),
            state_machine: self.clone(),
        }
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
    /// `None` if the applier has stopped. The mutex only makes it `Sync`.
    captured: Mutex<Option<(SnapshotMeta, Capture)>>,
    state_machine: StateMachine,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = SnapshotFile;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (meta, capture) = lock(&self.captured).take().ok_or_else(stopped)?;
        let snapshot = self.state_machine.write_snapshot(|snapshots| snapshots.save(meta, capture)).await?;
        metrics::counter!("allot_raft_snapshots_total", "source" => "local").increment(1);
        Ok(snapshot.into())
    }
}

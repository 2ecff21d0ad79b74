//! Backing up the state, and restoring it into a new cluster. Blobs are copied with the ordinary blob calls.

use allot_model::{AdminAction, Digest, RequestId, Timestamp};
use allot_state::{Change, Command, Rejection, Restore, codec};
use bytes::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::threads::run_blocking;

/// Limits the backups under way, because each keeps a snapshot in memory until it has been sent.
static BACKUPS: Semaphore = Semaphore::const_new(2);

pub struct Backup {
    pub cluster: String,
    pub taken_at: Timestamp,
    pub jobs: u64,
    /// The blobs that belong in the backup, with their sizes.
    pub blobs: Vec<(Digest, u64)>,
    pub snapshot: Bytes,
    pub checksum: Digest,
    /// Must be kept for as long as the snapshot is.
    pub permit: SemaphorePermit<'static>,
}

impl Caller {
    pub async fn backup(self) -> Result<Backup> {
        let permit = BACKUPS.try_acquire().map_err(|_| Error::unavailable("other backups are under way"))?;
        // The backup is recorded before it is taken, because it reveals every job's environment.
        let by = self.identity().user.clone();
        self.server().commit(&Command::Record { act: AdminAction::TookBackup, by }).await?;
        let cluster = self.server().cluster_id()?;
        run_blocking(move || {
            let mut snapshot = Vec::new();
            codec::write_snapshot(&self.state, &mut snapshot).map_err(Error::internal)?;
            Ok(Backup {
                cluster,
                taken_at: self.state.stamp(),
                jobs: self.state.jobs().all().len() as u64 + self.state.history().job_count(),
                blobs: self.state.blobs().retained().collect(),
                checksum: Digest::of(&snapshot),
                snapshot: snapshot.into(),
                permit,
            })
        })
        .await?
    }

    /// Takes one step of a restore.
    pub async fn restore(&self, id: RequestId, step: Restore) -> Result<()> {
        let change = Change::Restore(step);
        if self.state.request_result(id, self.auth.token.id).is_none() {
            // If a backup makes this release panic, that must happen in this dry run and not on every server.
            let caller = self.clone();
            let change = change.clone();
            let dry_run = run_blocking(move || caller.dry_run(change).map(drop)).await;
            dry_run.map_err(|_| Rejection::BackupUnreadable)??;
        }
        self.commit(id, change).await.map(drop)
    }
}

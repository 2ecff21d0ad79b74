//! The mover runs on the leader. It moves blobs from the servers' disks to S3, and deletes the objects that the index
//! no longer names.
//!
//! It keeps only what can be rebuilt from the index and a listing of the bucket. Each server drops its copy of a
//! blob once the log says that the blob is in S3.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allot_model::Digest;
use allot_model::limits::BLOB_PIECE;
use allot_state::{Blob, Command, Decision};
use futures_util::{StreamExt, stream};
use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::orphans::{DELETED_AT_ONCE, ORPHANED_AFTER, delete_orphans, delete_unnamed};
use crate::blob_store::{Bucket, Object};
use crate::error::{Error, Result};
use crate::server::Server;

const TICK: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
const RETRY_COPIES_EVERY: Duration = Duration::from_secs(5);
const COPIES_AT_ONCE: usize = 32;

pub async fn move_while_leading(server: Arc<Server>) {
    let mut leadership = server.replica.leadership();
    let me = server.replica.me().id;
    loop {
        let is_leader = leadership.borrow_and_update().leader_period.is_some();
        if is_leader && server.config.store.is_some() {
            // A short loss of the quorum does not end the work, since a large copy may have taken hours.
            tokio::select! {
                _ = leadership.wait_for(|now| now.leader.is_some_and(|leader| leader != me)) => {}
                () = Mover::new(server.clone()).run() => {}
                () = delete_orphans(&server) => {}
            }
            metrics::gauge!("allot_store_blobs_to_move").set(0);
        }
        sleep(TICK).await;
    }
}

struct Mover {
    server: Arc<Server>,
    /// The index as it was at the last step.
    index: OrdMap<Digest, Arc<Blob>>,
    to_copy: BTreeSet<Digest>,
    /// Each copy returns its object, and when that was complete.
    copies: JoinSet<(Object, Option<Instant>)>,
    failed: Vec<Digest>,
    retry_at: Instant,
    /// Objects that the index may no longer name.
    to_delete: Vec<Object>,
}

impl Mover {
    fn new(server: Arc<Server>) -> Self {
        Self {
            server,
            index: OrdMap::new(),
            to_copy: BTreeSet::new(),
            copies: JoinSet::new(),
            failed: Vec::new(),
            retry_at: Instant::now(),
            to_delete: Vec::new(),
        }
    }

    async fn run(mut self) {
        let mut last_cause = String::new();
        loop {
            if let Err(Error { message, .. }) = self.step().await {
                if message != last_cause {
                    tracing::warn!("cannot use S3 yet, so new blobs stay on the servers' disks: {message}");
                    last_cause = message;
                }
                sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }

    async fn step(&mut self) -> Result<()> {
        self.follow_index();
        if !self.to_copy.is_empty() && !self.server.bucket()?.is_failing() {
            let bucket = self.server.writable_bucket().await?;
            while self.copies.len() < COPIES_AT_ONCE
                && let Some(digest) = self.to_copy.pop_first()
            {
                let Some(blob) = self.index.get(&digest).filter(|blob| blob.object.is_none()) else {
                    continue;
                };
                self.copies.spawn(copy(self.server.clone(), bucket.clone(), digest, blob.size));
            }
        }
        self.commit_copies().await?;
        if !self.to_delete.is_empty() && !self.server.bucket()?.is_failing() {
            let rest = self.to_delete.len().saturating_sub(DELETED_AT_ONCE);
            let bucket = self.server.bucket()?;
            delete_unnamed(&bucket, self.server.fresh_state().await?, &self.to_delete[rest..]).await?;
            self.to_delete.truncate(rest);
        }
        Ok(())
    }

    fn follow_index(&mut self) {
        let index = self.server.state().blobs().all().clone();
        for change in self.index.diff(&index) {
            let (digest, old, new) = match change {
                DiffItem::Add(digest, new) => (*digest, None, Some(new.object)),
                DiffItem::Remove(digest, old) => (*digest, Some(old.object), None),
                DiffItem::Update { old: (digest, old), new: (_, new) } => {
                    (*digest, Some(old.object), Some(new.object))
                }
            };
            if old != new {
                self.to_delete.extend(old.flatten().map(|id| Object { digest, id }));
                self.to_copy.extend((new == Some(None)).then_some(digest));
            }
        }
        self.index = index;
        if self.retry_at <= Instant::now() {
            self.to_copy.extend(self.failed.drain(..));
            self.retry_at = Instant::now() + RETRY_COPIES_EVERY;
        }
        let waiting = self.to_copy.len() + self.copies.len() + self.failed.len();
        metrics::gauge!("allot_store_blobs_to_move").set(waiting as f64);
    }

    /// Waits a short time for copies to end, and logs those that are complete.
    async fn commit_copies(&mut self) -> Result<()> {
        if self.copies.is_empty() {
            sleep(TICK).await;
            return Ok(());
        }
        let mut ended = Vec::from_iter(timeout(TICK, self.copies.join_next()).await.ok().flatten());
        ended.extend(std::iter::from_fn(|| self.copies.try_join_next()));
        let mut copied = Vec::new();
        for (object, written_at) in ended.into_iter().flatten() {
            // Another leader may have taken an old object for an orphan.
            let is_complete = written_at.is_some_and(|at| at.elapsed() < ORPHANED_AFTER / 2);
            if is_complete { copied.push(object) } else { self.failed.push(object.digest) }
        }
        if copied.is_empty() {
            return Ok(());
        }
        let decision = Decision::MoveBlobs(copied.iter().map(|object| (object.digest, object.id)).collect());
        let command = Command::Decide { leader_epoch: self.server.state().leader_epoch(), decision };
        let digests = Vec::from_iter(copied.iter().map(|object| object.digest));
        if let Err(error) = self.server.commit(&command).await {
            // The decision may yet take effect, so its objects must stay.
            self.failed.extend(digests);
            return Err(error);
        }
        // If a blob is uploaded again or removed at once, the index shows no change. So each is looked at again.
        self.to_copy.extend(digests);
        self.to_delete.extend(copied);
        self.server.fresh_state().await.map(drop)
    }
}

async fn copy(
    server: Arc<Server>,
    bucket: Arc<Bucket>,
    digest: Digest,
    size: u64,
) -> (Object, Option<Instant>) {
    let object = Object::new(digest);
    let _memory = bucket.reserve_memory(size).await;
    let pieces =
        stream::iter((0..size).step_by(BLOB_PIECE)).then(|offset| server.read_anywhere(digest, offset));
    let written = bucket.write(object, size, pieces.boxed()).await;
    if let Err(error) = &written {
        tracing::debug!("cannot move blob {digest} to S3: {error}");
    }
    (object, written.ok().map(|()| Instant::now()))
}

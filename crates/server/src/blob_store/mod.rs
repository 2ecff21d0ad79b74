//! The blob store: this server's copies of blobs on its disk, and the cluster's objects in S3.

mod bucket;
mod disk_space;
mod s3;
mod streams;
mod uploads;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use allot_cache::{Error, Store};
use allot_model::Digest;
use anyhow::Context;
use bytes::Bytes;
use parking_lot::Mutex;
use ractor::ActorRef;
use tokio::sync::oneshot;
use tokio::time::timeout;

pub use bucket::{Bucket, Object};
use disk_space::DiskSpace;
use s3::S3;
pub use streams::Streamed;
use streams::Streams;
use uploads::Uploads;
pub use uploads::{KEEP_COMPLETE_FOR, Piece, UploadProgress};

use crate::{Config, error};

/// This is less than another server waits for a piece to be stored.
const EVICTION_WAIT: Duration = Duration::from_secs(3);

pub enum CacheMessage {
    /// It is time to compare the disk with the index, and the index with the cache's limits.
    Tick,
    /// A read or the scrubber found this blob's copy absent, damaged or unreadable.
    CopyLost(Digest),
    /// The repairer has finished a batch.
    RepairEnded { fetched: Vec<Digest>, missing: Vec<Digest> },
    /// A blob needs this many bytes of the disk. The answer says only that what could be done has been.
    MakeRoom(u64, oneshot::Sender<()>),
}

/// How many bytes of blobs the disks can hold. Each is unknown until it has been measured.
#[derive(Default)]
pub struct Capacities {
    pub own: Option<u64>,
    pub majority: Option<u64>,
}

pub struct BlobStore {
    pub files: Store,
    pub space: DiskSpace,
    pub capacities: Mutex<Capacities>,
    pub uploads: Uploads,
    pub s3: Option<S3>,
    pub streams: Streams,
    /// The address changes each time that the actor is restarted.
    pub cache_actor: Mutex<Option<ActorRef<CacheMessage>>>,
}

fn wrong_checksum() -> error::Error {
    error::Error::invalid_argument(
        "the bytes do not match their checksum; did the file change while it was read?",
    )
}

impl BlobStore {
    pub fn open(config: &Config) -> anyhow::Result<Arc<Self>> {
        let folder = config.dir.join("blobs");
        let s3 = config.store.as_ref().map(|url| S3::new(url, config)).transpose();
        Ok(Arc::new(Self {
            files: Store::open(&folder).with_context(|| format!("cannot open {}", folder.display()))?,
            space: DiskSpace::new(folder, config),
            capacities: Mutex::default(),
            uploads: Uploads::default(),
            s3: s3.context("cannot use the S3 store")?,
            streams: Streams::default(),
            cache_actor: Mutex::default(),
        }))
    }

    /// Reads one piece of this server's copy. A copy that is missing or damaged gets repaired later.
    pub async fn read_piece(self: &Arc<Self>, digest: Digest, offset: u64) -> Result<Bytes, Error> {
        let read = self.run_blocking(move |blobs| blobs.files.read(digest, offset)).await;
        read.map(Bytes::from).inspect_err(|error| self.report_read_error(digest, error))
    }

    /// Adds a piece to its upload on this server's disk. A full disk is `ResourceExhausted`.
    pub async fn store_piece(self: &Arc<Self>, piece: Piece) -> error::Result<UploadProgress> {
        self.make_room(piece.size.saturating_sub(piece.offset)).await?;
        let stored = self.run_blocking(move |blobs| {
            let check_space = |bytes| blobs.space.check(bytes);
            blobs
                .uploads
                .accept(&piece, &blobs.files, check_space)
                .inspect_err(|_| blobs.uploads.abandon(&piece))
        });
        stored.await.map_err(|error| match error {
            Error::Mismatch => wrong_checksum(),
            Error::Io(error) if error.kind() == io::ErrorKind::StorageFull => {
                error::Error::resource_exhausted(error)
            }
            other => error::Error::unavailable(other),
        })
    }

    /// Has blobs evicted, if that makes `bytes` more fit on the disk. It fails only if that takes too long.
    pub async fn make_room(self: &Arc<Self>, bytes: u64) -> error::Result<()> {
        if self.shortfall(bytes).await == 0 {
            return Ok(());
        }
        let (done, answer) = oneshot::channel();
        self.tell_cache_actor(CacheMessage::MakeRoom(bytes, done));
        let answer = timeout(EVICTION_WAIT, answer).await;
        answer.map(drop).map_err(|_| error::Error::unavailable("the server is making room on its disk"))
    }

    /// How many bytes of the disk must be freed before `bytes` more fit.
    pub async fn shortfall(self: &Arc<Self>, bytes: u64) -> u64 {
        self.run_blocking(move |blobs| Ok(blobs.space.shortfall(bytes)?)).await.unwrap_or(0)
    }

    /// The blobs among `digests` of which this server has no copy, or a damaged one.
    pub async fn missing_among(self: &Arc<Self>, digests: Vec<Digest>) -> Result<Vec<Digest>, Error> {
        self.select(digests, |files, digest| !files.has(digest)).await
    }

    /// Like [`Self::missing_among`], but also returns the blobs whose copies cannot be read at present.
    pub async fn faulty_among(self: &Arc<Self>, digests: Vec<Digest>) -> Result<Vec<Digest>, Error> {
        self.select(digests, Store::needs_repair).await
    }

    async fn select(
        self: &Arc<Self>,
        mut digests: Vec<Digest>,
        is_wanted: fn(&Store, Digest) -> bool,
    ) -> Result<Vec<Digest>, Error> {
        self.run_blocking(move |blobs| {
            digests.retain(|digest| is_wanted(&blobs.files, *digest));
            Ok(digests)
        })
        .await
    }

    pub fn report_read_error(&self, digest: Digest, error: &Error) {
        match error {
            Error::Mismatch => {
                tracing::warn!(
                    "the copy of blob {digest} is damaged, and will be replaced if there is another"
                );
                metrics::counter!("allot_cache_damaged_copies_total").increment(1);
            }
            Error::Absent => {}
            Error::Busy => return,
            Error::Io(error) => tracing::warn!("cannot read blob {digest}: {error}"),
        }
        self.tell_cache_actor(CacheMessage::CopyLost(digest));
    }

    /// A message is lost while the actor restarts. That is harmless, because a new actor checks every blob.
    pub fn tell_cache_actor(&self, message: CacheMessage) {
        if let Some(actor) = &*self.cache_actor.lock() {
            let _ = actor.cast(message);
        }
    }

    /// Runs disk work on a blocking thread. The work runs to its end even if the caller stops waiting.
    pub async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let blobs = self.clone();
        tokio::task::spawn_blocking(move || work(&blobs)).await.map_err(io::Error::other)?
    }
}

//! The blob store: this server's copies of the shared cache, on its disk.

pub mod disk_space;
mod uploads;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allot_cache::{Error, Store};
use allot_model::Digest;
use bytes::Bytes;
use parking_lot::Mutex;
use ractor::ActorRef;

use uploads::Uploads;
pub use uploads::{KEEP_COMPLETE_FOR, Piece, UploadProgress};

use crate::error;

pub enum CacheMessage {
    /// It is time to compare the disk with the index, and the index with the cache's limits.
    Tick,
    /// A read or the scrubber found this blob's copy absent or damaged.
    CopyLost(Digest),
    /// The repairer has finished a batch.
    RepairEnded { fetched: Vec<Digest>, missing: Vec<Digest> },
}

pub struct BlobStore {
    pub folder: PathBuf,
    pub files: Store,
    pub uploads: Uploads,
    /// The address changes each time that the actor is restarted.
    pub cache_actor: Mutex<Option<ActorRef<CacheMessage>>>,
}

impl BlobStore {
    pub fn open(folder: &Path) -> io::Result<Arc<Self>> {
        let files = Store::open(folder)?;
        Ok(Arc::new(Self {
            folder: folder.to_owned(),
            files,
            uploads: Uploads::default(),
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
        let stored = self.run_blocking(move |blobs| {
            let check_space = |bytes| disk_space::check(&blobs.folder, bytes);
            blobs
                .uploads
                .accept(&piece, &blobs.files, check_space)
                .inspect_err(|_| blobs.uploads.abandon(&piece))
        });
        stored.await.map_err(|error| match error {
            Error::Mismatch => error::Error::invalid_argument(
                "the bytes do not match their checksum; did the file change while it was read?",
            ),
            Error::Io(error) if error.kind() == io::ErrorKind::StorageFull => {
                error::Error::resource_exhausted(error)
            }
            other => error::Error::unavailable(other),
        })
    }

    pub fn has_upload_of(&self, piece: &Piece) -> bool {
        self.uploads.contains(piece.upload)
    }

    /// The blobs among `digests` of which this server has no copy.
    pub async fn missing_among(self: &Arc<Self>, mut digests: Vec<Digest>) -> Result<Vec<Digest>, Error> {
        self.run_blocking(move |blobs| {
            digests.retain(|digest| !blobs.files.has(*digest));
            Ok(digests)
        })
        .await
    }

    pub fn report_read_error(&self, digest: Digest, error: &Error) {
        match error {
            Error::Mismatch => {
                tracing::warn!("the copy of blob {digest} was damaged, and is dropped");
                metrics::counter!("allot_cache_damaged_copies_total").increment(1);
            }
            Error::Absent => {}
            Error::Busy => return,
            Error::Io(error) => return tracing::warn!("cannot read blob {digest}: {error}"),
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

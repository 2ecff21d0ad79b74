//! The node's copies of blobs. Each is fetched once, verified before use, and evicted only when no attempt needs it.

mod blob;
mod index;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use allot_api::Download;
use allot_cache::Incoming;
use allot_model::{Digest, InputKind, Resource, round_amount};
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::sync::Semaphore;

use self::blob::CachedBlob;
pub use self::blob::{Error, Item};
use self::index::Index;
use crate::account::Account;
use crate::blocking::blocking;
use crate::disk::Disk;
use crate::remove::{self, discard};

const CONCURRENT_DOWNLOADS: usize = 4;
const CONCURRENT_UNPACKS: usize = 2;
/// How many downloads may fail their checksum before the task fails.
pub const CHECKSUM_TRIES: usize = 3;
/// The delay between tries when the cluster does not answer, and between checks that a download is still needed.
pub const RETRY_DELAY: Duration = Duration::from_millis(250);

pub type Source = Box<dyn Fn(Digest) -> BoxFuture<'static, allot_api::Result<Download>> + Send + Sync>;

/// Removes other files from the cache's disk, until the argument says that it is enough. It blocks.
pub type Reclaim = Box<dyn Fn(&dyn Fn() -> bool) + Send + Sync>;

pub struct Cache {
    dir: PathBuf,
    /// The directory of incomplete files, which are being downloaded, unpacked or removed.
    scratch: PathBuf,
    limit: u64,
    boot: String,
    source: Source,
    reclaim: Reclaim,
    /// The account that unpacks archives, since they are untrusted input.
    unpacker: Option<Account>,
    index: Mutex<Index>,
    downloads: Semaphore,
    unpacks: Semaphore,
}

/// Protects a blob from eviction, and keeps its download going.
pub struct Pin {
    cache: Arc<Cache>,
    digest: Digest,
    entry: Arc<tokio::sync::Mutex<CachedBlob>>,
}

impl Cache {
    /// Opens the cache, which blocks. Nothing is evicted until [`Self::set_evicting`] is called.
    pub fn open(
        dir: PathBuf,
        limit: u64,
        boot: String,
        source: Source,
        reclaim: Reclaim,
        unpacker: Option<Account>,
    ) -> io::Result<Arc<Self>> {
        let scratch = dir.join("scratch");
        remove::any(&scratch)?;
        fs::create_dir_all(&scratch)?;
        let limit = limit.min(Disk::of(&dir).size);
        let index = Mutex::new(Index::load(&dir)?);
        let downloads = Semaphore::new(CONCURRENT_DOWNLOADS);
        let unpacks = Semaphore::new(CONCURRENT_UNPACKS);
        Ok(Arc::new(Self { dir, scratch, limit, boot, source, reclaim, unpacker, index, downloads, unpacks }))
    }

    /// Tasks outlive the agent, so eviction may be on only while every live attempt has pinned its blobs.
    pub fn set_evicting(&self, evicting: bool) {
        self.index.lock().evicting = evicting;
    }

    pub fn pin(self: &Arc<Self>, digest: Digest) -> Pin {
        Pin { cache: self.clone(), digest, entry: self.index.lock().pin(&self.dir, digest) }
    }

    /// Refuses a size that would not fit even in an empty cache.
    pub fn admit(&self, bytes: u64) -> Result<(), Error> {
        let limit = self.limit;
        if bytes <= limit {
            return Ok(());
        }
        Err(Error::Input(format!(
            "{bytes} bytes are more than the {limit} that this node's cache_limit and disk allow"
        )))
    }

    /// Evicts down to the limit, as far as pins allow. Blocks.
    pub fn trim(&self) {
        self.evict_to(self.limit);
    }

    /// Evicts while the disk is short of space, whatever the limit. Blocks.
    pub fn give_way(&self) {
        self.evict(Disk::of(&self.dir).lacking_headroom());
    }

    /// Frees enough of the disk for `bytes` more, or fails with [`io::ErrorKind::StorageFull`]. Blocks.
    pub fn make_room(&self, bytes: u64) -> io::Result<()> {
        let shortfall = || Disk::of(&self.dir).shortfall(bytes);
        if shortfall() == 0 {
            return Ok(());
        }
        let is_evictable = || shortfall() <= self.index.lock().idle_bytes();
        if !is_evictable() {
            (self.reclaim)(&is_evictable);
        }
        // An input that cannot fit anyway must not cost other jobs their blobs.
        if is_evictable() {
            self.evict(shortfall());
        }
        if shortfall() == 0 {
            return Ok(());
        }
        let [needed, room] =
            [bytes, Disk::of(&self.dir).room()].map(|bytes| round_amount(&Resource::Memory, bytes));
        let why = format!("it needs {needed} of space, and this node's disk has {room} free for inputs");
        Err(io::Error::new(io::ErrorKind::StorageFull, why))
    }

    /// Blames the input for a lack of space, unless the disk is too full for other tasks as well. What was written
    /// of the input must have been removed.
    pub fn blame(&self, error: Error) -> Error {
        match error {
            Error::Disk(cause) if is_lack_of_space(&cause) && !Disk::of(&self.dir).is_full() => {
                Error::Input(cause.to_string())
            }
            other => other,
        }
    }

    fn evict(&self, bytes: u64) {
        let kept = self.index.lock().bytes().saturating_sub(bytes);
        self.evict_to(kept);
    }

    fn evict_to(&self, bytes: u64) {
        let evicted = self.index.lock().evict_to(bytes, &self.dir, &self.scratch);
        evicted.iter().for_each(|path| discard(path));
    }

    /// Counts bytes that are about to be written, until the blob is next measured, and evicts others to free the
    /// space.
    async fn reserve(self: &Arc<Self>, digest: Digest, bytes: u64) -> Result<(), Error> {
        self.admit(bytes)?;
        self.index.lock().resize(digest, |old| old + bytes);
        let cache = self.clone();
        blocking(move || {
            cache.trim();
            fs::create_dir_all(&cache.scratch)?;
            cache.make_room(bytes).map_err(|error| cache.blame(error.into()))
        })
        .await
    }

    /// Downloads, copies or unpacks the blob into the form that `kind` needs.
    async fn create_form(
        self: &Arc<Self>,
        digest: Digest,
        kind: InputKind,
        entry: &LockedBlob,
    ) -> Result<Item, Error> {
        // A copy that was just dropped as damaged must no longer count against the limit.
        let cache = self.clone();
        let present = entry.with(move |entry| {
            let blob = entry.any_file();
            let bytes = entry.bytes();
            cache.index.lock().resize(digest, |_| bytes);
            Ok(blob)
        });
        let blob = match present.await? {
            Some(blob) => blob,
            None => {
                let file = tokio::select! {
                    file = self.download(digest) => file?,
                    () = self.until_unpinned(digest) => return Err(Error::Input("nobody wants it".into())),
                };
                let blob = entry.with(move |entry| Ok(entry.put_file(file, kind)?)).await?;
                tracing::info!("downloaded blob {digest} ({} bytes)", blob.bytes);
                if kind != InputKind::Archive {
                    return Ok(blob);
                }
                blob
            }
        };
        let cache = self.clone();
        let _permit = self.unpacks.acquire().await;
        // For an archive, this is only a first estimate of the unpacked size.
        self.reserve(digest, blob.bytes).await?;
        if kind != InputKind::Archive {
            return entry.with(move |entry| Ok(entry.copy_file(&blob, kind, &cache.scratch)?)).await;
        }
        let unpacked = entry.with(move |entry| {
            entry.unpack(&blob, &cache.scratch, &cache.boot, cache.limit, cache.unpacker.as_ref())
        });
        let tree = unpacked.await?;
        tracing::info!("unpacked blob {digest} ({} bytes, {} entries)", tree.bytes, tree.entries);
        Ok(tree)
    }

    async fn until_unpinned(&self, digest: Digest) {
        while self.index.lock().is_pinned(digest) {
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    async fn download(self: &Arc<Self>, digest: Digest) -> Result<NamedTempFile, Error> {
        let _permit = self.downloads.acquire().await;
        let mut mismatches = 0;
        let mut is_reserved = false;
        loop {
            let incoming = match self.receive(digest, &mut is_reserved).await {
                Err(Error::Cluster(allot_api::Error::Unavailable { .. })) => {
                    tokio::time::sleep(RETRY_DELAY).await;
                    continue;
                }
                received => received?,
            };
            match incoming.finish() {
                Ok(file) => return Ok(file),
                Err(allot_cache::Error::Io(error)) => return Err(error.into()),
                Err(error) if mismatches + 1 == CHECKSUM_TRIES => {
                    return Err(Error::Input(error.to_string()));
                }
                Err(error) => tracing::warn!("fetching blob {digest} again: {error}"),
            }
            mismatches += 1;
        }
    }

    /// Downloads the blob once, without verifying it.
    async fn receive(self: &Arc<Self>, digest: Digest, is_reserved: &mut bool) -> Result<Incoming, Error> {
        let Download { size, mut pieces } = (self.source)(digest).await?;
        if !std::mem::replace(is_reserved, true) {
            self.reserve(digest, size).await?;
        }
        let scratch = self.scratch.clone();
        // The file need not be synced, since each agent verifies a whole file before it first trusts it.
        let mut incoming = blocking(move || Incoming::create(&scratch, digest, false)).await?;
        while let Some(piece) = pieces.try_next().await? {
            let cache = self.clone();
            // Tasks and other downloads take from the same free space.
            let append = move || {
                cache.make_room(piece.len() as u64)?;
                incoming.append(&piece).map(|()| incoming)
            };
            incoming = blocking(append).await?;
        }
        Ok(incoming)
    }
}

fn is_lack_of_space(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge
    )
}

/// A blob that one worker has locked, in a form that can be passed to blocking threads.
struct LockedBlob(Arc<Mutex<tokio::sync::OwnedMutexGuard<CachedBlob>>>);

impl LockedBlob {
    async fn with<T: Send + 'static>(
        &self,
        act: impl FnOnce(&mut CachedBlob) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let entry = self.0.clone();
        blocking(move || act(&mut entry.lock())).await
    }
}

impl Pin {
    /// Returns the verified blob in the form that `kind` needs. Cancelling this does not disturb the blob's other
    /// users.
    pub async fn get(&self, kind: InputKind) -> Result<Item, Error> {
        let entry = LockedBlob(Arc::new(Mutex::new(self.entry.clone().lock_owned().await)));
        let cache = self.cache.clone();
        let digest = self.digest;
        let boot = self.cache.boot.clone();
        let found = entry.with(move |entry| {
            entry.touch();
            entry.find(kind, &boot)
        });
        if let Some(item) = found.await? {
            return Ok(item);
        }
        let worker = tokio::spawn(async move {
            let mut item = cache.create_form(digest, kind, &entry).await;
            if matches!(&item, Err(Error::Disk(error)) if is_lack_of_space(error)) {
                let emptied = cache.clone();
                let _ = tokio::task::spawn_blocking(move || {
                    (emptied.reclaim)(&|| false);
                    emptied.evict_to(0);
                })
                .await;
                item = cache.create_form(digest, kind, &entry).await;
            }
            let measured = entry.with(move |entry| {
                let bytes = entry.bytes();
                cache.index.lock().resize(digest, |_| bytes);
                cache.trim();
                Ok(())
            });
            measured.await.and(item)
        });
        worker.await.unwrap_or_else(|error| Err(Error::Disk(error.into())))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.cache.index.lock().unpin(self.digest);
    }
}

//! The node's copies of blobs: fetched once, verified before use, and evicted only when no attempt needs them.

mod blob;
mod index;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, io};

use allot_api::Download;
use allot_cache::Incoming;
use allot_model::{Digest, InputKind};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use tempfile::NamedTempFile;
use tokio::sync::Semaphore;

use self::blob::CachedBlob;
pub use self::blob::Item;
use self::index::Index;
use crate::account::Account;
use crate::remove;

const DOWNLOADS_AT_ONCE: usize = 4;
const UNPACKINGS_AT_ONCE: usize = 2;
/// How often bytes may fail their checksum before the task is told.
const TRIES: usize = 3;
/// Between tries at a cluster that does not answer, and between checks that a download is still wanted.
pub const PAUSE: Duration = Duration::from_millis(250);

pub type Source = Box<dyn Fn(Digest) -> BoxFuture<'static, allot_api::Result<Download>> + Send + Sync>;

#[derive(Debug)]
pub enum Error {
    /// It would fail on any node like this one.
    Input(String),
    Disk(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}

pub struct Cache {
    folder: PathBuf,
    /// Holds whatever is not whole: on its way in, or on its way out.
    scratch: PathBuf,
    limit: u64,
    boot: String,
    source: Source,
    /// The account that reads archives, which are users' input.
    unpacker: Option<Account>,
    index: Mutex<Index>,
    downloads: Semaphore,
    unpackings: Semaphore,
}

/// Keeps a blob from eviction, and its download going.
pub struct Lease {
    cache: Arc<Cache>,
    digest: Digest,
    shelf: Arc<tokio::sync::Mutex<CachedBlob>>,
}

impl Cache {
    /// Blocks. Nothing is evicted until [`Self::set_evicting`].
    pub fn open(
        folder: PathBuf,
        limit: u64,
        boot: String,
        source: Source,
        unpacker: Option<Account>,
    ) -> io::Result<Arc<Self>> {
        let scratch = folder.join("scratch");
        remove::any(&scratch)?;
        fs::create_dir_all(&scratch)?;
        // A blob that could never fit must not be taken for a fault of the node, again and again.
        let disk = rustix::fs::statvfs(&folder)?;
        let limit =
            if disk.f_blocks == 0 { limit } else { limit.min(disk.f_blocks.saturating_mul(disk.f_frsize)) };
        let index = Mutex::new(Index::load(&folder)?);
        let downloads = Semaphore::new(DOWNLOADS_AT_ONCE);
        let unpackings = Semaphore::new(UNPACKINGS_AT_ONCE);
        Ok(Arc::new(Self { folder, scratch, limit, boot, source, unpacker, index, downloads, unpackings }))
    }

    /// Tasks outlive the agent, so this is on only while every live attempt has its leases.
    pub fn set_evicting(&self, evicting: bool) {
        self.index().evicting = evicting;
    }

    pub fn lease(self: &Arc<Self>, digest: Digest) -> Lease {
        Lease { cache: self.clone(), digest, shelf: self.index().enter(&self.folder, digest) }
    }

    /// Refuses what could not fit even if the cache held nothing else.
    pub fn admit(&self, bytes: u64) -> Result<(), Error> {
        if bytes <= self.limit {
            return Ok(());
        }
        Err(Error::Input(format!(
            "{bytes} bytes are more than the {} that this node's cache_limit and disk allow",
            self.limit
        )))
    }

    /// Evicts down to the limit, as far as leases allow. Blocks.
    pub fn trim(&self) {
        self.evict_to(self.limit);
    }

    fn evict_to(&self, bytes: u64) {
        let evicted = self.index().evict_to(bytes, &self.folder, &self.scratch);
        evicted.iter().for_each(|path| discard(path));
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts bytes that are about to be written, until the shelf is next measured.
    async fn make_room(self: &Arc<Self>, digest: Digest, bytes: u64) -> Result<(), Error> {
        self.admit(bytes)?;
        self.index().resize(digest, |old| old + bytes);
        let cache = self.clone();
        blocking(move || {
            cache.trim();
            Ok(fs::create_dir_all(&cache.scratch)?)
        })
        .await
    }

    /// Makes a form that the shelf lacks.
    async fn provide(self: &Arc<Self>, digest: Digest, kind: InputKind, shelf: &Held) -> Result<Item, Error> {
        // What has just been dropped as damaged must not take the room of others.
        let cache = self.clone();
        let present = shelf.with(move |shelf| {
            let blob = shelf.any_file();
            let bytes = shelf.bytes();
            cache.index().resize(digest, |_| bytes);
            Ok(blob)
        });
        let blob = match present.await? {
            Some(blob) => blob,
            None => {
                let file = tokio::select! {
                    file = self.download(digest) => file?,
                    () = self.unwanted(digest) => return Err(Error::Input("nobody wants it".into())),
                };
                let blob = shelf.with(move |shelf| Ok(shelf.put_file(file, kind)?)).await?;
                tracing::info!("downloaded blob {digest} ({} bytes)", blob.bytes);
                if kind != InputKind::Archive {
                    return Ok(blob);
                }
                blob
            }
        };
        let scratch = self.scratch.clone();
        let boot = self.boot.clone();
        let limit = self.limit;
        let _turn = self.unpackings.acquire().await;
        // For a tree this is only a first guess.
        self.make_room(digest, blob.bytes).await?;
        if kind != InputKind::Archive {
            return shelf.with(move |shelf| Ok(shelf.copy_file(&blob, kind, &scratch)?)).await;
        }
        let unpacker = self.unpacker.clone();
        let tree =
            shelf.with(move |shelf| shelf.unpack(&blob, &scratch, &boot, limit, unpacker.as_ref())).await?;
        tracing::info!("unpacked blob {digest} ({} bytes, {} entries)", tree.bytes, tree.entries);
        Ok(tree)
    }

    async fn unwanted(&self, digest: Digest) {
        while self.index().is_leased(digest) {
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn download(self: &Arc<Self>, digest: Digest) -> Result<NamedTempFile, Error> {
        let _turn = self.downloads.acquire().await;
        let mut mismatches = 0;
        let mut has_room = false;
        loop {
            match self.receive(digest, &mut has_room).await? {
                Ok(incoming) => match incoming.finish() {
                    Ok(file) => return Ok(file),
                    Err(allot_cache::Error::Io(error)) => return Err(error.into()),
                    Err(error) if mismatches + 1 == TRIES => return Err(Error::Input(error.to_string())),
                    Err(error) => {
                        tracing::warn!("fetching blob {digest} again: {error}");
                        mismatches += 1;
                    }
                },
                Err(allot_api::Error::Unavailable { .. }) => tokio::time::sleep(PAUSE).await,
                Err(error) => return Err(Error::Input(error.to_string())),
            }
        }
    }

    /// The inner error is the cluster's.
    async fn receive(
        self: &Arc<Self>,
        digest: Digest,
        has_room: &mut bool,
    ) -> Result<allot_api::Result<Incoming>, Error> {
        let Download { size, mut pieces } = match (self.source)(digest).await {
            Ok(download) => download,
            Err(error) => return Ok(Err(error)),
        };
        if !std::mem::replace(has_room, true) {
            self.make_room(digest, size).await?;
        }
        let scratch = self.scratch.clone();
        // It need not be durable, since each agent reads a file whole before it first trusts it.
        let mut incoming = blocking(move || Incoming::create(&scratch, digest, false)).await?;
        while let Some(piece) = pieces.next().await {
            match piece {
                Ok(piece) => incoming = blocking(move || incoming.append(&piece).map(|()| incoming)).await?,
                Err(error) => return Ok(Err(error)),
            }
        }
        Ok(Ok(incoming))
    }
}

/// A shelf that one worker has to itself, for use on blocking threads.
struct Held(Arc<Mutex<tokio::sync::OwnedMutexGuard<CachedBlob>>>);

impl Held {
    async fn with<T: Send + 'static>(
        &self,
        act: impl FnOnce(&mut CachedBlob) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let shelf = self.0.clone();
        blocking(move || act(&mut shelf.lock().unwrap_or_else(PoisonError::into_inner))).await
    }
}

impl Lease {
    /// The blob, whole and verified, in the form that `kind` needs. Cancelling this disturbs no other lease.
    pub async fn get(&self, kind: InputKind) -> Result<Item, Error> {
        let shelf = Held(Arc::new(Mutex::new(self.shelf.clone().lock_owned().await)));
        let cache = self.cache.clone();
        let digest = self.digest;
        let boot = self.cache.boot.clone();
        let found = shelf.with(move |shelf| {
            shelf.touch();
            shelf.find(kind, &boot)
        });
        if let Some(item) = found.await? {
            return Ok(item);
        }
        let worker = tokio::spawn(async move {
            let mut item = cache.provide(digest, kind, &shelf).await;
            let is_full =
                matches!(&item, Err(Error::Disk(error)) if error.kind() == io::ErrorKind::StorageFull);
            if is_full {
                let emptied = cache.clone();
                let _ = tokio::task::spawn_blocking(move || emptied.evict_to(0)).await;
                item = cache.provide(digest, kind, &shelf).await;
            }
            let measured = shelf.with(move |shelf| {
                let bytes = shelf.bytes();
                cache.index().resize(digest, |_| bytes);
                cache.trim();
                Ok(())
            });
            measured.await.and(item)
        });
        worker.await.unwrap_or_else(|error| Err(Error::Disk(error.into())))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.cache.index().leave(self.digest);
    }
}

pub async fn blocking<T: Send + 'static, E: From<io::Error> + Send + 'static>(
    act: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    tokio::task::spawn_blocking(act).await.unwrap_or_else(|error| Err(io::Error::from(error).into()))
}

pub fn discard(path: &Path) {
    if let Err(error) = remove::any(path) {
        tracing::warn!("cannot remove {}: {error}", path.display());
    }
}

//! One cluster's objects in an S3-compatible store.
//!
//! ```text
//! PREFIX/CLUSTER/marker                 random text, which tells this store from any other
//! PREFIX/CLUSTER/blobs/SHA256.ID        a blob's bytes
//! PREFIX/CLUSTER/blobs/SHA256.ID.crc32  for a blob of several pieces, each piece's CRC, least significant byte first
//! ```
//!
//! A cluster touches nothing outside its own folder, so clusters can share a prefix.

use std::collections::BTreeSet;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use allot_cache::{Checksums, piece_crc};
use allot_model::Digest;
use allot_model::limits::BLOB_PIECE;
use allot_raft::ClusterId;
use allot_state::ObjectId;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, future, stream};
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, WriteMultipart};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::wrong_checksum;
use crate::error::{Error, Result};

/// This is less than a client waits for a piece.
const READ_TIMEOUT: Duration = Duration::from_secs(4);
/// After a failure, nothing new is written for this long.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3);
const LEAST_PART_PIECES: u64 = 8;
/// S3's own limit.
const MOST_PARTS: u64 = 10_000;
const PARTS_IN_FLIGHT: usize = 2;
/// The memory for the parts of all the blobs that are being written.
const PIECES_IN_MEMORY: u32 = 256;
const CRC_BYTES: u64 = size_of::<u32>() as u64;
const LONGEST_CAUSE: usize = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Object {
    pub digest: Digest,
    pub id: ObjectId,
}

impl Object {
    pub fn new(digest: Digest) -> Self {
        Self { digest, id: ObjectId(rand::random()) }
    }

    fn parse(name: &str) -> Option<Self> {
        let (digest, id) = name.trim_end_matches(".crc32").split_once('.')?;
        Some(Self { digest: digest.parse().ok()?, id: ObjectId(u64::from_str_radix(id, 16).ok()?) })
    }
}

pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    marker: Path,
    blobs: Path,
    memory: Arc<Semaphore>,
    failed_at: Mutex<Option<Instant>>,
    /// The objects that this server has found to be damaged.
    damaged: Mutex<BTreeSet<Object>>,
    /// This server has seen that the store is the one in which the cluster keeps its blobs.
    pub is_confirmed: AtomicBool,
}

impl Bucket {
    pub fn new(store: Arc<dyn ObjectStore>, prefix: &Path, cluster: ClusterId) -> Self {
        let folder = prefix.clone().join(cluster.to_string());
        Self {
            store,
            marker: folder.clone().join("marker"),
            blobs: folder.join("blobs"),
            memory: Semaphore::new(PIECES_IN_MEMORY as usize).into(),
            failed_at: Mutex::default(),
            damaged: Mutex::default(),
            is_confirmed: AtomicBool::new(false),
        }
    }

    pub fn path_of(&self, Object { digest, id }: Object) -> Path {
        self.blobs.clone().join(format!("{digest}.{:016x}", id.0))
    }

    fn crcs_of(&self, Object { digest, id }: Object) -> Path {
        self.blobs.clone().join(format!("{digest}.{:016x}.crc32", id.0))
    }

    pub fn is_failing(&self) -> bool {
        self.failed_at.lock().is_some_and(|at| at.elapsed() < PAUSE_AFTER_FAILURE)
    }

    pub async fn marker(&self) -> Result<Option<Bytes>> {
        Ok(self.get(&self.marker, None).await?.map(|(_, bytes)| bytes))
    }

    /// Fails if there is no marker. The settings then name a store that this cluster has not used.
    pub async fn require_marker(&self) -> Result<Bytes> {
        self.marker().await?.ok_or_else(|| {
            Error::unavailable(format!(
                "the S3 store has no {}, so it is not the one with this cluster's blobs; check `store` and the endpoint",
                self.marker
            ))
        })
    }

    pub async fn write_marker(&self) -> Result<Bytes> {
        let marker = Bytes::from(format!("{:032x}\n", rand::random::<u128>()));
        self.store.put(&self.marker, marker.clone().into()).await.map_err(|error| self.failure(&error))?;
        Ok(marker)
    }

    /// Returns the verified piece that starts at `offset`, or no bytes past the end. A lost or damaged object is
    /// `NotFound`.
    pub async fn read(&self, object: Object, size: u64, offset: u64) -> Result<Bytes> {
        if offset >= size {
            return Ok(Bytes::new());
        }
        // The bytes may have been damaged only on their way here.
        for _ in 0..2 {
            if let Some(piece) = self.read_verified(object, size, offset).await? {
                return Ok(piece);
            }
        }
        self.require_marker().await?;
        let digest = object.digest;
        Err(Error::not_found(format!(
            "blob {digest} is lost or damaged in the S3 store; upload the file again"
        )))
    }

    async fn read_verified(&self, object: Object, size: u64, offset: u64) -> Result<Option<Bytes>> {
        let (path, crcs) = (self.path_of(object), self.crcs_of(object));
        let number = offset / BLOB_PIECE as u64;
        if size <= BLOB_PIECE as u64 {
            let whole = self.get(&path, None).await?;
            return Ok(whole.map(|(_, bytes)| bytes).filter(|bytes| Digest::of(bytes) == object.digest));
        }
        let start = number * BLOB_PIECE as u64;
        let piece = self.get(&path, Some(start..size.min(start + BLOB_PIECE as u64)));
        let crc = self.get(&crcs, Some(number * CRC_BYTES..(number + 1) * CRC_BYTES));
        let (piece, crc) = future::try_join(piece, crc).await?;
        Ok(piece.zip(crc).and_then(|((found_size, piece), (_, crc))| {
            (found_size == size && crc[..] == piece_crc(&piece).to_le_bytes()).then_some(piece)
        }))
    }

    pub fn report_damaged(&self, object: Object) {
        if self.damaged.lock().insert(object) {
            tracing::warn!("{} is lost or damaged in the S3 store", self.path_of(object));
            metrics::counter!("allot_cache_damaged_copies_total").increment(1);
        }
    }

    /// Whether the object is absent or known to be damaged. A store that does not answer has lost nothing.
    pub async fn has_lost(&self, object: Object, size: u64) -> bool {
        let is_damaged = self.damaged.lock().contains(&object);
        if is_damaged || self.is_failing() {
            return is_damaged;
        }
        match self.store.head(&self.path_of(object)).await {
            Ok(found) => found.size != size,
            Err(error) => matches!(error, object_store::Error::NotFound { .. }),
        }
    }

    /// Waits for the memory that [`Self::write`] needs for a blob of this size.
    pub async fn reserve_memory(&self, size: u64) -> Option<OwnedSemaphorePermit> {
        self.memory.clone().acquire_many_owned(pieces_in_memory(size)).await.ok()
    }

    pub fn try_reserve_memory(&self, size: u64) -> Option<OwnedSemaphorePermit> {
        self.memory.clone().try_acquire_many_owned(pieces_in_memory(size)).ok()
    }

    /// Creates the object. It does not appear unless the pieces match their checksum.
    pub async fn write(
        &self,
        object: Object,
        size: u64,
        pieces: impl Stream<Item = Result<Bytes>> + Send,
    ) -> Result<()> {
        let failure = |error: object_store::Error| self.failure(&error);
        let path = self.path_of(object);
        let mut pieces = pin!(pieces);
        if size <= BLOB_PIECE as u64 {
            let bytes = pieces.try_next().await?.unwrap_or_default();
            if Digest::of(&bytes) != object.digest {
                return Err(wrong_checksum());
            }
            return self.store.put(&path, bytes.into()).await.map(drop).map_err(failure);
        }
        let upload = self.store.put_multipart(&path).await.map_err(failure)?;
        let mut parts =
            WriteMultipart::new_with_chunk_size(upload, pieces_in_part(size) as usize * BLOB_PIECE);
        let send = async {
            let mut checksums = Checksums::default();
            while let Some(piece) = pieces.try_next().await? {
                checksums.add(&piece);
                parts.wait_for_capacity(PARTS_IN_FLIGHT).await.map_err(failure)?;
                parts.put(piece);
            }
            if checksums.digest() != object.digest {
                return Err(wrong_checksum());
            }
            let crcs = Vec::from_iter(checksums.pieces.into_iter().flat_map(u32::to_le_bytes));
            self.store.put(&self.crcs_of(object), crcs.into()).await.map_err(failure)
        };
        match send.await {
            Ok(_) => parts.finish().await.map(drop).map_err(failure),
            Err(error) => {
                // The caller need not wait for a store that may be down.
                tokio::spawn(parts.abort());
                Err(error)
            }
        }
    }

    /// An object that does not exist is no failure.
    pub async fn delete(&self, objects: &[Object]) -> Result<()> {
        let mut paths = Vec::new();
        for object in objects {
            paths.extend([self.path_of(*object), self.crcs_of(*object)].map(Ok));
        }
        let mut outcomes = self.store.delete_stream(stream::iter(paths).boxed());
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(self.failure(&error)),
            }
        }
        Ok(())
    }

    /// Lists the cluster's objects for which `is_wanted` is true.
    pub async fn list(&self, is_wanted: impl Fn(&Object) -> bool) -> Result<BTreeSet<Object>> {
        let mut objects = BTreeSet::new();
        let mut listing = self.store.list(Some(&self.blobs));
        while let Some(found) = listing.try_next().await.map_err(|error| self.failure(&error))? {
            objects.extend(found.location.filename().and_then(Object::parse).filter(&is_wanted));
        }
        Ok(objects)
    }

    /// Returns the object's size and some of its bytes, or `None` if there is no such object.
    async fn get(&self, path: &Path, range: Option<Range<u64>>) -> Result<Option<(u64, Bytes)>> {
        let get = async {
            let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
            let found = self.store.get_opts(path, options).await?;
            let size = found.meta.size;
            // Whatever has taken a small object's place must not fill the memory.
            let is_too_long = found.range.end - found.range.start > BLOB_PIECE as u64;
            Ok::<_, object_store::Error>((
                size,
                if is_too_long { Bytes::new() } else { found.bytes().await? },
            ))
        };
        match timeout(READ_TIMEOUT, get).await {
            Ok(Ok(found)) => Ok(Some(found)),
            Ok(Err(object_store::Error::NotFound { .. })) => Ok(None),
            Ok(Err(error)) => Err(self.failure(&error)),
            Err(elapsed) => Err(self.failure(&elapsed)),
        }
    }

    /// Logs the whole error, and returns a short one for users.
    fn failure(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        if !self.is_failing() {
            tracing::warn!("the S3 store fails: {error}");
            *self.failed_at.lock() = Some(Instant::now());
        }
        metrics::counter!("allot_store_failures_total").increment(1);
        let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
        let cause = String::from_iter(cause.to_string().chars().take(LONGEST_CAUSE));
        Error::unavailable(format!("the S3 store fails: {cause}"))
    }
}

fn pieces_in_part(size: u64) -> u64 {
    size.div_ceil(BLOB_PIECE as u64).div_ceil(MOST_PARTS).max(LEAST_PART_PIECES)
}

/// A blob of one piece counts as nothing, so that it never waits behind a large one.
fn pieces_in_memory(size: u64) -> u32 {
    match size.div_ceil(BLOB_PIECE as u64) {
        0 | 1 => 0,
        pieces => {
            pieces.min(pieces_in_part(size) * (PARTS_IN_FLIGHT as u64 + 1)).min(PIECES_IN_MEMORY.into())
                as u32
        }
    }
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;

    use super::*;
    use crate::error::Code;

    fn bucket(store: &Arc<InMemory>, cluster: u64) -> Bucket {
        Bucket::new(store.clone(), &"shared".into(), ClusterId(cluster))
    }

    async fn write(bucket: &Bucket, object: Object, bytes: &[u8]) -> Result<()> {
        let pieces = Vec::from_iter(bytes.chunks(BLOB_PIECE).map(|piece| Ok(Bytes::copy_from_slice(piece))));
        bucket.write(object, bytes.len() as u64, stream::iter(pieces)).await
    }

    #[tokio::test]
    async fn only_the_right_bytes_are_written_or_read() {
        let store = Arc::default();
        let bucket = bucket(&store, 1);
        bucket.write_marker().await.unwrap();
        for size in [1, BLOB_PIECE, 9 * BLOB_PIECE + 5] {
            let right = vec![1; size];
            let wrong = [&right[1..], &[2]].concat();
            let object = Object::new(Digest::of(&right));
            let last = (size - 1) / BLOB_PIECE * BLOB_PIECE;
            let read = || bucket.read(object, size as u64, last as u64);
            assert_eq!(write(&bucket, object, &wrong).await.unwrap_err().code, Code::InvalidArgument);
            assert!(bucket.has_lost(object, size as u64).await);

            write(&bucket, object, &right).await.unwrap();
            assert!(read().await.unwrap() == right[last..] && !bucket.has_lost(object, size as u64).await);
            store.put(&bucket.path_of(object), wrong.into()).await.unwrap();
            assert_eq!(read().await.unwrap_err().code, Code::NotFound);
        }
    }

    #[tokio::test]
    async fn a_blob_is_not_lost_because_the_settings_name_another_store() {
        let error = bucket(&Arc::default(), 1).read(Object::new(Digest::default()), 1, 0).await.unwrap_err();
        assert!(error.code == Code::Unavailable && error.message.contains("check `store`"));
    }

    #[tokio::test]
    async fn clusters_that_share_a_prefix_see_and_delete_only_their_own_objects() {
        let store = Arc::default();
        let [one, other] = [1, 2].map(|cluster| bucket(&store, cluster));
        let bytes = vec![1; BLOB_PIECE + 1];
        let object = Object::new(Digest::of(&bytes));
        for bucket in [&one, &other] {
            write(bucket, object, &bytes).await.unwrap();
        }
        one.delete(&[object, Object::new(object.digest)]).await.unwrap();
        assert!(one.list(|_| true).await.unwrap().is_empty());
        assert_eq!(other.list(|_| true).await.unwrap(), [object].into());
    }

    #[test]
    fn the_largest_blob_has_few_enough_parts() {
        let size = allot_model::limits::BLOB_BYTES;
        assert!(size.div_ceil(pieces_in_part(size) * BLOB_PIECE as u64) <= MOST_PARTS);
    }
}

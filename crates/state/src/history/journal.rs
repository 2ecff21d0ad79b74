//! An append-only list for the whole cluster, whose older entries are in the blob store.

use std::sync::Arc;

use allot_model::{Digest, Timestamp};
use imbl::Vector;
use serde::{Deserialize, Serialize};

/// A blob with consecutive entries of a [`Journal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub digest: Digest,
    pub size: u64,
    /// The sequence number of the first entry, and how many entries there are.
    pub from: u64,
    pub count: u32,
    /// The earliest and the latest time that the entries are about.
    pub first: Timestamp,
    pub last: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Journal<T> {
    chunks: Vector<Chunk>,
    /// The sequence number of the oldest entry in memory.
    flushed: u64,
    recent: Vector<Arc<T>>,
}

impl<T> Default for Journal<T> {
    fn default() -> Self {
        Self { chunks: Vector::new(), flushed: 0, recent: Vector::new() }
    }
}

impl<T> Journal<T> {
    /// The oldest chunk is first.
    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.chunks.iter()
    }

    pub fn flushed(&self) -> u64 {
        self.flushed
    }

    /// The entries in memory, oldest first.
    pub fn recent(&self) -> impl ExactSizeIterator<Item = &T> {
        self.recent.iter().map(|entry| &**entry)
    }

    pub(crate) fn push(&mut self, entry: T) {
        self.recent.push_back(Arc::new(entry));
    }

    /// Replaces the oldest entries in memory with the chunk. Returns false if the chunk is stale.
    pub(crate) fn flush(&mut self, chunk: Chunk) -> bool {
        let is_next = chunk.from == self.flushed && (1..=self.recent.len()).contains(&(chunk.count as usize));
        if is_next {
            self.recent = self.recent.split_off(chunk.count as usize);
            self.flushed += u64::from(chunk.count);
            self.chunks.push_back(chunk);
        }
        is_next
    }

    pub(super) fn has_chunk_before(&self, time: Timestamp) -> bool {
        self.chunks.front().is_some_and(|chunk| chunk.last < time)
    }

    /// Drops the oldest chunk if all its entries are from before `time`.
    pub(crate) fn expire_one(&mut self, time: Timestamp) -> Option<Chunk> {
        self.has_chunk_before(time).then(|| self.chunks.pop_front())?
    }
}

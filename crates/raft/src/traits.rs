//! The traits that the layer above implements for a replica.

use std::io;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::ClusterTime;

/// Writes out a state that was captured for a snapshot.
pub(crate) type SnapshotWriter = Box<dyn FnOnce(&mut dyn io::Write) -> io::Result<()> + Send>;

/// Returns a proposal to put first in an entry that is stamped with this time. Its reply is dropped.
pub type Preamble = Box<dyn Fn(ClusterTime) -> Option<Bytes> + Send + Sync>;

/// The replicated state machine. It runs on one dedicated thread, starts empty and keeps nothing on disk:
/// opening a replica restores the snapshot and replays the log. An error or a panic stops the replica.
pub trait StateMachine: Send + 'static {
    /// Applies one entry: a batch of proposals, stamped with the cluster time in milliseconds since
    /// the Unix epoch, which can step back. Returns one reply for each proposal.
    fn apply(&mut self, index: u64, time_ms: u64, proposals: &[Bytes]) -> io::Result<Vec<Bytes>>;

    /// The stamp of the last entry that the state reflects, if there is one.
    fn stamp_ms(&self) -> Option<u64> {
        None
    }

    /// The leader calls the result for each entry, so that what the state must know about a stamp arrives with it.
    fn preamble(&self) -> Preamble {
        Box::new(|_| None)
    }

    /// Makes the state up to `index` visible to readers. It is called after each run of entries, including
    /// entries with no proposals, and after a restore. The call comes before any reply is sent, and before a
    /// read barrier may return for `index`.
    fn publish(&mut self, index: u64);

    /// Takes a cheap, immutable capture of the state. The closure runs on another thread.
    fn snapshot(&self) -> SnapshotWriter;

    /// Replaces the state with a snapshot that was taken at `index`.
    fn restore(&mut self, index: u64, from: &mut dyn io::Read) -> io::Result<()>;
}

/// Answers the opaque calls that servers make to each other with [`Replica::call`](crate::Replica::call).
pub trait Handler: Send + Sync + 'static {
    /// An error reaches the caller as [`Error::Refused`](crate::Error::Refused). The future is dropped if the
    /// caller gives up.
    fn handle(&self, request: Bytes) -> BoxFuture<'static, Result<Bytes, String>>;
}

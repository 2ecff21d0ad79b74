//! The uploads that this server passes straight on to S3, without writing them to its disk.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allot_model::RequestId;
use allot_model::limits::BLOB_PIECE;
use allot_state::ObjectId;
use bytes::Bytes;
use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::bucket::{Bucket, Object};
use super::uploads::{Piece, Subject};
use super::wrong_checksum;
use crate::error::{Code, Error, Result};

/// How long one call waits for S3. The client then sends its piece again.
const WAIT: Duration = Duration::from_secs(3);
const ABANDONED_AFTER: Duration = Duration::from_secs(60);
/// An object must not be committed again once it may have been deleted, so this is less than the time for which the
/// log remembers a request.
const COMMIT_WITHIN: Duration = Duration::from_secs(45);

pub enum Streamed {
    Received(u64),
    /// The whole blob is in S3, and matches its checksum.
    Written(ObjectId),
}

#[derive(Default)]
pub struct Streams(Mutex<HashMap<RequestId, Arc<Stream>>>);

pub struct Stream {
    subject: Subject,
    id: ObjectId,
    last_piece_at: Mutex<Instant>,
    pieces: tokio::sync::Mutex<mpsc::Sender<Bytes>>,
    /// This changes only while `pieces` is locked.
    received: AtomicU64,
    /// When the object was complete, or why it will never be.
    outcome: Shared<BoxFuture<'static, Result<Instant>>>,
}

impl Streams {
    pub fn get(&self, upload: RequestId) -> Option<Arc<Stream>> {
        self.0.lock().get(&upload).filter(|stream| !stream.has_expired()).cloned()
    }

    /// Returns `None` if other uploads have taken all the memory.
    pub fn begin(&self, bucket: Arc<Bucket>, piece: &Piece) -> Option<Arc<Stream>> {
        let mut table = self.0.lock();
        table.retain(|_, stream| !stream.has_expired());
        if let Some(stream) = table.get(&piece.upload) {
            return Some(stream.clone());
        }
        let memory = bucket.try_reserve_memory(piece.size)?;
        let (object, size) = (Object::new(piece.digest), piece.size);
        let (sender, receiver) = mpsc::channel(1);
        let writing = tokio::spawn(async move {
            let _memory = memory;
            let pieces = stream::try_unfold((receiver, size.div_ceil(BLOB_PIECE as u64)), next_piece);
            bucket.write(object, size, pieces).await.map(|()| Instant::now())
        });
        let stream = Arc::new(Stream {
            subject: piece.subject(),
            id: object.id,
            last_piece_at: Mutex::new(Instant::now()),
            pieces: tokio::sync::Mutex::new(sender),
            received: AtomicU64::new(0),
            outcome: async move { writing.await.map_err(Error::internal)? }.boxed().shared(),
        });
        table.insert(piece.upload, stream.clone());
        Some(stream)
    }
}

/// The pieces of a stream, and how many are still to come.
type Feed = (mpsc::Receiver<Bytes>, u64);

async fn next_piece((mut pieces, left): Feed) -> Result<Option<(Bytes, Feed)>> {
    if left == 0 {
        return Ok(None);
    }
    let piece = timeout(ABANDONED_AFTER, pieces.recv()).await.ok().flatten();
    Ok(Some((piece.ok_or_else(|| Error::aborted("the upload was abandoned"))?, (pieces, left - 1))))
}

impl Stream {
    /// Takes the piece if it is the next one, and ignores a repeated or early piece. Returns `None` if the stream
    /// has failed, in which case the upload must begin again on the servers' disks.
    pub async fn accept(&self, piece: &Piece) -> Result<Option<Streamed>> {
        if piece.subject() != self.subject {
            return Err(wrong_checksum());
        }
        *self.last_piece_at.lock() = Instant::now();
        let pass_on = async {
            let pieces = self.pieces.lock().await;
            let is_next = piece.offset == self.received.load(Relaxed) && !piece.data.is_empty();
            if is_next && pieces.send(piece.data.clone()).await.is_ok() {
                self.received.fetch_add(piece.data.len() as u64, Relaxed);
            }
            if self.received.load(Relaxed) == piece.size || pieces.is_closed() {
                let _ = self.outcome.clone().await;
            }
        };
        let _ = timeout(WAIT, pass_on).await;
        match self.outcome.clone().now_or_never() {
            None => Ok(Some(Streamed::Received(self.received.load(Relaxed)))),
            Some(Ok(_)) => Ok(Some(Streamed::Written(self.id))),
            Some(Err(error)) if error.code == Code::InvalidArgument => Err(error),
            Some(Err(_)) => Ok(None),
        }
    }

    fn has_expired(&self) -> bool {
        self.last_piece_at.lock().elapsed() >= ABANDONED_AFTER
            || matches!(self.outcome.peek(), Some(Ok(at)) if at.elapsed() >= COMMIT_WITHIN)
    }
}

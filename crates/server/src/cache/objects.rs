//! Decides whether blobs may go to S3, and routes the uploads that do.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allot_model::Digest;
use allot_model::limits::BLOB_PIECE;
use allot_state::ObjectId;
use anyhow::anyhow;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use crate::blob_store::{Bucket, Object, Piece, Streamed, UploadProgress};
use crate::error::{Error, Result, Unready};
use crate::server::Server;

/// How long the first piece of an upload waits to learn whether S3 may be used.
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const SETTING_CHECK_EVERY: Duration = Duration::from_secs(1);

impl Server {
    pub fn bucket(&self) -> Result<Arc<Bucket>> {
        let s3 = self.blobs.s3.as_ref().ok_or_else(|| Error::unavailable("this server has no `store`"))?;
        Ok(s3.bucket(self.replica.cluster().ok_or(Unready::NotBootstrapped)?).clone())
    }

    /// Returns the bucket if every server could read what is written to it.
    pub async fn writable_bucket(&self) -> Result<Arc<Bucket>> {
        let bucket = self.bucket()?;
        if bucket.is_confirmed.load(Relaxed) {
            return Ok(bucket);
        }
        let state = self.fresh_state().await?;
        if state.blobs().count_in_s3() > 0 {
            bucket.require_marker().await?;
            bucket.is_confirmed.store(true, Relaxed);
            return Ok(bucket);
        }
        if state.version() < 2 {
            return Err(Error::unavailable("some server has yet to be upgraded"));
        }
        let marker = match bucket.marker().await? {
            Some(marker) => marker,
            None => bucket.write_marker().await?,
        };
        for member in self.replica.members() {
            if self.marker_seen_by(member.id).await.as_ref() != Some(&marker) {
                let name = member.name;
                return Err(Error::unavailable(format!(
                    "{name} is down, or does not reach the same `store`"
                )));
            }
        }
        Ok(bucket)
    }

    /// A URL from which the blob can be fetched for a short time, if it is in S3.
    pub async fn signed_url(&self, digest: Digest) -> Option<String> {
        let id = self.state().blobs().get(digest)?.object?;
        self.bucket().ok()?;
        self.blobs.s3.as_ref()?.signed_url(Object { digest, id }).await
    }

    /// Whether this server has had a piece of the upload.
    pub fn knows_upload(&self, piece: &Piece) -> bool {
        self.blobs.uploads.contains(piece.upload) || self.blobs.streams.get(piece.upload).is_some()
    }

    /// Stores a piece of a client's upload. Once the blob is complete, this also returns its object, if it has one.
    ///
    /// A blob of several pieces goes straight to S3 if it can. Any other goes to the servers' disks, from which the
    /// leader moves it, so that uploads continue while S3 is down.
    pub async fn receive_piece(self: &Arc<Self>, piece: Piece) -> Result<(UploadProgress, Option<ObjectId>)> {
        Ok(match self.stream_piece(&piece).await? {
            Some(Streamed::Received(received)) => (UploadProgress { received, complete: false }, None),
            Some(Streamed::Written(id)) => {
                (UploadProgress { received: piece.size, complete: true }, Some(id))
            }
            None => (self.replicate(piece).await?, None),
        })
    }

    async fn stream_piece(&self, piece: &Piece) -> Result<Option<Streamed>> {
        let Ok(bucket) = self.bucket() else { return Ok(None) };
        if piece.size <= BLOB_PIECE as u64 || self.blobs.uploads.contains(piece.upload) {
            return Ok(None);
        }
        let mut stream = self.blobs.streams.get(piece.upload);
        if stream.is_none() && piece.offset > 0 {
            return Ok(self.forward_to_stream(piece).await);
        }
        // Reading the marker finds out in little time whether the store answers.
        let check = async { self.writable_bucket().await?.require_marker().await };
        if stream.is_none()
            && !bucket.is_failing()
            && matches!(timeout(CHECK_TIMEOUT, check).await, Ok(Ok(_)))
        {
            stream = self.blobs.streams.begin(bucket, piece);
        }
        match stream {
            Some(stream) => stream.accept(piece).await,
            None => Ok(None),
        }
    }

    /// A client may send each piece to any server, but only one server has the stream.
    async fn forward_to_stream(&self, piece: &Piece) -> Option<Streamed> {
        let mut answers = FuturesUnordered::new();
        for peer in self.peers() {
            answers.push(self.stream_piece_at(peer, piece.clone()));
        }
        loop {
            if let Some(streamed) = answers.next().await? {
                return Some(streamed);
            }
        }
    }
}

/// Returns only if the cluster has blobs in S3 and this server has no `store`. It could serve none of them.
pub async fn missing_store_setting(server: &Server) -> anyhow::Error {
    loop {
        sleep(SETTING_CHECK_EVERY).await;
        if server.config.store.is_none()
            && server.state().blobs().count_in_s3() > 0
            && server.fresh_state().await.is_ok_and(|state| state.blobs().count_in_s3() > 0)
        {
            return anyhow!(
                "this cluster keeps its blobs in S3; give this server the same `store` as the others"
            );
        }
    }
}

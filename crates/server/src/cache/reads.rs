//! Reads a blob from S3, from this server's copy, or else from another server's.

use std::time::Duration;

use allot_model::Digest;
use allot_state::{ObjectId, State};
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use crate::blob_store::Object;
use crate::error::{Code, Error, Result};
use crate::server::Server;

const LOOKUPS_AT_ONCE: usize = 32;
/// How long one call spends on asking S3 about objects. This is less than a client waits.
const LOOKUP_TIME: Duration = Duration::from_secs(1);

/// The blob's object and size, if it is in S3.
fn in_s3(state: &State, digest: Digest) -> Option<(ObjectId, u64)> {
    state.blobs().get(digest).and_then(|blob| Some((blob.object?, blob.size)))
}

impl Server {
    /// Returns the piece that starts at `offset`. A blob that is lost for good is [`Code::NotFound`].
    pub async fn read_anywhere(&self, digest: Digest, offset: u64) -> Result<Bytes> {
        let mut place = in_s3(&self.state(), digest);
        loop {
            let read = match place {
                Some((id, size)) => self.bucket()?.read(Object { digest, id }, size, offset).await,
                None => self.read_from_disks(digest, offset).await,
            };
            if !read.as_ref().is_err_and(|error| error.code == Code::NotFound) {
                return read;
            }
            // The blob may have been moved, or uploaded again, since this server's state was current.
            let state = self.fresh_state().await?;
            if std::mem::replace(&mut place, in_s3(&state, digest)) == place {
                if let Some((id, _)) = place {
                    self.bucket()?.report_damaged(Object { digest, id });
                }
                return read;
            }
        }
    }

    async fn read_from_disks(&self, digest: Digest, offset: u64) -> Result<Bytes> {
        let cause = match self.blobs.read_piece(digest, offset).await {
            Ok(piece) => return Ok(piece),
            Err(cause) => cause,
        };
        for peer in self.peers() {
            if let Ok(piece) = self.read_piece_from(peer, digest, offset).await {
                return Ok(piece);
            }
        }
        let (lost, all_answered) = self.lost_among(vec![digest]).await;
        if lost.is_empty() || !all_answered {
            return Err(Error::unavailable(format!("no server can give blob {digest} just now: {cause}")));
        }
        Err(Error::not_found(format!(
            "every copy of blob {digest} is lost or damaged; upload the file again"
        )))
    }

    /// Returns the blobs that seem to be lost, damaged or unreadable, so that a new upload can replace them.
    pub async fn worth_uploading_again(&self, state: &State, digests: &[Digest]) -> Vec<Digest> {
        let mut on_disks = Vec::new();
        let mut objects = Vec::new();
        for &digest in digests {
            match in_s3(state, digest) {
                Some((id, size)) => objects.push((Object { digest, id }, size)),
                None => on_disks.push(digest),
            }
        }
        let faulty = self.blobs.faulty_among(on_disks).await.unwrap_or_default();
        let (mut lost, _) = self.missing_at_every_peer(faulty).await;
        if let Ok(bucket) = self.bucket() {
            let look_up = move |(object, size): (Object, u64)| {
                let bucket = bucket.clone();
                async move { bucket.has_lost(object, size).await.then_some(object.digest) }
            };
            let answers = stream::iter(objects).map(look_up).buffer_unordered(LOOKUPS_AT_ONCE);
            let answers: Vec<_> = answers.take_until(sleep(LOOKUP_TIME)).boxed().collect().await;
            lost.extend(answers.into_iter().flatten());
        }
        lost
    }

    /// Returns the blobs of which no server that answers has a copy, and whether every server answered.
    pub async fn lost_among(&self, digests: Vec<Digest>) -> (Vec<Digest>, bool) {
        self.missing_at_every_peer(self.blobs.missing_among(digests).await.unwrap_or_default()).await
    }

    async fn missing_at_every_peer(&self, mut lost: Vec<Digest>) -> (Vec<Digest>, bool) {
        let mut all_answered = true;
        if !lost.is_empty() {
            for missing in join_all(self.peers().iter().map(|&peer| self.missing_at(peer, &lost))).await {
                match missing {
                    Some(missing) => lost.retain(|digest| missing.contains(digest)),
                    None => all_answered = false,
                }
            }
        }
        (lost, all_answered)
    }
}

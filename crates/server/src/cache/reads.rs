//! Reads a blob from this server's copy, or else from another server's.

use allot_model::Digest;
use bytes::Bytes;
use futures_util::future::join_all;

use crate::error::{Error, Result};
use crate::server::Server;

impl Server {
    pub async fn read_anywhere(&self, digest: Digest, offset: u64) -> Result<Bytes> {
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

    /// Returns the blobs of which no server that answers has a copy, and whether every server answered.
    pub async fn lost_among(&self, digests: Vec<Digest>) -> (Vec<Digest>, bool) {
        let mut lost = self.blobs.missing_among(digests).await.unwrap_or_default();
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

//! Stores the blobs that a server makes itself, such as segments of the history.

use std::sync::Arc;

use allot_model::limits::BLOB_PIECE;
use allot_model::{Digest, RequestId, TokenId};
use bytes::Bytes;

use crate::blob_store::Piece;
use crate::error::Result;
use crate::server::Server;

impl Server {
    /// Returns once the bytes are durable. They are deleted again unless a command soon adds them to the index.
    pub async fn put_blob(self: &Arc<Self>, digest: Digest, bytes: Bytes) -> Result<()> {
        let upload = RequestId(rand::random());
        let size = bytes.len() as u64;
        let mut offset = 0;
        loop {
            let data = bytes.slice(offset as usize..bytes.len().min(offset as usize + BLOB_PIECE));
            let piece = Piece { upload, author: TokenId::default(), digest, size, offset, data };
            let progress = self.replicate(piece).await?;
            if progress.complete {
                return Ok(());
            }
            offset = progress.received.min(size);
        }
    }
}

//! One upload, which runs in the background.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_api::{Client, Purpose, proto};
use allot_model::{Digest, NodeId};
use parking_lot::Mutex;

use super::pack::{Outcome, Request, pack};
use crate::blocking::blocking;
use crate::directory::Directory;

/// An exit no longer waits for an upload that has made no progress for this long.
const STALL: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct Transfer {
    pub requests: Arc<[Request]>,
    pub is_backlog: bool,
    progressed_at: Arc<Mutex<Instant>>,
}

impl Transfer {
    pub fn new(requests: Vec<Request>, is_backlog: bool) -> Self {
        Self { requests: requests.into(), is_backlog, progressed_at: Arc::new(Mutex::new(Instant::now())) }
    }

    pub fn is_stalled(&self) -> bool {
        self.progressed_at.lock().elapsed() >= STALL
    }

    /// Returns one outcome for each request.
    pub async fn run(
        self,
        directory: Directory,
        client: Client,
        node: NodeId,
        output_limit: u64,
    ) -> anyhow::Result<Vec<Outcome>> {
        let requests = self.requests.clone();
        let packed = blocking(move || {
            let (blobs, outcomes) = pack(&directory, &requests, output_limit);
            anyhow::Ok((
                Vec::from_iter(blobs.into_iter().map(|blob| (Digest::of(&blob.data), blob))),
                outcomes,
            ))
        });
        let (blobs, outcomes) = packed.await?;
        for (digest, blob) in blobs {
            let mut most_received = None;
            // An upload that starts again and again makes no progress.
            let on_progress = |received: u64| {
                if most_received < Some(received) {
                    most_received = Some(received);
                    *self.progressed_at.lock() = Instant::now();
                }
            };
            let purpose = Purpose::LogParts(proto::LogParts { node: node.0, parts: blob.parts });
            client.upload_bytes(blob.data.into(), digest, purpose, on_progress).await?;
        }
        Ok(outcomes)
    }
}

//! Sends and receives a snapshot's file, one chunk at a time.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};
use tonic::{Status, Streaming};

use super::proto::SnapshotChunk;
use super::wire::required;
use crate::lifecycle::{Lifecycle, blocking};
use crate::store::{SnapshotFile, Snapshots};
use crate::types::Vote;

const CHUNK_BYTES: usize = 256 << 10;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// A failed read fails this replica and ends the stream early, which the receiver detects by the checksum.
pub fn chunks(
    vote: Vote,
    snapshot: &SnapshotFile,
    lifecycle: Lifecycle,
) -> impl Stream<Item = SnapshotChunk> + use<> {
    stream::unfold((snapshot.contents(), lifecycle), move |(mut contents, lifecycle)| async move {
        let read = blocking(move || {
            let mut data = Vec::with_capacity(CHUNK_BYTES);
            contents.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut data)?;
            Ok((data, contents))
        });
        let fail = |error| lifecycle.fail(error);
        let (data, contents) = read.await.map_err(fail).ok().filter(|(data, _)| !data.is_empty())?;
        Some((SnapshotChunk { vote: Some(vote.into()), data: data.into() }, (contents, lifecycle)))
    })
}

/// Returns the sender's vote and the verified file, which is deleted unless it is installed.
pub async fn receive(
    snapshots: Arc<Snapshots>,
    mut chunks: Streaming<SnapshotChunk>,
    lifecycle: &Lifecycle,
) -> Result<(Vote, SnapshotFile), Status> {
    let failed = |error: io::Error| {
        if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            lifecycle.fail(snapshots.write_failure(&error));
        }
        Status::internal(format!("cannot take the snapshot in: {error}"))
    };
    let stalled = |_| Status::deadline_exceeded("the snapshot stopped coming");
    let stager = snapshots.clone();
    let mut staged = blocking(move || stager.stage()).await.map_err(failed)?;
    let mut vote = None;
    while let Some(chunk) = tokio::time::timeout(STALL_TIMEOUT, chunks.message()).await.map_err(stalled)?? {
        vote = chunk.vote;
        staged =
            blocking(move || staged.file.write_all(&chunk.data).map(|()| staged)).await.map_err(failed)?;
    }
    Ok((required(vote)?.into(), blocking(|| SnapshotFile::received(staged)).await.map_err(failed)?))
}

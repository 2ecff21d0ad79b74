//! Uploads blobs.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use allot_model::limits::BLOB_PIECE;
use allot_model::{AttemptId, Digest, JobId, NodeId};
use bytes::Bytes;

use super::blobs::DISK_WAIT;
use super::failover::{Kind, call};
use super::{Client, Error, Result};
use crate::proto;
use crate::proto::upload_blob_request::Purpose as WirePurpose;

/// Why a blob is uploaded.
#[derive(Clone, Debug, PartialEq)]
pub enum Purpose {
    /// An input of the caller's jobs. The label is shown in lists.
    Input { label: String },
    /// A task's outputs, from an agent. Bit N of `missing` is set if the Nth of the group's `outputs` matched
    /// nothing.
    Outputs { attempt: AttemptId, missing: u64 },
    /// What the job's attempts printed on a draining node, from that node's agent.
    Logs { job: JobId, node: NodeId },
    /// An attempt's checkpoint, from an agent.
    Checkpoint(AttemptId),
    /// Parts of attempts' logs, from an agent.
    LogParts(proto::LogParts),
}

impl Client {
    /// Sends the first `size` bytes of a file, and returns once a majority of the servers has them on disk.
    /// When a server fails, the upload continues from what the next server has. `on_progress` is told how
    /// many bytes have arrived.
    ///
    /// Bytes that do not match `digest` are refused with `InvalidArgument`.
    pub async fn upload(
        &self,
        file: File,
        blob: (Digest, u64),
        purpose: Purpose,
        on_progress: impl FnMut(u64),
    ) -> Result<()> {
        self.upload_part((Arc::new(file), 0), blob, purpose, on_progress).await
    }

    /// Like [`Self::upload`], but sends the bytes that start at an offset in the file.
    pub async fn upload_part(
        &self,
        (file, start): (Arc<File>, u64),
        blob: (Digest, u64),
        purpose: Purpose,
        on_progress: impl FnMut(u64),
    ) -> Result<()> {
        let read = |offset, length| read_piece(file.clone(), start + offset, length);
        self.upload_from(rand::random(), read, blob, purpose, on_progress).await
    }

    /// Like [`Self::upload`], but sends bytes that are in memory.
    pub async fn upload_bytes(
        &self,
        data: Bytes,
        digest: Digest,
        purpose: Purpose,
        on_progress: impl FnMut(u64),
    ) -> Result<()> {
        let read =
            |offset: u64, length| std::future::ready(Ok(data.slice(offset as usize..).slice(..length)));
        self.upload_from(rand::random(), read, (digest, data.len() as u64), purpose, on_progress).await
    }

    /// Like [`Self::upload`], but gets each piece by calling `read` with its offset and length.
    ///
    /// `id` must be random. After [`Error::Unavailable`], a call with the same id continues the upload.
    pub async fn upload_from<F: Future<Output = Result<Bytes>>>(
        &self,
        id: [u8; 16],
        read: impl Fn(u64, usize) -> F,
        (digest, size): (Digest, u64),
        purpose: Purpose,
        mut on_progress: impl FnMut(u64),
    ) -> Result<()> {
        let read = |offset: u64| read(offset, size.saturating_sub(offset).min(BLOB_PIECE as u64) as usize);
        let purpose = match purpose {
            Purpose::Input { label } => WirePurpose::Label(label),
            Purpose::Checkpoint(attempt) => WirePurpose::Checkpoint(attempt.into()),
            Purpose::LogParts(parts) => WirePurpose::LogParts(parts),
            Purpose::Logs { job, node } => WirePurpose::Logs(proto::SavedLogs { job: job.0, node: node.0 }),
            Purpose::Outputs { attempt, missing } => {
                WirePurpose::Outputs(proto::AttemptOutputs { attempt: Some(attempt.into()), missing })
            }
        };
        let first = proto::UploadBlobRequest {
            request_id: id.into(),
            sha256: digest.0.into(),
            size,
            purpose: Some(purpose),
            ..Default::default()
        };
        let mut offset = 0;
        let mut data = read(0).await?;
        loop {
            let next = offset + data.len() as u64;
            let piece = proto::UploadBlobRequest { offset, data, ..first.clone() };
            let (reply, ahead) =
                tokio::join!(call!(self, Kind::Slow(DISK_WAIT), upload_blob, piece), read(next));
            let reply = reply?;
            offset = reply.received.min(size);
            on_progress(offset);
            if reply.stored {
                return Ok(());
            }
            data = if offset == next { ahead? } else { read(offset).await? };
        }
    }
}

async fn read_piece(file: Arc<File>, offset: u64, length: usize) -> Result<Bytes> {
    let reading = tokio::task::spawn_blocking(move || {
        let mut piece = vec![0; length];
        file.read_exact_at(&mut piece, offset).map(|()| piece.into())
    });
    reading
        .await
        .unwrap_or_else(|error| Err(error.into()))
        .map_err(|error| Error::Unreadable(error.to_string()))
}

//! Calls about the shared cache.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use allot_model::limits::{BLOB_PIECE, BLOBS_IN_A_QUERY};
use allot_model::{AttemptId, BlobView, Digest, JobId, JobRef, NodeId, OutputView};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};

use super::failover::{Kind, call};
use super::{Client, Error, Pages, Result, decode_all, request_id};
use crate::proto::upload_blob_request::Purpose as WirePurpose;
use crate::{digest, proto};

/// How long a server may take over one piece. It may have to flush the piece, or check a whole blob.
const DISK_WAIT: Duration = Duration::from_secs(6);
const READS_IN_FLIGHT: usize = 4;

/// Why a blob is uploaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// An input of the caller's jobs. The label is shown in lists.
    Input { label: String },
    /// A task's outputs, from an agent. Bit N of `missing` is set if the Nth of the group's `outputs` matched
    /// nothing.
    Outputs { attempt: AttemptId, missing: u64 },
    /// What the job's attempts printed on a draining node, from that node's agent.
    Logs { job: JobId, node: NodeId },
}

/// A blob that is being downloaded. The receiver should check the complete blob against its checksum.
pub struct Download {
    pub size: u64,
    /// The pieces come in order.
    pub pieces: BoxStream<'static, Result<Bytes>>,
}

impl Client {
    /// Returns the blobs that the caller must upload before a job may use them.
    pub async fn missing_blobs(&self, digests: &[Digest]) -> Result<Vec<Digest>> {
        let mut missing = Vec::new();
        for some in digests.chunks(BLOBS_IN_A_QUERY) {
            let request =
                proto::FindBlobsRequest { sha256: some.iter().map(|digest| digest.0.into()).collect() };
            for found in call!(self, Kind::Read, find_blobs, request).await?.missing {
                missing.push(digest(&found).map_err(Error::BadReply)?);
            }
        }
        Ok(missing)
    }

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
        file: (Arc<File>, u64),
        (digest, size): (Digest, u64),
        purpose: Purpose,
        mut on_progress: impl FnMut(u64),
    ) -> Result<()> {
        let purpose = match purpose {
            Purpose::Input { label } => WirePurpose::Label(label),
            Purpose::Logs { job, node } => WirePurpose::Logs(proto::SavedLogs { job: job.0, node: node.0 }),
            Purpose::Outputs { attempt, missing } => {
                WirePurpose::Outputs(proto::AttemptOutputs { attempt: Some(attempt.into()), missing })
            }
        };
        let first = proto::UploadBlobRequest {
            request_id: request_id(),
            sha256: digest.0.into(),
            size,
            purpose: Some(purpose),
            ..Default::default()
        };
        let mut offset = 0;
        let mut data = read_piece(&file, 0, size).await?;
        loop {
            let next = offset + data.len() as u64;
            let piece = proto::UploadBlobRequest { offset, data, ..first.clone() };
            let (reply, ahead) = tokio::join!(
                call!(self, Kind::Slow(DISK_WAIT), upload_blob, piece),
                read_piece(&file, next, size)
            );
            let reply = reply?;
            offset = reply.received.min(size);
            on_progress(offset);
            if reply.stored {
                return Ok(());
            }
            data = if offset == next { ahead? } else { read_piece(&file, offset, size).await? };
        }
    }

    /// Downloads a blob. A queue's admin can read another user's outputs by naming their attempt in
    /// `outputs_of`.
    pub async fn download(&self, digest: Digest, outputs_of: Option<AttemptId>) -> Result<Download> {
        let client = self.clone();
        let read = move |offset| {
            let client = client.clone();
            let outputs_of = outputs_of.map(Into::into);
            let request = proto::ReadBlobRequest { sha256: digest.0.into(), offset, outputs_of };
            async move { call!(client, Kind::Slow(DISK_WAIT), read_blob, request).await }
        };
        let proto::ReadBlobResponse { size, data } = read(0).await?;
        let rest = stream::iter((0..size).step_by(BLOB_PIECE).skip(1)).map(read).buffered(READS_IN_FLIGHT);
        let pieces = stream::iter([Ok(data)]).chain(rest.map(|reply| Ok(reply?.data)));
        Ok(Download { size, pieces: pieces.boxed() })
    }

    /// Lists the blobs that the caller may use, in order of checksum.
    pub fn blobs(&self) -> Pages<BlobView> {
        Pages::new(self, Vec::new(), |client, from| async move {
            let reply =
                call!(client, Kind::Read, list_blobs, proto::ListBlobsRequest { from, limit: 0 }).await?;
            Ok((decode_all(reply.blobs)?, reply.next))
        })
    }

    /// Keeps one of the caller's blobs from eviction until it is removed. If `public`, anyone may use it.
    pub async fn pin_blob(&self, digest: Digest, public: bool) -> Result<()> {
        let request = proto::PinBlobRequest { request_id: request_id(), sha256: digest.0.into(), public };
        call!(self, Kind::Change, pin_blob, request).await.map(drop)
    }

    /// Gives up the caller's right to a blob. The blob is deleted once nobody has a right to it. An admin
    /// removes the blob for everybody.
    pub async fn remove_blob(&self, digest: Digest) -> Result<()> {
        let request = proto::RemoveBlobRequest { request_id: request_id(), sha256: digest.0.into() };
        call!(self, Kind::Change, remove_blob, request).await.map(drop)
    }

    /// Lists the outputs of the job's tasks so far, by group and index. A task without outputs is not listed.
    pub fn outputs(&self, job: JobId) -> Pages<OutputView> {
        Pages::new(self, proto::TaskPosition::default(), move |client, from| async move {
            let request =
                proto::ListOutputsRequest { job: Some((&JobRef::Id(job)).into()), from: Some(from) };
            let reply = call!(client, Kind::Read, list_outputs, request).await?;
            Ok((decode_all(reply.outputs)?, reply.next))
        })
    }
}

async fn read_piece(&(ref file, start): &(Arc<File>, u64), offset: u64, size: u64) -> Result<Bytes> {
    let file = file.clone();
    let length = size.saturating_sub(offset).min(BLOB_PIECE as u64);
    let reading = tokio::task::spawn_blocking(move || {
        let mut piece = vec![0; length as usize];
        file.read_exact_at(&mut piece, start + offset).map(|()| piece.into())
    });
    reading
        .await
        .unwrap_or_else(|error| Err(error.into()))
        .map_err(|error| Error::Unreadable(error.to_string()))
}

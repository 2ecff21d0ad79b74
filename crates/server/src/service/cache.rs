//! Uploading, reading and listing blobs.

use std::sync::Arc;

use allot_api::proto::upload_blob_request::Purpose as WirePurpose;
use allot_api::{digest, proto, required};
use allot_model::limits::{BLOB_PIECE, BLOBS_IN_A_QUERY};
use allot_model::{AttemptId, Digest, JobId, NodeId, check_text};
use allot_state::{Blob, Change, Purpose, Rejection, StoredBlob};

use super::{PAGE, page};
use crate::auth::Caller;
use crate::blobs::Piece;
use crate::error::{Error, Result};
use crate::grpc::request_id;
use crate::server::Server;

fn checksum(bytes: &[u8]) -> Result<Digest> {
    digest(bytes).map_err(Error::from)
}

fn purpose(purpose: Option<WirePurpose>) -> Result<Purpose> {
    Ok(match purpose {
        Some(WirePurpose::Outputs(outputs)) => {
            Purpose::Outputs { attempt: required(outputs.attempt, "attempt")?, missing: outputs.missing }
        }
        Some(WirePurpose::Logs(logs)) => Purpose::Logs { job: JobId(logs.job), node: NodeId(logs.node) },
        // A label is only a courtesy, so an odd one does not fail an upload.
        Some(WirePurpose::Label(label)) if check_text("the label", &label).is_ok() => {
            Purpose::Input { label: label.into() }
        }
        _ => Purpose::Input { label: "-".into() },
    })
}

impl Server {
    pub(crate) async fn find_blobs(
        &self,
        caller: Caller,
        request: proto::FindBlobsRequest,
    ) -> Result<proto::FindBlobsResponse> {
        if request.sha256.len() > BLOBS_IN_A_QUERY {
            return Err(Error::invalid_argument(format!(
                "more than {BLOBS_IN_A_QUERY} checksums in one call"
            )));
        }
        let asked: Vec<_> = request.sha256.iter().map(|bytes| checksum(bytes)).collect::<Result<_, _>>()?;
        let size = |digest: &Digest| {
            caller.state.blobs().open_to(*digest, caller.identity()).ok().map(|blob| blob.size)
        };
        let (mut listed, mut missing): (Vec<_>, Vec<_>) =
            asked.into_iter().partition(|digest| size(digest).is_some());
        // Sending a blob again does no harm, so one that only a silent server may have is asked for.
        let (lost, _) = self.lost_among(listed.clone()).await;
        listed.retain(|digest| !lost.contains(digest));
        missing.extend(lost);
        metrics::counter!("allot_cache_hits_total").increment(listed.len() as u64);
        metrics::counter!("allot_cache_misses_total").increment(missing.len() as u64);
        metrics::counter!("allot_cache_saved_bytes_total").increment(listed.iter().filter_map(size).sum());
        Ok(proto::FindBlobsResponse { missing: missing.iter().map(|digest| digest.0.into()).collect() })
    }

    pub(crate) async fn upload_blob(
        self: &Arc<Self>,
        caller: Caller,
        request: proto::UploadBlobRequest,
    ) -> Result<proto::UploadBlobResponse> {
        let proto::UploadBlobRequest { size, offset, data, .. } = request;
        if data.len() as u64 != size.saturating_sub(offset).min(BLOB_PIECE as u64) || offset > size {
            return Err(Error::invalid_argument("a piece must be 1 MiB, or all that is left"));
        }
        let digest = checksum(&request.sha256)?;
        let purpose = purpose(request.purpose)?;
        let piece = Piece {
            upload: request_id(&request.request_id)?,
            author: caller.auth.token.id,
            digest,
            size,
            offset,
            data,
        };
        let stored = proto::UploadBlobResponse { received: size, stored: true };
        if !self.blobs.has_upload_of(&piece) {
            let state = self.fresh_state().await?;
            if let Some(answer) = state.answer(piece.upload) {
                return answer.as_ref().map(|_| stored).map_err(|rejection| caller.refuse(rejection));
            }
            state
                .check_purpose(caller.identity(), &purpose)
                .map_err(|rejection| caller.refuse(&rejection))?;
            if let Purpose::Logs { job, .. } = purpose {
                state.jobs().get(job).ok_or_else(|| caller.refuse(&Rejection::NoSuchJob(job.into())))?;
            }
            // Judged as a new blob unless the caller knows of it, so that a refusal gives nothing away.
            let known =
                state.blobs().open_to(digest, caller.identity()).map_or(Digest::default(), |_| digest);
            let blobs = state.blobs().at(state.clock_at(std::time::SystemTime::now().into()));
            blobs
                .check_space(known, size, self.config.cache_limit)
                .map_err(|rejection| caller.refuse(&rejection))?;
        }
        metrics::counter!("allot_cache_uploaded_bytes_total").increment(piece.data.len() as u64);
        let receipt = self.replicate(piece).await?;
        if !receipt.complete {
            return Ok(proto::UploadBlobResponse { received: receipt.received, stored: false });
        }
        let change = Change::StoreBlob(StoredBlob { digest, size, limit: self.config.cache_limit, purpose });
        self.change(&caller, &request.request_id, change).await.map(|_| stored)
    }

    pub(crate) async fn read_blob(
        &self,
        caller: Caller,
        request: proto::ReadBlobRequest,
    ) -> Result<proto::ReadBlobResponse> {
        let digest = checksum(&request.sha256)?;
        if !request.offset.is_multiple_of(BLOB_PIECE as u64) {
            return Err(Error::invalid_argument("the offset must be a multiple of 1 MiB"));
        }
        let is_managed = |AttemptId { task, .. }| {
            let job = caller
                .state
                .jobs()
                .get(task.job)
                .filter(|job| caller.state.may_manage(caller.identity(), job));
            job.and_then(|job| job.groups.get(task.group as usize)?.outputs.get(&task.index))
                .is_some_and(|kept| kept.digest == digest)
        };
        let blob = caller.state.blobs().get(digest);
        let blob = blob.filter(|blob| {
            blob.is_open_to(caller.identity())
                || caller.state.is_needed_by(digest, caller.identity())
                || request.outputs_of.map(Into::into).is_some_and(is_managed)
        });
        let size = blob.ok_or_else(|| caller.refuse(&Rejection::NoSuchBlob(digest)))?.size;
        drop(caller);
        let data = self.read_anywhere(digest, request.offset).await?;
        metrics::counter!("allot_cache_downloaded_bytes_total").increment(data.len() as u64);
        Ok(proto::ReadBlobResponse { size, data })
    }

    pub(crate) async fn list_blobs(
        &self,
        caller: Caller,
        request: proto::ListBlobsRequest,
    ) -> Result<proto::ListBlobsResponse> {
        let from = if request.from.is_empty() { Digest::default() } else { checksum(&request.from)? };
        let open =
            caller.state.blobs().all().range(from..).filter(|(_, blob)| blob.is_open_to(caller.identity()));
        let (blobs, next) = page(open, super::page_size(request.limit));
        let view = |(digest, blob): (&Digest, &Arc<Blob>)| {
            caller.state.blob_view(*digest, blob, caller.identity()).into()
        };
        Ok(proto::ListBlobsResponse {
            blobs: blobs.into_iter().map(view).collect(),
            next: next.map(|(digest, _)| digest.0.into()),
        })
    }

    pub(crate) async fn pin_blob(
        &self,
        caller: Caller,
        request: proto::PinBlobRequest,
    ) -> Result<proto::PinBlobResponse> {
        let change = Change::PinBlob { digest: checksum(&request.sha256)?, public: request.public };
        self.change(&caller, &request.request_id, change).await.map(|_| proto::PinBlobResponse {})
    }

    pub(crate) async fn remove_blob(
        &self,
        caller: Caller,
        request: proto::RemoveBlobRequest,
    ) -> Result<proto::RemoveBlobResponse> {
        let change = Change::RemoveBlob(checksum(&request.sha256)?);
        self.change(&caller, &request.request_id, change).await.map(|_| proto::RemoveBlobResponse {})
    }

    pub(crate) async fn list_outputs(
        &self,
        caller: Caller,
        request: proto::ListOutputsRequest,
    ) -> Result<proto::ListOutputsResponse> {
        let job = caller.managed_job(required(request.job, "job"))?;
        let from = request.from.unwrap_or_default();
        // Each may name 64 long paths as missing.
        let (outputs, next) = page(caller.state.output_views(&job, (from.group, from.index)), PAGE / 4);
        Ok(proto::ListOutputsResponse {
            outputs: outputs.into_iter().map(|(_, outputs)| outputs.into()).collect(),
            next: next.map(|(group, outputs)| proto::TaskPosition { group, index: outputs.index }),
        })
    }
}

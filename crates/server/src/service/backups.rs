//! Giving out the state, and taking it back into a new cluster. Blobs travel by their usual calls.

use std::sync::Arc;

use allot_api::digest;
use allot_api::proto::backup_part::{Blob, Manifest};
use allot_api::proto::restore_request::Step;
use allot_model::limits::{BLOBS_IN_A_QUERY, RESTORE_PIECE};
use allot_model::{Act, Digest};
use allot_raft::ClusterId;
use allot_state::{Change, Command, Rejection, Restore, codec};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::proto::{self, BackupPart};
use crate::auth::{Caller, check_token};
use crate::error::{Error, Result};
use crate::grpc::request_id;
use crate::server::Server;

/// Each holds a snapshot in memory until it has been sent.
static BACKUPS: Semaphore = Semaphore::const_new(2);

impl Server {
    pub(crate) async fn backup(
        self: &Arc<Self>,
        caller: Caller,
        _: proto::BackupRequest,
    ) -> Result<proto::BackupStream> {
        let turn = BACKUPS.try_acquire().map_err(|_| Error::unavailable("other backups are under way"))?;
        // First, since it gives out every job's environment.
        self.commit(&Command::Record { act: Act::TookBackup, by: caller.identity().user.clone() }).await?;
        let cluster = self.cluster_id()?;
        let state = caller.state;
        let token = caller.auth.token;
        let capture = move || {
            let mut snapshot = Vec::new();
            codec::write_snapshot(&state, &mut snapshot)?;
            let manifest = Manifest {
                cluster,
                taken_at_ms: state.stamp().0,
                jobs: state.jobs().all().len() as u64,
                state_sha256: Digest::of(&snapshot).0.into(),
            };
            anyhow::Ok((manifest, Vec::from_iter(state.blobs().retained()), Bytes::from(snapshot)))
        };
        let captured = spawn_blocking(capture).await.unwrap_or_else(|panic| Err(panic.into()));
        let (manifest, blobs, snapshot) = captured.map_err(Error::internal)?;

        let manifest = stream::iter([BackupPart { manifest: Some(manifest), ..BackupPart::default() }]);
        let blobs = stream::iter(blobs).map(|(digest, size)| Blob { sha256: digest.0.into(), size });
        let blobs = blobs.chunks(BLOBS_IN_A_QUERY).map(|blobs| BackupPart { blobs, ..BackupPart::default() });
        let state = stream::iter((0..snapshot.len()).step_by(RESTORE_PIECE)).map(move |at| {
            let _held = &turn;
            BackupPart {
                state: snapshot.slice(at..snapshot.len().min(at + RESTORE_PIECE)),
                ..BackupPart::default()
            }
        });
        let server = self.clone();
        let if_allowed = move |part| check_token(&server.state(), &token).map(|()| part).map_err(Into::into);
        Ok(manifest.chain(blobs).chain(state).map(if_allowed).boxed())
    }

    pub(crate) async fn restore(
        &self,
        caller: Caller,
        request: proto::RestoreRequest,
    ) -> Result<proto::RestoreResponse> {
        let change = Change::Restore(match request.step {
            Some(Step::Piece(piece)) if piece.data.len() <= RESTORE_PIECE => {
                Restore::Piece { offset: piece.offset, data: piece.data[..].into() }
            }
            Some(Step::Finish(finish)) => Restore::Finish {
                checksum: digest(&finish.state_sha256)?,
                cluster: finish.cluster.parse::<ClusterId>().map_err(Error::invalid_argument)?.0,
                skip_ids: finish.skip_ids,
            },
            _ => return Err(Error::invalid_argument("a step is a piece of at most 512 KiB, or the finish")),
        });
        if caller.state.answer(request_id(&request.request_id)?).is_none() {
            // A state that this release chokes on must stop here, and not on every server.
            let state = caller.state.clone();
            let token = caller.auth.token.clone();
            let change = change.clone();
            let rehearsal = spawn_blocking(move || state.dry_run(&token.identity, change).map(drop)).await;
            rehearsal
                .unwrap_or(Err(Rejection::BackupUnreadable))
                .map_err(|rejection| caller.refuse(&rejection))?;
        }
        self.change(&caller, &request.request_id, change).await.map(|_| proto::RestoreResponse {})
    }
}

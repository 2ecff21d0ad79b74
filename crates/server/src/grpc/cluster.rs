//! Translates the methods about tokens, servers and backups.

use allot_api::proto::restore_request::Step;
use allot_api::proto::revoke_tokens_request::Which;
use allot_api::proto::*;
use allot_api::{digest, required};
use allot_model::limits::{BLOBS_IN_A_QUERY, RESTORE_PIECE};
use allot_model::{TokenHash, TokenId, TokenTerms};
use allot_raft::ClusterId;
use allot_state::{Restore, TokenChoice};
use allot_tls::Proof;
use futures_util::stream::{self, BoxStream, StreamExt};

use super::{Call, convert_all, duration, request_id};
use crate::error::{Error, Result};
use crate::peer_proto::membership_change::Change as MembershipChange;
use crate::server::Server;
use crate::service::backups::Backup;

pub type BackupStream = BoxStream<'static, Result<BackupPart, tonic::Status>>;

pub fn token_hash(bytes: &[u8]) -> Result<TokenHash> {
    bytes.try_into().map(TokenHash).map_err(|_| Error::invalid_argument("token_sha256 must be 32 bytes"))
}

pub async fn create_token((caller, request): Call<CreateTokenRequest>) -> Result<CreateTokenResponse> {
    let identity = required(request.identity, "identity")?;
    let hash = token_hash(&request.token_sha256)?;
    let terms = TokenTerms {
        lifetime: request.lifetime_ms.map(duration),
        pools: convert_all(request.pools),
        vouches: request.vouches,
    };
    let token = caller.create_token(request_id(&request.request_id)?, identity, hash, terms).await?;
    Ok(CreateTokenResponse { id: token.0 })
}

pub async fn sign_in((caller, request): Call<SignInRequest>) -> Result<SignInResponse> {
    let hash = token_hash(&request.token_sha256)?;
    let expires_at = caller.sign_in(request_id(&request.request_id)?, hash, request.link).await?;
    Ok(SignInResponse { identity: Some(caller.identity().into()), expires_at: expires_at.0 })
}

pub async fn list_tokens((caller, request): Call<ListTokensRequest>) -> Result<ListTokensResponse> {
    let page = caller.list_tokens(TokenId(request.from));
    Ok(ListTokensResponse { tokens: convert_all(page.items), next: page.next.map(|token| token.0) })
}

pub async fn revoke_tokens((caller, request): Call<RevokeTokensRequest>) -> Result<RevokeTokensResponse> {
    let choice = match required(request.which, "token id or user")? {
        Which::Id(id) => TokenChoice::Id(TokenId(id)),
        Which::User(user) => TokenChoice::User(user.into()),
    };
    let revoked = caller.revoke_tokens(request_id(&request.request_id)?, choice).await?;
    Ok(RevokeTokensResponse { ids: revoked.iter().map(|token| token.0).collect() })
}

pub async fn identify(server: &Server, _: IdentifyRequest) -> Result<ServerIdentity> {
    Ok(server.identify().into())
}

pub async fn init(server: &Server, request: InitRequest) -> Result<InitResponse> {
    let token = token_hash(&request.token_sha256)?;
    let message = request.signed_message();
    let proof = |KeyProof { public_key, signature }| Proof { public_key, signature };
    let proofs = Vec::from_iter(request.proofs.into_iter().map(proof));
    let servers = convert_all(request.servers);
    let cluster = server.init(servers, request.user.into(), token, &message, &proofs).await?;
    Ok(InitResponse { cluster: cluster.to_string() })
}

pub async fn get_cluster((caller, _): Call<GetClusterRequest>) -> Result<Cluster> {
    Ok(caller.get_cluster().await?.into())
}

pub async fn add_server((caller, request): Call<AddServerRequest>) -> Result<ServerChange> {
    caller.change_membership(MembershipChange::Add(request)).await
}

pub async fn remove_server((caller, request): Call<RemoveServerRequest>) -> Result<ServerChange> {
    caller.change_membership(MembershipChange::Remove(request)).await
}

pub async fn transfer_leadership((caller, request): Call<TransferLeadershipRequest>) -> Result<ServerChange> {
    caller.change_membership(MembershipChange::Transfer(request)).await
}

pub async fn verify((caller, _): Call<VerifyRequest>) -> Result<Verification> {
    let (index, digests) = caller.verify().await?;
    let servers = digests.into_iter().map(|(member, digest)| verification::Server {
        name: member.name,
        sha256: digest.map(|digest| digest.0.into()),
    });
    Ok(Verification { index, servers: servers.collect() })
}

pub async fn backup((caller, _): Call<BackupRequest>) -> Result<BackupStream> {
    let auth = caller.auth.clone();
    let Backup { cluster, taken_at, jobs, blobs, snapshot, checksum, permit } = caller.backup().await?;
    let manifest =
        backup_part::Manifest { cluster, taken_at_ms: taken_at.0, jobs, state_sha256: checksum.0.into() };
    let manifest = stream::iter([BackupPart { manifest: Some(manifest), ..BackupPart::default() }]);
    let blobs = stream::iter(blobs).map(|(digest, size)| backup_part::Blob { sha256: digest.0.into(), size });
    let blobs = blobs.chunks(BLOBS_IN_A_QUERY).map(|blobs| BackupPart { blobs, ..BackupPart::default() });
    let state = stream::iter((0..snapshot.len()).step_by(RESTORE_PIECE)).map(move |at| {
        let _moved_into_the_stream = &permit;
        let state = snapshot.slice(at..snapshot.len().min(at + RESTORE_PIECE));
        BackupPart { state, ..BackupPart::default() }
    });
    let while_token_is_valid = move |part| Ok(auth.refresh().map(|_| part)?);
    Ok(manifest.chain(blobs).chain(state).map(while_token_is_valid).boxed())
}

pub async fn restore((caller, request): Call<RestoreRequest>) -> Result<RestoreResponse> {
    let step = match request.step {
        Some(Step::Piece(piece)) if piece.data.len() <= RESTORE_PIECE => {
            Restore::Piece { offset: piece.offset, data: piece.data[..].into() }
        }
        Some(Step::Finish(finish)) => Restore::Finish {
            checksum: digest(&finish.state_sha256)?,
            cluster: finish.cluster.parse::<ClusterId>().map_err(Error::invalid_argument)?.0,
            skip_ids: finish.skip_ids,
        },
        _ => return Err(Error::invalid_argument("a step is a piece of at most 512 KiB, or the finish")),
    };
    caller.restore(request_id(&request.request_id)?, step).await?;
    Ok(RestoreResponse {})
}

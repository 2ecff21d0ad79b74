//! Signing a browser in and out. A session is a token like any other, and no cookie is ever set, so a request from
//! another site carries no authority.

use allot_api::proto::{self, revoke_tokens_request::Which};
use allot_model::{Identity, Timestamp, TokenHash};
use axum::Json;
use schemars::JsonSchema;
use serde::Serialize;

use super::exchange::{Answer, Call};

use crate::error::Error;

#[derive(Serialize, JsonSchema)]
pub(super) struct Session {
    token: String,
    identity: Identity,
    expires_at: Timestamp,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Ended {}

pub(super) async fn begin(Call { server, caller, .. }: Call) -> Answer<Session> {
    let token = allot_api::new_token();
    let identity = caller.identity().clone();
    // Never a repeat, since the token that an earlier try made up is not kept.
    let request = proto::SignInRequest {
        request_id: rand::random::<[u8; 16]>().into(),
        token_sha256: TokenHash::of(&token).0.into(),
        link: false,
    };
    let expires_at = Timestamp(server.sign_in(caller, request).await?.expires_at);
    Ok(Json(Session { token, identity, expires_at }))
}

pub(super) async fn end(Call { server, caller, request_id, .. }: Call) -> Answer<Ended> {
    if caller.auth.token.sign_in.is_none() {
        return Err(Error::failed_precondition("this token is no session; use `allot token revoke`"));
    }
    let which = Some(Which::Id(caller.auth.token.id.0));
    server
        .revoke_tokens(caller, proto::RevokeTokensRequest { request_id, which })
        .await
        .map(|_| Json(Ended {}))
}

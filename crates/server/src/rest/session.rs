//! Signing a browser in and out. A session is an ordinary token. No cookie is ever set, so a request from
//! another site is not authenticated.

use allot_model::{Identity, RequestId, Timestamp, TokenHash};
use allot_state::{Origin, TokenChoice};
use axum::Json;
use schemars::JsonSchema;
use serde::Serialize;

use super::exchange::{Answer, Call};

use crate::error::Error;

#[derive(Serialize, JsonSchema)]
pub struct Session {
    pub token: String,
    pub identity: Identity,
    pub expires_at: Timestamp,
}

#[derive(Serialize, JsonSchema)]
pub struct Ended {}

pub async fn begin(Call { caller, .. }: Call) -> Answer<Session> {
    let token = allot_api::new_token();
    // The Idempotency-Key is ignored, because the server does not keep the token that an earlier try generated.
    let expires_at = caller.sign_in(RequestId(rand::random()), TokenHash::of(&token), false).await?;
    Ok(Json(Session { token, identity: caller.identity().clone(), expires_at }))
}

pub async fn end(Call { caller, request_id, .. }: Call) -> Answer<Ended> {
    if caller.auth.token.sign_in.is_none() && caller.auth.token.origin != Origin::Provider {
        return Err(Error::failed_precondition("this token is no session; use `allot token revoke`"));
    }
    caller.revoke_tokens(request_id, TokenChoice::Id(caller.auth.token.id)).await?;
    Ok(Json(Ended {}))
}

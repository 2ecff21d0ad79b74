//! Secrets. No route returns a value.

use allot_model::{Digest, Name, RequestId, SecretView};
use axum::Json;
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::exchange::{Answer, Body, Call, NoQuery, Page};
use crate::error::{Error, Result};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSecret {
    /// The variable in which tasks get the value.
    name: Name,
    /// From 1 byte to 64 KiB, with no NUL. It is stored exactly as it is.
    value: String,
}

impl Body for NewSecret {
    fn describe(schemas: &mut SchemaGenerator) -> Option<Value> {
        <Json<Self> as Body>::describe(schemas)
    }

    /// The parser's own messages may quote the value.
    fn read(_: &HeaderMap, bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).map_err(|_| {
            Error::invalid_argument("the body must be a JSON object with the strings `name` and `value`")
        })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct SecretChanged {
    name: Name,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListQuery {
    /// Lists every user's secrets, for an admin.
    #[serde(default)]
    all: bool,
    /// The `next` of the page before.
    from: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveQuery {
    /// The secret's owner, for an admin. By default, you.
    user: Option<String>,
}

pub async fn list(Call { caller, query, .. }: Call<ListQuery>) -> Answer<Page<SecretView>> {
    Page::reply(caller.list_secrets(query.all, query.from.as_deref().unwrap_or_default()).await?, |next| next)
}

pub async fn set(call: Call<NoQuery, NewSecret>) -> Answer<SecretChanged> {
    let NewSecret { name, value } = call.body;
    let id = salted(call.request_id, &call.headers);
    call.caller.set_secret(id, name.clone(), value.as_bytes()).await?;
    Ok(Json(SecretChanged { name }))
}

pub async fn remove(call: Call<RemoveQuery>) -> Answer<SecretChanged> {
    let name = Name::from(call.path_parameter);
    call.caller.remove_secret(call.request_id, name.clone(), call.query.user.map(Into::into)).await?;
    Ok(Json(SecretChanged { name }))
}

/// An id from an idempotency key is a hash of the body, and goes into the log, whose readers could test guesses at
/// the value against it. So it is hashed again with the token, which no server stores.
fn salted(id: RequestId, headers: &HeaderMap) -> RequestId {
    let token = headers.get(AUTHORIZATION).map_or(&[][..], |token| token.as_bytes());
    let Digest(hash) = Digest::of(&[&id.0.to_le_bytes()[..], token].concat());
    RequestId(u128::from_le_bytes(std::array::from_fn(|at| hash[at])))
}

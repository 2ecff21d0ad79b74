//! The requests and replies of routes, and their descriptions for OpenAPI.

use allot_model::{Digest, JobRef, RequestId};
use axum::Json;
use axum::extract::{FromRequestParts, Path, Query, Request};
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::filters::join_labels;
use crate::auth::Caller;
use crate::error::{Code, Error, Result};
use crate::service::{self, check_job_ref};

pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub const SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");

/// An authenticated and decoded request.
pub struct Call<Q = NoQuery, B = ()> {
    pub caller: Caller,
    /// The value of the route's `{parameter}`, or an empty string if the route has none.
    pub path_parameter: String,
    pub query: Q,
    pub body: B,
    pub headers: HeaderMap,
    pub request_id: RequestId,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoQuery {}

pub trait Body: Sized {
    /// Returns OpenAPI's `content` for the request, or None if the route takes no body.
    fn describe(_: &mut SchemaGenerator) -> Option<Value> {
        None
    }

    fn read(headers: &HeaderMap, bytes: &[u8]) -> Result<Self>;
}

impl Body for () {
    fn read(_: &HeaderMap, _: &[u8]) -> Result<Self> {
        Ok(())
    }
}

/// For a change whose parameters narrow it. Ignoring them in a body would apply the change to every task.
pub struct NoBody;

impl Body for NoBody {
    fn read(_: &HeaderMap, bytes: &[u8]) -> Result<Self> {
        match bytes.trim_ascii() {
            b"" | b"{}" | b"null" => Ok(Self),
            _ => Err(Error::invalid_argument("this call takes no body; put its parameters in the URL")),
        }
    }
}

impl<T: DeserializeOwned + JsonSchema> Body for Json<T> {
    fn describe(schemas: &mut SchemaGenerator) -> Option<Value> {
        Some(json!({ "application/json": { "schema": schemas.subschema_for::<T>() } }))
    }

    fn read(_: &HeaderMap, bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).map(Json).map_err(Error::invalid_argument)
    }
}

pub trait Reply: IntoResponse {
    /// Returns OpenAPI's `content` for the reply.
    fn describe(schemas: &mut SchemaGenerator) -> Value;
}

impl<T: Serialize + JsonSchema> Reply for Json<T> {
    fn describe(schemas: &mut SchemaGenerator) -> Value {
        json!({ "application/json": { "schema": schemas.subschema_for::<T>() } })
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "PageOf{T}")]
pub struct Page<T> {
    pub items: Vec<T>,
    /// To pass as `from`. Null on the last page.
    pub next: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Failure {
    /// As gRPC names it, such as `not_found`.
    code: &'static str,
    message: String,
}

pub type Answer<T> = Result<Json<T>>;

impl<Q: DeserializeOwned, B: Body> Call<Q, B> {
    pub async fn of(request: Request) -> Result<Self> {
        let (mut head, body) = request.into_parts();
        let caller = Caller::take_from(&mut head.extensions)?;
        let Path(mut parameters) = Path::<Vec<String>>::from_request_parts(&mut head, &())
            .await
            .map_err(|refusal| Error::invalid_argument(refusal.body_text()))?;
        let Query(query) = Query::try_from_uri(&join_labels(&head.uri)?)
            .map_err(|refusal| Error::invalid_argument(refusal.body_text()))?;
        let bytes = axum::body::to_bytes(body, usize::MAX).await.map_err(Error::internal)?;
        // The id also depends on the token, the body and the URL. So a key cannot be mistaken for another
        // user's change, or for a different change by the same user.
        let request_id = match head.headers.get(IDEMPOTENCY_KEY) {
            Some(key) if key.is_empty() => {
                return Err(Error::invalid_argument("the Idempotency-Key is empty"));
            }
            Some(key) => {
                let parts = [caller.auth.token.hash.0, Digest::of(&bytes).0, Digest::of(key.as_bytes()).0];
                let target = head.uri.path_and_query().map_or("", |target| target.as_str());
                let digest = Digest::of(&[parts.as_flattened(), target.as_bytes()].concat());
                RequestId(u128::from_le_bytes(std::array::from_fn(|at| digest.0[at])))
            }
            None => RequestId(rand::random()),
        };
        let path_parameter = parameters.pop().unwrap_or_default();
        let body = B::read(&head.headers, &bytes)?;
        Ok(Self { caller, path_parameter, query, body, headers: head.headers, request_id })
    }
}

/// Parses a job's id or key.
pub fn job_ref(text: &str) -> Result<JobRef> {
    let Ok(job) = text.parse();
    check_job_ref(&job)?;
    Ok(job)
}

/// Parses the parameter `from` of a list whose positions are numbers.
pub fn page_start(from: Option<&str>) -> Result<u64> {
    from.map_or(Ok(0), |from| from.parse().map_err(|_| not_a_page()))
}

pub fn not_a_page() -> Error {
    Error::invalid_argument("`from` is not the `next` of a page")
}

impl<T> Page<T> {
    /// `write` formats the position of the next page.
    pub fn reply<P>(page: service::Page<T, P>, write: impl FnOnce(P) -> String) -> Answer<Self> {
        Ok(Json(Self { items: page.items, next: page.next.map(write) }))
    }
}

/// The size of a page.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
pub struct Limit(#[schemars(range(min = 1, max = 2000))] u32);

impl Limit {
    pub fn of(limit: Option<Self>) -> Result<u32> {
        match limit.map_or(100, |Self(limit)| limit) {
            limit @ 1..=2000 => Ok(limit),
            _ => Err(Error::invalid_argument("limit must be from 1 to 2000")),
        }
    }
}

impl Failure {
    pub fn of(error: &Error) -> (StatusCode, Self) {
        let (http, code) = match error.code {
            Code::InvalidArgument => (StatusCode::BAD_REQUEST, "invalid_argument"),
            Code::Unauthenticated => (StatusCode::UNAUTHORIZED, "unauthenticated"),
            Code::PermissionDenied => (StatusCode::FORBIDDEN, "permission_denied"),
            Code::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Code::Unimplemented => (StatusCode::METHOD_NOT_ALLOWED, "unimplemented"),
            Code::DeadlineExceeded => (StatusCode::REQUEST_TIMEOUT, "deadline_exceeded"),
            Code::AlreadyExists => (StatusCode::CONFLICT, "already_exists"),
            Code::FailedPrecondition => (StatusCode::CONFLICT, "failed_precondition"),
            Code::OutOfRange => (StatusCode::GONE, "out_of_range"),
            Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
            Code::Unavailable | Code::NoQuorum => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Code::Aborted | Code::DataLoss | Code::Internal => {
                (StatusCode::INTERNAL_SERVER_ERROR, "internal")
            }
        };
        (http, Self { code, message: error.message.clone() })
    }
}

pub fn refuse(error: Error) -> Response {
    let (code, failure) = Failure::of(&error);
    let hint = match code {
        StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
        StatusCode::SERVICE_UNAVAILABLE => Some([(RETRY_AFTER, "1")]),
        _ => None,
    };
    (code, hint, Json(failure)).into_response()
}

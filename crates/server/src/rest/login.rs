//! The two routes with which the dashboard signs in at the OpenID provider. They take no token, and are not part of
//! the HTTP API. Other programs use the gRPC methods whose rules they share.

use std::sync::Arc;

use allot_model::{BrowserLogin, LoggedIn, LoginGrant, LoginProgress, TokenHash};
use axum::extract::Request;
use axum::http::header::{CACHE_CONTROL, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use axum::{Json, Router};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::exchange::refuse;
use super::session::Session;
use crate::auth::Protocol;
use crate::error::{Error, Result};
use crate::grpc::RULES;
use crate::server::Server;

#[derive(Deserialize)]
struct Begin {
    redirect_uri: String,
}

#[derive(Deserialize)]
struct Finish {
    redirect_uri: String,
    code: String,
    verifier: String,
}

pub fn routes(server: &Arc<Server>) -> Router {
    Router::new()
        .route("/sign-in/begin", open(server, "BeginLogin", begin))
        .route("/sign-in/finish", open(server, "FinishLogin", finish))
}

async fn begin(server: Arc<Server>, body: Begin) -> Result<BrowserLogin> {
    server.begin_browser_login(&body.redirect_uri).await
}

async fn finish(server: Arc<Server>, body: Finish) -> Result<Session> {
    let Finish { redirect_uri, code, verifier } = body;
    let token = allot_api::new_token();
    match server
        .finish_login(LoginGrant::Code { redirect_uri, code, verifier }, TokenHash::of(&token))
        .await?
    {
        LoginProgress::Done(LoggedIn { identity, expires_at, .. }) => {
            Ok(Session { token, identity, expires_at })
        }
        LoginProgress::Pending { .. } => Err(Error::internal("the sign-in did not finish")),
    }
}

fn open<B, R, F>(server: &Arc<Server>, call: &str, handler: fn(Arc<Server>, B) -> F) -> MethodRouter
where
    B: DeserializeOwned + Send + 'static,
    R: Serialize + Send + 'static,
    F: Future<Output = Result<R>> + Send + 'static,
{
    let rule = RULES.iter().find(|rule| rule.method() == call).expect("a route names a call");
    let server = server.clone();
    post(move |request: Request| async move {
        let own = server.clone();
        let serve = move |request| answer(own, request, handler);
        let response = server.admit(rule, Protocol::Http, request, serve).await.unwrap_or_else(refuse);
        ([(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], response)
    })
}

async fn answer<B, R, F>(server: Arc<Server>, request: Request, handler: fn(Arc<Server>, B) -> F) -> Response
where
    B: DeserializeOwned,
    R: Serialize,
    F: Future<Output = Result<R>>,
{
    // `admit` has already limited the body's size.
    let bytes = axum::body::to_bytes(request.into_body(), usize::MAX).await.unwrap_or_default();
    let Ok(body) = serde_json::from_slice::<B>(&bytes) else {
        return refuse(Error::invalid_argument("the body is not the JSON that this route takes"));
    };
    handler(server, body).await.map_or_else(refuse, |reply| Json(reply).into_response())
}

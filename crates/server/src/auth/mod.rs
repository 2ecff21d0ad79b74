//! What every call passes before its message is decoded: who is calling, whether they may, and when it is their turn.

mod caller;
mod message;
mod rule;
mod shares;

use std::sync::Arc;

use allot_model::{TokenHash, limits};
use allot_state::{State, Token};
use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::Response;
use bytes::Bytes;
pub(crate) use caller::{AuthContext, Caller};
use http_body_util::BodyExt;
pub(crate) use rule::{Audience, Protocol, Reads, Rule, Size};
pub(crate) use shares::Shares;
use shares::Ticket;
use tracing::field::Empty;
use tracing::{Instrument, Span};

use crate::error::{Error, Result, Unready};
use crate::readiness::Phase;
use crate::server::Server;

impl Server {
    /// Has `serve` answer the call, if it may be made.
    pub(crate) async fn admit<F: Future<Output = Response>>(
        &self,
        rule: &'static Rule,
        protocol: Protocol,
        request: Request,
        serve: impl FnOnce(Request) -> F,
    ) -> Result<Response> {
        let method = rule.method();
        metrics::counter!("allot_calls_total", "method" => method, "protocol" => protocol.as_str())
            .increment(1);
        let span = match rule.audience {
            Audience::Anyone => Span::none(),
            _ => tracing::info_span!("call", otel.name = method, user = Empty, request = Empty, job = Empty),
        };
        allot_telemetry::continue_trace(
            &span,
            request.headers().get("traceparent").and_then(|value| value.to_str().ok()),
        );
        let outcome = self.check_and_serve(rule, protocol, request, serve).instrument(span.clone()).await;
        span.in_scope(|| {
            tracing::debug!(refusal = outcome.as_ref().err().map(|error| &*error.message), "answered")
        });
        outcome
    }

    async fn check_and_serve<F: Future<Output = Response>>(
        &self,
        rule: &'static Rule,
        protocol: Protocol,
        request: Request,
        serve: impl FnOnce(Request) -> F,
    ) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        let (token, _counted) = match rule.audience {
            Audience::Anyone => (None, None),
            _ => {
                let hash = bearer(&head.headers, protocol)?;
                if *self.readiness.phase.borrow() >= Phase::FinishingCalls {
                    return Err(Unready::Stopping.into());
                }
                let token = self.authenticate(hash).await?;
                rule.audience.check(token.identity.role)?;
                if token.is_link() && rule.method() != "SignIn" {
                    return Err(Error::unauthenticated(
                        "this token is a link's, and can only sign a browser in",
                    ));
                }
                Span::current().record("user", &*token.identity.user);
                (Some(token), Some(self.calls.try_acquire().map_err(|_| busy())?))
            }
        };
        let ticket = Arc::new(self.shares.ticket(rule, token.as_ref().map(|token| &token.identity))?);
        let body = match rule.size {
            Size::Session | Size::Dialogue => body,
            _ => message::receive(body, protocol, &ticket).await?,
        };
        ticket.take_turn().await;
        if let Some(token) = token {
            let state = match rule.reads {
                Reads::Latest => self.fresh_state().await?,
                Reads::Local => self.state(),
            };
            check_token(&state, &token)?;
            head.extensions.insert(Caller { state, auth: AuthContext { token, ticket: ticket.clone() } });
        }
        let response = serve(Request::from_parts(head, body)).await;
        Ok(match rule.size {
            Size::Session => response,
            _ => response.map(|reply| hold_until_sent(reply, ticket)),
        })
    }

    async fn authenticate(&self, hash: TokenHash) -> Result<Arc<Token>> {
        let mut state = self.state();
        // It may be too new to have reached this server.
        if state.tokens().find(&hash).is_none() {
            state = self.fresh_state().await?;
        }
        let unknown = || Error::unauthenticated("the token is unknown, revoked, or another cluster's");
        let token = state.tokens().find(&hash).ok_or_else(unknown)?;
        check_token(&state, token).map(|()| token.clone())
    }
}

/// Whatever outlasts its admission asks this again before it sends or takes anything.
pub(crate) fn check_token(state: &State, token: &Token) -> Result<()> {
    match token.expires_at {
        _ if state.tokens().find(&token.hash).is_none() => {
            Err(Error::unauthenticated("the token has been revoked"))
        }
        Some(end) if !token.is_valid_at(std::time::SystemTime::now().into()) => {
            Err(Error::unauthenticated(format!("the token expired at {end}; an admin can make a new one")))
        }
        _ => Ok(()),
    }
}

fn bearer(headers: &HeaderMap, protocol: Protocol) -> Result<TokenHash> {
    let header = headers.get("authorization").and_then(|value| value.to_str().ok()?.split_once(' '));
    let token =
        header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    token.map(TokenHash::of).ok_or_else(|| {
        Error::unauthenticated(match protocol {
            Protocol::Grpc => "no token was sent; set ALLOT_TOKEN, or `token` in the client's file",
            Protocol::Http => "no token was sent; send the header `Authorization: Bearer TOKEN`",
        })
    })
}

fn busy() -> Error {
    Error::unavailable(format!("the server is at its limit of {} open calls", limits::CALLS))
}

/// HTTP/2 takes a whole reply at once and keeps it while the client does not read, so the bytes hold the ticket.
fn hold_until_sent(reply: Body, ticket: Arc<Ticket>) -> Body {
    struct Held(Bytes, #[expect(dead_code)] Arc<Ticket>);

    impl AsRef<[u8]> for Held {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    Body::new(
        reply.map_frame(move |frame| frame.map_data(|data| Bytes::from_owner(Held(data, ticket.clone())))),
    )
}

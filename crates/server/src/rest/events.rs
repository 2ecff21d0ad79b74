//! Events, by the page or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use allot_api::proto;
use allot_model::{Cursor, EventView};
use axum::Json;
use axum::http::header::ACCEPT;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, StreamExt};
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::exchange::{Call, Failure, Limit, Reply, job_ref, views};
use crate::auth::{AuthContext, Caller, check_token};
use crate::error::Result;
use crate::server::Server;

const EVENT_STREAM: &str = "text/event-stream";
/// A stream is never silent for longer.
const WAIT_MS: u32 = 10_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Query {
    /// The `cursor` of the page before, or the `id` of the last event that a stream sent. `Last-Event-ID` overrides
    /// it. Without either, a page has the newest events, and a stream starts with what happens next.
    after: Option<String>,
    /// An id or a key.
    job: Option<String>,
    /// Of a page; 100 by default.
    limit: Option<Limit>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct EventPage {
    /// Oldest first.
    items: Vec<EventView>,
    /// To pass as `after`, to any server.
    cursor: String,
}

pub(super) enum Events {
    Page(EventPage),
    Stream(BoxStream<'static, Event>),
}

impl IntoResponse for Events {
    fn into_response(self) -> Response {
        match self {
            Self::Page(page) => Json(page).into_response(),
            Self::Stream(events) => Sse::new(events.map(Ok::<_, Infallible>)).into_response(),
        }
    }
}

impl Reply for Events {
    fn describe(schemas: &mut SchemaGenerator) -> Value {
        let mut content = Json::<EventPage>::describe(schemas);
        content[EVENT_STREAM] = json!({});
        content
    }
}

pub(super) async fn read(Call { server, caller, query, headers, .. }: Call<Query>) -> Result<Events> {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let after: Option<Cursor> =
        header("last-event-id").or(query.after.as_deref()).map(str::parse).transpose()?;
    // A key must go on meaning the same job.
    let job = query.job.as_deref().and_then(job_ref).map(|job| caller.job(job.try_into())).transpose()?;
    let job = job.and_then(|job| job_ref(&job.id.to_string()));
    let auth = caller.auth.clone();
    let request = proto::ListEventsRequest {
        after: after.map(Into::into),
        job,
        limit: Limit::of(query.limit)?,
        wait_ms: 0,
    };
    let reply = server.list_events(caller, request.clone()).await?;
    let cursor = Cursor::from(reply.cursor.unwrap_or_default());
    if !header(ACCEPT.as_str()).is_some_and(|kinds| kinds.contains(EVENT_STREAM)) {
        return Ok(Events::Page(EventPage { items: views(reply.events)?, cursor: cursor.to_string() }));
    }
    let start = after.unwrap_or(cursor);
    let feed = Feed {
        server,
        auth,
        request: proto::ListEventsRequest {
            after: Some(start.into()),
            limit: 0,
            wait_ms: WAIT_MS,
            ..request
        },
    };
    let batches = stream::unfold(Some(feed), async |feed| {
        let mut feed = feed?;
        Some(match feed.next().await {
            Ok(events) => (events, Some(feed)),
            Err(error) => {
                (vec![Event::default().event("error").data(json!(Failure::of(&error).1).to_string())], None)
            }
        })
    });
    Ok(Events::Stream(
        stream::iter([Event::default().id(start.to_string())]).chain(batches.flat_map(stream::iter)).boxed(),
    ))
}

struct Feed {
    server: Arc<Server>,
    auth: AuthContext,
    request: proto::ListEventsRequest,
}

impl Feed {
    /// With nothing to tell, it sends only the cursor, so that a client that resumes is not far behind.
    async fn next(&mut self) -> Result<Vec<Event>> {
        self.server.readiness.check()?;
        let state = self.server.state();
        check_token(&state, &self.auth.token)?;
        let reply =
            self.server.list_events(Caller { state, auth: self.auth.clone() }, self.request.clone()).await?;
        self.request.after = reply.cursor;
        let event =
            |event: EventView| Event::default().id(event.cursor.to_string()).data(json!(event).to_string());
        let mut events = Vec::from_iter(views(reply.events)?.into_iter().map(event));
        events.extend(
            events
                .is_empty()
                .then(|| Event::default().id(Cursor::from(reply.cursor.unwrap_or_default()).to_string())),
        );
        Ok(events)
    }
}

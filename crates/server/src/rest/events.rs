//! Events, by the page or as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use allot_model::{Cursor, EventView, JobRef};
use axum::Json;
use axum::http::header::ACCEPT;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, StreamExt};
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::exchange::{Call, Failure, Limit, Reply, job_ref};
use crate::auth::AuthContext;
use crate::error::Result;

const EVENT_STREAM: &str = "text/event-stream";
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Query {
    /// The `cursor` of the page before, or the `id` of the last event that a stream sent. `Last-Event-ID` overrides
    /// it. Without either, a page has the newest events, and a stream starts with what happens next.
    after: Option<String>,
    /// An id or a key.
    job: Option<String>,
    /// Of a page; 100 by default.
    limit: Option<Limit>,
}

#[derive(Serialize, JsonSchema)]
pub struct EventPage {
    /// Oldest first.
    items: Vec<EventView>,
    /// To pass as `after`, to any server.
    cursor: String,
}

pub enum Events {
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

pub async fn read(Call { caller, query, headers, .. }: Call<Query>) -> Result<Events> {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let after: Option<Cursor> =
        header("last-event-id").or(query.after.as_deref()).map(str::parse).transpose()?;
    // A key is resolved once, so that a stream keeps to the same job when a newer job takes the key.
    let job = match query.job {
        Some(job) => Some(JobRef::Id(caller.job(&job_ref(&job)?).await?.id)),
        None => None,
    };
    let auth = caller.auth.clone();
    let page = caller.list_events(job.clone(), after, Limit::of(query.limit)?, Duration::ZERO).await?;
    if !header(ACCEPT.as_str()).is_some_and(|kinds| kinds.contains(EVENT_STREAM)) {
        return Ok(Events::Page(EventPage { items: page.events, cursor: page.cursor.to_string() }));
    }
    let cursor = after.unwrap_or(page.cursor);
    let batches = stream::unfold(Some(Feed { auth, job, cursor }), async |feed| {
        let mut feed = feed?;
        Some(match feed.next().await {
            Ok(events) => (events, Some(feed)),
            Err(error) => {
                (vec![Event::default().event("error").data(json!(Failure::of(&error).1).to_string())], None)
            }
        })
    });
    Ok(Events::Stream(stream::iter([event_at(cursor)]).chain(batches.flat_map(stream::iter)).boxed()))
}

fn event_at(cursor: Cursor) -> Event {
    Event::default().id(cursor.to_string())
}

struct Feed {
    auth: AuthContext,
    job: Option<JobRef>,
    cursor: Cursor,
}

impl Feed {
    /// If nothing has happened, this returns only the cursor, so that a client that reconnects is not far behind.
    async fn next(&mut self) -> Result<Vec<Event>> {
        self.auth.server.readiness.check()?;
        let caller = self.auth.refresh()?;
        let page = caller.list_events(self.job.clone(), Some(self.cursor), 0, LONGEST_SILENCE).await?;
        self.cursor = page.cursor;
        if page.events.is_empty() {
            return Ok(vec![event_at(page.cursor)]);
        }
        Ok(page.events.iter().map(|event| event_at(event.cursor).data(json!(event).to_string())).collect())
    }
}

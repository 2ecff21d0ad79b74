//! Listing events.

use std::time::Duration;

use allot_model::{Cursor, JobRef};

use super::{page_size, poll_deadline};
use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::events::EventPage;

impl Caller {
    /// Lists the events `after` a cursor, or the newest events if there is no cursor. If there are no such
    /// events, waits up to `wait` for one.
    pub async fn list_events(
        self,
        job: Option<JobRef>,
        after: Option<Cursor>,
        limit: u32,
        wait: Duration,
    ) -> Result<EventPage> {
        let job = match job {
            Some(job) => Some(self.job(&job).await?.id),
            None => None,
        };
        let auth = self.release_state();
        let read = |after, limit| {
            let expired = |_| Error::out_of_range("some events after that cursor are no longer kept");
            auth.server.events.read(after, job, limit).map_err(expired)
        };
        let mut states = auth.server.states.clone();
        states.mark_unchanged();
        let page = read(after, page_size(limit))?;
        if !page.events.is_empty() || wait.is_zero() {
            return Ok(page);
        }
        let deadline = poll_deadline(wait);
        let mut after = page.cursor;
        let waiting = async {
            while auth.server.next_state(&mut states, deadline).await {
                match read(Some(after), 1) {
                    Ok(next) if next.events.is_empty() => after = next.cursor,
                    _ => break,
                }
            }
        };
        auth.long_poll(waiting).await?;
        read(Some(after), page_size(limit))
    }
}

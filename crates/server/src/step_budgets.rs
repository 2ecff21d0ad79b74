//! Limits the memory that step requests and their replies take, for each stream, each user and the whole server.
//!
//! A request reserves the most that it and its reply can need, until the reply has been handed to the connection. A
//! request that does not fit is refused at once, and its client tries again.

use std::collections::HashMap;
use std::sync::Arc;

use allot_model::Name;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Result};

const BYTES_PER_STREAM: usize = 48 << 20;
const BYTES_PER_USER: usize = 96 << 20;
const BYTES: usize = 1 << 30;
const STREAMS_PER_USER: usize = 1024;

/// A user's name, and whether the caller is one of the user's tasks. Tasks have a budget of their own, so that the
/// user can still reach a job that has used it up.
pub type Spender = (Name, bool);

pub struct StepBudgets {
    bytes: Arc<Semaphore>,
    users: Mutex<HashMap<Spender, UserBudget>>,
}

#[derive(Clone)]
struct UserBudget {
    bytes: Arc<Semaphore>,
    streams: Arc<Semaphore>,
}

pub struct StreamBudget {
    /// The stream's, its user's and the server's.
    bytes: [Arc<Semaphore>; 3],
    _stream: OwnedSemaphorePermit,
}

/// Gives its bytes back when it is dropped.
pub struct Reservation([OwnedSemaphorePermit; 3]);

impl Default for StepBudgets {
    fn default() -> Self {
        Self { bytes: Semaphore::new(BYTES).into(), users: Mutex::default() }
    }
}

impl StepBudgets {
    pub fn open(&self, spender: Spender) -> Result<StreamBudget> {
        let mut users = self.users.lock();
        if users.len() == users.capacity() {
            // Streams and reservations each hold a reference.
            users.retain(|_, user| Arc::strong_count(&user.bytes) > 1);
            // This puts off the next cleanup in proportion to its cost.
            let in_use = users.len();
            users.reserve(in_use);
        }
        let new = || UserBudget {
            bytes: Semaphore::new(BYTES_PER_USER).into(),
            streams: Semaphore::new(STREAMS_PER_USER).into(),
        };
        let user = users.entry(spender).or_insert_with(new).clone();
        let _stream = user.streams.try_acquire_owned().map_err(|_| {
            Error::unavailable(format!(
                "one user may have at most {STREAMS_PER_USER} step streams on a server"
            ))
        })?;
        metrics::gauge!("allot_step_streams").increment(1);
        Ok(StreamBudget {
            bytes: [Semaphore::new(BYTES_PER_STREAM).into(), user.bytes, self.bytes.clone()],
            _stream,
        })
    }
}

impl StreamBudget {
    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        let take = |budget: &Arc<Semaphore>, whose| {
            let permit =
                u32::try_from(bytes).ok().and_then(|n| budget.clone().try_acquire_many_owned(n).ok());
            permit.ok_or_else(|| {
                metrics::counter!("allot_step_requests_refused_total").increment(1);
                Error::unavailable(format!("{whose} has too many step requests open"))
            })
        };
        let [stream, user, server] = &self.bytes;
        let permits = [take(stream, "this stream")?, take(user, "this user")?, take(server, "the server")?];
        metrics::gauge!("allot_step_reserved_bytes").increment(bytes as f64);
        Ok(Reservation(permits))
    }
}

impl Drop for StreamBudget {
    fn drop(&mut self) {
        metrics::gauge!("allot_step_streams").decrement(1);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        metrics::gauge!("allot_step_reserved_bytes").decrement(self.0[0].num_permits() as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_cannot_get_more_by_opening_streams_and_leaves_enough_for_others() {
        let budgets = StepBudgets::default();
        let open = |name: &str| budgets.open((name.into(), false)).unwrap();
        let first = open("ana");
        let mut held = vec![first.reserve(BYTES_PER_STREAM).unwrap()];
        assert!(first.reserve(1).is_err());
        drop(first);
        held.push(open("ana").reserve(BYTES_PER_USER - BYTES_PER_STREAM).unwrap());
        // The cleanup of idle users must not forget one whose requests outlive their streams.
        (0..1000).for_each(|n| drop(open(&format!("u{n}"))));
        assert!(budgets.users.lock().len() < 16);
        assert!(open("ana").reserve(1).is_err());
        assert!(open("bo").reserve(BYTES_PER_STREAM).is_ok());
        drop(held);
        assert!(open("ana").reserve(BYTES_PER_STREAM).is_ok());
    }
}

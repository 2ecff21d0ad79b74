//! Chooses the blobs to evict from the shared cache.

use std::time::Duration;

use allot_model::{Timestamp, limits};
use allot_state::{Decision, State};

use crate::ledger::non_empty;

const EVICTED_AT_ONCE: usize = 4096;
/// How long a blob of logs or history stays after nothing refers to it, for a backup that is under way.
const OBSOLETE_KEPT_FOR: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheLimits {
    pub bytes: u64,
    /// How long a blob is kept after its last use.
    pub age: Duration,
}

impl CacheLimits {
    /// The next batch of blobs to evict at log time `now`, least recently used first.
    pub fn evict(&self, state: &State, now: Timestamp) -> Option<Decision> {
        let blobs = state.blobs().at(now);
        let mut bytes = blobs.bytes();
        let mut count = blobs.all().len();
        let due = blobs.evictable().take_while(|(used_at, digest)| {
            let must_go = bytes > self.bytes || count > limits::BLOBS || now.since(*used_at) >= self.age;
            bytes -= blobs.get(*digest).map_or(0, |blob| blob.size);
            count -= 1;
            must_go
        });
        let obsolete = blobs.obsolete().take_while(|(since, _)| now.since(*since) >= OBSOLETE_KEPT_FOR);
        non_empty(due.chain(obsolete).take(EVICTED_AT_ONCE).collect(), Decision::Evict)
    }
}

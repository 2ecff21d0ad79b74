//! What a user who is over quota could delete. The search looks through every job and blob, so its result is reused,
//! and a user who is refused in a loop takes only a small part of a server's time.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use allot_model::{Name, Resource, StoredItem, round_amount};
use allot_state::State;
use parking_lot::Mutex;

/// The pause between one user's searches, for each item that is searched. It is 10 s for a million.
const PAUSE_PER_ITEM: Duration = Duration::from_micros(10);
const ITEMS_NAMED: usize = 3;

#[derive(Default)]
pub struct QuotaHints(Mutex<HashMap<Name, Search>>);

struct Search {
    next_at: Instant,
    /// The bytes that the user had in the store.
    used: u64,
    hint: String,
}

impl QuotaHints {
    pub fn hint(&self, state: &State, user: &Name) -> String {
        let used = state.blobs().by_user().get(user).map_or(0, |footprint| footprint.bytes);
        let pause = PAUSE_PER_ITEM * u32::try_from(state.items_to_search()).unwrap_or(u32::MAX);
        let search = || state.largest_items(user).iter().take(ITEMS_NAMED).map(describe).collect();
        format!("; {}see `allot quota`", self.reuse_or(user, used, Instant::now(), pause, search))
    }

    fn reuse_or(
        &self,
        user: &Name,
        used: u64,
        now: Instant,
        pause: Duration,
        search: impl FnOnce() -> String,
    ) -> String {
        let mut searches = self.0.lock();
        if let Some(last) = searches.get(user).filter(|last| now < last.next_at) {
            // The user may have deleted the very things that the hint names.
            return if used < last.used { String::new() } else { last.hint.clone() };
        }
        searches.retain(|_, last| now < last.next_at);
        // This keeps the user's concurrent calls from searching too.
        searches.insert(user.clone(), Search { next_at: now + pause, used, hint: String::new() });
        drop(searches);
        let hint = search();
        if let Some(last) = self.0.lock().get_mut(user) {
            last.hint.clone_from(&hint);
        }
        hint
    }
}

fn describe(item: &StoredItem) -> String {
    format!("`{}` frees {}, ", item.delete_command(), round_amount(&Resource::Memory, item.size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_who_is_refused_in_a_loop_causes_one_search_for_each_pause() {
        let hints = QuotaHints::default();
        let start = Instant::now();
        let ask = |user: &str, used, seconds, found: &str| {
            let now = start + Duration::from_secs(seconds);
            hints.reuse_or(&user.into(), used, now, Duration::from_secs(10), || found.to_owned())
        };
        assert_eq!(ask("ana", 5, 0, "first"), "first");
        assert_eq!(ask("ana", 6, 9, "second"), "first");
        assert_eq!(ask("bo", 5, 9, "own"), "own");
        assert_eq!(ask("ana", 4, 9, "second"), "");
        assert_eq!(ask("ana", 4, 10, "second"), "second");
    }
}

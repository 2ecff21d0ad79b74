//! The results of recent requests, which make a retried request take effect only once.

use std::time::Duration;

use allot_model::{Digest, RequestId, Timestamp, TokenId};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::CommandResult;
use crate::constants::{
    RESULTS_CAPACITY, RESULTS_CROWDED_AT, RESULTS_EXPIRED_PER_COMMAND, RESULTS_KEPT_AT_LEAST,
    RESULTS_KEPT_FOR, RESULTS_KEPT_WHEN_IDLE, RESULTS_LONGEST_STEP, RESULTS_PER_AUTHOR,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Requests {
    /// The time by which results age. It runs no faster than log time.
    clock: Timestamp,
    results: OrdMap<RequestId, (Timestamp, TokenId, CommandResult)>,
    #[serde(skip)]
    by_age: OrdSet<(Timestamp, RequestId)>,
    /// The number of results for each author. Authors with none are left out.
    #[serde(skip)]
    by_author: OrdMap<TokenId, usize>,
}

/// From version 2 an id is hashed with its token, so that no caller can choose an id that is another's.
fn key(id: RequestId, author: TokenId, version: u32) -> RequestId {
    if version < 2 {
        return id;
    }
    let Digest(hash) = Digest::of(&[&id.0.to_le_bytes()[..], &author.0.to_le_bytes()].concat());
    RequestId(hash.first_chunk().map_or(0, |half| u128::from_le_bytes(*half)))
}

impl Requests {
    /// At version 1 all tokens share one space of ids, and its results outlast the rise of the version.
    pub(crate) fn result(&self, id: RequestId, author: TokenId, version: u32) -> Option<&CommandResult> {
        let mut found = [key(id, author, version), id].into_iter().filter_map(|key| self.results.get(&key));
        found.find(|(_, own, _)| version < 2 || *own == author).map(|(.., result)| result)
    }

    pub(crate) fn is_full_for(&self, author: TokenId) -> bool {
        self.results.len() >= RESULTS_CAPACITY
            || self.by_author.get(&author).is_some_and(|count| *count >= RESULTS_PER_AUTHOR)
    }

    pub(crate) fn record(&mut self, id: RequestId, author: TokenId, version: u32, result: CommandResult) {
        let id = key(id, author, version);
        // At version 1 another token could choose this very key, and the indexes must not keep its entry.
        self.remove(id);
        self.results.insert(id, (self.clock, author, result));
        *self.by_author.entry(author).or_default() += 1;
        self.by_age.insert((self.clock, id));
    }

    pub(crate) fn expire(&mut self, step: Duration, version: u32) {
        let crowded_at = if version < 2 { RESULTS_PER_AUTHOR } else { RESULTS_CROWDED_AT };
        self.clock = self.clock + step.min(RESULTS_LONGEST_STEP);
        let clock = self.clock;
        for _ in 0..RESULTS_EXPIRED_PER_COMMAND {
            let kept_for =
                if self.results.len() >= crowded_at { RESULTS_KEPT_AT_LEAST } else { RESULTS_KEPT_FOR };
            let Some(&(_, id)) = self.by_age.get_min().filter(|(time, _)| clock.since(*time) >= kept_for)
            else {
                break;
            };
            self.remove(id);
        }
    }

    /// Results age and expire only in entries. While there are many, this is how soon the next entry is wanted.
    pub(crate) fn next_entry_in(&self) -> Option<Duration> {
        let (oldest, _) = self.by_age.get_min().filter(|_| self.results.len() > RESULTS_KEPT_WHEN_IDLE)?;
        Some(if self.clock.since(*oldest) >= RESULTS_KEPT_FOR {
            Duration::ZERO
        } else {
            RESULTS_LONGEST_STEP
        })
    }

    fn remove(&mut self, key: RequestId) {
        let Some((time, author, _)) = self.results.remove(&key) else { return };
        self.by_age.remove(&(time, key));
        if let Some(count @ 2..) = self.by_author.remove(&author) {
            self.by_author.insert(author, count - 1);
        }
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        self.by_age = self.results.iter().map(|(id, (time, ..))| (*time, *id)).collect();
        for (_, author, _) in self.results.values() {
            *self.by_author.entry(*author).or_default() += 1;
        }
    }
}

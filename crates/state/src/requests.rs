//! Recent requests and their answers, so that one sent twice happens once.

use std::time::Duration;

use allot_model::{RequestId, Timestamp, TokenId};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::CommandResult;

const KEPT_FOR: Duration = Duration::from_secs(600);
/// When the table is nearly full, answers go early, but never while their client may still be retrying.
const KEPT_AT_LEAST: Duration = Duration::from_secs(60);
/// The most that one entry ages them, so that a leader whose clock jumps cannot double a request.
const LONGEST_STEP: Duration = Duration::from_secs(5);
const CAPACITY: usize = 1 << 20;
/// The most that one author has, so that a flood leaves room for the others.
const SHARE: usize = CAPACITY / 4 * 3;
/// So that no single command pays for a long silence.
const EXPIRED_AT_ONCE: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Requests {
    /// It runs no faster than log time.
    clock: Timestamp,
    answers: OrdMap<RequestId, (Timestamp, TokenId, CommandResult)>,
    #[serde(skip)]
    by_age: OrdSet<(Timestamp, RequestId)>,
    /// No zeros.
    #[serde(skip)]
    by_author: OrdMap<TokenId, usize>,
}

impl Requests {
    pub(crate) fn answer(&self, id: RequestId) -> Option<&CommandResult> {
        self.answers.get(&id).map(|(.., answer)| answer)
    }

    pub(crate) fn is_full_for(&self, author: TokenId) -> bool {
        self.answers.len() >= CAPACITY || self.by_author.get(&author).is_some_and(|count| *count >= SHARE)
    }

    pub(crate) fn record(&mut self, id: RequestId, author: TokenId, answer: CommandResult) {
        self.answers.insert(id, (self.clock, author, answer));
        *self.by_author.entry(author).or_default() += 1;
        self.by_age.insert((self.clock, id));
    }

    pub(crate) fn let_time_pass(&mut self, step: Duration) {
        self.clock = self.clock + step.min(LONGEST_STEP);
        let clock = self.clock;
        for _ in 0..EXPIRED_AT_ONCE {
            let kept_for = if self.answers.len() >= SHARE { KEPT_AT_LEAST } else { KEPT_FOR };
            let Some(&(time, id)) = self.by_age.get_min().filter(|(time, _)| clock.since(*time) >= kept_for)
            else {
                break;
            };
            self.by_age.remove(&(time, id));
            if let Some((_, author, _)) = self.answers.remove(&id)
                && let Some(count @ 2..) = self.by_author.remove(&author)
            {
                self.by_author.insert(author, count - 1);
            }
        }
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        self.by_age = self.answers.iter().map(|(id, (time, ..))| (*time, *id)).collect();
        self.answers.values().for_each(|(_, author, _)| *self.by_author.entry(*author).or_default() += 1);
    }
}

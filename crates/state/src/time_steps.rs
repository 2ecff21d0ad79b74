//! The steps of the cluster time that log time has left out, because only one clock supported them. If that clock
//! was wrong, counting a step would charge tasks for it, age the cache and end timers early.

use allot_model::Timestamp;
use imbl::Vector;
use serde::{Deserialize, Serialize};

use crate::constants::SKIPPED_STEPS_KEPT;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TimeSteps {
    /// The total that the leader last reported, in milliseconds.
    pub(crate) unconfirmed: u64,
    /// The log time just after each step, and the step's length. The oldest is first.
    skipped: Vector<(Timestamp, u64)>,
}

impl TimeSteps {
    /// Returns the log time of an entry whose stamp is `gap` milliseconds after the last, at log time `clock`.
    /// Whatever the unconfirmed total has grown by is left out.
    pub(crate) fn advance(&mut self, clock: Timestamp, gap: u64, unconfirmed: Option<u64>) -> Timestamp {
        let unconfirmed = unconfirmed.unwrap_or(self.unconfirmed);
        let growth = unconfirmed.saturating_sub(std::mem::replace(&mut self.unconfirmed, unconfirmed));
        // One millisecond always passes, so that a log time tells which side of the step it is on.
        let length = growth.min(gap.saturating_sub(1));
        let clock = Timestamp(clock.0.saturating_add(gap - length));
        if length > 0 {
            if self.skipped.len() >= SKIPPED_STEPS_KEPT {
                self.skipped.pop_front();
            }
            self.skipped.push_back((clock, length));
        }
        clock
    }

    /// Takes a step back off the newest steps, since it shows that so much time never passed.
    pub(crate) fn step_back(&mut self, mut back: u64) {
        while back > 0
            && let Some((at, length)) = self.skipped.pop_back()
        {
            if length > back {
                self.skipped.push_back((at, length - back));
            }
            back = back.saturating_sub(length);
        }
    }

    /// How many milliseconds log time has left out since log time `clock`.
    pub(crate) fn skipped_since(&self, clock: Timestamp) -> u64 {
        let later = self.skipped.iter().filter(|(at, _)| *at > clock);
        later.fold(0, |sum, (_, length)| sum.saturating_add(*length))
    }
}

//! The time by which this server acts. It is the cluster time, which one wrong clock cannot move.

use std::time::SystemTime;

use allot_model::Timestamp;
use allot_raft::Clock;
use allot_state::State;

use crate::server::Server;

/// A server that has just started goes by its own clock until it has heard from its peers. It can write
/// nothing until then.
pub fn now(clock: &Clock) -> Timestamp {
    clock.read().map_or_else(|| SystemTime::now().into(), |time| Timestamp(time.now_ms))
}

/// The time up to which things may be deleted for their age. It lags while it is in doubt that so much time has
/// passed.
pub fn deletion_time(clock: &Clock) -> Timestamp {
    Timestamp(clock.read().map_or(0, |time| time.deletion_ms))
}

impl Server {
    pub fn now(&self) -> Timestamp {
        now(self.replica.clock())
    }

    pub fn deletion_time(&self) -> Timestamp {
        deletion_time(self.replica.clock())
    }

    /// [`Self::deletion_time`] as a log time. Unlike [`State::clock_at`], it can be before the last entry.
    pub fn deletion_clock(&self, state: &State) -> Timestamp {
        let time = state.clock().0.saturating_add(self.deletion_time().0);
        Timestamp(time.saturating_sub(state.stamp().0))
    }
}

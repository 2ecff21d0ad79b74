//! The cluster time, which one wrong wall clock cannot move.
//!
//! Each server keeps it as an offset from its monotonic clock. The leader steers it by the wall clocks of a
//! majority of the voters, and the other servers follow the leader. `estimate` has the rules, and `tracker`
//! publishes, saves and reports their result.

mod estimate;
mod readings;
#[cfg(test)]
mod tests;
mod tracker;

use std::time::Duration;

use tokio::sync::watch;

pub use self::readings::{Readings, Span, monotonic_ms, wall_clock_ms};
pub use self::tracker::Tracker;

/// Clocks that differ by no more than this agree.
pub const CLOCK_TOLERANCE: Duration = Duration::from_millis(readings::TOLERANCE_MS as u64);

/// A reading of the [`Clock`], in milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClusterTime {
    pub now_ms: u64,
    /// The time up to which things may be deleted for their age. It is earlier than `now_ms` while there is
    /// doubt that so much time has passed.
    pub deletion_ms: u64,
    /// The total length of the steps forward that only one clock supports, and that are not yet trusted.
    pub unconfirmed_ms: u64,
}

/// A server's view of the cluster time. Clones share it.
#[derive(Clone, Default)]
pub struct Clock(watch::Sender<Option<estimate::Offsets>>);

impl Clock {
    /// Returns None until the server has heard from the leader or a majority, since it started.
    pub fn read(&self) -> Option<ClusterTime> {
        let offsets = (*self.0.borrow())?;
        let monotonic = monotonic_ms();
        let at = |offset: i64| u64::try_from(monotonic + offset).unwrap_or(0);
        let unconfirmed_ms = u64::try_from(offsets.unconfirmed).unwrap_or(0);
        Some(ClusterTime { now_ms: at(offsets.time), deletion_ms: at(offsets.deletion), unconfirmed_ms })
    }

    pub(crate) async fn wait_until_known(&self) -> ClusterTime {
        loop {
            if let Some(time) = self.read() {
                return time;
            }
            drop(self.0.subscribe().wait_for(Option::is_some).await);
        }
    }
}

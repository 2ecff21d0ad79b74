//! The clock by which leases are timed.

use std::ops::Add;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Milliseconds since the machine booted. This clock is the same for the agent and the keeper, and cannot be set.
/// Unlike `Instant`, it keeps counting while the machine is suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uptime(pub u64);

impl Uptime {
    pub fn now() -> Self {
        Self(0) + Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
    }

    /// Returns zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Uptime {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(allot_api::millis(duration)))
    }
}

//! The times that keep two attempts of a task from overlapping when the task runs under a lease.
//!
//! Each is counted from the lease's last renewal. The node counts from when it sent the request, and the
//! leader counts from when it received the request, which is later.

use std::time::Duration;

/// If a keeper has not sent SIGKILL this long after it was due, the kernel kills the task.
pub const KEEPER_ALLOWANCE: Duration = Duration::from_secs(2);
/// The time allowed for processes to exit after SIGKILL.
const EXIT_ALLOWANCE: Duration = Duration::from_secs(1);
/// The two machines' clocks may differ in rate by one part in this many.
const DRIFT: u32 = 100;
/// A keeper has at most this long to pause a task, however long the task's grace period is.
const LONGEST_TIME_TO_PAUSE: Duration = Duration::from_secs(10);

/// What takes the place of the grace period for an attempt that is paused instead of being stopped.
pub fn time_to_pause(grace: Duration) -> Duration {
    grace.min(LONGEST_TIME_TO_PAUSE)
}

/// The time after which the leader may assume that an attempt is gone or paused.
pub fn replaceable_after(lease: Duration, grace: Duration) -> Duration {
    let gone = lease.saturating_add(grace).saturating_add(KEEPER_ALLOWANCE + EXIT_ALLOWANCE);
    gone.saturating_add(gone / DRIFT)
}

//! The times that keep two attempts of a task from overlapping when the job has `on_disconnect = "stop"`.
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

/// The time after which the leader may assume that an attempt is gone.
pub fn replaceable_after(lease: Duration, grace: Duration) -> Duration {
    let gone = lease.saturating_add(grace).saturating_add(KEEPER_ALLOWANCE + EXIT_ALLOWANCE);
    gone.saturating_add(gone / DRIFT)
}

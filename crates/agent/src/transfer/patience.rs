//! How long an attempt's files wait on the node for a store that is full or down.

use std::time::Duration;

use allot_model::End;

use super::watchdog::STALL;
use crate::protocol::Stop;

/// While the servers are down, no exit can be reported, so giving up early would free nothing.
const FOR_STORE: Duration = Duration::from_secs(3600);
/// A victim's owner may never make space, and the beneficiary is waiting.
const FOR_SPACE_IF_PREEMPTED: Duration = Duration::from_secs(300);
const FOR_SPACE: Duration = Duration::from_secs(600);
const FOR_DISK_IF_CANCELLED: Duration = Duration::from_secs(10);

/// The limits on the waits of an attempt that has been told to stop.
pub struct Patience {
    for_space: Duration,
    for_store: Duration,
    pub for_disk: Duration,
}

impl Patience {
    pub fn after(Stop { end, grace }: Stop) -> Self {
        let for_space = match end {
            // This is how a user or an admin ends a wait for space at once.
            End::Cancelled if grace.is_zero() => Duration::ZERO,
            End::Preempted | End::Requeued(()) => FOR_SPACE_IF_PREEMPTED,
            _ => FOR_SPACE,
        };
        let for_disk = if end == End::Cancelled { FOR_DISK_IF_CANCELLED } else { STALL };
        Self { for_space, for_store: FOR_STORE, for_disk }
    }
}

/// The time waited for each cause. They are kept apart, so that an outage does not use up the wait for space.
#[derive(Default)]
pub struct Waited {
    for_space: Duration,
    for_store: Duration,
}

impl Waited {
    pub fn add(&mut self, is_full: bool, time: Duration) {
        let waited = if is_full { &mut self.for_space } else { &mut self.for_store };
        *waited += time;
    }

    pub fn exhausts(&self, patience: &Patience, is_full: bool) -> bool {
        if is_full { self.for_space >= patience.for_space } else { self.for_store >= patience.for_store }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn a_stopped_attempt_outlasts_an_outage_and_does_not_wait_for_ever() {
        for end in [End::Preempted, End::Drained, End::Cancelled, End::GangFailed, End::LeaseExpired] {
            let patience = Patience::after(Stop { end, grace: MINUTE });
            let mut waited = Waited::default();
            waited.add(false, 30 * MINUTE);
            waited.add(true, 4 * MINUTE);
            assert!(!waited.exhausts(&patience, false) && !waited.exhausts(&patience, true), "{end:?}");
            waited.add(true, MINUTE);
            assert_eq!(waited.exhausts(&patience, true), end == End::Preempted);
            waited.add(false, 30 * MINUTE);
            waited.add(true, 5 * MINUTE);
            assert!(waited.exhausts(&patience, false) && waited.exhausts(&patience, true), "{end:?}");
        }
    }
}

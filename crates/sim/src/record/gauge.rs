//! Values that stay constant between instants, and their sums and means over time.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::{Resource, Resources, Timestamp};

#[derive(Default)]
pub(super) struct Gauge {
    value: Resources,
    since: Timestamp,
    /// The sum of amount times milliseconds, up to `since`.
    sums: BTreeMap<Resource, u128>,
}

impl Gauge {
    pub(super) fn set(&mut self, now: Timestamp, value: Resources) {
        if value != self.value {
            self.advance(now);
            self.value = value;
        }
    }

    /// The mean since time zero. If no time has passed, it is the present value.
    pub(super) fn mean(&mut self, now: Timestamp) -> Resources {
        self.advance(now);
        if now.0 == 0 {
            return self.value.clone();
        }
        self.sums.iter().map(|(resource, sum)| (resource.clone(), mean(*sum, now.0))).collect()
    }

    fn advance(&mut self, now: Timestamp) {
        let span = now.since(std::mem::replace(&mut self.since, now)).as_millis();
        for (resource, amount) in self.value.iter() {
            *self.sums.entry(resource).or_default() += u128::from(amount) * span;
        }
    }
}

/// How long a queue's starvation clocks have run, and how much of that was after one had fired.
#[derive(Default)]
pub(super) struct Starvation {
    /// When the first of the running clocks fires.
    fires: Option<Timestamp>,
    since: Timestamp,
    pub(super) short: Duration,
    pub(super) starved: Duration,
}

impl Starvation {
    pub(super) fn set(&mut self, now: Timestamp, fires: Option<Timestamp>) {
        if let Some(fired) = self.fires {
            self.short += now.since(self.since);
            self.starved += now.since(self.since.max(fired));
        }
        self.fires = fires;
        self.since = now;
    }
}

/// Divides and rounds to the nearest integer.
pub(super) fn mean(sum: u128, count: u64) -> u64 {
    ((sum + u128::from(count / 2)) / u128::from(count.max(1))) as u64
}

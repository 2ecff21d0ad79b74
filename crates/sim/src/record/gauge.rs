//! Amounts that hold from one instant to the next, and their means over time.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::{Resource, Resources, Timestamp};

#[derive(Default)]
pub(super) struct Gauge {
    value: Resources,
    since: Timestamp,
    /// Amount times milliseconds, until `since`.
    sums: BTreeMap<Resource, u128>,
}

impl Gauge {
    pub(super) fn set(&mut self, now: Timestamp, value: Resources) {
        if value != self.value {
            self.advance(now);
            self.value = value;
        }
    }

    /// From time zero. If no time has passed, it is the present value.
    pub(super) fn mean(&mut self, now: Timestamp) -> Resources {
        self.advance(now);
        match now.0 {
            0 => self.value.clone(),
            span => {
                self.sums.iter().map(|(resource, sum)| (resource.clone(), super::mean(*sum, span))).collect()
            }
        }
    }

    fn advance(&mut self, now: Timestamp) {
        let span = now.since(std::mem::replace(&mut self.since, now)).as_millis();
        for (resource, amount) in self.value.iter() {
            *self.sums.entry(resource).or_default() += u128::from(amount) * span;
        }
    }
}

/// How long a queue's starvation clocks have run, and how long after firing.
#[derive(Default)]
pub(super) struct Hunger {
    /// When the first of those that are running fires.
    fires: Option<Timestamp>,
    since: Timestamp,
    pub(super) short: Duration,
    pub(super) starved: Duration,
}

impl Hunger {
    pub(super) fn set(&mut self, now: Timestamp, fires: Option<Timestamp>) {
        if let Some(fired) = self.fires {
            self.short += now.since(self.since);
            self.starved += now.since(self.since.max(fired));
        }
        self.fires = fires;
        self.since = now;
    }
}

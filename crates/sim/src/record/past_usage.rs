//! Samples the past usage of the queues whose order it decides. The number of samples is bounded.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::{Name, QueuePath, Resource};
use allot_state::{Queue, State};

use super::elapsed;

/// Samples are at least the time so far divided by this apart. So ten years have fewer than 8,000 of them.
const PARTS: u32 = 400;
/// The state updates past usage no more often than this.
const LEAST_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct PastUsageHistory {
    next: Duration,
    samples: BTreeMap<QueuePath, Vec<(Duration, f64)>>,
}

impl PastUsageHistory {
    pub(super) fn sample(&mut self, state: &State, resource: &Resource) {
        let now = elapsed(state.clock());
        if now >= self.next {
            self.next = now + LEAST_INTERVAL.max(now / PARTS);
            self.add(state, resource);
        }
    }

    pub(super) fn add(&mut self, state: &State, resource: &Resource) {
        let capacity =
            |pool: &Name| state.nodes().pools().get(pool).map_or(0, |pool| pool.get(resource)) as f64;
        for queue in state.queues().all().values().filter(|queue| half_life(state, queue).is_some()) {
            let amount = by_pool(state, queue).map(|(pool, fraction)| fraction * capacity(&pool)).sum();
            self.samples.entry(queue.path.clone()).or_default().push((elapsed(state.clock()), amount));
        }
    }

    pub(super) fn take(&mut self, queue: &QueuePath) -> Vec<(Duration, f64)> {
        self.samples.remove(queue).unwrap_or_default()
    }
}

/// The half-life by which the queue is ordered among its siblings, if past usage counts there.
pub(super) fn half_life(state: &State, queue: &Queue) -> Option<Duration> {
    state.queues().get(queue.parent?)?.settings.usage_half_life
}

pub(super) fn by_pool<'a>(state: &'a State, queue: &'a Queue) -> impl Iterator<Item = (Name, f64)> + 'a {
    let fraction =
        |pool: &Name| (pool.clone(), state.past_usage(queue.id, None, pool).fraction(state.clock()));
    state.nodes().pools().keys().map(fraction).filter(|(_, fraction)| *fraction > 0.0)
}

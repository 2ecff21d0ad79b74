//! How long tasks waited. Every wait is kept, so the percentile is exact.

use std::time::Duration;

use super::gauge::mean;
use crate::Waiting;

/// Each wait in milliseconds, with the number of tasks that waited that long.
#[derive(Default)]
pub(super) struct Waits(Vec<(u64, u64)>);

impl Waits {
    pub(super) fn add(&mut self, wait: Duration, tasks: u64) {
        let wait = wait.as_millis() as u64;
        match self.0.last_mut() {
            Some((last, count)) if *last == wait => *count += tasks,
            _ => self.0.extend((tasks > 0).then_some((wait, tasks))),
        }
    }

    pub(super) fn summary<'a>(parts: impl Iterator<Item = &'a Self>) -> Option<Waiting> {
        let mut waits: Vec<_> = parts.flat_map(|part| &part.0).copied().collect();
        waits.sort_unstable();
        let count: u64 = waits.iter().map(|(_, tasks)| tasks).sum();
        let sum: u128 = waits.iter().map(|(wait, tasks)| u128::from(*wait) * u128::from(*tasks)).sum();
        // The 95th percentile is the least wait that at most one task in twenty exceeds.
        let mut longer = 0;
        let (p95, _) = waits.iter().rev().find(|(_, tasks)| {
            longer += tasks;
            longer > count / 20
        })?;
        Some(Waiting {
            count,
            mean: Duration::from_millis(mean(sum, count)),
            p95: Duration::from_millis(*p95),
            longest: Duration::from_millis(waits.last()?.0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn p95(waits: &[(u64, u64)]) -> Option<u64> {
        let mut all = Waits::default();
        waits.iter().for_each(|(seconds, tasks)| all.add(Duration::from_secs(*seconds), *tasks));
        Waits::summary([&all].into_iter()).map(|waiting| waiting.p95.as_secs())
    }

    #[test]
    fn the_percentile_is_the_nearest_rank() {
        assert_eq!(p95(&[(9, 1), (1, 19)]), Some(1));
        assert_eq!(p95(&[(9, 1), (1, 18)]), Some(9));
        assert_eq!(p95(&[(9, 5), (4, 1), (1, 94)]), Some(4));
        assert_eq!(p95(&[(9, 0)]), None);
    }
}

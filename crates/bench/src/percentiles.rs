use std::time::Duration;

use serde::Serialize;

/// A summary of a set of latencies.
#[derive(Serialize)]
pub struct Percentiles {
    median_ms: f64,
    p99_ms: f64,
    worst_ms: f64,
}

impl Percentiles {
    pub fn of(mut times: Vec<Duration>) -> Option<Self> {
        times.sort_unstable();
        let at = |percent: usize| {
            let rank = (times.len() * percent).div_ceil(100).checked_sub(1)?;
            Some(times[rank].as_secs_f64() * 1000.0)
        };
        Some(Self { median_ms: at(50)?, p99_ms: at(99)?, worst_ms: at(100)? })
    }
}

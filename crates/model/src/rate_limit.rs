//! A limit on how often something may happen.

use std::time::{Duration, Instant};

/// A token bucket: it allows a burst, and then one event in each interval.
#[derive(Debug)]
pub struct RateLimit {
    burst: u32,
    interval: Duration,
    /// When the bucket will be full again.
    full_at: Option<Instant>,
}

impl RateLimit {
    pub fn new(burst: u32, interval: Duration) -> Self {
        Self { burst, interval, full_at: None }
    }

    /// Counts an event at `now`, unless that would exceed the limit.
    pub fn allows(&mut self, now: Instant) -> bool {
        let full_at = self.full_at.map_or(now, |time| time.max(now)) + self.interval;
        let is_allowed = full_at - now <= self.interval * self.burst;
        if is_allowed {
            self.full_at = Some(full_at);
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_followed_by_a_steady_rate() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut limit = RateLimit::new(3, second);
        let mut allowed_after =
            |seconds: u32| (0..9).filter(|_| limit.allows(start + second * seconds)).count();
        assert_eq!([allowed_after(0), allowed_after(1), allowed_after(100)], [3, 1, 3]);
    }
}

//! One queue's usage and share over time. A short history is exact, and a long one is coarsened to a bounded
//! size.

use std::time::Duration;

use crate::Stretch;

/// Coarsening divides the time so far into this many parts, and leaves at most two stretches in each.
const PARTS: u32 = 400;
const MOST_STRETCHES: usize = 4 * PARTS as usize;

/// The last stretch is open: its end is not yet known.
#[derive(Default)]
pub(super) struct History(Vec<Stretch>);

impl History {
    pub(super) fn set(&mut self, now: Duration, usage: f64, share: f64, preemptions: u64) {
        let next = Stretch { from: now, to: now, usage, share, preemptions };
        match self.0.last_mut() {
            Some(last) if (last.usage, last.share, 0) == (usage, share, preemptions) => return,
            Some(last) => last.to = now,
            None => {}
        }
        if self.0.len() >= MOST_STRETCHES {
            self.coarsen(now / PARTS);
        }
        self.0.push(next);
    }

    pub(super) fn close(mut self, now: Duration) -> Vec<Stretch> {
        if let Some(last) = self.0.last_mut() {
            last.to = now;
        }
        self.0
    }

    /// Merges neighbours that together last no more than `span`, so a long plateau keeps its level and its
    /// edges.
    fn coarsen(&mut self, span: Duration) {
        self.0.dedup_by(|next, kept| {
            let whole = next.to - kept.from;
            if whole > span {
                return false;
            }
            let part = if whole.is_zero() { 1.0 } else { (next.to - next.from).div_duration_f64(whole) };
            kept.usage += (next.usage - kept.usage) * part;
            kept.share += (next.share - kept.share) * part;
            kept.preemptions += next.preemptions;
            kept.to = next.to;
            true
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_stays_small_and_keeps_its_area_and_its_preemptions() {
        let mut history = History::default();
        // Usage alternates between 0 and 10 for 100,000 s, and is then 3 for another 100,000 s.
        for second in 0..100_000 {
            history.set(Duration::from_secs(second), (second % 2 * 10) as f64, 1.0, 1);
        }
        history.set(Duration::from_secs(100_000), 3.0, 1.0, 0);
        let stretches = history.close(Duration::from_secs(200_000));

        assert!(stretches.len() <= MOST_STRETCHES);
        assert!(stretches.windows(2).all(|pair| pair[0].to == pair[1].from));
        let area: f64 = stretches.iter().map(|part| part.usage * (part.to - part.from).as_secs_f64()).sum();
        assert!((area - 800_000.0).abs() < 1e-3, "{area}");
        assert_eq!(stretches.iter().map(|part| part.preemptions).sum::<u64>(), 100_000);
    }
}

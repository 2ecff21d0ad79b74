//! Past usage: the mean of an account's dominant share of a pool, in which older usage counts for less.
//!
//! A figure is stored with the time at which it was last charged, and is not touched while its account runs nothing.
//! All siblings decay alike, so their order changes only when one of them is charged.

use std::time::Duration;

use allot_model::{Name, QueueId, Resource, Resources, Timestamp, Weight};
use serde::{Deserialize, Serialize};

use super::meters::Meter;
use crate::constants::{DEFAULT_USAGE_HALF_LIFE, MINUTE};
use crate::{Queues, State};

/// Fractions have this many binary places.
const PLACES: u32 = 60;
const ONE: u64 = 1 << PLACES;
/// The natural logarithm of 2.
const LN_2: u64 = 799_144_290_325_165_978;
/// The logarithms in a rank have this many binary places.
const RANK_PLACES: u32 = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Figure {
    mean: u64,
    /// The log time at which `mean` was the figure.
    at: Timestamp,
}

/// The past usage of a queue, or of a user in a leaf, in one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PastUsage {
    pub(super) figure: Figure,
    half_life_ms: u64,
}

impl PastUsage {
    /// The figure of an account that has always had the whole pool.
    pub const WHOLE: u64 = ONE;

    /// `parent` is the queue that the account is directly in.
    pub(super) fn new(figure: Figure, queues: &Queues, parent: QueueId) -> Self {
        let half_life = queues.get(parent).and_then(|queue| queue.settings.usage_half_life);
        let millis = half_life.unwrap_or(DEFAULT_USAGE_HALF_LIFE).as_millis();
        Self { figure, half_life_ms: millis.try_into().unwrap_or(u64::MAX).max(1) }
    }

    pub fn half_life(self) -> Duration {
        Duration::from_millis(self.half_life_ms)
    }

    /// The figure at a log time, if the account is not charged before then.
    pub fn at(self, clock: Timestamp) -> u64 {
        product(self.figure.mean, self.decay(clock.0.saturating_sub(self.figure.at.0)))
    }

    /// The figure for display. It changes once a minute, as the figure of an account that runs tasks does.
    pub fn fraction(self, clock: Timestamp) -> f64 {
        self.at(Timestamp(clock.0 - clock.0 % MINUTE)) as f64 / ONE as f64
    }

    /// A number that orders siblings by past usage for their weights, least first, and that does not change with time.
    /// It is the logarithm of what the figure would have been at time zero, divided by the weight.
    pub fn rank(self, weight: Weight) -> u128 {
        match (self.figure.mean, weight.0) {
            (_, 0) => u128::MAX,
            (0, _) => 0,
            (mean, weight) => {
                let half_lives =
                    (u128::from(self.figure.at.0) << RANK_PLACES) / u128::from(self.half_life_ms);
                half_lives + log2(mean) + (u128::from(u64::BITS) << RANK_PLACES) - log2(weight)
            }
        }
    }

    /// The figure after a step. The meter's reading covers the time from `since` to `until`, and its usage was then
    /// constant up to `clock`.
    pub(super) fn charged(
        self,
        meter: &Meter,
        pool: &Resources,
        [since, until, clock]: [Timestamp; 3],
    ) -> Figure {
        let (measured, constant) = (until.0.saturating_sub(since.0), clock.0.saturating_sub(until.0));
        let usage = meter.usage.iter().map(|(resource, amount)| (resource, amount.into()));
        let mut mean = self.at(since);
        for (share, span) in [
            (dominant_share(meter.used(), pool, measured), measured),
            (dominant_share(usage, pool, 1), constant),
        ] {
            let kept = self.decay(span);
            mean = product(mean, kept) + product(share, ONE - kept);
        }
        Figure { mean, at: clock }
    }

    /// The fraction of a figure that is left after `millis`.
    fn decay(self, millis: u64) -> u64 {
        let (halvings, rest) = (millis / self.half_life_ms, millis % self.half_life_ms);
        let exponent = (u128::from(LN_2) * u128::from(rest) / u128::from(self.half_life_ms)) as u64;
        // This is the power series of the exponential function. Floating point could differ between servers.
        let (mut sum, mut term, mut power) = (ONE, ONE, 0);
        while term > 0 {
            power += 1;
            term = product(term, exponent) / power;
            sum = if power % 2 == 1 { sum - term } else { sum + term };
        }
        sum >> halvings.min(63)
    }
}

fn product(a: u64, b: u64) -> u64 {
    ((u128::from(a) * u128::from(b)) >> PLACES) as u64
}

/// The largest fraction of any of the pool's resources that `used` comes to over `millis`. It is at most the whole,
/// since tasks on draining nodes can use more than the pool has.
fn dominant_share(used: impl Iterator<Item = (Resource, u128)>, pool: &Resources, millis: u64) -> u64 {
    let share = |(resource, amount): (Resource, u128)| {
        let whole = u128::from(pool.get(&resource)) * u128::from(millis);
        let excess = PLACES.saturating_sub(whole.leading_zeros());
        (amount.min(whole) >> excess << PLACES).checked_div(whole >> excess)
    };
    used.filter_map(share).max().unwrap_or(0) as u64
}

/// `value` must not be zero.
fn log2(value: u64) -> u128 {
    let mut result = u128::from(value.ilog2());
    // The mantissa is from 1 to 2, with 63 binary places. Squaring it doubles its logarithm, and so yields the next
    // bit.
    let mut mantissa = u128::from(value << value.leading_zeros());
    for _ in 0..RANK_PLACES {
        mantissa = (mantissa * mantissa) >> 63;
        let bit = mantissa >> 64;
        mantissa >>= bit;
        result = result << 1 | bit;
    }
    result
}

impl State {
    /// The past usage of a queue or, with `user`, of that user in a leaf.
    pub fn past_usage(&self, queue: QueueId, user: Option<&Name>, pool: &str) -> PastUsage {
        let own = self.queues.get(queue);
        let figure = own.and_then(|queue| self.metering.records.get(&queue.path, user)?.figure(pool));
        let parent = own.and_then(|queue| queue.parent).filter(|_| user.is_none()).unwrap_or(queue);
        PastUsage::new(figure.unwrap_or_default(), &self.queues, parent)
    }

    /// The queues, and the users in leaves, whose past usage in some pool may differ from that in `old`.
    pub fn past_usage_changed_since(&self, old: &Self) -> Vec<(QueueId, Option<Name>)> {
        let changed = self.metering.records.changed_since(&old.metering.records);
        changed.filter_map(|(user, path)| Some((self.queues.at(path)?.id, user.clone()))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WEEK: u64 = 7 * 86_400_000;

    fn usage(fraction: f64, at: u64) -> PastUsage {
        PastUsage {
            figure: Figure { mean: (fraction * ONE as f64) as u64, at: Timestamp(at) },
            half_life_ms: WEEK,
        }
    }

    #[test]
    fn decay_in_integers_agrees_with_floating_point() {
        for millis in [0, 1, 60_000, WEEK / 3, WEEK - 1, WEEK, 5 * WEEK / 2, 30 * WEEK, u64::MAX] {
            let expected = 0.5_f64.powf(millis as f64 / WEEK as f64);
            assert!(
                (usage(1.0, 0).at(Timestamp(millis)) as f64 / ONE as f64 - expected).abs() < 1e-15,
                "{millis}"
            );
        }
    }

    #[test]
    fn ranks_are_in_the_order_of_the_decayed_figures_over_the_weights() {
        let mut accounts = Vec::new();
        for fraction in [0.0, 1e-6, 0.013, 0.3, 0.300_001, 0.97] {
            for at in [0, 60_000, WEEK / 3, 4 * WEEK] {
                accounts
                    .extend([1, 1_000_000, 3_000_000].map(|weight| (usage(fraction, at), Weight(weight))));
            }
        }
        accounts.sort_by_key(|(usage, weight)| usage.rank(*weight));
        let later = Timestamp(9 * WEEK);
        assert!(accounts.iter().map(|(usage, weight)| usage.fraction(later) / weight.as_f64()).is_sorted());
    }
}

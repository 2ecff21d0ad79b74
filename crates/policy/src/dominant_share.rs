//! The weighted dominant share of Dominant Resource Fairness (DRF), which decides who is served first.
//!
//! Shares are compared as integers, so ties are exact and the order is total.

use std::cmp::Ordering;

use allot_model::{Resource, Resources};

use crate::bounds::Limit;

/// A fraction whose denominator is never zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ratio {
    numerator: u128,
    denominator: u128,
}

impl Ratio {
    pub(crate) const ZERO: Self = Self { numerator: 0, denominator: 1 };

    pub(crate) fn new(numerator: impl Into<u128>, denominator: impl Into<u128>) -> Self {
        Self { numerator: numerator.into(), denominator: denominator.into().max(1) }
    }

    /// Multiplies and rounds down. The numerator must fit in 64 bits.
    pub(crate) fn times(self, factor: u64) -> u64 {
        (self.numerator.saturating_mul(factor.into()) / self.denominator).try_into().unwrap_or(u64::MAX)
    }

    pub(crate) fn divided_by(self, divisor: u64) -> Self {
        Self::new(self.numerator, self.denominator.saturating_mul(divisor.into()))
    }

    fn as_f64(self) -> f64 {
        self.numerator as f64 / self.denominator as f64
    }
}

impl Ord for Ratio {
    fn cmp(&self, other: &Self) -> Ordering {
        if self.denominator == other.denominator {
            return self.numerator.cmp(&other.numerator);
        }
        let product = |a: u128, b: u128| {
            let (low, high) = a.carrying_mul(b, 0);
            (high, low)
        };
        product(self.numerator, other.denominator).cmp(&product(other.numerator, self.denominator))
    }
}

impl PartialOrd for Ratio {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ratio {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ratio {}

/// How contended each resource is among one parent's children, as the fraction of the pool that one unit of
/// weight gets. A lower fraction means more contention. A resource is left out if every child has enough of
/// it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Contention(pub(crate) Vec<(Resource, Ratio)>);

/// The scale factor of a resource that counts in full.
pub(crate) const FULL: u64 = 1 << 52;

impl Contention {
    fn get(&self, resource: &Resource) -> Option<Ratio> {
        self.0.iter().find(|(other, _)| other == resource).map(|(_, contention)| *contention)
    }

    /// The dominant share of a child that is itself a parent. A less contended resource counts for
    /// less, so a queue that uses what nobody else wants does not starve its sibling leaves.
    pub(crate) fn parent_share(&self, usage: &Resources, request: &Resources, capacity: &Resources) -> Ratio {
        let Some(lowest) = request.iter().filter_map(|(resource, _)| self.get(&resource)).min() else {
            return dominant_share(usage, request, capacity);
        };
        // This is the only rounding in a dominant share. It is the same for all siblings, so it cannot change
        // their order.
        scaled(usage, request, capacity, |resource| match self.get(resource) {
            Some(own) if own == lowest => FULL,
            Some(own) => (lowest.as_f64() / own.as_f64() * FULL as f64) as u64,
            None => 0,
        })
    }
}

/// The highest ratio of usage to capacity among the resources in `request`.
/// Queues are compared by this divided by their weights.
pub(crate) fn dominant_share(usage: &Resources, request: &Resources, capacity: &Resources) -> Ratio {
    scaled(usage, request, capacity, |_| FULL)
}

fn scaled(
    usage: &Resources,
    request: &Resources,
    pool: &Resources,
    scale: impl Fn(&Resource) -> u64,
) -> Ratio {
    let part = |(resource, _): (Resource, u64)| {
        Ratio::new(u128::from(usage.get(&resource)) * u128::from(scale(&resource)), pool.get(&resource))
    };
    request.iter().map(part).max().unwrap_or(Ratio::ZERO)
}

/// Whether two capacities put any two usages in the same order, because one is a multiple of the other.
pub(crate) fn are_proportional(a: &Resources, b: &Resources) -> bool {
    let ratios = || a.iter().map(|(resource, amount)| Ratio::new(amount, b.get(&resource)));
    a.names_the_same_as(b) && ratios().min() == ratios().max()
}

/// Usage over guarantee in the dominant resource. Returns `None` unless a task of size `request` fits within
/// the guarantee.
pub(crate) fn guarantee_used(
    guarantee: &Limit,
    usage: &Resources,
    request: &Resources,
    capacity: &Resources,
) -> Option<Ratio> {
    let parts = guarantee.binding(request).map(|(resource, limit, _)| {
        (Ratio::new(usage.get(resource), capacity.get(resource)), Ratio::new(usage.get(resource), limit))
    });
    parts.max().map(|(_, used)| used).filter(|_| guarantee.admits(usage, request) > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resources(text: &str) -> Resources {
        text.parse().unwrap()
    }

    #[test]
    fn ratios_that_floats_would_confuse_stay_apart() {
        let big = u128::MAX / 3;
        assert!(Ratio::new(big - 1, big) < Ratio::new(big, big + 1));
        assert_eq!(Ratio::new(big, big * 3), Ratio::new(1u8, 3u8));
    }

    #[test]
    fn a_parent_is_not_charged_for_an_uncontended_resource() {
        let pool = resources("cpu=100,memory=100");
        let usage = resources("cpu=20,memory=90");
        let request = resources("cpu=1,memory=1");
        let fifth = dominant_share(&resources("cpu=20"), &request, &pool);
        let only_cpu_is_contended = Contention(vec![(Resource::Cpu, Ratio::new(1u8, 2u8))]);
        assert_eq!(only_cpu_is_contended.parent_share(&usage, &request, &pool), fifth);
        assert!(Contention::default().parent_share(&usage, &request, &pool) > fifth);
    }
}

//! Load, which says who goes first. It is compared in integers, so ties are true ties and the order is total.

use std::cmp::Ordering;

use allot_model::{Resource, Resources, Weight};

use crate::bounds::Limit;

/// A fraction whose denominator is never zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ratio {
    over: u128,
    under: u128,
}

impl Ratio {
    pub(crate) const ZERO: Self = Self { over: 0, under: 1 };

    pub(crate) fn new(over: impl Into<u128>, under: impl Into<u128>) -> Self {
        Self { over: over.into(), under: under.into().max(1) }
    }

    /// The product, rounded down. The numerator must fit in 64 bits.
    pub(crate) fn times(self, factor: u64) -> u64 {
        (self.over.saturating_mul(factor.into()) / self.under).try_into().unwrap_or(u64::MAX)
    }

    pub(crate) fn divided_by(self, divisor: u64) -> Self {
        Self::new(self.over, self.under.saturating_mul(divisor.into()))
    }

    fn as_f64(self) -> f64 {
        self.over as f64 / self.under as f64
    }
}

impl Ord for Ratio {
    fn cmp(&self, other: &Self) -> Ordering {
        let product = |a: u128, b: u128| {
            let (low, high) = a.carrying_mul(b, 0);
            (high, low)
        };
        product(self.over, other.under).cmp(&product(other.over, self.under))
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

/// How hard one parent's children contest each resource: the part of the pool that a unit of weight
/// gets. A resource of which all have enough is left out.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Level(pub(crate) Vec<(Resource, Ratio)>);

/// The scale of a resource that counts in full.
const FULL: u64 = 1 << 52;

impl Level {
    fn get(&self, resource: &Resource) -> Option<Ratio> {
        self.0.iter().find(|(contested, _)| contested == resource).map(|(_, level)| *level)
    }

    /// The load of a parent queue at this level. Each resource counts less the less it is contested,
    /// so that using what others do not want starves none of the parent's children.
    pub(crate) fn load(
        &self,
        usage: &Resources,
        request: &Resources,
        capacity: &Resources,
        weight: Weight,
    ) -> Ratio {
        let Some(lowest) = request.iter().filter_map(|(resource, _)| self.get(&resource)).min() else {
            return load(usage, request, capacity, weight);
        };
        // The one rounding in a load. Siblings share it, so it cannot unsettle their order.
        scaled_load(usage, request, capacity, weight, |resource| match self.get(resource) {
            Some(own) if own == lowest => FULL,
            Some(own) => (lowest.as_f64() / own.as_f64() * FULL as f64) as u64,
            None => 0,
        })
    }
}

/// The highest usage over capacity among the resources that a task asks for, divided by weight.
pub(crate) fn load(usage: &Resources, request: &Resources, capacity: &Resources, weight: Weight) -> Ratio {
    scaled_load(usage, request, capacity, weight, |_| FULL)
}

fn scaled_load(
    usage: &Resources,
    request: &Resources,
    capacity: &Resources,
    weight: Weight,
    scale: impl Fn(&Resource) -> u64,
) -> Ratio {
    let part = |(resource, _): (Resource, u64)| {
        Ratio::new(u128::from(usage.get(&resource)) * u128::from(scale(&resource)), capacity.get(&resource))
    };
    request.iter().map(part).max().unwrap_or(Ratio::ZERO).divided_by(weight.0.max(1))
}

/// Usage over guarantee in the dominant resource, if a task of size `request` is within the guarantee.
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
    fn a_parent_is_not_charged_for_what_nobody_lacks() {
        let pool = resources("cpu=100,memory=100");
        let usage = resources("cpu=20,memory=90");
        let request = resources("cpu=1,memory=1");
        let fifth = load(&resources("cpu=20"), &request, &pool, Weight::ONE);
        let only_cpu_is_contested = Level(vec![(Resource::Cpu, Ratio::new(1u8, 2u8))]);
        assert_eq!(only_cpu_is_contested.load(&usage, &request, &pool, Weight::ONE), fifth);
        assert!(Level::default().load(&usage, &request, &pool, Weight::ONE) > fifth);
    }
}

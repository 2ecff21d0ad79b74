//! The amounts that budgets count, and what a task is charged.

use std::iter::Sum;
use std::ops::{Add, Mul, Sub};
use std::time::Duration;

use allot_model::{Budget, BudgetUnit, GroupSpec, Resource, Resources, Weight};
use serde::{Deserialize, Serialize};

use crate::State;
use crate::constants::HOUR;

/// One core, one GPU and a cost of one an hour, in the units of a rate.
const UNITS: [u128; 3] = [1000, 1000, 1_000_000_000];

/// CPU, GPUs and cost, in the order of [`BudgetUnit::ALL`]. It is either a rate, or a rate times milliseconds.
///
/// The arithmetic wraps, so that subtracting always undoes adding, and no input can make it panic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Spend(pub(super) [u128; 3]);

impl Spend {
    pub(super) const ZERO: Self = Self([0; 3]);

    pub(crate) fn rate(request: &Resources, cost_rate: u64) -> Self {
        Self([request.get(&Resource::Cpu), request.get(&Resource::Gpu), cost_rate].map(u128::from))
    }

    /// `cost` is in millionths times milliseconds, as in a reading of usage.
    pub(crate) fn of_reading(cpu: u128, gpu: u128, cost: u128) -> Self {
        Self([cpu, gpu, cost.saturating_mul(UNITS[2] / u128::from(Weight::ONE.0))])
    }

    /// A unit that the budget does not limit has the largest amount.
    pub(super) fn limit_of(budget: &Budget) -> Self {
        let mut limits = [u128::MAX; 3];
        for (unit, amount) in budget.limits() {
            limits[unit as usize] = u128::from(amount.0) * one(unit) / u128::from(Weight::ONE.0);
        }
        Self(limits)
    }

    /// The amount in hours, or in cost.
    pub(super) fn in_unit(self, unit: BudgetUnit) -> f64 {
        self.0[unit as usize] as f64 / one(unit) as f64
    }

    pub(super) fn zip(self, other: Self, combine: impl Fn(u128, u128) -> u128) -> Self {
        Self(std::array::from_fn(|at| combine(self.0[at], other.0[at])))
    }
}

fn one(unit: BudgetUnit) -> u128 {
    UNITS[unit as usize] * u128::from(HOUR)
}

impl Add for Spend {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u128::wrapping_add)
    }
}

impl Sub for Spend {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u128::wrapping_sub)
    }
}

impl Mul<u64> for Spend {
    type Output = Self;

    fn mul(self, factor: u64) -> Self {
        Self(self.0.map(|amount| amount.wrapping_mul(factor.into())))
    }
}

/// What starting some tasks takes from a budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge {
    /// All that the tasks with a time limit may use.
    pub(crate) committed: Spend,
    /// The rate of the tasks with none.
    pub(super) unlimited: Spend,
}

impl Charge {
    pub(crate) fn new(rate: Spend, time_limit: Option<Duration>) -> Self {
        match time_limit {
            Some(limit) => {
                let millis = limit.as_millis().try_into().unwrap_or(u64::MAX);
                Self { committed: rate * millis, unlimited: Spend::ZERO }
            }
            None => Self { committed: Spend::ZERO, unlimited: rate },
        }
    }

    pub fn times(self, count: u32) -> Self {
        Self { committed: self.committed * count.into(), unlimited: self.unlimited * count.into() }
    }

    /// What the start takes from [`Balance::left`](crate::Balance::left) at once.
    pub fn amounts(self) -> [u128; 3] {
        self.committed.0
    }

    /// What must be left for the start. A task with no time limit needs only that something is.
    pub fn needs(self) -> [u128; 3] {
        self.committed.zip(self.unlimited, |committed, rate| committed.saturating_add((rate > 0).into())).0
    }
}

impl Add for Charge {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { committed: self.committed + other.committed, unlimited: self.unlimited + other.unlimited }
    }
}

impl Sum for Charge {
    fn sum<I: Iterator<Item = Self>>(charges: I) -> Self {
        charges.fold(Self::default(), Add::add)
    }
}

impl State {
    /// The charge for one task of the group, on a node of the pool that has the capacity `node`. With None, it is the
    /// lowest charge on any of the pool's nodes.
    pub fn charge(&self, group: &GroupSpec, pool: &str, node: Option<&Resources>) -> Charge {
        let rate_on = |node: &Resources| self.cost_rate(&group.request, pool, node);
        let lowest = || {
            let nodes = self.nodes.all().values().filter(|node| *node.spec.pool == *pool);
            let sizes = nodes.map(|node| &node.spec.capacity).filter(|size| group.request.fits_in(size));
            sizes.map(rate_on).min().unwrap_or_else(|| rate_on(&Resources::ZERO))
        };
        Charge::new(Spend::rate(&group.request, node.map_or_else(lowest, rate_on)), group.time_limit)
    }

    /// What a task costs an hour, in billionths. As in the report of usage, that is the pool's cost times the largest
    /// fraction that the task takes of any resource of the pool's `node`, or else of its own node.
    pub(crate) fn cost_rate(&self, request: &Resources, pool: &str, node: &Resources) -> u64 {
        let Some(pool) = self.queues.rules().pools.get(pool).filter(|pool| pool.cost.0 > 0) else { return 0 };
        let node = pool.scaling.as_ref().map_or(node, |scaling| &scaling.node.resources);
        let whole = u128::from(pool.cost.0) * (UNITS[2] / u128::from(Weight::ONE.0));
        let cost_of = |(resource, amount): (Resource, u64)| {
            whole.saturating_mul(amount.into()).checked_div(node.get(&resource).into())
        };
        request.iter().filter_map(cost_of).max().unwrap_or(0).try_into().unwrap_or(u64::MAX)
    }
}

//! What each queue and user has used: past usage, for the order of service, and spending, for budgets.
//!
//! A *meter* runs for each user, leaf and pool that has tasks, so an attempt costs two changes of rate however long it
//! runs. The first entry of each minute takes a *step*, which moves the meters' readings into *records*. A step is
//! exact after a gap of any length, so no entry is ever written for its sake.
//!
//! Records are kept by a queue's path, and whether or not it has a budget. So a queue that is removed and created
//! again keeps its past, and a new budget counts what was spent earlier in its period.
//!
//! All of this begins at cluster version 2.

mod budgets;
mod meters;
mod past_usage;
mod records;
mod spend;
mod views;

use std::ops::Range;

use allot_model::{BudgetPeriod, Timestamp};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::State;
use crate::constants::MINUTE;
pub use budgets::{Balance, BudgetId};
pub use past_usage::PastUsage;
pub use spend::Charge;
pub(crate) use spend::Spend;

/// A day, a week and a month in wall-clock time, in the order of [`BudgetPeriod::ALL`].
type Periods = [Range<Timestamp>; 3];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Metering {
    /// The log time of the last step.
    stepped_at: Timestamp,
    /// The periods that the last step was in.
    periods: Periods,
    meters: meters::Meters,
    records: records::Records,
    /// Whether any queue or template had a budget when the queue file was applied.
    has_budgets: bool,
    /// Only budgets with a running or nominated task, or with usage since the last step, have sums.
    #[serde(skip)]
    sums: OrdMap<BudgetId, budgets::Sums>,
}

fn periods_around(time: Timestamp) -> Periods {
    std::array::from_fn(|at| BudgetPeriod::ALL[at].around(time))
}

impl State {
    /// The log time of the last step. Past usage includes everything up to then.
    pub fn usage_stepped_at(&self) -> Timestamp {
        self.metering.stepped_at
    }

    /// Call this whenever the time has advanced from log time `previous`, before anything else changes.
    pub(crate) fn step_usage(&mut self, previous: Timestamp) {
        let Metering { stepped_at, periods: [today, ..], .. } = &self.metering;
        let is_new_day = !today.contains(&self.stamp);
        if self.version() < 2 || !is_new_day && self.clock.0 / MINUTE == stepped_at.0 / MINUTE {
            return;
        }
        let periods = if is_new_day { periods_around(self.stamp) } else { self.metering.periods.clone() };
        let readings = self.metering.meters.read(previous, self.clock);
        self.record(readings, previous, &periods);
        if is_new_day {
            self.tidy_records(&periods);
        }
        self.metering.periods = periods;
        self.metering.stepped_at = self.clock;
        self.metering.restart_sums(self.clock);
    }

    /// Call this once, when the cluster version rises to 2 and the meters of version 1 have stopped.
    pub(crate) fn start_metering(&mut self) {
        self.metering.stepped_at = self.clock;
        self.metering.periods = periods_around(self.stamp);
        self.record_spending_of_version_1();
        self.restart_meters();
    }

    pub(crate) fn rebuild_metering_indexes(&mut self) {
        self.metering.records.rebuild_indexes();
        self.rebuild_budget_sums();
    }

    /// Call this after a queue file has been applied.
    pub(crate) fn reconfigure_metering(&mut self, has_new_pools: bool) {
        if self.version() < 2 {
            return;
        }
        self.metering.has_budgets = self.queues.all().values().any(|queue| queue.sets_a_budget());
        if has_new_pools {
            self.restart_meters();
        }
        self.rebuild_budget_sums();
    }
}

//! What was spent against each budget, period by period. The state remembers only the present period.

use std::collections::BTreeMap;

use allot_model::{BudgetPeriod, Name, QueuePath, Timestamp};
use allot_state::State;

use super::elapsed;
use crate::{BudgetReport, Spending};

/// The reports of each queue by user. There are several if a budget has several amounts, or was changed.
#[derive(Default)]
pub(super) struct Budgets(BTreeMap<QueuePath, BTreeMap<Option<Name>, Vec<BudgetReport>>>);

impl Budgets {
    /// Reads the budgets in the last millisecond of each day that ends by `time`. No task may start or end before then.
    pub(super) fn read_periods_ending_by(&mut self, state: &State, time: Timestamp) {
        let midnight_after = |time: Timestamp| BudgetPeriod::Day.around(time).end;
        let mut midnight = midnight_after(state.clock());
        while state.has_budgets() && midnight <= time {
            self.read(state, Timestamp(midnight.0 - 1));
            midnight = midnight_after(midnight);
        }
    }

    pub(super) fn read(&mut self, state: &State, time: Timestamp) {
        for queue in state.queues().all().values().filter(|queue| queue.settings.has_budget()) {
            let by_user = self.0.entry(queue.path.clone()).or_default();
            let views = state.budget_views(queue.id, time).into_iter();
            for view in views.filter(|view| view.per_user == view.user.is_some()) {
                let reports = by_user.entry(view.user.clone()).or_default();
                for amount in view.amounts {
                    let (user, unit, limit, period) =
                        (view.user.clone(), amount.unit, amount.limit, view.period);
                    let known =
                        reports.iter().position(|it| (it.unit, it.limit, it.period) == (unit, limit, period));
                    let at = known.unwrap_or_else(|| {
                        reports.push(BudgetReport { user, unit, limit, period, periods: Vec::new() });
                        reports.len() - 1
                    });
                    let spending = Spending { spent: amount.spent, renews: elapsed(view.renews_at) };
                    reports[at].periods.pop_if(|last| last.renews == spending.renews);
                    reports[at].periods.extend((spending.spent > 0.0).then_some(spending));
                }
            }
        }
    }

    pub(super) fn take(&mut self, queue: &QueuePath) -> Vec<BudgetReport> {
        self.0.remove(queue).unwrap_or_default().into_values().flatten().collect()
    }
}

//! Budgets and past usage, as clients see them. Each `now` is a log time.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use allot_model::{BudgetAmount, BudgetUnit, BudgetView, Name, QueueId, Reason, Timestamp, UserUsageView};

use super::{Balance, BudgetId, Charge, PastUsage, Spend};
use crate::{Job, State};

/// How many users a queue's view lists.
const USERS_SHOWN: usize = 100;

impl Balance {
    fn amount(&self, unit: BudgetUnit) -> BudgetAmount {
        let [limit, spent, committed, left] =
            [Spend::limit_of(&self.budget), self.spent, self.committed, Spend(self.left)]
                .map(|it| it.in_unit(unit));
        BudgetAmount { unit, limit, spent, committed, left }
    }
}

impl State {
    /// The queue's `budget` or, with a user, its `user_budget`.
    pub fn budget_view(&self, queue: QueueId, user: Option<&Name>, now: Timestamp) -> Option<BudgetView> {
        let balance = self.balance(&BudgetId { queue, user: user.cloned() }, now)?;
        Some(BudgetView {
            per_user: user.is_some(),
            user: user.cloned(),
            period: balance.budget.period,
            renews_at: self.stamp_at(balance.renews),
            amounts: balance.budget.limits().map(|(unit, _)| balance.amount(unit)).collect(),
        })
    }

    /// The queue's budget, then its `user_budget` as it is for a new user, and then for the users who have least left.
    pub fn budget_views(&self, queue: QueueId, now: Timestamp) -> Vec<BudgetView> {
        let mut views = Vec::from_iter(self.budget_view(queue, None, now));
        // No user has an empty name.
        let unspent = self.budget_view(queue, Some(&Name::default()), now);
        let Some((unspent, own)) = unspent.zip(self.queues.get(queue)) else { return views };
        let users = self.metering.records.users_below(&own.path).map(|(user, _)| user);
        let users = BTreeSet::from_iter(users.chain(self.metering.active_users(queue)));
        let spenders = users.into_iter().filter_map(|user| self.budget_view(queue, Some(user), now));
        let mut spenders = Vec::from_iter(spenders.filter(|view| view.amounts != unspent.amounts));
        let least_left =
            |view: &BudgetView| view.amounts.iter().map(|it| it.left / it.limit).fold(1.0, f64::min);
        spenders.sort_by(|a, b| least_left(a).total_cmp(&least_left(b)));
        spenders.truncate(USERS_SHOWN);
        views.push(BudgetView { user: None, ..unspent });
        views.extend(spenders);
        views
    }

    /// The users of a leaf who have the most past usage, most first.
    pub fn user_usage_views(&self, leaf: QueueId, now: Timestamp) -> Vec<UserUsageView> {
        let Some(queue) = self.queues.get(leaf).filter(|queue| queue.leaf) else { return Vec::new() };
        let mut figures = Vec::new();
        for (user, record) in self.metering.records.users_below(&queue.path) {
            let usage = |(pool, figure): &(Name, _)| {
                (PastUsage::new(*figure, &self.queues, leaf), user, pool.clone())
            };
            figures.extend(record.figures.iter().map(usage).filter(|(usage, ..)| usage.at(now) > 0));
        }
        figures.sort_by_cached_key(|(usage, ..)| Reverse(usage.at(now)));
        let view = |(usage, user, pool): (PastUsage, &Name, Name)| UserUsageView {
            user: user.clone(),
            pool,
            past_usage: usage.fraction(now),
        };
        figures.into_iter().take(USERS_SHOWN).map(view).collect()
    }

    /// Why the job's budgets do not cover `charge`, if they do not. Of several, it names the one that stops it longest.
    pub fn over_budget(&self, job: &Job, charge: Charge, now: Timestamp) -> Option<Reason> {
        let needs = charge.needs();
        let never_covers = |balance: &Balance| {
            Balance { left: Spend::limit_of(&balance.budget).0, ..*balance }.short_of(needs)
        };
        let (id, balance) = self
            .short_budgets(job, needs, now)
            .min_by_key(|(_, balance)| Reverse((never_covers(balance).is_some(), balance.renews)))?;
        let unit = BudgetUnit::ALL[never_covers(&balance).or(balance.short_of(needs))?];
        Some(Reason::OverBudget {
            queue: self.queues.get(id.queue)?.path.clone(),
            user: id.user,
            period: balance.budget.period,
            amount: balance.amount(unit),
            needed: charge.committed.in_unit(unit),
            renews_at: self.stamp_at(balance.renews),
        })
    }
}

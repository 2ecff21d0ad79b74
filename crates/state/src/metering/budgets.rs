//! What is left of each budget, and whether a start fits it.
//!
//! A budget has lost what was spent in its period, and what is *committed*: the rest of the time limits of its running
//! tasks, and the whole of those of its nominated tasks.

use allot_model::{Budget, Name, QueueId, Timestamp};
use imbl::OrdMap;

use super::{Charge, Metering, Spend};
use crate::{Job, Nomination, Queue, Queues, Stale, State, TaskPlacement};

/// A queue's `budget` or, with a user, that user's part in its `user_budget`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BudgetId {
    pub queue: QueueId,
    pub user: Option<Name>,
}

/// A budget at one time. Amounts are in the order of [`allot_model::BudgetUnit::ALL`], and on the scale of [`Charge`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Balance {
    /// A unit that the budget does not limit has `u128::MAX`.
    pub left: [u128; 3],
    /// What is lost each millisecond to tasks that have no time limit, or are past it.
    pub drain: [u128; 3],
    /// The log time at which the next period begins.
    pub renews: Timestamp,
    /// `drain` holds until this log time, which is the renewal or the next deadline of a running task.
    pub steady_until: Timestamp,
    pub(super) budget: Budget,
    pub(super) spent: Spend,
    pub(super) committed: Spend,
}

impl Balance {
    /// The position of the first unit of which less is left than `needs`.
    pub(super) fn short_of(&self, needs: [u128; 3]) -> Option<usize> {
        (0..needs.len()).find(|at| self.left[*at] < needs[*at])
    }
}

/// Some tasks start, or one ends.
#[derive(Clone, Copy)]
pub(super) enum Change {
    Add(u32),
    Remove,
}

impl Change {
    /// What to add to a sum, for tasks that each have `amount`.
    pub(super) fn of(self, amount: Spend) -> Spend {
        match self {
            Self::Add(count) => amount * count.into(),
            Self::Remove => Spend::ZERO - amount,
        }
    }
}

/// Sums over the tasks that one budget counts. Each is linear in time, so a balance does not visit the tasks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Sums {
    rate: Spend,
    /// What has been spent since the last step is this, plus `rate` times the log time.
    offset: Spend,
    /// The rate of the tasks that have a time limit, and the sum of each one's rate times its deadline.
    limited_rate: Spend,
    limited_offset: Spend,
    /// The same tasks' rates by deadline. A task can outlast its deadline by its grace period.
    deadlines: OrdMap<Timestamp, Spend>,
    nominated: Spend,
}

impl Sums {
    pub(super) fn change_rate(&mut self, by: Spend, clock: Timestamp) {
        self.rate = self.rate + by;
        self.offset = self.offset - by * clock.0;
    }

    /// Commits `rate` until the deadline, if there is one.
    pub(super) fn commit(&mut self, rate: Spend, deadline: Option<Timestamp>) {
        let Some(deadline) = deadline else { return };
        self.limited_rate = self.limited_rate + rate;
        self.limited_offset = self.limited_offset + rate * deadline.0;
        let sum = self.deadlines.remove(&deadline).unwrap_or_default() + rate;
        if sum != Spend::ZERO {
            self.deadlines.insert(deadline, sum);
        }
    }

    /// What is committed at log time `now`, and the rate of the tasks that it does not cover.
    fn committed(&self, now: Timestamp) -> (Spend, Spend) {
        let (mut rate, mut offset) = (self.limited_rate, self.limited_offset);
        for (deadline, overdue) in self.deadlines.range(..=now) {
            (rate, offset) = (rate - *overdue, offset - *overdue * deadline.0);
        }
        (offset - rate * now.0 + self.nominated, self.rate - rate)
    }
}

impl Queue {
    /// Whether the queue or its template has a budget.
    pub(super) fn sets_a_budget(&self) -> bool {
        self.settings.has_budget() || self.template.as_ref().is_some_and(|it| it.settings.has_budget())
    }

    fn budgets_of(&self, user: &Name) -> impl Iterator<Item = BudgetId> + use<> {
        let own = self.settings.budget.map(|_| BudgetId { queue: self.id, user: None });
        let users = self.settings.user_budget.map(|_| BudgetId { queue: self.id, user: Some(user.clone()) });
        own.into_iter().chain(users)
    }
}

impl Queues {
    /// Every budget that counts the user's tasks in `leaf`, from the leaf up.
    pub fn budgets_of(&self, leaf: QueueId, user: &Name) -> impl Iterator<Item = BudgetId> {
        self.ancestors(leaf).flat_map(move |queue| queue.budgets_of(user))
    }
}

impl Metering {
    pub(super) fn update_sums(&mut self, queues: &Queues, job: &Job, change: impl Fn(&mut Sums)) {
        if self.has_budgets {
            queues.budgets_of(job.queue, &job.user).for_each(|id| self.update(id, &change));
        }
    }

    /// Sums that become zero are removed, so that rebuilt sums equal those that were kept up to date.
    fn update(&mut self, id: BudgetId, change: impl Fn(&mut Sums)) {
        let sums = self.sums.entry(id.clone()).or_default();
        change(sums);
        if *sums == Sums::default() {
            self.sums.remove(&id);
        }
    }

    /// Call this after a step, which has moved what was spent into the records.
    pub(super) fn restart_sums(&mut self, clock: Timestamp) {
        for id in self.sums.clone().keys() {
            self.update(id.clone(), |sums| sums.offset = Spend::ZERO - sums.rate * clock.0);
        }
    }

    /// Call this after a queue has been removed.
    pub(crate) fn forget_removed(&mut self, queues: &Queues) {
        for id in self.sums.clone().keys().filter(|id| queues.get(id.queue).is_none()) {
            self.sums.remove(id);
        }
    }

    /// The users who have used something of the queue's `user_budget` since the last step, or are about to.
    pub(super) fn active_users(&self, queue: QueueId) -> impl Iterator<Item = &Name> {
        let ids = self.sums.range(BudgetId { queue, user: None }..).map(|(id, _)| id);
        ids.take_while(move |id| id.queue == queue).filter_map(|id| id.user.as_ref())
    }
}

impl State {
    /// If this is false, no queue has a budget.
    pub fn has_budgets(&self) -> bool {
        self.metering.has_budgets
    }

    /// The budget at log time `now`, if no task starts or ends before then. Returns None if there is no such budget.
    pub fn balance(&self, id: &BudgetId, now: Timestamp) -> Option<Balance> {
        let queue = self.queues.get(id.queue)?;
        let budget = if id.user.is_some() { queue.settings.user_budget } else { queue.settings.budget }?;
        let Metering { periods, records, sums, .. } = &self.metering;
        let none = Sums::default();
        let sums = sums.get(id).unwrap_or(&none);
        let now = now.max(self.clock);
        let ahead = now.since(self.clock);
        let stamp = self.stamp + ahead;
        let (spent, end) = match periods[budget.period as usize].end {
            end if stamp < end => {
                let recorded = records.spent(&queue.path, id.user.as_ref(), budget.period, periods);
                (recorded + sums.offset + sums.rate * now.0, end)
            }
            _ => {
                let period = budget.period.around(stamp);
                (sums.rate * (now.0 - self.clock.0).min(stamp.0 - period.start.0), period.end)
            }
        };
        let (committed, drain) = sums.committed(now);
        let left = Spend::limit_of(&budget).zip(spent + committed, |limit, used| {
            if limit == u128::MAX { limit } else { limit.saturating_sub(used) }
        });
        let renews = now + end.since(stamp);
        let next_deadline = sums.deadlines.get_next(&Timestamp(now.0.saturating_add(1)));
        let steady_until = next_deadline.map_or(renews, |(deadline, _)| renews.min(*deadline));
        Some(Balance { left: left.0, drain: drain.0, renews, steady_until, budget, spent, committed })
    }

    /// The budgets of the job of which less is left than `needs` at log time `now`.
    pub(super) fn short_budgets(
        &self,
        job: &Job,
        needs: [u128; 3],
        now: Timestamp,
    ) -> impl Iterator<Item = (BudgetId, Balance)> {
        let ids = self.queues.budgets_of(job.queue, &job.user).filter(move |_| needs != [0; 3]);
        ids.filter_map(move |id| {
            let balance = self.balance(&id, now).filter(|balance| balance.short_of(needs).is_some())?;
            Some((id, balance))
        })
    }

    /// Checks a single placement, or all those of a gang. One that uses a nomination was checked with that.
    ///
    /// A task with no time limit is checked against the state `before` the whole decision, so that the order of the
    /// decision's parts does not matter.
    pub(crate) fn check_budgets(&self, placements: &[TaskPlacement], before: &Self) -> Result<(), Stale> {
        let job =
            placements.first().filter(|_| self.has_budgets()).and_then(|first| self.jobs.get(first.job));
        let Some(job) = job else { return Ok(()) };
        let charge_for = |placement: &TaskPlacement| {
            let group =
                job.spec.groups.get(placement.group as usize).filter(|_| placement.nomination.is_none())?;
            let node = &self.nodes.get(placement.node)?.spec;
            Some(self.charge(group, &node.pool, Some(&node.capacity)).times(placement.count))
        };
        let charge: Charge = placements.iter().filter_map(charge_for).sum();
        let unlimited = Charge { committed: Spend::ZERO, ..charge };
        let mut short = self.short_budgets(job, charge.amounts(), self.clock).chain(before.short_budgets(
            job,
            unlimited.needs(),
            self.clock,
        ));
        short.next().map_or(Ok(()), |(id, _)| Err(Stale::OverBudget(id.queue)))
    }

    /// Commits what a nominated task may use, or withdraws that.
    pub(crate) fn commit_nomination(&mut self, nomination: &Nomination, is_added: bool) {
        let amount = if is_added { Change::Add(1) } else { Change::Remove }.of(nomination.committed);
        if let Some(job) = self.jobs.get(nomination.job) {
            self.metering.update_sums(&self.queues, job, |sums| sums.nominated = sums.nominated + amount);
        }
    }

    /// Moves the deadlines of the live attempts of `old`, whose job may since have been given other time limits. An
    /// error names the queue whose budget does not cover an extension, and leaves the deadlines half moved.
    pub(crate) fn recommit(&mut self, old: &Job, before: &Self) -> Result<(), QueueId> {
        let Some(job) = self.jobs.get(old.id).filter(|_| self.metering.has_budgets) else { return Ok(()) };
        let mut extension = Spend::ZERO;
        for (at, (from, to)) in (0..).zip(old.spec.groups.iter().zip(&job.spec.groups)) {
            for (_, attempt) in old.attempts_in(at..at + 1).take_while(|_| from.time_limit != to.time_limit) {
                let rate = Spend::rate(&from.request, attempt.cost_rate);
                let (from, to) = (attempt.deadline(from), attempt.deadline(to));
                self.metering.update_sums(&self.queues, job, |sums| {
                    sums.commit(Change::Remove.of(rate), from);
                    sums.commit(rate, to);
                });
                // A task that had no limit had nothing committed, so all the rest of its first limit must fit.
                let covered = from.unwrap_or(self.clock).max(self.clock);
                extension = extension + rate * to.map_or(0, |to| to.0.saturating_sub(covered.0));
            }
        }
        before.short_budgets(old, extension.0, self.clock).next().map_or(Ok(()), |(id, _)| Err(id.queue))
    }

    pub(super) fn rebuild_budget_sums(&mut self) {
        self.metering.sums = OrdMap::new();
        if !self.metering.has_budgets {
            return;
        }
        for (lineage, user, meter) in self.metering.meters.clone().all() {
            let queues = lineage.iter().filter_map(|(id, _)| self.queues.get(*id));
            for id in queues.flat_map(|queue| queue.budgets_of(user)) {
                self.metering.update(id, |sums| {
                    sums.offset = sums.offset + meter.spent;
                    sums.change_rate(meter.rate, meter.until);
                });
            }
        }
        for job in self.jobs.live() {
            for (id, attempt) in job.live_attempts() {
                let spec = &job.spec.groups[id.task.group as usize];
                let rate = Spend::rate(&spec.request, attempt.cost_rate);
                self.metering
                    .update_sums(&self.queues, job, |sums| sums.commit(rate, attempt.deadline(spec)));
            }
        }
        for node in self.nodes.all().clone().values() {
            node.nominations.iter().for_each(|nomination| self.commit_nomination(nomination, true));
        }
    }
}

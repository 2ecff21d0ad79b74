//! The records, which have each account's past usage and what it has spent in the present periods.

use std::sync::Arc;

use allot_model::{BudgetPeriod, Name, QueuePath, Timestamp};
use imbl::ordmap::DiffItem;
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use super::meters::Reading;
use super::past_usage::Figure;
use super::{PastUsage, Periods, Spend};
use crate::constants::USAGE_RECORDS_KEPT;
use crate::{Queues, State};

/// A user in a leaf, or a whole queue. One user's records in a subtree are adjacent.
type Key = (Option<Name>, QueuePath);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Record {
    /// The wall-clock time whose day, week and month `spent` is for.
    charged_at: Timestamp,
    spent: [Spend; 3],
    /// The past usage in each pool.
    pub(super) figures: Vec<(Name, Figure)>,
}

impl Record {
    pub(super) fn figure(&self, pool: &str) -> Option<Figure> {
        self.figures.iter().find(|(name, _)| **name == *pool).map(|(_, figure)| *figure)
    }

    fn spent_in(&self, periods: &Periods) -> [Spend; 3] {
        std::array::from_fn(
            |at| if self.charged_at >= periods[at].start { self.spent[at] } else { Spend::ZERO },
        )
    }

    /// Adds an amount for each of the periods, which `now` must be in.
    fn spend(&mut self, periods: &Periods, now: Timestamp, amount: impl Fn(usize) -> Spend) {
        let earlier = self.spent_in(periods);
        self.spent = std::array::from_fn(|at| earlier[at] + amount(at));
        self.charged_at = now;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Records {
    all: OrdMap<Key, Arc<Record>>,
    /// The keys of the users' records, in order of leaf.
    #[serde(skip)]
    by_leaf: OrdSet<(QueuePath, Name)>,
}

impl Records {
    pub(super) fn get(&self, queue: &QueuePath, user: Option<&Name>) -> Option<&Record> {
        self.all.get(&(user.cloned(), queue.clone())).map(Arc::as_ref)
    }

    /// The users' records in the queue's subtree.
    pub(super) fn users_below(&self, queue: &QueuePath) -> impl Iterator<Item = (&Name, &Record)> {
        let keys = self.by_leaf.range((queue.clone(), Name::default())..);
        let keys = keys.take_while(move |(leaf, _)| leaf == queue || leaf.is_below(queue));
        keys.filter_map(|(leaf, user)| Some((user, self.get(leaf, Some(user))?)))
    }

    /// What the queue's subtree, or one user in it, has spent in a period up to the last step.
    pub(super) fn spent(
        &self,
        queue: &QueuePath,
        user: Option<&Name>,
        period: BudgetPeriod,
        periods: &Periods,
    ) -> Spend {
        let counts = |(own, path): &Key| {
            own.as_ref() == user && (path == queue || user.is_some() && path.is_below(queue))
        };
        let records = self.all.range((user.cloned(), queue.clone())..).take_while(|(key, _)| counts(key));
        records.fold(Spend::ZERO, |sum, (_, record)| sum + record.spent_in(periods)[period as usize])
    }

    pub(super) fn changed_since<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = &'a Key> {
        let changes = (!self.all.ptr_eq(&old.all)).then(|| old.all.diff(&self.all)).into_iter().flatten();
        changes.map(
            |(DiffItem::Add(key, _) | DiffItem::Remove(key, _) | DiffItem::Update { new: (key, _), .. })| key,
        )
    }

    fn entry(&mut self, key: Key) -> &mut Record {
        Arc::make_mut(self.all.entry(key.clone()).or_insert_with(|| {
            self.by_leaf.extend(leaf_first(&key));
            Arc::default()
        }))
    }

    fn remove(&mut self, key: &Key) {
        self.all.remove(key);
        if let Some(key) = leaf_first(key) {
            self.by_leaf.remove(&key);
        }
    }

    pub(super) fn rebuild_indexes(&mut self) {
        self.by_leaf = self.all.keys().filter_map(leaf_first).collect();
    }

    /// Beyond the limit, drops the records that no budget counts, and then those that have spent least.
    fn limit(&mut self, queues: &Queues, periods: &Periods) {
        if self.all.len() <= USAGE_RECORDS_KEPT {
            return;
        }
        let importance = |((_, path), record): (&Key, &Arc<Record>)| {
            let mut above = std::iter::successors(Some(path.clone()), QueuePath::parent);
            let nearest = above.find_map(|path| queues.at(&path)).map_or(Queues::ROOT, |queue| queue.id);
            let is_counted = queues.ancestors(nearest).any(|queue| queue.sets_a_budget());
            (is_counted, record.spent_in(periods)[BudgetPeriod::Month as usize].0, record.charged_at)
        };
        let mut keys = Vec::from_iter(self.all.iter().map(|entry| (importance(entry), entry.0.clone())));
        keys.sort_unstable();
        // A tenth goes at once, so that this does not happen at every step.
        for (_, key) in keys.iter().take(keys.len() - USAGE_RECORDS_KEPT / 10 * 9) {
            self.remove(key);
        }
    }
}

fn leaf_first((user, leaf): &Key) -> Option<(QueuePath, Name)> {
    Some((leaf.clone(), user.clone()?))
}

impl State {
    /// Adds the readings of a step. They run until log time `until`, which is in the day of the previous step. Their
    /// rates have been constant since.
    pub(super) fn record(&mut self, readings: Vec<Reading>, until: Timestamp, periods: &Periods) {
        let metering = &mut self.metering;
        let constant = self.clock.0.saturating_sub(until.0);
        for Reading { queue, user, pool, parent, meter } in readings {
            let record = metering.records.entry((user, queue));
            record.spend(periods, self.stamp, |at| match periods[at].start > metering.periods[at].start {
                true => meter.rate * constant.min(self.stamp.0 - periods[at].start.0),
                false => meter.spent + meter.rate * constant,
            });
            // The size of an autoscaled pool follows its usage, so its largest size is the measure.
            let size = self.nodes.pools().get(&pool).cloned().unwrap_or_default();
            let size = self.queues.rules().largest(&pool, &size);
            let figure = PastUsage::new(record.figure(&pool).unwrap_or_default(), &self.queues, parent)
                .charged(&meter, &size, [metering.stepped_at, until, self.clock]);
            match record.figures.iter_mut().find(|(name, _)| *name == pool) {
                Some((_, own)) => *own = figure,
                None => record.figures.push((pool, figure)),
            }
        }
        metering.records.limit(&self.queues, periods);
    }

    /// Call this when the day has changed. It drops the records that no longer say anything.
    pub(super) fn tidy_records(&mut self, periods: &Periods) {
        for (key @ (user, path), record) in &self.metering.records.all.clone() {
            if record.charged_at >= periods[BudgetPeriod::Day as usize].end {
                // The time has stepped back. The spending must lapse with the present periods, and not wait for those
                // of the wrong time.
                self.metering.records.entry(key.clone()).charged_at = self.stamp;
            } else if periods.iter().all(|period| record.charged_at < period.start) {
                let parent = if user.is_some() { Some(path.clone()) } else { path.parent() };
                let parent =
                    parent.and_then(|path| self.queues.at(&path)).map_or(Queues::ROOT, |queue| queue.id);
                let is_spent = |(_, figure): &(Name, Figure)| {
                    PastUsage::new(*figure, &self.queues, parent).at(self.clock) == 0
                };
                if record.figures.iter().all(is_spent) {
                    self.metering.records.remove(key);
                }
            }
        }
    }

    /// Takes over what was spent in the present periods at cluster version 1.
    pub(super) fn record_spending_of_version_1(&mut self) {
        let periods = self.metering.periods.clone();
        for usage in self.usage.clone().records(self.clock, &self.queues, &self.nodes) {
            let [start, end] = [usage.start, usage.end].map(|time| self.stamp_at(time).0);
            let inside = periods.each_ref().map(|period| end.saturating_sub(start.max(period.start.0)));
            if inside == [0; 3] {
                continue;
            }
            let amounts = inside.map(|part| usage.reading.spend(part, end - start));
            let leaf = usage.account.queue;
            let queues =
                std::iter::successors(Some(leaf.clone()), QueuePath::parent).map(|path| (None, path));
            for key in queues.chain([(Some(usage.account.user), leaf)]) {
                self.metering.records.entry(key).spend(&periods, self.stamp, |at| amounts[at]);
            }
        }
        self.metering.records.limit(&self.queues, &periods);
    }
}

#[cfg(test)]
mod tests {
    use allot_model::file::QueueFile;

    use super::*;
    use crate::metering::periods_around;

    #[test]
    fn beyond_the_limit_the_records_that_a_budget_counts_stay() {
        let mut queues = Queues::default();
        let file = "[queue.free]\n[queue.paid]\nuser_budget = { cpu_hours = 1, period = 'day' }";
        queues.apply(&QueueFile::parse(file).unwrap().tree, file.into()).unwrap();
        let (free, paid): (QueuePath, QueuePath) = ("free".parse().unwrap(), "paid".parse().unwrap());
        let periods = periods_around(Timestamp(0));
        let mut records = Records::default();
        for user in 0..=USAGE_RECORDS_KEPT as u128 {
            let key = (Some(user.to_string().into()), if user == 0 { paid.clone() } else { free.clone() });
            records.entry(key).spend(&periods, Timestamp(0), |_| Spend([user + 1, 0, 0]));
        }
        records.limit(&queues, &periods);
        assert!(records.all.len() < USAGE_RECORDS_KEPT);
        let has = |queue, user: usize| records.get(queue, Some(&user.to_string().into())).is_some();
        assert_eq!([has(&paid, 0), has(&free, 1), has(&free, USAGE_RECORDS_KEPT)], [true, false, true]);
    }
}

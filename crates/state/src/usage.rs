//! The usage that was recorded at cluster version 1, by user, queue and pool. From version 2 the meters stand
//! still, and usage is recorded in [`crate::History`]. All times are log time.
//!
//! A meter runs for each combination of user, queue and pool that has tasks, and is read once a minute. A
//! task therefore costs two changes of rate, however long it runs. Older readings are merged into longer
//! periods.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::{Labels, Name, QueueId, QueuePath, Resource, Resources, Timestamp, UsageRow, Weight};
use imbl::Vector;
use serde::{Deserialize, Serialize};

use crate::constants::{HOUR, MINUTE, READINGS, TIERS};
use crate::metering::Spend;
use crate::queues::UserAndPool;
use crate::resource_usage::{UsageChange, UsageKind};
use crate::{Account, CompactMap, IdMap, Nodes, Queues, UsageRecord};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct UsageKey {
    user: Name,
    pool: Name,
    queue: QueuePath,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Reading {
    /// Each resource's amount times milliseconds, in the order in which the resources first appeared.
    amounts: Vec<(Resource, u128)>,
    /// Node-milliseconds, times the node's cost in millionths.
    cost: u128,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Meter {
    rate: Resources,
    /// The usage from the end of the last closed period up to `until`.
    reading: Reading,
    until: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Leaf {
    path: QueuePath,
    meters: CompactMap<UserAndPool, Meter>,
}

impl Leaf {
    fn usage_key(&self, (user, pool): &UserAndPool) -> UsageKey {
        UsageKey { user: user.clone(), pool: pool.clone(), queue: self.path.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Period {
    start: u64,
    /// The end of the period's last reading.
    until: u64,
    readings: Arc<BTreeMap<UsageKey, Reading>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct UsageHistory {
    meters: IdMap<QueueId, Arc<Leaf>>,
    /// The start of the minute that the meters are in.
    open_since: u64,
    /// The closed periods of each tier, oldest first.
    tiers: [Vector<Period>; 3],
}

/// For each pool, the cost of one node for an hour, and the size of one node.
type Prices = BTreeMap<Name, (Weight, Resources)>;

impl Reading {
    pub(crate) fn of(request: &Resources, millis: u64) -> Self {
        let amount = |(resource, amount)| (resource, u128::from(amount) * u128::from(millis));
        Self { amounts: request.iter().map(amount).collect(), cost: 0 }
    }

    /// Adds the fraction `part / whole` of another reading.
    pub(crate) fn add_part(&mut self, other: &Self, part: u64, whole: u64) {
        let scale = |amount: u128| match part == whole {
            true => amount,
            false => amount.saturating_mul(part.into()) / u128::from(whole),
        };
        other.amounts.iter().for_each(|(resource, amount)| self.add_amount(resource, scale(*amount)));
        self.cost = self.cost.saturating_add(scale(other.cost));
    }

    fn add_amount(&mut self, resource: &Resource, amount: u128) {
        match self.amounts.iter_mut().find(|(own, _)| own == resource) {
            Some((_, own)) => *own = own.saturating_add(amount),
            None => self.amounts.push((resource.clone(), amount)),
        }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        other.amounts.iter().for_each(|(resource, amount)| self.add_amount(resource, *amount));
        self.cost = self.cost.saturating_add(other.cost);
    }

    /// Sets the cost, from the resource of which the reading used the largest fraction of a node.
    pub(crate) fn priced(self, price: Option<&(Weight, Resources)>) -> Self {
        let Some((cost, node)) = price else { return self };
        let cost_of = |(resource, amount): &(Resource, u128)| {
            amount.saturating_mul(cost.0.into()).checked_div(node.get(resource).into())
        };
        Self { cost: self.amounts.iter().filter_map(cost_of).max().unwrap_or(0), ..self }
    }

    /// The fraction `part / whole` of the reading, as budgets count it.
    pub(crate) fn spend(&self, part: u64, whole: u64) -> Spend {
        let mut scaled = Self::default();
        scaled.add_part(self, part, whole);
        let amount =
            |of: Resource| scaled.amounts.iter().find(|(own, _)| *own == of).map_or(0, |(_, it)| *it);
        Spend::of_reading(amount(Resource::Cpu), amount(Resource::Gpu), scaled.cost)
    }

    pub(crate) fn row(self) -> UsageRow {
        let mut row =
            UsageRow { cost: self.cost as f64 / (HOUR * Weight::ONE.0) as f64, ..UsageRow::default() };
        for (resource, amount) in self.amounts {
            let hours = amount as f64 / (HOUR * resource.scale()) as f64;
            match resource {
                Resource::Cpu => row.cpu_hours = hours,
                Resource::Memory => row.memory_gib_hours = hours / f64::from(1 << 30),
                Resource::Gpu => row.gpu_hours = hours,
                Resource::Named(name) => _ = row.other_hours.insert(name.to_string(), hours),
            }
        }
        row
    }
}

impl Meter {
    fn run_until(&mut self, time: Timestamp) {
        if time > self.until {
            let span = u128::from(time.0 - self.until.0);
            for (resource, amount) in self.rate.iter() {
                self.reading.add_amount(&resource, u128::from(amount) * span);
            }
            self.until = time;
        }
    }
}

impl UsageHistory {
    pub(crate) fn update(
        &mut self,
        (queue, path): (QueueId, &QueuePath),
        user_pool: &UserAndPool,
        change: UsageChange,
        request: &Resources,
        clock: Timestamp,
    ) {
        if let UsageChange::Add(UsageKind::Live, _) | UsageChange::Remove(UsageKind::Live) = change {
            let meter = self.meter(queue, path, user_pool);
            meter.run_until(clock);
            match change {
                UsageChange::Add(_, count) => meter.rate.add_times(request, count.into()),
                UsageChange::Remove(_) => meter.rate.subtract(request),
            }
        }
    }

    fn meter(&mut self, queue: QueueId, path: &QueuePath, user_pool: &UserAndPool) -> &mut Meter {
        let new_leaf = || Leaf { path: path.clone(), meters: CompactMap::default() }.into();
        Arc::make_mut(self.meters.or_insert_with(queue, new_leaf)).meters.or_default(user_pool)
    }

    /// Takes the readings from the meters, and drops the meters whose rate is zero.
    fn read_at(&mut self, time: u64, prices: &Prices) -> BTreeMap<UsageKey, Reading> {
        let mut readings = BTreeMap::<_, Reading>::new();
        for (queue, leaf) in std::mem::take(&mut self.meters).iter() {
            for (user_pool, meter) in leaf.meters.iter() {
                let mut meter = meter.clone();
                meter.run_until(Timestamp(time));
                if !meter.reading.amounts.is_empty() {
                    let reading = std::mem::take(&mut meter.reading).priced(prices.get(&user_pool.1));
                    readings.entry(leaf.usage_key(user_pool)).or_default().add(&reading);
                }
                if !meter.rate.is_zero() {
                    *self.meter(*queue, &leaf.path, user_pool) = meter;
                }
            }
        }
        readings
    }

    /// Closes the periods before the current minute. After a long gap in the log, the part that is already
    /// old goes straight to its tier.
    pub(crate) fn close_periods(&mut self, clock: Timestamp, queues: &Queues, nodes: &Nodes) {
        let minute = clock.0 - clock.0 % MINUTE;
        if minute <= self.open_since {
            return;
        }
        let prices = &prices(queues, nodes);
        let is_kept = |tier: usize, start: u64| minute.saturating_sub(start) <= TIERS[tier].1;
        for tier in 0..TIERS.len() {
            while self.tiers[tier].front().is_some_and(|period| !is_kept(tier, period.start))
                && let Some(period) = self.tiers[tier].pop_front()
            {
                self.add_period(tier + 1, period);
            }
        }
        while self.open_since < minute && !self.meters.is_empty() {
            let start = self.open_since;
            let tier = (0..TIERS.len()).find(|tier| is_kept(*tier, start));
            let boundary =
                tier.map_or(u64::MAX, |tier| (start - start % TIERS[tier].0).saturating_add(TIERS[tier].0));
            let finer = tier.unwrap_or(TIERS.len()).checked_sub(1);
            self.open_since = boundary.min(finer.map_or(minute, |finer| minute - TIERS[finer].1));
            let readings = self.read_at(self.open_since, prices).into();
            self.add_period(tier.unwrap_or(TIERS.len()), Period { start, until: self.open_since, readings });
        }
        self.open_since = minute;
        for (tier, most) in READINGS.into_iter().enumerate() {
            let mut count: usize = self.tiers[tier].iter().map(|period| period.readings.len()).sum();
            while count > most
                && let Some(oldest) = self.tiers[tier].pop_front()
            {
                count -= oldest.readings.len();
                self.add_period(tier + 1, oldest);
            }
        }
    }

    /// Adds the readings to a tier. Readings that move past the last tier are dropped.
    fn add_period(&mut self, tier: usize, Period { start, until, readings }: Period) {
        let Some(periods) = self.tiers.get_mut(tier).filter(|_| !readings.is_empty()) else { return };
        let start = start - start % TIERS[tier].0;
        match periods.back_mut().filter(|last| last.start == start) {
            Some(last) => {
                last.until = until;
                let sums = Arc::make_mut(&mut last.readings);
                for (usage_key, reading) in readings.iter() {
                    sums.entry(usage_key.clone()).or_default().add(reading);
                }
            }
            None => periods.push_back(Period { start, until, readings }),
        }
    }

    /// Stops every meter for good.
    pub(crate) fn stop(&mut self, clock: Timestamp, queues: &Queues, nodes: &Nodes) {
        self.close_periods(clock, queues, nodes);
        let readings = self.read_at(clock.0, &prices(queues, nodes)).into();
        self.add_period(0, Period { start: self.open_since, until: clock.0, readings });
        self.meters = IdMap::default();
    }

    /// All the usage up to `now`, including tasks that still run.
    pub(crate) fn records(mut self, now: Timestamp, queues: &Queues, nodes: &Nodes) -> Vec<UsageRecord> {
        self.stop(now, queues, nodes);
        let mut records = Vec::new();
        let mut previous_end = 0;
        for Period { start, until, readings } in self.tiers.iter().rev().flatten() {
            // A period's start is rounded down, and its first part may already be in a coarser tier.
            let start = Timestamp(std::mem::replace(&mut previous_end, *until).max(*start));
            records.extend(readings.iter().map(|(key, reading)| {
                let UsageKey { user, pool, queue } = key.clone();
                let account = Account { user, queue, pool, labels: Labels::new() };
                UsageRecord { account, start, end: Timestamp(*until), reading: reading.clone() }
            }));
        }
        records
    }
}

/// The size of a pool's node is its `node` setting or, without one, the mean of the nodes that the pool has.
fn prices(queues: &Queues, nodes: &Nodes) -> Prices {
    let mean = |pool: &Name| {
        let nodes = nodes.all().values().filter(|node| node.spec.pool == *pool);
        let (count, sum) =
            nodes.fold((0, Resources::ZERO), |(count, sum), node| (count + 1, sum.plus(&node.spec.capacity)));
        sum.iter().map(|(resource, amount)| (resource, amount / count)).collect()
    };
    let mut prices = Prices::new();
    for (pool, settings) in queues.rules().pools.iter().filter(|(_, settings)| settings.cost.0 > 0) {
        let node = settings.scaling.as_ref().map(|scaling| scaling.node.resources.clone());
        prices.insert(pool.clone(), (settings.cost, node.unwrap_or_else(|| mean(pool))));
    }
    prices
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_readings_lose_detail_but_no_usage() {
        let mut state = crate::State::default();
        let core = Resources::from_iter([(Resource::Cpu, 1000)]);
        for user in 0..6000 {
            let leaf = QueuePath::default_leaf();
            let user_pool = (user.to_string().into(), "default".into());
            state.usage.update(
                (QueueId(2), &leaf),
                &user_pool,
                UsageChange::Add(UsageKind::Live, 1),
                &core,
                Timestamp(0),
            );
        }
        for minute in 1..=60 {
            state.usage.close_periods(Timestamp(minute * MINUTE), &state.queues, &state.nodes);
        }
        let since = |minute| {
            let query = allot_model::UsageQuery { since: Timestamp(minute * MINUTE), ..Default::default() };
            state.recent_usage(query, Timestamp(HOUR)).finish().rows[0].cpu_hours
        };
        assert_eq!([0, 30, 58].map(since), [6000.0, 3000.0, 200.0]);
    }
}

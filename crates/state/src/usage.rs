//! What each user has used in each queue and pool, kept long after their jobs. It is in log time.
//!
//! A meter runs for each of those that has tasks, and is read once a minute. So a task costs two changes of rate,
//! however long it runs. Older readings are merged into longer periods.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use allot_model::{
    Dimension, Name, QueueId, QueuePath, Resource, Resources, Timestamp, UsageReport, UsageRow, Weight,
};
use imbl::Vector;
use serde::{Deserialize, Serialize};

use crate::queues::Occupant;
use crate::resource_usage::{Entry, Stake};
use crate::{CompactMap, IdMap, State};

const MINUTE: u64 = 60_000;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
/// The length of each tier's periods, and how long it keeps them.
const TIERS: [(u64, u64); 3] = [(MINUTE, HOUR), (HOUR, 2 * DAY), (DAY, 400 * DAY)];
/// For each tier. Past this, its oldest periods move on early.
const READINGS: [usize; 3] = [25_000, 50_000, 250_000];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Payer {
    user: Name,
    pool: Name,
    queue: QueuePath,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Reading {
    /// Amounts times milliseconds, in the order in which they first came.
    amounts: Vec<(Resource, u128)>,
    /// Milliseconds of a node, times millionths of cost.
    cost: u128,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Meter {
    rate: Resources,
    /// Since the last period was closed, and up to `until`.
    reading: Reading,
    until: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Leaf {
    path: QueuePath,
    meters: CompactMap<Occupant, Meter>,
}

impl Leaf {
    fn payer(&self, (user, pool): &Occupant) -> Payer {
        Payer { user: user.clone(), pool: pool.clone(), queue: self.path.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Period {
    start: u64,
    /// The end of its last reading.
    until: u64,
    readings: Arc<BTreeMap<Payer, Reading>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Usage {
    meters: IdMap<QueueId, Arc<Leaf>>,
    /// The start of the minute that the meters are in.
    open_since: u64,
    /// Each oldest first.
    tiers: [Vector<Period>; 3],
}

/// By pool: the cost of a node for an hour, and the size of one.
type Prices = BTreeMap<Name, (Weight, Resources)>;

impl Reading {
    fn add_amount(&mut self, resource: &Resource, amount: u128) {
        match self.amounts.iter_mut().find(|(own, _)| own == resource) {
            Some((_, own)) => *own = own.saturating_add(amount),
            None => self.amounts.push((resource.clone(), amount)),
        }
    }

    fn add(&mut self, other: &Self) {
        other.amounts.iter().for_each(|(resource, amount)| self.add_amount(resource, *amount));
        self.cost = self.cost.saturating_add(other.cost);
    }

    /// By the resource of which it took the greatest part of a node.
    fn priced(self, price: Option<&(Weight, Resources)>) -> Self {
        let Some((cost, node)) = price else { return self };
        let cost_of = |(resource, amount): &(Resource, u128)| {
            amount.saturating_mul(cost.0.into()).checked_div(node.get(resource).into())
        };
        Self { cost: self.amounts.iter().filter_map(cost_of).max().unwrap_or(0), ..self }
    }

    fn row(self) -> UsageRow {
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
            self.rate
                .iter()
                .for_each(|(resource, amount)| self.reading.add_amount(&resource, u128::from(amount) * span));
            self.until = time;
        }
    }
}

impl Usage {
    pub(crate) fn book(
        &mut self,
        (queue, path): (QueueId, &QueuePath),
        occupant: &Occupant,
        entry: Entry,
        request: &Resources,
        clock: Timestamp,
    ) {
        if let Entry::Add(Stake::Live, _) | Entry::Remove(Stake::Live) = entry {
            let meter = self.meter(queue, path, occupant);
            meter.run_until(clock);
            match entry {
                Entry::Add(_, count) => meter.rate.add_times(request, count.into()),
                Entry::Remove(_) => meter.rate.subtract(request),
            }
        }
    }

    fn meter(&mut self, queue: QueueId, path: &QueuePath, occupant: &Occupant) -> &mut Meter {
        let leaf = self
            .meters
            .or_insert_with(queue, || Leaf { path: path.clone(), meters: CompactMap::default() }.into());
        Arc::make_mut(leaf).meters.or_default(occupant)
    }

    /// Empties the meters, and drops those that stand still.
    fn read_at(&mut self, time: u64, prices: &Prices) -> BTreeMap<Payer, Reading> {
        let mut readings = BTreeMap::<_, Reading>::new();
        for (queue, leaf) in std::mem::take(&mut self.meters).iter() {
            for (occupant, meter) in leaf.meters.iter() {
                let mut meter = meter.clone();
                meter.run_until(Timestamp(time));
                if !meter.reading.amounts.is_empty() {
                    let reading = std::mem::take(&mut meter.reading).priced(prices.get(&occupant.1));
                    readings.entry(leaf.payer(occupant)).or_default().add(&reading);
                }
                if !meter.rate.is_zero() {
                    *self.meter(*queue, &leaf.path, occupant) = meter;
                }
            }
        }
        readings
    }

    /// Closes the periods before `minute`. The part of a long silence that is already old goes straight to its tier.
    fn close(&mut self, minute: u64, prices: &Prices) {
        let is_kept = |tier: usize, start: u64| minute.saturating_sub(start) <= TIERS[tier].1;
        for tier in 0..TIERS.len() {
            while self.tiers[tier].front().is_some_and(|period| !is_kept(tier, period.start))
                && let Some(period) = self.tiers[tier].pop_front()
            {
                self.file(tier + 1, period);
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
            self.file(tier.unwrap_or(TIERS.len()), Period { start, until: self.open_since, readings });
        }
        self.open_since = minute;
        for (tier, most) in READINGS.into_iter().enumerate() {
            let mut count: usize = self.tiers[tier].iter().map(|period| period.readings.len()).sum();
            while count > most
                && let Some(oldest) = self.tiers[tier].pop_front()
            {
                count -= oldest.readings.len();
                self.file(tier + 1, oldest);
            }
        }
    }

    /// Past the last tier, it is dropped.
    fn file(&mut self, tier: usize, Period { start, until, readings }: Period) {
        let Some(periods) = self.tiers.get_mut(tier).filter(|_| !readings.is_empty()) else { return };
        let start = start - start % TIERS[tier].0;
        match periods.back_mut().filter(|last| last.start == start) {
            Some(last) => {
                last.until = until;
                let sums = Arc::make_mut(&mut last.readings);
                readings
                    .iter()
                    .for_each(|(payer, reading)| sums.entry(payer.clone()).or_default().add(reading));
            }
            None => periods.push_back(Period { start, until, readings }),
        }
    }
}

impl State {
    pub(crate) fn close_usage(&mut self, clock: Timestamp) {
        let minute = clock.0 - clock.0 % MINUTE;
        if minute > self.usage.open_since {
            let prices = self.prices();
            self.usage.close(minute, &prices);
        }
    }

    /// A pool's node is its `node` or, with none, the mean of those that it has.
    fn prices(&self) -> Prices {
        let costly = self.queues.rules().pools.iter().filter(|(_, settings)| settings.cost.0 > 0);
        let mean = |pool: &Name| {
            let nodes = self.nodes.all().values().filter(|node| node.spec.pool == *pool);
            let (count, sum) = nodes
                .fold((0, Resources::ZERO), |(count, sum), node| (count + 1, sum.plus(&node.spec.capacity)));
            sum.iter().map(|(resource, amount)| (resource, amount / count)).collect()
        };
        let price = |(pool, settings): (&Name, &allot_model::PoolSettings)| {
            let node = settings
                .scaling
                .as_ref()
                .map_or_else(|| mean(pool), |scaling| scaling.node.resources.clone());
            (pool.clone(), (settings.cost, node))
        };
        costly.map(price).collect()
    }

    /// From the start of the period that holds `since`, with what still runs.
    pub fn usage_report(&self, since: Timestamp, now: Timestamp, by: &[Dimension]) -> UsageReport {
        let mut state = self.clone();
        state.close_usage(now);
        let open_since = state.usage.open_since;
        let prices = self.prices();
        let open = state.usage.read_at(now.0, &prices);
        // Coarser tiers hold only what is older than the finest one that still reaches `since`.
        let tiers = || state.usage.tiers.iter().zip(TIERS.map(|(length, _)| length)).rev();
        let floor = |length: u64| since.0 - since.0 % length;
        let mut length = TIERS
            .iter()
            .find(|(length, kept)| open_since.saturating_sub(floor(*length)) <= *kept)
            .map_or(DAY, |(length, _)| *length);
        for (periods, coarser) in tiers().rev() {
            if periods.back().is_some_and(|last| last.until > floor(length)) {
                length = length.max(coarser);
            }
        }
        let start = floor(length);
        let periods = tiers().filter(|(_, own)| *own <= length).flat_map(|(periods, _)| periods);
        let closed = periods.filter(|period| period.start >= start).flat_map(|period| period.readings.iter());
        let mut sums = HashMap::<_, Reading>::new();
        for (payer, reading) in closed.chain(&open) {
            let key = (
                by.contains(&Dimension::Queue).then_some(&payer.queue),
                by.contains(&Dimension::User).then_some(&payer.user),
                by.contains(&Dimension::Pool).then_some(&payer.pool),
            );
            sums.entry(key).or_default().add(reading);
        }
        let rows = BTreeMap::from_iter(sums).into_iter().map(|((queue, user, pool), sum)| UsageRow {
            queue: queue.cloned(),
            user: user.cloned(),
            pool: pool.cloned(),
            ..sum.row()
        });
        UsageReport {
            since: self.stamp_at(Timestamp(start)),
            until: self.stamp_at(now),
            rows: rows.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_payers_cost_detail_and_not_history() {
        let mut state = State::default();
        let core = Resources::from_iter([(Resource::Cpu, 1000)]);
        for user in 0..6000 {
            let leaf = QueuePath::default_leaf();
            let occupant = (user.to_string().into(), "default".into());
            state.usage.book((QueueId(2), &leaf), &occupant, Entry::Add(Stake::Live, 1), &core, Timestamp(0));
        }
        (1..=60).for_each(|minute| state.close_usage(Timestamp(minute * MINUTE)));
        let since =
            |minute| state.usage_report(Timestamp(minute * MINUTE), Timestamp(HOUR), &[]).rows[0].cpu_hours;
        assert_eq!([0, 30, 58].map(since), [6000.0, 6000.0, 200.0]);
    }
}

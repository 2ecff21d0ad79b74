//! The meters, which measure usage from one step to the next.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::{AttemptId, JobId, Name, NodeId, QueueId, QueuePath, Resource, Resources, Timestamp};
use serde::{Deserialize, Serialize};

use super::Spend;
use super::budgets::Change;
use crate::queues::UserAndPool;
use crate::{Attempt, CompactMap, IdMap, Queues, State};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Meter {
    /// The sum of the live attempts.
    pub(super) usage: Resources,
    /// The same sum, as budgets count it.
    pub(super) rate: Spend,
    /// The log time up to which the amounts below have been measured, since the last step.
    pub(super) until: Timestamp,
    pub(super) spent: Spend,
    /// Bytes times milliseconds.
    memory: u128,
    /// The same for named resources.
    named: BTreeMap<Resource, u128>,
}

impl Meter {
    /// Each resource's amount times milliseconds.
    pub(super) fn used(&self) -> impl Iterator<Item = (Resource, u128)> {
        let [cpu, gpu, _] = self.spent.0;
        let named = self.named.iter().map(|(resource, amount)| (resource.clone(), *amount));
        [(Resource::Cpu, cpu), (Resource::Memory, self.memory), (Resource::Gpu, gpu)].into_iter().chain(named)
    }

    fn run_until(&mut self, time: Timestamp) {
        let span = time.0.saturating_sub(self.until.0);
        if span == 0 {
            return;
        }
        self.until = time;
        self.spent = self.spent + self.rate * span;
        for (resource, amount) in self.usage.iter() {
            let used = match resource {
                Resource::Cpu | Resource::Gpu => continue,
                Resource::Memory => &mut self.memory,
                named => self.named.entry(named).or_default(),
            };
            *used = used.saturating_add(u128::from(amount) * u128::from(span));
        }
    }

    /// Both meters must have run until the same time.
    fn add(&mut self, other: &Self) {
        self.usage.add(&other.usage);
        self.rate = self.rate + other.rate;
        self.spent = self.spent + other.spent;
        self.memory = self.memory.saturating_add(other.memory);
        for (resource, amount) in &other.named {
            let own = self.named.entry(resource.clone()).or_default();
            *own = own.saturating_add(*amount);
        }
    }
}

/// A leaf and its ancestors, up to the root. They may be removed before the next step.
type Lineage = Arc<[(QueueId, QueuePath)]>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Leaf {
    lineage: Lineage,
    meters: CompactMap<UserAndPool, Arc<Meter>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Meters(IdMap<QueueId, Arc<Leaf>>);

/// What one user in a leaf, or a whole queue, has used of one pool since the last step.
pub(super) struct Reading {
    pub(super) queue: QueuePath,
    pub(super) user: Option<Name>,
    pub(super) pool: Name,
    /// The queue whose `usage_half_life` applies.
    pub(super) parent: QueueId,
    pub(super) meter: Meter,
}

impl Meters {
    /// Each meter with its user, and the queues that it counts for.
    pub(super) fn all(&self) -> impl Iterator<Item = (&[(QueueId, QueuePath)], &Name, &Meter)> {
        self.0.values().flat_map(|leaf| {
            leaf.meters.iter().map(move |((user, _), meter)| (&*leaf.lineage, user, &**meter))
        })
    }

    /// The meter, after it has run until `clock`.
    fn at(&mut self, leaf: QueueId, key: &UserAndPool, queues: &Queues, clock: Timestamp) -> &mut Meter {
        let new_leaf = || {
            let lineage = queues.ancestors(leaf).map(|queue| (queue.id, queue.path.clone())).collect();
            Arc::new(Leaf { lineage, meters: CompactMap::default() })
        };
        let leaf = Arc::make_mut(self.0.or_insert_with(leaf, new_leaf));
        let meter = Arc::make_mut(leaf.meters.or_default(key));
        meter.run_until(clock);
        meter
    }

    /// Returns the readings up to `until`, and restarts the meters at `clock`. Meters with no task are dropped.
    pub(super) fn read(&mut self, until: Timestamp, clock: Timestamp) -> Vec<Reading> {
        let mut readings = Vec::new();
        let mut queues = BTreeMap::<_, Reading>::new();
        let leaves = std::mem::take(&mut self.0);
        for (&id, leaf) in leaves.iter() {
            let mut meters = CompactMap::default();
            for (key @ (user, pool), meter) in leaf.meters.iter() {
                let mut meter = Meter::clone(meter);
                meter.run_until(until);
                let reading = |path: &QueuePath, user, parent, meter| Reading {
                    queue: path.clone(),
                    user,
                    pool: pool.clone(),
                    parent,
                    meter,
                };
                for (at, (queue, path)) in leaf.lineage.iter().enumerate() {
                    let parent = leaf.lineage.get(at + 1).map_or(*queue, |(parent, _)| *parent);
                    let empty = || reading(path, None, parent, Meter::default());
                    queues.entry((path, pool)).or_insert_with(empty).meter.add(&meter);
                }
                if !meter.usage.is_zero() {
                    let (usage, rate) = (meter.usage.clone(), meter.rate);
                    meters.insert(
                        key.clone(),
                        Arc::new(Meter { usage, rate, until: clock, ..Meter::default() }),
                    );
                }
                readings.extend(
                    leaf.lineage.first().map(|(_, path)| reading(path, Some(user.clone()), id, meter)),
                );
            }
            if !meters.is_empty() {
                self.0.insert(id, Arc::new(Leaf { lineage: leaf.lineage.clone(), meters }));
            }
        }
        readings.extend(queues.into_values());
        readings
    }

    /// Sets every rate to zero from `clock` on.
    fn stop(&mut self, queues: &Queues, clock: Timestamp) {
        for (&leaf, meters) in self.0.clone().iter() {
            for key in meters.meters.keys() {
                let meter = self.at(leaf, key, queues, clock);
                (meter.usage, meter.rate) = (Resources::ZERO, Spend::ZERO);
            }
        }
    }
}

impl State {
    /// The cost rate of an attempt of the group that starts on the node now.
    pub(crate) fn cost_rate_on(&self, job: JobId, group: u32, node: NodeId) -> u64 {
        if self.version() < 2 || self.queues.rules().pools.is_empty() {
            return 0;
        }
        let group = self.jobs.get(job).and_then(|job| job.spec.groups.get(group as usize));
        group
            .zip(self.nodes.get(node))
            .map_or(0, |(group, node)| self.cost_rate(&group.request, &node.spec.pool, &node.spec.capacity))
    }

    /// Starts to measure `count` attempts of the group that are like this one.
    pub(crate) fn meter_start(&mut self, job: JobId, group: u32, attempt: &Attempt, count: u32) {
        self.meter(job, group, attempt, Change::Add(count));
    }

    pub(crate) fn meter_end(&mut self, id: AttemptId, attempt: &Attempt) {
        self.meter(id.task.job, id.task.group, attempt, Change::Remove);
    }

    fn meter(&mut self, job: JobId, group: u32, attempt: &Attempt, change: Change) {
        if self.version() < 2 {
            return;
        }
        let Some((job, node)) = self.jobs.get(job).zip(self.nodes.get(attempt.node)) else { return };
        let spec = &job.spec.groups[group as usize];
        let rate = change.of(Spend::rate(&spec.request, attempt.cost_rate));
        let key = (job.user.clone(), node.spec.pool.clone());
        let meter = self.metering.meters.at(job.queue, &key, &self.queues, self.clock);
        meter.rate = meter.rate + rate;
        match change {
            Change::Add(count) => meter.usage.add_times(&spec.request, count.into()),
            Change::Remove => meter.usage.subtract(&spec.request),
        }
        self.metering.update_sums(&self.queues, job, |sums| {
            sums.change_rate(rate, self.clock);
            sums.commit(rate, attempt.deadline(spec));
        });
    }

    /// Measures the live attempts afresh from now on, at the present costs. The budgets' sums must then be rebuilt.
    pub(super) fn restart_meters(&mut self) {
        self.metering.meters.stop(&self.queues, self.clock);
        let jobs = self.jobs.clone();
        for (id, attempt) in jobs.live().flat_map(|job| job.live_attempts()) {
            let (job, group) = (id.task.job, id.task.group);
            let cost_rate = self.cost_rate_on(job, group, attempt.node);
            if cost_rate != attempt.cost_rate
                && let Some(stored) = self.jobs.get_mut(job).and_then(|job| job.attempt_mut(id))
            {
                stored.cost_rate = cost_rate;
            }
            self.meter_start(job, group, &Attempt { cost_rate, ..attempt.clone() }, 1);
        }
    }
}

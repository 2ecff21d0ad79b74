//! Where a job could ever run: on the nodes that there are, and on those that pools may buy.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::{Name, Reason, Resource, Resources, Taints, limits};
use allot_state::{Job, NodeSpec, State};

use crate::ledger::room::Room;
use crate::need::{Need, copies_in};

/// Whether the group's tasks may start in the pool. A task or gang that asks for no GPU must neither buy a GPU
/// node nor keep one from being given back, unless its job names the pool.
pub fn may_use(state: &State, job: &Job, group: u32, pool: &str) -> bool {
    state.is_open(pool, job) && suits(state, job, group, pool)
}

/// The same, of a pool that is open to the job.
pub(crate) fn suits(state: &State, job: &Job, group: u32, pool: &str) -> bool {
    let has_gpus = |resources: &Resources| resources.get(&Resource::Gpu) > 0;
    job.spec.pool.is_some()
        || state.queues().rules().scaling(pool).is_none_or(|scaling| !has_gpus(&scaling.node.resources))
        || job.spec.unit_of(group).any(|member| has_gpus(&job.spec.groups[member as usize].request))
}

/// A node, or as many as a pool may buy.
struct Supply {
    spec: Arc<NodeSpec>,
    count: u32,
}

/// Of the pools that are `wanted`.
fn supply(state: &State, wanted: impl Fn(&str) -> bool + Copy) -> impl Iterator<Item = Supply> {
    let rules = state.queues().rules();
    let bought =
        rules.scaled().into_iter().filter(|(_, scaling)| scaling.max_nodes > 0).map(|(pool, scaling)| {
            Supply {
                spec: NodeSpec::like(&scaling.node, Name::default(), pool.clone()).into(),
                count: scaling.max_nodes,
            }
        });
    let nodes = state.nodes().all().values().filter(|node| node.is_schedulable()).map(|node| &node.spec);
    let present = nodes.map(move |spec| Supply {
        spec: spec.clone(),
        // It is among those that its pool may buy.
        count: u32::from(
            !state.provisioning().nodes.contains_key(&spec.name) || rules.scaling(&spec.pool).is_none(),
        ),
    });
    bought.chain(present).filter(move |supply| wanted(&supply.spec.pool))
}

/// What each of the `wanted` pools has when it is at its largest.
pub(crate) fn largest_capacities(
    state: &State,
    wanted: impl Fn(&str) -> bool + Copy,
) -> BTreeMap<Name, Resources> {
    let mut capacities = BTreeMap::from_iter(state.nodes().pools().clone());
    for (pool, _) in state.queues().rules().scaled() {
        let capacity = capacities.entry(pool.clone()).or_default();
        *capacity = state.queues().rules().largest(pool, capacity).into_owned();
    }
    capacities.retain(|pool, capacity| wanted(pool) && !capacity.is_zero());
    capacities
}

/// Why the need could not be met in the `wanted` pools even if they were empty.
pub(crate) fn obstacle(state: &State, need: &Need, wanted: impl Fn(&str) -> bool + Copy) -> Option<Reason> {
    for part in &need.parts {
        let selected = || {
            supply(state, wanted).filter(|supply| {
                supply.spec.adapter == part.filter.adapter
                    && part.filter.selector.matches(&supply.spec.labels)
            })
        };
        let admitted =
            || selected().filter(|supply| part.filter.untolerated(&supply.spec.taints).next().is_none());
        if admitted().any(|supply| part.request.fits_in(&supply.spec.capacity)) {
            continue;
        }
        let large_enough = selected()
            .filter(|supply| part.request.fits_in(&supply.spec.capacity) || admitted().next().is_none());
        let taints: Taints = large_enough
            .take(limits::LABELS)
            .flat_map(|supply| Vec::from_iter(part.filter.untolerated(&supply.spec.taints).cloned()))
            .collect();
        if !taints.is_empty() || admitted().next().is_none() {
            return Some(Reason::Unmatched { selector: part.filter.selector.clone(), taints });
        }
        let mut largest = Resources::ZERO;
        admitted().for_each(|supply| largest.raise_to(&supply.spec.capacity));
        return Some(Reason::TooLarge {
            request: part.request.clone(),
            largest: largest.of_those_in(&part.request),
        });
    }
    need.one_task().is_none().then(|| gang_obstacle(state, need, wanted))?
}

fn gang_obstacle(state: &State, need: &Need, wanted: impl Fn(&str) -> bool + Copy) -> Option<Reason> {
    let mut seats = BTreeMap::<Name, Vec<u64>>::new();
    for supply in supply(state, wanted) {
        let seats = seats.entry(supply.spec.pool.clone()).or_insert_with(|| vec![0; need.parts.len()]);
        for (part, seats) in need.parts.iter().zip(seats) {
            if supply.spec.passes(&part.filter) {
                let more = copies_in(&supply.spec.capacity, supply.spec.max_tasks, &part.request)
                    * u64::from(supply.count);
                *seats = (*seats + more).min(part.count.into());
            }
        }
    }
    // Its groups may each fit, and yet not all together.
    let fits = |pool: &Name| {
        let copies =
            |supply: Supply| std::iter::repeat_n(supply.spec, need.tasks().min(supply.count.into()) as usize);
        let packing = state.queues().rules().pools.get(pool).map(|pool| pool.packing).unwrap_or_default();
        need.parts.len() == 1
            || Room::of_empty(supply(state, |other| *other == **pool).flat_map(copies), packing)
                .all()
                .fits(need)
    };
    let seated = |(pool, seats): (&Name, &Vec<u64>)| {
        seats.iter().sum::<u64>().min(need.tasks() - u64::from(!fits(pool)))
    };
    let most = seats.iter().map(seated).max().unwrap_or(0);
    (most < need.tasks()).then(|| Reason::GangTooLarge {
        tasks: need.tasks(),
        request: need.total.clone(),
        most,
    })
}

/// Why no pool that the job may use could ever hold the need; and then one that could, but is closed to it.
pub(crate) fn hopeless(state: &State, job: &Job, group: u32, need: &Need) -> Vec<Reason> {
    let usable = |pool: &str| may_use(state, job, group, pool);
    let reason = match supply(state, usable).next() {
        Some(_) => obstacle(state, need, usable),
        None => Some(Reason::NoNodes { pool: job.spec.pool.clone() }),
    };
    let Some(reason) = reason else { return Vec::new() };
    let is_eligible =
        |pool: &str| !usable(pool) && job.spec.pool.as_deref().is_none_or(|named| named == pool);
    let mut closed = largest_capacities(state, is_eligible).into_keys();
    let closed = closed.find(|pool| obstacle(state, need, |other| *other == **pool).is_none());
    let closed = closed.map(|pool| Reason::PoolClosed { by_name: state.is_open(&pool, job), pool });
    [reason].into_iter().chain(closed).collect()
}

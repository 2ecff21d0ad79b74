//! Decides where a job could ever run, counting the present nodes and those that pools may provision.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::{Name, Reason, Resource, Resources, Taints, limits};
use allot_state::{Job, NodeSpec, Queue, State};

use crate::bounds::{Limit, QueueLimits};
use crate::need::{Need, Part, copies_in};
use crate::nodes::PoolNodes;

/// Whether the group's tasks may start in the pool. Unless its job names the pool, a task or gang that
/// requests no GPU must neither cause a GPU node to be provisioned nor keep one from being removed.
pub fn may_use(state: &State, job: &Job, group: u32, pool: &str) -> bool {
    state.is_open(pool, job) && is_suitable(state, job, group, pool)
}

/// As [`may_use`], for a pool that is known to be open to the job.
pub(crate) fn is_suitable(state: &State, job: &Job, group: u32, pool: &str) -> bool {
    let has_gpus = |resources: &Resources| resources.get(&Resource::Gpu) > 0;
    job.spec.pool.is_some()
        || state.queues().rules().scaling(pool).is_none_or(|scaling| !has_gpus(&scaling.node.resources))
        || job.spec.unit_of(group).any(|member| has_gpus(&job.spec.groups[member as usize].request))
}

/// One present node, or all the nodes that a pool may provision.
struct Supply {
    spec: Arc<NodeSpec>,
    count: u32,
}

/// The supply of every pool for which `wanted` is true.
fn supply(state: &State, wanted: impl Fn(&str) -> bool + Copy) -> impl Iterator<Item = Supply> {
    let rules = state.queues().rules();
    let scaled = rules.scaled().into_iter().filter(|(_, scaling)| scaling.max_nodes > 0);
    let provisionable = scaled.map(|(pool, scaling)| Supply {
        spec: NodeSpec::from_template(&scaling.node, Name::default(), pool.clone()).into(),
        count: scaling.max_nodes,
    });
    let nodes = state.nodes().all().values().filter(|node| node.is_schedulable()).map(|node| &node.spec);
    let present = nodes.map(move |spec| {
        // A provisioned node is already counted among those that its pool may provision.
        let is_provisioned = state.provisioning().nodes.contains_key(&spec.name);
        Supply {
            spec: spec.clone(),
            count: u32::from(!is_provisioned || rules.scaling(&spec.pool).is_none()),
        }
    });
    provisionable.chain(present).filter(move |supply| wanted(&supply.spec.pool))
}

/// The capacity of each `wanted` pool at its largest size.
pub(crate) fn largest_capacities(state: &State, wanted: impl Fn(&str) -> bool) -> BTreeMap<Name, Resources> {
    let mut capacities = BTreeMap::from_iter(state.nodes().pools().clone());
    for (pool, _) in state.queues().rules().scaled() {
        let capacity = capacities.entry(pool.clone()).or_default();
        *capacity = state.queues().rules().largest(pool, capacity).into_owned();
    }
    capacities.retain(|pool, capacity| wanted(pool) && !capacity.is_zero());
    capacities
}

/// Why the need would not fit in the `wanted` pools even if they were empty. Returns `None` if it would fit.
pub(crate) fn why_unfit(state: &State, need: &Need, wanted: impl Fn(&str) -> bool + Copy) -> Option<Reason> {
    for Part { request, filter, .. } in &need.parts {
        let is_selected =
            |spec: &NodeSpec| spec.adapter == filter.adapter && filter.selector.matches(&spec.labels);
        let selected = || supply(state, wanted).map(|supply| supply.spec).filter(|spec| is_selected(spec));
        let tolerated = || selected().filter(|spec| filter.untolerated(&spec.taints).next().is_none());
        let fitting = || tolerated().filter(|spec| request.fits_in(&spec.capacity));
        let new_enough = || fitting().filter(|spec| spec.agent_version >= filter.min_agent_version);
        if new_enough().any(|spec| spec.takes_tasks_of(&filter.owner)) {
            continue;
        }
        if let Some(reason) = not_shared(new_enough()) {
            return Some(reason);
        }
        if fitting().next().is_some() {
            return Some(Reason::AgentsTooOld);
        }
        let none_tolerated = tolerated().next().is_none();
        let large_enough = selected().filter(|spec| request.fits_in(&spec.capacity) || none_tolerated);
        let untolerated = |spec: Arc<NodeSpec>| Vec::from_iter(filter.untolerated(&spec.taints).cloned());
        let taints: Taints = large_enough.take(limits::LABELS).flat_map(untolerated).collect();
        if !taints.is_empty() || none_tolerated {
            return Some(Reason::Unmatched { selector: filter.selector.clone(), taints });
        }
        let mut largest = Resources::ZERO;
        tolerated().for_each(|spec| largest.raise_to(&spec.capacity));
        return Some(Reason::TooLarge { request: request.clone(), largest: largest.of_those_in(request) });
    }
    need.one_task().is_none().then(|| why_gang_unfit(state, need, wanted))?
}

/// The reason for nodes that could hold a task, but do not take its owner's. Returns `None` if there are none.
pub(crate) fn not_shared(mut nodes: impl Iterator<Item = Arc<NodeSpec>>) -> Option<Reason> {
    let first = nodes.next()?;
    let only_user = first.only_user.clone()?;
    Some(Reason::NotShared { node: first.name.clone(), nodes: 1 + nodes.count() as u64, only_user })
}

fn why_gang_unfit(state: &State, need: &Need, wanted: impl Fn(&str) -> bool + Copy) -> Option<Reason> {
    let tasks = need.tasks();
    let mut by_pool = BTreeMap::<Name, Vec<u64>>::new();
    for Supply { spec, count } in supply(state, wanted) {
        let fitting = by_pool.entry(spec.pool.clone()).or_insert_with(|| vec![0; need.parts.len()]);
        for (part, fitting) in need.parts.iter().zip(fitting).filter(|(part, _)| spec.passes(&part.filter)) {
            let more = copies_in(&spec.capacity, spec.max_tasks, &part.request) * u64::from(count);
            *fitting = (*fitting + more).min(part.count.into());
        }
    }
    // Each group may fit by itself while the whole gang does not.
    let fits = |pool: &Name| {
        let copies =
            |supply: Supply| std::iter::repeat_n(supply.spec, tasks.min(supply.count.into()) as usize);
        let specs = supply(state, |other| *other == **pool).flat_map(copies);
        let packing = state.queues().rules().pools.get(pool).map(|pool| pool.packing).unwrap_or_default();
        need.parts.len() == 1 || PoolNodes::of_empty(specs, packing).picker().fits(need)
    };
    let most_in = |pool, fitting: &[u64]| fitting.iter().sum::<u64>().min(tasks - u64::from(!fits(pool)));
    let most = by_pool.iter().map(|(pool, fitting)| most_in(pool, fitting)).max().unwrap_or(0);
    (most < tasks).then(|| Reason::GangTooLarge { tasks, request: need.total.clone(), most })
}

/// Why the need can never fit in any pool that the job may use, or nothing if it can. A second reason names a
/// pool in which it would fit, but which is closed to the job.
pub(crate) fn why_infeasible(state: &State, job: &Job, group: u32, need: &Need) -> Vec<Reason> {
    let usable = |pool: &str| may_use(state, job, group, pool);
    let reason = match supply(state, usable).next() {
        Some(_) => why_unfit(state, need, usable),
        None => Some(Reason::NoNodes { pool: job.spec.pool.clone() }),
    };
    let Some(reason) = reason else { return Vec::new() };
    let is_eligible =
        |pool: &str| !usable(pool) && job.spec.pool.as_deref().is_none_or(|named| named == pool);
    let mut closed = largest_capacities(state, is_eligible).into_keys();
    let closed = closed.find(|pool| why_unfit(state, need, |other| *other == **pool).is_none());
    let closed = closed.map(|pool| Reason::PoolClosed { by_name: state.is_open(&pool, job), pool });
    [reason].into_iter().chain(closed).collect()
}

/// The deepest cap above the job that one task or gang of size `request` exceeds by itself, in a pool of that
/// capacity. Also returns the queue that has the cap, and whether it is the cap on each user.
pub(crate) fn exceeded_cap<'a>(
    state: &'a State,
    job: &Job,
    request: &Resources,
    pool: &str,
    capacity: &Resources,
) -> Option<(&'a Queue, bool, Limit)> {
    state.queues().ancestors(job.queue).find_map(|queue| {
        let limits = QueueLimits::new(queue, state.queues().rules(), pool, capacity);
        limits.forbids(request).map(|(per_user, limit)| (&**queue, per_user, limit.clone()))
    })
}

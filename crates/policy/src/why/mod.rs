//! Why a job waits. It asks the allocator's and the preemption's own code, and decides nothing itself.

mod inquiry;

use std::collections::BTreeMap;

use allot_model::{Name, Reason, Timestamp};
use allot_state::{Job, ProvisionStage, State};

use crate::bounds::QueueLimits;
use crate::need::Need;
use crate::prospects::{hopeless, largest_capacities, may_use, obstacle};
use crate::{Ledger, autoscale};
use inquiry::{Inquiry, cap_reason};

const GROUPS_EXPLAINED: usize = 8;
const NODES_NAMED: usize = 3;

/// A reason, and the group and pool that it is about.
pub(crate) type Finding = (Option<u32>, Option<Name>, Reason);

/// The ledger must have followed `state`, and placed nothing since.
pub(crate) fn explain(ledger: &mut Ledger, state: &State, job: &Job, now: Timestamp) -> Vec<Finding> {
    if job.is_held() {
        return vec![(None, None, Reason::OnHold)];
    }
    if let Some(first) = job.awaits.first() {
        let others = job.awaits.len() as u64 - 1;
        return vec![(None, None, Reason::AfterJob { job: first.on, condition: first.condition, others })];
    }
    let limit = state
        .admission()
        .limit_reached(state.queues(), job.queue, &job.user)
        .filter(|_| job.is_live() && !job.admitted);
    let mut findings = Vec::from_iter(limit.and_then(|limit| {
        let queue = state.queues().get(limit.queue)?.path.clone();
        let user = limit.per_user.then(|| job.user.clone());
        Some((None, None, Reason::JobLimit { queue, user, limit: limit.limit }))
    }));
    findings.extend(leased(state, job).map(|reason| (None, None, reason)));
    let waiting = job
        .groups
        .iter()
        .zip(0..)
        .filter(|(tasks, group)| tasks.counts().waiting > 0 && job.spec.unit_of(*group).start == *group);
    for (tasks, group) in waiting.take(GROUPS_EXPLAINED) {
        let mut general = holds(state, job, group);
        general.extend(tasks.backoffs().map(|(_, until)| until).min().map(|until| Reason::BackingOff {
            tasks: tasks.backoffs().count() as u32,
            left: until.since(now),
        }));
        general.extend(job.spec.groups[group as usize].after.iter().filter_map(|dependency| {
            let on = dependency.on as usize;
            let reason = Reason::AfterGroup {
                group: job.spec.groups[on].name.clone(),
                condition: dependency.condition,
            };
            (!job.groups[on].progress().is_finished()).then_some(reason)
        }));
        let spec = &job.spec.groups[group as usize];
        general.extend(
            spec.max_running
                .filter(|most| tasks.counts().running >= *most)
                .map(|limit| Reason::MaxRunning { limit }),
        );
        general.extend((tasks.unreleased() > 0).then(|| Reason::AfterEach {
            tasks: tasks.unreleased(),
            job: job.follows.filter(|_| spec.after_each.is_none()),
            group: spec.after_each.map(|on| job.spec.groups[on as usize].name.clone()).unwrap_or_default(),
        }));
        let need = Need::of(state, job, group);
        let obstacles = if tasks.startable() > 0 { hopeless(state, job, group, &need) } else { Vec::new() };
        let has_hope = obstacles.is_empty();
        let about = |reason| (Some(group), job.spec.pool.clone(), reason);
        findings.extend(general.into_iter().chain(obstacles).map(about));
        if tasks.startable() == 0 {
            continue;
        }
        let mut by_pool = Vec::new();
        for pool in
            ledger.pools.values_mut().filter(|pool| has_hope && may_use(state, job, group, &pool.name))
        {
            let name = pool.name.clone();
            let reasons = Inquiry { state, pool, job, group, need: &need, now }.reasons();
            by_pool.extend(reasons.into_iter().map(|reason| (name.clone(), reason)));
        }
        let is_starting = by_pool.iter().any(|(_, reason)| *reason == Reason::Starting);
        if has_hope && !is_starting && limit.is_none() {
            let is_capped = |pool: &Name| {
                by_pool.iter().any(|(name, reason)| name == pool && matches!(reason, Reason::Capped { .. }))
            };
            let holding_back = ledger.pools.values().filter(|pool| {
                is_capped(&pool.name)
                    && pool.accounts.jobs.get(&job.id).is_some_and(|job| pool.holds_back(job.user, &need))
            });
            let dearest = holding_back.map(|pool| state.queues().rules().rank(&pool.name)).min();
            let may_grow = |pool: &Name| {
                !is_capped(pool) && dearest.is_none_or(|dearest| state.queues().rules().rank(pool) < dearest)
            };
            let growth = growth(state, (job, group), &need, may_grow, now);
            by_pool.extend(growth);
        }
        by_pool.retain(|(_, reason)| limit.is_none() || *reason != Reason::Starting);
        let rules = state.queues().rules();
        by_pool.sort_by(|(a, _), (b, _)| rules.rank(a).cmp(&rules.rank(b)));
        findings.extend(by_pool.into_iter().map(|(pool, reason)| (Some(group), Some(pool), reason)));
        findings.extend(draining(state, job, group, &need).filter(|_| !is_starting).map(about));
    }
    findings
}

/// Of the pools that could buy a node for it, from the cheapest to the first that can now.
fn growth(
    state: &State,
    (job, group): (&Job, u32),
    need: &Need,
    may_grow: impl Fn(&Name) -> bool,
    now: Timestamp,
) -> Vec<(Name, Reason)> {
    let mut reasons = Vec::new();
    let capacities = largest_capacities(state, |pool| may_use(state, job, group, pool));
    for (pool, scaling) in state.queues().rules().scaled() {
        let could_hold = |_: &_| may_grow(pool) && obstacle(state, need, |other| *other == **pool).is_none();
        let Some(capacity) = capacities.get(pool).filter(could_hold) else { continue };
        let forbidden = state.queues().ancestors(job.queue).find_map(|queue| {
            let limits = QueueLimits::new(&queue.settings, state.queues().rules(), pool, capacity);
            let (per_user, limit) = limits.forbids(&need.total)?;
            Some(cap_reason(queue, per_user.then_some(job), limit, &Default::default(), &need.total))
        });
        let failure = state.provisioning().failures.get(pool).filter(|failure| failure.until > now);
        let reason = forbidden.unwrap_or_else(|| {
            match (pool.clone(), state.provisioning().count(pool, ProvisionStage::Requested), failure) {
                (pool, 0, Some(failure)) => Reason::PoolBackingOff {
                    pool,
                    cause: failure.cause.clone(),
                    left: failure.until.since(now),
                },
                (pool, 0, _) if state.pool_size(&pool) >= scaling.max_nodes => {
                    Reason::PoolAtLimit { pool, limit: scaling.max_nodes }
                }
                // A task fits a new node, but a gang may need busy ones too.
                (pool, 0, _) if need.one_task().is_none() && !autoscale::would_grow(state, &pool, now) => {
                    Reason::PoolTooBusy { pool, limit: scaling.max_nodes }
                }
                (pool, nodes, _) => Reason::Growing { pool, nodes },
            }
        });
        let is_last = matches!(reason, Reason::Growing { .. });
        reasons.push((pool.clone(), reason));
        if is_last {
            break;
        }
    }
    reasons
}

fn leased(state: &State, job: &Job) -> impl Iterator<Item = Reason> {
    let mut by_node = BTreeMap::<_, u32>::new();
    let nodes = job.live_attempts().filter_map(|(_, attempt)| state.nodes().get(attempt.node));
    nodes
        .filter(|node| !node.is_ready())
        .for_each(|node| *by_node.entry(node.spec.name.clone()).or_default() += 1);
    by_node.into_iter().take(NODES_NAMED).map(|(node, tasks)| Reason::Leased { tasks, node })
}

fn draining(state: &State, job: &Job, group: u32, need: &Need) -> Option<Reason> {
    let mut nodes = state.nodes().all().values().filter(|node| {
        node.is_ready()
            && node.drain.is_some()
            && may_use(state, job, group, &node.spec.pool)
            && need
                .parts
                .iter()
                .any(|part| part.request.fits_in(&node.spec.capacity) && node.spec.passes(&part.filter))
    });
    Some(Reason::Draining { node: nodes.next()?.spec.name.clone(), nodes: 1 + nodes.count() as u64 })
}

fn holds(state: &State, job: &Job, group: u32) -> Vec<Reason> {
    let mut by_node = BTreeMap::<_, (u32, u32)>::new();
    for (node, hold) in
        state.nodes().nominations_of(job.id).filter(|(_, hold)| job.spec.unit_of(group).contains(&hold.group))
    {
        let (tasks, victims) = by_node.entry(node.spec.name.clone()).or_default();
        *tasks += 1;
        *victims += hold.victims;
    }
    by_node
        .into_iter()
        .take(NODES_NAMED)
        .map(|(node, (tasks, victims))| Reason::Held { tasks, node, victims })
        .collect()
}

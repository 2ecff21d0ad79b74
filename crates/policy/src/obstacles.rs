//! Why an adapter's tasks wait, and how many of them more nodes would help. Another system's autoscaler knows
//! nothing of queues, so it must be shown only those.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use allot_model::{DEFAULT_POOL, Filter, Name, Obstacle, QueueId, Resources, Timestamp};
use allot_state::{Admission, Job, State};
use rustc_hash::FxHashMap;

use crate::Planner;
use crate::bounds::QueueLimits;

/// Jobs that are alike share one explanation. Past so many, the rest get none.
const EXPLANATIONS: usize = 256;

impl Planner {
    pub fn obstacles(&mut self, state: &State, adapter: &Name, now: Timestamp) -> Vec<Obstacle> {
        let mut jobs = Vec::from_iter(
            state.jobs().live().filter(|job| job.is_driven_by(adapter) && job.counts().waiting > 0),
        );
        jobs.sort_by_key(|job| (Reverse(job.spec.priority), job.id));
        let mut headroom = Headroom::default();
        let mut explained = FxHashMap::default();
        let mut obstacles = Vec::new();
        for job in jobs {
            let waiting = || (0..job.groups.len()).filter(|at| job.groups[*at].counts().waiting > 0);
            let asks = Vec::from_iter(
                waiting().map(|at| &job.spec.groups[at]).map(|it| (&it.name, &it.request, &it.filter)),
            );
            let kind = (job.queue, &job.user, job.admitted, job.spec.gang.then_some(job.id), asks);
            let is_affordable = explained.len() < EXPLANATIONS;
            let reasons = explained.entry(kind).or_insert_with(|| {
                if is_affordable { self.explain(state, job, now).reasons } else { Vec::new() }
            });
            for (group, headroom) in waiting().zip(headroom.take(state, job, waiting())) {
                let name = &job.spec.groups[job.spec.unit_of(group as u32).start as usize].name;
                let own = Vec::from_iter(
                    reasons.iter().filter(|reason| reason.group.as_ref().is_none_or(|about| about == name)),
                );
                obstacles.push(Obstacle {
                    job: job.id,
                    group: group as u32,
                    headroom,
                    kind: own.first().map(|reason| reason.kind.clone()).unwrap_or_default(),
                    message: Vec::from_iter(own.iter().map(|reason| reason.message.as_str())).join("; "),
                });
            }
        }
        obstacles
    }
}

#[derive(Default)]
struct Headroom {
    /// To the waiting tasks that have been counted: by queue and pool, and for one user or for all.
    promised: FxHashMap<(QueueId, Name, Option<Name>), Resources>,
    matching_pools: FxHashMap<Filter, BTreeSet<Name>>,
    /// With the jobs let in that wait only for a node that could hold them.
    gate: Option<Admission>,
}

impl Headroom {
    /// For each of these groups.
    fn take(&mut self, state: &State, job: &Job, groups: impl Iterator<Item = usize>) -> Vec<u64> {
        let groups = Vec::from_iter(groups);
        let waiting = |at: usize| u64::from(job.groups[at].counts().waiting);
        if !job.admitted {
            let gate = self.gate.get_or_insert_with(|| state.admission().clone());
            if gate.limit_reached(state.queues(), job.queue, &job.user).is_some() {
                return vec![0; groups.len()];
            }
            gate.admit(job, state.queues());
        }
        if !job.spec.gang {
            return groups
                .iter()
                .map(|&at| self.promise(state, job, at, &job.spec.groups[at].request, waiting(at)))
                .collect();
        }
        let mut total = Resources::ZERO;
        groups.iter().for_each(|&at| total.add_times(&job.spec.groups[at].request, waiting(at)));
        let fits = self.promise(state, job, 0, &total, 1) > 0;
        groups.iter().map(|&at| if fits { waiting(at) } else { 0 }).collect()
    }

    /// How many such tasks the caps allow, in the cheapest pool that could run one. Counts `wanted` of them.
    fn promise(&mut self, state: &State, job: &Job, group: usize, request: &Resources, wanted: u64) -> u64 {
        let queues = state.queues();
        let caps_in =
            |pool: &Name| {
                // A percentage cannot bind a pool that has yet to get its first node.
                let vast = request.iter().map(|(resource, _)| (resource, u64::MAX)).collect();
                let capacity = state.nodes().pools().get(pool).unwrap_or(&vast);
                Vec::from_iter(queues.ancestors(job.queue).map(|queue| {
                    (queue.id, QueueLimits::new(&queue.settings, queues.rules(), pool, capacity))
                }))
            };
        let pools = self.pools_for(state, job, group).into_iter();
        let Some((caps, pool)) = pools
            .map(|pool| (caps_in(&pool), pool))
            .find(|(caps, _)| caps.iter().all(|(_, limits)| limits.forbids(request).is_none()))
        else {
            return 0;
        };
        let mut binding = Vec::new();
        for (queue, limits) in caps {
            if !limits.cap.is_empty() {
                let used = queues.usage(queue, &pool).cloned().unwrap_or_default();
                binding.push(((queue, pool.clone(), None), limits.cap, used));
            }
            if !limits.user_cap.is_empty() {
                let used = queues.of_user(&job.user, &pool, queue).live;
                binding.push(((queue, pool.clone(), Some(job.user.clone())), limits.user_cap, used));
            }
        }
        let allowed = binding.iter().map(|(key, cap, used)| {
            cap.admits(&used.plus(self.promised.get(key).unwrap_or(&Resources::ZERO)), request)
        });
        let allowed = allowed.min().unwrap_or(u64::MAX);
        binding.into_iter().for_each(|(key, ..)| {
            self.promised.entry(key).or_default().add_times(request, allowed.min(wanted))
        });
        allowed
    }

    /// Cheapest first: the open ones that have a node which it may use or, if none has, all that are open.
    fn pools_for(&mut self, state: &State, job: &Job, group: usize) -> Vec<Name> {
        let matching =
            self.matching_pools.entry(state.filter(job, group as u32)).or_insert_with_key(|filter| {
                let nodes = state.nodes().all().values().filter(|node| node.spec.passes(filter));
                nodes.map(|node| node.spec.pool.clone()).collect()
            });
        let rules = state.queues().rules();
        let is_open = |pool: &Name| state.is_open(pool, job);
        let mut pools = Vec::from_iter(matching.iter().filter(|pool| is_open(pool)).cloned());
        if matching.is_empty() {
            pools.extend(rules.pools.keys().cloned().chain([DEFAULT_POOL.into()]).filter(is_open));
        }
        pools.sort_by(|a, b| rules.rank(a).cmp(&rules.rank(b)));
        pools
    }
}

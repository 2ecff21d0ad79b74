//! Which jobs get past the limits on running jobs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use allot_model::{JobId, Name, Precedence};
use allot_state::{Admission, AdmissionKey, Job, State};

use crate::bounds::QueueLimits;
use crate::ledger::pool::Pool;
use crate::need::Need;
use crate::prospects::may_use;

/// Least first: the leaf with the fewest running jobs, then as tasks take turns within a leaf.
type Turn = (u32, Reverse<i32>, u32, Reverse<i32>, JobId);

pub(crate) fn choose(state: &State, pools: &BTreeMap<Name, Pool>, most: usize) -> Vec<JobId> {
    let mut gate = state.admission().clone();
    let queues = state.queues();
    // The first job after `key` of the same user in the same leaf. One that cannot start must not take a place.
    let next_in_lane = |gate: &Admission, key: &AdmissionKey| {
        let lane = state.admission().waiting().range::<_, AdmissionKey>((Excluded(key), Unbounded));
        let lane = lane.take_while(|(leaf, user, ..)| (leaf, user) == (&key.0, &key.1));
        let mut jobs = lane.filter_map(|key| Some((key, state.jobs().get(key.3)?)));
        gate.limit_reached(queues, key.0, &key.1).is_none().then_some(())?;
        jobs.find(|(_, job)| could_start(state, pools, job)).map(|(key, _)| (turn(state, gate, key), key))
    };
    let mut heads = BTreeSet::new();
    let mut next = state.admission().waiting().get_min();
    while let Some((leaf, user, ..)) = next {
        heads.extend(next_in_lane(&gate, &(*leaf, user.clone(), Reverse(i32::MAX), JobId(0))));
        next =
            state.admission().waiting().get_next(&(*leaf, user.clone(), Reverse(i32::MIN), JobId(u64::MAX)));
    }
    let mut admitted = Vec::new();
    while admitted.len() < most
        && let Some((filed, key)) = heads.pop_first()
    {
        let Some(job) =
            state.jobs().get(key.3).filter(|_| gate.limit_reached(queues, key.0, &key.1).is_none())
        else {
            continue;
        };
        let now = turn(state, &gate, key);
        if now == filed {
            gate.admit(job, queues);
            admitted.push(job.id);
            heads.extend(next_in_lane(&gate, key));
        } else {
            heads.insert((now, key));
        }
    }
    admitted
}

fn turn(state: &State, gate: &Admission, (leaf, user, priority, job): &AdmissionKey) -> Turn {
    let priority_first =
        state.queues().get(*leaf).is_some_and(|queue| queue.settings.precedence == Precedence::PriorityFirst);
    let class = if priority_first { *priority } else { Reverse(0) };
    (gate.admitted(*leaf, None), class, gate.admitted(*leaf, Some(user)), *priority, *job)
}

/// Whether one of its tasks could run, were the cluster empty.
fn could_start(state: &State, pools: &BTreeMap<Name, Pool>, job: &Job) -> bool {
    let allows = |pool: &Pool, need: &Need| {
        pool.room.could_hold(need)
            && state.queues().ancestors(job.queue).all(|queue| {
                QueueLimits::new(
                    &queue.settings,
                    state.queues().rules(),
                    &pool.name,
                    pool.accounts.capacity(),
                )
                .forbids(&need.total)
                .is_none()
            })
    };
    let mut first = (0..job.groups.len() as u32).filter(|&group| {
        job.spec.unit_of(group).start == group && job.groups[group as usize].startable() > 0
    });
    first.any(|group| {
        let need = Need::of(state, job, group);
        pools.values().any(|pool| may_use(state, job, group, &pool.name) && allows(pool, &need))
    })
}

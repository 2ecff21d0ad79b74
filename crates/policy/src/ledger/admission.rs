//! Admission: chooses which waiting jobs get past the limits on running jobs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use allot_model::{JobId, Name, Precedence};
use allot_state::{Admission, AdmissionKey, Job, State};

use super::pool::Pool;
use crate::feasibility::{exceeded_cap, may_use};
use crate::need::{Need, first_groups};

/// The order of admission, least first: the leaf with the fewest running jobs, and then the order that tasks
/// have within a leaf.
type Turn = (u32, Reverse<i32>, u32, Reverse<i32>, JobId);

pub(crate) fn choose(state: &State, pools: &BTreeMap<Name, Pool>, most: usize) -> Vec<JobId> {
    let mut admission = state.admission().clone();
    let queues = state.queues();
    let waiting = state.admission().waiting();
    // Finds the first job after `key` of the same user in the same leaf. A job that cannot start is skipped,
    // so that it does not use up the limit.
    let next_of_user = |admission: &Admission, key: &AdmissionKey| {
        let later = waiting.range::<_, AdmissionKey>((Excluded(key), Unbounded));
        let later = later.take_while(|(leaf, user, ..)| (leaf, user) == (&key.0, &key.1));
        let mut jobs = later.filter_map(|key| Some((key, state.jobs().get(key.3)?)));
        if admission.limit_reached(queues, key.0, &key.1).is_some() {
            return None;
        }
        let (key, _) = jobs.find(|(_, job)| could_start(state, pools, job))?;
        Some((turn(state, admission, key), key))
    };
    let mut heads = BTreeSet::new();
    let mut next = waiting.get_min();
    while let Some((leaf, user, ..)) = next {
        heads.extend(next_of_user(&admission, &(*leaf, user.clone(), Reverse(i32::MAX), JobId(0))));
        next = waiting.get_next(&(*leaf, user.clone(), Reverse(i32::MIN), JobId(u64::MAX)));
    }
    let mut admitted = Vec::new();
    while admitted.len() < most
        && let Some((stored, key)) = heads.pop_first()
    {
        let is_allowed = admission.limit_reached(queues, key.0, &key.1).is_none();
        let Some(job) = state.jobs().get(key.3).filter(|_| is_allowed) else { continue };
        let now = turn(state, &admission, key);
        if now == stored {
            admission.admit(job, queues);
            admitted.push(job.id);
            heads.extend(next_of_user(&admission, key));
        } else {
            heads.insert((now, key));
        }
    }
    admitted
}

fn turn(state: &State, admission: &Admission, (leaf, user, priority, job): &AdmissionKey) -> Turn {
    let priority_first =
        state.queues().get(*leaf).is_some_and(|queue| queue.settings.precedence == Precedence::PriorityFirst);
    let class = if priority_first { *priority } else { Reverse(0) };
    (admission.admitted(*leaf, None), class, admission.admitted(*leaf, Some(user)), *priority, *job)
}

/// Whether one of the job's tasks could run if the cluster were empty.
fn could_start(state: &State, pools: &BTreeMap<Name, Pool>, job: &Job) -> bool {
    first_groups(job).filter(|group| job.groups[*group as usize].startable() > 0).any(|group| {
        let need = Need::of(state, job, group);
        pools.iter().any(|(name, pool)| {
            may_use(state, job, group, name)
                && pool.nodes.could_fit(&need)
                && exceeded_cap(state, job, &need.total, name, &pool.accounts.capacity).is_none()
        })
    })
}

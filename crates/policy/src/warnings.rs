//! What to tell someone whose job is accepted but cannot start as things stand.

use allot_model::{Name, Reason, Resources};
use allot_state::{Job, State};

use crate::bounds::QueueLimits;
use crate::need::Need;
use crate::prospects::{hopeless, largest_capacities, may_use};

/// Checking many groups against many nodes must not hold up a submission.
const MOST_WARNINGS: usize = 3;

pub fn submission_warnings(state: &State, job: &Job) -> Vec<String> {
    let warning = |group: u32| {
        let need = Need::of(state, job, group);
        let name = &job.spec.groups[group as usize].name;
        let subject =
            if job.groups.len() == 1 || job.spec.gang { "the job".into() } else { format!("group {name}") };
        match &hopeless(state, job, group, &need)[..] {
            [] => {}
            [Reason::NoNodes { pool }] => {
                let place = pool.as_ref().map_or("the cluster".into(), |pool| format!("pool {pool}"));
                return Some(format!("{place} has no ready node, so the job waits until one joins"));
            }
            reasons => {
                return Some(format!(
                    "{subject} waits: {}",
                    Vec::from_iter(reasons.iter().map(Reason::message)).join("; ")
                ));
            }
        }
        let pools = largest_capacities(state, |pool| may_use(state, job, group, pool));
        let stopped_in = |(pool, capacity): (&Name, &Resources)| {
            state.queues().ancestors(job.queue).find_map(|queue| {
                let (per_user, _) = QueueLimits::new(&queue.settings, state.queues().rules(), pool, capacity)
                    .forbids(&need.total)?;
                Some((queue, if per_user { "user_max" } else { "max" }))
            })
        };
        let caps: Vec<_> = pools.iter().map(stopped_in).collect::<Option<_>>()?;
        let (queue, key) = caps.first()?;
        let asker = if need.one_task().is_some() { "each task" } else { "the gang" };
        Some(format!(
            "{asker} of group {name} asks for {}, more than the {key} of {}, so it waits until that is raised",
            need.total, queue.path
        ))
    };
    let waiting =
        (0..job.groups.len() as u32).filter(|group| job.groups[*group as usize].counts().waiting > 0);
    let firsts = waiting.filter(|group| job.spec.unit_of(*group).start == *group);
    let mut warnings: Vec<_> = firsts.filter_map(warning).take(MOST_WARNINGS).collect();
    warnings.dedup();
    warnings.extend(job.summary().reason.map(|reason| format!("the job has ended already: {reason}")));
    warnings
}

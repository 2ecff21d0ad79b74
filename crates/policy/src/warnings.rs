//! Warnings for a job that is accepted but cannot start in the cluster as it is.

use allot_model::Reason;
use allot_state::{Job, State};

use crate::feasibility::{at_least_one_node, exceeded_cap, largest_capacities, may_use, why_infeasible};
use crate::ledger::budgets::over_budget;
use crate::need::{Need, first_groups};

/// Checking many groups against many nodes must not delay a submission.
const MOST_WARNINGS: usize = 3;

pub fn submission_warnings(state: &State, job: &Job) -> Vec<String> {
    let waiting = first_groups(job).filter(|group| job.groups[*group as usize].counts().waiting > 0);
    let mut warnings =
        Vec::from_iter(waiting.filter_map(|group| warning(state, job, group)).take(MOST_WARNINGS));
    warnings.dedup();
    warnings.extend(job.summary().reason.map(|reason| format!("the job has ended already: {reason}")));
    warnings
}

fn warning(state: &State, job: &Job, group: u32) -> Option<String> {
    let need = Need::asked_by(state, job, group);
    let name = &job.spec.groups[group as usize].name;
    let reasons = why_infeasible(state, job, group, &need);
    if let [Reason::NoNodes { pool }] = &reasons[..] {
        let place = pool.as_ref().map_or("the cluster".into(), |pool| format!("pool {pool}"));
        return Some(format!("{place} has no ready node, so the job waits until one joins"));
    }
    let is_whole_job = job.groups.len() == 1 || job.spec.gang;
    let subject = if is_whole_job { "the job".into() } else { format!("group {name}") };
    if !reasons.is_empty() {
        let messages = Vec::from_iter(reasons.iter().map(Reason::message));
        return Some(format!("{subject} waits: {}", messages.join("; ")));
    }
    let pools = largest_capacities(state, |pool| may_use(state, job, group, pool));
    let budgets = pools
        .keys()
        .map(|pool| over_budget(state, job, group, pool, None, state.clock()).filter(exceeds_whole_budget));
    if let Some([reason, ..]) = budgets.collect::<Option<Vec<_>>>().as_deref() {
        return Some(format!("{subject} waits: {}", reason.message()));
    }
    let need = at_least_one_node(state, job, group, need);
    let caps = pools.iter().map(|(pool, capacity)| exceeded_cap(state, job, &need.total, pool, capacity));
    let &(queue, per_user, _) = caps.collect::<Option<Vec<_>>>()?.first()?;
    let key = if per_user { "user_max" } else { "max" };
    let asker = if need.one_task().is_some() { "each task" } else { "the gang" };
    Some(format!(
        "{asker} of group {name} asks for {}, more than the {key} of {}, so it waits until that is raised",
        need.total, queue.path
    ))
}

/// Whether no renewal of the budget would let the task start.
fn exceeds_whole_budget(reason: &Reason) -> bool {
    matches!(reason, Reason::OverBudget { amount, needed, .. } if amount.limit == 0.0 || *needed > amount.limit)
}

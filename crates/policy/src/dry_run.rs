//! A dry run of a submission, which uses the scheduler's own code to predict what the job would do.

use allot_model::{Rehearsal, Start, Timestamp};
use allot_state::{Decision, Job, State};

use crate::planner::Planner;
use crate::warnings::submission_warnings;

impl Planner {
    /// `state` is a copy of the state to which the job has been submitted.
    pub fn dry_run(mut self, state: &State, job: &Job, now: Timestamp) -> Rehearsal {
        let sized = self.with_node_sizes(state, job, now);
        let state = sized.as_ref().unwrap_or(state);
        let job = state.jobs().get(job.id).map_or(job, AsRef::as_ref);
        let mut reasons = self.explain(state, job, now).reasons;
        let warnings = submission_warnings(state, job);
        let mut tasks_now = 0;
        for decision in self.allocate(state, now) {
            if let Decision::Plan(plan) = decision {
                tasks_now +=
                    plan.iter().filter(|own| own.job == job.id).map(|own| u64::from(own.count)).sum::<u64>();
            }
        }
        let has = |kind: &str| reasons.iter().any(|reason| reason.kind == kind);
        let starts_now = tasks_now > 0 || has("starting");
        let is_possible = warnings.is_empty() || has("no_nodes") || has("draining") || has("pool_growing");
        reasons.retain(|reason| reason.kind != "starting");
        let starts = match (is_possible, starts_now) {
            (false, _) => Start::Never,
            (true, true) => Start::Now,
            (true, false) => Start::Later,
        };
        Rehearsal { queue: job.queue_path.clone(), starts, tasks_now, reasons, warnings }
    }
}

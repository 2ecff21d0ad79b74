//! What would become of a job, by the scheduler's own code.

use allot_model::{Rehearsal, Start, Timestamp};
use allot_state::{Decision, Job, State};

use crate::{Planner, submission_warnings};

impl Planner {
    /// `state` is a copy that has the job.
    pub fn rehearse(mut self, state: &State, job: &Job, now: Timestamp) -> Rehearsal {
        let mut reasons = self.explain(state, job, now).reasons;
        let warnings = submission_warnings(state, job);
        let runs = self.allocate(state, now).into_iter().flat_map(|decision| match decision {
            Decision::Plan(runs) => runs,
            _ => Vec::new(),
        });
        let tasks_now = runs.filter(|run| run.job == job.id).map(|run| u64::from(run.count)).sum();
        let is_starting = reasons.iter().any(|reason| reason.kind == "starting");
        let awaits_nodes =
            reasons.iter().any(|reason| ["no_nodes", "draining", "pool_growing"].contains(&&*reason.kind));
        reasons.retain(|reason| reason.kind != "starting");
        let starts = match warnings.is_empty() || awaits_nodes {
            false => Start::Never,
            true if tasks_now > 0 || is_starting => Start::Now,
            true => Start::Later,
        };
        Rehearsal { queue: job.queue_path.clone(), starts, tasks_now, reasons, warnings }
    }
}

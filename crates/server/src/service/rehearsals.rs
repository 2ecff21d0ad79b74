//! Trying a job on a copy of the state.

use std::sync::Arc;

use allot_api::{proto, required};
use allot_model::JobSpec;
use allot_policy::Planner;
use allot_state::{Change, Job, Reply, State};

use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::server::Server;

impl Caller {
    /// The job that a submission would make, and the state that would have it.
    pub(super) fn try_out(&self, spec: Arc<JobSpec>) -> Result<(Arc<Job>, State)> {
        match self
            .state
            .dry_run(self.identity(), Change::Submit(spec))
            .map_err(|rejection| self.refuse(&rejection))?
        {
            (Reply::Submitted { job, .. }, state) if let Some(job) = state.jobs().get(job).cloned() => {
                Ok((job, state))
            }
            (other, _) => Err(Error::unexpected(&other)),
        }
    }
}

impl Server {
    pub(crate) async fn rehearse(
        self: &Arc<Self>,
        caller: Caller,
        request: proto::RehearseRequest,
    ) -> Result<proto::Rehearsal> {
        let mut spec: JobSpec = required(request.spec, "spec")?;
        // They have not been uploaded.
        spec.groups
            .iter_mut()
            .flat_map(|group| &mut group.launch)
            .for_each(|launch| (launch.inputs, launch.sweep) = Default::default());
        let (job, state) = caller.try_out(spec.into())?;
        // The observer must place nothing, so only its turn is taken.
        Ok(self.observe(move |_, _, now| Planner::default().rehearse(&state, &job, now)).await?.into())
    }
}

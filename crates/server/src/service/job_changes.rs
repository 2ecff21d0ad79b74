//! Retrying, updating and holding jobs.

use std::sync::Arc;

use allot_api::{proto, required};
use allot_model::JobChange;
use allot_state::{Change, Reply};

use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::server::Server;

impl Server {
    pub(crate) async fn change_job(
        &self,
        caller: Caller,
        request: proto::ChangeJobRequest,
    ) -> Result<proto::ChangeJobResponse> {
        let job = required(request.job, "job")?;
        let change: Arc<JobChange> = Arc::new(required(request.change, "change")?);
        let may_strand = matches!(*change, JobChange::Retry { .. } | JobChange::Update(_));
        let changed = match self.change(&caller, &request.request_id, Change::Job { job, change }).await? {
            Reply::JobChanged(changed) => changed,
            other => return Err(Error::unexpected(&other)),
        };
        let state = if may_strand { self.fresh_state().await.ok() } else { None };
        let warnings = state.and_then(|state| {
            Some(allot_policy::submission_warnings(
                &state,
                state.jobs().get(changed.id).filter(|job| job.is_live())?,
            ))
        });
        Ok(proto::ChangeJobResponse {
            id: changed.id.0,
            tasks: changed.tasks,
            revived: changed.revived.iter().map(|job| job.0).collect(),
            warnings: warnings.unwrap_or_default(),
        })
    }
}

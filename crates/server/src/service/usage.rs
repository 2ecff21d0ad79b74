//! What has been used, and what has been taken back.

use allot_api::proto;
use allot_model::{Dimension, QueuePath, Timestamp};
use allot_state::Rejection;

use super::{aside, page_size};
use crate::auth::Caller;
use crate::error::Result;
use crate::server::Server;

impl Server {
    pub(crate) async fn get_usage(
        &self,
        caller: Caller,
        request: proto::GetUsageRequest,
    ) -> Result<proto::Usage> {
        let mut by = Vec::<Dimension>::new();
        for word in &request.by {
            let dimension = word.parse()?;
            by.extend((!by.contains(&dimension)).then_some(dimension));
        }
        let now = caller.state.clock_at(std::time::SystemTime::now().into());
        aside(move || {
            caller.state.usage_report(Timestamp(now.0.saturating_sub(request.span_ms)), now, &by).into()
        })
        .await
    }

    pub(crate) async fn get_history(
        &self,
        caller: Caller,
        request: proto::GetHistoryRequest,
    ) -> Result<proto::GetHistoryResponse> {
        let path: QueuePath = request.queue.parse()?;
        let queue = caller
            .state
            .queues()
            .at(&path)
            .ok_or_else(|| caller.refuse(&Rejection::NoSuchQueue(path.clone())))?;
        Ok(proto::GetHistoryResponse {
            histories: self.history.of(&caller.state, queue).into_iter().map(Into::into).collect(),
        })
    }

    pub(crate) async fn list_preemptions(
        &self,
        caller: Caller,
        request: proto::ListPreemptionsRequest,
    ) -> Result<proto::ListPreemptionsResponse> {
        let newest = caller.state.preemptions().iter().rev().take(page_size(request.limit));
        Ok(proto::ListPreemptionsResponse {
            preemptions: newest.map(|record| (**record).clone().into()).collect(),
        })
    }
}

//! Listing pools; draining, resuming and removing nodes.

use std::time::Duration;

use allot_api::proto::change_node_request::Change as Asked;
use allot_api::{proto, required};
use allot_model::{check_identifier, check_text, limits};
use allot_state::{Change, NodeChange, Reply};

use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::server::Server;

impl Server {
    pub(crate) async fn list_pools(
        &self,
        caller: Caller,
        _: proto::ListPoolsRequest,
    ) -> Result<proto::ListPoolsResponse> {
        Ok(proto::ListPoolsResponse {
            pools: caller.state.pool_views(caller.identity()).into_iter().map(Into::into).collect(),
        })
    }

    pub(crate) async fn change_node(
        &self,
        caller: Caller,
        request: proto::ChangeNodeRequest,
    ) -> Result<proto::ChangeNodeResponse> {
        check_identifier("node", &request.node)?;
        let mut reason = None;
        let change = match required(request.change, "change")? {
            Asked::Drain(drain) if drain.deadline_ms > Some(limits::DURATION_SECS * 1000) => {
                return Err(Error::invalid_argument("the deadline is more than ten years away"));
            }
            Asked::Drain(drain) => {
                drain.reason.iter().try_for_each(|reason| check_text("the reason", reason))?;
                reason = drain.reason.map(Into::into);
                NodeChange::Drain { deadline: drain.deadline_ms.map(Duration::from_millis) }
            }
            Asked::Resume(_) => NodeChange::Resume,
            Asked::Remove(_) => NodeChange::Remove,
        };
        match self
            .change(&caller, &request.request_id, Change::Node { name: request.node.into(), change, reason })
            .await?
        {
            Reply::Done => Ok(proto::ChangeNodeResponse {}),
            other => Err(Error::unexpected(&other)),
        }
    }
}

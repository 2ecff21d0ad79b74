//! Takes a step request to a node's agent, through whichever server has its stream.

use std::time::Duration;

use allot_api::proto::{OutputRequest, StepReply, StepRequest};
use allot_model::NodeId;
use allot_raft::ServerId;
use futures_util::FutureExt;
use futures_util::future::select_ok;

use crate::server::Server;

/// How much longer than the request's own wait an agent may take.
const AGENT_TIMEOUT: Duration = Duration::from_secs(3);
const PEER_TIMEOUT: Duration = Duration::from_secs(4);

impl Server {
    /// `owner` is the number of the user whose job it is. `None` if the node's agent does not answer.
    pub(super) async fn route_step(
        &self,
        node: NodeId,
        owner: u64,
        request: StepRequest,
    ) -> Option<StepReply> {
        let route = self.step_routes.to(node);
        let reply = match *route.get_or_init(|| self.find_stream_of(node)).await {
            None => None,
            Some(server) if server == self.replica.me().id => self.ask_own_agent(node, owner, request).await,
            Some(peer) => {
                let timeout = wait_of(&request) + PEER_TIMEOUT;
                self.relay_step_through(peer, node, owner, request, timeout).await
            }
        };
        if reply.is_none() {
            self.step_routes.forget(node, &route);
        }
        reply
    }

    /// `None` if the node's stream is not here, or its agent does not answer in time.
    pub async fn ask_own_agent(&self, node: NodeId, owner: u64, request: StepRequest) -> Option<StepReply> {
        let timeout = wait_of(&request) + AGENT_TIMEOUT;
        let steps = self.agents.steps_of(node)?;
        tokio::time::timeout(timeout, steps.ask(owner, request)).await.ok()?
    }

    /// A server may still have a stream that its agent has left, so the agent itself must answer.
    async fn find_stream_of(&self, node: NodeId) -> Option<ServerId> {
        let ask = |server| {
            let reply = self.read_output_through(server, node, OutputRequest::default());
            reply.map(move |reply| reply.map(|_| server).ok_or(())).boxed()
        };
        let asked = Vec::from_iter(self.replica.members().iter().map(|member| ask(member.id)));
        if asked.is_empty() { None } else { select_ok(asked).await.ok().map(|(server, _)| server) }
    }
}

fn wait_of(request: &StepRequest) -> Duration {
    Duration::from_millis(request.wait_ms.into())
}

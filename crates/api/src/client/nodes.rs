//! Calls about one node, and about pools.

use std::time::Duration;

use allot_model::{NodeView, PoolView};

use super::failover::{Kind, call};
use super::{Client, Result, decode, decode_all, request_id};
use crate::proto::change_node_request::{Change, Drain, Remove, Resume};
use crate::{millis, proto};

impl Client {
    /// Lists the pools, cheapest first.
    pub async fn pools(&self) -> Result<Vec<PoolView>> {
        decode_all(call!(self, Kind::Read, list_pools, proto::ListPoolsRequest {}).await?.pools)
    }

    pub async fn node(&self, name: &str) -> Result<Option<NodeView>> {
        let request = proto::ListNodesRequest { from: name.into(), limit: 1, ..Default::default() };
        let first = call!(self, Kind::Read, list_nodes, request).await?.nodes.into_iter().next();
        first.filter(|node| node.name == name).map(decode).transpose()
    }

    /// Stops giving the node new tasks. A task that still runs after `deadline` is stopped and requeued.
    pub async fn drain_node(
        &self,
        name: &str,
        deadline: Option<Duration>,
        reason: Option<String>,
    ) -> Result<()> {
        self.change_node(name, Change::Drain(Drain { deadline_ms: deadline.map(millis), reason })).await
    }

    pub async fn resume_node(&self, name: &str) -> Result<()> {
        self.change_node(name, Change::Resume(Resume {})).await
    }

    /// Removes a node. This is refused while the node has live tasks.
    pub async fn remove_node(&self, name: &str) -> Result<()> {
        self.change_node(name, Change::Remove(Remove {})).await
    }

    async fn change_node(&self, name: &str, change: Change) -> Result<()> {
        let request =
            proto::ChangeNodeRequest { request_id: request_id(), node: name.into(), change: Some(change) };
        call!(self, Kind::Change, change_node, request).await.map(drop)
    }
}

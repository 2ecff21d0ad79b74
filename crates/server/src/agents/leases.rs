//! Renews the leases of nodes whose tasks must stop or pause in a network partition.
//!
//! The leader first records the request, which restarts its timer for that node. Only then does it confirm
//! that it still leads and that the node is not lost. Any leader that replaces the node's tasks, in this
//! leader epoch or a later one, therefore starts its timer after the node started its own.

use std::sync::Arc;
use std::time::Duration;

use allot_model::NodeId;
use allot_state::ReadyPeriod;

use crate::peer_proto::Leases;
use crate::server::Server;

/// The pause between calls to the leader, so that each call carries many nodes.
const BATCH_PAUSE: Duration = Duration::from_millis(20);

/// A request that fails is not retried, because the next heartbeat makes a new one.
pub async fn relay_renewals(server: Arc<Server>) {
    let renewals = &server.agents.renewals;
    let mut leadership = server.replica.leadership();
    loop {
        renewals.not_empty.notified().await;
        let leader = leadership.wait_for(|now| now.leader.is_some()).await.ok().and_then(|now| now.leader);
        let waiting = std::mem::take(&mut *renewals.waiting.lock());
        let Some(leader) = leader.filter(|_| !waiting.is_empty()) else { continue };
        let ready_since = waiting.iter().map(|(node, (since, _))| (node.0, *since)).collect();
        let renewed = tokio::select! {
            renewed = server.request_leases(leader, Leases { ready_since }) => renewed.unwrap_or_default(),
            _ = leadership.wait_for(|now| now.leader != Some(leader)) => Leases::default(),
        };
        for (_, (_, grant)) in
            waiting.into_iter().filter(|(node, _)| renewed.ready_since.contains_key(&node.0))
        {
            let _ = grant.send(());
        }
        tokio::time::sleep(BATCH_PAUSE).await;
    }
}

impl Server {
    /// The leader's side: returns the leases that it renews. `None` if this server is not the leader.
    pub async fn renew_leases(&self, mut leases: Leases) -> Option<Leases> {
        let leader_epoch =
            self.scheduler.note_renewals(leases.ready_since.keys().copied().map(NodeId).collect()).await?;
        let state = self.fresh_state().await.ok().filter(|state| state.leader_epoch() == leader_epoch)?;
        leases.ready_since.retain(|&node, &mut since| {
            let node = NodeId(node);
            state
                .nodes()
                .get(node)
                .is_some_and(|known| known.ready_period() == Some(ReadyPeriod { node, since }))
        });
        metrics::counter!("allot_lease_renewals_total").increment(leases.ready_since.len() as u64);
        Some(leases)
    }
}

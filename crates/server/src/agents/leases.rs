//! Renews the leases of nodes whose tasks must stop when they are cut off.
//!
//! The leader first notes the request, which starts its wait for that node afresh. Only then does it confirm
//! that it still reigns and that the node is not lost. So whoever replaces the node's tasks, in this reign or a
//! later one, starts to wait after the heartbeat was sent from which the node times its lease.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use allot_model::NodeId;
use allot_state::ReadyPeriod;
use tokio::sync::{Notify, oneshot};

use crate::server::Server;

/// Between calls to the leader, so that each carries many nodes.
const GATHERING: Duration = Duration::from_millis(20);

/// The start of each node's spell, by its id. A spell has one incarnation, so no other agent can have its lease.
#[derive(prost::Message)]
pub(crate) struct Lessees {
    #[prost(btree_map = "uint32, uint64", tag = "1")]
    spells: BTreeMap<u32, u64>,
}

/// The requests that wait for the next call.
#[derive(Default)]
pub(super) struct Renewals {
    waiting: Mutex<HashMap<NodeId, (u64, oneshot::Sender<()>)>>,
    bell: Notify,
}

impl Renewals {
    /// Whether a leader renewed the lease, on a request that left after this call began.
    pub(super) async fn ask(&self, spell: ReadyPeriod) -> bool {
        let (grant, granted) = oneshot::channel();
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner).insert(spell.node, (spell.since, grant));
        self.bell.notify_one();
        granted.await.is_ok()
    }
}

/// A request that fails is made good by the next heartbeat.
pub(crate) async fn relay_renewals(server: Arc<Server>) {
    let renewals = &server.sessions.renewals;
    let mut leadership = server.replica.leadership();
    loop {
        renewals.bell.notified().await;
        let leader = leadership.wait_for(|now| now.leader.is_some()).await.ok().and_then(|now| now.leader);
        let waiting = std::mem::take(&mut *renewals.waiting.lock().unwrap_or_else(PoisonError::into_inner));
        let Some(leader) = leader.filter(|_| !waiting.is_empty()) else { continue };
        let spells = waiting.iter().map(|(node, (since, _))| (node.0, *since)).collect();
        let renewed = tokio::select! {
            renewed = server.ask_for_leases(leader, Lessees { spells }) => renewed.unwrap_or_default(),
            _ = leadership.wait_for(|now| now.leader != Some(leader)) => Lessees::default(),
        };
        for (_, (_, grant)) in waiting.into_iter().filter(|(node, _)| renewed.spells.contains_key(&node.0)) {
            let _ = grant.send(());
        }
        tokio::time::sleep(GATHERING).await;
    }
}

impl Server {
    /// `None` unless this server reigns.
    pub(crate) async fn renew_leases(&self, mut lessees: Lessees) -> Option<Lessees> {
        let leader_epoch =
            self.scheduler.note_renewals(lessees.spells.keys().copied().map(NodeId).collect()).await?;
        let state = self.fresh_state().await.ok().filter(|state| state.leader_epoch() == leader_epoch)?;
        lessees.spells.retain(|&node, &mut since| {
            let node = NodeId(node);
            state
                .nodes()
                .get(node)
                .is_some_and(|known| known.ready_period() == Some(ReadyPeriod { node, since }))
        });
        metrics::counter!("allot_lease_renewals_total").increment(lessees.spells.len() as u64);
        Some(lessees)
    }
}

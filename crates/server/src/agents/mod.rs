//! Agents' streams. Each ends at whichever server its agent dialled, which feeds it from its own
//! copy of the state and relays its reports to the leader.

mod exits;
mod greeting;
mod leases;
mod registry;
mod session;
mod view;

use std::sync::Arc;

use crate::server::Server;
pub(crate) use exits::{Exits, relay_exits};
pub(crate) use greeting::attend;
pub(crate) use leases::{Lessees, relay_renewals};
pub(crate) use registry::Sessions;

/// Wakes the session of each node that has changed, and no other.
pub(crate) async fn wake_sessions(server: Arc<Server>) {
    let mut states = server.states.clone();
    let mut seen = states.borrow_and_update().nodes().all().clone();
    while states.changed().await.is_ok() {
        let nodes = states.borrow_and_update().nodes().all().clone();
        nodes.changed_since(&seen).into_iter().for_each(|id| server.sessions.wake(id));
        seen = nodes;
    }
    std::future::pending().await
}

/// Tells the leader, in batches, which nodes have been heard from. Heartbeats never enter the log.
pub(crate) async fn relay_heartbeats(server: Arc<Server>) {
    loop {
        tokio::time::sleep(server.config.heartbeat / 2).await;
        server.adapter_versions.forget_old();
        let heard = server.sessions.take_heard();
        let leader = server.replica.leadership().borrow().leader;
        // A batch that is lost is made good by the next, and a new leader starts every node afresh.
        if let Some(leader) = leader.filter(|_| !heard.is_empty()) {
            server.report_heard(leader, heard.into_iter()).await;
        }
    }
}

//! Runs the scheduler's actors while this server is the leader.

use std::sync::Arc;

use crate::server::Server;

/// Each period of leadership starts a new leader epoch, with new actors.
pub async fn schedule_while_leading(server: Arc<Server>) {
    let mut leadership = server.replica.leadership();
    while let Ok(period) =
        leadership.wait_for(|now| now.leader_period.is_some()).await.map(|now| now.leader_period)
    {
        tokio::select! {
            () = server.scheduler.lead() => {}
            _ = leadership.wait_for(|now| now.leader_period != period) => {}
        }
    }
    std::future::pending().await
}

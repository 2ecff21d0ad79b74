//! Graceful shutdown: the server hands over its leadership, calls and agents. Every step has a time limit.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::readiness::Phase;
use crate::server::Server;

/// If a transfer of leadership takes longer than this, an election is no slower.
const TRANSFER_WAIT: Duration = Duration::from_secs(1);
const CALLS_WAIT: Duration = Duration::from_secs(5);
/// Agents are disconnected over a window of time, so that they do not all reconnect at once.
const LONGEST_DISCONNECT_WINDOW: Duration = Duration::from_secs(2);
const DISCONNECT_SPACING: Duration = Duration::from_millis(1);
/// How long the last replies may take to be sent. A frozen client would never close its connection.
const CLOSE_WAIT: Duration = Duration::from_millis(500);

impl Server {
    pub async fn shut_down(&self) {
        tracing::info!("stopping; a second signal stops at once");
        self.readiness.phase.send_replace(Phase::GivingNotice);
        let has_load_balancer = self.readiness.is_watched() && self.replica.members().len() > 1;
        let notice = async {
            if has_load_balancer {
                sleep(self.config.stop_notice).await;
            }
        };
        tokio::join!(self.step_down(), notice);

        self.readiness.phase.send_replace(Phase::FinishingCalls);
        if timeout(CALLS_WAIT, self.open_calls.acquire_many(allot_model::limits::CALLS)).await.is_err() {
            tracing::warn!(
                "some calls did not finish within {CALLS_WAIT:?}; their clients will try elsewhere"
            );
        }

        let window = self.disconnect_window();
        self.readiness.phase.send_replace(Phase::DisconnectingAgents);
        sleep(window).await;
        // This server may have become the leader in the meantime, for example because another server is
        // stopping.
        self.step_down().await;

        self.readiness.phase.send_replace(Phase::ClosingConnections);
        let _ = timeout(CLOSE_WAIT, self.readiness.reaches(Phase::Closed)).await;
    }

    pub fn disconnect_window(&self) -> Duration {
        DISCONNECT_SPACING.saturating_mul(self.agents.count()).min(LONGEST_DISCONNECT_WINDOW)
    }

    async fn step_down(&self) {
        if self.replica.leadership().borrow().leader_period.is_none() || self.replica.members().len() < 2 {
            return;
        }
        match timeout(TRANSFER_WAIT, self.replica.transfer_leadership(None)).await {
            Ok(Ok(_)) => {}
            Ok(Err(cause)) => tracing::warn!("cannot hand the leadership over: {cause}"),
            Err(_) => tracing::warn!("no server took the leadership within {TRANSFER_WAIT:?}"),
        }
    }
}

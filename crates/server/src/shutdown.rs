//! Leaving the cluster's service in good order. Every step is bounded.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::readiness::Phase;
use crate::server::Server;

/// Past this, an election is no slower.
const TRANSFER_WAIT: Duration = Duration::from_secs(1);
const CALLS_WAIT: Duration = Duration::from_secs(5);
/// Over which agents are let go, so that they do not all dial again at once.
const LONGEST_DISCONNECT_WINDOW: Duration = Duration::from_secs(2);
const DISCONNECT_SPACING: Duration = Duration::from_millis(1);
/// For the last answers to be sent. A frozen client never hangs up.
const CLOSE_WAIT: Duration = Duration::from_millis(500);

impl Server {
    pub(crate) async fn shut_down(&self) {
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
        // It may have been chosen meanwhile, as by another server that is stopping.
        self.step_down().await;

        self.readiness.phase.send_replace(Phase::ClosingConnections);
        let _ = timeout(CLOSE_WAIT, self.readiness.reaches(Phase::Closed)).await;
    }

    pub(crate) fn disconnect_window(&self) -> Duration {
        DISCONNECT_SPACING.saturating_mul(self.sessions.count()).min(LONGEST_DISCONNECT_WINDOW)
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

//! Leaving the cluster's service in good order. Every step is bounded.

use std::sync::Arc;
use std::time::Duration;

use allot_state::State;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::readiness::Phase;
use crate::server::Server;

/// Past this, an election is no slower.
const HANDOVER_WAIT: Duration = Duration::from_secs(1);
const CALLS_WAIT: Duration = Duration::from_secs(5);
/// Over which agents are let go, so that they do not all dial again at once.
const RELEASE_SPREAD: Duration = Duration::from_secs(2);
const RELEASE_SPACING: Duration = Duration::from_millis(1);
/// For the last answers to be sent. A frozen client never hangs up.
const HANG_UP_WAIT: Duration = Duration::from_millis(500);

impl Server {
    pub(crate) async fn shut_down(&self) {
        tracing::info!("stopping; a second signal stops at once");
        self.readiness.phase.send_replace(Phase::GivingNotice);
        let can_be_avoided = self.readiness.is_watched() && self.replica.members().len() > 1;
        let notice = async {
            if can_be_avoided {
                sleep(self.config.stop_notice).await;
            }
        };
        tokio::join!(self.step_down(), notice);

        self.readiness.phase.send_replace(Phase::FinishingCalls);
        if timeout(CALLS_WAIT, self.calls.acquire_many(allot_model::limits::CALLS)).await.is_err() {
            tracing::warn!(
                "some calls did not finish within {CALLS_WAIT:?}; their clients will try elsewhere"
            );
        }

        let spread = self.disconnect_window();
        self.readiness.phase.send_replace(Phase::DisconnectingAgents);
        sleep(spread).await;
        // It may have been chosen meanwhile, as by another server that is stopping.
        self.step_down().await;

        self.readiness.phase.send_replace(Phase::ClosingConnections);
        let _ = timeout(HANG_UP_WAIT, self.readiness.reaches(Phase::Closed)).await;
    }

    pub(crate) fn disconnect_window(&self) -> Duration {
        RELEASE_SPACING.saturating_mul(self.sessions.count()).min(RELEASE_SPREAD)
    }

    /// For a long poll: waits for a new state, and returns false if it is time to answer without one.
    pub(crate) async fn hold(&self, states: &mut watch::Receiver<Arc<State>>, deadline: Instant) -> bool {
        tokio::select! {
            biased;
            () = self.readiness.reaches(Phase::FinishingCalls) => false,
            changed = timeout_at(deadline, states.changed()) => matches!(changed, Ok(Ok(()))),
        }
    }

    async fn step_down(&self) {
        if self.replica.leadership().borrow().leader_period.is_none() || self.replica.members().len() < 2 {
            return;
        }
        match timeout(HANDOVER_WAIT, self.replica.transfer_leadership(None)).await {
            Ok(Ok(_)) => {}
            Ok(Err(cause)) => tracing::warn!("cannot hand the leadership over: {cause}"),
            Err(_) => tracing::warn!("no server took the leadership within {HANDOVER_WAIT:?}"),
        }
    }
}

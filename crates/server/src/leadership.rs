//! Runs the scheduler's actors while this server is the leader.

use std::sync::Arc;

use allot_raft::Replica;
use allot_scheduler::Propose;
use allot_state::{Command, CommandResult, State, codec};
use futures_util::future::BoxFuture;
use tokio::sync::watch;

use crate::server::Server;

/// Lets the actors propose commands to this server's own log. It never forwards them to another leader.
pub(crate) struct LocalLog {
    pub(crate) replica: Replica,
    pub(crate) states: watch::Receiver<Arc<State>>,
}

impl Propose for LocalLog {
    fn propose(&self, command: Command) -> BoxFuture<'_, Option<CommandResult>> {
        Box::pin(async move {
            let version = self.states.borrow().version();
            let proposal = codec::encode_command(version, &command)
                .inspect_err(|error| tracing::error!(%error, "cannot propose"));
            let applied = self.replica.propose_here(proposal.ok()?.into()).await.ok()?;
            codec::decode_result(&applied.reply).ok()
        })
    }
}

/// Each period of leadership starts a new leader epoch, with new actors.
pub(crate) async fn schedule_while_leading(server: Arc<Server>) {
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

//! The settings and handles that every actor gets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{Name, Timestamp};
use allot_policy::Retention;
use allot_state::{Command, CommandResult, Decision, LeaderEpoch, Reply, State};
use futures_util::future::BoxFuture;
use tokio::sync::watch;

use crate::inbox::Inbox;
use crate::liveness_handle::LivenessHandle;

/// The pause after a proposal or an actor has failed.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// How the actors write to the Raft log.
pub trait Propose: Send + Sync + 'static {
    /// Appends the command to this server's log, never through another leader, and returns once the published
    /// state reflects it. `None` means that the outcome is unknown.
    fn propose(&self, command: Command) -> BoxFuture<'_, Option<CommandResult>>;

    /// The stamp that an entry would get now. The actors read no wall clock, because it may be wrong.
    fn now(&self) -> Timestamp;

    /// The time up to which things may be deleted for their age. It is before [`Self::now`] while it is in doubt
    /// that so much time has passed.
    fn deletion_time(&self) -> Timestamp;
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// The name of this server.
    pub name: Name,
    pub node_timeout: Duration,
    pub retention: Retention,
    /// The providers that pools may name. Each is a program and its arguments.
    pub providers: Arc<BTreeMap<String, Vec<String>>>,
}

#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) log: Arc<dyn Propose>,
    pub(crate) states: watch::Receiver<Arc<State>>,
    pub(crate) settings: Settings,
    pub(crate) leader_epoch: LeaderEpoch,
    pub(crate) liveness: LivenessHandle,
    pub(crate) inbox: Arc<Inbox>,
}

impl Context {
    pub(crate) fn now(&self) -> Timestamp {
        self.log.now()
    }

    /// The newest state. [`Self::changed`] then waits for a newer one.
    pub(crate) fn state(&mut self) -> Arc<State> {
        self.states.borrow_and_update().clone()
    }

    pub(crate) async fn changed(&mut self) {
        if self.states.changed().await.is_err() {
            // The server is stopping, and the actors with it.
            std::future::pending::<()>().await;
        }
    }

    /// Proposes a decision in this leader epoch. A failure needs no handling: the next state shows the caller
    /// what is still to do, and the pause here keeps it from retrying in a tight loop.
    pub(crate) async fn decide(&self, decision: Decision) {
        self.propose(Command::Decide { leader_epoch: self.leader_epoch, decision }).await;
    }

    pub(crate) async fn propose(&self, command: Command) {
        match self.log.propose(command).await {
            Some(Ok(Reply::Done)) => {}
            Some(Ok(Reply::Decided { stale })) => {
                metrics::counter!("allot_stale_decisions_total").increment(stale.len() as u64);
                if !stale.is_empty() {
                    tracing::debug!(?stale, "the state moved on under a decision");
                }
            }
            answer => {
                tracing::debug!(?answer, "a decision was not taken");
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }
}

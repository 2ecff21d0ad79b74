//! The actors that schedule. They run on the leader, for one reign.
//!
//! Each is a thin shell around `allot_policy`, and keeps only what can be rebuilt from the state,
//! so a panic costs a restart and nothing else.
//!
//! ractor's mailboxes are unbounded, so nothing here may send faster than it is heard. An actor
//! that loops sends itself one message at a time, queue actors are asked and answer, and reports
//! of heartbeats are admitted by permit.

mod allocator;
mod autoscaler;
mod cache;
mod calendar;
mod context;
mod inbox;
mod liveness;
mod preemption;
pub mod provider;
mod queue;
mod supervisor;
mod timekeeper;

use std::sync::Arc;

use allot_model::NodeId;
use allot_state::{Command, Exit, LeaderEpoch, Reply, State};
use tokio::sync::watch;

pub use calendar::next_firing;
use context::Context;
pub use context::{Propose, Settings};
pub use inbox::EXITS_AT_ONCE;
use inbox::Inbox;
use liveness::Ear;
use supervisor::Reigning;

/// Starts the actors when this server comes to lead, and stops them when it ceases to.
pub struct Scheduler {
    log: Arc<dyn Propose>,
    states: watch::Receiver<Arc<State>>,
    settings: Settings,
    ear: Ear,
    inbox: Arc<Inbox>,
}

impl Scheduler {
    pub fn new(log: Arc<dyn Propose>, states: watch::Receiver<Arc<State>>, settings: Settings) -> Self {
        Self { log, states, settings, ear: Ear::default(), inbox: Arc::default() }
    }

    /// Passes on that these nodes' agents are alive. Does nothing unless this server reigns.
    pub async fn report_heartbeats(&self, nodes: Vec<NodeId>) {
        self.ear.report(nodes).await;
    }

    /// Returns once they are on their way to the log, which only a reign brings about. They may still be lost.
    pub async fn report_exits(&self, exits: Vec<(NodeId, Exit)>) {
        self.inbox.hand_in(exits).await;
    }

    /// Starts the wait for these nodes' leases afresh, and returns the reign in which that holds.
    pub async fn note_renewals(&self, nodes: Vec<NodeId>) -> Option<LeaderEpoch> {
        self.ear.renew(nodes).await
    }

    /// LeaderEpochBegan until it is dropped, which the caller does as soon as its spell of leadership ends.
    pub async fn lead(&self) {
        let mut states = self.states.clone();
        loop {
            // What the actors have worked out is of no use in another history.
            let epoch = states.borrow().epoch();
            tokio::select! {
                () = self.reign_once() => {}
                Ok(()) = async { states.wait_for(|state| state.epoch() != epoch).await.map(drop) } => {}
            }
        }
    }

    async fn reign_once(&self) {
        let leader_epoch = loop {
            match self.log.propose(Command::BeginLeaderEpoch { leader: self.settings.name.clone() }).await {
                Some(Ok(Reply::LeaderEpochBegan(leader_epoch))) => break leader_epoch,
                _ => tokio::time::sleep(context::RETRY_PAUSE).await,
            }
        };
        tracing::info!(leader_epoch = leader_epoch.0, "scheduling");
        let log = self.log.clone();
        let states = self.states.clone();
        let settings = self.settings.clone();
        let context =
            Context { log, states, settings, leader_epoch, ear: self.ear.clone(), inbox: self.inbox.clone() };
        loop {
            match Reigning::start(context.clone()).await {
                Ok(mut supervisor) => supervisor.ended().await,
                Err(error) => tracing::error!(%error, "the supervisor could not start"),
            }
            tokio::time::sleep(context::RETRY_PAUSE).await;
        }
    }
}

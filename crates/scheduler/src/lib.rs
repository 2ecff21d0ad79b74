//! The actors that schedule. They run on the leader, and are started anew for each leader epoch.
//!
//! Each is a thin wrapper around `allot_policy`, and keeps only what can be rebuilt from the state. A panic
//! therefore costs only a restart of the actor.
//!
//! ractor's mailboxes are unbounded, so senders limit themselves: an actor that loops sends itself one
//! message at a time, queue actors are called and awaited, and a report of heartbeats needs a permit.

mod actor;
mod allocator;
mod autoscaler;
mod calendar;
mod context;
mod inbox;
mod liveness;
mod liveness_handle;
mod preemption;
pub mod provider;
mod queue;
mod supervisor;
mod timekeeper;

use std::sync::Arc;

use allot_model::NodeId;
use allot_state::{Command, Exit, LeaderEpoch, Reply, State};
use tokio::sync::watch;

use actor::repeating;
pub use calendar::next_firing;
use context::Context;
pub use context::{Propose, Settings};
pub use inbox::EXITS_AT_ONCE;
use inbox::Inbox;
use liveness_handle::LivenessHandle;
pub use supervisor::supervise;

/// Runs the actors while this server leads, and passes agents' reports to them.
pub struct Scheduler {
    log: Arc<dyn Propose>,
    states: watch::Receiver<Arc<State>>,
    settings: Settings,
    liveness: LivenessHandle,
    inbox: Arc<Inbox>,
}

impl Scheduler {
    pub fn new(log: Arc<dyn Propose>, states: watch::Receiver<Arc<State>>, settings: Settings) -> Self {
        Self { log, states, settings, liveness: LivenessHandle::default(), inbox: Arc::default() }
    }

    /// Reports that these nodes' agents are alive. Does nothing unless this server leads.
    pub async fn report_heartbeats(&self, nodes: Vec<NodeId>) {
        self.liveness.report(nodes).await;
    }

    /// Returns once the allocator has taken the exits, which happens only on the leader. They may still fail
    /// to commit.
    pub async fn report_exits(&self, exits: Vec<(NodeId, Exit)>) {
        self.inbox.submit(exits).await;
    }

    /// Restarts the timers of these nodes' leases, and returns the leader epoch in which that was done.
    pub async fn note_renewals(&self, nodes: Vec<NodeId>) -> Option<LeaderEpoch> {
        self.liveness.renew(nodes).await
    }

    /// Runs the actors until the future is dropped, which the caller does as soon as this server stops
    /// leading.
    pub async fn lead(&self) {
        let mut states = self.states.clone();
        loop {
            // A restore replaces the state, which makes everything that the actors have computed invalid.
            let epoch = states.borrow().epoch();
            tokio::select! {
                () = self.run_actors() => {}
                Ok(()) = async { states.wait_for(|state| state.epoch() != epoch).await.map(drop) } => {}
            }
        }
    }

    async fn run_actors(&self) {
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
        let context = Context {
            log,
            states,
            settings,
            leader_epoch,
            liveness: self.liveness.clone(),
            inbox: self.inbox.clone(),
        };
        tokio::join!(
            supervise(repeating::<allocator::Allocator>, context.clone()),
            supervise(repeating::<autoscaler::Autoscaler>, context.clone()),
            supervise(|| liveness::Liveness, context.clone()),
            supervise(repeating::<timekeeper::Timekeeper>, context),
        );
    }
}

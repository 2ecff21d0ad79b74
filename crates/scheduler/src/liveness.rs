//! Hears of heartbeats from every server, declares silent nodes lost, and waits out their leases.

use std::sync::Arc;
use std::time::Duration;

use allot_model::NodeId;
use allot_policy::{Leases, Silence, Verdict};
use allot_state::{Decision, LeaderEpoch};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

use crate::context::Context;

const REPORTS_IN_MAILBOX: usize = 64;
/// A loss is noticed within this part of the timeout.
const STEPS_PER_TIMEOUT: u32 = 30;

pub(crate) enum Message {
    Heard { nodes: Vec<NodeId>, _permit: OwnedSemaphorePermit },
    Renew { nodes: Vec<NodeId>, noted: oneshot::Sender<LeaderEpoch>, _permit: OwnedSemaphorePermit },
    Step,
}

/// Leads to the present liveness actor, across its restarts.
#[derive(Clone)]
pub(crate) struct Ear {
    actor: watch::Sender<Option<ActorRef<Message>>>,
    permits: Arc<Semaphore>,
}

impl Default for Ear {
    fn default() -> Self {
        Self { actor: watch::Sender::new(None), permits: Arc::new(Semaphore::new(REPORTS_IN_MAILBOX)) }
    }
}

impl Ear {
    pub(crate) async fn report(&self, nodes: Vec<NodeId>) {
        let Ok(_permit) = self.permits.clone().acquire_owned().await else { return };
        if let Some(actor) = &*self.actor.borrow() {
            // If it has stopped, its successor starts every node afresh.
            let _ = actor.cast(Message::Heard { nodes, _permit });
        }
    }

    pub(crate) async fn renew(&self, nodes: Vec<NodeId>) -> Option<LeaderEpoch> {
        let _permit = self.permits.clone().acquire_owned().await.ok()?;
        let (noted, leader_epoch) = oneshot::channel();
        self.actor.borrow().as_ref()?.cast(Message::Renew { nodes, noted, _permit }).ok()?;
        leader_epoch.await.ok()
    }
}

pub(crate) struct Liveness;

pub(crate) struct Listening {
    context: Context,
    silence: Silence,
    leases: Leases,
    /// How many losses a mass silence holds back.
    deferred: usize,
}

impl Listening {
    fn step(&self) -> Duration {
        self.context.settings.node_timeout / STEPS_PER_TIMEOUT
    }

    async fn judge(&mut self) {
        let state = self.context.state();
        let step = self.step();
        let Verdict { lost, deferred } =
            self.silence.listen(&state, step, self.context.settings.node_timeout);
        let expired = self.leases.expired(&state, step);
        drop(state);
        match (self.deferred, deferred) {
            (0, 1..) => tracing::warn!(
                "over a third of the nodes are silent, so their losses are delayed and paced; check the load balancer and the network"
            ),
            (1.., 0) => tracing::info!("no node's loss is delayed any longer"),
            _ => {}
        }
        self.set_deferred(deferred);
        if !lost.is_empty() {
            tracing::warn!(nodes = lost.len(), "declaring silent nodes lost");
            self.context.decide(Decision::MarkLost(lost)).await;
        }
        if !expired.is_empty() {
            self.context.decide(Decision::Expire(expired)).await;
        }
    }

    fn set_deferred(&mut self, deferred: usize) {
        self.deferred = deferred;
        metrics::gauge!("allot_node_losses_deferred").set(deferred as f64);
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.set_deferred(0);
    }
}

impl Actor for Liveness {
    type Msg = Message;
    type State = Listening;
    type Arguments = Context;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        context: Context,
    ) -> Result<Listening, ActorProcessingErr> {
        myself.cast(Message::Step)?;
        context.ear.actor.send_replace(Some(myself));
        Ok(Listening { context, silence: Silence::default(), leases: Leases::default(), deferred: 0 })
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        this: &mut Listening,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Heard { nodes, .. } => this.silence.heard(&nodes),
            Message::Renew { nodes, noted, .. } => {
                this.leases.renew(&nodes);
                let _ = noted.send(this.context.leader_epoch);
            }
            Message::Step => {
                this.judge().await;
                myself.send_after(this.step(), || Message::Step);
            }
        }
        Ok(())
    }
}

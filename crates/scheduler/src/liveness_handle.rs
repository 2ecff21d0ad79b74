//! The messages of the liveness actor, and the handle that sends them.

use std::sync::Arc;

use allot_model::NodeId;
use allot_state::LeaderEpoch;
use ractor::ActorRef;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

const REPORTS_IN_MAILBOX: usize = 64;

pub(crate) enum Message {
    Heartbeats { nodes: Vec<NodeId>, _permit: OwnedSemaphorePermit },
    Renew { nodes: Vec<NodeId>, noted: oneshot::Sender<LeaderEpoch>, _permit: OwnedSemaphorePermit },
    Step,
}

/// Sends to the current liveness actor, and stays valid when that actor restarts.
#[derive(Clone)]
pub(crate) struct LivenessHandle {
    pub(crate) actor: watch::Sender<Option<ActorRef<Message>>>,
    permits: Arc<Semaphore>,
}

impl Default for LivenessHandle {
    fn default() -> Self {
        Self { actor: watch::Sender::new(None), permits: Arc::new(Semaphore::new(REPORTS_IN_MAILBOX)) }
    }
}

impl LivenessHandle {
    pub(crate) async fn report(&self, nodes: Vec<NodeId>) {
        let Ok(_permit) = self.permits.clone().acquire_owned().await else { return };
        if let Some(actor) = &*self.actor.borrow() {
            // If the actor has stopped, its successor gives every node a full timeout anyway.
            let _ = actor.cast(Message::Heartbeats { nodes, _permit });
        }
    }

    pub(crate) async fn renew(&self, nodes: Vec<NodeId>) -> Option<LeaderEpoch> {
        let _permit = self.permits.clone().acquire_owned().await.ok()?;
        let (noted, leader_epoch) = oneshot::channel();
        self.actor.borrow().as_ref()?.cast(Message::Renew { nodes, noted, _permit }).ok()?;
        leader_epoch.await.ok()
    }
}

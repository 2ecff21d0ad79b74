//! The liveness actor. It receives heartbeats from every server, declares silent nodes lost, and waits for
//! their leases to expire.
//!
//! [`FailureDetector`] has the rules, including those for a network partition.

use std::time::Duration;

use allot_policy::{FailureDetector, Leases, Losses};
use allot_state::Decision;
use ractor::{Actor, ActorRef};

use crate::actor::ActorResult;
use crate::context::Context;
use crate::liveness_handle::Message;

/// A loss is noticed within one step, which is this fraction of the node timeout.
const STEPS_PER_TIMEOUT: u32 = 30;

pub(crate) struct Liveness;

pub(crate) struct Monitor {
    context: Context,
    detector: FailureDetector,
    leases: Leases,
    /// How many losses are deferred because a partition is suspected.
    deferred: usize,
}

impl Monitor {
    fn step(&self) -> Duration {
        self.context.settings.node_timeout / STEPS_PER_TIMEOUT
    }

    async fn check_nodes(&mut self) {
        let state = self.context.state();
        let step = self.step();
        let Losses { lost, deferred } = self.detector.step(&state, step, self.context.settings.node_timeout);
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

impl Drop for Monitor {
    fn drop(&mut self) {
        self.set_deferred(0);
    }
}

impl Actor for Liveness {
    type Msg = Message;
    type State = Monitor;
    type Arguments = Context;

    async fn pre_start(&self, myself: ActorRef<Message>, context: Context) -> ActorResult<Monitor> {
        myself.cast(Message::Step)?;
        context.liveness.actor.send_replace(Some(myself));
        Ok(Monitor { context, detector: FailureDetector::default(), leases: Leases::default(), deferred: 0 })
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        monitor: &mut Monitor,
    ) -> ActorResult {
        match message {
            Message::Heartbeats { nodes, .. } => monitor.detector.record_heartbeats(&nodes),
            Message::Renew { nodes, noted, .. } => {
                monitor.leases.renew(&nodes);
                let _ = noted.send(monitor.context.leader_epoch);
            }
            Message::Step => {
                monitor.check_nodes().await;
                myself.send_after(monitor.step(), || Message::Step);
            }
        }
        Ok(())
    }
}

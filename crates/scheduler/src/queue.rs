//! The queue actors. Each parent queue has one, which supervises the actors of the parent queues below it.

use std::collections::btree_map::{BTreeMap, Entry};

use allot_model::QueueId;
use allot_policy::{ByPool, ClockChanges, DemandDelta, ShareAllocation, StarvationInput, Subtree};
use futures_util::future::try_join_all;
use ractor::{Actor, ActorCell, ActorRef, RpcReplyPort, SupervisionEvent};

use crate::actor::{ActorResult, escalate};

pub(crate) enum Message {
    /// Sums demand up the tree.
    Gather(Box<DemandDelta>, RpcReplyPort<ByPool>),
    /// Divides shares down the tree.
    Divide(ByPool, RpcReplyPort<Vec<ShareAllocation>>),
    /// Finds the starvation clocks that must start or stop.
    CheckStarvation(Box<StarvationInput>, RpcReplyPort<ClockChanges>),
}

/// A handle to a queue's actor.
#[derive(Clone)]
pub(crate) struct QueueRef(ActorRef<Message>);

impl QueueRef {
    pub(crate) async fn spawn(id: QueueId, supervisor: ActorCell) -> ActorResult<Self> {
        Ok(Self(Actor::spawn_linked(None, QueueActor, id, supervisor).await?.0))
    }

    pub(crate) async fn gather(&self, delta: DemandDelta) -> ActorResult<ByPool> {
        self.call(|reply| Message::Gather(delta.into(), reply)).await
    }

    pub(crate) async fn divide(&self, share: ByPool) -> ActorResult<Vec<ShareAllocation>> {
        self.call(|reply| Message::Divide(share, reply)).await
    }

    pub(crate) async fn check_starvation(&self, input: StarvationInput) -> ActorResult<ClockChanges> {
        self.call(|reply| Message::CheckStarvation(input.into(), reply)).await
    }

    async fn call<T: Send + 'static>(
        &self,
        message: impl FnOnce(RpcReplyPort<T>) -> Message,
    ) -> ActorResult<T> {
        let answer = self.0.call(message, None).await.map_err(|_| "a queue's actor has stopped")?;
        Ok(answer.success_or("a queue's actor failed")?)
    }
}

struct QueueActor;

struct QueueState {
    subtree: Subtree,
    children: BTreeMap<QueueId, QueueRef>,
}

impl QueueState {
    async fn gather(&mut self, delta: DemandDelta, myself: ActorCell) -> ActorResult<ByPool> {
        let routed = self.subtree.apply_delta(delta);
        for (_, removed) in self.children.extract_if(.., |id, _| !self.subtree.has_subtree(*id)) {
            removed.0.stop(None);
        }
        let mut asked = Vec::new();
        for (id, delta) in routed {
            let child = match self.children.entry(id) {
                Entry::Occupied(entry) => entry.get().clone(),
                Entry::Vacant(entry) => entry.insert(QueueRef::spawn(id, myself.clone()).await?).clone(),
            };
            asked.push(async move { child.gather(delta).await.map(|demand| (id, demand)) });
        }
        for (id, demand) in try_join_all(asked).await? {
            self.subtree.set_child_demand(id, demand);
        }
        Ok(self.subtree.demand())
    }

    async fn divide(&mut self, share: ByPool) -> ActorResult<Vec<ShareAllocation>> {
        let mut allocations = Vec::new();
        let shares = self.subtree.divide(&share, &mut allocations).into_iter();
        let asked: Vec<_> =
            shares.filter_map(|(id, share)| Some(self.children.get(&id)?.divide(share))).collect();
        allocations.extend(try_join_all(asked).await?.into_iter().flatten());
        Ok(allocations)
    }

    async fn check_starvation(&self, input: StarvationInput) -> ActorResult<ClockChanges> {
        let mut changes = ClockChanges::new();
        let routed = self.subtree.check_starvation(input, &mut changes).into_iter();
        let asked: Vec<_> =
            routed.filter_map(|(id, input)| Some(self.children.get(&id)?.check_starvation(input))).collect();
        changes.extend(try_join_all(asked).await?.into_iter().flatten());
        Ok(changes)
    }
}

impl Actor for QueueActor {
    type Msg = Message;
    type State = QueueState;
    type Arguments = QueueId;

    async fn pre_start(&self, _: ActorRef<Message>, id: QueueId) -> ActorResult<QueueState> {
        Ok(QueueState { subtree: Subtree::new(id), children: BTreeMap::new() })
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        queue: &mut QueueState,
    ) -> ActorResult {
        // If the caller is gone, it is being stopped, and so is this actor.
        match message {
            Message::Gather(delta, reply) => drop(reply.send(queue.gather(*delta, myself.get_cell()).await?)),
            Message::Divide(share, reply) => drop(reply.send(queue.divide(share).await?)),
            Message::CheckStarvation(input, reply) => drop(reply.send(queue.check_starvation(*input).await?)),
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Message>,
        event: SupervisionEvent,
        _: &mut QueueState,
    ) -> ActorResult {
        escalate(event)
    }
}

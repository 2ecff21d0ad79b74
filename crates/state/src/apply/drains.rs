//! Drains, resumes and removes nodes.

use std::time::Duration;

use allot_model::{End, Event, Identity, Name, NodeId};

use super::Applier;
use crate::constants::DEADLINES_PER_COMMAND;
use crate::{CommandResult, Drain, DrainStage, Node, NodeChange, ProvisionStage, Rejection, Reply, Stop};

impl Applier<'_> {
    pub(super) fn change_node(
        &mut self,
        author: &Identity,
        name: &Name,
        change: NodeChange,
        reason: Option<Name>,
    ) -> CommandResult {
        ensure!(author.is_admin(), Rejection::NotAdmin);
        let node =
            self.state.nodes.named(name).cloned().ok_or_else(|| Rejection::NoSuchNode(name.clone()))?;
        let by = author.user.clone();
        if let Some(adapter) = node.spec.adapter.clone() {
            return match change {
                NodeChange::Remove if self.state.adapter_lease(&adapter).is_none() => {
                    self.unmirror(&node, by).map(|()| Reply::Done)
                }
                _ => Err(Rejection::Mirrored { node: name.clone(), adapter }),
            };
        }
        match change {
            NodeChange::Drain { deadline } => self.drain(&node, deadline, by, reason),
            NodeChange::Resume => self.resume(&node, by),
            NodeChange::Remove => self.remove(&node, by)?,
        }
        Ok(Reply::Done)
    }

    pub(super) fn drain(&mut self, node: &Node, within: Option<Duration>, by: Name, reason: Option<Name>) {
        let reason = reason.or_else(|| node.drain.as_ref()?.reason.clone());
        let earlier_deadline = node.drain.as_ref().and_then(|drain| drain.deadline);
        let within = within.or(earlier_deadline.map(|deadline| deadline.since(self.state.clock)));
        let name = node.spec.name.clone();
        self.events.push(Event::NodeDraining { node: name, by, deadline: within, reason: reason.clone() });
        self.release_nominations_on(node);
        let deadline = within.map(|within| self.state.clock + within);
        let drain = Drain { since: self.state.index, deadline, stage: DrainStage::Waiting, reason };
        self.state.nodes.set_drain(node.id, Some(drain));
        self.enforce_deadlines();
    }

    /// Tasks that a drain's deadline has already told to stop still stop.
    fn resume(&mut self, node: &Node, by: Name) {
        if node.drain.is_some() {
            self.events.push(Event::NodeResumed { node: node.spec.name.clone(), by });
            self.state.nodes.set_drain(node.id, None);
            self.state.provisioning.advance(&node.spec.name, ProvisionStage::Up, self.state.clock);
            self.next_generation();
        }
    }

    pub(super) fn remove(&mut self, node: &Node, by: Name) -> Result<(), Rejection> {
        let name = node.spec.name.clone();
        match node.attempts.len() as u32 {
            0 => {}
            tasks if node.is_ready() => return Err(Rejection::NodeInUse { node: name, tasks }),
            tasks => return Err(Rejection::NodeLeased { node: name, tasks }),
        }
        self.events.push(Event::NodeRemoved { node: name, by });
        self.release_nominations_on(node);
        self.state.nodes.remove(node.id, self.state.limits());
        self.state.provisioning.advance(&node.spec.name, ProvisionStage::Unwanted, self.state.clock);
        Ok(())
    }

    pub(super) fn enforce_deadlines(&mut self) {
        let state = &mut *self.state;
        for _ in 0..DEADLINES_PER_COMMAND {
            let due = state.nodes.next_deadline().filter(|(deadline, _)| *deadline <= state.clock);
            let Some(node) = due.and_then(|(_, id)| state.nodes.get(id)).cloned() else { break };
            let stopping = node.drain.clone().map(|drain| Drain { stage: DrainStage::Stopping, ..drain });
            state.nodes.set_drain(node.id, stopping);
            for &attempt in node.attempts.keys() {
                if let Some(grace) = state.jobs.spec_of(attempt).map(|spec| spec.grace) {
                    state.stop(attempt, Stop { end: End::Drained, grace }, None);
                }
            }
        }
    }

    /// A report about an earlier drain is ignored, because tasks may have run since then.
    pub(super) fn finish_drain(&mut self, id: NodeId, drain: u64, unsaved: Option<Name>) {
        let Some(node) = self.state.nodes.get(id).filter(|node| node.drain_awaiting_logs() == Some(drain))
        else {
            return;
        };
        self.events.push(Event::NodeDrained { node: node.spec.name.clone(), unsaved: unsaved.clone() });
        let done = node.drain.clone().map(|drain| Drain { stage: DrainStage::Done { unsaved }, ..drain });
        self.state.nodes.set_drain(id, done);
    }
}

//! Nodes joining, being lost and rejoining. A node that has crashed and one behind a network partition are
//! both lost.

use allot_model::{AttemptId, End, Event, Name, NodeId};

use super::Applier;
use crate::{Node, NodeSpec, NodeStatus, ProvisionStage, ReadyPeriod, Reboot, Rejection, Stale, Stop};

impl Applier<'_> {
    pub(super) fn join(&mut self, spec: NodeSpec) -> Result<NodeId, Rejection> {
        ensure!(spec.capacity.is_valid(), Rejection::Malformed);
        let is_unwanted = self.state.provisioning.is_at(&spec.name, ProvisionStage::Unwanted);
        ensure!(!is_unwanted, Rejection::NodeUnwanted(spec.name));
        let status = match self.state.nodes.named(&spec.name).cloned() {
            None if self.state.nodes.all().len() >= self.state.limits().nodes => {
                return Err(Rejection::TooManyNodes);
            }
            None => NodeStatus::Ready { since: self.state.index },
            Some(known) if *known.spec == spec => return Ok(known.id),
            Some(known) if known.spec.incarnation == spec.incarnation && known.spec.adapter.is_none() => {
                if known.spec.pool != spec.pool && !known.usage.is_empty() {
                    return Err(Rejection::PoolInUse { node: spec.name, pool: known.spec.pool.clone() });
                }
                if known.spec.invalidates_nominations(&spec) {
                    self.release_nominations_on(&known);
                }
                known.status
            }
            Some(known) if known.blocks_join_of(&spec) => return Err(Rejection::NameInUse(spec.name)),
            // The known node is lost and has no attempts, so another incarnation may take its name.
            Some(known) => {
                self.state.nodes.set_fault(known.id, None);
                NodeStatus::Ready { since: self.state.index }
            }
        };
        self.next_generation();
        self.events.push(Event::NodeJoined { node: spec.name.clone() });
        self.mark_provisioned(&spec);
        Ok(self.state.nodes.upsert(spec, status))
    }

    pub(super) fn mark_lost(&mut self, period: ReadyPeriod) -> Result<(), Stale> {
        let node = self.state.nodes.get(period.node).filter(|node| node.ready_period() == Some(period));
        let Some(node) = node.cloned() else { return self.mark_adapter_lost(period) };
        self.events.push(Event::NodeLost { node: node.spec.name.clone() });
        self.lose_attempts(&node);
        self.state.nodes.set_status(node.id, NodeStatus::Lost { index: self.state.index });
        Ok(())
    }

    pub(super) fn reboot(&mut self, reboot: Reboot) -> Result<(), Rejection> {
        ensure!(self.state.version() >= 2, Rejection::Malformed);
        let is_meant = |node: &Node| node.spec.incarnation == reboot.earlier && node.spec.adapter.is_none();
        let Some(node) = self.state.nodes.get(reboot.node).filter(|node| is_meant(node)).cloned() else {
            return Ok(());
        };
        if let Some(period) = node.ready_period() {
            // The period is the current one, so it is not stale.
            let _ = self.mark_lost(period);
        }
        if reboot.has_stopped_tasks {
            node.attempts.keys().for_each(|attempt| self.expire(*attempt));
        }
        Ok(())
    }

    pub(super) fn expire(&mut self, id: AttemptId) {
        let attempt = self.state.jobs.get(id.task.job).and_then(|job| job.attempt(id));
        let node = attempt.and_then(|attempt| self.state.nodes.get(attempt.node));
        if let Some(node) = node.filter(|node| !node.is_ready()) {
            self.end_attempt(node.id, id, End::NodeLost);
        }
    }

    /// `settled` must not be from before the loss, or the node may still run tasks that have since restarted
    /// elsewhere.
    pub(super) fn rejoin(&mut self, id: NodeId, settled: u64) {
        if let Some(node) = self.state.nodes.get(id)
            && matches!(node.status, NodeStatus::Lost { index } if index <= settled)
            && node.attempts.is_empty()
        {
            self.events.push(Event::NodeReturned { node: node.spec.name.clone() });
            self.state.nodes.set_status(id, NodeStatus::Ready { since: self.state.index });
            self.next_generation();
        }
    }

    pub(super) fn set_fault(&mut self, id: NodeId, fault: Option<Name>) {
        let Some(known) = self.state.nodes.get(id).filter(|node| node.fault != fault).cloned() else {
            return;
        };
        let node = known.spec.name.clone();
        self.events.push(match fault.clone() {
            Some(cause) => Event::NodeFaulty { node, cause },
            None => Event::NodeRecovered { node },
        });
        self.release_nominations_on(&known);
        self.state.nodes.set_fault(id, fault);
    }

    pub(super) fn release_nominations_on(&mut self, node: &Node) {
        self.next_generation();
        node.nominations
            .iter()
            .for_each(|nomination| self.state.release_nomination(nomination.job, nomination.id));
    }

    /// An attempt that runs under a lease stays live until its agent reports that it has gone, or the leader
    /// expires it.
    fn lose_attempts(&mut self, node: &Node) {
        self.release_nominations_on(node);
        for attempt in node.attempts.keys() {
            match self.state.jobs.spec_of(*attempt).filter(|spec| spec.lease.is_some()) {
                Some(spec) => self.state.stop(*attempt, Stop { end: End::NodeLost, grace: spec.grace }, None),
                None => self.end_attempt(node.id, *attempt, End::NodeLost),
            }
        }
    }
}

//! Nodes joining, being lost and coming back.

use allot_model::{AttemptId, End, Event, Name, NodeId, limits};

use super::Step;
use crate::{Node, NodeSpec, NodeStatus, ProvisionStage, ReadyPeriod, Rejection, Stale, Stop};

impl Step<'_> {
    pub(super) fn join(&mut self, spec: NodeSpec) -> Result<NodeId, Rejection> {
        if !spec.capacity.is_sound() {
            return Err(Rejection::Malformed);
        }
        if self.state.provisioning.is_at(&spec.name, ProvisionStage::Unwanted) {
            return Err(Rejection::NodeUnwanted(spec.name));
        }
        let standing = match self.state.nodes.named(&spec.name).cloned() {
            None if self.state.nodes.all().len() >= limits::NODES => return Err(Rejection::TooManyNodes),
            None => NodeStatus::Ready { since: self.state.index },
            Some(known) if *known.spec == spec => return Ok(known.id),
            Some(known) if known.spec.incarnation == spec.incarnation && known.spec.adapter.is_none() => {
                if known.spec.pool != spec.pool && !known.usage.is_empty() {
                    return Err(Rejection::PoolInUse { node: spec.name, pool: known.spec.pool.clone() });
                }
                if known.spec.outdates_holds(&spec) {
                    self.release_holds(&known);
                }
                known.status
            }
            Some(known) if known.excludes(&spec) => return Err(Rejection::NameInUse(spec.name)),
            // It is lost, and has no attempts.
            Some(known) => {
                self.state.nodes.set_fault(known.id, None);
                NodeStatus::Ready { since: self.state.index }
            }
        };
        self.next_generation();
        self.events.push(Event::NodeJoined { node: spec.name.clone() });
        self.deliver(&spec);
        Ok(self.state.nodes.enrol(spec, standing))
    }

    pub(super) fn lose(&mut self, spell: ReadyPeriod) -> Result<(), Stale> {
        let node = self.state.nodes.get(spell.node).filter(|node| node.ready_period() == Some(spell));
        let Some(node) = node.cloned() else { return self.lose_adapter(spell) };
        self.events.push(Event::NodeLost { node: node.spec.name.clone() });
        self.lose_attempts(&node);
        self.state.nodes.set_standing(node.id, NodeStatus::Lost { index: self.state.index });
        Ok(())
    }

    pub(super) fn expire(&mut self, id: AttemptId) {
        let attempt = self.state.jobs.get(id.task.job).and_then(|job| job.attempt(id));
        let node = attempt.and_then(|attempt| self.state.nodes.get(attempt.node));
        if let Some(node) = node.filter(|node| !node.is_ready()) {
            self.end_attempt(node.id, id, End::NodeLost);
        }
    }

    /// A node that settled at a view from before its loss may still run what has since started elsewhere.
    pub(super) fn welcome_back(&mut self, id: NodeId, settled: u64) {
        if let Some(node) = self.state.nodes.get(id)
            && matches!(node.status, NodeStatus::Lost { index } if index <= settled)
            && node.attempts.is_empty()
        {
            self.events.push(Event::NodeReturned { node: node.spec.name.clone() });
            self.state.nodes.set_standing(id, NodeStatus::Ready { since: self.state.index });
            self.next_generation();
        }
    }

    pub(super) fn note_fault(&mut self, id: NodeId, fault: Option<Name>) {
        let Some(known) = self.state.nodes.get(id).filter(|node| node.fault != fault).cloned() else {
            return;
        };
        let node = known.spec.name.clone();
        self.events.push(match fault.clone() {
            Some(cause) => Event::NodeFaulty { node, cause },
            None => Event::NodeRecovered { node },
        });
        self.release_holds(&known);
        self.state.nodes.set_fault(id, fault);
    }

    pub(super) fn release_holds(&mut self, node: &Node) {
        self.next_generation();
        node.nominations.iter().for_each(|hold| self.state.release_nomination(hold.job, hold.id));
    }

    /// One that runs under a lease stays live, until its agent reports it gone or it is expired.
    fn lose_attempts(&mut self, node: &Node) {
        self.release_holds(node);
        for attempt in node.attempts.keys() {
            match self.state.jobs.spec_of(*attempt).filter(|spec| spec.lease.is_some()) {
                Some(spec) => self.state.stop(*attempt, Stop { end: End::NodeLost, grace: spec.grace }, None),
                None => self.end_attempt(node.id, *attempt, End::NodeLost),
            }
        }
    }
}

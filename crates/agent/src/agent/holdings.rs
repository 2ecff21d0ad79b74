//! The ports and CPUs that the agent chooses for attempts. The keeper remembers them for the next agent, and the servers
//! remember a gang's ports.

use std::collections::{BTreeMap, BTreeSet};

use allot_api::proto;
use allot_model::{AttemptId, StartFailure, port_variable};

use super::desired_state::{Desired, DesiredState};
use super::pinning::Pinning;
use super::ports::Ports;
use crate::protocol::{Held, Inputs, ProcessSpec};

pub struct Holdings {
    ports: Ports,
    pub pinning: Pinning,
    /// The ports of the gangs whose rank 0 is here, until the servers have committed them.
    offers: BTreeMap<AttemptId, proto::GangPorts>,
    /// Whether an offer has not been in any heartbeat yet.
    pub has_new_offers: bool,
    /// The live attempts that have ports. These keep them even if the desired state drops them.
    started: BTreeSet<AttemptId>,
}

impl Holdings {
    pub fn new(ports: Ports, pinning: Pinning) -> Self {
        Self { ports, pinning, offers: BTreeMap::new(), has_new_offers: false, started: BTreeSet::new() }
    }

    /// Picks the ports of new gangs, and lets go of those that are no longer needed. A gang's rank 0 that can have none
    /// is marked to fail.
    pub fn follow(&mut self, state: &mut DesiredState) {
        let mut removed = state.removed.clone();
        if state.base.is_none() {
            let listed = BTreeSet::from_iter(state.assigned.iter().map(|(id, _)| *id));
            removed.extend(self.ports.holders().into_iter().filter(|id| !listed.contains(id)));
        }
        for id in removed {
            if !self.started.contains(&id) {
                self.release(id);
            }
        }
        for (id, desired) in &mut state.assigned {
            let offer = self.offers.remove(id);
            let Desired::Run(assignment) = desired else { continue };
            let user = &assignment.group.user;
            let leader = assignment.member.as_ref().filter(|member| member.rank == 0);
            let committed = leader.and_then(|member| member.ports).map(|ports| [ports.master, ports.pmi]);
            self.ports.adopt(*id, user, committed.into_iter().flatten().filter_map(|it| it.try_into().ok()));
            if !leader.is_some_and(|member| member.picks_ports) {
                continue;
            }
            self.has_new_offers |= offer.is_none();
            let both = |ports: Vec<u16>| proto::GangPorts { master: ports[0].into(), pmi: ports[1].into() };
            match offer.map_or_else(|| self.ports.pick(*id, user, 2).map(both), Ok) {
                Ok(ports) => _ = self.offers.insert(*id, ports),
                Err(why) => _ = assignment.failure.get_or_insert((StartFailure::Other, why)),
            }
        }
    }

    /// Returns every offer, for a heartbeat.
    pub fn offers(&mut self) -> Vec<proto::PickedPorts> {
        self.has_new_offers = false;
        let picked = |(id, ports): (&AttemptId, &proto::GangPorts)| proto::PickedPorts {
            attempt: Some((*id).into()),
            ports: Some(*ports),
        };
        self.offers.iter().map(picked).collect()
    }

    /// Adds the named ports and the CPUs to an attempt that is about to start, or makes it fail.
    pub fn give(&mut self, id: AttemptId, names: &[String], spec: &mut ProcessSpec) {
        if matches!(spec.inputs, Inputs::Failed(..)) {
            return;
        }
        if !names.is_empty() {
            // As a fault of the node, a shortage would let one user take the node out of service.
            let ports = match self.ports.pick(id, &spec.user, names.len()) {
                Ok(ports) => ports,
                Err(why) => return spec.inputs = Inputs::Failed(StartFailure::Other, why),
            };
            self.started.insert(id);
            for (name, port) in names.iter().zip(ports) {
                spec.env.insert(port_variable(name).into(), port.to_string().into());
                spec.extras.held.ports.insert(name.clone(), port);
            }
        }
        spec.extras.held.cpus = self.pinning.pick(id, spec.limits.millicores, &spec.gpu_devices);
    }

    pub fn release(&mut self, id: AttemptId) {
        self.started.remove(&id);
        self.offers.remove(&id);
        self.ports.release(id);
        self.pinning.release(id);
    }

    /// `held` is the keeper's report. An attempt whose start it never read gets other ports with the next.
    pub fn sync_with_keeper(&mut self, held: &BTreeMap<AttemptId, Held>) {
        for id in std::mem::take(&mut self.started).into_iter().filter(|id| !held.contains_key(id)) {
            self.ports.release(id);
        }
        for (id, held) in held.iter().filter(|(_, held)| !held.ports.is_empty()) {
            self.started.insert(*id);
            self.ports.adopt(*id, "", held.ports.values().copied());
        }
        self.pinning.set_held(held.iter().map(|(id, held)| (*id, held.cpus.clone())));
    }
}

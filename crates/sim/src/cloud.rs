//! Simulates every provider, and the agents on provisioned nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::{Name, NodeTemplate, Timestamp};
use allot_policy::Autoscaler;
use allot_state::{Command, Decision, NodeSpec, ProvisionStage, Scale, State};

pub(crate) struct Cloud {
    autoscaler: Autoscaler,
    pub(crate) boot_time: Duration,
    /// What the providers of some pools deliver in place of what was ordered.
    pub(crate) deliveries: BTreeMap<Name, NodeTemplate>,
    next_arrival: Option<Timestamp>,
}

impl Default for Cloud {
    fn default() -> Self {
        Self {
            autoscaler: Autoscaler::default(),
            boot_time: Duration::from_secs(60),
            deliveries: BTreeMap::new(),
            next_arrival: None,
        }
    }
}

impl Cloud {
    /// The commands that agents would have sent by `now`.
    pub(crate) fn reports(&self, state: &State, now: Timestamp) -> Vec<Command> {
        let reports = state.provisioning().nodes.iter().filter_map(|(name, node)| match node.stage {
            ProvisionStage::Requested if node.since + self.boot_time <= now => {
                let machine = self.deliveries.get(&node.pool).unwrap_or(&node.template);
                Some(Command::Join(NodeSpec::from_template(machine, name.clone(), node.pool.clone())))
            }
            ProvisionStage::Retiring => {
                let joined = state.nodes().named(name)?;
                Some(Command::Drained {
                    node: joined.id,
                    drain: joined.drain_awaiting_logs()?,
                    unsaved: None,
                })
            }
            _ => None,
        });
        reports.collect()
    }

    pub(crate) fn decide(&mut self, state: &State, now: Timestamp) -> Option<Decision> {
        let at = |stage| state.provisioning().nodes.iter().filter(move |(_, node)| node.stage == stage);
        self.next_arrival = at(ProvisionStage::Requested).map(|(_, node)| node.since + self.boot_time).min();
        let mut steps: Vec<_> =
            at(ProvisionStage::Unwanted).map(|(name, _)| Scale::Deleted(name.clone())).collect();
        if !Autoscaler::is_needed(state) {
            self.change_leader();
        } else if steps.is_empty() {
            steps = self.autoscaler.decide(state, now);
        }
        (!steps.is_empty()).then_some(Decision::Scale(steps))
    }

    pub(crate) fn change_leader(&mut self) {
        self.autoscaler = Autoscaler::default();
    }

    pub(crate) fn next_event(&self) -> Option<Timestamp> {
        self.next_arrival.into_iter().chain(self.autoscaler.wake()).min()
    }
}

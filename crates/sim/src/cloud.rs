//! Stands in for every provider, and for the agents on its nodes.

use std::time::Duration;

use allot_model::Timestamp;
use allot_policy::Autoscaler;
use allot_state::{Command, Decision, NodeSpec, ProvisionStage, Scale, State};

pub(crate) struct Cloud {
    autoscaler: Autoscaler,
    pub(crate) boot_time: Duration,
    next_arrival: Option<Timestamp>,
}

impl Default for Cloud {
    fn default() -> Self {
        Self { autoscaler: Autoscaler::default(), boot_time: Duration::from_secs(60), next_arrival: None }
    }
}

impl Cloud {
    /// What agents have to say by now.
    pub(crate) fn reports(&self, state: &State, now: Timestamp) -> Vec<Command> {
        let reports = state.provisioning().nodes.iter().filter_map(|(name, machine)| match machine.stage {
            ProvisionStage::Requested if machine.since + self.boot_time <= now => {
                Some(Command::Join(NodeSpec::like(&machine.template, name.clone(), machine.pool.clone())))
            }
            ProvisionStage::Retiring => {
                let node = state.nodes().named(name)?;
                Some(Command::Drained { node: node.id, drain: node.drain_awaiting_logs()?, unsaved: None })
            }
            _ => None,
        });
        reports.collect()
    }

    pub(crate) fn decide(&mut self, state: &State, now: Timestamp) -> Option<Decision> {
        let at = |stage| state.provisioning().nodes.iter().filter(move |(_, machine)| machine.stage == stage);
        self.next_arrival =
            at(ProvisionStage::Requested).map(|(_, machine)| machine.since + self.boot_time).min();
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

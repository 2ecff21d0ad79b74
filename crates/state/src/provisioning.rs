//! The nodes that providers have been asked for, from the order until they are deleted.

use std::sync::Arc;

use allot_model::{Name, NodeTemplate, Timestamp};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provisioning {
    /// Names are never used twice, so a provider may be told anything again.
    pub(crate) last_serial: u64,
    /// By the name of the node.
    pub nodes: OrdMap<Name, ProvisionedNode>,
    /// By pool, until one of its nodes joins.
    pub failures: OrdMap<Name, ProvisionFailure>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProvisionedNode {
    pub pool: Name,
    /// The one that made it must delete it, whatever the queue file says by then.
    pub provider: Name,
    pub template: Arc<NodeTemplate>,
    pub stage: ProvisionStage,
    /// The log time at which that stage began.
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProvisionStage {
    Requested,
    Up,
    /// Its node is draining.
    Retiring,
    /// It has no node, and may not join. Its provider is yet to delete it.
    Unwanted,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProvisionFailure {
    /// In a row.
    pub count: u32,
    pub cause: Name,
    /// The log time before which the pool does not grow.
    pub until: Timestamp,
}

impl Provisioning {
    pub fn of(&self, pool: &str) -> impl Iterator<Item = (&Name, &ProvisionedNode)> {
        self.nodes.iter().filter(move |(_, machine)| *machine.pool == *pool)
    }

    pub fn count(&self, pool: &str, stage: ProvisionStage) -> u32 {
        self.of(pool).filter(|(_, machine)| machine.stage == stage).count() as u32
    }

    pub(crate) fn is_at(&self, node: &str, stage: ProvisionStage) -> bool {
        self.nodes.get(node).is_some_and(|machine| machine.stage == stage)
    }

    pub(crate) fn advance(&mut self, node: &str, stage: ProvisionStage, now: Timestamp) {
        if let Some(machine) = self.nodes.get_mut(node) {
            machine.stage = stage;
            machine.since = now;
        }
    }
}

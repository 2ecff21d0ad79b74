//! The nodes that providers have been asked for, from the request until they are deleted.

use std::sync::Arc;

use allot_model::format::Since;
use allot_model::{Name, NodeTemplate, Timestamp};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::{NodeSpec, Stale};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provisioning {
    /// The number in the last node's name. Names are never reused, so it is safe to repeat any call to a
    /// provider.
    pub(crate) last_serial: u64,
    /// The provisioned nodes, by name.
    pub nodes: OrdMap<Name, ProvisionedNode>,
    /// The latest failure of each pool, which is kept until one of the pool's nodes joins.
    pub failures: OrdMap<Name, ProvisionFailure>,
    /// What each pool has learned about its machines.
    #[serde(with = "Since::<2>")]
    pub deliveries: OrdMap<Name, Delivery>,
}

/// The last node that a pool's provider delivered. The pool expects the next to be like it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delivery {
    pub provider: Name,
    pub template: Arc<NodeTemplate>,
    pub node: Arc<NodeSpec>,
    /// How many trials in a row have had the same outcome.
    pub trials: u32,
    /// The log time from which the pool may order one node for work that only its template would fit.
    pub retry_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProvisionedNode {
    pub pool: Name,
    /// The provider that created the node must also delete it, whatever the queue file says by then.
    pub provider: Name,
    pub template: Arc<NodeTemplate>,
    pub stage: ProvisionStage,
    /// The log time at which the current stage began.
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProvisionStage {
    Requested,
    Up,
    /// The node is draining.
    Retiring,
    /// The node is not in the cluster and may not join. Its provider has yet to delete it.
    Unwanted,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProvisionFailure {
    /// The number of consecutive failures.
    pub count: u32,
    pub cause: Name,
    /// The log time before which the pool does not grow.
    pub until: Timestamp,
}

impl Provisioning {
    pub fn of(&self, pool: &str) -> impl Iterator<Item = (&Name, &ProvisionedNode)> {
        self.nodes.iter().filter(move |(_, provisioned)| *provisioned.pool == *pool)
    }

    pub fn count(&self, pool: &str, stage: ProvisionStage) -> u32 {
        self.of(pool).filter(|(_, provisioned)| provisioned.stage == stage).count() as u32
    }

    pub(crate) fn is_at(&self, node: &str, stage: ProvisionStage) -> bool {
        self.check_stage(node, stage).is_ok()
    }

    pub(crate) fn check_stage(&self, node: &str, stage: ProvisionStage) -> Result<&ProvisionedNode, Stale> {
        self.nodes.get(node).filter(|provisioned| provisioned.stage == stage).ok_or(Stale::StageOver)
    }

    pub(crate) fn advance(&mut self, node: &str, stage: ProvisionStage, now: Timestamp) {
        if let Some(provisioned) = self.nodes.get_mut(node) {
            provisioned.stage = stage;
            provisioned.since = now;
        }
    }
}

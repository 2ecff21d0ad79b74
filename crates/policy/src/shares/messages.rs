//! What the ledger and the parent queues send each other in a round.

use std::collections::BTreeMap;

use allot_model::{Name, QueueId, Resources};
use allot_state::{ClockId, Queues};
use imbl::OrdMap;

use crate::bounds::Entitlement;
use crate::dominant_share::Contention;

/// An amount for each pool. Each pool is shared separately.
pub type ByPool = BTreeMap<Name, Resources>;

/// The changes in demand below one queue since the last round.
#[derive(Clone, Debug)]
pub struct DemandDelta {
    pub(crate) queues: Queues,
    /// The capacity of each pool.
    pub(crate) pools: OrdMap<Name, Resources>,
    /// The queue tree or a pool has changed. The receiver discards all that it knew, and every leaf with
    /// demand is listed.
    pub(crate) is_reset: bool,
    pub(crate) leaves: Vec<LeafDemand>,
}

impl DemandDelta {
    pub fn is_empty(&self) -> bool {
        !self.is_reset && self.leaves.is_empty()
    }

    /// The capacity of each pool, which is the root's share.
    pub fn capacity(&self) -> ByPool {
        self.pools.iter().map(|(pool, capacity)| (pool.clone(), capacity.clone())).collect()
    }
}

/// The demand of a leaf. For a parent, it is instead a ceiling on the sum of the children's demands.
#[derive(Clone, Debug)]
pub(crate) struct LeafDemand {
    pub(crate) queue: QueueId,
    pub(crate) pool: Name,
    pub(crate) demand: Resources,
}

/// How one parent has divided its share of one pool.
#[derive(Clone, Debug)]
pub struct ShareAllocation {
    pub(crate) parent: QueueId,
    pub(crate) pool: Name,
    pub(crate) contention: Contention,
    /// The entitlements that changed, of the parent and of its children that are leaves.
    pub(crate) entitlements: Vec<(QueueId, Entitlement)>,
}

/// The status of the queues below one parent after free resources have been allocated. It decides which
/// starvation clocks run.
#[derive(Clone, Debug)]
pub struct StarvationInput {
    pub(crate) queues: Queues,
    pub(crate) statuses: Vec<QueueStatus>,
}

impl StarvationInput {
    pub fn is_empty(&self) -> bool {
        self.statuses.is_empty()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct QueueStatus {
    pub(crate) queue: QueueId,
    pub(crate) pool: Name,
    pub(crate) usage: Resources,
    /// The distinct sets of resources that the queue's waiting tasks request.
    pub(crate) request_kinds: Vec<Resources>,
}

/// The starvation clocks to start (`true`) or to stop (`false`).
pub type ClockChanges = Vec<(ClockId, bool)>;

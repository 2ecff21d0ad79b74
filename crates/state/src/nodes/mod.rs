//! The table of all nodes, with its indexes.

mod node;

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_model::limits::Limits;
use allot_model::{AttemptId, GroupSpec, Input, JobId, Name, NodeId, NominationId, Resources, Timestamp};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::constants::CACHED_BLOBS_PER_NODE;
use crate::resource_usage::{UsageChange, UsageKind};
use crate::{CompactMap, Gpus, IdMap, Nomination, ResourceUsage, Stop, TaskUsage};
pub use node::{Drain, DrainStage, Incarnation, Node, NodeSpec, NodeStatus, ReadyPeriod};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nodes {
    last_id: NodeId,
    last_nomination: NominationId,
    by_id: IdMap<NodeId, Arc<Node>>,
    /// The names of removed nodes, for showing where tasks ran. Beyond [`Limits::nodes`] names, the oldest
    /// are dropped.
    removed: OrdMap<NodeId, Name>,
    /// The drain deadlines that have not been enforced yet.
    #[serde(skip)]
    deadlines: OrdSet<(Timestamp, NodeId)>,
    #[serde(skip)]
    nominations: OrdMap<(JobId, NominationId), NodeId>,
    #[serde(skip)]
    by_name: OrdMap<Name, NodeId>,
    /// The total capacity of each pool's schedulable nodes, without their faulty GPUs. A pool with none is left out.
    #[serde(skip)]
    pools: OrdMap<Name, Resources>,
    #[serde(skip)]
    only_users: OrdMap<Name, usize>,
}

impl Nodes {
    pub fn get(&self, id: NodeId) -> Option<&Arc<Node>> {
        self.by_id.get(&id)
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Node>> {
        self.get(*self.by_name.get(name)?)
    }

    /// Also finds the name of a node that has been removed.
    pub fn name_of(&self, id: NodeId) -> Option<&Name> {
        self.get(id).map(|node| &node.spec.name).or_else(|| self.removed.get(&id))
    }

    pub fn was_removed(&self, id: NodeId, name: &str) -> bool {
        self.removed.get(&id).is_some_and(|removed| **removed == *name)
    }

    /// The next drain deadline, in log time, and its node.
    pub fn next_deadline(&self) -> Option<(Timestamp, NodeId)> {
        self.deadlines.get_min().copied()
    }

    pub fn all(&self) -> &IdMap<NodeId, Arc<Node>> {
        &self.by_id
    }

    /// The nodes in order of name, from `name` on.
    pub fn starting_at(&self, name: &str) -> impl Iterator<Item = &Arc<Node>> {
        self.by_name.range(Name::from(name)..).filter_map(|(_, id)| self.get(*id))
    }

    pub fn pools(&self) -> &OrdMap<Name, Resources> {
        &self.pools
    }

    /// Each name that is some node's `only_user`, with the number of such nodes.
    pub fn only_users(&self) -> &OrdMap<Name, usize> {
        &self.only_users
    }

    pub fn nominations_of(&self, job: JobId) -> impl Iterator<Item = (&Arc<Node>, &Nomination)> {
        self.nominations
            .range((job, NominationId(0))..=(job, NominationId(u64::MAX)))
            .filter_map(|((job, id), _)| self.nomination(*job, *id))
    }

    pub fn nomination(&self, job: JobId, id: NominationId) -> Option<(&Arc<Node>, &Nomination)> {
        let node = self.get(*self.nominations.get(&(job, id))?)?;
        Some((node, node.nominations.iter().find(|nomination| nomination.id == id)?))
    }

    /// Adds the node, or replaces the record of that name.
    pub(crate) fn upsert(&mut self, spec: NodeSpec, status: NodeStatus) -> NodeId {
        // Every task's usage is looked up by pool name. All nodes share one copy of it, which stays in the
        // processor's cache.
        let pool = self.pools.get_key_value(&spec.pool).map_or(&spec.pool, |(known, _)| known).clone();
        let spec = Arc::new(NodeSpec { pool, ..spec });
        if let Some(&id) = self.by_name.get(&spec.name) {
            self.update(id, |node| {
                node.gpus.faulty = spec.faulty_gpus();
                node.spec = spec;
                node.status = status;
            });
            return id;
        }
        let id = self.allocate_id();
        let gpus = Gpus::unused(spec.faulty_gpus());
        let node = Node {
            id,
            spec,
            status,
            fault: None,
            drain: None,
            revision: 0,
            cached_blobs: Arc::default(),
            nominations: Vec::new(),
            attempts: CompactMap::default(),
            usage: ResourceUsage::default(),
            gpus,
            stopping: 0,
            leased: 0,
            exclusive: TaskUsage::default(),
        };
        self.index(&node);
        self.by_id.insert(id, Arc::new(node));
        id
    }

    pub(crate) fn allocate_id(&mut self) -> NodeId {
        self.last_id.0 += 1;
        self.last_id
    }

    pub(crate) fn set_status(&mut self, id: NodeId, status: NodeStatus) {
        self.update(id, |node| node.status = status);
    }

    pub(crate) fn set_fault(&mut self, id: NodeId, fault: Option<Name>) {
        self.update(id, |node| node.fault = fault);
    }

    pub(crate) fn revise(&mut self, id: NodeId) {
        self.update(id, |node| node.revision = node.revision.wrapping_add(1));
    }

    pub(crate) fn set_drain(&mut self, id: NodeId, drain: Option<Drain>) {
        self.update(id, |node| node.drain = drain);
    }

    /// The node must have no attempt and no nomination.
    pub(crate) fn remove(&mut self, id: NodeId, limits: &Limits) {
        let Some(node) = self.by_id.remove(&id) else { return };
        self.unindex(&node);
        self.removed.insert(id, node.spec.name.clone());
        if self.removed.len() > limits.nodes {
            self.removed = self.removed.without_min().1;
        }
    }

    /// Lists a live attempt on the node, or updates its order to stop.
    pub(crate) fn attach(&mut self, id: NodeId, attempt: AttemptId, stop: Option<Stop>) {
        if let Some(node) = self.get_mut(id) {
            node.attempts.insert(attempt, stop);
        }
    }

    pub(crate) fn detach(&mut self, id: NodeId, attempt: AttemptId) {
        if let Some(node) = self.get_mut(id) {
            node.attempts.remove(&attempt);
        }
    }

    /// Applies a change in usage to the node and to the GPUs in the mask `devices`. Returns the node's pool.
    pub(crate) fn update_usage(
        &mut self,
        (id, devices): (NodeId, u64),
        change: UsageChange,
        spec: &GroupSpec,
    ) -> Option<&Name> {
        let node = self.get_mut(id)?;
        node.usage.update(change, &spec.request);
        if spec.exclusive {
            node.exclusive.update(change);
        }
        node.gpus.update(devices, &spec.request, |device, amount| match change {
            UsageChange::Add(UsageKind::Live, _) => {
                device.live += amount;
                device.projected += amount;
            }
            UsageChange::Remove(UsageKind::Live) => {
                device.live -= amount;
                device.projected -= amount;
            }
            UsageChange::Add(UsageKind::Nominated, _) | UsageChange::Remove(UsageKind::Stopping) => {
                device.projected += amount
            }
            UsageChange::Remove(UsageKind::Nominated) | UsageChange::Add(UsageKind::Stopping, _) => {
                device.projected -= amount
            }
        });
        match change {
            UsageChange::Add(UsageKind::Stopping, count) => node.stopping += count as usize,
            UsageChange::Remove(UsageKind::Stopping) => node.stopping -= 1,
            UsageChange::Add(UsageKind::Live, count) if spec.lease.is_some() => node.leased += count as usize,
            UsageChange::Remove(UsageKind::Live) if spec.lease.is_some() => node.leased -= 1,
            _ => {}
        }
        Some(&node.spec.pool)
    }

    pub(crate) fn note_cached_blobs(&mut self, id: NodeId, inputs: &[Input]) {
        let digests = || inputs.iter().map(|input| input.digest).take(CACHED_BLOBS_PER_NODE);
        if let Some(node) =
            self.get_mut(id).filter(|node| !digests().all(|digest| node.cached_blobs.contains(&digest)))
        {
            let older =
                node.cached_blobs.iter().copied().filter(|older| !digests().any(|digest| digest == *older));
            let cached: Vec<_> = older.chain(digests().collect::<BTreeSet<_>>()).collect();
            node.cached_blobs = cached[cached.len().saturating_sub(CACHED_BLOBS_PER_NODE)..].into();
        }
    }

    pub(crate) fn next_nomination_id(&self) -> NominationId {
        NominationId(self.last_nomination.0 + 1)
    }

    /// A nomination that uses leftovers goes last, so that it cannot take resources from one whose own
    /// victims were enough.
    pub(crate) fn add_nomination(&mut self, id: NodeId, nomination: Nomination) {
        self.last_nomination = self.last_nomination.max(nomination.id);
        self.nominations.insert((nomination.job, nomination.id), id);
        if let Some(node) = self.get_mut(id) {
            let at =
                node.nominations.partition_point(|ahead| ahead.uses_leftovers <= nomination.uses_leftovers);
            node.nominations.insert(at, nomination);
        }
    }

    pub(crate) fn remove_nomination(&mut self, job: JobId, id: NominationId) -> Option<(NodeId, Nomination)> {
        let node = self.nominations.remove(&(job, id))?;
        Some((node, self.get_mut(node)?.nominations.extract_if(.., |nomination| nomination.id == id).next()?))
    }

    /// Adds a victim to its nomination's count, or removes it, if the nomination still exists. `covers` is
    /// what the victim uses on the nominated node.
    pub(crate) fn count_victim(&mut self, node: NodeId, id: NominationId, covers: &Resources, is_live: bool) {
        let Some(node) = self.get_mut(node) else { return };
        let Some(nomination) = node.nominations.iter_mut().find(|nomination| nomination.id == id) else {
            return;
        };
        if is_live {
            nomination.victims += 1;
            nomination.covered.add(covers);
        } else {
            nomination.victims -= 1;
            nomination.covered.subtract(covers);
        }
    }

    /// Removes the nominations and returns them. The caller must add them again, which accounts for their
    /// usage.
    pub(crate) fn rebuild_indexes(&mut self) -> Vec<(NodeId, Nomination)> {
        let mut nominations = Vec::new();
        for node in self.by_id.clone().values() {
            self.index(node);
            if !node.spec.gpu_faults.is_empty()
                && let Some(owned) = self.get_mut(node.id)
            {
                owned.gpus.faulty = node.spec.faulty_gpus();
            }
            if !node.nominations.is_empty()
                && let Some(owned) = self.get_mut(node.id)
            {
                nominations.extend(owned.nominations.drain(..).map(|nomination| (node.id, nomination)));
            }
        }
        nominations
    }

    fn get_mut(&mut self, id: NodeId) -> Option<&mut Node> {
        self.by_id.get_mut(&id).map(Arc::make_mut)
    }

    /// Changes a node and updates the indexes, such as the capacity of its pool.
    fn update(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let Some(mut node) = self.get(id).map(|node| Node::clone(node)) else { return };
        self.unindex(&node);
        change(&mut node);
        self.index(&node);
        self.by_id.insert(id, Arc::new(node));
    }

    fn unindex(&mut self, node: &Node) {
        self.by_name.remove(&node.spec.name);
        if let Some(user) = &node.spec.only_user
            && let Some(count @ 2..) = self.only_users.remove(user)
        {
            self.only_users.insert(user.clone(), count - 1);
        }
        if let Some(deadline) = node.pending_deadline() {
            self.deadlines.remove(&deadline);
        }
        if node.is_schedulable()
            && let Some(total) = self.pools.get_mut(&node.spec.pool)
        {
            total.subtract(&node.spec.usable_capacity());
            if total.is_zero() {
                self.pools.remove(&node.spec.pool);
            }
        }
    }

    fn index(&mut self, node: &Node) {
        self.by_name.insert(node.spec.name.clone(), node.id);
        if let Some(user) = &node.spec.only_user {
            *self.only_users.entry(user.clone()).or_default() += 1;
        }
        self.deadlines.extend(node.pending_deadline());
        let capacity = node.spec.usable_capacity();
        if node.is_schedulable() && !capacity.is_zero() {
            self.pools.entry(node.spec.pool.clone()).or_default().add(&capacity);
        }
    }
}

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_model::{
    AttemptId, Digest, Filter, GroupSpec, Input, JobId, Labels, Name, NodeId, NodeTemplate, NominationId,
    Resources, Taints, Timestamp, limits,
};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::resource_usage::{Entry, Stake};
use crate::{CompactMap, Gpus, IdMap, Nomination, ResourceUsage, Stop, device_count};

const WARM_BLOBS: usize = 64;

/// What an agent says of its machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSpec {
    pub name: Name,
    pub pool: Name,
    /// Where a gang's other members reach it.
    pub address: Name,
    pub labels: Labels,
    pub taints: Taints,
    pub capacity: Resources,
    /// How many tasks it can run at once, however small.
    pub max_tasks: u32,
    /// The limits that it cannot hold its tasks to.
    pub unenforced: Vec<Name>,
    pub incarnation: Incarnation,
    /// That mirrors it, if it has no agent.
    pub adapter: Option<Name>,
}

impl NodeSpec {
    /// Of a node that is only imagined.
    pub fn like(template: &NodeTemplate, name: Name, pool: Name) -> Self {
        let NodeTemplate { resources: capacity, labels, taints } = template.clone();
        let max_tasks = limits::TASKS_PER_NODE as u32;
        let incarnation = Incarnation { directory: 0, boot: String::new() };
        Self {
            address: name.clone(),
            name,
            pool,
            labels,
            taints,
            capacity,
            max_tasks,
            unenforced: Vec::new(),
            incarnation,
            adapter: None,
        }
    }

    pub fn passes(&self, filter: &Filter) -> bool {
        self.adapter == filter.adapter && filter.admits(&self.labels, &self.taints)
    }

    /// Whether a task for which room is held here might not be able to start on `new`.
    pub(crate) fn outdates_holds(&self, new: &Self) -> bool {
        (&self.labels, &self.taints) != (&new.labels, &new.taints)
            || device_count(&new.capacity) < device_count(&self.capacity)
    }
}

/// Attempts belong to one directory and one boot: no other knows their processes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    pub directory: u64,
    pub boot: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeStatus {
    /// Since the entry at `since`.
    Ready { since: u64 },
    /// Since the entry at `index`.
    Lost { index: u64 },
}

/// One unbroken time of a node's being ready. Silence in one says nothing of the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ReadyPeriod {
    pub node: NodeId,
    pub since: u64,
}

/// An admin's order that a node take no new task. It belongs to the name, and so outlasts reboots.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    /// The index of the entry that ordered it.
    pub since: u64,
    /// The log time at which what still runs is stopped.
    pub deadline: Option<Timestamp>,
    pub stage: DrainStage,
    pub reason: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DrainStage {
    Waiting,
    /// The deadline has passed.
    Stopping,
    /// It has no task, and their output is in the cache but for what `unsaved` says.
    Done {
        unsaved: Option<Name>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub spec: Arc<NodeSpec>,
    pub status: NodeStatus,
    /// Why it cannot start tasks for now.
    pub fault: Option<Name>,
    pub drain: Option<Drain>,
    /// Rises when the terms of attempts that it already has are changed.
    pub revision: u32,
    /// The blobs that its tasks have had most lately, oldest first. Its own cache probably still has them.
    pub cached_blobs: Arc<[Digest]>,
    /// In the order in which idle room is kept for them.
    pub nominations: Vec<Nomination>,
    /// The live attempts, each with its order to stop if it has one. A lost node has only those
    /// whose leases may not have run out.
    #[serde(skip)]
    pub attempts: CompactMap<AttemptId, Option<Stop>>,
    /// Past the capacity if the node has shrunk.
    #[serde(skip)]
    pub usage: ResourceUsage,
    #[serde(skip)]
    pub gpus: Gpus,
    /// How many of its attempts are leaving.
    #[serde(skip)]
    leaving: usize,
    /// How many of them run under a lease.
    #[serde(skip)]
    leased: usize,
}

impl Node {
    pub fn is_ready(&self) -> bool {
        self.ready_period().is_some()
    }

    /// `None` while it is lost.
    pub fn ready_period(&self) -> Option<ReadyPeriod> {
        match self.status {
            NodeStatus::Ready { since } => Some(ReadyPeriod { node: self.id, since }),
            NodeStatus::Lost { .. } => None,
        }
    }

    pub fn is_schedulable(&self) -> bool {
        self.is_ready() && self.fault.is_none() && self.drain.is_none()
    }

    /// The spell for which it needs leases, if it does.
    pub fn period_needing_leases(&self) -> Option<ReadyPeriod> {
        self.ready_period().filter(|_| self.leased > 0)
    }

    /// The drain that waits only for the agent to save its tasks' output.
    pub fn drain_awaiting_logs(&self) -> Option<u64> {
        let drain = self.drain.as_ref().filter(|drain| !matches!(drain.stage, DrainStage::Done { .. }))?;
        (self.is_ready() && self.attempts.is_empty()).then_some(drain.since)
    }

    fn pending_deadline(&self) -> Option<(Timestamp, NodeId)> {
        let drain = self.drain.as_ref().filter(|drain| drain.stage == DrainStage::Waiting)?;
        Some((drain.deadline?, self.id))
    }

    pub fn slots(&self) -> usize {
        self.spec.max_tasks as usize
    }

    /// Whether it keeps its name from the agent that says this. Two would otherwise take it from each other in turn.
    pub fn excludes(&self, other: &NodeSpec) -> bool {
        (self.is_ready() || !self.attempts.is_empty())
            && (&self.spec.incarnation, &self.spec.adapter) != (&other.incarnation, &other.adapter)
    }

    /// The room that no attempt uses and no hold needs.
    pub fn free(&self) -> Resources {
        self.free_before(None)
    }

    /// The idle room, less what the holds ahead of this one need.
    pub fn free_before(&self, hold: Option<NominationId>) -> Resources {
        let mut room = self.spec.capacity.minus(&self.usage.live);
        self.nominations
            .iter()
            .take_while(|ahead| Some(ahead.id) != hold)
            .for_each(|ahead| room.subtract(&ahead.need()));
        room
    }

    /// How many more tasks it may run, however small.
    pub fn free_slots(&self) -> usize {
        self.slots().saturating_sub(self.attempts.len() + self.nominations.len())
    }

    /// The attempts that stay, and the holds.
    pub fn projected_tasks(&self) -> usize {
        self.attempts.len() + self.nominations.len() - self.leaving
    }

    pub(crate) fn has_settled_slots(&self) -> bool {
        self.projected_tasks() <= self.slots()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nodes {
    last_id: NodeId,
    last_hold: NominationId,
    by_id: IdMap<NodeId, Arc<Node>>,
    /// The names of removed nodes, for the tasks that ran there. Past [`limits::NODES`] the oldest go.
    removed: OrdMap<NodeId, Name>,
    /// Of drains, and not yet acted on.
    #[serde(skip)]
    deadlines: OrdSet<(Timestamp, NodeId)>,
    #[serde(skip)]
    nominations: OrdMap<(JobId, NominationId), NodeId>,
    #[serde(skip)]
    by_name: OrdMap<Name, NodeId>,
    /// The capacity of each pool's nodes that take work. A pool with none is left out.
    #[serde(skip)]
    pools: OrdMap<Name, Resources>,
}

impl Nodes {
    pub fn get(&self, id: NodeId) -> Option<&Arc<Node>> {
        self.by_id.get(&id)
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Node>> {
        self.get(*self.by_name.get(name)?)
    }

    /// Even of one that has been removed.
    pub fn name_of(&self, id: NodeId) -> Option<&Name> {
        self.get(id).map(|node| &node.spec.name).or_else(|| self.removed.get(&id))
    }

    pub fn was_removed(&self, id: NodeId, name: &str) -> bool {
        self.removed.get(&id).is_some_and(|removed| **removed == *name)
    }

    /// The drain whose deadline comes next, in log time.
    pub fn next_deadline(&self) -> Option<(Timestamp, NodeId)> {
        self.deadlines.get_min().copied()
    }

    pub fn all(&self) -> &IdMap<NodeId, Arc<Node>> {
        &self.by_id
    }

    /// In order of name.
    pub fn starting_at(&self, name: &str) -> impl Iterator<Item = &Arc<Node>> {
        self.by_name.range(Name::from(name)..).filter_map(|(_, id)| self.get(*id))
    }

    pub fn pools(&self) -> &OrdMap<Name, Resources> {
        &self.pools
    }

    pub fn nominations_of(&self, job: JobId) -> impl Iterator<Item = (&Arc<Node>, &Nomination)> {
        self.nominations
            .range((job, NominationId(0))..=(job, NominationId(u64::MAX)))
            .filter_map(|((job, id), _)| self.nomination(*job, *id))
    }

    pub fn nomination(&self, job: JobId, id: NominationId) -> Option<(&Arc<Node>, &Nomination)> {
        let node = self.get(*self.nominations.get(&(job, id))?)?;
        Some((node, node.nominations.iter().find(|hold| hold.id == id)?))
    }

    /// Adds the node, or replaces the record of that name.
    pub(crate) fn enrol(&mut self, spec: NodeSpec, standing: NodeStatus) -> NodeId {
        // Every task's accounts are found by it, so one copy that is in the processor's cache serves all nodes.
        let pool = self.pools.get_key_value(&spec.pool).map_or(&spec.pool, |(known, _)| known).clone();
        let spec = Arc::new(NodeSpec { pool, ..spec });
        if let Some(&id) = self.by_name.get(&spec.name) {
            self.reshape(id, |node| (node.spec, node.status) = (spec, standing));
            return id;
        }
        let id = self.spare_id();
        let node = Node {
            id,
            spec,
            status: standing,
            fault: None,
            drain: None,
            revision: 0,
            cached_blobs: Arc::default(),
            nominations: Vec::new(),
            attempts: CompactMap::default(),
            usage: ResourceUsage::default(),
            gpus: Gpus::default(),
            leaving: 0,
            leased: 0,
        };
        self.index(&node);
        self.by_id.insert(id, Arc::new(node));
        id
    }

    pub(crate) fn spare_id(&mut self) -> NodeId {
        self.last_id.0 += 1;
        self.last_id
    }

    pub(crate) fn set_standing(&mut self, id: NodeId, standing: NodeStatus) {
        self.reshape(id, |node| node.status = standing);
    }

    pub(crate) fn set_fault(&mut self, id: NodeId, fault: Option<Name>) {
        self.reshape(id, |node| node.fault = fault);
    }

    pub(crate) fn revise(&mut self, id: NodeId) {
        self.reshape(id, |node| node.revision = node.revision.wrapping_add(1));
    }

    pub(crate) fn set_drain(&mut self, id: NodeId, drain: Option<Drain>) {
        self.reshape(id, |node| node.drain = drain);
    }

    /// It must have no attempt and no hold.
    pub(crate) fn remove(&mut self, id: NodeId) {
        let Some(node) = self.by_id.remove(&id) else { return };
        self.unindex(&node);
        self.removed.insert(id, node.spec.name.clone());
        if self.removed.len() > limits::NODES {
            self.removed = self.removed.without_min().1;
        }
    }

    /// Lists a live attempt with its order to stop.
    pub(crate) fn attach(&mut self, id: NodeId, attempt: AttemptId, stop: Option<Stop>) {
        self.get_mut(id).into_iter().for_each(|node| node.attempts.insert(attempt, stop));
    }

    pub(crate) fn detach(&mut self, id: NodeId, attempt: AttemptId) {
        self.get_mut(id).map(|node| node.attempts.remove(&attempt));
    }

    /// Returns the node's pool.
    pub(crate) fn book(
        &mut self,
        (id, devices): (NodeId, u64),
        entry: Entry,
        spec: &GroupSpec,
    ) -> Option<&Name> {
        let node = self.get_mut(id)?;
        node.usage.book(entry, &spec.request);
        node.gpus.update(devices, &spec.request, |device, amount| match entry {
            Entry::Add(Stake::Live, _) => {
                (device.live, device.projected) = (device.live + amount, device.projected + amount)
            }
            Entry::Remove(Stake::Live) => {
                (device.live, device.projected) = (device.live - amount, device.projected - amount)
            }
            Entry::Add(Stake::Held, _) | Entry::Remove(Stake::Leaving) => device.projected += amount,
            Entry::Remove(Stake::Held) | Entry::Add(Stake::Leaving, _) => device.projected -= amount,
        });
        match entry {
            Entry::Add(Stake::Leaving, count) => node.leaving += count as usize,
            Entry::Remove(Stake::Leaving) => node.leaving -= 1,
            Entry::Add(Stake::Live, count) if spec.lease.is_some() => node.leased += count as usize,
            Entry::Remove(Stake::Live) if spec.lease.is_some() => node.leased -= 1,
            _ => {}
        }
        Some(&node.spec.pool)
    }

    pub(crate) fn cached_blobs(&mut self, id: NodeId, inputs: &[Input]) {
        let digests = || inputs.iter().map(|input| input.digest).take(WARM_BLOBS);
        if let Some(node) =
            self.get_mut(id).filter(|node| !digests().all(|digest| node.cached_blobs.contains(&digest)))
        {
            let older =
                node.cached_blobs.iter().copied().filter(|older| !digests().any(|digest| digest == *older));
            let warm: Vec<_> = older.chain(digests().collect::<BTreeSet<_>>()).collect();
            node.cached_blobs = warm[warm.len().saturating_sub(WARM_BLOBS)..].into();
        }
    }

    pub(crate) fn next_hold_id(&self) -> NominationId {
        NominationId(self.last_hold.0 + 1)
    }

    /// One that leans goes last, so that it cannot take the room of one whose own victims were enough.
    pub(crate) fn add_hold(&mut self, id: NodeId, hold: Nomination) {
        self.last_hold = self.last_hold.max(hold.id);
        self.nominations.insert((hold.job, hold.id), id);
        if let Some(node) = self.get_mut(id) {
            node.nominations
                .insert(node.nominations.partition_point(|ahead| ahead.leans <= hold.leans), hold);
        }
    }

    pub(crate) fn remove_hold(&mut self, job: JobId, id: NominationId) -> Option<(NodeId, Nomination)> {
        let node = self.nominations.remove(&(job, id))?;
        Some((node, self.get_mut(node)?.nominations.extract_if(.., |hold| hold.id == id).next()?))
    }

    /// Counts a victim in or out of its hold, if that is still there. `covers` is what it uses on the hold's node.
    pub(crate) fn count_victim(&mut self, node: NodeId, id: NominationId, covers: &Resources, is_live: bool) {
        let Some(hold) =
            self.get_mut(node).and_then(|node| node.nominations.iter_mut().find(|hold| hold.id == id))
        else {
            return;
        };
        if is_live {
            hold.victims += 1;
            hold.covered.add(covers);
        } else {
            hold.victims -= 1;
            hold.covered.subtract(covers);
        }
    }

    /// Returns the holds, which the caller must add again.
    pub(crate) fn rebuild_indexes(&mut self) -> Vec<(NodeId, Nomination)> {
        let mut holds = Vec::new();
        for node in self.by_id.clone().values() {
            self.index(node);
            if !node.nominations.is_empty() {
                holds.extend(node.nominations.iter().map(|hold| (node.id, hold.clone())));
                self.get_mut(node.id).into_iter().for_each(|node| node.nominations.clear());
            }
        }
        holds
    }

    fn get_mut(&mut self, id: NodeId) -> Option<&mut Node> {
        self.by_id.get_mut(&id).map(Arc::make_mut)
    }

    /// Makes a change that may move the node's capacity into or out of a pool.
    fn reshape(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let Some(mut node) = self.get(id).map(|node| Node::clone(node)) else { return };
        self.unindex(&node);
        change(&mut node);
        self.index(&node);
        self.by_id.insert(id, Arc::new(node));
    }

    fn unindex(&mut self, node: &Node) {
        self.by_name.remove(&node.spec.name);
        if let Some(deadline) = node.pending_deadline() {
            self.deadlines.remove(&deadline);
        }
        if node.is_schedulable()
            && let Some(total) = self.pools.get_mut(&node.spec.pool)
        {
            total.subtract(&node.spec.capacity);
            if total.is_zero() {
                self.pools.remove(&node.spec.pool);
            }
        }
    }

    fn index(&mut self, node: &Node) {
        self.by_name.insert(node.spec.name.clone(), node.id);
        self.deadlines.extend(node.pending_deadline());
        if node.is_schedulable() && !node.spec.capacity.is_zero() {
            self.pools.entry(node.spec.pool.clone()).or_default().add(&node.spec.capacity);
        }
    }
}

//! For each node filter in use, an index of the nodes that pass it, sorted by free resources.
//!
//! A search thus never visits a node that its task may not use. A change to a node costs one update for each
//! index that contains it, however many nodes there are.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use allot_model::{Filter, NodeId, Resource, Resources};
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;

use super::node_info::NodeInfo;

/// An index that no waiting task needs is kept for the next job, until there are `INDEXES_KEPT` of them or
/// the average node is in `INDEXES_KEPT_PER_NODE`.
const INDEXES_KEPT: usize = 4096;
const INDEXES_KEPT_PER_NODE: usize = 16;

/// The outer key of an index: one of a node's GPU grants, and its free CPU.
type OuterKey = (u64, u64);
/// The inner key of an index: a node's free memory, and its id.
type InnerKey = (u64, NodeId);
type NodeInfos = FxHashMap<NodeId, NodeInfo>;

#[derive(Default)]
pub(super) struct Indexes {
    indexes: Slab<NodeIndex>,
    by_filter: FxHashMap<Filter, usize>,
    by_node: FxHashMap<NodeId, Vec<usize>>,
    /// The nodes by label key and value, for the keys that selectors have named. A narrow index can then be
    /// built without visiting every node.
    by_label: FxHashMap<String, FxHashMap<String, Vec<NodeId>>>,
    uses: u64,
    has_grown: bool,
}

#[derive(Default)]
pub(super) struct NodeIndex {
    members: FxHashSet<NodeId>,
    /// The members that have a free task slot. No inner set is empty.
    sorted: BTreeMap<OuterKey, BTreeSet<InnerKey>>,
    /// How many members have each capacity and `max_tasks`.
    pub(super) sizes: BTreeMap<(Resources, u32), u64>,
    last_use: u64,
}

fn keys(id: NodeId, info: &NodeInfo) -> impl Iterator<Item = (OuterKey, InnerKey)> {
    let cpu = info.free.get(&Resource::Cpu);
    let memory = info.free.get(&Resource::Memory);
    info.gpu_grants().filter(|_| info.slots > 0).map(move |grant| ((grant, cpu), (memory, id)))
}

impl Indexes {
    pub(super) fn get(&mut self, filter: &Filter, infos: &NodeInfos) -> &NodeIndex {
        let at = self.by_filter.get(filter).copied().unwrap_or_else(|| self.create(filter, infos));
        self.uses += 1;
        self.indexes[at].last_use = self.uses;
        &self.indexes[at]
    }

    fn create(&mut self, filter: &Filter, infos: &NodeInfos) -> usize {
        let at = self.indexes.insert(NodeIndex::default());
        self.by_filter.insert(filter.clone(), at);
        self.has_grown = true;
        let narrowing = filter.selector.0.iter().filter(|test| !test.negated && !test.values.is_empty());
        for test in narrowing.clone() {
            self.by_label.entry(test.key.clone()).or_insert_with(|| {
                let mut by_value = FxHashMap::<_, Vec<_>>::default();
                let labelled =
                    infos.iter().filter_map(|(id, info)| Some((info.spec.labels.get(&test.key)?, *id)));
                labelled.for_each(|(value, id)| by_value.entry(value.clone()).or_default().push(id));
                by_value
            });
        }
        let listed =
            narrowing.map(|test| test.values.iter().filter_map(|value| self.by_label[&test.key].get(value)));
        let candidates: Vec<_> = match listed.min_by_key(|lists| lists.clone().map(Vec::len).sum::<usize>()) {
            Some(lists) => lists.flatten().copied().collect(),
            None => infos.keys().copied().collect(),
        };
        for id in candidates.into_iter().filter(|id| infos[id].spec.passes(filter)) {
            self.indexes[at].add_node(id, &infos[&id]);
            self.by_node.entry(id).or_default().push(at);
        }
        at
    }

    pub(super) fn add_node(&mut self, id: NodeId, info: &NodeInfo) {
        self.by_label.clear();
        for (_, &at) in self.by_filter.iter().filter(|(filter, _)| info.spec.passes(filter)) {
            self.indexes[at].add_node(id, info);
            self.by_node.entry(id).or_default().push(at);
        }
    }

    pub(super) fn remove_node(&mut self, id: NodeId, info: &NodeInfo) {
        self.by_label.clear();
        self.remove_keys(id, info);
        for at in self.by_node.remove(&id).unwrap_or_default() {
            let index = &mut self.indexes[at];
            let size = (info.size().clone(), info.spec.max_tasks);
            index.members.remove(&id);
            if let Some(count @ 2..) = index.sizes.remove(&size) {
                index.sizes.insert(size, count - 1);
            }
        }
    }

    /// Removes the node's sort keys. Call it before the node's free resources change.
    pub(super) fn remove_keys(&mut self, id: NodeId, info: &NodeInfo) {
        for &at in self.by_node.get(&id).into_iter().flatten() {
            for (outer, inner) in keys(id, info) {
                if let Entry::Occupied(mut set) = self.indexes[at].sorted.entry(outer) {
                    set.get_mut().remove(&inner);
                    if set.get().is_empty() {
                        set.remove();
                    }
                }
            }
        }
    }

    /// Inserts the node's sort keys. Call it after the node's free resources have changed.
    pub(super) fn insert_keys(&mut self, id: NodeId, info: &NodeInfo) {
        for &at in self.by_node.get(&id).into_iter().flatten() {
            self.indexes[at].insert_keys(id, info);
        }
    }

    /// If too many indexes are kept, drops the least recently used of those that are not `needed`.
    pub(super) fn evict_unused<'a>(&mut self, nodes: usize, needed: impl Iterator<Item = &'a Filter>) {
        if !std::mem::take(&mut self.has_grown) || self.indexes.len() <= INDEXES_KEPT_PER_NODE {
            return;
        }
        let needed: FxHashSet<_> = needed.collect();
        let idle = self.by_filter.iter().filter(|(filter, _)| !needed.contains(filter));
        let mut idle: Vec<_> = idle.map(|(_, at)| *at).collect();
        idle.sort_unstable_by_key(|at| Reverse(self.indexes[*at].last_use));
        let mut members = 0;
        for (rank, at) in idle.into_iter().enumerate() {
            members += self.indexes[at].members.len();
            if rank >= INDEXES_KEPT || members > nodes * INDEXES_KEPT_PER_NODE {
                for id in self.indexes.remove(at).members {
                    self.by_node.entry(id).or_default().retain(|index| *index != at);
                }
            }
        }
        self.by_filter.retain(|_, at| self.indexes.contains(*at));
    }
}

impl NodeIndex {
    fn add_node(&mut self, id: NodeId, info: &NodeInfo) {
        self.members.insert(id);
        self.insert_keys(id, info);
        *self.sizes.entry((info.size().clone(), info.spec.max_tasks)).or_default() += 1;
    }

    fn insert_keys(&mut self, id: NodeId, info: &NodeInfo) {
        keys(id, info).for_each(|(outer, inner)| _ = self.sorted.entry(outer).or_default().insert(inner));
    }

    /// The distinct GPU grants from `least` upward.
    pub(super) fn grants(&self, least: u64) -> impl Iterator<Item = u64> {
        let mut from = least;
        std::iter::from_fn(move || {
            let (&(grant, _), _) = self.sorted.range((from, 0)..).next()?;
            from = grant + 1;
            Some(grant)
        })
    }

    /// The nodes with this GPU grant and enough CPU and memory, fullest first.
    pub(super) fn rising(
        &self,
        grant: u64,
        request: &Resources,
    ) -> impl DoubleEndedIterator<Item = NodeId> + use<'_> {
        let least = (request.get(&Resource::Memory), NodeId(0));
        let sets = self.sorted.range((grant, request.get(&Resource::Cpu))..=(grant, u64::MAX));
        let with_enough = sets.filter(move |(_, set)| set.last() >= Some(&least));
        with_enough.flat_map(move |(_, set)| set.range(least..)).map(|(_, id)| *id)
    }

    /// As [`Self::rising`], but emptiest first.
    pub(super) fn falling(&self, grant: u64, request: &Resources) -> impl Iterator<Item = NodeId> + use<'_> {
        self.rising(grant, request).rev()
    }

    /// Every node on which the task may fit, fullest first. A node with shared GPUs may appear more than
    /// once.
    pub(super) fn fullest(&self, request: &Resources) -> impl Iterator<Item = NodeId> {
        self.grants(request.get(&Resource::Gpu)).flat_map(|grant| self.rising(grant, request))
    }

    /// As [`Self::fullest`], but emptiest first. A task that needs no GPU still prefers nodes with no free
    /// GPU.
    pub(super) fn emptiest(&self, request: &Resources) -> impl Iterator<Item = NodeId> {
        let mut grants: Vec<_> = self.grants(request.get(&Resource::Gpu)).collect();
        grants.sort_unstable_by_key(|grant| (*grant != 0, Reverse(*grant)));
        grants.into_iter().flat_map(|grant| self.falling(grant, request))
    }

    /// All the nodes, whether or not a task fits, by most free GPUs and then by most free CPU.
    pub(super) fn most_free_first(&self) -> impl Iterator<Item = NodeId> {
        self.sorted.values().flatten().rev().map(|(_, id)| *id)
    }
}

//! A set of nodes, sorted by free resources and by size, and the searches in it.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use allot_model::{Filter, NodeId, Resource, Resources};
use rustc_hash::FxHashMap;

use super::node_info::NodeInfo;
use super::table::NodeTable;

/// The outer key of an index: one of a node's GPU grants, and its free CPU.
type OuterKey = (u64, u64);
/// The inner key of an index: a node's free memory, and its id.
type InnerKey = (u64, NodeId);

#[derive(Default)]
pub(super) struct NodeIndex {
    members: FxHashMap<NodeId, Member>,
    /// The members that have a free task slot. No inner set is empty.
    sorted: BTreeMap<OuterKey, BTreeSet<InnerKey>>,
    by_size: BTreeMap<Resources, BTreeSet<NodeId>>,
}

/// Where a node is filed, which may be out of date.
struct Member {
    size: Resources,
    keys: Keys,
}

#[derive(Default, PartialEq)]
struct Keys {
    has_slot: bool,
    cpu: u64,
    memory: u64,
    /// The grants other than zero, so that a node without GPUs needs no allocation.
    grants: Vec<u64>,
}

impl Keys {
    fn of(info: &NodeInfo) -> Self {
        Self {
            has_slot: info.slots > 0,
            cpu: info.free.get(&Resource::Cpu),
            memory: info.free.get(&Resource::Memory),
            grants: info.gpu_grants().filter(|grant| *grant > 0).collect(),
        }
    }

    fn outer(&self) -> impl Iterator<Item = OuterKey> {
        let grants = self.grants.iter().copied().chain(self.grants.is_empty().then_some(0));
        grants.filter(|_| self.has_slot).map(|grant| (grant, self.cpu))
    }
}

impl NodeIndex {
    pub(super) fn len(&self) -> usize {
        self.members.len()
    }

    /// Adds a node that is not a member.
    pub(super) fn insert(&mut self, id: NodeId, info: &NodeInfo) {
        self.members.insert(id, Member { size: info.size().clone(), keys: Keys::default() });
        self.by_size.entry(info.size().clone()).or_default().insert(id);
        self.refile(id, || Keys::of(info));
    }

    pub(super) fn remove(&mut self, id: NodeId) {
        self.refile(id, Keys::default);
        if let Some(member) = self.members.remove(&id) {
            remove_from(&mut self.by_size, member.size, &id);
        }
    }

    /// Reads a node's free resources again, if it is a member.
    pub(super) fn refresh(&mut self, id: NodeId, table: &NodeTable) {
        self.refile(id, || table.get(id).map(Keys::of).unwrap_or_default());
    }

    pub(super) fn refresh_all(&mut self, table: &NodeTable) {
        Vec::from_iter(self.members.keys().copied()).into_iter().for_each(|id| self.refresh(id, table));
    }

    fn refile(&mut self, id: NodeId, keys: impl FnOnce() -> Keys) {
        let Some(Member { keys: old, .. }) = self.members.get_mut(&id) else { return };
        let new = keys();
        if *old != new {
            old.outer().for_each(|outer| remove_from(&mut self.sorted, outer, &(old.memory, id)));
            new.outer().for_each(|outer| _ = self.sorted.entry(outer).or_default().insert((new.memory, id)));
            *old = new;
        }
    }
}

fn remove_from<K: Ord, V: Ord>(sets: &mut BTreeMap<K, BTreeSet<V>>, key: K, value: &V) {
    if let Entry::Occupied(mut set) = sets.entry(key) {
        set.get_mut().remove(value);
        if set.get().is_empty() {
            set.remove();
        }
    }
}

/// The nodes that pass one filter, read from an index that may have other nodes too. Which index that is
/// affects only how long a search takes.
#[derive(Clone, Copy)]
pub(super) struct Selection<'a> {
    pub(super) index: &'a NodeIndex,
    pub(super) table: &'a NodeTable,
    /// This is `None` if every node in the index passes.
    pub(super) filter: Option<&'a Filter>,
    /// Counts the nodes that were visited and did not pass.
    pub(super) skipped: &'a Cell<usize>,
}

impl<'a> Selection<'a> {
    fn has(self, id: NodeId) -> bool {
        let passes = |filter| self.table.get(id).is_some_and(|info| info.spec.passes(filter));
        let passes = self.filter.is_none_or(passes);
        self.skipped.set(self.skipped.get() + usize::from(!passes));
        passes
    }

    /// The distinct GPU grants from `least` upward. Some may belong to no node that passes.
    pub(super) fn grants(self, least: u64) -> impl Iterator<Item = u64> {
        let mut from = least;
        std::iter::from_fn(move || {
            let (&(grant, _), _) = self.index.sorted.range((from, 0)..).next()?;
            from = grant + 1;
            Some(grant)
        })
    }

    /// The nodes with this GPU grant and enough CPU and memory. There is a list for each amount of free CPU, least
    /// first, and each list is in order of free memory.
    pub(super) fn by_free_cpu(
        self,
        grant: u64,
        request: &Resources,
    ) -> impl DoubleEndedIterator<Item = impl DoubleEndedIterator<Item = NodeId> + use<'a>> + use<'a> {
        let least = (request.get(&Resource::Memory), NodeId(0));
        let sets = self.index.sorted.range((grant, request.get(&Resource::Cpu))..=(grant, u64::MAX));
        let with_enough = sets.filter(move |(_, set)| set.last() >= Some(&least));
        with_enough.map(move |(_, set)| set.range(least..).map(|(_, id)| *id).filter(move |id| self.has(*id)))
    }

    /// The nodes with this GPU grant and enough CPU and memory, fullest first.
    pub(super) fn rising(
        self,
        grant: u64,
        request: &Resources,
    ) -> impl DoubleEndedIterator<Item = NodeId> + use<'a> {
        self.by_free_cpu(grant, request).flatten()
    }

    /// Every node on which the task may fit, fullest first. A node with shared GPUs may appear more than
    /// once.
    pub(super) fn fullest(self, request: &Resources) -> impl Iterator<Item = NodeId> {
        self.grants(request.get(&Resource::Gpu)).flat_map(move |grant| self.rising(grant, request))
    }

    /// As [`Self::fullest`], but emptiest first. A task that needs no GPU still prefers nodes with no free
    /// GPU.
    pub(super) fn emptiest(self, request: &Resources) -> impl Iterator<Item = NodeId> {
        let mut grants: Vec<_> = self.grants(request.get(&Resource::Gpu)).collect();
        grants.sort_unstable_by_key(|grant| (*grant != 0, Reverse(*grant)));
        grants.into_iter().flat_map(move |grant| self.rising(grant, request).rev())
    }

    /// All the nodes with a free task slot, by most free GPUs and then by most free CPU.
    pub(super) fn most_free_first(self) -> impl Iterator<Item = NodeId> {
        self.index.sorted.values().flatten().rev().map(|(_, id)| *id).filter(move |id| self.has(*id))
    }

    /// The nodes on which the task could run if they were empty, largest first and then oldest first.
    pub(super) fn hosts(self, request: &Resources) -> impl Iterator<Item = (NodeId, &'a NodeInfo)> {
        let sizes = self.index.by_size.iter().rev().filter(|(size, _)| request.fits_in(size));
        let passing = sizes.flat_map(|(_, ids)| ids).filter(move |id| self.has(**id));
        let infos = passing.filter_map(move |id| Some((*id, self.table.get(*id)?)));
        infos.filter(|(_, info)| info.copies_when_empty(request) > 0)
    }
}

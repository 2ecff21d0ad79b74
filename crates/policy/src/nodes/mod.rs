//! The free resources on one pool's nodes, and the choice of a node for a task.
//!
//! `node_info` describes one node, `index` sorts the nodes that pass each filter, `picker` chooses among
//! them, and `fragmentation` scores GPU nodes.

mod fragmentation;
mod index;
mod node_info;
pub(crate) mod picker;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use allot_model::{Filter, NodeId, Packing, Resource, Resources};
use allot_state::{Node, NodeSpec};
use rustc_hash::FxHashMap;

use crate::need::{Need, Part, copies_in};
use index::{Indexes, NodeIndex};

pub(crate) use fragmentation::{GpuKind, GpuWorkload};
pub(crate) use node_info::NodeInfo;

#[derive(Default)]
pub(crate) struct PoolNodes {
    capacity: Resources,
    pub(crate) packing: Packing,
    by_id: FxHashMap<NodeId, NodeInfo>,
    /// This is a cache. A filter's index is built when a search first needs it.
    indexes: RefCell<Indexes>,
    /// The nodes that have stopping tasks, by the CPU and memory that will be free once those tasks are gone.
    by_projected_free: BTreeSet<(u64, u64, NodeId)>,
}

fn key(free: &Resources, id: NodeId) -> (u64, u64, NodeId) {
    (free.get(&Resource::Cpu), free.get(&Resource::Memory), id)
}

/// What changed when a node was read again.
pub(crate) struct Change {
    pub(crate) gained_free: bool,
    /// The node was added or removed, or its size, labels or taints changed.
    pub(crate) specs_changed: bool,
}

impl PoolNodes {
    pub(crate) fn new(capacity: Resources, packing: Packing) -> Self {
        Self { capacity, packing, ..Self::default() }
    }

    /// A pool made of these nodes, with nothing running.
    pub(crate) fn of_empty(specs: impl Iterator<Item = Arc<NodeSpec>>, packing: Packing) -> Self {
        let mut pool = Self::new(Resources::ZERO, packing);
        for (spec, id) in specs.zip(0..) {
            pool.capacity.add(&spec.capacity);
            pool.by_id.insert(NodeId(id), NodeInfo::empty(spec));
        }
        pool
    }

    /// Replaces what is known of a node. `node` is `None` if the node is not schedulable in this pool.
    pub(crate) fn set(&mut self, id: NodeId, node: Option<&Node>) -> Change {
        let new = node.map(NodeInfo::of);
        if let Some((old, new)) = self.by_id.get(&id).zip(new.as_ref())
            && Arc::ptr_eq(&old.spec, &new.spec)
        {
            let gained_free = new.slots > old.slots
                || !new.free.fits_in(&old.free)
                || new.free_gpus().zip(old.free_gpus()).any(|(new, old)| new > old);
            if old != new {
                let new = new.clone();
                self.update(id, |info| *info = new);
            }
            return Change { gained_free, specs_changed: false };
        }
        let old = self.by_id.remove(&id);
        if let Some(old) = &old {
            self.indexes.get_mut().remove_node(id, old);
            self.by_projected_free.remove(&key(&old.projected_free(), id));
        }
        let change = Change { gained_free: new.is_some(), specs_changed: old.is_some() || new.is_some() };
        if let Some(new) = new {
            self.indexes.get_mut().add_node(id, &new);
            self.by_projected_free.extend(new.has_stopping.then(|| key(&new.projected_free(), id)));
            self.by_id.insert(id, new);
        }
        change
    }

    /// Applies `change` to one node, to record a decision, and keeps the indexes in order.
    pub(crate) fn update(&mut self, id: NodeId, change: impl FnOnce(&mut NodeInfo)) {
        let Some(info) = self.by_id.get_mut(&id) else { return };
        self.indexes.get_mut().remove_keys(id, info);
        if info.has_stopping {
            self.by_projected_free.remove(&key(&info.projected_free(), id));
        }
        change(info);
        self.indexes.get_mut().insert_keys(id, info);
        self.by_projected_free.extend(info.has_stopping.then(|| key(&info.projected_free(), id)));
    }

    /// Limits the memory used by the indexes of filters that are not `needed`.
    pub(crate) fn evict_unused<'a>(&mut self, needed: impl Iterator<Item = &'a Filter>) {
        self.indexes.get_mut().evict_unused(self.by_id.len(), needed);
    }

    pub(crate) fn info(&self, id: NodeId) -> Option<&NodeInfo> {
        self.by_id.get(&id)
    }

    /// Calls `attempt` with the need's parts largest first. If that fails, it tries again with the parts that
    /// match the fewest nodes first.
    pub(crate) fn in_either_order<T>(
        &self,
        need: &Need,
        attempt: impl Fn(&[Part]) -> Option<T>,
    ) -> Option<T> {
        attempt(&need.parts).or_else(|| {
            let choice =
                |part: &Part| self.with_index(&part.filter, |index| index.sizes.values().sum::<u64>());
            if need.parts.is_sorted_by_key(choice) {
                return None;
            }
            let mut parts = need.parts.clone();
            parts.sort_by_cached_key(choice);
            attempt(&parts)
        })
    }

    /// Whether the need would fit if the pool were empty.
    pub(crate) fn could_fit(&self, need: &Need) -> bool {
        let has_enough = |part: &Part| {
            self.with_index(&part.filter, |index| {
                let mut copies = 0;
                index.sizes.iter().rev().any(|((size, max_tasks), count)| {
                    copies += copies_in(size, *max_tasks, &part.request) * count;
                    copies >= part.count.into()
                })
            })
        };
        need.total.fits_in(&self.capacity) && need.parts.iter().all(has_enough)
    }

    /// Up to `most` nodes on which the task may fit, fullest first.
    pub(crate) fn fullest(&self, part: &Part, most: usize) -> Vec<NodeId> {
        self.with_index(&part.filter, |index| index.fullest(&part.request).take(most).collect())
    }

    /// Calls `visit` on the nodes that are large enough for the task, most free first, until it returns
    /// false. A node may be visited twice.
    pub(crate) fn visit_most_free(&self, part: &Part, mut visit: impl FnMut(NodeId) -> bool) {
        self.with_index(&part.filter, |index| {
            index.most_free_first().filter(|id| part.request.fits_in(self.by_id[id].size())).all(&mut visit)
        });
    }

    /// For each requested resource, the most that is free on any node that the task may use.
    pub(crate) fn most_free(&self, part: &Part) -> Resources {
        let mut most = Resources::ZERO;
        for info in self.by_id.values().filter(|info| info.spec.passes(&part.filter)) {
            let mut free = info.free.clone();
            free.set(&Resource::Gpu, info.gpu_grants().max().unwrap_or(0));
            most.raise_to(&free);
        }
        most.of_those_in(&part.request)
    }

    /// Calls `query` with the index of `filter`. `query` must not ask for another index, since the cache is
    /// borrowed.
    fn with_index<T>(&self, filter: &Filter, query: impl FnOnce(&NodeIndex) -> T) -> T {
        query(self.indexes.borrow_mut().get(filter, &self.by_id))
    }
}

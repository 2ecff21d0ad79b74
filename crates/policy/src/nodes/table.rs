//! A pool's nodes, by id and by label, with a log of their changes.
//!
//! Whatever is derived from the nodes keeps a position in the log, and catches up when it is next used. A change
//! to a node thus costs the same however many indexes there are, and an index that nobody uses costs no time.

use allot_model::{NodeId, Requirement, Resources};
use rustc_hash::{FxHashMap, FxHashSet};

use super::node_info::NodeInfo;

/// The log keeps at least this many changes, and one more for each node.
const CHANGES_KEPT: usize = 1024;

#[derive(Default)]
pub(super) struct NodeTable {
    by_id: FxHashMap<NodeId, NodeInfo>,
    by_label: FxHashMap<String, Label>,
    pub(super) capacity: Resources,
    pub(super) free: Resources,
    log: Vec<LoggedChange>,
    /// How many changes have been dropped from the start of the log.
    dropped: u64,
    /// The position in the log after a node was last added or removed.
    pub(super) membership_changed_at: u64,
}

/// The nodes that have one label.
#[derive(Default)]
struct Label {
    nodes: usize,
    by_value: FxHashMap<String, FxHashSet<NodeId>>,
}

#[derive(Clone, Copy)]
pub(super) struct LoggedChange {
    pub(super) node: NodeId,
    /// The node was added or removed. Otherwise only its usage changed.
    pub(super) is_membership: bool,
}

impl NodeTable {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn get(&self, id: NodeId) -> Option<&NodeInfo> {
        self.by_id.get(&id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (NodeId, &NodeInfo)> {
        self.by_id.iter().map(|(id, info)| (*id, info))
    }

    /// Adds a node that is not in the table.
    pub(super) fn insert(&mut self, id: NodeId, info: NodeInfo) {
        for (key, value) in info.spec.testable() {
            let label = self.by_label.entry(key.to_owned()).or_default();
            label.nodes += 1;
            label.by_value.entry(value.to_owned()).or_default().insert(id);
        }
        self.capacity.add(info.size());
        self.free.add(&info.free);
        self.by_id.insert(id, info);
        self.record(id, true);
    }

    pub(super) fn remove(&mut self, id: NodeId) -> Option<NodeInfo> {
        let info = self.by_id.remove(&id)?;
        for (key, value) in info.spec.testable() {
            let Some(label) = self.by_label.get_mut(key) else { continue };
            label.nodes -= 1;
            if label.by_value.get_mut(value).is_some_and(|nodes| nodes.remove(&id) && nodes.is_empty()) {
                label.by_value.remove(value);
            }
            if label.nodes == 0 {
                self.by_label.remove(key);
            }
        }
        self.capacity.subtract(info.size());
        self.free.subtract(&info.free);
        self.record(id, true);
        Some(info)
    }

    /// Changes a node's usage. `change` must leave its spec as it is.
    pub(super) fn update(&mut self, id: NodeId, change: impl FnOnce(&mut NodeInfo)) {
        let Some(info) = self.by_id.get_mut(&id) else { return };
        self.free.subtract(&info.free);
        change(info);
        self.free.add(&info.free);
        self.record(id, false);
    }

    fn record(&mut self, node: NodeId, is_membership: bool) {
        let kept = self.len() + CHANGES_KEPT;
        if self.log.len() >= 2 * kept {
            self.dropped += self.log.drain(..self.log.len() - kept).len() as u64;
        }
        self.log.push(LoggedChange { node, is_membership });
        if is_membership {
            self.membership_changed_at = self.position();
        }
    }

    /// The position in the log after the latest change.
    pub(super) fn position(&self) -> u64 {
        self.dropped + self.log.len() as u64
    }

    /// Returns `None` if the log no longer goes back that far.
    pub(super) fn changes_since(&self, position: u64) -> Option<&[LoggedChange]> {
        self.log.get(position.checked_sub(self.dropped)? as usize..)
    }

    /// How many nodes pass the test. The cost depends only on the test's length.
    pub(super) fn count_passing(&self, test: &Requirement) -> usize {
        let listed = self.by_label.get(&test.key).map_or(0, |label| match test.values.len() {
            0 => label.nodes,
            _ => test.values.iter().filter_map(|value| label.by_value.get(value)).map(FxHashSet::len).sum(),
        });
        if test.negated { self.len() - listed } else { listed }
    }

    /// The nodes that pass a test which is not negated, in no order.
    pub(super) fn listed(&self, test: &Requirement) -> Vec<NodeId> {
        let Some(Label { by_value, .. }) = self.by_label.get(&test.key) else { return Vec::new() };
        match test.values.len() {
            0 => by_value.values().flatten().copied().collect(),
            _ => test.values.iter().filter_map(|value| by_value.get(value)).flatten().copied().collect(),
        }
    }
}

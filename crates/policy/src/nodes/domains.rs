//! Topology. A *domain* is the set of a pool's nodes that have one value of a label, such as one rack.

use std::collections::BTreeSet;

use allot_model::{Name, NodeId, Requirement, Resource, Resources};
use rustc_hash::FxHashMap;

use super::table::NodeTable;

/// The domains of one label.
#[derive(Default)]
pub(super) struct Domains {
    by_value: FxHashMap<Name, Domain>,
    sorted: BTreeSet<(Tightness, Name)>,
    /// What each node has added to its domain: the label's value, its capacity and its free resources.
    counted: FxHashMap<NodeId, (Name, Resources, Resources)>,
    /// The position in the table's log up to which this is right.
    position: Option<u64>,
}

#[derive(Default)]
pub(super) struct Domain {
    nodes: usize,
    pub(super) capacity: Resources,
    pub(super) free: Resources,
    /// No node of the domain has changed after this position in the table's log.
    pub(super) changed_at: u64,
}

/// Domains are ranked as nodes are: by free GPUs, then CPU and then memory. The least is the tightest.
pub(super) type Tightness = [u64; 3];

pub(super) fn tightness(free: &Resources) -> Tightness {
    [Resource::Gpu, Resource::Cpu, Resource::Memory].map(|resource| free.get(&resource))
}

impl Domains {
    pub(super) fn catch_up(&mut self, label: &str, table: &NodeTable) {
        match self.position.and_then(|position| table.changes_since(position)) {
            Some(changes) => changes.iter().for_each(|change| self.read(change.node, label, table)),
            None => {
                *self = Self::default();
                table
                    .listed(&Requirement::exists(label))
                    .into_iter()
                    .for_each(|id| self.read(id, label, table));
            }
        }
        self.position = Some(table.position());
    }

    /// The domains whose tightness is `least` or more, tightest first.
    pub(super) fn tightest_first(&self, least: Tightness) -> impl Iterator<Item = (&Name, &Domain)> {
        self.sorted
            .range((least, Name::default())..)
            .filter_map(|(_, value)| self.by_value.get_key_value(value))
    }

    fn read(&mut self, id: NodeId, label: &str, table: &NodeTable) {
        if let Some((value, capacity, free)) = self.counted.remove(&id) {
            self.change(value, table, |domain| {
                domain.nodes -= 1;
                domain.capacity.subtract(&capacity);
                domain.free.subtract(&free);
            });
        }
        if let Some(info) = table.get(id)
            && let Some(value) = info.spec.labels.get(label)
        {
            let value = Name::from(value.as_str());
            self.counted.insert(id, (value.clone(), info.size().clone(), info.free.clone()));
            self.change(value, table, |domain| {
                domain.nodes += 1;
                domain.capacity.add(info.size());
                domain.free.add(&info.free);
            });
        }
    }

    fn change(&mut self, value: Name, table: &NodeTable, change: impl FnOnce(&mut Domain)) {
        let mut domain = self.by_value.remove(&value).unwrap_or_default();
        self.sorted.remove(&(tightness(&domain.free), value.clone()));
        change(&mut domain);
        domain.changed_at = table.position();
        if domain.nodes > 0 {
            self.sorted.insert((tightness(&domain.free), value.clone()));
            self.by_value.insert(value, domain);
        }
    }
}

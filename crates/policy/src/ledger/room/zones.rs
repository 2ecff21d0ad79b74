//! For each filter in use, the nodes that pass it, in order of their free room.
//!
//! So a search never meets a node that its task may not use. A change to a node costs one update for
//! each zone that it is in, however many nodes there are.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use allot_model::{Filter, NodeId, Resource, Resources};
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;

use super::Space;

/// A zone that nothing waits for is kept for the next job, until there are so many, or a node is in so many on average.
const ZONES_KEPT: usize = 4096;
const ZONES_KEPT_PER_NODE: usize = 16;

/// One of a node's GPU offers, and its free CPU.
type Shelf = (u64, u64);
/// Its free memory.
type Place = (u64, NodeId);
type Spaces = FxHashMap<NodeId, Space>;

#[derive(Default)]
pub(super) struct Zones {
    zones: Slab<Zone>,
    by_filter: FxHashMap<Filter, usize>,
    by_node: FxHashMap<NodeId, Vec<usize>>,
    /// By key and value, for the keys that selectors have named, so that a narrow zone is made without a look at every node.
    by_label: FxHashMap<String, FxHashMap<String, Vec<NodeId>>>,
    uses: u64,
    has_grown: bool,
}

#[derive(Default)]
pub(super) struct Zone {
    members: FxHashSet<NodeId>,
    /// Of the members that may take another task. No shelf is empty.
    index: BTreeMap<Shelf, BTreeSet<Place>>,
    /// How many members there are of each capacity and `max_tasks`.
    pub(super) sizes: BTreeMap<(Resources, u32), u64>,
    last_use: u64,
}

fn keys(id: NodeId, space: &Space) -> impl Iterator<Item = (Shelf, Place)> {
    let cpu = space.free.get(&Resource::Cpu);
    let memory = space.free.get(&Resource::Memory);
    space.gpu_offers().filter(|_| space.slots > 0).map(move |offer| ((offer, cpu), (memory, id)))
}

impl Zones {
    pub(super) fn get(&mut self, filter: &Filter, spaces: &Spaces) -> &Zone {
        let at = self.by_filter.get(filter).copied().unwrap_or_else(|| self.create(filter, spaces));
        self.uses += 1;
        self.zones[at].last_use = self.uses;
        &self.zones[at]
    }

    fn create(&mut self, filter: &Filter, spaces: &Spaces) -> usize {
        let at = self.zones.insert(Zone::default());
        self.by_filter.insert(filter.clone(), at);
        self.has_grown = true;
        let narrowing = filter.selector.0.iter().filter(|test| !test.negated && !test.values.is_empty());
        for test in narrowing.clone() {
            self.by_label.entry(test.key.clone()).or_insert_with(|| {
                let mut by_value = FxHashMap::<_, Vec<_>>::default();
                let labelled =
                    spaces.iter().filter_map(|(id, space)| Some((space.spec.labels.get(&test.key)?, *id)));
                labelled.for_each(|(value, id)| by_value.entry(value.clone()).or_default().push(id));
                by_value
            });
        }
        let listed =
            narrowing.map(|test| test.values.iter().filter_map(|value| self.by_label[&test.key].get(value)));
        let candidates: Vec<_> = match listed.min_by_key(|lists| lists.clone().map(Vec::len).sum::<usize>()) {
            Some(lists) => lists.flatten().copied().collect(),
            None => spaces.keys().copied().collect(),
        };
        for id in candidates.into_iter().filter(|id| spaces[id].spec.passes(filter)) {
            self.zones[at].enrol(id, &spaces[&id]);
            self.by_node.entry(id).or_default().push(at);
        }
        at
    }

    pub(super) fn enrol(&mut self, id: NodeId, space: &Space) {
        self.by_label.clear();
        for (_, &at) in self.by_filter.iter().filter(|(filter, _)| space.spec.passes(filter)) {
            self.zones[at].enrol(id, space);
            self.by_node.entry(id).or_default().push(at);
        }
    }

    pub(super) fn strike(&mut self, id: NodeId, space: &Space) {
        self.by_label.clear();
        self.unfile(id, space);
        for at in self.by_node.remove(&id).unwrap_or_default() {
            let zone = &mut self.zones[at];
            let size = (space.size().clone(), space.spec.max_tasks);
            zone.members.remove(&id);
            if let Some(count @ 2..) = zone.sizes.remove(&size) {
                zone.sizes.insert(size, count - 1);
            }
        }
    }

    /// Before the node's room changes.
    pub(super) fn unfile(&mut self, id: NodeId, space: &Space) {
        for &at in self.by_node.get(&id).into_iter().flatten() {
            for (shelf, place) in keys(id, space) {
                if let Entry::Occupied(mut shelf) = self.zones[at].index.entry(shelf) {
                    shelf.get_mut().remove(&place);
                    if shelf.get().is_empty() {
                        shelf.remove();
                    }
                }
            }
        }
    }

    /// After it has.
    pub(super) fn file(&mut self, id: NodeId, space: &Space) {
        for &at in self.by_node.get(&id).into_iter().flatten() {
            self.zones[at].file(id, space);
        }
    }

    /// Drops the least recently used of those that are not `needed`, if too many are kept.
    pub(super) fn tidy<'a>(&mut self, nodes: usize, needed: impl Iterator<Item = &'a Filter>) {
        if !std::mem::take(&mut self.has_grown) || self.zones.len() <= ZONES_KEPT_PER_NODE {
            return;
        }
        let needed: FxHashSet<_> = needed.collect();
        let idle = self.by_filter.iter().filter(|(filter, _)| !needed.contains(filter));
        let mut idle: Vec<_> = idle.map(|(_, at)| *at).collect();
        idle.sort_unstable_by_key(|at| std::cmp::Reverse(self.zones[*at].last_use));
        let mut members = 0;
        for (rank, at) in idle.into_iter().enumerate() {
            members += self.zones[at].members.len();
            if rank >= ZONES_KEPT || members > nodes * ZONES_KEPT_PER_NODE {
                for id in self.zones.remove(at).members {
                    self.by_node.entry(id).or_default().retain(|zone| *zone != at);
                }
            }
        }
        self.by_filter.retain(|_, at| self.zones.contains(*at));
    }
}

impl Zone {
    fn enrol(&mut self, id: NodeId, space: &Space) {
        self.members.insert(id);
        self.file(id, space);
        *self.sizes.entry((space.size().clone(), space.spec.max_tasks)).or_default() += 1;
    }

    fn file(&mut self, id: NodeId, space: &Space) {
        keys(id, space).for_each(|(shelf, place)| _ = self.index.entry(shelf).or_default().insert(place));
    }

    /// The distinct GPU offers from `least` up.
    pub(super) fn offers(&self, least: u64) -> impl Iterator<Item = u64> {
        let mut from = least;
        std::iter::from_fn(move || {
            self.index
                .range((from, 0)..)
                .next()
                .map(|((offer, _), _)| *offer)
                .inspect(|offer| from = offer + 1)
        })
    }

    /// Those with this offer and enough CPU and memory, fullest first.
    pub(super) fn rising(
        &self,
        offer: u64,
        request: &Resources,
    ) -> impl DoubleEndedIterator<Item = NodeId> + use<'_> {
        let least = (request.get(&Resource::Memory), NodeId(0));
        let shelves = self.index.range((offer, request.get(&Resource::Cpu))..=(offer, u64::MAX));
        shelves
            .filter(move |(_, shelf)| shelf.last() >= Some(&least))
            .flat_map(move |(_, shelf)| shelf.range(least..))
            .map(|(_, id)| *id)
    }

    /// The same, emptiest first.
    pub(super) fn falling(&self, offer: u64, request: &Resources) -> impl Iterator<Item = NodeId> + use<'_> {
        self.rising(offer, request).rev()
    }

    /// Every node that may take the task, fullest first. One with shared GPUs may come more than once.
    pub(super) fn fullest(&self, request: &Resources) -> impl Iterator<Item = NodeId> {
        self.offers(request.get(&Resource::Gpu)).flat_map(|offer| self.rising(offer, request))
    }

    /// The same, emptiest first; but work that needs no GPU still goes where none is free, if it can.
    pub(super) fn emptiest(&self, request: &Resources) -> impl Iterator<Item = NodeId> {
        let mut offers: Vec<_> = self.offers(request.get(&Resource::Gpu)).collect();
        offers.sort_unstable_by_key(|offer| (*offer != 0, std::cmp::Reverse(*offer)));
        offers.into_iter().flat_map(|offer| self.falling(offer, request))
    }

    /// Whether or not they have room: by free GPUs, and then by free CPU.
    pub(super) fn roomiest(&self) -> impl Iterator<Item = NodeId> {
        self.index.values().flatten().rev().map(|(_, id)| *id)
    }
}

//! A persistent map for ids that are allocated in order. It is a trie of the ids' bits, so a search makes no
//! comparisons.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use allot_model::{JobId, NodeId, QueueId};

/// Leaves are narrow, because copying a leaf updates the reference count of each of its values.
const LEAF_BITS: u32 = 3;
const BRANCH_BITS: u32 = 4;

pub trait Id: Copy + Ord {
    fn bits(self) -> u64;
}

impl Id for JobId {
    fn bits(self) -> u64 {
        self.0
    }
}

impl Id for NodeId {
    fn bits(self) -> u64 {
        self.0.into()
    }
}

impl Id for QueueId {
    fn bits(self) -> u64 {
        self.0
    }
}

#[derive(Clone)]
pub struct IdMap<K, V> {
    root: Link<K, V>,
    /// The height of the root. A leaf has height 0.
    height: u32,
    len: usize,
}

/// A link never leads to an empty node.
type Link<K, V> = Option<Arc<Node<K, V>>>;

#[derive(Clone)]
enum Node<K, V> {
    Leaf([Option<(K, V)>; 1 << LEAF_BITS]),
    Branch([Link<K, V>; 1 << BRANCH_BITS]),
}

fn slot(id: u64, height: u32) -> usize {
    match height.checked_sub(1) {
        None => id as usize % (1 << LEAF_BITS),
        Some(below) => (id >> (LEAF_BITS + BRANCH_BITS * below)) as usize % (1 << BRANCH_BITS),
    }
}

super::impl_map_traits!(IdMap, Id);

impl<K, V> Default for IdMap<K, V> {
    fn default() -> Self {
        Self { root: None, height: 0, len: 0 }
    }
}

impl<K: Id, V: Clone> IdMap<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether both are copies of the same data. This takes constant time.
    pub fn ptr_eq(&self, other: &Self) -> bool {
        self.root.as_ref().map(Arc::as_ptr) == other.root.as_ref().map(Arc::as_ptr)
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        let mut node = self.root.as_deref()?;
        let mut height = self.height;
        loop {
            let at = slot(key.bits(), height);
            match node {
                Node::Branch(links) => {
                    node = links[at].as_deref()?;
                    height -= 1;
                }
                Node::Leaf(entries) => {
                    return entries[at].as_ref().filter(|(own, _)| own == key).map(|(_, value)| value);
                }
            }
        }
    }

    pub fn range<R: RangeBounds<K>>(
        &self,
        range: R,
    ) -> impl DoubleEndedIterator<Item = (&K, &V)> + use<'_, K, V, R> {
        let end = |bound: Bound<&K>, inwards: i64, open: u64| match bound {
            Bound::Included(key) => Some(key.bits()),
            Bound::Excluded(key) => key.bits().checked_add_signed(inwards),
            Bound::Unbounded => Some(open),
        };
        Range { map: self, ends: end(range.start_bound(), 1, 0).zip(end(range.end_bound(), -1, u64::MAX)) }
    }

    pub(crate) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.get(key)?;
        self.slot_mut(*key).as_mut().map(|(_, value)| value)
    }

    pub(crate) fn or_insert_with(&mut self, key: K, value: impl FnOnce() -> V) -> &mut V {
        self.len += usize::from(self.get(&key).is_none());
        &mut self.slot_mut(key).get_or_insert_with(|| (key, value())).1
    }

    pub(crate) fn insert(&mut self, key: K, value: V) {
        self.len += usize::from(self.slot_mut(key).replace((key, value)).is_none());
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        self.get(key)?;
        self.len -= 1;
        Node::remove(&mut self.root, self.height, key.bits())
    }

    fn covers(&self, id: u64) -> bool {
        id.unbounded_shr(LEAF_BITS + BRANCH_BITS * self.height) == 0
    }

    fn grow(&mut self) {
        let mut links = <[Link<K, V>; 1 << BRANCH_BITS]>::default();
        links[0] = self.root.take();
        self.root = links[0].is_some().then(|| Arc::new(Node::Branch(links)));
        self.height += 1;
    }

    /// Returns the slot for the key, creating nodes as needed. The caller must leave an entry in it, so that
    /// no node is empty.
    fn slot_mut(&mut self, key: K) -> &mut Option<(K, V)> {
        while !self.covers(key.bits()) {
            self.grow();
        }
        let mut link = &mut self.root;
        let mut height = self.height;
        loop {
            let node = link.get_or_insert_with(|| match height {
                0 => Arc::new(Node::Leaf(Default::default())),
                _ => Arc::new(Node::Branch(Default::default())),
            });
            let at = slot(key.bits(), height);
            match Arc::make_mut(node) {
                Node::Branch(links) => {
                    link = &mut links[at];
                    height -= 1;
                }
                Node::Leaf(entries) => return &mut entries[at],
            }
        }
    }
}

impl<K: Id, T> IdMap<K, Arc<T>> {
    /// The keys that have been added, removed or written to since `old`, in order. It takes time proportional
    /// to the changes.
    pub fn changed_since(&self, old: &Self) -> Vec<K> {
        let mut both = [self.clone(), old.clone()];
        let mut changed = Vec::new();
        for map in &mut both {
            (map.height..self.height.max(old.height)).for_each(|_| map.grow());
        }
        compare([both[0].root.as_deref(), both[1].root.as_deref()], &mut changed);
        changed
    }
}

fn compare<K: Id, T>(both: [Option<&Node<K, Arc<T>>>; 2], changed: &mut Vec<K>) {
    if both[0].map(std::ptr::from_ref) == both[1].map(std::ptr::from_ref) {
        return;
    }
    if let Some(Node::Branch(links)) = both[0].or(both[1]) {
        return (0..links.len()).for_each(|at| compare(both.map(|node| node?.child(at)), changed));
    }
    for at in 0..1 << LEAF_BITS {
        match both.map(|node| node?.entry(at)) {
            [Some((_, a)), Some((_, b))] if Arc::ptr_eq(a, b) => {}
            [a, b] => changed.extend(a.or(b).map(|(key, _)| *key)),
        }
    }
}

impl<K: Id, V: Clone> Node<K, V> {
    fn child(&self, at: usize) -> Option<&Self> {
        if let Self::Branch(links) = self { links[at].as_deref() } else { None }
    }

    fn entry(&self, at: usize) -> Option<&(K, V)> {
        if let Self::Leaf(entries) = self { entries[at].as_ref() } else { None }
    }

    /// The entry at `id`, or else the nearest one above it (if `upwards`) or below it.
    fn nearest(&self, height: u32, id: u64, upwards: bool) -> Option<&(K, V)> {
        fn beyond<T>(slots: &[Option<T>], at: usize, upwards: bool) -> Option<&T> {
            if upwards {
                slots[at + 1..].iter().flatten().next()
            } else {
                slots[..at].iter().flatten().next_back()
            }
        }
        let at = slot(id, height);
        match self {
            Self::Leaf(entries) => entries[at].as_ref().or_else(|| beyond(entries, at, upwards)),
            Self::Branch(links) => {
                let start = if upwards { 0 } else { u64::MAX };
                let in_child = links[at].as_ref().and_then(|child| child.nearest(height - 1, id, upwards));
                in_child.or_else(|| beyond(links, at, upwards)?.nearest(height - 1, start, upwards))
            }
        }
    }

    fn remove(link: &mut Link<K, V>, height: u32, id: u64) -> Option<V> {
        let at = slot(id, height);
        let (value, is_empty) = match Arc::make_mut(link.as_mut()?) {
            Self::Leaf(entries) => {
                (entries[at].take().map(|(_, value)| value), entries.iter().all(Option::is_none))
            }
            Self::Branch(links) => {
                (Self::remove(&mut links[at], height - 1, id), links.iter().all(Option::is_none))
            }
        };
        link.take_if(|_| is_empty);
        value
    }
}

struct Range<'a, K, V> {
    map: &'a IdMap<K, V>,
    /// The lowest and highest ids that remain to be visited, inclusive.
    ends: Option<(u64, u64)>,
}

impl<'a, K: Id, V: Clone> Iterator for Range<'a, K, V> {
    type Item = (&'a K, &'a V);

    fn next(&mut self) -> Option<Self::Item> {
        let (low, high) = self.ends.take().filter(|(low, _)| self.map.covers(*low))?;
        let found = self.map.root.as_ref()?.nearest(self.map.height, low, true);
        let (key, value) = found.filter(|(key, _)| key.bits() <= high)?;
        self.ends = key.bits().checked_add(1).map(|low| (low, high));
        Some((key, value))
    }
}

impl<K: Id, V: Clone> DoubleEndedIterator for Range<'_, K, V> {
    fn next_back(&mut self) -> Option<Self::Item> {
        let (low, high) = self.ends.take()?;
        let from = if self.map.covers(high) { high } else { u64::MAX };
        let found = self.map.root.as_ref()?.nearest(self.map.height, from, false);
        let (key, value) = found.filter(|(key, _)| key.bits() >= low)?;
        self.ends = key.bits().checked_sub(1).map(|high| (low, high));
        Some((key, value))
    }
}

//! An ordered map that is a plain vector while it is small, as most are, and persistent once it is large.

use std::borrow::Borrow;
use std::ops::{Bound, RangeBounds};

use either::Either::{Left, Right};
use imbl::OrdMap;
use imbl::ordmap::DiffItem;

const MAX_VECTOR_LEN: usize = 48;

#[derive(Clone)]
pub struct CompactMap<K, V>(Form<K, V>);

#[derive(Clone)]
enum Form<K, V> {
    Few(Vec<(K, V)>),
    Many(OrdMap<K, V>),
}

use Form::{Few, Many};

super::impl_map_traits!(CompactMap, Ord + Clone);

impl<K, V> Default for CompactMap<K, V> {
    fn default() -> Self {
        Self(Few(Vec::new()))
    }
}

fn search<K: Borrow<Q>, V, Q: Ord + ?Sized>(entries: &[(K, V)], key: &Q) -> Result<usize, usize> {
    entries.binary_search_by(|(own, _)| own.borrow().cmp(key))
}

impl<K: Ord + Clone, V: Clone> CompactMap<K, V> {
    pub fn len(&self) -> usize {
        match &self.0 {
            Few(entries) => entries.len(),
            Many(map) => map.len(),
        }
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        match &self.0 {
            Few(entries) => search(entries, key).ok().map(|at| &entries[at].1),
            Many(map) => map.get(key),
        }
    }

    pub fn range<R: RangeBounds<K>>(
        &self,
        range: R,
    ) -> impl DoubleEndedIterator<Item = (&K, &V)> + use<'_, K, V, R> {
        let entries = match &self.0 {
            Few(entries) => entries,
            Many(map) => return Right(map.range::<R, K>(range)),
        };
        let start =
            entries.partition_point(|(key, _)| !(range.start_bound(), Bound::Unbounded).contains(key));
        let rest = &entries[start..];
        let count = rest.partition_point(|(key, _)| range.contains(key));
        Left(rest[..count].iter().map(|(key, value)| (key, value)))
    }

    /// The keys whose values differ from those in `old`, in order, each with its current value.
    pub fn changed_since<'a>(&'a self, old: &'a Self) -> Vec<(&'a K, Option<&'a V>)>
    where
        V: PartialEq,
    {
        if let (Many(old), Many(new)) = (&old.0, &self.0) {
            let present = |change| match change {
                DiffItem::Add(key, value) | DiffItem::Update { new: (key, value), .. } => (key, Some(value)),
                DiffItem::Remove(key, _) => (key, None),
            };
            return old.diff(new).map(present).collect();
        }
        let mut old = old.iter().peekable();
        let mut changed = Vec::new();
        for (key, value) in self.iter() {
            while let Some((gone, _)) = old.next_if(|(own, _)| *own < key) {
                changed.push((gone, None));
            }
            if old.next_if(|(own, _)| *own == key).is_none_or(|(_, before)| before != value) {
                changed.push((key, Some(value)));
            }
        }
        changed.extend(old.map(|(gone, _)| (gone, None)));
        changed
    }

    pub(crate) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        match &mut self.0 {
            Few(entries) => search(entries, key).ok().map(|at| &mut entries[at].1),
            Many(map) => map.get_mut(key),
        }
    }

    pub(crate) fn or_default(&mut self, key: &K) -> &mut V
    where
        V: Default,
    {
        self.or_insert_with(key, V::default)
    }

    pub(crate) fn insert(&mut self, key: K, value: V) {
        match self.get_mut(&key) {
            Some(own) => *own = value,
            None => _ = self.or_insert_with(&key, || value),
        }
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        let value = match &mut self.0 {
            Few(entries) => search(entries, key).ok().map(|at| entries.remove(at).1),
            Many(map) => map.remove(key),
        };
        // Free the allocation, which a finished job would otherwise keep for days.
        if self.is_empty() {
            *self = Self::default();
        }
        value
    }

    fn or_insert_with(&mut self, key: &K, value: impl FnOnce() -> V) -> &mut V {
        if let Few(entries) = &mut self.0
            && entries.len() > MAX_VECTOR_LEN
        {
            self.0 = Many(std::mem::take(entries).into_iter().collect());
        }
        match &mut self.0 {
            Few(entries) => {
                let at = search(entries, key).unwrap_or_else(|at| {
                    if entries.len() == entries.capacity() {
                        entries.reserve_exact(entries.len() / 2 + 1);
                    }
                    entries.insert(at, (key.clone(), value()));
                    at
                });
                &mut entries[at].1
            }
            Many(map) => map.entry(key.clone()).or_insert_with(value),
        }
    }
}

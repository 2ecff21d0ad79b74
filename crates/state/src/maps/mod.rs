//! Maps for the code paths that every task takes. All other code uses the maps of `imbl`.
//!
//! The state is copied after each log entry, so each change pays for a search and for a copy of the nodes on
//! its path.

mod by_id;
mod compact;
mod index_set;

pub use by_id::{Id, IdMap};
pub use compact::CompactMap;
pub(crate) use index_set::{IndexSet, IndexSetBuilder};

/// Implements equality, `Debug`, serde and the common accessors, so that a map behaves and is stored like any
/// other with the same entries.
macro_rules! impl_map_traits {
    ($map:ident, $($key:tt)+) => {
        impl<K: $($key)+, V: Clone + PartialEq> PartialEq for $map<K, V> {
            fn eq(&self, other: &Self) -> bool {
                self.len() == other.len() && self.iter().eq(other.iter())
            }
        }

        impl<K: $($key)+, V: Clone + Eq> Eq for $map<K, V> {}

        impl<K: $($key)+ + std::fmt::Debug, V: Clone + std::fmt::Debug> std::fmt::Debug for $map<K, V> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_map().entries(self.iter()).finish()
            }
        }

        impl<K: $($key)+ + serde::Serialize, V: Clone + serde::Serialize> serde::Serialize for $map<K, V> {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                use serde::ser::SerializeMap;
                let mut map = serializer.serialize_map(Some(self.len()))?;
                self.iter().try_for_each(|(key, value)| map.serialize_entry(key, value))?;
                map.end()
            }
        }

        impl<'de, K, V> serde::Deserialize<'de> for $map<K, V>
        where
            K: $($key)+ + serde::Deserialize<'de>,
            V: Clone + serde::Deserialize<'de>,
        {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let mut map = Self::default();
                for (key, value) in std::collections::BTreeMap::<K, V>::deserialize(deserializer)? {
                    map.insert(key, value);
                }
                Ok(map)
            }
        }

        impl<K: $($key)+, V: Clone> $map<K, V> {
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&K, &V)> + use<'_, K, V> {
                self.range(..)
            }

            pub fn keys(&self) -> impl DoubleEndedIterator<Item = &K> + use<'_, K, V> {
                self.iter().map(|(key, _)| key)
            }

            pub fn values(&self) -> impl DoubleEndedIterator<Item = &V> + use<'_, K, V> {
                self.iter().map(|(_, value)| value)
            }

            pub fn contains_key(&self, key: &K) -> bool {
                self.get(key).is_some()
            }
        }
    };
}
use impl_map_traits;

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};
    use std::sync::Arc;

    use allot_model::JobId;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn both_maps_behave_like_a_btree_and_leave_their_copies_unchanged() {
        for seed in 0..60 {
            let mut rng = StdRng::seed_from_u64(seed);
            let mut by_id = IdMap::default();
            let mut compact = CompactMap::default();
            let mut model = BTreeMap::new();
            let mut before = (by_id.clone(), compact.clone(), model.clone());
            for step in 0..400_u32 {
                let mut id = || match rng.random_range(0..20) {
                    0 if seed % 2 == 0 => JobId(u64::MAX >> rng.random_range(0..64)),
                    _ => JobId(rng.random_range(..=seed * u64::from(step) / 50)),
                };
                let key = id();
                let [low, high] = [id(), id()];
                if rng.random_bool(if step < 250 { 0.7 } else { 0.1 }) {
                    let value = Arc::new(step);
                    by_id.insert(key, value.clone());
                    compact.insert(key, value.clone());
                    model.insert(key, value);
                } else {
                    let removed = model.remove(&key);
                    assert_eq!([&by_id.remove(&key), &compact.remove(&key)], [&removed; 2]);
                }
                assert_eq!([by_id.get(&low), compact.get(&low)], [model.get(&low); 2]);
                assert_eq!([by_id.len(), compact.len()], [model.len(); 2]);
                let span = low.min(high)..low.max(high);
                assert!(by_id.range(span.clone()).rev().eq(model.range(span.clone()).rev()));
                assert!(compact.range(span.clone()).eq(model.range(span)));
                if step % 20 == 0 {
                    assert!(before.0.iter().eq(&before.2) && before.1.iter().eq(&before.2));
                    let all = BTreeSet::from_iter(model.keys().chain(before.2.keys()).copied());
                    let changed =
                        Vec::from_iter(all.into_iter().filter(|key| model.get(key) != before.2.get(key)));
                    assert_eq!(by_id.changed_since(&before.0), changed);
                    assert!(compact.changed_since(&before.1).iter().map(|(key, _)| *key).eq(&changed));
                    before = (by_id.clone(), compact.clone(), model.clone());
                }
            }
        }
    }
}

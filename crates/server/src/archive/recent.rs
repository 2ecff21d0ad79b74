//! A cache of the values that were read most recently.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use parking_lot::Mutex;

/// What an entry costs besides its value.
const OVERHEAD_BYTES: usize = 256;

pub struct Recent<K, V> {
    most_bytes: usize,
    entries: Mutex<Entries<K, V>>,
}

struct Entries<K, V> {
    values: HashMap<K, V>,
    /// The keys with their sizes, oldest first.
    order: VecDeque<(K, usize)>,
    bytes: usize,
}

impl<K: Copy + Eq + Hash, V: Clone> Recent<K, V> {
    pub fn of_bytes(most_bytes: usize) -> Self {
        let entries = Entries { values: HashMap::new(), order: VecDeque::new(), bytes: 0 };
        Self { most_bytes, entries: Mutex::new(entries) }
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.entries.lock().values.get(key).cloned()
    }

    /// The newest value is kept however large it is, since the next call is likely to want it too.
    pub fn insert(&self, key: K, value: V, bytes: usize) -> V {
        let mut entries = self.entries.lock();
        if entries.values.insert(key, value.clone()).is_none() {
            entries.bytes += bytes + OVERHEAD_BYTES;
            while entries.bytes > self.most_bytes
                && let Some((oldest, freed)) = entries.order.pop_front()
            {
                entries.values.remove(&oldest);
                entries.bytes -= freed;
            }
            entries.order.push_back((key, bytes + OVERHEAD_BYTES));
        }
        value
    }
}

//! Caches of Kubernetes objects, which watches keep up to date.

use std::collections::BTreeMap;

use kube::ResourceExt;

pub enum Update<T> {
    /// Replaces all objects of the kind. A watch starts with this, and sends it again whenever it must
    /// relist.
    All(Vec<T>),
    Put(T),
    Delete(T),
}

/// A cache of the objects of one kind, by namespace and name.
#[derive(Default)]
pub struct Store<K>(BTreeMap<(String, String), K>);

impl<K: ResourceExt> Store<K> {
    pub fn apply(&mut self, update: Update<K>) {
        let key = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
        match update {
            Update::All(all) => self.0 = all.into_iter().map(|object| (key(&object), object)).collect(),
            Update::Put(object) => drop(self.0.insert(key(&object), object)),
            Update::Delete(object) => drop(self.0.remove(&key(&object))),
        }
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&K> {
        self.0.get(&(namespace.into(), name.into()))
    }

    /// Looks up a cluster-scoped object.
    pub fn named(&self, name: &str) -> Option<&K> {
        self.get("", name)
    }

    pub fn in_namespace<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a K> {
        let from_first = self.0.range((namespace.into(), String::new())..);
        from_first.take_while(move |(key, _)| key.0 == namespace).map(|(_, object)| object)
    }

    pub fn all(&self) -> impl Iterator<Item = &K> {
        self.0.values()
    }
}

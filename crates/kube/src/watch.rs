//! Watches every kind of Kubernetes object that affects where a pod may run.

use std::fmt::Debug;
use std::sync::Arc;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{self, Namespace, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use k8s_openapi::api::storage::v1::{CSINode, StorageClass};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::Sender;
use tokio::task::JoinSet;

use crate::config::Config;
use crate::node::Node;
use crate::pod::WatchedPod;
use crate::store::Update;

#[expect(clippy::large_enum_variant, reason = "it is always sent in a box")]
pub enum Change {
    Pods(Update<WatchedPod>),
    Nodes(Update<Node>),
    Namespaces(Update<Namespace>),
    Claims(Update<PersistentVolumeClaim>),
    Volumes(Update<PersistentVolume>),
    StorageClasses(Update<StorageClass>),
    CsiNodes(Update<CSINode>),
    Budgets(Update<PodDisruptionBudget>),
    PriorityClasses(Update<PriorityClass>),
}

/// Starts one task for each kind of object.
pub fn start(client: &Client, config: &Arc<Config>, changes: &Sender<Box<Change>>) -> JoinSet<()> {
    let mut watches = Watches { client, changes, tasks: JoinSet::new() };
    let config = config.clone();
    watches.add(Change::Pods, move |pod| WatchedPod::of(pod, &config));
    watches.add(Change::Nodes, |node: v1::Node| node.into());
    watches.add(Change::Namespaces, without_managed_fields);
    watches.add(Change::Claims, without_managed_fields);
    watches.add(Change::Volumes, without_managed_fields);
    watches.add(Change::StorageClasses, without_managed_fields);
    watches.add(Change::CsiNodes, without_managed_fields);
    watches.add(Change::Budgets, without_managed_fields);
    watches.add(Change::PriorityClasses, without_managed_fields);
    watches.tasks
}

fn without_managed_fields<K: Resource>(mut object: K) -> K {
    object.meta_mut().managed_fields = None;
    object
}

struct Watches<'a> {
    client: &'a Client,
    changes: &'a Sender<Box<Change>>,
    tasks: JoinSet<()>,
}

impl Watches<'_> {
    fn add<K, T>(&mut self, change: fn(Update<T>) -> Change, convert: impl Fn(K) -> T + Send + 'static)
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
        T: Send + 'static,
    {
        let api = Api::<K>::all(self.client.clone());
        let mut events = Box::pin(watcher::watcher(api, watcher::Config::default()).default_backoff());
        let changes = self.changes.clone();
        let mut listed = Vec::new();
        self.tasks.spawn(async move {
            while let Some(event) = events.next().await {
                let update = match event {
                    Ok(Event::Init) => {
                        listed.clear();
                        continue;
                    }
                    Ok(Event::InitApply(object)) => {
                        listed.push(convert(object));
                        continue;
                    }
                    Ok(Event::InitDone) => Update::All(std::mem::take(&mut listed)),
                    Ok(Event::Apply(object)) => Update::Put(convert(object)),
                    Ok(Event::Delete(object)) => Update::Delete(convert(object)),
                    Err(error) => {
                        tracing::warn!("cannot watch {}, and will try again: {error}", K::plural(&()));
                        continue;
                    }
                };
                if changes.send(Box::new(change(update))).await.is_err() {
                    return;
                }
            }
        });
    }
}

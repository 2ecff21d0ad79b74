//! The scheduler's cache of the Kubernetes cluster. It includes assumed pods, whose bindings are still in
//! flight.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use allot_model::{Name, Resources};
use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use k8s_openapi::api::storage::v1::{CSINode, StorageClass};
use kube::ResourceExt;

use crate::node::Node;
use crate::pod::{ALLOW_PREEMPTION, Membership, Pod};
use crate::store::Store;

/// Pods are numbered in the order in which they were first seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodId(pub u64);

pub struct Entry {
    pub pod: Arc<Pod>,
    pub version: String,
    pub reason: Option<String>,
    /// The node to which the pod is bound, or on which it is assumed.
    pub assigned_node: Option<Name>,
    /// Whether Allot counts the pod as a task. If not, its request is subtracted from its node's capacity.
    pub is_counted: bool,
}

#[derive(Default)]
pub struct Cluster {
    pub nodes: BTreeMap<Name, Node>,
    pub pods: HashMap<PodId, Entry>,
    placed: HashMap<Name, BTreeSet<PodId>>,
    /// The assigned pods that have a pod anti-affinity.
    anti_affinity_pods: BTreeSet<PodId>,
    /// The nodes whose mirrors in Allot may be out of date.
    pub dirty_nodes: BTreeSet<Name>,
    pub namespaces: Store<Namespace>,
    pub claims: Store<PersistentVolumeClaim>,
    pub volumes: Store<PersistentVolume>,
    pub storage_classes: Store<StorageClass>,
    pub csi_nodes: Store<CSINode>,
    pub budgets: Store<PodDisruptionBudget>,
    pub priority_classes: Store<PriorityClass>,
}

impl Cluster {
    pub fn insert(&mut self, id: PodId, entry: Entry) {
        self.remove(id);
        if let Some(node) = &entry.assigned_node {
            self.placed.entry(node.clone()).or_default().insert(id);
            self.anti_affinity_pods.extend(entry.pod.constraints.inter_pod.has_anti_affinity().then_some(id));
            self.dirty_nodes.extend((!entry.is_counted).then(|| node.clone()));
        }
        self.pods.insert(id, entry);
    }

    pub fn remove(&mut self, id: PodId) -> Option<Entry> {
        let entry = self.pods.remove(&id)?;
        if let Some(node) = &entry.assigned_node {
            self.placed.entry(node.clone()).or_default().remove(&id);
            if self.placed[node].is_empty() {
                self.placed.remove(node);
            }
            self.anti_affinity_pods.remove(&id);
            self.dirty_nodes.extend((!entry.is_counted).then(|| node.clone()));
        }
        Some(entry)
    }

    /// Assumes the pod on `node`, where Allot counts it as a task. With `None`, Allot no longer counts it,
    /// and it goes back to the node that Kubernetes has for it, if any.
    pub fn assume(&mut self, id: PodId, node: Option<&Name>) {
        if let Some(entry) = self.remove(id) {
            let assigned_node = entry.pod.node.clone().or(node.cloned());
            self.insert(id, Entry { assigned_node, is_counted: node.is_some(), ..entry });
        }
    }

    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Entry> {
        self.placed.get(node).into_iter().flatten().map(|id| &self.pods[id])
    }

    /// Returns every pod that is bound or assumed, with its node.
    pub fn assigned_pods(&self) -> impl Iterator<Item = (&Pod, &Node)> {
        self.nodes.values().flat_map(|node| self.pods_on(&node.name).map(move |entry| (&*entry.pod, node)))
    }

    pub fn anti_affinity_pods(&self) -> impl Iterator<Item = (&Pod, &Node)> {
        let entries = self.anti_affinity_pods.iter().map(|id| &self.pods[id]);
        entries.filter_map(|entry| Some((&*entry.pod, self.nodes.get(entry.assigned_node.as_ref()?)?)))
    }

    pub fn fits(&self, node: &Node, request: &Resources) -> bool {
        let mut free = node.allocatable.clone();
        let count = self.pods_on(&node.name).inspect(|entry| free.subtract(&entry.pod.request)).count();
        count < node.max_pods && request.fits_in(&free)
    }

    /// Whether the pod is preempted only as a last resort, because of its role, its annotation or its class.
    pub fn is_preempted_last(&self, member: &Membership) -> bool {
        let class = member.priority_class.as_ref().and_then(|name| self.priority_classes.named(name));
        let allows_preemption = class.and_then(|class| class.annotations().get(ALLOW_PREEMPTION));
        member.preempt_last || allows_preemption.is_some_and(|allow| allow == "false")
    }
}

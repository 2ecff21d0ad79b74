//! Filters nodes by a pod's PersistentVolumeClaims, and chooses the volumes to bind.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::constraints::inter_pod::selects;
use crate::constraints::nodes::matches_any;
use crate::node::Node;
use crate::pod::Pod;
use crate::quantity::{self, ResourceList};

/// This annotation on a claim tells the provisioner for which node to create the volume.
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// A write that an unbound `WaitForFirstConsumer` claim needs. It applies only to the given resource version.
#[derive(Clone, Debug, PartialEq)]
pub enum VolumeBinding {
    Provision { claim: String, version: String },
    Reserve { volume: String, version: String, claim: Value },
}

/// The progress of a pod's least advanced claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum VolumeStatus {
    /// Nothing shows that a volume is coming. A provisioner that gives up removes the claim's selected node.
    Abandoned,
    Provisioning,
    Bound,
}

impl VolumeStatus {
    pub fn of(cluster: &Cluster, pod: &Pod) -> Self {
        let of = |name: &String| match cluster.claims.get(&pod.namespace, name) {
            Some(claim) if volume_name(claim).is_some_and(|name| cluster.volumes.named(name).is_some()) => {
                Self::Bound
            }
            Some(claim)
                if claim.annotations().contains_key(SELECTED_NODE)
                    || cluster.volumes.all().any(|volume| is_reserved(volume, claim)) =>
            {
                Self::Provisioning
            }
            _ => Self::Abandoned,
        };
        pod.constraints.claims.iter().map(of).min().unwrap_or(Self::Bound)
    }
}

enum ClaimState<'a> {
    Bound(&'a PersistentVolume),
    /// The last field has the existing volumes that match the claim, smallest first.
    Unbound(&'a PersistentVolumeClaim, &'a StorageClass, Vec<&'a PersistentVolume>),
}

pub struct VolumeFilter<'a> {
    cluster: &'a Cluster,
    pod: &'a Pod,
    claims: Vec<ClaimState<'a>>,
    /// Whether another pod is using one of this pod's `ReadWriteOncePod` claims.
    has_claim_in_use: bool,
}

impl<'a> VolumeFilter<'a> {
    /// Fails if the claims prevent the pod from running on any node.
    pub fn of(cluster: &'a Cluster, pod: &'a Pod) -> Result<Self, String> {
        let mut all = Self { cluster, pod, claims: Vec::new(), has_claim_in_use: false };
        for name in &pod.constraints.claims {
            let exists = |claim: &&PersistentVolumeClaim| claim.meta().deletion_timestamp.is_none();
            let claim = cluster.claims.get(&pod.namespace, name).filter(exists);
            let claim =
                claim.ok_or_else(|| format!("the claim {name} does not exist, or is being deleted"))?;
            let is_user = |(other, _): (&Pod, _)| {
                other.uid != pod.uid
                    && other.namespace == pod.namespace
                    && other.constraints.claims.contains(name)
            };
            all.has_claim_in_use |= access_modes(claim).any(|mode| mode == "ReadWriteOncePod")
                && cluster.assigned_pods().any(is_user);
            all.claims.push(match volume_name(claim) {
                Some(volume) => {
                    let missing = || format!("the volume {volume} of the claim {name} does not exist");
                    ClaimState::Bound(cluster.volumes.named(volume).ok_or_else(missing)?)
                }
                None => {
                    let class = class_of(cluster, claim)
                        .filter(|class| class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"));
                    let class = class.ok_or_else(|| format!("the claim {name} has no volume yet"))?;
                    ClaimState::Unbound(claim, class, candidates(cluster, claim, class))
                }
            });
        }
        Ok(all)
    }

    pub fn check(&self, node: &Node) -> Result<Vec<VolumeBinding>, &'static str> {
        if self.has_claim_in_use {
            return Err("a ReadWriteOncePod claim that is in use");
        }
        let mut steps = Vec::new();
        let mut chosen = BTreeSet::new();
        for state in &self.claims {
            let (claim, class, volumes) = match state {
                ClaimState::Bound(volume) if is_reachable(volume, node) => continue,
                ClaimState::Bound(_) => return Err("the node affinity of a volume"),
                ClaimState::Unbound(claim, class, volumes) => (*claim, *class, volumes),
            };
            let selected = claim.annotations().get(SELECTED_NODE);
            let volume = volumes
                .iter()
                .filter(|_| selected.is_none())
                .find(|volume| is_reachable(volume, node) && chosen.insert(volume.name_any()));
            let can_provision = !volumes.iter().any(|volume| is_reserved(volume, claim))
                && selected.is_none_or(|selected| *selected == *node.name)
                && provisions_on(class, node);
            steps.push(match volume {
                Some(volume) => VolumeBinding::Reserve {
                    volume: volume.name_any(),
                    version: volume.resource_version().unwrap_or_default(),
                    claim: json!(claim.object_ref(&())),
                },
                None if can_provision => VolumeBinding::Provision {
                    claim: claim.name_any(),
                    version: claim.resource_version().unwrap_or_default(),
                },
                None => return Err("a claim for which there can be no volume there"),
            });
        }
        if !self.claims.is_empty() && !self.can_attach(node) {
            return Err("the limit on attached volumes");
        }
        Ok(steps)
    }

    fn can_attach(&self, node: &Node) -> bool {
        let cluster = self.cluster;
        let Some(csi_node) = cluster.csi_nodes.named(&node.name) else { return true };
        let claims = |pod: &'a Pod| {
            pod.constraints.claims.iter().filter_map(move |name| {
                Some(((&pod.namespace, name), driver_of(cluster, cluster.claims.get(&pod.namespace, name)?)?))
            })
        };
        let attached = BTreeMap::from_iter(cluster.pods_on(&node.name).flat_map(|entry| claims(&entry.pod)));
        let new = Vec::from_iter(claims(self.pod).filter(|(claim, _)| !attached.contains_key(claim)));
        csi_node.spec.drivers.iter().all(|driver| {
            let adding = new.iter().filter(|(_, name)| **name == driver.name).count();
            let existing = attached.values().filter(|name| ***name == driver.name).count();
            let limit = driver.allocatable.as_ref().and_then(|it| it.count);
            adding == 0 || limit.is_none_or(|limit| adding + existing <= limit as usize)
        })
    }
}

fn volume_name(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.spec.as_ref()?.volume_name.as_deref().filter(|name| !name.is_empty())
}

fn access_modes(claim: &PersistentVolumeClaim) -> impl Iterator<Item = &String> {
    claim.spec.iter().flat_map(|spec| spec.access_modes.iter().flatten())
}

fn class_of<'a>(cluster: &'a Cluster, claim: &PersistentVolumeClaim) -> Option<&'a StorageClass> {
    cluster.storage_classes.named(claim.spec.as_ref()?.storage_class_name.as_ref()?)
}

fn driver_of<'a>(cluster: &'a Cluster, claim: &PersistentVolumeClaim) -> Option<&'a String> {
    match volume_name(claim) {
        Some(name) => Some(&cluster.volumes.named(name)?.spec.as_ref()?.csi.as_ref()?.driver),
        None => Some(&class_of(cluster, claim)?.provisioner),
    }
}

fn is_reserved(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> bool {
    let claim_ref = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref());
    let meta = claim.meta();
    claim_ref.is_some_and(|it| {
        (&it.namespace, &it.name) == (&meta.namespace, &meta.name) && (it.uid.is_none() || it.uid == meta.uid)
    })
}

fn candidates<'a>(
    cluster: &'a Cluster,
    claim: &PersistentVolumeClaim,
    class: &StorageClass,
) -> Vec<&'a PersistentVolume> {
    if let Some(reserved) = cluster.volumes.all().find(|volume| is_reserved(volume, claim)) {
        return vec![reserved];
    }
    let wanted = claim.spec.clone().unwrap_or_default();
    let size = |list: Option<&ResourceList>| {
        list.and_then(|list| list.get("storage")).map_or(0, |size| quantity::parse(size, 1))
    };
    let min_size = size(wanted.resources.as_ref().and_then(|it| it.requests.as_ref()));
    let is_selected = selects(&wanted.selector);
    let matching = |volume: &'a PersistentVolume| {
        let spec = volume.spec.as_ref()?;
        let is_match = spec.claim_ref.is_none()
            && volume.meta().deletion_timestamp.is_none()
            && spec.storage_class_name == class.metadata.name
            && spec.volume_mode == wanted.volume_mode
            && spec.volume_attributes_class_name == wanted.volume_attributes_class_name
            && access_modes(claim).all(|mode| spec.access_modes.iter().flatten().any(|own| own == mode))
            && (wanted.selector.is_none() || is_selected(volume.labels()));
        Some((size(spec.capacity.as_ref()), volume)).filter(|(size, _)| is_match && *size >= min_size)
    };
    let mut volumes = Vec::from_iter(cluster.volumes.all().filter_map(matching));
    volumes.sort_by_key(|(size, _)| *size);
    volumes.into_iter().map(|(_, volume)| volume).collect()
}

fn is_reachable(volume: &PersistentVolume, node: &Node) -> bool {
    // Older volumes give their zone and region in labels, each of which may list several values.
    let is_in = |level: &str| {
        let keys = ["topology.kubernetes.io", "failure-domain.beta.kubernetes.io"]
            .map(|prefix| format!("{prefix}/{level}"));
        let [places, assigned_node] =
            [volume.labels(), &node.labels].map(|labels| keys.iter().find_map(|key| labels.get(key)));
        places
            .zip(assigned_node)
            .is_none_or(|(places, assigned_node)| places.split("__").any(|listed| listed == assigned_node))
    };
    let required = volume.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
    required.is_none_or(|required| matches_any(&required.node_selector_terms, node))
        && is_in("zone")
        && is_in("region")
}

fn provisions_on(class: &StorageClass, node: &Node) -> bool {
    let terms = class.allowed_topologies.as_deref().unwrap_or_default();
    let has =
        |key: &String, values: &[String]| node.labels.get(key).is_some_and(|value| values.contains(value));
    let is_allowed = terms
        .iter()
        .any(|term| term.match_label_expressions.iter().flatten().all(|test| has(&test.key, &test.values)));
    class.provisioner != "kubernetes.io/no-provisioner" && (terms.is_empty() || is_allowed)
}

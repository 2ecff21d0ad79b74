//! The rules that follow from a pod's claims to volumes.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::neighbours::selects;
use super::nodes::matches_any;
use crate::cluster::Cluster;
use crate::node::Node;
use crate::pod::Pod;
use crate::quantity::{self, ResourceList};

/// On a claim, it tells the provisioner where to make the volume.
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// What a claim that waits for its first consumer needs. Each holds only for the version that was seen.
#[derive(Clone, Debug, PartialEq)]
pub enum Preparation {
    Provision { claim: String, version: String },
    Reserve { volume: String, version: String, claim: Value },
}

/// How far a pod's claims have come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    /// Nothing says that a volume is coming. A provisioner that gives up takes the selected node off the claim.
    Abandoned,
    Coming,
    Bound,
}

impl Readiness {
    pub fn of(cluster: &Cluster, pod: &Pod) -> Self {
        let of = |name: &String| match cluster.claims.get(&pod.namespace, name) {
            Some(claim) if volume_name(claim).is_some_and(|name| cluster.volumes.named(name).is_some()) => {
                Self::Bound
            }
            Some(claim)
                if claim.annotations().contains_key(SELECTED_NODE)
                    || cluster.volumes.all().any(|volume| is_reserved(volume, claim)) =>
            {
                Self::Coming
            }
            _ => Self::Abandoned,
        };
        pod.rules.claims.iter().map(of).min().unwrap_or(Self::Bound)
    }
}

enum Need<'a> {
    Bound(&'a PersistentVolume),
    /// With the volumes that would do, smallest first.
    Open(&'a PersistentVolumeClaim, &'a StorageClass, Vec<&'a PersistentVolume>),
}

pub struct Needs<'a> {
    cluster: &'a Cluster,
    pod: &'a Pod,
    needs: Vec<Need<'a>>,
    /// A claim that only one pod may have is another's.
    is_taken: bool,
}

impl<'a> Needs<'a> {
    /// Fails if no node could help.
    pub fn of(cluster: &'a Cluster, pod: &'a Pod) -> Result<Self, String> {
        let mut all = Self { cluster, pod, needs: Vec::new(), is_taken: false };
        for name in &pod.rules.claims {
            let claim = cluster
                .claims
                .get(&pod.namespace, name)
                .filter(|claim| claim.meta().deletion_timestamp.is_none());
            let claim =
                claim.ok_or_else(|| format!("the claim {name} does not exist, or is being deleted"))?;
            let is_user = |(other, _): (&Pod, _)| {
                other.uid != pod.uid && other.namespace == pod.namespace && other.rules.claims.contains(name)
            };
            all.is_taken |= access_modes(claim).any(|mode| mode == "ReadWriteOncePod")
                && cluster.residents().any(is_user);
            all.needs.push(match volume_name(claim) {
                Some(volume) => Need::Bound(
                    cluster
                        .volumes
                        .named(volume)
                        .ok_or_else(|| format!("the volume {volume} of the claim {name} does not exist"))?,
                ),
                None => {
                    let class = class_of(cluster, claim)
                        .filter(|class| class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"));
                    let class = class.ok_or_else(|| format!("the claim {name} has no volume yet"))?;
                    Need::Open(claim, class, candidates(cluster, claim, class))
                }
            });
        }
        Ok(all)
    }

    pub fn check(&self, node: &Node) -> Result<Vec<Preparation>, &'static str> {
        if self.is_taken {
            return Err("a ReadWriteOncePod claim that is in use");
        }
        let mut steps = Vec::new();
        let mut chosen = BTreeSet::new();
        for need in &self.needs {
            let (claim, class, volumes) = match need {
                Need::Bound(volume) if is_reachable(volume, node) => continue,
                Need::Bound(_) => return Err("the node affinity of a volume"),
                Need::Open(claim, class, volumes) => (*claim, *class, volumes),
            };
            let selected = claim.annotations().get(SELECTED_NODE);
            let volume = volumes
                .iter()
                .filter(|_| selected.is_none())
                .find(|volume| is_reachable(volume, node) && chosen.insert(volume.name_any()));
            let is_promised = volumes.iter().any(|volume| is_reserved(volume, claim));
            steps.push(match volume {
                Some(volume) => Preparation::Reserve {
                    volume: volume.name_any(),
                    version: volume.resource_version().unwrap_or_default(),
                    claim: json!(claim.object_ref(&())),
                },
                None if !is_promised
                    && selected.is_none_or(|selected| *selected == *node.name)
                    && provisions_on(class, node) =>
                {
                    Preparation::Provision {
                        claim: claim.name_any(),
                        version: claim.resource_version().unwrap_or_default(),
                    }
                }
                None => return Err("a claim for which there can be no volume there"),
            });
        }
        if self.needs.is_empty() || self.can_attach(node) {
            Ok(steps)
        } else {
            Err("the limit on attached volumes")
        }
    }

    fn can_attach(&self, node: &Node) -> bool {
        let cluster = self.cluster;
        let Some(csi_node) = cluster.csi_nodes.named(&node.name) else { return true };
        let claims = |pod: &'a Pod| {
            pod.rules.claims.iter().filter_map(move |name| {
                Some(((&pod.namespace, name), driver_of(cluster, cluster.claims.get(&pod.namespace, name)?)?))
            })
        };
        let attached = BTreeMap::from_iter(cluster.on(&node.name).flat_map(|entry| claims(&entry.pod)));
        csi_node.spec.drivers.iter().all(|driver| {
            let new = claims(self.pod)
                .filter(|(claim, own)| **own == driver.name && !attached.contains_key(claim))
                .count();
            let most = driver.allocatable.as_ref().and_then(|it| it.count);
            new == 0
                || most.is_none_or(|most| {
                    new + attached.values().filter(|own| ***own == driver.name).count() <= most as usize
                })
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
    let holder = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref());
    let own = claim.meta();
    holder.is_some_and(|holder| {
        (&holder.namespace, &holder.name) == (&own.namespace, &own.name)
            && (holder.uid.is_none() || holder.uid == own.uid)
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
    let least = size(wanted.resources.as_ref().and_then(|it| it.requests.as_ref()));
    let is_selected = selects(&wanted.selector);
    let suiting = |volume: &'a PersistentVolume| {
        let spec = volume.spec.as_ref()?;
        let suits = spec.claim_ref.is_none()
            && volume.meta().deletion_timestamp.is_none()
            && spec.storage_class_name == class.metadata.name
            && spec.volume_mode == wanted.volume_mode
            && spec.volume_attributes_class_name == wanted.volume_attributes_class_name
            && access_modes(claim).all(|mode| spec.access_modes.iter().flatten().any(|own| own == mode))
            && (wanted.selector.is_none() || is_selected(volume.labels()));
        Some((size(spec.capacity.as_ref()), volume)).filter(|(size, _)| suits && *size >= least)
    };
    let mut volumes = Vec::from_iter(cluster.volumes.all().filter_map(suiting));
    volumes.sort_by_key(|(size, _)| *size);
    volumes.into_iter().map(|(_, volume)| volume).collect()
}

fn is_reachable(volume: &PersistentVolume, node: &Node) -> bool {
    // Older volumes say where they are with a label, which may list several places.
    let is_near = |level: &str| {
        let keys = ["topology.kubernetes.io", "failure-domain.beta.kubernetes.io"]
            .map(|prefix| format!("{prefix}/{level}"));
        let [places, place] =
            [volume.labels(), &node.labels].map(|labels| keys.iter().find_map(|key| labels.get(key)));
        places.zip(place).is_none_or(|(places, place)| places.split("__").any(|listed| listed == place))
    };
    let required = volume.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
    required.is_none_or(|required| matches_any(&required.node_selector_terms, node))
        && is_near("zone")
        && is_near("region")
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

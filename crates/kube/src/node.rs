//! A Kubernetes node, and its mirror in Allot.

use allot_model::{DEFAULT_POOL, Labels, MirroredNode, Name, Resource, Resources, check_identifier, limits};
use k8s_openapi::api::core::v1::{self, Taint};

use crate::quantity;

/// A label that every mirrored node has, so that a selector can list nodes by name.
pub const NAME_LABEL: &str = "allot.io/node";

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: Name,
    pub labels: Labels,
    /// The taints that keep pods off the node, including those implied by a cordon or by not being ready.
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
    pub max_pods: usize,
}

impl From<v1::Node> for Node {
    fn from(node: v1::Node) -> Self {
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();
        let is_down = status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status != "True");
        let implied = [("unschedulable", spec.unschedulable == Some(true)), ("not-ready", is_down)];
        let implied = implied.into_iter().filter(|(_, applies)| *applies).map(|(key, _)| Taint {
            key: format!("node.kubernetes.io/{key}"),
            effect: "NoSchedule".into(),
            ..Taint::default()
        });
        let taints = spec.taints.into_iter().flatten().filter(|taint| taint.effect != "PreferNoSchedule");
        let list = status.allocatable.or(status.capacity).unwrap_or_default();
        let within_limits = |(resource, amount): (Resource, u64)| {
            let limit = if resource == Resource::Gpu { limits::GPUS_PER_NODE * 1000 } else { limits::AMOUNT };
            (resource, amount.min(limit))
        };
        let (common, named): (Vec<_>, Vec<_>) = quantity::resources(&list)
            .iter()
            .partition(|(resource, _)| !matches!(resource, Resource::Named(_)));
        let resources = common.into_iter().chain(named.into_iter().take(limits::NAMED_RESOURCES));
        let max_pods = list.get("pods").map_or(0, |pods| quantity::parse(pods, 1));
        Self {
            name: node.metadata.name.unwrap_or_default().into(),
            labels: node.metadata.labels.unwrap_or_default(),
            taints: taints.chain(implied).collect(),
            allocatable: resources.map(within_limits).collect(),
            max_pods: max_pods.min(limits::TASKS_PER_NODE as u64) as usize,
        }
    }
}

impl Node {
    /// Returns the node as Allot should see it. `others` are the requests of its pods that Allot does not
    /// count.
    pub fn mirrored<'a>(
        &self,
        pool_label: &str,
        others: impl Iterator<Item = &'a Resources>,
    ) -> MirroredNode {
        let mut capacity = self.allocatable.clone();
        let mut max_tasks = self.max_pods as u32;
        for request in others {
            capacity.subtract(request);
            max_tasks = max_tasks.saturating_sub(1);
        }
        let pool = self.labels.get(pool_label).filter(|pool| check_identifier("pool", pool).is_ok());
        let labels = self.labels.clone().into_iter().filter(|(key, _)| key.len() <= limits::NAME_BYTES);
        let labels = labels.take(limits::MIRRORED_LABELS - 1);
        let taints =
            self.taints.iter().filter_map(|it| convert_taint(&it.key, it.value.as_deref(), &it.effect));
        MirroredNode {
            name: self.name.clone(),
            pool: pool.map_or(DEFAULT_POOL, String::as_str).into(),
            labels: labels.chain([(NAME_LABEL.to_owned(), self.name.to_string())]).collect(),
            taints: taints.take(limits::LABELS).collect(),
            capacity,
            max_tasks,
        }
    }
}

/// Converts a Kubernetes taint. Allot's taints have no effect field, so the effect becomes part of the key.
pub fn convert_taint(key: &str, value: Option<&str>, effect: &str) -> Option<allot_model::Taint> {
    let key = if effect == "NoSchedule" { key.to_owned() } else { format!("{key}({effect})") };
    value.filter(|value| !value.is_empty()).map_or(key.clone(), |value| format!("{key}={value}")).parse().ok()
}

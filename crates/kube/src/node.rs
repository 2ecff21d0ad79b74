//! A node, and how Allot is told of it.

use allot_model::{DEFAULT_POOL, Labels, MirroredNode, Name, Resource, Resources, check_identifier, limits};
use k8s_openapi::api::core::v1::{self, Taint};

use crate::quantity;

/// A label that every mirrored node has, so that a selector can list nodes.
pub const NAME_LABEL: &str = "allot.io/node";

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: Name,
    pub labels: Labels,
    /// Those that keep pods off. Being cordoned and not being ready are among them.
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
    pub max_pods: usize,
}

impl From<v1::Node> for Node {
    fn from(node: v1::Node) -> Self {
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();
        let is_down = status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status != "True");
        let implied = [("unschedulable", spec.unschedulable == Some(true)), ("not-ready", is_down)]
            .into_iter()
            .filter(|(_, holds)| *holds);
        let implied = implied.map(|(key, _)| Taint {
            key: format!("node.kubernetes.io/{key}"),
            effect: "NoSchedule".into(),
            ..Taint::default()
        });
        let taints = spec.taints.into_iter().flatten().filter(|taint| taint.effect != "PreferNoSchedule");
        let list = status.allocatable.or(status.capacity).unwrap_or_default();
        let within_limits = |(resource, amount): (Resource, u64)| {
            let most = if resource == Resource::Gpu { limits::GPUS_PER_NODE * 1000 } else { limits::AMOUNT };
            (resource, amount.min(most))
        };
        let (common, named): (Vec<_>, Vec<_>) = quantity::resources(&list)
            .iter()
            .partition(|(resource, _)| !matches!(resource, Resource::Named(_)));
        Self {
            name: node.metadata.name.unwrap_or_default().into(),
            labels: node.metadata.labels.unwrap_or_default(),
            taints: taints.chain(implied).collect(),
            allocatable: common
                .into_iter()
                .chain(named.into_iter().take(limits::NAMED_RESOURCES))
                .map(within_limits)
                .collect(),
            max_pods: list
                .get("pods")
                .map_or(0, |pods| quantity::parse(pods, 1).min(limits::TASKS_PER_NODE as u64) as usize),
        }
    }
}

impl Node {
    /// `others` are the requests of the pods on it that Allot does not count.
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
        let labels = self
            .labels
            .clone()
            .into_iter()
            .filter(|(key, _)| key.len() <= limits::NAME_BYTES)
            .take(limits::MIRRORED_LABELS - 1);
        MirroredNode {
            name: self.name.clone(),
            pool: pool.map_or(DEFAULT_POOL, String::as_str).into(),
            labels: labels.chain([(NAME_LABEL.to_owned(), self.name.to_string())]).collect(),
            taints: self
                .taints
                .iter()
                .filter_map(|taint| spell_taint(&taint.key, taint.value.as_deref(), &taint.effect))
                .take(limits::LABELS)
                .collect(),
            capacity,
            max_tasks,
        }
    }
}

/// Our taints have no effect, so it goes in the key.
pub fn spell_taint(key: &str, value: Option<&str>, effect: &str) -> Option<allot_model::Taint> {
    let key = if effect == "NoSchedule" { key.to_owned() } else { format!("{key}({effect})") };
    value.filter(|value| !value.is_empty()).map_or(key.clone(), |value| format!("{key}={value}")).parse().ok()
}

//! A pod, as far as scheduling goes.

mod membership;
mod request;
#[cfg(test)]
mod tests;
pub mod wire;

use std::sync::Arc;

use allot_model::{End, Labels, Name, Resources};
pub use membership::{ALLOW_PREEMPTION, Gang, Membership, TaskGroup, USER_INFO};

use crate::config::Config;
use crate::rules::Rules;

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub uid: Name,
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
    pub node: Option<Name>,
    pub is_terminating: bool,
    pub request: Resources,
    pub rules: Rules,
    /// Of one that is ours to schedule, or was.
    pub membership: Option<Arc<Membership>>,
}

/// A pod as a watch shows it, with what changes more often than matters.
pub struct Sighting {
    pub pod: Pod,
    pub version: String,
    /// In seconds.
    pub created: i64,
    pub end: Option<End>,
    /// The reason of its condition `PodScheduled`.
    pub reason: Option<String>,
}

impl Sighting {
    pub fn of(pod: wire::Pod, config: &Config) -> Self {
        let is_ours = config.answers_to(&pod.spec.scheduler_name) && pod.spec.scheduling_gates.is_empty();
        let membership = is_ours.then(|| Arc::new(Membership::of(&pod)));
        let request = request::effective(&pod);
        let rules = Rules::of(&pod);
        let wire::Pod { metadata, spec, status } = pod;
        let codes = status
            .container_statuses
            .iter()
            .chain(&status.init_container_statuses)
            .filter_map(|it| it.state.terminated.as_ref());
        Self {
            version: metadata.resource_version.unwrap_or_default(),
            created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
            end: match &*status.phase {
                "Succeeded" => Some(End::Exited(0)),
                "Failed" => {
                    Some(End::Exited(codes.map(|it| it.exit_code as u8).find(|code| *code != 0).unwrap_or(1)))
                }
                _ => None,
            },
            reason: status
                .conditions
                .into_iter()
                .find(|it| it.type_ == "PodScheduled")
                .and_then(|it| it.reason),
            pod: Pod {
                uid: metadata.uid.unwrap_or_default().into(),
                namespace: metadata.namespace.unwrap_or_default(),
                name: metadata.name.unwrap_or_default(),
                labels: metadata.labels.unwrap_or_default(),
                node: spec.node_name.filter(|name| !name.is_empty()).map(Into::into),
                is_terminating: metadata.deletion_timestamp.is_some(),
                request: if is_ours { request::at_least_a_little(request) } else { request },
                rules,
                membership,
            },
        }
    }

    /// Whether it has room on a node, or waits for us to find some.
    pub fn matters(&self) -> bool {
        self.end.is_none()
            && (self.pod.node.is_some() || self.pod.membership.is_some() && !self.pod.is_terminating)
    }
}

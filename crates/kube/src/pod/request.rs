//! What a pod takes of its node.

use allot_model::{Resource, Resources};
use k8s_openapi::api::core::v1::ResourceRequirements;

use super::wire::{Container, Pod};
use crate::quantity::resources;

pub fn effective(Pod { spec, status, .. }: &Pod) -> Resources {
    let requests = |requirements: &ResourceRequirements| {
        requirements.requests.as_ref().map(resources).unwrap_or_default()
    };
    let is_refused = status
        .conditions
        .iter()
        .any(|it| it.type_ == "PodResizePending" && it.reason.as_deref() == Some("Infeasible"));
    // While it is being resized, a container may have the old size or the new.
    let of = |container: &Container| {
        let mut statuses = status.container_statuses.iter().chain(&status.init_container_statuses);
        let known = statuses
            .find(|status| status.name == container.name)
            .and_then(|status| Some((status, status.resources.as_ref()?)));
        let Some((status, actual)) = known else { return requests(&container.resources) };
        let mut most = if is_refused { Resources::ZERO } else { requests(&container.resources) };
        most.raise_to(&requests(actual));
        most.raise_to(&resources(&status.allocated_resources));
        most
    };
    let mut total = Resources::ZERO;
    let mut peak = Resources::ZERO;
    for container in &spec.init_containers {
        match container.is_sidecar() {
            true => total.add(&of(container)),
            false => peak.raise_to(&total.plus(&of(container))),
        }
    }
    spec.containers.iter().for_each(|container| total.add(&of(container)));
    total.raise_to(&peak);
    requests(&spec.resources).iter().for_each(|(resource, amount)| total.set(&resource, amount));
    total.plus(&resources(&spec.overhead))
}

/// A task must ask for something.
pub fn at_least_a_little(request: Resources) -> Resources {
    if request.is_zero() { Resources::from_iter([(Resource::Cpu, 1)]) } else { request }
}

//! A pod's effective resource request, computed as Kubernetes computes it.

use allot_model::{Resource, Resources};
use k8s_openapi::api::core::v1::ResourceRequirements;

use crate::quantity::resources;
use crate::wire::{Container, Pod};

pub fn effective(Pod { spec, status, .. }: &Pod) -> Resources {
    let requests = |requirements: &ResourceRequirements| {
        requirements.requests.as_ref().map(resources).unwrap_or_default()
    };
    let mut resizes = status.conditions.iter().filter(|it| it.type_ == "PodResizePending");
    let is_infeasible = resizes.any(|it| it.reason.as_deref() == Some("Infeasible"));
    // During an in-place resize, a container may have either the old size or the new, so the larger counts.
    let request_of = |container: &Container| {
        let mut statuses = status.container_statuses.iter().chain(&status.init_container_statuses);
        let status = statuses.find(|status| status.name == container.name);
        let known = status.and_then(|status| Some((status, status.resources.as_ref()?)));
        let Some((status, actual)) = known else { return requests(&container.resources) };
        let mut largest = if is_infeasible { Resources::ZERO } else { requests(&container.resources) };
        largest.raise_to(&requests(actual));
        largest.raise_to(&resources(&status.allocated_resources));
        largest
    };
    let mut total = Resources::ZERO;
    let mut peak = Resources::ZERO;
    for container in &spec.init_containers {
        if container.is_sidecar() {
            total.add(&request_of(container));
        } else {
            peak.raise_to(&total.plus(&request_of(container)));
        }
    }
    spec.containers.iter().for_each(|container| total.add(&request_of(container)));
    total.raise_to(&peak);
    requests(&spec.resources).iter().for_each(|(resource, amount)| total.set(&resource, amount));
    total.plus(&resources(&spec.overhead))
}

/// Allot refuses a task that requests nothing, so such a pod requests one millicore.
pub fn nonzero(request: Resources) -> Resources {
    if request.is_zero() { Resources::from_iter([(Resource::Cpu, 1)]) } else { request }
}

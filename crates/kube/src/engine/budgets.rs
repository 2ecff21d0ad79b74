//! Keeps Allot from choosing preemption victims whose eviction a PodDisruptionBudget would refuse.

use std::cmp::Reverse;
use std::collections::HashSet;

use kube::Resource;

use crate::cluster::{Cluster, PodId};
use crate::constraints::inter_pod::selects;

/// Returns the pods in a namespace that must not be preempted. Each budget leaves as many of its pods
/// unprotected as it allows disruptions: the youngest first, and drivers last.
pub fn protected_pods(cluster: &Cluster, namespace: &str) -> HashSet<PodId> {
    let mut budgets = cluster.budgets.in_namespace(namespace).peekable();
    if budgets.peek().is_none() {
        return HashSet::new();
    }
    let pods = cluster
        .pods
        .iter()
        .filter(|(_, it)| it.pod.namespace == namespace && it.pod.node.is_some() && !it.pod.is_terminating);
    let mut pods = Vec::from_iter(pods.filter_map(|(id, it)| {
        Some((cluster.is_preempted_last(it.pod.membership.as_ref()?), Reverse(*id), &it.pod))
    }));
    pods.sort_by_key(|(preempt_last, id, _)| (*preempt_last, *id));
    let mut protected = HashSet::new();
    for budget in budgets {
        let generation = budget.meta().generation;
        let status = budget.status.as_ref().filter(|status| status.observed_generation >= generation);
        let allowed = status.and_then(|status| status.disruptions_allowed).unwrap_or(0);
        let covers = selects(&budget.spec.as_ref().and_then(|spec| spec.selector.clone()));
        let covered = pods.iter().filter(|(.., pod)| covers(&pod.labels));
        protected.extend(covered.skip(allowed as usize).map(|(_, Reverse(id), _)| *id));
    }
    protected
}

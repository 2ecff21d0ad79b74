//! Keeps Allot from choosing victims that a disruption budget would not let go.

use std::cmp::Reverse;
use std::collections::HashSet;

use kube::Resource;

use super::Engine;
use crate::cluster::PodId;
use crate::rules::selects;

impl Engine {
    pub(super) fn review_budgets(&mut self) {
        for namespace in std::mem::take(&mut self.stale_budgets) {
            let new = self.guarded(&namespace);
            let old = self.protected.remove(&namespace).unwrap_or_default();
            let changed = new
                .symmetric_difference(&old)
                .filter_map(|id| self.cluster.pods.get(id)?.pod.membership.as_ref());
            self.stale.extend(changed.map(|member| member.application.key.clone()));
            self.protected.extend((!new.is_empty()).then_some((namespace, new)));
        }
    }

    /// Of each budget's pods, all but as many as it can spare. Those are the youngest, and drivers last.
    fn guarded(&self, namespace: &str) -> HashSet<PodId> {
        let mut budgets = self.cluster.budgets.within(namespace).peekable();
        if budgets.peek().is_none() {
            return HashSet::new();
        }
        let pods = self.cluster.pods.iter().filter(|(_, it)| {
            it.pod.namespace == namespace && it.pod.node.is_some() && !it.pod.is_terminating
        });
        let mut pods = Vec::from_iter(pods.filter_map(|(id, it)| {
            Some((self.cluster.spares(it.pod.membership.as_ref()?), Reverse(*id), &it.pod))
        }));
        pods.sort_by_key(|(is_spared, id, _)| (*is_spared, *id));
        let mut guarded = HashSet::new();
        for budget in budgets {
            let status = budget
                .status
                .as_ref()
                .filter(|status| status.observed_generation >= budget.meta().generation);
            let spare = status.and_then(|status| status.disruptions_allowed).unwrap_or(0);
            let covers = selects(&budget.spec.as_ref().and_then(|spec| spec.selector.clone()));
            guarded.extend(
                pods.iter()
                    .filter(|(.., pod)| covers(&pod.labels))
                    .skip(spare as usize)
                    .map(|(_, Reverse(id), _)| *id),
            );
        }
        guarded
    }
}

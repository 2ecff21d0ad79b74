//! Pairs a job's grants with its pods.
//!
//! Allot grants room to a group, not to a pod, and pods of one size are alike to it. So the pairs need no record:
//! after a restart, any pod on a node takes any grant there that suits it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use allot_model::{AttemptId, DrivenGroup, DrivenJob, End, Grant, Move, Name};

use super::app::{Pass, Stage};
use crate::actions::Deed;
use crate::cluster::PodId;
use crate::pod::Pod;
use crate::rules::{Judge, Readiness, hindrance};

const VOLUMES_TIMEOUT: Duration = Duration::from_secs(600);
/// For a watch to show what was done to a claim.
const CLAIMS_LAG: Duration = Duration::from_secs(5);

fn group_of<'a>(job: &'a DrivenJob, grant: &Grant) -> &'a DrivenGroup {
    &job.demand.groups[grant.id.task.group as usize]
}

impl Pass<'_> {
    pub fn keep_seats(&mut self, job: Option<&DrivenJob>) {
        let mut free: BTreeMap<AttemptId, &Grant> =
            job.iter().flat_map(|job| &job.grants).map(|grant| (grant.id, grant)).collect();
        for (id, end) in std::mem::take(&mut self.app.vacated) {
            free.remove(&id).into_iter().for_each(|grant| self.release(grant, end));
        }
        let seats = Vec::from_iter(self.app.members.iter().map(|(id, member)| (*id, member.seat)));
        // A pod that gives its grant up below is adopted afresh, and must not take another's placeholder.
        let mut seatless = Vec::new();
        for (id, seat) in seats {
            match job.zip(seat).and_then(|(job, (grant, stage))| Some((job, free.remove(&grant)?, stage))) {
                Some((job, grant, stage)) => self.keep_seat(id, job, grant, stage),
                None => {
                    self.unseat(id);
                    seatless.push(id);
                }
            }
        }
        let Some(job) = job else { return };
        let free = self.seat_bound(job, seatless, free.into_values().collect());
        let (stopped, free): (Vec<_>, Vec<_>) = free.into_iter().partition(|grant| grant.stop.is_some());
        let free = self.seat_pending(job, free);
        let needless = self.beyond_placeholders(job, free);
        stopped.into_iter().chain(needless).for_each(|grant| self.release(grant, End::Released));
    }

    fn release(&mut self, grant: &Grant, end: End) {
        self.make(Move::End(grant.id, grant.stop.unwrap_or(end)));
    }

    fn unseat(&mut self, id: PodId) {
        self.member(id).seat = None;
        if self.cluster.pods[&id].is_counted {
            self.cluster.seat(id, None);
        }
    }

    fn keep_seat(&mut self, id: PodId, job: &DrivenJob, grant: &Grant, stage: Stage) {
        let pod = self.pod(id);
        let is_sound = match &pod.node {
            // One that is resized, or smaller than its placeholder, is adopted again as it is.
            Some(node) => {
                *node == grant.node && (pod.request == group_of(job, grant).request || grant.stop.is_some())
            }
            None if stage == Stage::Binding => true,
            None => grant.stop.is_none() && self.await_volumes(id, job, grant, stage),
        };
        if !is_sound {
            self.release(grant, End::Released);
            return self.unseat(id);
        }
        let setback = &self.app.members[&id].setback;
        let has_resisted = setback.cause.as_ref().is_some_and(|cause| cause.reason == "EvictionFailed");
        let until = setback.until;
        let is_budgeted = self.protected.get(&pod.namespace).is_some_and(|protected| protected.contains(&id));
        let is_protected = (is_budgeted || has_resisted && !self.is_past(until))
            && !pod.is_terminating
            && !self.member(id).is_leaving;
        if is_protected != grant.protected {
            self.make(Move::Protect(grant.id, is_protected));
        }
        if let Some(end) = grant.stop.filter(|_| !is_protected && pod.node.is_some()) {
            self.dismiss(id, Deed::Evict(end));
        }
    }

    /// Binds it once it has its volumes. Returns whether there is still hope.
    fn await_volumes(&mut self, id: PodId, job: &DrivenJob, grant: &Grant, stage: Stage) -> bool {
        let Stage::AwaitingVolumes(since) = stage else { return true };
        self.is_watchful = true;
        let patience = match Readiness::of(self.cluster, &self.pod(id)) {
            Readiness::Bound => {
                self.unseat(id);
                return self.try_seat(id, job, grant);
            }
            Readiness::Coming => VOLUMES_TIMEOUT,
            Readiness::Abandoned => CLAIMS_LAG,
        };
        let has_hope = !self.is_past(since + patience);
        let now = self.now;
        if !has_hope {
            self.member(id).setback.suffer(
                "VolumeNotReady",
                format!("no volume was made for it on {}", grant.node),
                now,
            );
        }
        has_hope
    }

    fn suits(&self, pod: &Pod, group: &DrivenGroup) -> bool {
        pod.membership.as_ref().is_some_and(|member| {
            let is_placeholder =
                member.task_group.as_deref() == Some(&group.name) && pod.request.fits_in(&group.request);
            is_placeholder || pod.request == group.request && self.cluster.spares(member) == group.driver
        })
    }

    /// Returns the grants that are left.
    fn seat_bound<'g>(&mut self, job: &DrivenJob, pods: Vec<PodId>, free: Vec<&'g Grant>) -> Vec<&'g Grant> {
        let mut by_node = BTreeMap::<&Name, Vec<&Grant>>::new();
        free.into_iter().for_each(|grant| by_node.entry(&grant.node).or_default().push(grant));
        let mut bound = Vec::from_iter(pods.into_iter().map(|id| (id, self.pod(id))));
        // A grant that must stop goes to a pod that is stopping, or a second pod would be evicted for it.
        bound.sort_by_key(|(_, pod)| !pod.is_terminating);
        for (id, pod) in bound {
            let Some(grants) = pod.node.as_ref().and_then(|node| by_node.get_mut(node)) else { continue };
            let suitable = (0..grants.len()).filter(|at| self.suits(&pod, group_of(job, grants[*at])));
            let rank = |at: &usize| {
                (
                    grants[*at].stop.is_some() != pod.is_terminating,
                    group_of(job, grants[*at]).request != pod.request,
                )
            };
            if let Some(grant) = suitable.min_by_key(rank).map(|at| grants.remove(at)) {
                self.member(id).seat = Some((grant.id, Stage::Binding));
                self.cluster.seat(id, Some(&grant.node));
                self.keep_seat(id, job, grant, Stage::Binding);
            }
        }
        by_node.into_values().flatten().collect()
    }

    /// Returns the grants that are left.
    fn seat_pending<'g>(&mut self, job: &DrivenJob, mut free: Vec<&'g Grant>) -> Vec<&'g Grant> {
        if free.is_empty() {
            return free;
        }
        let pending =
            self.unseated(false).into_iter().filter(|id| self.app.members[id].setback.until <= self.now);
        let pending = Vec::from_iter(
            pending.map(|id| (id, self.pod(id))).filter(|(_, pod)| hindrance(self.cluster, pod).is_none()),
        );
        let mut kinds = BTreeMap::<_, VecDeque<&(PodId, Arc<Pod>)>>::new();
        for entry @ (_, pod) in &pending {
            let role =
                pod.membership.as_ref().map(|member| (&member.task_group, self.cluster.spares(member)));
            kinds
                .entry((&pod.request, &pod.rules.nodes.filter, pod.rules.are_plain(), role))
                .or_default()
                .push_back(entry);
        }
        // First each grant is offered to the pods that it was asked for, since others may do with any.
        for only_its_own in [true, false] {
            free.retain(|grant| {
                let group = group_of(job, grant);
                !kinds.iter_mut().any(|((_, filter, are_plain, _), pods)| {
                    let is_its_own = if *are_plain {
                        filter.selector == group.selector
                    } else {
                        filter.selector.0.is_subset(&group.selector.0)
                    } && filter.tolerations == group.tolerations;
                    if only_its_own && !is_its_own
                        || pods.front().is_none_or(|(_, pod)| !self.suits(pod, group))
                    {
                        return false;
                    }
                    let tries = if *are_plain && !self.app.is_wary { 1 } else { pods.len() };
                    let seated = pods.iter().take(tries).position(|(id, _)| self.try_seat(*id, job, grant));
                    self.app.is_wary |=
                        seated.is_none() && is_its_own && *are_plain && self.has_room(&pods[0].1, grant);
                    seated.and_then(|at| pods.remove(at)).is_some()
                })
            });
        }
        free
    }

    fn has_room(&self, pod: &Pod, grant: &Grant) -> bool {
        self.cluster.nodes.get(&grant.node).is_some_and(|node| self.cluster.has_room(node, &pod.request))
    }

    /// Every rule is checked here, whatever Allot was told.
    fn try_seat(&mut self, id: PodId, job: &DrivenJob, grant: &Grant) -> bool {
        let pod = self.pod(id);
        let node = self
            .cluster
            .nodes
            .get(&grant.node)
            .filter(|node| pod.rules.nodes.check(node).is_ok() && self.has_room(&pod, grant));
        let Some(steps) = node.and_then(|node| Judge::new(self.cluster, &pod).check(node).ok()) else {
            return false;
        };
        let (stage, deed) = match steps.is_empty() {
            true => (
                Stage::Binding,
                Deed::Bind { node: grant.node.clone(), job: job.id, queue: job.queue.clone() },
            ),
            false => (Stage::Preparing, Deed::Prepare(grant.node.clone(), steps)),
        };
        self.member(id).seat = Some((grant.id, stage));
        self.cluster.seat(id, Some(&grant.node));
        self.act(id, deed);
        true
    }
}

//! Turns the pods that have no grant into the groups of a job.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{
    Demand, DrivenGroup, DrivenJob, Filter, Name, Requirement, Resource, Resources, check_identifier, limits,
    plural,
};

use super::app::Pass;
use crate::cluster::{Cluster, PodId};
use crate::node::{NAME_LABEL, Node};
use crate::pod::Pod;
use crate::rules::{Cause, Judge, hindrance};

/// Of the pods that mind their neighbours, so many unlike ones are tried at once.
const TRIED_AT_ONCE: usize = 8;

/// Pods that wait for one reason.
pub struct Wait {
    pub pods: Vec<PodId>,
    /// What Allot was asked for them, if anything.
    pub group: Option<u32>,
    /// What Allot cannot know.
    pub cause: Option<Cause>,
}

impl Wait {
    pub fn held(pods: Vec<PodId>, cause: Cause) -> Self {
        Self { pods, group: None, cause: Some(cause) }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ask {
    pub request: Resources,
    pub driver: bool,
    pub filter: Filter,
}

/// The pods that make one ask.
struct Askers {
    pods: Vec<PodId>,
    /// Where one of them goes decides where the next may, so they are placed one at a time.
    in_turn: bool,
    /// Why no node will do.
    verdict: Option<String>,
}

impl Ask {
    pub fn nothing() -> DrivenGroup {
        Self { request: Resources::from_iter([(Resource::Cpu, 1)]), driver: false, filter: Filter::default() }
            .group("pods".into(), 0)
    }

    pub fn of(pod: &Pod, cluster: &Cluster) -> Self {
        let driver = pod.membership.as_ref().is_some_and(|member| cluster.spares(member));
        Self { request: pod.request.clone(), driver, filter: pod.rules.nodes.filter.clone() }
    }

    pub fn group(self, name: Name, count: u32) -> DrivenGroup {
        let Self { request, driver, filter: Filter { selector, tolerations, .. } } = self;
        DrivenGroup { name, count, request, selector, tolerations, driver }
    }

    fn is_size_of(&self, group: &DrivenGroup) -> bool {
        (&self.request, self.driver) == (&group.request, group.driver)
    }

    fn is_that_of(&self, group: &DrivenGroup) -> bool {
        self.is_size_of(group)
            && (&self.filter.selector, &self.filter.tolerations) == (&group.selector, &group.tolerations)
    }

    /// Narrows it to the nodes that the pod's rules allow. If they allow none, says why.
    pub fn list_nodes(&mut self, pod: &Pod, cluster: &Cluster) -> Option<String> {
        let judge = Judge::new(cluster, pod);
        let mut allowed = Vec::new();
        let mut barred = Vec::new();
        let mut tally = BTreeMap::<_, u64>::new();
        for node in cluster.nodes.values() {
            match judge.check(node) {
                Ok(_) => allowed.push(node),
                Err(rule) => {
                    *tally.entry(rule).or_default() += 1;
                    barred.push(node);
                }
            }
        }
        let selector = &mut self.filter.selector;
        let values: usize = selector.0.iter().map(|test| test.values.len()).sum();
        if values > limits::SELECTOR_VALUES / 2 || selector.0.len() >= limits::LABELS {
            selector.0.clear();
        }
        let most = limits::SELECTOR_VALUES - selector.0.iter().map(|test| test.values.len()).sum::<usize>();
        let negated = barred.len() < allowed.len() && barred.len() <= most;
        if !negated && allowed.len() > most {
            allowed.sort_by_cached_key(|node| !cluster.has_room(node, &pod.request));
        }
        let names =
            |nodes: &[&Node]| BTreeSet::from_iter(nodes.iter().take(most).map(|node| node.name.to_string()));
        let values = if allowed.is_empty() {
            ["(none)".to_owned()].into()
        } else {
            names(if negated { &barred } else { &allowed })
        };
        if !values.is_empty() {
            selector.0.insert(Requirement { key: NAME_LABEL.into(), values, negated });
        }
        let counts = Vec::from_iter(
            tally.into_iter().map(|(rule, count)| format!("{} by {rule}", plural(count, "node"))),
        );
        (allowed.is_empty() && !counts.is_empty())
            .then(|| format!("every node is ruled out: {}", counts.join(", ")))
    }
}

impl Pass<'_> {
    /// What the job should be, with the group and the node of each pod that is to be adopted.
    pub fn demand(
        &mut self,
        job: Option<&DrivenJob>,
        bound: &[PodId],
        pending: &[PodId],
    ) -> (Demand, Vec<(u32, Name)>) {
        let mut slots = Slots::of(job);
        let mut asks = Vec::from_iter(self.asks(pending));
        asks.sort_by_key(|(_, askers)| askers.pods[0]);
        // Those that have a group keep it.
        let known = Vec::from_iter(asks.iter().map(|(ask, _)| slots.take(|group| ask.is_that_of(group))));
        for ((ask, Askers { pods, in_turn, verdict }), known) in asks.into_iter().zip(known) {
            let Some(at) = known.or_else(|| slots.make(ask, &self.pod(pods[0]))) else {
                let message = format!(
                    "its application has more than {} kinds of pod; it waits for its turn",
                    limits::GROUPS_PER_JOB
                );
                self.app.waits.push(Wait::held(pods, Cause { reason: "Waiting", message }));
                continue;
            };
            slots.groups[at].count += if in_turn && verdict.is_none() { 1 } else { pods.len() as u32 };
            let cause = verdict.map(|message| Cause { reason: "Unschedulable", message });
            self.app.waits.push(Wait { pods, group: Some(at as u32), cause });
        }
        let adoption = |id: &PodId| {
            let pod = self.pod(*id);
            let ask = Ask { filter: Filter::default(), ..Ask::of(&pod, self.cluster) };
            pod.request.check().ok()?;
            let at = slots
                .groups
                .iter()
                .position(|group| ask.is_size_of(group))
                .or_else(|| slots.make(ask, &pod))?;
            slots.is_empty[at] = false;
            Some((at as u32, pod.node.clone()?))
        };
        let adoptions = bound.iter().filter_map(adoption).collect();
        (Demand { gang: false, groups: slots.groups }, adoptions)
    }

    fn asks(&mut self, pending: &[PodId]) -> BTreeMap<Ask, Askers> {
        let mut asks = BTreeMap::<Ask, Askers>::new();
        let mut last = None;
        let mut tried = 0;
        for &id in pending {
            let pod = self.pod(id);
            let until = self.member(id).setback.until;
            self.is_watchful |= !pod.rules.are_plain() || self.app.is_wary;
            let setback = if self.is_past(until) { None } else { self.member(id).setback.cause.clone() };
            if let Some(cause) = setback.or_else(|| hindrance(self.cluster, &pod)) {
                self.app.waits.push(Wait::held(vec![id], cause));
                continue;
            }
            let mut ask = Ask::of(&pod, self.cluster);
            let mut verdict = None;
            let in_turn = !pod.rules.neighbours.is_empty();
            if !pod.rules.are_plain() || self.app.is_wary {
                let is_enough =
                    if in_turn { tried >= TRIED_AT_ONCE } else { asks.len() >= limits::GROUPS_PER_JOB };
                let stands_for_it = |(other, its): &&(Arc<Pod>, Ask)| {
                    let is_alike = (&other.rules, &other.labels) == (&pod.rules, &pod.labels);
                    (&its.request, its.driver) == (&ask.request, ask.driver) && (is_alike || is_enough)
                };
                match last.as_ref().filter(stands_for_it) {
                    // Its turn comes when a group is free.
                    Some(_) if is_enough && !in_turn => continue,
                    Some((_, its)) => ask = its.clone(),
                    None => {
                        verdict = ask.list_nodes(&pod, self.cluster);
                        tried += usize::from(in_turn && verdict.is_none());
                        last = Some((pod, ask.clone()));
                    }
                }
            }
            asks.entry(ask).or_insert(Askers { pods: Vec::new(), in_turn, verdict }).pods.push(id);
        }
        asks
    }
}

/// A job's groups, with nothing waiting in them yet.
struct Slots {
    groups: Vec<DrivenGroup>,
    is_taken: Vec<bool>,
    /// It has no task, and can have got none since.
    is_empty: Vec<bool>,
}

impl Slots {
    fn of(job: Option<&DrivenJob>) -> Self {
        let mut groups = job.map(|job| job.demand.groups.clone()).unwrap_or_default();
        let mut is_empty = Vec::new();
        for (group, started) in groups.iter_mut().zip(job.iter().flat_map(|job| &job.started)) {
            is_empty.push(std::mem::replace(&mut group.count, *started) == *started);
        }
        job.iter()
            .flat_map(|job| &job.grants)
            .for_each(|grant| is_empty[grant.id.task.group as usize] = false);
        Self { is_taken: vec![false; groups.len()], groups, is_empty }
    }

    fn take(&mut self, suits: impl Fn(&DrivenGroup) -> bool) -> Option<usize> {
        let at = (0..self.groups.len()).find(|at| !self.is_taken[*at] && suits(&self.groups[*at]))?;
        self.is_taken[at] = true;
        Some(at)
    }

    /// A group's filter bears only on its tasks that wait, so one of the right size can be given another.
    fn make(&mut self, ask: Ask, pod: &Pod) -> Option<usize> {
        if let Some(at) = self.take(|group| ask.is_size_of(group)) {
            self.groups[at] = ask.group(self.groups[at].name.clone(), self.groups[at].count);
            return Some(at);
        }
        // One that has had tasks keeps its name for as long as there is room for more.
        let is_full = self.groups.len() >= limits::GROUPS_PER_JOB;
        let spare = (0..self.groups.len())
            .find(|at| !self.is_taken[*at] && self.is_empty[*at] && (is_full || self.groups[*at].count == 0));
        let at = spare.or((!is_full).then_some(self.groups.len()))?;
        let role = pod
            .membership
            .as_ref()
            .and_then(|member| member.task_group.as_deref().or(member.role.as_deref()));
        let role =
            role.filter(|role| role.len() < 64 && check_identifier("group", role).is_ok()).unwrap_or("pods");
        let mut names = (1..).map(|n| if n == 1 { role.to_owned() } else { format!("{role}-{n}") });
        let name = names.find(|name| {
            self.groups.iter().enumerate().all(|(other, group)| other == at || *group.name != **name)
        })?;
        let group = ask.group(name.into(), spare.map_or(0, |at| self.groups[at].count));
        self.groups.splice(at..at + usize::from(spare.is_some()), [group]);
        self.is_taken.resize(self.groups.len(), true);
        self.is_empty.resize(self.groups.len(), false);
        self.is_taken[at] = true;
        Some(at)
    }
}

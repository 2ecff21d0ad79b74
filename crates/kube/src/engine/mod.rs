//! Compares what Kubernetes has with what Allot has, and says what each must be told. It does no I/O.

mod app;
mod asks;
mod budgets;
mod gang;
mod reports;
mod seats;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use allot_model::{AdapterNews, End, MirroredNode, Move, Name, Timestamp};
use app::{App, Pass};
use kube::ResourceExt;

use crate::actions::{Action, Outcome};
use crate::cluster::{Cluster, Entry, PodId};
use crate::config::Config;
use crate::node::Node;
use crate::pod::Sighting;
use crate::watch::{Change, Update};

/// Lists of nodes cost much to make, so a change that may outdate them is acted on only so often.
const RELIST_AFTER: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Orders {
    pub moves: Vec<Move>,
    /// For each move, the key of its job or the name of its node.
    pub subjects: Vec<Name>,
    pub actions: Vec<Action>,
}

impl Orders {
    fn make(&mut self, subject: &Name, step: Move) {
        self.moves.push(step);
        self.subjects.push(subject.clone());
    }
}

#[derive(Default)]
pub struct Engine {
    config: Arc<Config>,
    cluster: Cluster,
    ids: HashMap<Name, PodId>,
    pods_seen: u64,
    mirrored: HashMap<Name, MirroredNode>,
    apps: HashMap<Name, App>,
    /// By key, the applications that need a pass: now, at some time, and when anything around them has changed.
    stale: BTreeSet<Name>,
    alarms: BTreeSet<(Timestamp, Name)>,
    watchful: BTreeSet<Name>,
    has_changed: bool,
    next_relist: Timestamp,
    /// By namespace.
    stale_budgets: BTreeSet<String>,
    protected: HashMap<String, HashSet<PodId>>,
}

impl Engine {
    pub fn new(config: Arc<Config>) -> Self {
        Self { config, ..Self::default() }
    }

    pub fn observe(&mut self, change: Change) {
        match change {
            Change::Pods(update) => return self.observe_pods(update),
            Change::Nodes(update) => return self.observe_nodes(update),
            Change::Namespaces(update) => self.cluster.namespaces.apply(update),
            Change::Claims(update) => self.cluster.claims.apply(update),
            Change::Volumes(update) => self.cluster.volumes.apply(update),
            Change::StorageClasses(update) => self.cluster.storage_classes.apply(update),
            Change::CsiNodes(update) => self.cluster.csi_nodes.apply(update),
            Change::PriorityClasses(update) => self.cluster.priority_classes.apply(update),
            Change::Budgets(update) => {
                let budgets = match &update {
                    Update::All(all) => all.iter().chain(self.cluster.budgets.all()).collect(),
                    Update::Put(budget) | Update::Delete(budget) => vec![budget],
                };
                self.stale_budgets.extend(budgets.into_iter().filter_map(ResourceExt::namespace));
                return self.cluster.budgets.apply(update);
            }
        }
        self.has_changed = true;
    }

    fn observe_nodes(&mut self, update: Update<Node>) {
        let nodes = &mut self.cluster.nodes;
        let stale = &mut self.cluster.stale_nodes;
        match update {
            Update::Put(node) if nodes.get(&node.name) == Some(&node) => return,
            Update::Put(node) => {
                stale.insert(node.name.clone());
                nodes.insert(node.name.clone(), node);
            }
            Update::Delete(node) => stale.extend(nodes.remove(&node.name).map(|node| node.name)),
            Update::All(all) => {
                *nodes = all.into_iter().map(|node| (node.name.clone(), node)).collect();
                stale.extend(nodes.keys().chain(self.mirrored.keys()).cloned());
            }
        }
        self.has_changed = true;
    }

    fn observe_pods(&mut self, update: Update<Sighting>) {
        match update {
            Update::Put(seen) => self.put_pod(seen),
            Update::Delete(seen) => self.drop_pod(&seen.pod.uid, seen.end),
            Update::All(mut all) => {
                let present: HashSet<_> = all.iter().map(|seen| &seen.pod.uid).collect();
                let gone = Vec::from_iter(self.ids.keys().filter(|uid| !present.contains(uid)).cloned());
                gone.iter().for_each(|uid| self.drop_pod(uid, None));
                // Times are in seconds, so within one a driver goes first, and then the one that was written first.
                let is_follower =
                    |seen: &Sighting| seen.pod.membership.as_ref().is_none_or(|member| !member.is_last);
                all.sort_by_cached_key(|seen| {
                    (seen.created, is_follower(seen), seen.version.len(), seen.version.clone())
                });
                all.into_iter().for_each(|seen| self.put_pod(seen));
            }
        }
    }

    fn put_pod(&mut self, seen: Sighting) {
        if !seen.matters() {
            return self.drop_pod(&seen.pod.uid, seen.end);
        }
        let Sighting { mut pod, version, reason, .. } = seen;
        self.pods_seen += 1;
        let id = *self.ids.entry(pod.uid.clone()).or_insert(PodId(self.pods_seen));
        let mut place = None;
        let mut is_counted = false;
        if let Some(known) = self.cluster.pods.get_mut(&id) {
            // Labels can be edited, and a pod must not change queues that way.
            pod.membership = known.pod.membership.clone().or(pod.membership);
            if *known.pod == pod {
                known.version = version;
                known.reason = reason;
                return;
            }
            place = known.place.clone();
            is_counted = known.is_counted;
        }
        if let Some(member) = &pod.membership {
            self.apps.entry(member.application.key.clone()).or_default().join(id, member);
            self.stale.insert(member.application.key.clone());
            self.stale_budgets.insert(pod.namespace.clone());
        }
        self.has_changed |= pod.node.is_some();
        self.cluster.insert(
            id,
            Entry { place: pod.node.clone().or(place), pod: Arc::new(pod), version, reason, is_counted },
        );
    }

    fn drop_pod(&mut self, uid: &Name, end: Option<End>) {
        let Some(id) = self.ids.remove(uid) else { return };
        let Some(Entry { pod, place, .. }) = self.cluster.remove(id) else { return };
        self.has_changed |= place.is_some();
        if let Some(member) = &pod.membership {
            self.apps.entry(member.application.key.clone()).or_default().leave(id, member, end);
            self.stale.insert(member.application.key.clone());
            self.stale_budgets.insert(pod.namespace.clone());
        }
    }

    pub fn learn(&mut self, news: AdapterNews) {
        if news.whole {
            self.cluster.stale_nodes.extend(
                self.mirrored.drain().map(|(name, _)| name).chain(self.cluster.nodes.keys().cloned()),
            );
            self.apps.values_mut().for_each(|app| app.job = None);
            self.stale.extend(self.apps.keys().cloned());
        }
        for name in news.gone_nodes {
            self.mirrored.remove(&name);
            self.cluster.stale_nodes.insert(name);
        }
        for node in news.nodes {
            let name = node.name.clone();
            if self.mirrored.insert(name.clone(), node).is_none() {
                // Its pods can now be adopted.
                let members = self.cluster.on(&name).filter_map(|entry| entry.pod.membership.as_ref());
                self.stale.extend(members.map(|member| member.application.key.clone()));
            }
            self.cluster.stale_nodes.insert(name);
        }
        for job in news.jobs {
            self.stale.insert(job.key.clone());
            self.apps.entry(job.key.clone()).or_default().learn(job);
        }
    }

    /// Allot has refused a move.
    pub fn refused(&mut self, subject: &Name, cause: String, now: Timestamp) {
        match self.apps.get_mut(subject) {
            Some(app) => {
                if app.refusal.cause.as_ref().is_none_or(|known| known.message != cause) {
                    tracing::warn!("the job {subject} is refused, so no queue counts its pods: {cause}");
                }
                self.alarms.insert((app.refuse(cause, now), subject.clone()));
            }
            None => tracing::warn!("cannot mirror the node {subject}: {cause}"),
        }
    }

    pub fn settle(&mut self, outcome: Outcome, now: Timestamp) {
        let Some(member) = self.cluster.pods.get(&outcome.id).and_then(|entry| entry.pod.membership.clone())
        else {
            return;
        };
        let key = &member.application.key;
        if self.apps.get_mut(key).is_some_and(|app| app.settle(outcome, now)) {
            self.stale.insert(key.clone());
        }
    }

    /// What Allot was last seen to have must include every move that an earlier call returned.
    pub fn reconcile(&mut self, now: Timestamp) -> Orders {
        let later = self.alarms.split_off(&(now, Name::default()));
        self.stale.extend(std::mem::replace(&mut self.alarms, later).into_iter().map(|(_, key)| key));
        if self.has_changed && now >= self.next_relist {
            self.stale.extend(self.watchful.iter().cloned());
            self.has_changed = false;
            self.next_relist = now + RELIST_AFTER;
        }
        self.review_budgets();
        // The oldest first, since Allot takes jobs in the order in which they are opened.
        let stale = std::mem::take(&mut self.stale).into_iter();
        let stale = BTreeSet::from_iter(stale.filter_map(|key| Some((self.apps.get(&key)?.first(), key))));
        let mut jobs = Orders::default();
        for (_, key) in stale {
            let Some(app) = self.apps.get_mut(&key) else { continue };
            let cluster = &mut self.cluster;
            let orders = &mut jobs;
            let mut pass = Pass {
                key: &key,
                app,
                cluster,
                mirrored: &self.mirrored,
                protected: &self.protected,
                orders,
                now,
                alarm: None,
                is_watchful: false,
            };
            pass.run();
            self.alarms.extend(pass.alarm.map(|time| (time, key.clone())));
            match pass.is_watchful {
                true => self.watchful.insert(key.clone()),
                false => self.watchful.remove(&key),
            };
            if app.is_over() {
                self.apps.remove(&key);
            }
        }
        self.has_changed |= !jobs.actions.is_empty();
        // Nodes go first, so that no job is given room that is not there.
        let mut orders = self.mirror();
        orders.moves.extend(jobs.moves);
        orders.subjects.extend(jobs.subjects);
        Orders { actions: jobs.actions, ..orders }
    }

    fn mirror(&mut self) -> Orders {
        let mut orders = Orders::default();
        for name in std::mem::take(&mut self.cluster.stale_nodes) {
            let others =
                self.cluster.on(&name).filter(|entry| !entry.is_counted).map(|entry| &entry.pod.request);
            let wanted =
                self.cluster.nodes.get(&name).map(|node| node.mirrored(&self.config.pool_label, others));
            if wanted.as_ref() != self.mirrored.get(&name) {
                orders.make(&name, wanted.map_or(Move::Unmirror(name.clone()), Move::Mirror));
            }
        }
        orders
    }
}

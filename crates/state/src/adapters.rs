//! The adapters, and what each is shown.

use allot_model::{
    AdapterNews, Application, DEFAULT_POOL, Demand, DrivenJob, Grant, MirroredNode, Name, NodeId, Preview,
    Resource, Resources, Selector,
};

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::sync::Arc;

use crate::queues::Destination;
use crate::{Incarnation, Job, Node, NodeSpec, ReadyPeriod, Rejection, State};

/// The one process that may speak for an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdapterLease {
    /// Its heartbeats go by an id that no node has.
    pub ready_period: ReadyPeriod,
    /// Made up by the process for this tenure, and the fence on its changes.
    pub holder: u64,
}

impl NodeSpec {
    pub(crate) fn mirroring(node: MirroredNode, adapter: &Name) -> Self {
        let MirroredNode { name, pool, labels, taints, capacity, max_tasks } = node;
        Self {
            address: name.clone(),
            name,
            pool,
            labels,
            taints,
            capacity,
            max_tasks,
            unenforced: Vec::new(),
            incarnation: Incarnation { directory: 0, boot: String::new() },
            adapter: Some(adapter.clone()),
        }
    }
}

impl Node {
    pub(crate) fn is_of(&self, adapter: &Name) -> bool {
        self.spec.adapter.as_ref() == Some(adapter)
    }

    fn mirrored(&self) -> MirroredNode {
        let NodeSpec { name, pool, labels, taints, capacity, max_tasks, .. } = NodeSpec::clone(&self.spec);
        MirroredNode { name, pool, labels, taints, capacity, max_tasks }
    }
}

impl Job {
    pub fn is_driven_by(&self, adapter: &Name) -> bool {
        self.spec.driven && self.adapter.as_ref() == Some(adapter)
    }
}

impl State {
    pub fn adapter_leases(&self) -> impl Iterator<Item = (&Name, &AdapterLease)> {
        self.adapter_leases.iter()
    }

    pub fn adapter_lease(&self, adapter: &str) -> Option<AdapterLease> {
        self.adapter_leases.get(adapter).copied()
    }

    /// The id under which its heartbeats go.
    pub fn check_adapter_lease(&self, adapter: &Name, holder: u64) -> Result<NodeId, Rejection> {
        let tenure = self.adapter_lease(adapter).filter(|tenure| tenure.holder == holder);
        tenure.map(|tenure| tenure.ready_period.node).ok_or_else(|| Rejection::AdapterFenced(adapter.clone()))
    }

    /// It costs what has changed since `known`. The lease is for the caller to fill in.
    pub fn adapter_delta(&self, adapter: &Name, known: Option<&Self>) -> AdapterNews {
        let mut news = AdapterNews {
            version: (self.epoch, self.index),
            whole: known.is_none(),
            ..AdapterNews::default()
        };
        let Some(known) = known else {
            news.nodes = self
                .nodes
                .all()
                .values()
                .filter(|node| node.is_of(adapter))
                .map(|node| node.mirrored())
                .collect();
            news.jobs = self.jobs.live().filter_map(|job| self.driven_view(job, adapter)).collect();
            return news;
        };
        for id in self.nodes.all().changed_since(known.nodes.all()) {
            match (known.nodes.get(id), self.nodes.get(id)) {
                (Some(old), Some(new)) if Arc::ptr_eq(&old.spec, &new.spec) => {}
                (_, Some(node)) => news.nodes.extend(node.is_of(adapter).then(|| node.mirrored())),
                (old, None) => news
                    .gone_nodes
                    .extend(old.filter(|node| node.is_of(adapter)).map(|node| node.spec.name.clone())),
            }
        }
        for id in self.jobs.all().changed_since(known.jobs.all()) {
            news.jobs.extend(match (known.jobs.get(id), self.jobs.get(id)) {
                (_, Some(job)) => self.driven_view(job, adapter),
                (Some(job), None) if job.is_live() => {
                    self.driven_view(job, adapter).map(|job| DrivenJob { finished: true, ..job })
                }
                _ => None,
            });
        }
        news
    }

    fn driven_view(&self, job: &Job, adapter: &Name) -> Option<DrivenJob> {
        let key = job.spec.key.clone().filter(|_| job.is_driven_by(adapter))?;
        let grants = job.live_attempts().map(|(id, attempt)| Grant {
            id,
            node: self.nodes.name_of(attempt.node).cloned().unwrap_or_default(),
            stop: attempt.stop.map(|stop| stop.end),
            protected: attempt.protected,
        });
        Some(DrivenJob {
            id: job.id,
            key,
            queue: job.queue_path.clone(),
            finished: !job.is_live(),
            cancelled: job.cancelled,
            submitted_at: job.submitted_at,
            started_at: job.started_at,
            demand: Demand::of(&job.spec),
            started: job.groups.iter().map(|group| group.started()).collect(),
            grants: grants.collect(),
        })
    }

    pub(crate) fn driven_with_key(&self, adapter: &Name, key: &Name) -> Option<&Arc<Job>> {
        self.jobs.newest_of_each_owner(key).find(|job| job.is_live() && job.is_driven_by(adapter))
    }

    /// Of the adapter's live job with that key, or else of a new one. Unless it `may_join`, the application's own owner
    /// must be allowed that job's queue, and gets only the pools that are open to both.
    pub fn preview(
        &self,
        adapter: &Name,
        application: &Application,
        may_join: bool,
    ) -> Result<Preview, Rejection> {
        let live = self.driven_with_key(adapter, &application.key);
        let owner = live.map_or(&application.owner, |job| &job.owner);
        let guest = Some(&application.owner).filter(|guest| !may_join && guest.user != owner.user);
        let destination = match live.and_then(|job| self.queues.get(job.queue)) {
            Some(queue) if guest.is_some() => {
                self.queues.enter(queue.path.clone(), false, &application.owner)?
            }
            Some(queue) => Destination::Existing(queue.clone()),
            None => self.queues.place(application.queue.as_ref(), &application.labels, owner)?,
        };
        let (nearest, made) = destination.lineage();
        let lineage = || made.into_iter().chain(self.queues.ancestors(nearest).map(|queue| &queue.settings));
        let rules = self.queues.rules();
        let known = rules
            .pools
            .keys()
            .chain(self.nodes.pools().keys())
            .chain(lineage().flat_map(|queue| queue.pools.keys()));
        let vast = Resources::from_iter([(Resource::Cpu, u64::MAX)]);
        let (open_pools, closed_pools) = BTreeSet::from_iter(known.cloned().chain([DEFAULT_POOL.into()]))
            .into_iter()
            .partition(|pool: &Name| {
                guest.into_iter().chain([owner]).all(|who| rules.allows(pool, who))
                    && lineage().all(|queue| queue.cap(pool, &vast, &Resource::Cpu) != Some(0))
            });
        let mut default_selector = Selector::default();
        lineage()
            .for_each(|queue| default_selector.add(&queue.default_selector.yielding_to(&default_selector)));
        let required_selector = lineage().map(|queue| queue.required_selector.clone()).collect();
        let queue = match destination.clone() {
            Destination::Existing(queue) => queue.path.clone(),
            Destination::New { path, .. } => path,
        };
        Ok(Preview {
            queue,
            open_pools,
            closed_pools,
            default_selector: default_selector.yielding_to(&required_selector),
            required_selector,
        })
    }
}

//! The tree of queues.

mod placement;
mod reconfigure;
mod totals;

use std::sync::Arc;

use allot_model::file::DEFAULT_QUEUE_FILE;
use allot_model::{
    Clock, ClusterRules, Name, QueueChanges, QueueId, QueuePath, QueueSettings, QueueTree, Template,
    Timestamp,
};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::IdMap;
pub(crate) use placement::Destination;
pub use totals::QueueTotals;
pub(crate) use totals::UserAndPool;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    pub id: QueueId,
    pub path: QueuePath,
    pub parent: Option<QueueId>,
    pub leaf: bool,
    /// Whether the queue was left out of the queue file while it had jobs. It accepts no new job, and is
    /// removed when its last job ends.
    pub draining: bool,
    /// Whether a placement rule created the queue, from its parent's template.
    pub created: bool,
    pub settings: QueueSettings,
    pub template: Option<Template>,
}

/// A limit on running jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobLimit {
    pub queue: QueueId,
    pub per_user: bool,
    pub limit: u32,
}

/// One starvation clock of one queue in one pool.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClockId {
    pub queue: QueueId,
    pub pool: Name,
    pub clock: Clock,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queues {
    last_id: QueueId,
    by_id: IdMap<QueueId, Arc<Queue>>,
    rules: Arc<ClusterRules>,
    source: Arc<str>,
    /// The log time at which each running clock started.
    clocks: OrdMap<ClockId, Timestamp>,
    /// For each created queue that has no job, the log time at which it became empty.
    empty_since: OrdMap<QueueId, Timestamp>,
    #[serde(skip)]
    by_path: OrdMap<QueuePath, QueueId>,
    #[serde(skip)]
    children: OrdSet<(QueueId, QueueId)>,
    /// Only queues with a live job in their subtree have totals.
    #[serde(skip)]
    totals: IdMap<QueueId, Arc<QueueTotals>>,
    /// The leaves in which each user has usage, for each pool.
    #[serde(skip)]
    leaves_of: OrdSet<(UserAndPool, QueueId)>,
}

impl Default for Queues {
    fn default() -> Self {
        let mut queues = Self {
            last_id: QueueId::default(),
            by_id: IdMap::default(),
            rules: Arc::default(),
            source: DEFAULT_QUEUE_FILE.into(),
            clocks: OrdMap::new(),
            empty_since: OrdMap::new(),
            by_path: OrdMap::new(),
            children: OrdSet::new(),
            totals: IdMap::default(),
            leaves_of: OrdSet::new(),
        };
        queues.declare(&QueueTree::default(), &mut QueueChanges::default());
        queues
    }
}

impl Queues {
    /// The root is the first queue to be created, and is never removed.
    pub const ROOT: QueueId = QueueId(1);

    pub fn get(&self, id: QueueId) -> Option<&Arc<Queue>> {
        self.by_id.get(&id)
    }

    pub fn at(&self, path: &QueuePath) -> Option<&Arc<Queue>> {
        self.get(*self.by_path.get(path)?)
    }

    pub fn all(&self) -> &IdMap<QueueId, Arc<Queue>> {
        &self.by_id
    }

    /// Each parent comes just before its subtree.
    pub fn in_tree_order(&self) -> impl Iterator<Item = &Arc<Queue>> {
        self.by_path.values().filter_map(|id| self.get(*id))
    }

    pub fn children(&self, id: QueueId) -> impl Iterator<Item = &Arc<Queue>> {
        self.children
            .range((id, QueueId(0))..=(id, QueueId(u64::MAX)))
            .filter_map(|(_, child)| self.get(*child))
    }

    /// The queue, its parent, and so on up to the root.
    pub fn ancestors(&self, id: QueueId) -> impl Iterator<Item = &Arc<Queue>> {
        ancestors(&self.by_id, id)
    }

    pub fn rules(&self) -> &Arc<ClusterRules> {
        &self.rules
    }

    /// The text of the last queue file applied.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The starvation clocks that are running, each with the log time at which it started.
    pub fn clocks(&self) -> &OrdMap<ClockId, Timestamp> {
        &self.clocks
    }

    /// The created queues that have no job, each with the log time at which it is due to be removed.
    pub fn expiries(&self) -> impl Iterator<Item = (QueueId, Timestamp)> {
        self.empty_since.iter().filter_map(|(id, since)| {
            let template = self.get(self.get(*id)?.parent?)?.template.as_ref();
            Some((*id, *since + template.map_or(Template::DEFAULT_KEEP_FOR, |template| template.keep_for)))
        })
    }

    /// Every limit on running jobs that applies to the user in `leaf`.
    pub fn job_limits(&self, leaf: QueueId, user: &Name) -> impl Iterator<Item = JobLimit> {
        self.ancestors(leaf).flat_map(move |queue| {
            let own = self.rules.max_running_jobs.get(user).copied().filter(|_| queue.parent.is_none());
            let limits = [
                (false, queue.settings.max_running_jobs),
                (true, own.or(queue.settings.user_max_running_jobs)),
            ];
            limits
                .into_iter()
                .filter_map(|(per_user, limit)| Some(JobLimit { queue: queue.id, per_user, limit: limit? }))
        })
    }

    pub(crate) fn limits_jobs(&self, leaf: QueueId, user: &Name) -> bool {
        self.job_limits(leaf, user).next().is_some()
    }

    /// Starting a clock that is already running does not reset it.
    pub(crate) fn set_clock(&mut self, id: ClockId, running: bool, now: Timestamp) {
        if !running {
            self.clocks.remove(&id);
        } else if self.by_id.contains_key(&id.queue) {
            self.clocks.entry(id).or_insert(now);
        }
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        self.by_path = self.by_id.values().map(|queue| (queue.path.clone(), queue.id)).collect();
        self.children = self.by_id.values().filter_map(|queue| Some((queue.parent?, queue.id))).collect();
    }
}

fn ancestors(queues: &IdMap<QueueId, Arc<Queue>>, id: QueueId) -> impl Iterator<Item = &Arc<Queue>> {
    std::iter::successors(queues.get(&id), |queue| queues.get(&queue.parent?))
}

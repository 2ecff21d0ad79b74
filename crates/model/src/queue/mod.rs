//! Queues as they are stored: a flat list, with every default resolved.

mod access;
mod amounts;
mod path;
mod placement;
mod pool;
mod preemption;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::name::require;
use crate::words::words;
use crate::{DEFAULT_POOL, Invalid, Name, Resource, Resources, Selector, limits};
pub use access::{Access, Grantee};
pub use amounts::{Bound, Bounds, PoolBounds, Threshold, Weight};
pub use path::QueuePath;
pub use placement::{PlacementRule, QueuePlacement};
pub use pool::{NodeTemplate, Packing, PoolSettings, Scaling};
pub use preemption::{PreemptionSettings, Timeout};

words! {
    /// How one user's jobs of one priority take turns in a leaf.
    #[derive(Default, Deserialize)]
    Order {
        /// The job that uses least goes first.
        #[default]
        Fair = "fair",
        /// The oldest job goes first.
        Fifo = "fifo",
        /// As `Fifo`, but a job counts as having come later, the longer its time limit.
        ShortestFirst = "shortest_first",
    }
}

/// Whether a leaf evens out its users before or after it looks at priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precedence {
    #[default]
    UserLimitFirst,
    PriorityFirst,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueSettings {
    pub weight: Weight,
    /// Its guarantee is for the default pool; its cap holds in each pool.
    pub bare: PoolBounds,
    /// Each replaces `bare` in its pool, resource by resource.
    pub pools: BTreeMap<Name, PoolBounds>,
    pub order: Order,
    /// Under `shortest_first`, no job is passed by one that came this much later.
    pub ageing: Duration,
    /// How long a task must have waited before room is kept for it, if nobody can tell when that will be enough.
    pub reserve_after: Timeout,
    /// For the labels that neither a job's own selector nor a required one tests.
    pub default_selector: Selector,
    /// For every job in the subtree.
    pub required_selector: Selector,
    pub precedence: Precedence,
    /// On the priority of a job in the subtree, unless it is an admin's.
    pub max_priority: Option<i32>,
    /// On what one user runs in the whole subtree, in each pool.
    pub user_max: Bounds,
    pub max_running_jobs: Option<u32>,
    pub user_max_running_jobs: Option<u32>,
    /// With none, the parent's list holds. Lists can be long, so they are not copied down.
    pub submit: Option<Access>,
    pub admin: Option<Access>,
    pub preemption: PreemptionSettings,
}

/// For the children that are made on the fly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Template {
    pub settings: QueueSettings,
    /// How long one stays after its last job.
    pub keep_for: Duration,
}

impl Template {
    pub const DEFAULT_KEEP_FOR: Duration = Duration::from_secs(600);
}

impl Default for QueueSettings {
    fn default() -> Self {
        Self {
            weight: Weight::ONE,
            bare: PoolBounds::default(),
            pools: BTreeMap::new(),
            order: Order::default(),
            ageing: Duration::from_secs(7 * 86_400),
            reserve_after: Timeout(Some(Duration::from_secs(15))),
            default_selector: Selector::default(),
            required_selector: Selector::default(),
            precedence: Precedence::default(),
            max_priority: None,
            user_max: Bounds::new(),
            max_running_jobs: None,
            user_max_running_jobs: None,
            submit: None,
            admin: None,
            preemption: PreemptionSettings::default(),
        }
    }
}

impl QueueSettings {
    /// The settings of a child that has none of its own.
    pub fn plain_child(&self) -> Self {
        Self {
            preemption: self.preemption,
            reserve_after: self.reserve_after,
            ageing: self.ageing,
            ..Self::default()
        }
    }

    /// The cap on `resource` in a pool that has `capacity` at its largest.
    pub fn cap(&self, pool: &str, capacity: &Resources, resource: &Resource) -> Option<u64> {
        let own = self.pools.get(pool).and_then(|bounds| bounds.max.get(resource));
        own.or_else(|| self.bare.max.get(resource)).map(|bound| bound.of(capacity.get(resource)))
    }

    /// The cap on one user's `resource` in a pool that has `capacity` at its largest.
    pub fn user_cap(&self, capacity: &Resources, resource: &Resource) -> Option<u64> {
        self.user_max.get(resource).map(|bound| bound.of(capacity.get(resource)))
    }

    /// All that binds the queue in a pool.
    pub fn bounds_in(&self, pool: &str) -> PoolBounds {
        let mut bounds = self.bare.clone();
        if pool != DEFAULT_POOL {
            bounds.guaranteed.clear();
        }
        if let Some(own) = self.pools.get(pool) {
            bounds.guaranteed.extend(own.guaranteed.clone());
            bounds.max.extend(own.max.clone());
        }
        bounds
    }
}

/// All that a queue file declares.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueTree {
    /// The root, and with every other queue its parent.
    pub queues: BTreeMap<QueuePath, QueueSettings>,
    /// By parent. A queue that has one is a parent even while it has no child.
    pub templates: BTreeMap<QueuePath, Template>,
    pub rules: ClusterRules,
}

/// What a queue file says besides its queues.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterRules {
    /// The first that answers wins.
    pub placement: Vec<QueuePlacement>,
    /// By user. Each replaces the root's `user_max_running_jobs`.
    pub max_running_jobs: BTreeMap<Name, u32>,
    pub pools: BTreeMap<Name, PoolSettings>,
}

impl ClusterRules {
    /// Sorts pools cheapest first, and of equals the default one first.
    pub fn rank<'a>(&self, pool: &'a str) -> (Weight, bool, &'a str) {
        (self.pools.get(pool).map(|pool| pool.cost).unwrap_or_default(), pool != DEFAULT_POOL, pool)
    }

    pub fn scaling(&self, pool: &str) -> Option<&Scaling> {
        self.pools.get(pool)?.scaling.as_ref()
    }

    /// What a pool that has `capacity` now may come to have. Percentages in caps are of this: were they of
    /// the present size, a cap would keep the pool from growing to where the cap allows more.
    pub fn largest<'a>(&self, pool: &str, capacity: &'a Resources) -> Cow<'a, Resources> {
        let Some(scaling) = self.scaling(pool) else { return Cow::Borrowed(capacity) };
        let mut largest = Resources::ZERO;
        largest.add_times(&scaling.node.resources, scaling.max_nodes.into());
        largest.raise_to(capacity);
        Cow::Owned(largest)
    }

    /// The pools that grow, cheapest first.
    pub fn scaled(&self) -> Vec<(&Name, &Scaling)> {
        let mut pools =
            Vec::from_iter(self.pools.iter().filter_map(|(name, pool)| Some((name, pool.scaling.as_ref()?))));
        pools.sort_by_key(|(name, _)| self.rank(name));
        pools
    }

    /// Names what differs, as a queue file has it.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        fn among<T: PartialEq>(kind: &str, a: &BTreeMap<Name, T>, b: &BTreeMap<Name, T>) -> Vec<String> {
            let names = std::collections::BTreeSet::from_iter(a.keys().chain(b.keys())).into_iter();
            names.filter(|name| a.get(*name) != b.get(*name)).map(|name| format!("{kind} {name}")).collect()
        }
        let placement = Vec::from_iter((self.placement != other.placement).then(|| "placement".to_owned()));
        [
            among("pool", &self.pools, &other.pools),
            among("user", &self.max_running_jobs, &other.max_running_jobs),
            placement,
        ]
        .concat()
    }

    pub fn allows(&self, pool: &str, owner: &crate::Identity) -> bool {
        self.pools.get(pool).and_then(|pool| pool.allow.as_ref()).is_none_or(|allow| allow.admits(owner))
    }
}

/// One leaf, `root.default`.
impl Default for QueueTree {
    fn default() -> Self {
        let paths = [QueuePath::root(), QueuePath::default_leaf()];
        let queues = paths.into_iter().map(|path| (path, QueueSettings::default())).collect();
        Self { queues, templates: BTreeMap::new(), rules: ClusterRules::default() }
    }
}

impl QueueTree {
    pub fn is_leaf(&self, path: &QueuePath) -> bool {
        let next = self.queues.range(path..).nth(1);
        !self.templates.contains_key(path) && next.is_none_or(|(next, _)| !next.is_below(path))
    }

    pub fn check(&self) -> Result<(), Invalid> {
        require!(
            !self.queues.is_empty() && !self.is_leaf(&QueuePath::root()),
            "there is no queue under root; add one, such as [queue.default]"
        );
        require!(self.queues.len() <= limits::QUEUES, "more than {} queues", limits::QUEUES);
        for path in self.queues.keys() {
            require!(path.as_str().parse::<QueuePath>()? == *path, "queue {path} is not under root");
            require!(
                path.parent().is_none_or(|parent| self.queues.contains_key(&parent)),
                "{path} has no parent"
            );
        }
        let templates = self.templates.iter().map(|(path, template)| (path, &template.settings));
        for (path, settings) in self.queues.iter().chain(templates) {
            require!(settings.weight <= Weight::MAX, "the weight of {path} is over {}", Weight::MAX);
        }
        Ok(())
    }
}

//! The file format of a case. An unknown key is refused, since ignoring it could make a case agree falsely.

use std::collections::BTreeMap;

use allot_model::{DEFAULT_POOL, QueuePath, Resource, Resources};
use serde::Deserialize;
use serde::de::IgnoredAny;

/// The tags that say how to run a case, and so excuse nothing.
const INSTRUCTIONS: [&str; 2] = ["round-cap", "idle-room"];

/// A key that is known, but for which Allot has no setting.
type Untranslated = Option<IgnoredAny>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    #[serde(rename = "id")]
    _id: String,
    #[serde(rename = "source")]
    _source: Untranslated,
    #[serde(rename = "note")]
    _note: Untranslated,
    pub scheduler: Scheduler,
    #[serde(default)]
    pub quirks: Vec<String>,
    #[serde(default)]
    pub config: Config,
    pub nodes: Vec<Node>,
    pub queues: Vec<Queue>,
    pub apps: Vec<App>,
    pub expect: Vec<Expectation>,
}

impl Case {
    pub fn excuse(&self) -> Option<&str> {
        self.quirks.iter().map(String::as_str).find(|tag| !INSTRUCTIONS.contains(tag))
    }

    pub fn has(&self, measure: Measure) -> bool {
        self.expect.iter().any(|expectation| expectation.measure == measure)
    }

    /// Where the nodes have only memory, only memory counts.
    pub fn resources(&self, size: &Size) -> Resources {
        let counts_cores = self.nodes.iter().any(|node| node.size.0.len() > 1);
        size.amounts().filter(|(resource, _)| counts_cores || *resource == Resource::Memory).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scheduler {
    Fair,
    Capacity,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Policy {
    Fair,
    Drf,
    Fifo,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IntraOrder {
    #[default]
    UserlimitFirst,
    PriorityFirst,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub default_policy: Option<Policy>,
    pub kill_wait_s: Option<f64>,
    pub intra: bool,
    pub intra_order: IntraOrder,
    #[serde(rename = "utilisation_threshold")]
    _utilisation_threshold: Untranslated,
    #[serde(rename = "total_per_round")]
    _total_per_round: Untranslated,
    #[serde(rename = "natural_termination")]
    _natural_termination: Untranslated,
    #[serde(rename = "dead_zone")]
    _dead_zone: Untranslated,
    #[serde(rename = "intra_threshold")]
    _intra_threshold: Untranslated,
    #[serde(rename = "intra_limit")]
    _intra_limit: Untranslated,
}

/// `[memory]` or `[memory, vcores]`.
#[derive(Default, PartialEq, Deserialize)]
#[serde(try_from = "Vec<u64>")]
pub struct Size(Vec<u64>);

impl Size {
    pub const RESOURCES: [Resource; 2] = [Resource::Memory, Resource::Cpu];

    /// A unit of memory is a byte, and a vcore is a core. Zeros are kept.
    pub fn amounts(&self) -> impl Iterator<Item = (Resource, u64)> {
        Self::RESOURCES.into_iter().zip(&self.0).map(|(resource, units)| {
            let amount = units.saturating_mul(resource.scale());
            (resource, amount)
        })
    }

    pub fn memory(&self) -> u64 {
        self.0.first().copied().unwrap_or(0)
    }
}

impl TryFrom<Vec<u64>> for Size {
    type Error = &'static str;

    fn try_from(units: Vec<u64>) -> Result<Self, Self::Error> {
        matches!(units.len(), 1 | 2)
            .then_some(Self(units))
            .ok_or("a resource is [memory] or [memory, vcores]")
    }
}

/// A YARN partition corresponds to a pool.
#[derive(Default, Deserialize)]
pub struct Partition(String);

impl Partition {
    pub fn pool(&self) -> &str {
        if self.0.is_empty() { DEFAULT_POOL } else { &self.0 }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    pub name: String,
    pub size: Size,
    #[serde(default)]
    pub partition: Partition,
    #[serde(rename = "exclusive")]
    _exclusive: Untranslated,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    pub path: QueuePath,
    #[serde(default)]
    pub min: Size,
    #[serde(default)]
    pub max: Size,
    pub policy: Option<Policy>,
    pub preemptable: Option<bool>,
    pub weight: Option<f64>,
    pub min_timeout_s: Option<f64>,
    pub fair_timeout_s: Option<f64>,
    pub fair_threshold: Option<f64>,
    #[serde(default)]
    pub partitions: BTreeMap<String, Bounds>,
    #[serde(rename = "master_fraction")]
    _master_fraction: Untranslated,
    #[serde(rename = "min_user_percent")]
    _min_user_percent: Untranslated,
    #[serde(rename = "user_limit")]
    _user_limit: Untranslated,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Bounds {
    pub min: Size,
    pub max: Size,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct App {
    pub id: String,
    pub queue: QueuePath,
    pub size: Size,
    pub user: Option<String>,
    #[serde(default)]
    pub priority: i32,
    #[serde(default)]
    pub running: BTreeMap<String, u32>,
    #[serde(default)]
    pub masters: BTreeMap<String, u32>,
    #[serde(default)]
    pub pending: u64,
    pub ask: Option<Size>,
    #[serde(default)]
    pub partition: Partition,
    /// A pool lends no resources, so these are ordinary tasks of that pool.
    #[serde(rename = "borrowed")]
    _borrowed: Untranslated,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expectation {
    pub measure: Measure,
    pub values: toml::Value,
    #[serde(default)]
    pub tolerance: f64,
    #[serde(rename = "basis")]
    _basis: Untranslated,
}

#[derive(Clone, Copy, PartialEq, Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Share,
    ShareFraction,
    SteadyFraction,
    BalancedShare,
    Order,
    MinTimeoutS,
    FairTimeoutS,
    FairThreshold,
    Starved,
    Running,
    RunningOn,
    Victims,
    SettledVictims,
}

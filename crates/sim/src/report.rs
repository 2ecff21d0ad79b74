//! The results of a simulation. `allot simulate --json` prints them as JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::{
    BudgetPeriod, BudgetUnit, Name, QueuePath, Resources, TaskCounts, Timestamp, UserUsageView,
};
use serde::{Serialize, Serializer};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    #[serde(rename = "duration_s", serialize_with = "seconds")]
    pub duration: Duration,
    /// Nothing more would have happened if the simulation had continued.
    pub at_rest: bool,
    /// The mean capacity of the ready nodes.
    pub capacity: Resources,
    /// How many nodes the pools ordered from their providers.
    pub nodes_ordered: u64,
    /// Every queue that ever existed, with each parent just before its subtree.
    pub queues: Vec<QueueReport>,
    pub warnings: Vec<String>,
    /// This is empty unless a schedule was requested.
    #[serde(skip)]
    pub schedule: Vec<Start>,
}

/// One row of a schedule. A task that was dropped has no time and no node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Start {
    pub job: String,
    pub time: Option<Timestamp>,
    pub node: Option<Name>,
    pub gpus: Vec<usize>,
}

/// The statistics of a queue and all the queues below it, summed over the pools.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct QueueReport {
    pub path: QueuePath,
    pub jobs: u64,
    /// The task counts at the end of the simulation.
    pub tasks: Tasks,
    /// This is `None` if the queue never had a task.
    pub waiting: Option<Waiting>,
    /// The mean usage over the whole simulation.
    pub usage: Resources,
    /// The mean fair share over the whole simulation.
    pub share: Resources,
    /// How long at least one of the queue's own starvation clocks was running.
    #[serde(rename = "short_s", serialize_with = "seconds")]
    pub short: Duration,
    /// The part of `short` in which a clock had fired.
    #[serde(rename = "starved_s", serialize_with = "seconds")]
    pub starved: Duration,
    /// How many of the queue's attempts were preempted.
    pub preemptions: u64,
    /// The CPU time of the preempted attempts.
    #[serde(rename = "lost_cpu_s", serialize_with = "seconds")]
    pub lost_cpu: Duration,
    /// How often a reserved start of one of the queue's jobs slipped.
    pub slips: u64,
    /// The past usage at the end, as a fraction of each pool in which there is any.
    pub past_usage: BTreeMap<Name, f64>,
    /// The parent's `usage_half_life` at the end. With `None`, past usage only breaks ties.
    #[serde(skip)]
    pub half_life: Option<Duration>,
    /// The users of a leaf who have the most past usage at the end.
    pub users: Vec<UserUsageView>,
    /// Whether past usage counts in the order of those users.
    #[serde(skip)]
    pub orders_users_by_past_usage: bool,
    pub budgets: Vec<BudgetReport>,
    /// This is empty unless a resource was traced.
    #[serde(skip)]
    pub history: Vec<Stretch>,
    /// The past usage at some times, as an amount of the traced resource. It is known only while it counts in the order.
    #[serde(skip)]
    pub past_usage_history: Vec<(Duration, f64)>,
}

/// What was spent against one amount of a budget.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BudgetReport {
    /// With a user, the budget is the queue's `user_budget`.
    pub user: Option<Name>,
    pub unit: BudgetUnit,
    pub limit: f64,
    pub period: BudgetPeriod,
    /// The periods in which anything was spent.
    pub periods: Vec<Spending>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spending {
    pub spent: f64,
    /// When the period ends.
    #[serde(rename = "renews_s", serialize_with = "seconds")]
    pub renews: Duration,
}

/// As [`TaskCounts`], but wide enough for a million jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Tasks {
    pub waiting: u64,
    pub running: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub cancelled: u64,
}

impl Tasks {
    pub fn total(&self) -> u64 {
        self.waiting + self.running + self.succeeded + self.failed + self.cancelled
    }

    pub(crate) fn add(&mut self, counts: TaskCounts) {
        self.waiting += u64::from(counts.waiting);
        self.running += u64::from(counts.running);
        self.succeeded += u64::from(counts.succeeded);
        self.failed += u64::from(counts.failed);
        self.cancelled += u64::from(counts.cancelled);
    }
}

/// Statistics of the waits for a start. A wait that a cancellation or the end of the simulation cut short
/// counts up to that moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Waiting {
    pub count: u64,
    #[serde(rename = "mean_s", serialize_with = "seconds")]
    pub mean: Duration,
    #[serde(rename = "p95_s", serialize_with = "seconds")]
    pub p95: Duration,
    #[serde(rename = "longest_s", serialize_with = "seconds")]
    pub longest: Duration,
}

/// A span of a queue's history, with its mean amounts of the traced resource in the smallest unit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    pub from: Duration,
    pub to: Duration,
    pub usage: f64,
    pub share: f64,
    /// How many attempts were preempted at the start of the stretch.
    pub preemptions: u64,
}

pub(crate) fn seconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    // Converting from whole milliseconds makes 1.1 s print exactly as 1.1.
    serializer.serialize_f64(duration.as_millis() as f64 / 1e3)
}

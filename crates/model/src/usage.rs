//! Reports of resource usage over time.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use crate::text::string_enum;
use crate::{Labels, Name, QueuePath, Timestamp};

string_enum! {
    /// What a usage report can be grouped by.
    Dimension {
        Queue = "queue",
        User = "user",
        Pool = "pool",
    }
}

/// What a usage report covers. The usage must match every filter that is set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsageQuery {
    pub since: Timestamp,
    /// None means now.
    pub until: Option<Timestamp>,
    pub by: Vec<Dimension>,
    /// The keys of the labels to group by, besides `by`.
    pub by_labels: Vec<String>,
    pub user: Option<String>,
    /// Matches this queue and the queues below it.
    pub queue: Option<QueuePath>,
    pub pool: Option<String>,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct UsageReport {
    /// The time at which the report really starts. Records are kept by the minute for an hour, by the hour
    /// for two days, and by the day after that.
    pub since: Timestamp,
    pub until: Timestamp,
    pub rows: Vec<UsageRow>,
}

/// Requested resources, multiplied by the time for which they were allocated. A field that the report is not
/// grouped by is null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct UsageRow {
    pub queue: Option<QueuePath>,
    pub user: Option<Name>,
    pub pool: Option<Name>,
    /// The values of the labels that the report is grouped by. A label that the jobs lack is left out.
    pub labels: Labels,
    pub cpu_hours: f64,
    pub memory_gib_hours: f64,
    pub gpu_hours: f64,
    /// The hours of each named resource.
    pub other_hours: BTreeMap<String, f64>,
    /// The node hours used in the pool, multiplied by the pool's `cost`.
    pub cost: f64,
}

//! Queries of the job history and the audit log, and the audit log's entries.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{JobId, Name, Timestamp};

/// A span of time that includes its start and not its end. A missing bound is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Period {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl Period {
    pub fn contains(&self, time: Timestamp) -> bool {
        self.overlaps(time, time)
    }

    /// Whether the period has any time from `first` to `last`, both included.
    pub fn overlaps(&self, first: Timestamp, last: Timestamp) -> bool {
        self.since.is_none_or(|since| since <= last) && self.until.is_none_or(|until| first < until)
    }
}

/// One thing that a user or an admin did. This type is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub at: Timestamp,
    pub user: Name,
    /// The kind of the event, such as `token_created`.
    pub action: Name,
    pub job: Option<JobId>,
    /// What else the action applied to, such as a `token` or a `node`.
    pub details: BTreeMap<Name, String>,
}

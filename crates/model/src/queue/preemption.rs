//! When a queue may preempt, and how its own tasks are preempted.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::serialize_as_text;
use crate::{Invalid, Threshold, Timestamp, Weight, format_duration, parse_duration};

/// A duration, or `never`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Timeout(pub Option<Duration>);

impl Timeout {
    pub const NEVER: Self = Self(None);

    /// When a clock that started at `since` fires.
    pub fn after(self, since: Timestamp) -> Option<Timestamp> {
        self.0.map(|timeout| since + timeout)
    }
}

impl FromStr for Timeout {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.trim().eq_ignore_ascii_case("never") {
            return Ok(Self::NEVER);
        }
        parse_duration(text).map(|duration| Self(Some(duration)))
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map_or("never".into(), format_duration))
    }
}

serialize_as_text!(Timeout);

/// The preemption settings in effect, after inheritance. Values are written as in a queue file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PreemptionSettings {
    pub guarantee_timeout: Timeout,
    pub fair_share_timeout: Timeout,
    pub fair_share_threshold: Threshold,
    /// The time from SIGTERM to SIGKILL when a task of this queue is preempted.
    #[serde(serialize_with = "crate::time::serialize_duration")]
    #[schemars(with = "String")]
    pub grace: Duration,
    pub preemptable: bool,
    pub within_queue: bool,
    pub within_queue_timeout: Timeout,
    /// Whether a preemption by this queue, or of its tasks, is only recorded and not carried out.
    pub observe_only: bool,
}

impl Default for PreemptionSettings {
    fn default() -> Self {
        let half_a_minute = Timeout(Some(Duration::from_secs(30)));
        Self {
            guarantee_timeout: half_a_minute,
            fair_share_timeout: Timeout::NEVER,
            fair_share_threshold: Threshold(Weight(Weight::ONE.0 / 2)),
            grace: Duration::from_secs(15),
            preemptable: true,
            within_queue: false,
            within_queue_timeout: half_a_minute,
            observe_only: false,
        }
    }
}

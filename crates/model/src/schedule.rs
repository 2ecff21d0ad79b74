//! Schedules, which submit a job repeatedly, as cron does.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::string_enum;
use crate::{Invalid, JobId, Name, Timestamp, check_identifier, check_text};

/// The label that names a run's schedule.
pub const SCHEDULE: &str = "schedule";

string_enum! {
    /// What a schedule does when it fires while its previous run is unfinished.
    #[derive(Deserialize)]
    Overlap {
        Allow = "allow",
        Skip = "skip",
        /// The new run waits for the previous run to finish.
        Wait = "wait",
        /// The previous run is cancelled, and the new run starts when it has stopped.
        Replace = "replace",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Recurrence {
    /// The schedule's name, which is unique among its owner's schedules.
    pub name: Name,
    pub cron: Name,
    pub time_zone: Name,
    pub overlap: Overlap,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct ScheduleView {
    #[serde(flatten)]
    pub recurrence: Recurrence,
    pub user: Name,
    /// When the schedule fires next, or null if its expression matches no later time.
    pub next: Option<Timestamp>,
    pub runs: u64,
    pub skipped: u64,
    pub last_job: Option<JobId>,
    /// Why the schedule made no job when it last fired.
    pub trouble: Option<String>,
}

impl Recurrence {
    pub fn check(&self) -> Result<(), Invalid> {
        check_identifier("the schedule's name", &self.name)?;
        check_text("the cron expression", &self.cron).and(check_text("the time zone", &self.time_zone))
    }
}

//! What a job or a group waits for.

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::Progress;

/// A dependency on another job, or on another group of the same job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependency<T> {
    pub on: T,
    pub condition: Condition,
}

/// It is displayed as a verb, as in "waits for job 7 to succeed".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
pub enum Condition {
    #[display("succeed")]
    Succeeded,
    /// A cancelled job or group has not failed.
    #[display("fail")]
    Failed,
    #[display("end")]
    Ended,
}

impl Condition {
    /// Each condition with its key in a job file.
    pub const KEYS: [(&str, Self); 3] =
        [("after", Self::Succeeded), ("after_failure", Self::Failed), ("after_any", Self::Ended)];

    /// Returns `None` until the job or group has finished.
    pub fn is_met_by(self, progress: Progress) -> Option<bool> {
        progress.is_finished().then_some(match self {
            Self::Succeeded => progress == Progress::Succeeded,
            Self::Failed => progress == Progress::Failed,
            Self::Ended => true,
        })
    }
}

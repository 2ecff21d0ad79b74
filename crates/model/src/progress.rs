//! The states of jobs and tasks, and counts of tasks by state.

use schemars::JsonSchema;
use serde::Serialize;

use crate::text::string_enum;

string_enum! {
    /// The state of a job or a task.
    #[derive(serde::Deserialize)]
    Progress {
        Waiting = "waiting",
        Running = "running",
        Succeeded = "succeeded",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

impl Progress {
    pub fn is_finished(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct TaskCounts {
    pub waiting: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub cancelled: u32,
}

impl TaskCounts {
    pub fn finished(&self) -> u32 {
        self.succeeded + self.failed + self.cancelled
    }

    pub fn progress(&self) -> Progress {
        match self {
            Self { running: 1.., .. } => Progress::Running,
            Self { waiting: 1.., .. } => Progress::Waiting,
            Self { cancelled: 1.., .. } => Progress::Cancelled,
            Self { failed: 1.., .. } => Progress::Failed,
            _ => Progress::Succeeded,
        }
    }

    pub fn total(&self) -> u32 {
        self.waiting + self.running + self.finished()
    }
}

impl std::iter::Sum for TaskCounts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |a, b| Self {
            waiting: a.waiting + b.waiting,
            running: a.running + b.running,
            succeeded: a.succeeded + b.succeeded,
            failed: a.failed + b.failed,
            cancelled: a.cancelled + b.cancelled,
        })
    }
}

//! Why a reserved start was not kept.

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::Facts;
use crate::{JobId, Name, QueuePath};

/// This type is stored. Its text is the clause that follows "because".
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
pub enum SlipCause {
    #[display("node {_0} was lost, drained or taken out of service")]
    NodeUnavailable(Name),
    #[display("node {_0} has changed, or the job may no longer use it")]
    NodeChanged(Name),
    #[display("job {_0} has a higher priority")]
    Priority(JobId),
    #[display("job {_0} of the same user goes first, having a shorter time limit for its age")]
    Shorter(JobId),
    #[display("job {_0} is within its queue's guarantee")]
    Guarantee(JobId),
    #[display("job {_0} is in a starved queue")]
    Starvation(JobId),
    /// This may name the job itself, which then waits for its victims.
    #[display("job {_0} took the resources by preemption")]
    Preemption(JobId),
    #[display("job {_0} is taking longer to end than its time limit allows for")]
    Overrun(JobId),
    #[display("a cap of {_0} no longer allows it by then")]
    Cap(QueuePath),
    #[display("a budget no longer allows it")]
    Budget,
    #[display("the job was held or updated, or may no longer use that pool")]
    Withdrawn,
}

impl SlipCause {
    pub(super) fn facts(self) -> Facts {
        let none = Facts::default();
        match self {
            Self::NodeUnavailable(node) | Self::NodeChanged(node) => Facts { node: Some(node), ..none },
            Self::Priority(job)
            | Self::Shorter(job)
            | Self::Guarantee(job)
            | Self::Starvation(job)
            | Self::Preemption(job)
            | Self::Overrun(job) => Facts { job: Some(job), ..none },
            Self::Cap(queue) => Facts { queue: Some(queue), ..none },
            Self::Budget | Self::Withdrawn => none,
        }
    }
}

//! Nominations, which keep resources for a task that has preempted others.

use allot_model::format::Since;
use allot_model::{JobId, NominationId, Resources, Rule};
use serde::{Deserialize, Serialize};

use crate::metering::Spend;

/// Counts the times that something has arrived or ended. The end of a preemption's victim does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation(pub(crate) u64);

/// The right by which a task preempted others. Until the end of `generation`, the resulting attempt can be
/// preempted only by a stronger rule. This guarantees that preemption comes to an end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub rule: Rule,
    pub generation: Generation,
}

impl Claim {
    pub fn protects_in(&self, generation: Generation) -> bool {
        generation <= self.generation
    }

    /// Extends the protection for a task that has been preempted `count` times after winning a claim.
    ///
    /// Queues can preempt each other in a circle, each with a valid claim. In a busy cluster, generations
    /// pass too quickly for one generation of protection to stop that. So each time the task loses again, its
    /// protection lasts four times as many generations.
    pub(crate) fn after_lost_claims(self, count: u32) -> Self {
        let generations = 4u64.saturating_pow(count.saturating_sub(1));
        Self { generation: Generation(self.generation.0.saturating_add(generations - 1)), ..self }
    }
}

/// Resources on a node that a claim has won for one waiting task of a group. They are kept for it while its
/// victims stop.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nomination {
    pub id: NominationId,
    pub job: JobId,
    pub group: u32,
    pub request: Resources,
    /// A mask of the GPUs that the task will get.
    pub devices: u64,
    pub claim: Claim,
    /// Whether the task also needs what other nominations' victims leave over.
    pub(crate) uses_leftovers: bool,
    /// What the task may use of its budgets. It is set aside now, so that the task is sure to start.
    #[serde(with = "Since::<2>")]
    pub(crate) committed: Spend,
    /// The number of its victims that are still live, on any node.
    #[serde(skip)]
    pub victims: u32,
    /// What those victims use on the nominated node.
    #[serde(skip)]
    pub(crate) covered: Resources,
}

impl Nomination {
    /// The idle resources that must be kept for the task now, because its own victims will not free them.
    pub fn need(&self) -> Resources {
        self.request.minus(&self.covered)
    }
}

//! Room that is kept for a waiting task.

use allot_model::{JobId, NodeId, NominationId, Resources, Rule};
use serde::{Deserialize, Serialize};

/// How many times something has arrived or ended. A victim's end does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation(pub(crate) u64);

/// Until the end of its `era`, the attempt that a claim started yields only to a stronger rule. That is why preemption ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub rule: Rule,
    pub generation: Generation,
}

impl Claim {
    pub fn protects_in(&self, era: Generation) -> bool {
        era <= self.generation
    }

    /// For a task that has so many times lost room that it had claimed. Lawful claims can go round in a
    /// circle, and in a busy cluster an era is too short to stop that; each lap now lasts four times longer.
    pub(crate) fn after_disputes(self, disputes: u32) -> Self {
        let eras = 4u64.saturating_pow(disputes.saturating_sub(1));
        Self { generation: Generation(self.generation.0.saturating_add(eras - 1)), ..self }
    }
}

/// The task or gang that was first in turn in a pool, and found no room. Others leave it these nodes as they empty.
///
/// It binds only the policy. It is here so that it outlasts a leader, and so that any server can explain it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation {
    pub job: JobId,
    pub group: u32,
    pub nodes: Vec<NodeId>,
}

/// Room that a claim has won for one waiting task of a group, kept until the victims are gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nomination {
    pub id: NominationId,
    pub job: JobId,
    pub group: u32,
    pub request: Resources,
    /// The GPUs that it will have.
    pub devices: u64,
    pub claim: Claim,
    /// It also counts on what the victims of other holds leave over.
    pub(crate) leans: bool,
    /// Those that are still live, on any node.
    #[serde(skip)]
    pub victims: u32,
    /// What they use on the hold's own node.
    #[serde(skip)]
    pub(crate) covered: Resources,
}

impl Nomination {
    /// The idle room that must be kept for it now, since no victim of its own will bring it.
    pub fn need(&self) -> Resources {
        self.request.minus(&self.covered)
    }
}

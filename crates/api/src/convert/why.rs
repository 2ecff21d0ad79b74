//! Reasons for waiting, and records of preemption.

use allot_model::{
    Explanation, Facts, Grounds, GroupSpec, Invalid, Preempted, ReasonView, Rehearsal, Rule, Side, Start,
};

use super::field::{Field, messages};
use super::{millis, same_variants};
use crate::proto;

same_variants!(
    Rule,
    proto::preemption::Rule,
    "rule",
    [Guarantee, FairShare, Priority, BetweenUsers, BetweenJobs]
);

same_variants!(Start, proto::rehearsal::Start, "start", [Now, Later, Never]);

messages! {
    Explanation as proto::Explanation { job, reasons, preemptions };
    Side as proto::preemption::Side { name, usage, share, priority };
    ReasonView as proto::Reason { kind, message, remedy, group, pool }
        flatten facts: Facts { queue, user, job, node, count, request, usage, limit, at };
    Preempted as proto::Preemption { time, job, group, index, attempt, node, queue, ran_ms, by_job, by_user, observed }
        flatten grounds: Grounds { rule, victim, claimant };
}

/// The message's `groups` are left empty.
impl From<Rehearsal> for proto::Rehearsal {
    fn from(Rehearsal { queue, starts, tasks_now, reasons, warnings }: Rehearsal) -> Self {
        Self {
            queue: queue.to_string(),
            starts: Field::encode(starts),
            tasks_now,
            reasons: Field::encode(reasons),
            warnings,
            groups: Vec::new(),
        }
    }
}

impl TryFrom<proto::Rehearsal> for Rehearsal {
    type Error = Invalid;

    fn try_from(wire: proto::Rehearsal) -> Result<Self, Invalid> {
        Ok(Self {
            queue: wire.queue.parse()?,
            starts: Field::decode(wire.starts, "starts")?,
            tasks_now: wire.tasks_now,
            reasons: Field::decode(wire.reasons, "reasons")?,
            warnings: wire.warnings,
        })
    }
}

impl From<&GroupSpec> for proto::rehearsal::Group {
    fn from(group: &GroupSpec) -> Self {
        Self { request: Some((&group.request).into()), time_limit_ms: group.time_limit.map(millis) }
    }
}

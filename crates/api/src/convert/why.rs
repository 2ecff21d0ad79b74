//! Reasons for waiting, and records of preemption.

use allot_model::{Explanation, Facts, Grounds, Preempted, ReasonView, Rehearsal, Rule, Side, Start};

use super::field::messages;
use super::same_variants;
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
    Rehearsal as proto::Rehearsal { queue, starts, tasks_now, reasons, warnings };
    Side as proto::preemption::Side { name, usage, share, priority };
    ReasonView as proto::Reason { kind, message, remedy, group, pool }
        flatten facts: Facts { queue, user, job, node, count, request, usage, limit, at };
    Preempted as proto::Preemption { time, job, group, index, attempt, node, queue, ran_ms, by_job, by_user, observed }
        flatten grounds: Grounds { rule, victim, claimant };
}

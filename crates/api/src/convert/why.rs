//! Reasons for waiting, and records of preemption.

use allot_model::{
    Explanation, Facts, Grounds, Invalid, JobId, Preempted, ReasonView, Rehearsal, Rule, Side, Start,
    Timestamp,
};

use super::field::messages;
use super::{required, same_variants};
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
}

impl From<ReasonView> for proto::Reason {
    fn from(ReasonView { kind, message, remedy, group, pool, facts }: ReasonView) -> Self {
        Self {
            kind,
            message,
            remedy,
            group: group.as_deref().map(Into::into),
            pool: pool.as_deref().map(Into::into),
            queue: facts.queue.map(|queue| queue.to_string()),
            user: facts.user.as_deref().map(Into::into),
            job: facts.job.map(|job| job.0),
            node: facts.node.as_deref().map(Into::into),
            count: facts.count,
            request: facts.request.as_ref().map(Into::into),
            usage: facts.usage.as_ref().map(Into::into),
            limit: facts.limit.as_ref().map(Into::into),
            at: facts.at.map(|time| time.0),
        }
    }
}

impl TryFrom<proto::Reason> for ReasonView {
    type Error = Invalid;

    fn try_from(reason: proto::Reason) -> Result<Self, Invalid> {
        let facts = Facts {
            queue: reason.queue.map(|queue| queue.parse()).transpose()?,
            user: reason.user.map(Into::into),
            job: reason.job.map(JobId),
            node: reason.node.map(Into::into),
            count: reason.count,
            request: reason.request.map(TryInto::try_into).transpose()?,
            usage: reason.usage.map(TryInto::try_into).transpose()?,
            limit: reason.limit.map(TryInto::try_into).transpose()?,
            at: reason.at.map(Timestamp),
        };
        let group = reason.group.map(Into::into);
        let pool = reason.pool.map(Into::into);
        Ok(Self { kind: reason.kind, message: reason.message, remedy: reason.remedy, group, pool, facts })
    }
}

impl From<Preempted> for proto::Preemption {
    fn from(record: Preempted) -> Self {
        Self {
            time: record.time.0,
            job: record.job.0,
            group: record.group.to_string(),
            index: record.index,
            attempt: record.attempt,
            node: record.node.to_string(),
            by_job: record.by_job.0,
            queue: record.queue.to_string(),
            ran_ms: record.ran_ms,
            by_user: record.by_user.to_string(),
            rule: proto::preemption::Rule::from(record.grounds.rule).into(),
            victim: Some(record.grounds.victim.into()),
            claimant: Some(record.grounds.claimant.into()),
            observed: record.observed,
        }
    }
}

impl TryFrom<proto::Preemption> for Preempted {
    type Error = Invalid;

    fn try_from(record: proto::Preemption) -> Result<Self, Invalid> {
        Ok(Self {
            grounds: Grounds {
                rule: record.rule().try_into()?,
                victim: required(record.victim, "victim")?,
                claimant: required(record.claimant, "claimant")?,
            },
            time: Timestamp(record.time),
            job: JobId(record.job),
            group: record.group.into(),
            index: record.index,
            attempt: record.attempt,
            node: record.node.into(),
            by_job: JobId(record.by_job),
            queue: record.queue.parse()?,
            ran_ms: record.ran_ms,
            by_user: record.by_user.into(),
            observed: record.observed,
        })
    }
}

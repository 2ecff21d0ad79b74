//! Reasons for waiting, and records of preemption.

use allot_model::{
    Explanation, Facts, Grounds, Invalid, JobId, Preempted, ReasonView, Rehearsal, Rule, Side, Start,
    Timestamp,
};

use super::{all, required, same_variants};
use crate::proto;

same_variants!(
    Rule,
    proto::preemption::Rule,
    "rule",
    [Guarantee, FairShare, Priority, BetweenUsers, BetweenJobs]
);

impl From<Explanation> for proto::Explanation {
    fn from(Explanation { job, reasons, preemptions }: Explanation) -> Self {
        Self {
            job: Some(job.into()),
            reasons: reasons.into_iter().map(Into::into).collect(),
            preemptions: preemptions.into_iter().map(Into::into).collect(),
        }
    }
}

impl TryFrom<proto::Explanation> for Explanation {
    type Error = Invalid;

    fn try_from(
        proto::Explanation { job, reasons, preemptions }: proto::Explanation,
    ) -> Result<Self, Invalid> {
        Ok(Self { job: required(job, "job")?, reasons: all(reasons)?, preemptions: all(preemptions)? })
    }
}

same_variants!(Start, proto::rehearsal::Start, "start", [Now, Later, Never]);

impl From<Rehearsal> for proto::Rehearsal {
    fn from(Rehearsal { queue, starts, tasks_now, reasons, warnings }: Rehearsal) -> Self {
        let starts = proto::rehearsal::Start::from(starts).into();
        let reasons = reasons.into_iter().map(Into::into).collect();
        Self { queue: queue.to_string(), starts, tasks_now, reasons, warnings }
    }
}

impl TryFrom<proto::Rehearsal> for Rehearsal {
    type Error = Invalid;

    fn try_from(wire: proto::Rehearsal) -> Result<Self, Invalid> {
        let queue = wire.queue.parse()?;
        let starts = wire.starts().try_into()?;
        Ok(Self {
            queue,
            starts,
            tasks_now: wire.tasks_now,
            reasons: all(wire.reasons)?,
            warnings: wire.warnings,
        })
    }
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
        let side = |side: Side| proto::preemption::Side {
            name: side.name.to_string(),
            usage: Some((&side.usage).into()),
            share: Some((&side.share).into()),
            priority: side.priority,
        };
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
            victim: Some(side(record.grounds.victim)),
            claimant: Some(side(record.grounds.claimant)),
            observed: record.observed,
        }
    }
}

impl TryFrom<proto::preemption::Side> for Side {
    type Error = Invalid;

    fn try_from(side: proto::preemption::Side) -> Result<Self, Invalid> {
        let usage = required(side.usage, "usage")?;
        let share = required(side.share, "share")?;
        Ok(Self { name: side.name.into(), usage, share, priority: side.priority })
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

use allot_model::{Invalid, JobId, Overlap, Recurrence, ScheduleView, Timestamp};

use super::{required, same_variants};
use crate::proto;

same_variants!(Overlap, proto::recurrence::Overlap, "rule for overlap", [Allow, Skip, Wait, Replace]);

impl From<&Recurrence> for proto::Recurrence {
    fn from(Recurrence { name, cron, time_zone, overlap }: &Recurrence) -> Self {
        let overlap = proto::recurrence::Overlap::from(*overlap).into();
        Self { name: name.to_string(), cron: cron.to_string(), time_zone: time_zone.to_string(), overlap }
    }
}

impl TryFrom<proto::Recurrence> for Recurrence {
    type Error = Invalid;

    fn try_from(wire: proto::Recurrence) -> Result<Self, Invalid> {
        let own = Self {
            overlap: wire.overlap().try_into()?,
            name: wire.name.into(),
            cron: wire.cron.into(),
            time_zone: wire.time_zone.into(),
        };
        own.check().map(|()| own)
    }
}

impl From<ScheduleView> for proto::Schedule {
    fn from(ScheduleView { recurrence, user, next, runs, skipped, last_job, trouble }: ScheduleView) -> Self {
        let next = next.map(|time| time.0);
        let last_job = last_job.map(|job| job.0);
        Self {
            recurrence: Some((&recurrence).into()),
            user: user.to_string(),
            next,
            runs,
            skipped,
            last_job,
            trouble,
        }
    }
}

impl TryFrom<proto::Schedule> for ScheduleView {
    type Error = Invalid;

    fn try_from(
        proto::Schedule { recurrence, user, next, runs, skipped, last_job, trouble }: proto::Schedule,
    ) -> Result<Self, Invalid> {
        let next = next.map(Timestamp);
        let last_job = last_job.map(JobId);
        Ok(Self {
            recurrence: required(recurrence, "recurrence")?,
            user: user.into(),
            next,
            runs,
            skipped,
            last_job,
            trouble,
        })
    }
}

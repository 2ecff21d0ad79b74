//! Calls about recurring jobs.

use allot_model::{JobSpec, Recurrence, ScheduleView, Timestamp};

use super::failover::{Kind, call};
use super::{Client, Pages, Result, decode_all, request_id};
use crate::proto;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scheduled {
    pub first: Timestamp,
    pub warnings: Vec<String>,
}

impl Client {
    /// Creates or replaces the caller's schedule of that name.
    pub async fn set_schedule(&self, recurrence: &Recurrence, spec: &JobSpec) -> Result<Scheduled> {
        self.check_job_version(spec).await?;
        let request = proto::SetScheduleRequest {
            request_id: request_id(),
            recurrence: Some(recurrence.into()),
            spec: Some(spec.into()),
        };
        let reply = call!(self, Kind::Change, set_schedule, request).await?;
        Ok(Scheduled { first: Timestamp(reply.first), warnings: reply.warnings })
    }

    /// Lists every user's schedules, by user and name.
    pub fn schedules(&self) -> Pages<ScheduleView> {
        Pages::new(self, String::new(), |client, from| async move {
            let reply =
                call!(client, Kind::Read, list_schedules, proto::ListSchedulesRequest { from }).await?;
            Ok((decode_all(reply.schedules)?, reply.next))
        })
    }

    /// Removes one of the caller's schedules. An admin may name another `user`. Jobs that the schedule has
    /// already submitted keep running.
    pub async fn remove_schedule(&self, name: &str, user: Option<&str>) -> Result<()> {
        let request = proto::RemoveScheduleRequest {
            request_id: request_id(),
            name: name.into(),
            user: user.map(Into::into),
        };
        call!(self, Kind::Change, remove_schedule, request).await.map(drop)
    }
}

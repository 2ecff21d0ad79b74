//! Recurring jobs.

use std::sync::Arc;
use std::time::SystemTime;

use allot_api::{proto, required};
use allot_model::{JobSpec, Recurrence, check_identifier, check_principal};
use allot_state::{Change, Schedule};

use super::{PAGE, page};
use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::server::Server;

impl Server {
    pub(crate) async fn set_schedule(
        &self,
        caller: Caller,
        request: proto::SetScheduleRequest,
    ) -> Result<proto::SetScheduleResponse> {
        let recurrence: Recurrence = required(request.recurrence, "recurrence")?;
        let first = allot_scheduler::next_firing(&recurrence, SystemTime::now().into())?;
        let first = first.ok_or_else(|| {
            Error::invalid_argument(format!("{:?} names no time that is yet to come", recurrence.cron))
        })?;
        let mut spec = required::<JobSpec, _>(request.spec, "spec")?.with_leases_of(self.config.node_timeout);
        let mut warnings = Vec::from_iter(
            spec.key
                .take()
                .map(|key| format!("its runs do not get the key {key}, since two may be live at once")),
        );
        spec.groups.iter_mut().flat_map(|group| &mut group.launch).for_each(|launch| launch.attached = false);
        let spec = Arc::new(spec);
        let (job, state) = caller.try_out(spec.clone())?;
        warnings.extend(allot_policy::submission_warnings(&state, &job));
        drop(state);
        self.change(&caller, &request.request_id, Change::SetSchedule { recurrence, spec, first }).await?;
        Ok(proto::SetScheduleResponse { first: first.0, warnings })
    }

    pub(crate) async fn list_schedules(
        &self,
        caller: Caller,
        request: proto::ListSchedulesRequest,
    ) -> Result<proto::ListSchedulesResponse> {
        // A space comes before all that a name may hold.
        let place =
            |schedule: &Arc<Schedule>| format!("{} {}", schedule.owner.user, schedule.recurrence.name);
        let (schedules, next) =
            page(caller.state.schedules().all().skip_while(|schedule| place(schedule) < request.from), PAGE);
        Ok(proto::ListSchedulesResponse {
            schedules: schedules.iter().map(|schedule| schedule.view().into()).collect(),
            next: next.map(place),
        })
    }

    pub(crate) async fn remove_schedule(
        &self,
        caller: Caller,
        request: proto::RemoveScheduleRequest,
    ) -> Result<proto::RemoveScheduleResponse> {
        let user = request.user.map_or_else(|| caller.identity().user.clone(), Into::into);
        check_identifier("the schedule's name", &request.name).and(check_principal("user", &user))?;
        self.change(&caller, &request.request_id, Change::RemoveSchedule { user, name: request.name.into() })
            .await?;
        Ok(proto::RemoveScheduleResponse {})
    }
}

//! Recurring jobs, on cron schedules.

use std::sync::Arc;

use allot_model::{
    JobSpec, Name, Recurrence, RequestId, ScheduleView, Timestamp, check_identifier, check_principal,
};
use allot_state::{Change, Schedule};

use super::named_jobs::Named;
use super::{PAGE_SIZE, Page};
use crate::auth::Caller;
use crate::error::{Error, Result};

impl Caller {
    /// Creates or replaces the caller's schedule of that name. Returns its first firing, and any warnings.
    pub async fn set_schedule(
        &self,
        id: RequestId,
        recurrence: Recurrence,
        spec: JobSpec,
    ) -> Result<(Timestamp, Vec<String>)> {
        let Some(first) = allot_scheduler::next_firing(&recurrence, self.server().now())? else {
            let message = format!("{:?} names no time that is yet to come", recurrence.cron);
            return Err(Error::invalid_argument(message));
        };
        if spec.stdin().needs_client() {
            return Err(Error::invalid_argument("a schedule's runs can have no terminal or standard input"));
        }
        let (spec, mut warnings) = self.accept(spec).await?;
        let config = &self.server().config;
        let mut spec = spec.with_leases_of(config.node_timeout, config.pause_after);
        if let Some(key) = spec.key.take() {
            warnings.push(format!("its runs do not get the key {key}, since two may be live at once"));
        }
        spec.groups.iter_mut().flat_map(|group| &mut group.launch).for_each(|launch| launch.attached = false);
        let spec = Arc::new(spec);
        let (job, state) = self.with_in_memory(Named::Upstream(&spec)).await?.submit_to_copy(spec.clone())?;
        warnings.extend(allot_policy::submission_warnings(&state, &job));
        drop(state);
        let change = Change::SetSchedule { recurrence, spec: spec.clone(), first };
        self.commit_naming(id, Named::Upstream(&spec), change).await?;
        Ok((first, warnings))
    }

    pub fn list_schedules(&self, from: &str) -> Page<ScheduleView, String> {
        // A space sorts before every character that a name may have.
        let position =
            |schedule: &Arc<Schedule>| format!("{} {}", schedule.owner.user, schedule.recurrence.name);
        let schedules = self.state.schedules().all().skip_while(|schedule| *position(schedule) < *from);
        Page::of(schedules, PAGE_SIZE, |schedule| schedule.view(), position)
    }

    /// An admin may name another `user` whose schedule it is.
    pub async fn remove_schedule(&self, id: RequestId, name: Name, user: Option<Name>) -> Result<()> {
        let user = user.unwrap_or_else(|| self.identity().user.clone());
        check_identifier("the schedule's name", &name)?;
        check_principal("user", &user)?;
        self.commit(id, Change::RemoveSchedule { user, name }).await.map(drop)
    }
}

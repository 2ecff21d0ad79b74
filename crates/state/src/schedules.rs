//! Recurring jobs.

use std::sync::Arc;

use allot_model::{Identity, JobId, JobSpec, Name, Recurrence, ScheduleView, Timestamp};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    /// The id changes each time that the schedule is set, so a firing of an earlier definition is rejected.
    pub id: u64,
    pub owner: Identity,
    pub recurrence: Recurrence,
    pub spec: Arc<JobSpec>,
    /// The wall-clock time of the next firing.
    pub next: Option<Timestamp>,
    pub runs: u64,
    pub skipped: u64,
    pub last_job: Option<JobId>,
    /// The runs that the next run must not overlap, as of the last firing.
    pub(crate) unfinished: Vec<JobId>,
    /// Why the last firing submitted no job.
    pub last_skip: Option<SkipReason>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum SkipReason {
    #[error("job {0} was still unfinished")]
    Overlapped(JobId),
    #[error("its owner no longer has a valid token with the rights that it was set with")]
    OwnerGone,
    #[error(transparent)]
    Refused(crate::Rejection),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedules {
    pub(crate) last_id: u64,
    by_id: OrdMap<u64, Arc<Schedule>>,
    /// The id of each schedule, by user and name.
    #[serde(skip)]
    by_name: OrdMap<(Name, Name), u64>,
    #[serde(skip)]
    due: OrdSet<(Timestamp, u64)>,
}

impl Schedule {
    fn key(&self) -> (Name, Name) {
        (self.owner.user.clone(), self.recurrence.name.clone())
    }

    pub fn view(&self) -> ScheduleView {
        let Self { recurrence, next, runs, skipped, last_job, last_skip, owner, .. } = self.clone();
        let trouble = last_skip.map(|reason| reason.to_string());
        ScheduleView { recurrence, user: owner.user, next, runs, skipped, last_job, trouble }
    }
}

impl Schedules {
    pub fn get(&self, id: u64) -> Option<&Arc<Schedule>> {
        self.by_id.get(&id)
    }

    pub fn named(&self, user: &Name, name: &Name) -> Option<&Arc<Schedule>> {
        self.get(*self.by_name.get(&(user.clone(), name.clone()))?)
    }

    /// The schedules, in order of user and name.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Schedule>> {
        self.by_name.values().filter_map(|id| self.get(*id))
    }

    /// The schedules with their next firing times, soonest first.
    pub fn due(&self) -> impl Iterator<Item = (Timestamp, &Arc<Schedule>)> {
        self.due.iter().filter_map(|(time, id)| Some((*time, self.get(*id)?)))
    }

    pub(crate) fn insert(&mut self, schedule: Schedule) {
        self.by_name.insert(schedule.key(), schedule.id);
        self.due.extend(schedule.next.map(|time| (time, schedule.id)));
        self.by_id.insert(schedule.id, schedule.into());
    }

    pub(crate) fn remove(&mut self, id: u64) -> Option<Schedule> {
        let schedule = Arc::unwrap_or_clone(self.by_id.remove(&id)?);
        self.by_name.remove(&schedule.key());
        if let Some(time) = schedule.next {
            self.due.remove(&(time, id));
        }
        Some(schedule)
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        for (_, schedule) in std::mem::take(&mut self.by_id) {
            self.insert(Arc::unwrap_or_clone(schedule));
        }
    }
}

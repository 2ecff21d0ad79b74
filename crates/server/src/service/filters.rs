//! Refuses a filter that found nothing because it names something that does not exist. An empty answer to a
//! mistyped name would look like success.

use allot_model::{JobFilter, QueuePath, SCHEDULE};
use allot_state::{Job, Rejection};

use super::Page;
use crate::auth::Caller;
use crate::error::{Error, Result};

impl<T> Page<T, u64> {
    /// Whether this is the only page of an empty list, given where it was asked to start.
    pub(super) fn is_whole_and_empty(&self, from: u64) -> bool {
        from == 0 && self.items.is_empty() && self.next.is_none()
    }
}

impl Caller {
    pub(super) fn check_job_filter(&self, filter: &JobFilter) -> Result<()> {
        self.check_queue_exists(filter.queue.as_ref())?;
        self.check_user_exists(filter.user.as_deref())?;
        let Some(name) = filter.labels.get(SCHEDULE) else { return Ok(()) };
        let exists = self.state.schedules().all().any(|schedule| *schedule.recurrence.name == **name)
            || self.any_job(|job| job.spec.labels.get(SCHEDULE) == Some(name));
        if exists { Ok(()) } else { Err(Error::not_found(format!("there is no schedule {name}"))) }
    }

    pub(super) fn check_queue_exists(&self, queue: Option<&QueuePath>) -> Result<()> {
        let is_unknown = |path: &&QueuePath| {
            self.state.queues().at(path).is_none()
                && !self.any_job(|job| job.queue_path == **path || job.queue_path.is_below(path))
        };
        queue.filter(is_unknown).map_or(Ok(()), |path| Err(self.refuse(Rejection::NoSuchQueue(path.clone()))))
    }

    pub(super) fn check_user_exists(&self, user: Option<&str>) -> Result<()> {
        let is_unknown = |user: &&str| {
            self.state.tokens().named(&(*user).into()).next().is_none()
                && !self.any_job(|job| *job.user == **user)
        };
        user.filter(is_unknown)
            .map_or(Ok(()), |user| Err(Error::not_found(format!("there is no user {user}"))))
    }

    pub(super) fn check_pool_exists(&self, pool: Option<&str>) -> Result<()> {
        match pool.filter(|pool| self.list_pools().iter().all(|known| *known.name != **pool)) {
            Some(pool) => Err(Error::not_found(format!("there is no pool {pool}; `allot pools` lists them"))),
            None => Ok(()),
        }
    }

    fn any_job(&self, matches: impl Fn(&Job) -> bool) -> bool {
        self.state.jobs().all().values().any(|job| matches(job))
    }
}

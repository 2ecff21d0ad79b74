//! Refuses a filter that names something that does not exist. An empty answer to a mistyped name would look like
//! success.
//!
//! A queue, user or schedule that has been removed still exists for this purpose while one of its jobs is kept.

use allot_model::{JobFilter, Period, QueuePath, SCHEDULE};
use allot_state::{Job, Rejection};

use crate::archive::JobName;
use crate::auth::Caller;
use crate::error::{Error, Result};

impl Caller {
    /// Of the archived jobs, only those that finished in `period` need to be looked at.
    pub(super) async fn check_job_filter(&self, filter: &JobFilter, period: Period) -> Result<()> {
        self.check_queue_exists(filter.queue.as_ref(), period).await?;
        self.check_user_exists(filter.user.as_deref(), period).await?;
        let Some(name) = filter.labels.get(SCHEDULE) else { return Ok(()) };
        let exists = self.state.schedules().all().any(|schedule| *schedule.recurrence.name == **name)
            || self.any_in_memory(|job| job.spec.labels.get(SCHEDULE) == Some(name))
            || self.server().history_has(&self.state, JobName::Schedule(name), period).await?;
        if exists {
            return Ok(());
        }
        Err(Error::not_found(format!("there is no schedule {name}; `allot schedule ls` lists them")))
    }

    pub(super) async fn check_queue_exists(&self, queue: Option<&QueuePath>, period: Period) -> Result<()> {
        let Some(path) = queue else { return Ok(()) };
        let exists = self.state.queues().at(path).is_some()
            || self.any_in_memory(|job| job.queue_path == *path || job.queue_path.is_below(path))
            || self.server().history_has(&self.state, JobName::Queue(path.as_str()), period).await?;
        if exists { Ok(()) } else { Err(self.refuse(Rejection::NoSuchQueue(path.clone()))) }
    }

    pub(super) async fn check_user_exists(&self, user: Option<&str>, period: Period) -> Result<()> {
        let Some(user) = user else { return Ok(()) };
        let exists = self.is_known_user(user)
            || self.any_in_memory(|job| *job.user == *user)
            || self.server().history_has(&self.state, JobName::User(user), period).await?;
        if exists { Ok(()) } else { Err(Error::not_found(format!("there is no user {user}"))) }
    }

    pub(super) fn check_pool_exists(&self, pool: Option<&str>) -> Result<()> {
        match pool.filter(|pool| self.list_pools().iter().all(|known| *known.name != **pool)) {
            Some(pool) => Err(Error::not_found(format!("there is no pool {pool}; `allot pools` lists them"))),
            None => Ok(()),
        }
    }

    pub(super) fn is_known_user(&self, user: &str) -> bool {
        self.state.users().get(user).is_some() || self.state.tokens().named(&user.into()).next().is_some()
    }

    fn any_in_memory(&self, matches: impl Fn(&Job) -> bool) -> bool {
        self.state.jobs().all().values().any(|job| matches(job))
    }
}

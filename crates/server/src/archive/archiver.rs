//! The archiver runs on the leader. It moves records from memory to the blob store, and deletes what has expired.
//!
//! It keeps only what can be rebuilt from the state. A step that fails leaves the records in memory, and is tried
//! again.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use allot_model::Timestamp;
use allot_state::{Archiving, Command, Decision, Job, Reply, State, StoreSettings};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::backlog::Backlog;
use crate::error::Result;
use crate::server::Server;

const TICK: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const FLUSHES_AT_ONCE: usize = 16;
/// A job with more log than this gets a blob of its own, so that its owner can free the space by deleting it.
const PACKED_LOG_BYTES: u64 = 64 << 10;
/// The capacity follows the free disk space, so it is logged again only when it has changed by this fraction.
const CAPACITY_STEP: u64 = 50;

pub async fn archive_while_leading(server: Arc<Server>) {
    let mut backlog = Backlog::default();
    loop {
        let state = server.state();
        let mut outcome = Ok(false);
        if state.version() >= 2 && server.replica.leadership().borrow().leader_period.is_some() {
            backlog.follow(&state);
            server.archive.is_far_behind.store(backlog.is_far_behind(&state), Ordering::Relaxed);
            outcome = server.archive_once(&state, &backlog).await;
        } else {
            backlog = Backlog::default();
        }
        set_gauges(&state);
        drop(state);
        match outcome {
            Ok(true) => {}
            Ok(false) => tokio::time::sleep(TICK).await,
            Err(error) => {
                tracing::warn!("cannot move records to the blob store, so they stay in memory: {error}");
                metrics::counter!("allot_history_failures_total").increment(1);
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
}

fn set_gauges(state: &State) {
    let Some(settings) = state.history().settings else { return };
    let is_over = state.blobs().by_user().values().any(|used| used.bytes > settings.user_quota);
    let users = if is_over { state.user_storage() } else { Vec::new() };
    let over_quota = users.iter().filter(|user| user.quota.is_some_and(|quota| user.used > quota));
    metrics::gauge!("allot_store_capacity_bytes").set(settings.capacity as f64);
    metrics::gauge!("allot_store_used_bytes").set(state.blobs().kept().bytes as f64);
    metrics::gauge!("allot_store_nearly_full").set(u8::from(state.is_store_nearly_full()));
    metrics::gauge!("allot_users_over_quota").set(over_quota.count() as f64);
    metrics::gauge!("allot_history_jobs").set(state.history().job_count() as f64);
}

impl Server {
    /// Logs this server's settings for the blob store, if the state has others.
    pub async fn log_store_settings(&self, state: &State) -> Result<()> {
        let logged = state.history().settings;
        let actual = self.store_capacity();
        let is_close = |capacity: &u64| {
            actual != self.config.cache_limit && capacity.abs_diff(actual) <= actual / CAPACITY_STEP
        };
        let capacity = logged.map(|settings| settings.capacity).filter(is_close).unwrap_or(actual);
        let user_quota = self.config.user_quota.of(capacity);
        let settings = StoreSettings { keep_results_for: self.config.keep_results_for, capacity, user_quota };
        // The first settings give a date to the jobs that finished without one, as under release 0.1. Those keep
        // their results for the whole time from now on, and for no less long than `keep_jobs_for` promised.
        if let Some((oldest, _)) = state.jobs().finished().iter().next().filter(|_| logged.is_none()) {
            let from_now = self.now().since(*oldest) + settings.keep_results_for;
            let keep_results_for = from_now.max(self.config.keep_jobs_for);
            self.commit(&Command::Configure(StoreSettings { keep_results_for, ..settings })).await?;
        }
        if logged != Some(settings) {
            self.commit(&Command::Configure(settings)).await?;
        }
        Ok(())
    }

    /// Returns whether anything was done, in which case there may be more to do.
    async fn archive_once(self: &Arc<Self>, state: &State, backlog: &Backlog) -> Result<bool> {
        self.log_store_settings(state).await?;
        if state.history().settings.is_none() {
            return Ok(false);
        }
        // Expiry comes first, since it may free the space that the other steps need.
        let mut is_busy = self.decide(state, self.expiry(state)).await?;
        let heavy = Vec::from_iter(backlog.heavy_jobs().take(FLUSHES_AT_ONCE).cloned());
        let flushed = self.flush_each(state, heavy, |job| job.attempts.weight() > job.results.logs.weight());
        // One step's failure must not keep the others from running.
        let (jobs, audit, usage) = tokio::join!(
            async { [flushed.await, self.archive_jobs(state, backlog).await] },
            async { self.decide(state, self.flush_audit(state).await?).await },
            async { self.decide(state, self.flush_usage(state).await?).await },
        );
        for outcome in jobs.into_iter().chain([audit, usage]) {
            is_busy |= outcome?;
        }
        Ok(is_busy)
    }

    fn expiry(&self, state: &State) -> Option<Archiving> {
        let results = self.deletion_time();
        let records = Timestamp(results.0.saturating_sub(allot_api::millis(self.config.keep_history_for)));
        state.history().has_expired(results, records).then_some(Archiving::Expire { results, records })
    }

    async fn archive_jobs(self: &Arc<Self>, state: &State, backlog: &Backlog) -> Result<bool> {
        let now = self.deletion_time();
        let jobs = backlog.jobs_to_archive(state, self.config.keep_jobs_for, now);
        let has_much_log = |job: &&Arc<Job>| {
            let bytes: u64 = job.results.logs.recent().map(|part| part.len()).sum();
            bytes > PACKED_LOG_BYTES && !job.results.has_expired(now)
        };
        let unpackable = Vec::from_iter(jobs.iter().filter(has_much_log).cloned());
        if !unpackable.is_empty() || jobs.is_empty() {
            return self.flush_each(state, unpackable, |_| false).await;
        }
        self.decide(state, Some(self.write_segment(state, jobs).await?)).await
    }

    /// Flushes each job's attempt records if `records` says so, and otherwise its log parts.
    async fn flush_each(
        self: &Arc<Self>,
        state: &State,
        jobs: Vec<Arc<Job>>,
        records: fn(&Job) -> bool,
    ) -> Result<bool> {
        let flush = |job: Arc<Job>| async move {
            let step = match records(&job) {
                true => self.flush_attempts(state.version(), &job).await?,
                false => self.flush_logs(state.version(), &job).await?,
            };
            self.decide(state, Some(step)).await
        };
        let flushes = stream::iter(jobs).map(flush).buffer_unordered(FLUSHES_AT_ONCE);
        Ok(flushes.try_collect::<Vec<bool>>().await?.contains(&true))
    }

    /// Returns whether the step took effect, once this server's state shows it.
    async fn decide(&self, state: &State, step: Option<Archiving>) -> Result<bool> {
        let Some(step) = step else { return Ok(false) };
        let decision = Decision::Archive(step.into());
        let reply = self.commit(&Command::Decide { leader_epoch: state.leader_epoch(), decision }).await?;
        self.fresh_state().await?;
        Ok(matches!(reply, Reply::Decided { stale } if stale.is_empty()))
    }
}

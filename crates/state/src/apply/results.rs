//! Records what attempts leave behind, and decides how long a job's results are kept.

use std::sync::Arc;
use std::time::Duration;

use allot_model::{AttemptId, Digest, End, JobId, JobSpec, Name, NodeId, Spent, TaskId};

use crate::{
    Attempt, AttemptLocation, AttemptRecord, BlobUse, Extent, Job, LogData, LogPart, Rejection, Results,
    State, StoreSettings, UploadedLog,
};

impl Job {
    /// The exit reason of an attempt that exited with 0, which depends on the outputs that it has saved.
    pub(super) fn check_outputs(&self, AttemptId { task, number }: AttemptId) -> End {
        let spec = &self.spec.groups[task.group as usize];
        let saved =
            self.groups[task.group as usize].outputs.get(&task.index).filter(|it| it.attempt == number);
        let Some(saved) = saved else {
            return if spec.outputs().is_empty() { End::Exited(0) } else { End::OutputsNotSaved };
        };
        let missing =
            spec.outputs().iter().zip(0..u64::BITS).filter(|(_, bit)| saved.missing >> bit & 1 == 1);
        match missing.filter(|(path, _)| !spec.optional_outputs.contains(path)).count() {
            0 => End::Exited(0),
            count => End::OutputMissing(count as u8),
        }
    }

    /// Whether the attempt runs or ran on this node.
    fn ran_on(&self, AttemptId { task, number }: AttemptId, on: NodeId) -> bool {
        match self.attempt_location(task.group, task.index, number) {
            Some(AttemptLocation::Live { attempt, node }) => (attempt, node) == (number, on),
            Some(AttemptLocation::Ended { outcome, .. }) => (outcome.attempt, outcome.node) == (number, on),
            _ => false,
        }
    }
}

impl State {
    /// The results of a job that is being submitted.
    pub(super) fn new_results(&mut self, spec: &JobSpec, user: &Name) -> Results {
        let mut results = Results::default();
        if self.version() >= 2 {
            results.lists = spec.groups.iter().filter_map(|group| group.sweep()?.blob()).collect();
            results.lists.iter().for_each(|list| self.blobs.retain(*list, Some(user), BlobUse::Result, None));
        }
        results
    }

    /// Records the times and the usage of a live attempt that is ending.
    pub(super) fn record_attempt(&mut self, id: AttemptId, attempt: &Attempt, spent: Spent) {
        if self.version() < 2 {
            return;
        }
        if let Some(usage) = self.usage_of(id, attempt, self.clock) {
            self.history.add_usage(usage);
        }
        let record = AttemptRecord {
            attempt: id.into(),
            node: self.nodes.name_of(attempt.node).cloned().unwrap_or_default(),
            started_at: self.stamp_at(attempt.started_at),
            finished_at: self.stamp,
            spent,
        };
        if let Some(job) = self.jobs.get_mut(id.task.job) {
            job.attempts.push(record);
        }
    }

    pub(super) fn add_inline_log(&mut self, id: AttemptId, [stdout, stderr]: [Arc<[u8]>; 2]) {
        let Some(job) = self.jobs.get_mut(id.task.job) else { return };
        // An attempt that printed nothing still needs one part, to say that its log is complete.
        let stdout = Some((false, stdout)).filter(|(_, bytes)| !bytes.is_empty() || stderr.is_empty());
        for (stderr, bytes) in stdout.into_iter().chain((!stderr.is_empty()).then_some((true, stderr))) {
            let data = LogData::Inline(bytes);
            job.results.add_log(LogPart { attempt: id.into(), stderr, offset: 0, last: true, data });
        }
    }

    /// Ignores a part unless its attempt ran on `node`, and its job's results are still kept.
    pub(super) fn add_uploaded_log(&mut self, node: NodeId, (digest, size): (Digest, u64), log: UploadedLog) {
        let UploadedLog { attempt, stderr, offset, position, length, last, gap } = log;
        let is_inside = position.checked_add(length).is_some_and(|end| end <= size);
        let is_wanted = |job: &Arc<Job>| job.ran_on(attempt, node) && !job.results.has_expired(self.stamp);
        if !is_inside
            || offset.checked_add(length).is_none()
            || !self.jobs.get(attempt.task.job).is_some_and(is_wanted)
        {
            return;
        }
        let Some(job) = self.jobs.get_mut(attempt.task.job) else { return };
        let mut data = LogData::Inline(Arc::default());
        if length > 0 {
            data = LogData::Stored(Extent { digest, position, length });
            self.blobs.store_internal(digest, size, self.clock);
            self.blobs.retain(digest, Some(&job.user), BlobUse::Internal, None);
        }
        let attempt = attempt.into();
        let dropped = if gap.is_empty() { Vec::new() } else { job.results.drop_logs(attempt, stderr, gap) };
        let replaced = job.results.add_log(LogPart { attempt, stderr, offset, last, data });
        for digest in dropped.into_iter().chain(replaced) {
            self.blobs.release_result(digest, Some(&job.user), BlobUse::Internal, self.clock);
        }
    }

    /// Ignores the checkpoint unless its attempt is live, because a later attempt may have saved a newer one.
    pub(super) fn set_checkpoint(&mut self, attempt: AttemptId, digest: Digest, size: u64) {
        let task = attempt.task;
        if self.jobs.get(task.job).is_some_and(|job| job.attempt(attempt).is_some()) {
            self.drop_checkpoint(task);
            let Some(job) = self.jobs.get_mut(task.job) else { return };
            job.results.checkpoints.insert((task.group, task.index), digest);
            self.blobs.store_internal(digest, size, self.clock);
            self.blobs.retain(digest, Some(&job.user), BlobUse::Internal, None);
        }
    }

    pub(super) fn drop_checkpoint(&mut self, task: TaskId) {
        if let Some(job) = self.jobs.get_mut(task.job)
            && let Some(digest) = job.results.checkpoints.remove(&(task.group, task.index))
        {
            self.blobs.release_result(digest, Some(&job.user), BlobUse::Internal, self.clock);
        }
    }

    /// Fixes the date until which a finished job's results are kept, so that no later setting can move it.
    pub(super) fn set_expiry(&mut self, id: JobId) {
        let default = self.history.settings.map(|settings| settings.keep_results_for);
        if self.version() >= 2
            && let Some(job) = self.jobs.get_mut(id)
        {
            job.results.expires_at =
                job.finished_at.zip(job.spec.keep.or(default)).map(|(end, keep)| end + keep);
            job.results.revision += 1;
        }
    }

    /// The first settings also give a date to the jobs that finished before there were any.
    pub(super) fn configure(&mut self, settings: StoreSettings) {
        if self.history.settings.replace(settings).is_none() {
            self.jobs.finished().clone().into_iter().for_each(|(_, id)| self.set_expiry(id));
        }
    }

    pub(super) fn check_not_expired(&self, job: &Job) -> Result<(), Rejection> {
        match job.expired_at(self.stamp) {
            Some(time) => Err(Rejection::Expired((job.id, time))),
            None => Ok(()),
        }
    }

    /// Changes how long the results of a finished job are kept.
    pub(super) fn change_keep(&mut self, job: &Job, keep: Duration) -> Result<(), Rejection> {
        if keep.is_zero() {
            self.delete_results(job);
        } else {
            self.check_not_expired(job)?;
            let finished_at = job.finished_at.unwrap_or(self.stamp);
            ensure!(finished_at + keep > self.stamp, Rejection::KeepHasPassed((job.id, finished_at)));
        }
        let Some(job) = self.jobs.get_mut(job.id) else { return Ok(()) };
        Arc::make_mut(&mut job.spec).keep = Some(keep);
        if !job.results.has_expired(self.stamp) {
            job.results.expires_at = job.finished_at.map(|end| (end + keep).max(self.stamp));
        }
        job.results.revision += 1;
        Ok(())
    }

    /// This does not wait for the job to be archived, which needs space in a store that may be full.
    fn delete_results(&mut self, job: &Job) {
        for (digest, kind) in job.result_blobs() {
            self.blobs.release_result(digest, Some(&job.user), kind, self.clock);
        }
        let Some(job) = self.jobs.get_mut(job.id) else { return };
        job.groups.iter_mut().for_each(|group| group.outputs.clear());
        job.logs.clear();
        job.results.clear();
    }
}

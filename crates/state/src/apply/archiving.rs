//! Moves finished jobs and other records from memory to the blob store, brings a job back, and deletes what has
//! expired.

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_model::{Digest, JobId, Name, Timestamp};
use imbl::{OrdSet, Vector};

use crate::constants::{ATTEMPTS_SKIPPED_PER_SECOND, BLOBS_EXPIRED_PER_COMMAND};
use crate::history::{Holder, Retained};
use crate::{
    Archiving, BlobUse, Flush, LogPack, Recall, Rejection, Segment, SegmentSummary, Stale, State, codec,
};

impl State {
    pub(super) fn archive(&mut self, step: Archiving) -> Result<(), Stale> {
        match step {
            Archiving::Jobs { segment, replaces, jobs, log_packs } => {
                return self.archive_jobs(segment, replaces, jobs, log_packs);
            }
            Archiving::Attempts { job, size, flush } => self.flush_attempts(job, size, flush),
            Archiving::Logs { job, size, flush } => self.flush_logs(job, size, flush),
            Archiving::Audit(chunk) => {
                self.history.audit.flush(chunk).then(|| self.keep_internal(chunk.digest, chunk.size, None))
            }
            Archiving::Usage(chunk) => {
                self.history.usage.flush(chunk).then(|| self.keep_internal(chunk.digest, chunk.size, None))
            }
            Archiving::Expire { results, records } => {
                self.expire_history(results, records);
                Some(())
            }
        }
        .ok_or(Stale::NotDue)
    }

    fn keep_internal(&mut self, digest: Digest, size: u64, user: Option<&Name>) {
        self.blobs.store_internal(digest, size, self.clock);
        self.blobs.retain(digest, user, BlobUse::Internal, None);
    }

    fn release_internal(&mut self, digests: impl IntoIterator<Item = Digest>, user: Option<&Name>) {
        for digest in digests {
            self.blobs.release_result(digest, user, BlobUse::Internal, self.clock);
        }
    }

    fn flush_attempts(&mut self, id: JobId, size: u64, flush: Flush) -> Option<()> {
        let job = self.jobs.get_mut(id)?;
        let (_, replaced) = job.attempts.flush(flush)?;
        job.results.revision += 1;
        self.keep_internal(flush.run.extent.digest, size, None);
        self.release_internal(replaced.map(|run| run.extent.digest), None);
        Some(())
    }

    fn flush_logs(&mut self, id: JobId, size: u64, flush: Flush) -> Option<()> {
        let job = self.jobs.get_mut(id)?;
        let (parts, replaced) = job.results.logs.flush(flush)?;
        job.results.revision += 1;
        let user = job.user.clone();
        self.keep_internal(flush.run.extent.digest, size, Some(&user));
        let copied = parts.iter().filter_map(|part| part.blob());
        self.release_internal(copied.chain(replaced.map(|run| run.extent.digest)), Some(&user));
        Some(())
    }

    fn archive_jobs(
        &mut self,
        summary: SegmentSummary,
        replaces: Option<u64>,
        jobs: Vec<(JobId, u64)>,
        log_packs: Vec<LogPack>,
    ) -> Result<(), Stale> {
        let mut segment =
            Segment { summary, epoch: self.epoch, superseded: OrdSet::new(), record_blobs: Vec::new() };
        if let Some(serial) = replaces {
            let replaced = self.history.segments.remove(&serial).ok_or(Stale::NotDue)?;
            self.release_internal([replaced.summary.digest], None);
            segment = Segment { summary: segment.summary, ..Arc::unwrap_or_clone(replaced) };
        }
        self.keep_internal(segment.summary.digest, segment.summary.size, None);
        for (id, revision) in jobs {
            let job = self.jobs.get(id).filter(|job| !job.is_live() && job.results.revision == revision);
            let Some(job) = job.cloned() else {
                segment.superseded.insert(id);
                continue;
            };
            segment.superseded.remove(&id);
            for digest in job.record_blobs() {
                self.blobs.retain(digest, None, BlobUse::Internal, None);
                segment.record_blobs.push(digest);
            }
            let blobs = Vec::from_iter(BTreeSet::from_iter(job.archived_result_blobs()));
            if !blobs.is_empty() {
                let expires_at = job.results.expires_at.unwrap_or(segment.summary.expires_at);
                let retained = Retained { user: job.user.clone(), expires_at, blobs, jobs: 1 };
                self.history.retain(Holder::Job(id), retained, &mut self.blobs);
            }
            self.purge(id);
        }
        for LogPack { id, jobs, digest, size, user, expires_at } in log_packs {
            if !self.history.retained.contains_key(&Holder::LogPack(id)) {
                self.blobs.store_internal(digest, size, self.clock);
                let retained = Retained { user, expires_at, blobs: vec![(digest, BlobUse::Internal)], jobs };
                self.history.retain(Holder::LogPack(id), retained, &mut self.blobs);
            }
        }
        self.history.last_serial += 1;
        self.history.segments.insert(self.history.last_serial, segment.into());
        Ok(())
    }

    /// One command does only a part of the work. The leader repeats it while something is left.
    fn expire_history(&mut self, results: Timestamp, records: Timestamp) {
        let mut released = 0;
        while released < BLOBS_EXPIRED_PER_COMMAND
            && let Some(holder) = self.history.first_expired_holder(results)
        {
            released += self.history.release(holder, &mut self.blobs, self.clock).max(1);
        }
        let serial = self.history.expired_segments(results, records).next();
        if let Some(segment) = serial.and_then(|serial| self.history.segments.remove(&serial)) {
            self.release_internal(segment.blobs(), None);
        }
        let chunks = [self.history.audit.expire_one(records), self.history.usage.expire_one(records)];
        self.release_internal(chunks.into_iter().flatten().map(|chunk| chunk.digest), None);
    }

    /// Fails as [`Rejection::Overloaded`] if the server must read the job again and start over.
    pub(super) fn recall(
        &mut self,
        Recall { job: id, segment: serial, piece, pieces, data }: Recall,
    ) -> Result<(), Rejection> {
        if self.jobs.get(id).is_some() {
            return Ok(());
        }
        let segment = self.history.segments.get(&serial).filter(|segment| segment.may_have(id));
        let epoch = segment.ok_or(Rejection::Overloaded)?.epoch;
        let mut received = Vector::new();
        if piece > 0 {
            let is_next =
                |(job, earlier): &mut (JobId, Vector<_>)| *job == id && earlier.len() == piece as usize;
            received = self.history.recalling.take_if(is_next).ok_or(Rejection::Overloaded)?.1;
        }
        received.push_back(data);
        if received.len() < pieces as usize {
            self.history.recalling = Some((id, received));
            return Ok(());
        }
        let bytes = Vec::from_iter(received.iter().map(|piece| &**piece)).concat();
        ensure!(codec::format_version(&bytes) <= self.version(), Rejection::Malformed);
        let mut job = codec::decode_job(&bytes).map_err(|_| Rejection::Malformed)?;
        let finished_at = job.finished_at.filter(|_| job.id == id).ok_or(Rejection::Malformed)?;
        if epoch != self.epoch {
            // The job may have been retried in the history that a restore lost.
            let skipped = self.stamp.since(finished_at).as_secs().saturating_mul(ATTEMPTS_SKIPPED_PER_SECOND);
            job.groups
                .iter_mut()
                .for_each(|group| group.skip_attempts(skipped.try_into().unwrap_or(u32::MAX)));
        }
        job.results.revision += 1;
        self.restore_references(&job);
        for holder in job.results.log_pack.take().map(Holder::LogPack).into_iter().chain([Holder::Job(id)]) {
            self.history.release_one_job(holder, &mut self.blobs, self.clock);
        }
        if let Some(segment) = self.history.segments.get_mut(&serial) {
            Arc::make_mut(segment).superseded.insert(id);
        }
        self.jobs.insert(job);
        Ok(())
    }
}

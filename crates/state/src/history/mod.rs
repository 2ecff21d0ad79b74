//! What outlasts a job's time in memory: the history of finished jobs, their results, past usage and the audit
//! log. Nearly all of it is in the blob store, and the state has only enough to find and expire it.

mod audit;
mod journal;
mod usage;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{AuditEntry, Digest, JobId, Name, Timestamp};
use imbl::{OrdMap, OrdSet, Vector};
use serde::{Deserialize, Serialize};

use crate::decision::LogPackId;
use crate::{BlobUse, Blobs};

pub use journal::{Chunk, Journal};
pub use usage::{Account, UsageRecord, UsageSums};

/// The leader's settings that `apply` needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreSettings {
    pub keep_results_for: Duration,
    /// The size of the blob store, and how much of it one user may fill, in bytes.
    pub capacity: u64,
    pub user_quota: u64,
}

/// What the state knows of the jobs in a segment, so that a search can skip it without reading it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentSummary {
    pub digest: Digest,
    pub size: u64,
    pub jobs: u32,
    /// A few rising ranges that cover every id.
    pub ids: Vec<RangeInclusive<JobId>>,
    pub finished: RangeInclusive<Timestamp>,
    /// When the last of the jobs' results expire.
    pub expires_at: Timestamp,
    pub has_keys: bool,
    pub has_dependencies: bool,
}

/// A blob with the records of finished jobs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub summary: SegmentSummary,
    /// The restore epoch in which the jobs were archived.
    pub epoch: u64,
    /// The jobs whose record here is out of date, because they are in memory or in a later segment.
    pub superseded: OrdSet<JobId>,
    /// The blobs that the records refer to.
    pub(crate) record_blobs: Vec<Digest>,
}

impl Segment {
    pub fn may_have(&self, job: JobId) -> bool {
        self.summary.ids.iter().any(|ids| ids.contains(&job)) && !self.superseded.contains(&job)
    }

    pub(crate) fn blobs(&self) -> impl Iterator<Item = Digest> {
        self.record_blobs.iter().copied().chain([self.summary.digest])
    }
}

/// What some retained blobs belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Holder {
    Job(JobId),
    /// A blob with the small logs of several jobs.
    LogPack(LogPackId),
}

/// Results of archived jobs. They count against their user's quota until they expire.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Retained {
    pub(crate) user: Name,
    pub(crate) expires_at: Timestamp,
    pub(crate) blobs: Vec<(Digest, BlobUse)>,
    /// How many archived jobs need the blobs.
    pub(crate) jobs: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// None until a leader has logged its settings.
    pub settings: Option<StoreSettings>,
    /// The last serial number that a segment was given.
    pub(crate) last_serial: u64,
    /// The segments by serial number, so the newest is last.
    pub segments: OrdMap<u64, Arc<Segment>>,
    pub(crate) retained: OrdMap<Holder, Arc<Retained>>,
    pub audit: Journal<AuditEntry>,
    pub usage: Journal<UsageRecord>,
    /// The usage of the attempts that have ended in the current minute.
    open_usage: usage::OpenUsage,
    /// The log time from which usage is recorded here. Earlier usage is in the meters of version 1.
    pub(crate) usage_since: Timestamp,
    /// The pieces received so far of a large job that is being brought back into memory.
    pub(crate) recalling: Option<(JobId, Vector<Arc<[u8]>>)>,
    #[serde(skip)]
    by_expiry: OrdSet<(Timestamp, Holder)>,
}

impl History {
    /// How many jobs are in segments.
    pub fn job_count(&self) -> u64 {
        let count = |it: &Arc<Segment>| u64::from(it.summary.jobs).saturating_sub(it.superseded.len() as u64);
        self.segments.values().map(count).sum()
    }

    /// Whether an expiry with these two times would delete anything. See [`crate::Archiving::Expire`].
    pub fn has_expired(&self, results: Timestamp, records: Timestamp) -> bool {
        self.first_expired_holder(results).is_some()
            || self.expired_segments(results, records).next().is_some()
            || self.audit.has_chunk_before(records)
            || self.usage.has_chunk_before(records)
    }

    pub(crate) fn first_expired_holder(&self, now: Timestamp) -> Option<Holder> {
        self.by_expiry.get_min().filter(|(time, _)| *time <= now).map(|(_, holder)| *holder)
    }

    /// A segment stays for as long as any of its jobs has results, since they cannot be found without it.
    pub(crate) fn expired_segments(
        &self,
        results: Timestamp,
        records: Timestamp,
    ) -> impl Iterator<Item = u64> {
        let is_due = move |it: &SegmentSummary| *it.finished.end() < records && it.expires_at <= results;
        self.segments.iter().filter(move |(_, segment)| is_due(&segment.summary)).map(|(serial, _)| *serial)
    }

    pub(crate) fn retain(&mut self, holder: Holder, retained: Retained, blobs: &mut Blobs) {
        for (digest, kind) in &retained.blobs {
            blobs.retain(*digest, Some(&retained.user), *kind, None);
        }
        self.by_expiry.insert((retained.expires_at, holder));
        self.retained.insert(holder, retained.into());
    }

    /// Returns how many references it has released.
    pub(crate) fn release(&mut self, holder: Holder, blobs: &mut Blobs, now: Timestamp) -> usize {
        let Some(retained) = self.retained.remove(&holder) else { return 0 };
        self.by_expiry.remove(&(retained.expires_at, holder));
        for (digest, kind) in &retained.blobs {
            blobs.release_result(*digest, Some(&retained.user), *kind, now);
        }
        retained.blobs.len()
    }

    /// Releases the holder's blobs when the last of its jobs has been recalled, since each then holds its own.
    pub(crate) fn release_one_job(&mut self, holder: Holder, blobs: &mut Blobs, now: Timestamp) {
        match self.retained.get_mut(&holder) {
            Some(retained) if retained.jobs > 1 => Arc::make_mut(retained).jobs -= 1,
            _ => _ = self.release(holder, blobs, now),
        }
    }

    /// Also rebuilds the references to blobs.
    pub(crate) fn rebuild_indexes(&mut self, blobs: &mut Blobs) {
        for (holder, retained) in std::mem::take(&mut self.retained) {
            self.retain(holder, Arc::unwrap_or_clone(retained), blobs);
        }
        let chunks = self.audit.chunks().chain(self.usage.chunks()).map(|chunk| chunk.digest);
        for digest in self.segments.values().flat_map(|segment| segment.blobs()).chain(chunks) {
            blobs.retain(digest, None, BlobUse::Internal, None);
        }
    }
}

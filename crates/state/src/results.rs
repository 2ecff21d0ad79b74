//! What a job keeps until its results expire: logs, outputs and checkpoints.

use std::ops::Range;
use std::sync::Arc;

use allot_model::{Digest, Timestamp};
use serde::{Deserialize, Serialize};

use crate::attempt_log::Entry;
use crate::constants::{LARGE_LOG_PART, LOG_BLOB_WEIGHT};
use crate::decision::LogPackId;
use crate::{AttemptKey, AttemptLog, BlobUse, CompactMap, Extent, Job};

/// Consecutive bytes of one stream of an attempt. Parts may overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPart {
    pub attempt: AttemptKey,
    pub stderr: bool,
    /// The offset of the first byte in all that the task wrote.
    pub offset: u64,
    /// The attempt has ended, and no later part of either stream will come.
    pub last: bool,
    pub data: LogData,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogData {
    Inline(Arc<[u8]>),
    Stored(Extent),
}

impl LogPart {
    pub fn len(&self) -> u64 {
        match &self.data {
            LogData::Inline(bytes) => bytes.len() as u64,
            LogData::Stored(extent) => extent.length,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn blob(&self) -> Option<Digest> {
        match self.data {
            LogData::Inline(_) => None,
            LogData::Stored(extent) => Some(extent.digest),
        }
    }
}

impl Entry for LogPart {
    fn weight(&self) -> u64 {
        // A small part keeps a whole blob in the index, and the number of blobs is limited.
        if self.blob().is_some() { self.len().max(LOG_BLOB_WEIGHT) } else { self.len() + 128 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Results {
    /// This is set while the job is finished.
    pub expires_at: Option<Timestamp>,
    /// This rises with each change to a finished job, so that a stale copy is never archived.
    pub revision: u64,
    /// The blobs of the job's sweeps. They are kept so that a finished task's values can be shown.
    pub(crate) lists: Vec<Digest>,
    /// The archive with each task's last checkpoint, by group and index.
    pub(crate) checkpoints: CompactMap<(u32, u32), Digest>,
    /// The small parts of the logs. The leader copies their bytes into its runs.
    pub logs: AttemptLog<LogPart>,
    /// This is set in an archived job whose newest run is in a pack that it shares with other jobs.
    pub log_pack: Option<LogPackId>,
    /// The large parts stay in the blobs in which they came. The key is the attempt, the stream and the offset.
    large_logs: CompactMap<(AttemptKey, bool, u64), LogPart>,
}

impl Results {
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|time| time <= now)
    }

    pub(crate) fn clear(&mut self) {
        *self = Self { expires_at: self.expires_at, revision: self.revision, ..Self::default() };
    }

    pub fn large_logs(&self, attempt: AttemptKey) -> impl Iterator<Item = &LogPart> {
        self.large_logs.range((attempt, false, 0)..=(attempt, true, u64::MAX)).map(|(_, part)| part)
    }

    /// Returns the blob of the part that this one has made unnecessary, which may be its own.
    pub(crate) fn add_log(&mut self, part: LogPart) -> Option<Digest> {
        self.revision += 1;
        if part.len() < LARGE_LOG_PART {
            self.logs.push(part);
            return None;
        }
        let key = (part.attempt, part.stderr, part.offset);
        let (kept, dropped) = match self.large_logs.remove(&key) {
            Some(earlier) if earlier.len() > part.len() => (earlier, Some(part)),
            earlier => (part, earlier),
        };
        let last = kept.last || dropped.as_ref().is_some_and(|part| part.last);
        self.large_logs.insert(key, LogPart { last, ..kept });
        dropped?.blob()
    }

    /// Drops the large parts that lie wholly inside `gap`, and returns their blobs.
    pub(crate) fn drop_logs(&mut self, attempt: AttemptKey, stderr: bool, gap: Range<u64>) -> Vec<Digest> {
        let parts = self.large_logs.range((attempt, stderr, gap.start)..(attempt, stderr, gap.end));
        let inside = parts.filter(|(_, part)| part.offset.saturating_add(part.len()) <= gap.end);
        let keys = Vec::from_iter(inside.map(|(key, _)| *key));
        keys.iter().filter_map(|key| self.large_logs.remove(key)?.blob()).collect()
    }
}

impl Job {
    /// When the job's results expired, if they have. Deleted results stay expired even if the clock goes back.
    pub fn expired_at(&self, now: Timestamp) -> Option<Timestamp> {
        let is_deleted = self.spec.keep.is_some_and(|keep| keep.is_zero());
        self.results.expires_at.filter(|time| is_deleted || *time <= now)
    }

    /// The archive with the last checkpoint that the task has saved.
    pub fn checkpoint(&self, group: u32, index: u32) -> Option<Digest> {
        self.results.checkpoints.get(&(group, index)).copied()
    }

    /// The blobs that are kept until the job's results expire. A blob appears once for each reference.
    pub(crate) fn result_blobs(&self) -> impl Iterator<Item = (Digest, BlobUse)> {
        let small_logs = self.results.logs.recent().filter_map(LogPart::blob);
        self.archived_result_blobs().chain(small_logs.map(|digest| (digest, BlobUse::Internal)))
    }

    /// Those of [`Self::result_blobs`] whose bytes are not copied when the job is archived.
    pub(crate) fn archived_result_blobs(&self) -> impl Iterator<Item = (Digest, BlobUse)> {
        let Results { lists, checkpoints, logs, large_logs, .. } = &self.results;
        let outputs = self.groups.iter().flat_map(|group| group.outputs.values()).map(|it| it.digest);
        let listed = outputs.chain(self.logs.values().copied()).chain(lists.iter().copied());
        let internal = (checkpoints.values().copied())
            .chain(logs.runs().map(|run| run.extent.digest))
            .chain(large_logs.values().filter_map(LogPart::blob));
        listed.map(|digest| (digest, BlobUse::Result)).chain(internal.map(|it| (it, BlobUse::Internal)))
    }

    /// The blobs that are kept for as long as the job's record is.
    pub(crate) fn record_blobs(&self) -> impl Iterator<Item = Digest> {
        self.attempts.runs().map(|run| run.extent.digest)
    }
}

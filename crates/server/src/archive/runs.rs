//! Writes and reads the runs in which a job's attempt records and small log parts are stored.
//!
//! A run of records is a blob with one section. A run of log parts is the parts' bytes, followed by a section that
//! lists them. A log pack has such a run for each of several jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use allot_model::Digest;
use allot_state::{Archiving, AttemptKey, AttemptRecord, Extent, Flush, Job, LogData, LogPart, Run};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::blob_format::{decode_section, encode_section};
use crate::error::{Code, Result};
use crate::server::Server;

const RECORDS_IN_A_RUN: usize = 32_768;
const LOG_BYTES_IN_A_RUN: u64 = 8 << 20;
/// A run with less than this is copied into the next one, so that a quiet task does not leave many blobs.
const SMALL_RUN_BYTES: u64 = 512 << 10;
pub(super) const READS_AT_ONCE: usize = 8;

/// A part of a log, whose bytes are in the same blob. This type is stored.
#[derive(Serialize, Deserialize)]
struct ListedPart {
    attempt: AttemptKey,
    stderr: bool,
    offset: u64,
    last: bool,
    position: u64,
    length: u64,
}

/// A run that is written, but whose blob has no checksum yet.
pub(super) struct PendingRun(Run);

impl PendingRun {
    fn new(attempts: impl Iterator<Item = AttemptKey> + Clone, position: usize, length: usize) -> Self {
        let extent = Extent { digest: Digest::default(), position: position as u64, length: length as u64 };
        let first = attempts.clone().min().unwrap_or_default();
        Self(Run { first, last: attempts.max().unwrap_or_default(), extent })
    }

    pub(super) fn in_blob(self, digest: Digest) -> Run {
        Run { extent: Extent { digest, ..self.0.extent }, ..self.0 }
    }
}

fn runs_with<'a>(runs: impl Iterator<Item = &'a Run>, attempts: &BTreeSet<AttemptKey>) -> Vec<Extent> {
    runs.filter(|run| attempts.range(run.first..=run.last).next().is_some()).map(|run| run.extent).collect()
}

/// Reading.
impl Server {
    /// Release 0.1 kept no records, so an attempt that has ended may have none.
    pub async fn attempt_records(
        &self,
        job: &Job,
        attempts: &BTreeSet<AttemptKey>,
    ) -> Result<BTreeMap<AttemptKey, AttemptRecord>> {
        let mut found = BTreeMap::new();
        let mut add = |record: &AttemptRecord| {
            found.extend(attempts.contains(&record.attempt).then(|| (record.attempt, record.clone())));
        };
        job.attempts.recent().for_each(&mut add);
        for extent in runs_with(job.attempts.runs(), attempts) {
            let records = match self.archive.attempt_runs.get(&extent) {
                Some(records) => records,
                None => {
                    let records: Vec<AttemptRecord> = decode_section(self.read_extent(extent).await?).await?;
                    let bytes = size_of_val(&records[..]);
                    self.archive.attempt_runs.insert(extent, records.into(), bytes)
                }
            };
            records.iter().for_each(&mut add);
        }
        Ok(found)
    }

    /// The parts of each attempt's log that the cluster has, in no particular order.
    pub async fn log_parts(
        &self,
        job: &Job,
        attempts: &BTreeSet<AttemptKey>,
    ) -> Result<BTreeMap<AttemptKey, Vec<LogPart>>> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        let mut add = |part: &LogPart| {
            if attempts.contains(&part.attempt) {
                found.entry(part.attempt).or_default().push(part.clone());
            }
        };
        attempts.iter().flat_map(|attempt| job.results.large_logs(*attempt)).for_each(&mut add);
        job.results.logs.recent().for_each(&mut add);
        let runs = stream::iter(runs_with(job.results.logs.runs(), attempts));
        let mut runs = runs.map(|extent| self.read_log_run(extent)).buffered(READS_AT_ONCE);
        while let Some(parts) = runs.try_next().await? {
            parts.iter().for_each(&mut add);
        }
        Ok(found)
    }

    /// `range` counts from the start of the part, and is cut to its length.
    pub async fn read_log_part(&self, part: &LogPart, range: Range<u64>) -> Result<Bytes> {
        let end = range.end.min(part.len());
        let start = range.start.min(end);
        match &part.data {
            LogData::Inline(bytes) => Ok(Bytes::copy_from_slice(&bytes[start as usize..end as usize])),
            LogData::Stored(extent) => {
                self.read_range(extent.digest, extent.position + start..extent.position + end).await
            }
        }
    }

    async fn read_log_run(&self, extent: Extent) -> Result<Arc<Vec<LogPart>>> {
        if let Some(parts) = self.archive.log_runs.get(&extent) {
            return Ok(parts);
        }
        let listed: Vec<ListedPart> = decode_section(self.read_extent(extent).await?).await?;
        let part = |ListedPart { attempt, stderr, offset, last, position, length }| {
            let data = LogData::Stored(Extent { digest: extent.digest, position, length });
            LogPart { attempt, stderr, offset, last, data }
        };
        let parts = Vec::from_iter(listed.into_iter().map(part));
        let bytes = size_of_val(&parts[..]);
        Ok(self.archive.log_runs.insert(extent, parts.into(), bytes))
    }

    async fn read_extent(&self, Extent { digest, position, length }: Extent) -> Result<Bytes> {
        self.read_range(digest, position..position + length).await
    }
}

/// Writing.
impl Server {
    pub(super) async fn flush_attempts(self: &Arc<Self>, version: u32, job: &Job) -> Result<Archiving> {
        let records = Vec::from_iter(job.attempts.recent().take(RECORDS_IN_A_RUN));
        let section = encode_section(version, &records)?;
        let run = PendingRun::new(records.iter().map(|record| record.attempt), 0, section.len());
        let (digest, size) = self.store_archived(section).await?;
        let (from, count) = (job.attempts.flushed(), records.len() as u32);
        let flush = Flush { from, count, replaces_last: false, run: run.in_blob(digest) };
        Ok(Archiving::Attempts { job: job.id, size, flush })
    }

    pub(super) async fn flush_logs(self: &Arc<Self>, version: u32, job: &Job) -> Result<Archiving> {
        let logs = &job.results.logs;
        let mut parts = Vec::new();
        if let Some(last) = logs.runs().next_back().filter(|run| run.extent.position < SMALL_RUN_BYTES)
            && let Ok(earlier) = self.read_log_run(last.extent).await
            && earlier.len() < RECORDS_IN_A_RUN
        {
            parts.extend(earlier.iter().cloned());
        }
        let copied = parts.len();
        let mut bytes = 0;
        let fits = |part: &&LogPart| {
            bytes += part.len();
            bytes <= LOG_BYTES_IN_A_RUN
        };
        parts.extend(logs.recent().take(RECORDS_IN_A_RUN).take_while(fits).cloned());
        let count = (parts.len() - copied) as u32;
        let mut blob = Vec::new();
        let run = self.append_log_run(version, parts, &mut blob).await?;
        let (digest, size) = self.store_archived(blob).await?;
        let flush =
            Flush { from: logs.flushed(), count, replaces_last: copied > 0, run: run.in_blob(digest) };
        Ok(Archiving::Logs { job: job.id, size, flush })
    }

    pub(super) async fn append_log_run(
        &self,
        version: u32,
        parts: Vec<LogPart>,
        blob: &mut Vec<u8>,
    ) -> Result<PendingRun> {
        let read = |part: LogPart| async move { (self.read_log_part(&part, 0..part.len()).await, part) };
        let mut parts = stream::iter(parts).map(read).buffered(READS_AT_ONCE);
        let mut listed = Vec::new();
        while let Some((bytes, part)) = parts.next().await {
            // Bytes that the store has lost become a gap, which readers report. They must not hold up the rest.
            let (offset, bytes) = match bytes {
                Err(error) if matches!(error.code, Code::NotFound | Code::DataLoss) => {
                    tracing::warn!("a part of a log is lost: {error}");
                    (part.offset + part.len(), Bytes::new())
                }
                bytes => (part.offset, bytes?),
            };
            let LogPart { attempt, stderr, last, .. } = part;
            let (position, length) = (blob.len() as u64, bytes.len() as u64);
            listed.push(ListedPart { attempt, stderr, offset, last, position, length });
            blob.extend_from_slice(&bytes);
        }
        let section = encode_section(version, &listed)?;
        let run = PendingRun::new(listed.iter().map(|part| part.attempt), blob.len(), section.len());
        blob.extend(section);
        Ok(run)
    }
}

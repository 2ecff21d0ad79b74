//! Brings archived jobs back into memory. `apply` reads no disk, so a job must be there before a command can
//! change it or depend on it. The archiver moves it out again a few seconds later.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::JobId;
use allot_model::limits::RESTORE_PIECE;
use allot_state::{Command, Job, Recall, State, codec};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::lookup::{Found, newest_id};
use super::segments::upstream_of;
use crate::error::{Error, Result};
use crate::server::Server;

const RECALLS_AT_ONCE: usize = 32;
/// The most bytes of encoded jobs that one call may bring into memory.
const MOST_BYTES: usize = 128 << 20;

impl Server {
    /// Skips a job that is in memory already. Returns those of the jobs that exist.
    pub async fn recall(&self, state: &State, jobs: BTreeSet<JobId>) -> Result<BTreeSet<JobId>> {
        let mut existing = BTreeSet::new();
        let mut pending = Vec::new();
        let mut total = 0;
        for id in jobs {
            let Some(Found { job, segment }) = self.job_with_id(state, id).await? else { continue };
            existing.insert(id);
            if let Some(segment) = segment {
                let bytes = codec::encode_job(state.version(), &job).map_err(Error::internal)?;
                total += bytes.len();
                if total > MOST_BYTES {
                    return Err(Error::failed_precondition(format!(
                        "that needs more than {} MiB of jobs from the history; submit a new job instead",
                        MOST_BYTES >> 20
                    )));
                }
                pending.push((id, segment, bytes));
            }
        }
        let recalls = stream::iter(pending).map(|(id, segment, bytes)| self.recall_one(id, segment, bytes));
        recalls.buffer_unordered(RECALLS_AT_ONCE).try_collect::<()>().await?;
        Ok(existing)
    }

    async fn recall_one(&self, job: JobId, segment: u64, bytes: Vec<u8>) -> Result<()> {
        let pieces = bytes.len().div_ceil(RESTORE_PIECE) as u32;
        let _turn = if pieces > 1 { Some(self.archive.large_recall.lock().await) } else { None };
        for (data, piece) in bytes.chunks(RESTORE_PIECE).zip(0..) {
            self.commit(&Command::Recall(Recall { job, segment, piece, pieces, data: data.into() })).await?;
        }
        Ok(())
    }

    /// The jobs that a retry of `job` may read or revive: all that depend on it, directly or not, and those that
    /// any of them waited for.
    pub async fn relatives_of(&self, state: &State, job: &Job) -> Result<BTreeSet<JobId>> {
        let mut upstream = BTreeMap::<JobId, Vec<JobId>>::new();
        let segments = state.history().segments.values().filter(|it| it.summary.has_dependencies);
        for segment in Vec::from_iter(segments.filter(|segment| newest_id(segment) > job.id)) {
            let index = self.read_index(segment.summary.digest).await?;
            let later = index.iter().filter(|entry| entry.id > job.id && !entry.upstream.is_empty());
            upstream.extend(later.map(|entry| (entry.id, entry.upstream.clone())));
        }
        let has_upstream = |job: &&Arc<Job>| upstream_of(job).next().is_some();
        let later = state.jobs().all().range(job.id..).map(|(_, job)| job).filter(has_upstream);
        upstream.extend(later.map(|job| (job.id, upstream_of(job).collect())));

        // A job depends only on older jobs, so one pass in order of id finds them all.
        let mut dependents = BTreeSet::from([job.id]);
        let mut awaited = BTreeSet::from_iter(upstream_of(job));
        for (id, upstream) in upstream {
            if upstream.iter().any(|other| dependents.contains(other)) {
                dependents.insert(id);
                awaited.extend(upstream);
            }
        }
        Ok(&dependents | &awaited)
    }
}

//! Calls about finished jobs of any age, past usage, the audit log and quotas.

use std::sync::atomic::Ordering::Relaxed;

use allot_model::format::TooNew;
use allot_model::{AuditEntry, JobFilter, JobView, Period, StorageView, UsageQuery, UsageReport};
use tonic::Code;

use super::failover::{Kind, call};
use super::{Client, Error, Pages, Result, decode, decode_all};
use crate::proto;

/// The cluster version from which servers know the dates, filters and labels of a usage query.
const USAGE_QUERY_VERSION: u32 = 2;

impl Client {
    /// Lists the jobs that finished in `period` and match the filter, in order of id and with their groups.
    pub fn finished_jobs(&self, filter: JobFilter, period: Period) -> Pages<JobView> {
        self.list_finished_jobs(filter, period, None)
    }

    /// Returns the last `count` jobs that [`Self::finished_jobs`] would list, in the same order.
    pub async fn last_finished_jobs(
        &self,
        filter: JobFilter,
        period: Period,
        count: u32,
    ) -> Result<Vec<JobView>> {
        let mut pages = self.list_finished_jobs(filter, period, Some(count));
        let mut jobs = Vec::new();
        while jobs.len() < count as usize
            && let Some(page) = pages.next().await?
        {
            jobs.extend(page);
        }
        jobs.truncate(count as usize);
        jobs.reverse();
        Ok(jobs)
    }

    /// With `newest`, the list runs backwards, in pages of at most that many jobs.
    fn list_finished_jobs(&self, filter: JobFilter, period: Period, newest: Option<u32>) -> Pages<JobView> {
        Pages::new(self, 0, move |client, from| {
            let request = proto::ListFinishedJobsRequest {
                filter: Some(filter.clone().into()),
                since: period.since.map(|time| time.0),
                until: period.until.map(|time| time.0),
                from,
                limit: newest.unwrap_or_default(),
                newest_first: newest.is_some(),
            };
            async move {
                let reply = call!(client, Kind::Read, list_finished_jobs, request).await?;
                Ok((decode_all(reply.jobs)?, reply.next))
            }
        })
    }

    /// Lists the audit log, oldest first. Only an admin sees the entries of other users.
    pub fn audit(&self, user: Option<String>, period: Period) -> Pages<AuditEntry> {
        Pages::new(self, 0, move |client, from| {
            let request = proto::ListAuditRequest {
                user: user.clone(),
                since: period.since.map(|time| time.0),
                until: period.until.map(|time| time.0),
                from,
            };
            async move {
                let reply = call!(client, Kind::Read, list_audit, request).await?;
                Ok((decode_all(reply.entries)?, reply.next))
            }
        })
    }

    /// Sums the usage that matches the query. This is refused below cluster version 2, where a server would
    /// ignore the query and report on something else. [`Self::usage`] works at any version.
    pub async fn usage_matching(&self, query: UsageQuery) -> Result<UsageReport> {
        if self.cluster_version.load(Relaxed) < USAGE_QUERY_VERSION {
            let found = self.cluster().await?.version;
            self.cluster_version.fetch_max(found, Relaxed);
            if found < USAGE_QUERY_VERSION {
                let feature = "usage with dates, filters or labels".into();
                let message = TooNew { feature, needed: USAGE_QUERY_VERSION, found }.to_string();
                return Err(Error::Refused { code: Code::FailedPrecondition, message });
            }
        }
        let UsageQuery { since, until, by, by_labels, user, queue, pool, labels } = query;
        let request = proto::GetUsageRequest {
            span_ms: 0,
            since: Some(since.0),
            until: until.map(|time| time.0),
            by: by.iter().map(ToString::to_string).collect(),
            by_labels,
            user,
            queue: queue.map(|queue| queue.to_string()),
            pool,
            labels,
        };
        decode(call!(self, Kind::Read, get_usage, request).await?)
    }

    /// Says how full the blob store is, and how much of their quota the caller uses.
    pub async fn storage(&self) -> Result<StorageView> {
        decode(call!(self, Kind::Read, get_storage, proto::GetStorageRequest {}).await?)
    }
}

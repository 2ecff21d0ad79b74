//! Calls about finished jobs of any age, past usage, the audit log and quotas.

use allot_model::{AuditEntry, JobFilter, JobView, Period, StorageView, UsageQuery, UsageReport};

use super::failover::{Kind, call};
use super::{Client, Pages, Result, decode, decode_all};
use crate::proto;

impl Client {
    /// Lists the jobs that finished in `period` and match the filter, in order of id and with their groups.
    pub fn finished_jobs(&self, filter: JobFilter, period: Period) -> Pages<JobView> {
        Pages::new(self, 0, move |client, from| {
            let request = proto::ListFinishedJobsRequest {
                filter: Some(filter.clone().into()),
                since: period.since.map(|time| time.0),
                until: period.until.map(|time| time.0),
                from,
                ..Default::default()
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

    /// Sums the usage that matches the query.
    pub async fn usage_matching(&self, query: UsageQuery) -> Result<UsageReport> {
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

//! Listing finished jobs of any age, and the audit log.

use allot_model::{AuditEntry, JobFilter, JobView, Period, StorageView};

use super::Page;
use crate::auth::Caller;
use crate::error::{Error, Result};

pub struct HistoryQuery {
    pub filter: JobFilter,
    /// When the jobs finished.
    pub period: Period,
    pub newest_first: bool,
    /// The id at which the page starts, or 0 for the first page.
    pub from: u64,
    pub limit: u32,
}

impl Caller {
    pub async fn list_finished_jobs(self, _query: HistoryQuery) -> Result<Page<JobView, u64>> {
        Err(Error::unimplemented("not built yet"))
    }

    pub async fn list_audit(
        self,
        _user: Option<String>,
        _period: Period,
        _from: u64,
    ) -> Result<Page<AuditEntry, u64>> {
        Err(Error::unimplemented("not built yet"))
    }

    pub async fn get_storage(self) -> Result<StorageView> {
        Err(Error::unimplemented("not built yet"))
    }
}

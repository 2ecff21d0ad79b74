//! How full the blob store is, and who fills it.

use schemars::JsonSchema;
use serde::Serialize;

use crate::{Digest, JobId, Name};

/// All amounts are in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct StorageView {
    pub capacity: u64,
    /// What cannot be evicted: results, history, pinned files, and the files of live jobs.
    pub used: u64,
    pub nearly_full: bool,
    /// The largest user is first. Only an admin sees other users.
    pub users: Vec<UserStorage>,
    /// The largest things that the caller could delete, largest first.
    pub largest: Vec<StoredItem>,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct UserStorage {
    pub user: Name,
    pub used: u64,
    /// An admin has no quota.
    pub quota: Option<u64>,
}

/// What one job keeps in the store, or one uploaded file.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct StoredItem {
    pub job: Option<JobId>,
    pub sha256: Option<Digest>,
    pub size: u64,
    /// The job has not finished, so the size includes its input files.
    pub live: bool,
}

impl StoredItem {
    /// The command that deletes the item.
    pub fn delete_command(&self) -> String {
        match (self.job, self.sha256) {
            (Some(job), _) if self.live => format!("allot update {job} --keep 0s && allot cancel {job}"),
            (Some(job), _) => format!("allot update {job} --keep 0s"),
            (None, digest) => format!("allot cache rm {}", digest.unwrap_or_default()),
        }
    }
}

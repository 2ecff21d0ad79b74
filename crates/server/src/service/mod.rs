//! The calls, as gRPC and the HTTP API both serve them.

mod adapters;
mod backups;
mod cache;
mod cluster;
mod job_changes;
mod jobs;
mod listings;
mod logs;
mod nodes;
mod operations;
mod queues;
mod rehearsals;
mod saved_logs;
mod schedules;
mod tokens;
mod usage;

use std::time::Duration;

pub(crate) use adapters::AdapterVersions;

use crate::error::{Error, Result};

/// The protocol's messages, and its streams as they are served.
pub(crate) mod proto {
    pub(crate) use allot_api::proto::*;

    pub(crate) type BackupStream =
        futures_util::stream::BoxStream<'static, Result<BackupPart, tonic::Status>>;
}

/// Items in one page of any list.
const PAGE: usize = 2000;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

fn page_size(asked: u32) -> usize {
    if asked == 0 { PAGE } else { PAGE.min(asked as usize) }
}

/// The first `size` items, and the one after them.
fn page<T>(mut items: impl Iterator<Item = T>, size: usize) -> (Vec<T>, Option<T>) {
    (items.by_ref().take(size).collect(), items.next())
}

fn deadline(wait_ms: u32) -> tokio::time::Instant {
    tokio::time::Instant::now() + LONGEST_WAIT.min(Duration::from_millis(wait_ms.into()))
}

/// For work that may look at every job or node, and would hold up a thread that serves.
pub(crate) async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)
}

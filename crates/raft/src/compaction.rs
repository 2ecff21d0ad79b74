//! Log compaction: takes a snapshot whenever the log has grown by a set number of bytes, and then purges the
//! log.

use std::sync::Arc;
use std::time::Duration;

use openraft::LogIdOptionExt;
use openraft::metrics::WaitError;

use crate::server::Server;

/// openraft ignores a request for a snapshot while it is writing another, so the request is repeated.
const SNAPSHOT_RETRY: Duration = Duration::from_secs(5);

/// Ends only when the replica stops.
pub async fn run(server: Arc<Server>) -> Option<()> {
    let raft = &server.raft;
    let mut progress = server.progress.clone();
    let every_bytes = server.config.snapshot_after_bytes;
    let mut last_at_bytes = 0_u64;
    loop {
        let due = last_at_bytes.saturating_add(every_bytes);
        // The last quarter is not purged, so that a follower that is slightly behind needs no snapshot.
        let purgeable = *progress.wait_for(|now| now.applied_bytes >= due - every_bytes / 4).await.ok()?;
        let covered = *progress.wait_for(|now| now.applied_bytes >= due).await.ok()?;
        last_at_bytes = covered.applied_bytes;
        loop {
            raft.trigger().snapshot().await.ok()?;
            let wait = raft.wait(Some(SNAPSHOT_RETRY));
            match wait.metrics(|now| now.snapshot.index() >= covered.published, "a snapshot").await {
                Ok(_) => break,
                Err(WaitError::Timeout(..)) => {}
                Err(WaitError::ShuttingDown) => return None,
            }
        }
        raft.trigger().purge_log(purgeable.published?).await.ok()?;
    }
}

//! Works out how much the blob store can hold, from `cache_limit` and the servers' disks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::blob_store::BlobStore;
use crate::server::Server;

const MEASURE_EVERY: Duration = Duration::from_secs(1);

impl Server {
    /// How many bytes the blob store can hold.
    pub fn store_capacity(&self) -> u64 {
        let limit = self.config.cache_limit;
        if self.config.store.is_some() {
            return limit;
        }
        let logged = || self.state().history().settings.map(|settings| settings.capacity);
        let measured = self.blobs.capacities.lock().majority;
        measured.or_else(logged).unwrap_or(limit).min(limit)
    }
}

pub async fn measure_capacity(server: Arc<Server>) {
    // A server that is down counts with its last answer, so that its absence changes nobody's quota.
    let mut answers = BTreeMap::new();
    loop {
        let measure = |blobs: &BlobStore| {
            let capacity = i128::from(blobs.files.bytes()?) + blobs.space.spare()?;
            Ok(u64::try_from(capacity.max(0)).unwrap_or(u64::MAX))
        };
        if let Ok(own) = server.blobs.run_blocking(measure).await {
            server.blobs.capacities.lock().own = Some(own);
        }
        let voters = server.replica.voters();
        let mut calls = Vec::new();
        for voter in &voters {
            calls.push(server.capacity_of(*voter));
        }
        let capacities = join_all(calls).await;
        answers.extend(voters.iter().zip(capacities).filter_map(|(voter, it)| Some((*voter, it?))));
        answers.retain(|server, _| voters.contains(server));
        server.blobs.capacities.lock().majority =
            of_majority(answers.values().copied().collect(), voters.len());
        tokio::time::sleep(MEASURE_EVERY).await;
    }
}

/// The most that a majority of the servers can each hold, since an upload needs no more of them.
fn of_majority(mut known: Vec<u64>, servers: usize) -> Option<u64> {
    known.sort_by(|a, b| b.cmp(a));
    known.get(servers / 2).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_small_or_large_disk_of_three_does_not_decide() {
        assert_eq!(of_majority(vec![1, 90, 50], 3), Some(50));
        assert_eq!(of_majority(vec![90, 50], 3), Some(50));
        assert_eq!(of_majority(vec![90], 3), None);
        assert_eq!(of_majority(vec![7], 1), Some(7));
    }
}

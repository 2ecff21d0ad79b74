//! Consistency checks, which detect a server whose state has diverged from the others'.
//!
//! The leader commits a `ConsistencyCheck` entry every minute. Each server takes a digest of its state at
//! that entry, and compares it with the digests of its peers.

use std::sync::Arc;
use std::time::Duration;

use allot_model::Digest;
use allot_raft::Member;
use allot_state::Command;
use futures_util::future::join_all;

use crate::server::Server;

const INTERVAL: Duration = Duration::from_secs(60);
/// How long a server may take to apply a consistency check and compute its digest.
pub const DIGEST_TIMEOUT: Duration = Duration::from_secs(5);

impl Server {
    pub async fn digests_at(&self, index: u64) -> Vec<(Member, Option<Digest>)> {
        let members = self.replica.members();
        let digests = join_all(members.iter().map(|member| self.digest_of(member.id, index))).await;
        members.into_iter().zip(digests).collect()
    }
}

pub async fn propose_while_leading(server: Arc<Server>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let has_changed = server.consistency_checks.newest() != Some(server.state().index());
        if has_changed && server.replica.leadership().borrow().leader_period.is_some() {
            // A failure needs no handling, because the next check serves the same purpose.
            server.commit(&Command::ConsistencyCheck).await.ok();
        }
    }
}

/// Returns an error if this server's state differs from that of the majority. Otherwise it never returns.
pub async fn compare_with_peers(server: &Server) -> anyhow::Error {
    let mut kept = server.consistency_checks.0.subscribe();
    loop {
        let checks = kept.borrow_and_update().clone();
        // Awaiting every digest also frees the copies of the state that a replay of the log has queued.
        let digests = join_all(checks.iter().map(|(_, digest)| digest.clone())).await;
        if let (Some((index, _)), Some(Some(own))) = (checks.front(), digests.first()) {
            let all: Vec<_> = server.digests_at(*index).await.into_iter().map(|(_, digest)| digest).collect();
            if all.iter().flatten().any(|other| other != own) {
                metrics::counter!("allot_state_mismatches_total").increment(1);
                tracing::error!(index, "the servers' states differ; see `allot cluster verify`");
            }
            if is_outvoted(*own, &all) {
                return anyhow::anyhow!(
                    "this server's state differs from that of the majority at entry {index}; keep a copy of {} \
                     for a bug report, empty it, and add the server again",
                    server.config.dir.display()
                );
            }
        }
        // This cannot fail, because the server owns the sender.
        let _ = kept.changed().await;
    }
}

fn is_outvoted(own: Digest, all: &[Option<Digest>]) -> bool {
    let is_majority =
        |digest: &Option<Digest>| all.iter().filter(|other| *other == digest).count() * 2 > all.len();
    all.iter().any(|digest| digest.is_some_and(|digest| digest != own) && is_majority(digest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_majority_of_all_the_members_outvotes_a_server() {
        let [own, other, third] = [1, 2, 3].map(|byte| Some(Digest([byte; 32])));
        let outvoted = |all: &[Option<Digest>]| is_outvoted(Digest([1; 32]), all);
        assert!(outvoted(&[own, other, other]));
        assert!(!outvoted(&[own, own, other]) && !outvoted(&[own, other, third]));
        assert!(!outvoted(&[own, other]) && !outvoted(&[own, None, None]));
        assert!(!outvoted(&[own, other, other, None, None]));
    }
}

//! Consistency checks, which detect a server whose state has diverged from the others'.
//!
//! The leader commits a `ConsistencyCheck` entry every minute. Each server takes a digest of its state at
//! that entry, and compares it with the digests of its peers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use allot_model::Digest;
use allot_raft::Member;
use allot_state::{Command, State, codec};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, join_all};
use tokio::sync::watch;

use crate::server::Server;

const INTERVAL: Duration = Duration::from_secs(60);
const KEPT: usize = 8;
/// How long a server may take to apply a consistency check and compute its digest.
pub(crate) const DIGEST_TIMEOUT: Duration = Duration::from_secs(5);

/// A digest that is computed when it is first awaited. Until then it keeps its copy of the state in memory.
type LazyDigest = Shared<BoxFuture<'static, Option<Digest>>>;

/// The latest consistency checks, newest first, each with its log index.
#[derive(Clone, Default)]
pub(crate) struct ConsistencyChecks(watch::Sender<VecDeque<(u64, LazyDigest)>>);

impl ConsistencyChecks {
    /// This is called on the thread that applies the log, so it only takes a cheap copy of the state.
    pub(crate) fn add(&self, state: &State) {
        let index = state.index();
        let state = state.clone();
        let digest =
            async move { tokio::task::spawn_blocking(move || codec::digest(&state).ok()).await.ok()? };
        self.0.send_modify(|kept| {
            kept.push_front((index, digest.boxed().shared()));
            kept.truncate(KEPT);
        });
    }

    /// Waits until this server has applied `index`. `None` if it has no digest for that entry.
    pub(crate) async fn digest(&self, index: u64) -> Option<Digest> {
        let mut kept = self.0.subscribe();
        let reached = |kept: &VecDeque<(u64, _)>| kept.front().is_some_and(|(newest, _)| *newest >= index);
        let digest = kept.wait_for(reached).await.ok()?.iter().find(|(at, _)| *at == index)?.1.clone();
        digest.await
    }

    fn newest(&self) -> Option<u64> {
        self.0.borrow().front().map(|(index, _)| *index)
    }
}

impl Server {
    pub(crate) async fn digests_at(&self, index: u64) -> Vec<(Member, Option<Digest>)> {
        let members = self.replica.members();
        let digests = join_all(members.iter().map(|member| self.digest_of(member.id, index))).await;
        members.into_iter().zip(digests).collect()
    }
}

pub(crate) async fn propose_while_leading(server: Arc<Server>) {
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
pub(crate) async fn compare_with_peers(server: &Server) -> anyhow::Error {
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

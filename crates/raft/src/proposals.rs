//! The write path. A proposal passes through one queue to the leader, and through another queue there into an
//! entry.
//!
//! Inside this module, [`Error::NotLeader`] guarantees that nothing was written. It is the only error that is
//! retried.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use openraft::errors::ClientWriteError;
use openraft::impls::ProgressResponder;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::peer::Failure;
use crate::queue::{Admitted, Batches, Outcome, ReadyBatch};
use crate::server::Server;
use crate::types::Batch;
use crate::{Applied, Error, Leadership, Preamble};

impl Server {
    pub async fn propose(&self, proposal: Bytes) -> Outcome {
        let admitted = self.general_budget.admit(proposal)?;
        let queue =
            |now: Leadership| if now.leader_period.is_some() { &self.to_log } else { &self.to_leader };
        self.through_leader(|now| queue(now).push(admitted.clone())).await
    }

    pub async fn propose_here(&self, proposal: Bytes) -> Outcome {
        self.check_bootstrapped()?;
        self.write(self.leader_budget.admit(proposal)?).await
    }

    /// Accepts a batch from a follower. Its proposals may end up in several entries, mixed with other
    /// proposals.
    pub async fn accept_forwarded(&self, proposals: Vec<Bytes>) -> Vec<Outcome> {
        // Followers learn of a new leader half a round trip before its leader period begins.
        if self.raft.is_leader() {
            let leading = self.wait_for_leadership(|now| now.leader_period.is_some());
            timeout(self.config.heartbeat, leading).await.ok();
        }
        let admit = |proposal| async { self.write(self.general_budget.admit(proposal)?).await };
        join_all(proposals.into_iter().map(admit)).await
    }

    async fn write(&self, admitted: Admitted) -> Outcome {
        self.leadership().leader_period.ok_or(Error::NotLeader)?;
        self.to_log.push(admitted).await
    }
}

/// Turns batches into entries, in the order in which their proposals were queued.
pub async fn write_batches(server: Arc<Server>, mut batches: Batches, preamble: Preamble) {
    while let Some(ReadyBatch { mut proposals, callers, slot }) = batches.next().await {
        // Only a server that has just started has to wait for the time.
        let time = timeout(server.leader_wait(), server.clock.wait_until_known()).await;
        let began = server.leadership();
        let (Ok(time), Some(_)) = (time, began.leader_period) else {
            callers.refuse(Error::NotLeader);
            continue;
        };
        metrics::counter!("allot_raft_entries_total").increment(1);
        metrics::counter!("allot_raft_proposals_total").increment(proposals.len() as u64);
        let (responder, written) = ProgressResponder::complete_only();
        let sent = std::time::Instant::now();
        let first = preamble(time);
        let unasked = usize::from(first.is_some());
        if let Some(first) = first {
            proposals.insert(0, first);
        }
        let batch = Batch { time_ms: time.now_ms, proposals };
        if server.raft.client_write_ff(batch, Some(responder)).await.is_err() {
            callers.refuse(Error::Stopped);
            continue;
        }
        let this = server.clone();
        server.lifecycle.spawn("a write", async move {
            // Even under another leader the entry may commit, and this server would then apply it and know
            // the reply.
            match await_batch(&this, began, slot, written, std::future::pending::<()>()).await {
                Some(Ok(Ok(entry))) => {
                    metrics::histogram!("allot_raft_commit_seconds").record(sent.elapsed());
                    let index = entry.log_id.index;
                    let replies = entry.data.into_iter().skip(unasked);
                    callers.answer(replies.map(|reply| Ok(Applied { index, reply })));
                }
                Some(Ok(Err(ClientWriteError::ForwardToLeader(_)))) => callers.refuse(Error::NotLeader),
                // This includes an entry that was truncated from this log, because it may survive in another
                // server's log.
                _ => callers.refuse(Error::Unknown),
            }
        });
    }
}

/// Sends batches to the leader.
pub async fn forward_batches(server: Arc<Server>, mut batches: Batches) {
    while let Some(ReadyBatch { proposals, callers, slot }) = batches.next().await {
        let began = server.leadership();
        let Some(leader) = began.leader.filter(|&id| id != server.me.id).and_then(|id| server.peer(id))
        else {
            callers.refuse(Error::NotLeader);
            continue;
        };
        let this = server.clone();
        server.lifecycle.spawn("a forward", async move {
            let replaced = this.wait_for_leadership(|now| now.leader.is_some() && now.leader != began.leader);
            match await_batch(&this, began, slot, leader.forward(proposals), replaced).await {
                Some(Ok(outcomes)) => callers.answer(outcomes),
                Some(Err(Failure::Undelivered(_))) => callers.refuse(Error::NotLeader),
                Some(Err(Failure::Unanswered(_))) | None => callers.refuse(Error::Unknown),
            }
        });
    }
}

/// Waits for a batch that is in flight. Once the leadership has changed from `began`, the batch releases its
/// slot so that later batches can go. It then gets a little longer to finish, unless `abandon` resolves
/// first.
async fn await_batch<T>(
    server: &Server,
    began: Leadership,
    slot: OwnedSemaphorePermit,
    flight: impl Future<Output = T>,
    abandon: impl Future,
) -> Option<T> {
    let give_up = async {
        server.wait_for_leadership(|now| *now != began).await;
        drop(slot);
        timeout(server.leader_wait(), abandon).await.ok();
    };
    tokio::select! {
        biased;
        outcome = flight => Some(outcome),
        () = give_up => None,
    }
}

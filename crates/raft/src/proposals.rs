//! The way of a proposal: through a queue to the leader, and through a queue there into an entry.
//!
//! Inside this module, [`Error::NotLeader`] promises that nothing was written. It alone is ever retried.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::future::join_all;
use openraft::errors::ClientWriteError;
use openraft::impls::ProgressResponder;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::consensus::Batch;
use crate::leadership::until;
use crate::peer::Failure;
use crate::queue::{self, Admitted, Batches, Budget, Departure, Outcome, Queue};
use crate::server::Server;
use crate::{Error, Leadership};

/// A proposal that a majority has flushed and the leader's machine has applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Applied {
    /// The index of its entry, which it may share with other proposals.
    pub index: u64,
    pub reply: Bytes,
}

pub struct Proposals {
    /// For proposals that can come through any server.
    anyone: Budget,
    /// For the leader's own, so that a flood of the others cannot shut them out.
    leader: Budget,
    to_log: Queue,
    to_leader: Queue,
}

impl Proposals {
    /// Also returns what [`write_batches`] and [`forward_batches`] take, in that order.
    pub fn new() -> (Self, Batches, Batches) {
        let (to_log, writes) = queue::channel();
        let (to_leader, forwards) = queue::channel();
        (Self { anyone: Budget::default(), leader: Budget::default(), to_log, to_leader }, writes, forwards)
    }
}

impl Server {
    pub async fn propose(&self, proposal: Bytes) -> Outcome {
        let Proposals { anyone, to_log, to_leader, .. } = &self.proposals;
        let admitted = anyone.admit(proposal)?;
        self.through_leader(|now| {
            if now.leader_period.is_some() { to_log } else { to_leader }.push(admitted.clone())
        })
        .await
    }

    pub async fn propose_here(&self, proposal: Bytes) -> Outcome {
        self.check_founded()?;
        self.write(self.proposals.leader.admit(proposal)?).await
    }

    /// Takes in a batch from a follower. Its proposals may end up in several entries, beside those of others.
    pub async fn accept_forwarded(&self, proposals: Vec<Bytes>) -> Vec<Outcome> {
        self.await_spell().await;
        let admit = |proposal| async { self.write(self.proposals.anyone.admit(proposal)?).await };
        join_all(proposals.into_iter().map(admit)).await
    }

    async fn write(&self, admitted: Admitted) -> Outcome {
        self.leadership().leader_period.ok_or(Error::NotLeader)?;
        self.proposals.to_log.push(admitted).await
    }
}

/// Turns batches into entries, in the order in which their proposals were queued.
pub async fn write_batches(server: Arc<Server>, mut batches: Batches) {
    while let Some(Departure { proposals, callers, slot }) = batches.next().await {
        let began = server.leadership();
        if began.leader_period.is_none() {
            callers.refuse(Error::NotLeader);
            continue;
        }
        metrics::counter!("allot_raft_entries_total").increment(1);
        metrics::counter!("allot_raft_proposals_total").increment(proposals.len() as u64);
        let (responder, written) = ProgressResponder::complete_only();
        let sent = std::time::Instant::now();
        let batch = Batch { time_ms: wall_clock_ms(), proposals };
        if server.raft.client_write_ff(batch, Some(responder)).await.is_err() {
            callers.refuse(Error::Stopped);
            continue;
        }
        let this = server.clone();
        server.lifecycle.spawn("a write", async move {
            // Even under another leader the entry may commit, and this server would then apply it and know the reply.
            match follow(&this, began, slot, written, std::future::pending()).await {
                Some(Ok(Ok(entry))) => {
                    metrics::histogram!("allot_raft_commit_seconds").record(sent.elapsed());
                    let index = entry.log_id.index;
                    callers.answer(entry.data.into_iter().map(|reply| Ok(Applied { index, reply })));
                }
                Some(Ok(Err(ClientWriteError::ForwardToLeader(_)))) => callers.refuse(Error::NotLeader),
                // This includes an entry that was cut from this log, since it may live on in another.
                _ => callers.refuse(Error::Unknown),
            }
        });
    }
}

/// Sends batches to the leader.
pub async fn forward_batches(server: Arc<Server>, mut batches: Batches) {
    while let Some(Departure { proposals, callers, slot }) = batches.next().await {
        let began = server.leadership();
        let Some(leader) = began.leader.filter(|&id| id != server.me.id).and_then(|id| server.peer(id))
        else {
            callers.refuse(Error::NotLeader);
            continue;
        };
        let this = server.clone();
        server.lifecycle.spawn("a forward", async move {
            let replaced = async {
                until(&this.leadership, |now| now.leader.is_some() && now.leader != began.leader).await;
            };
            match follow(&this, began, slot, leader.forward(proposals), replaced).await {
                Some(Ok(outcomes)) => callers.answer(outcomes),
                Some(Err(Failure::Undelivered(_))) => callers.refuse(Error::NotLeader),
                Some(Err(Failure::Unanswered(_))) | None => callers.refuse(Error::Unknown),
            }
        });
    }
}

/// Waits for a batch that is in flight. Once the leadership that it began under is over, the batch stops holding up
/// those behind it, and is given a little longer to finish, unless that becomes `hopeless`.
async fn follow<T>(
    server: &Server,
    began: Leadership,
    slot: OwnedSemaphorePermit,
    flight: impl Future<Output = T>,
    hopeless: impl Future<Output = ()>,
) -> Option<T> {
    let give_up = async {
        until(&server.leadership, |now| *now != began).await;
        drop(slot);
        timeout(server.patience(), hopeless).await.ok();
    };
    tokio::select! {
        biased;
        outcome = flight => Some(outcome),
        () = give_up => None,
    }
}

pub fn wall_clock_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

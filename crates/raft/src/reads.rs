//! Linearizable reads by ReadIndex: ask a confirmed leader for its commit index, and wait until that is
//! applied here.

use std::sync::Arc;
use std::time::Duration;

use openraft::ReadPolicy;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::Error;
use crate::server::Server;

pub const MAX_WAITING: usize = 16_384;
/// How long a read waits for this server to apply what the leader has committed.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);

impl Server {
    pub async fn read_barrier(&self) -> Result<u64, Error> {
        let index = self.through_leader(|_| self.join_next_round()).await?;
        let mut progress = self.progress.clone();
        let caught_up = async {
            let now = progress.wait_for(|now| now.published >= Some(index)).await;
            now.ok().and_then(|now| now.published).ok_or(Error::Stopped)
        };
        let leaderless = async {
            loop {
                self.wait_for_leadership(|now| now.leader.is_none()).await;
                if timeout(self.leader_wait(), self.wait_for_leadership(|now| now.leader.is_some()))
                    .await
                    .is_err()
                {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            published = timeout(CATCH_UP_TIMEOUT, caught_up) => published.unwrap_or(Err(Error::Busy)),
            () = leaderless => Err(Error::NoLeader),
        }
    }

    async fn join_next_round(&self) -> Result<u64, Error> {
        let (reader, index) = oneshot::channel();
        match self.readers.try_send(reader) {
            Ok(()) => index.await.map_err(|_| Error::NotLeader),
            Err(mpsc::error::TrySendError::Full(_)) => Err(Error::Busy),
            Err(mpsc::error::TrySendError::Closed(_)) => Err(Error::Stopped),
        }
    }

    /// An index that covers everything acknowledged so far, if this server leads and a quorum confirms it
    /// now.
    pub async fn read_index_here(&self) -> Option<u64> {
        let linearizer = self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await.ok()?;
        Some(linearizer.read_log_id().index())
    }
}

/// Asks the leader once for all the waiting readers. A reader that arrives during a round waits for the next,
/// because this round may have been answered before a write that the reader has already seen.
pub async fn serve_rounds(server: Arc<Server>, mut waiting: mpsc::Receiver<oneshot::Sender<u64>>) {
    loop {
        let mut readers = Vec::new();
        if waiting.recv_many(&mut readers, MAX_WAITING).await == 0 {
            return;
        }
        let began = server.leadership();
        let ask = async {
            match began.leader? {
                leader if leader == server.me.id => server.read_index_here().await,
                leader => server.peer(leader)?.read_index(server.leader_wait()).await.ok()?,
            }
        };
        let index = tokio::select! {
                    index = ask => index,
        _ = server.wait_for_leadership(|now| *now != began) => None,
                };
        if let Some(index) = index {
            for reader in readers {
                reader.send(index).ok();
            }
        }
    }
}

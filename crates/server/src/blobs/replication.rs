//! Takes a client's pieces, and passes each on as it comes, so that any server can go on with the upload.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allot_cache::Error as StoreError;
use allot_raft::ServerId;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::room::{self, Shortage};
use super::uploads::{Piece, Receipt};
use crate::error::{Error, Result};
use crate::server::Server;

/// How long an upload waits for a server that the majority does not need. One that it leaves behind fetches the blob later.
const STRAGGLERS_WAIT: Duration = Duration::from_secs(1);
/// How long one call spends on a server that has fallen behind.
const CATCHING_UP: Duration = Duration::from_secs(1);

impl Server {
    pub(crate) async fn accept_piece(&self, piece: Piece) -> Result<Receipt, StoreError> {
        let accept = move |depot: &super::Depot| {
            let has_room = |bytes| room::check(&depot.folder, bytes);
            depot
                .uploads
                .accept(&piece, &depot.store, has_room)
                .inspect_err(|_| depot.uploads.abandon(&piece))
        };
        self.depot.on_disk(accept).await
    }

    pub(crate) fn knows_upload(&self, piece: &Piece) -> bool {
        self.depot.uploads.knows(piece.upload)
    }

    /// The receipt says `whole` once a majority of the servers has the blob on disk.
    pub(crate) async fn replicate(self: &Arc<Self>, piece: Piece) -> Result<Receipt> {
        // A learner counts for nothing here either, and fetches the blob later.
        let mut peers = self.replica.voters();
        let majority = peers.len() / 2 + 1;
        let needed = majority - usize::from(peers.remove(&self.replica.me().id));
        let end = piece.offset + piece.data.len() as u64;
        let mut behind = &peers - &self.depot.uploads.dropped(piece.upload);
        // Spawned, so that a straggler still gets the last piece after the client has its answer.
        let mut sending: FuturesUnordered<_> = behind
            .iter()
            .map(|&peer| {
                let server = self.clone();
                let piece = piece.clone();
                tokio::spawn(async move { (peer, server.send_piece(peer, piece).await) })
            })
            .collect();
        let mut shortage = Shortage::among(self.replica.voters().len());
        let own = match self.accept_piece(piece.clone()).await {
            Ok(receipt) => receipt,
            Err(StoreError::Mismatch) => {
                return Err(Error::invalid_argument(
                    "the bytes do not match their checksum; did the file change while it was read?",
                ));
            }
            Err(error) => {
                let cause = error.to_string();
                shortage.note(&cause)?;
                // The peers' answers tell whether the client should try one of them.
                while Shortage::explains(&cause)
                    && let Some(Ok((_, answer))) = sending.next().await
                {
                    answer.map(drop).or_else(|cause| shortage.note(&cause))?;
                }
                return Err(Error::unavailable(format!("cannot store the blob: {cause}")));
            }
        };

        let mut holders = BTreeSet::new();
        let mut deadline = None;
        loop {
            if holders.len() >= needed && deadline.is_none() {
                deadline = Some(Instant::now() + if own.whole { Duration::ZERO } else { STRAGGLERS_WAIT });
            }
            let next = match deadline {
                Some(deadline) => timeout_at(deadline, sending.next()).await.ok().flatten(),
                None => sending.next().await,
            };
            let Some(answer) = next else { break };
            if let Ok((_, Err(cause))) = &answer {
                shortage.note(cause)?;
            }
            if let Ok((peer, Ok(receipt))) = answer
                && if own.whole { receipt.whole } else { receipt.received >= end.min(own.received) }
            {
                behind.remove(&peer);
                holders.insert(peer);
            }
        }
        self.depot.uploads.drop_peers(piece.upload, behind);
        if !own.whole || holders.len() >= needed {
            return Ok(own);
        }
        let whole = self.catch_up(&piece, &peers - &holders, needed - holders.len()).await?;
        Ok(Receipt { whole, ..own })
    }

    /// Sends this server's copy to peers that lack a part of it. Returns whether `needed` of them now have it whole.
    async fn catch_up(&self, piece: &Piece, peers: BTreeSet<ServerId>, mut needed: usize) -> Result<bool> {
        let mut causes = Vec::new();
        let mut shortage = Shortage::among(self.replica.voters().len());
        for peer in peers {
            match self.bring_up(peer, piece).await {
                Ok(false) => return Ok(false),
                Ok(true) if needed == 1 => return Ok(true),
                Ok(true) => needed -= 1,
                Err(cause) => shortage.note(&cause).map(|()| causes.push(cause))?,
            }
        }
        Err(Error::unavailable(format!("too few servers can store the blob: {}", causes.join("; "))))
    }

    async fn bring_up(&self, peer: ServerId, piece: &Piece) -> Result<bool, String> {
        let began = Instant::now();
        let mut receipt = self
            .send_piece(peer, Piece { offset: piece.size, data: Default::default(), ..piece.clone() })
            .await?;
        while !receipt.whole && began.elapsed() < CATCHING_UP {
            let data =
                self.read_here(piece.digest, receipt.received).await.map_err(|error| error.to_string())?;
            receipt =
                self.send_piece(peer, Piece { offset: receipt.received, data, ..piece.clone() }).await?;
        }
        Ok(receipt.whole)
    }
}

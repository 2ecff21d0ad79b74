//! Replicates an upload. Each piece goes to the other servers as it arrives, so the client can continue on any of them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allot_raft::ServerId;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use crate::blob_store::{Piece, UploadProgress};
use crate::error::{Code, Error, Result};
use crate::server::Server;

/// How long an upload waits for a server that the majority does not need. A server that is left behind gets the
/// blob by repair.
const SLOW_PEER_WAIT: Duration = Duration::from_secs(1);
/// How long one call spends on sending earlier pieces to a server that has fallen behind.
const CATCH_UP_TIME: Duration = Duration::from_secs(1);

impl Server {
    /// Stores a piece here and on the other voters. The result is `complete` once a majority has the whole blob.
    pub async fn replicate(self: &Arc<Self>, piece: Piece) -> Result<UploadProgress> {
        // Learners do not count towards the majority, and get the blob by repair.
        let mut peers = self.replica.voters();
        let mut full_disks = FullDisks::among(peers.len());
        let majority = peers.len() / 2 + 1;
        let peers_needed = majority - usize::from(peers.remove(&self.replica.me().id));
        let end = piece.offset + piece.data.len() as u64;
        let mut behind = &peers - &self.blobs.uploads.lagging_peers(piece.upload);
        // The calls are spawned, so that a slow peer still gets the last piece after the client has its answer.
        let mut sending: FuturesUnordered<_> = behind
            .iter()
            .map(|&peer| {
                let server = self.clone();
                let piece = piece.clone();
                tokio::spawn(async move { (peer, server.send_piece(peer, piece).await) })
            })
            .collect();
        let own = match self.blobs.store_piece(piece.clone()).await {
            Ok(progress) => progress,
            Err(error) if error.code == Code::InvalidArgument => return Err(error),
            Err(error) => {
                full_disks.count(&error)?;
                // If this disk is full, the peers' answers tell whether the client should try one of them.
                while error.code == Code::ResourceExhausted
                    && let Some(Ok((_, answer))) = sending.next().await
                {
                    if let Err(error) = answer {
                        full_disks.count(&error)?;
                    }
                }
                return Err(Error::unavailable(format!("cannot store the blob: {error}")));
            }
        };

        let has_piece = |peer: UploadProgress| {
            if own.complete { peer.complete } else { peer.received >= end.min(own.received) }
        };
        let mut stored = BTreeSet::new();
        let mut deadline = None;
        loop {
            if stored.len() >= peers_needed && deadline.is_none() {
                deadline = Some(Instant::now() + if own.complete { Duration::ZERO } else { SLOW_PEER_WAIT });
            }
            let next = match deadline {
                Some(deadline) => timeout_at(deadline, sending.next()).await.ok().flatten(),
                None => sending.next().await,
            };
            match next {
                None => break,
                Some(Ok((_, Err(error)))) => full_disks.count(&error)?,
                Some(Ok((peer, Ok(progress)))) if has_piece(progress) => {
                    behind.remove(&peer);
                    stored.insert(peer);
                }
                Some(_) => {}
            }
        }
        self.blobs.uploads.add_lagging_peers(piece.upload, behind);
        if !own.complete || stored.len() >= peers_needed {
            return Ok(own);
        }
        let complete = self.catch_up_peers(&piece, &peers - &stored, peers_needed - stored.len()).await?;
        Ok(UploadProgress { complete, ..own })
    }

    /// Sends this server's copy to peers that lack a part of it. Returns whether `needed` of them now have all of it.
    async fn catch_up_peers(
        &self,
        piece: &Piece,
        peers: BTreeSet<ServerId>,
        mut needed: usize,
    ) -> Result<bool> {
        let mut causes = Vec::new();
        let mut full_disks = FullDisks::among(self.replica.voters().len());
        for peer in peers {
            match self.catch_up(peer, piece).await {
                Ok(false) => return Ok(false),
                Ok(true) if needed == 1 => return Ok(true),
                Ok(true) => needed -= 1,
                Err(error) => {
                    full_disks.count(&error)?;
                    causes.push(error.message);
                }
            }
        }
        Err(Error::unavailable(format!("too few servers can store the blob: {}", causes.join("; "))))
    }

    async fn catch_up(&self, peer: ServerId, piece: &Piece) -> Result<bool> {
        let began = Instant::now();
        // An empty piece only asks how much the peer has.
        let probe = Piece { offset: piece.size, data: Default::default(), ..piece.clone() };
        let mut progress = self.send_piece(peer, probe).await?;
        while !progress.complete && began.elapsed() < CATCH_UP_TIME {
            let offset = progress.received;
            let data = self.blobs.read_piece(piece.digest, offset).await.map_err(Error::unavailable)?;
            progress = self.send_piece(peer, Piece { offset, data, ..piece.clone() }).await?;
        }
        Ok(progress.complete)
    }
}

/// Counts the servers that have too little disk space for one blob.
struct FullDisks {
    servers: usize,
    full: usize,
}

impl FullDisks {
    fn among(servers: usize) -> Self {
        Self { servers, full: 0 }
    }

    /// Takes one server's failure. Once no majority can store the blob, returns an error that clients do not retry.
    fn count(&mut self, error: &Error) -> Result<()> {
        self.full += usize::from(error.code == Code::ResourceExhausted);
        if self.full * 2 < self.servers {
            return Ok(());
        }
        Err(Error::resource_exhausted(format!("too few servers have room for the file: {error}")))
    }
}

//! Repair: the cache actor's child that fetches missing copies from other servers.

use std::sync::Arc;
use std::time::Duration;

use allot_model::Digest;
use allot_raft::ServerId;
use ractor::{Actor, ActorProcessingErr, ActorRef};

use crate::blob_store::CacheMessage;
use crate::server::Server;

/// The wait before a copy that could not be fetched is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Asks for a copy of each of these blobs. The answer is [`CacheMessage::RepairEnded`].
pub struct Repair(pub Vec<Digest>);

pub struct Repairer;

impl Actor for Repairer {
    type Msg = Repair;
    type State = Arc<Server>;
    type Arguments = Arc<Server>;

    async fn pre_start(
        &self,
        _: ActorRef<Repair>,
        server: Arc<Server>,
    ) -> Result<Arc<Server>, ActorProcessingErr> {
        Ok(server)
    }

    async fn handle(
        &self,
        _: ActorRef<Repair>,
        Repair(digests): Repair,
        server: &mut Arc<Server>,
    ) -> Result<(), ActorProcessingErr> {
        let mut fetched = Vec::new();
        let mut missing = Vec::new();
        let mut peers = server.peers();
        for digest in server.blobs.faulty_among(digests).await? {
            let blob = server.state().blobs().get(digest).cloned();
            let Some(size) = blob.filter(|blob| blob.object.is_none()).map(|blob| blob.size) else {
                continue;
            };
            if !server.blobs.uploads.is_receiving(digest) && fetch(server, digest, size, &mut peers).await {
                fetched.push(digest);
            } else {
                missing.push(digest);
            }
        }
        metrics::gauge!("allot_cache_missing_copies").set(missing.len() as f64);
        if !missing.is_empty() {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        server.blobs.tell_cache_actor(CacheMessage::RepairEnded { fetched, missing });
        Ok(())
    }
}

/// Returns whether this server now has a copy. The peer that supplies it moves to the front of `peers`.
async fn fetch(server: &Server, digest: Digest, size: u64, peers: &mut [ServerId]) -> bool {
    // An upload may have brought the blob since the batch began.
    if server.blobs.faulty_among(vec![digest]).await.is_ok_and(|faulty| faulty.is_empty()) {
        return true;
    }
    for position in 0..peers.len() {
        match fetch_from(server, peers[position], digest, size).await {
            Ok(()) => {
                tracing::info!("fetched a copy of blob {digest}");
                metrics::counter!("allot_cache_repairs_total").increment(1);
                peers.swap(0, position);
                return true;
            }
            Err(cause) => tracing::debug!("cannot fetch blob {digest}: {cause}"),
        }
    }
    false
}

async fn fetch_from(server: &Server, peer: ServerId, digest: Digest, size: u64) -> anyhow::Result<()> {
    let blobs = &server.blobs;
    let mut incoming = blobs.run_blocking(move |blobs| Ok(blobs.files.receive(digest)?)).await?;
    while incoming.received() < size {
        let remaining = size - incoming.received();
        blobs.make_room(remaining).await?;
        blobs.run_blocking(move |blobs| Ok(blobs.space.check(remaining)?)).await?;
        let piece = server.read_piece_from(peer, digest, incoming.received()).await?;
        anyhow::ensure!(!piece.is_empty(), "the peer's copy is short");
        incoming = blobs.run_blocking(move |_| Ok(incoming.append(&piece).map(|()| incoming)?)).await?;
    }
    Ok(blobs.run_blocking(move |blobs| blobs.files.commit(incoming)).await?)
}

//! Reading a blob from this server's copy, or else from another's.

use allot_cache::Error as StoreError;
use allot_model::Digest;
use allot_raft::ServerId;
use bytes::Bytes;
use futures_util::future::join_all;

use crate::error::{Error, Result};
use crate::server::Server;

impl Server {
    /// A copy that is missing or damaged is noted for repair.
    pub(crate) async fn read_here(&self, digest: Digest, offset: u64) -> Result<Bytes, StoreError> {
        let read = self.depot.on_disk(move |depot| depot.store.read(digest, offset)).await;
        read.map(Bytes::from).inspect_err(|error| self.note_fault(digest, error))
    }

    pub(crate) async fn read_anywhere(&self, digest: Digest, offset: u64) -> Result<Bytes> {
        let cause = match self.read_here(digest, offset).await {
            Ok(piece) => return Ok(piece),
            Err(cause) => cause,
        };
        for peer in self.peers() {
            if let Ok(piece) = self.read_from(peer, digest, offset).await {
                return Ok(piece);
            }
        }
        let (lost, is_certain) = self.lost_among(vec![digest]).await;
        Err(match lost.is_empty() || !is_certain {
            true => Error::unavailable(format!("no server can give blob {digest} just now: {cause}")),
            false => Error::not_found(format!(
                "every copy of blob {digest} is lost or damaged; upload the file again"
            )),
        })
    }

    pub(crate) async fn absent_here(&self, mut digests: Vec<Digest>) -> Result<Vec<Digest>, StoreError> {
        let absent = move |depot: &super::Depot| {
            digests.retain(|digest| !depot.store.has(*digest));
            Ok(digests)
        };
        self.depot.on_disk(absent).await
    }

    /// Those of which no server that answers has a copy, and whether all did answer.
    pub(crate) async fn lost_among(&self, digests: Vec<Digest>) -> (Vec<Digest>, bool) {
        let mut lost = self.absent_here(digests).await.unwrap_or_default();
        let mut is_certain = true;
        if !lost.is_empty() {
            for absent in join_all(self.peers().map(|peer| self.absent_at(peer, lost.clone()))).await {
                is_certain &= absent.is_some();
                lost.retain(|digest| absent.as_ref().is_none_or(|absent| absent.contains(digest)));
            }
        }
        (lost, is_certain)
    }

    /// The leader first, since it is known to be up.
    pub(super) fn peers(&self) -> impl Iterator<Item = ServerId> + use<> {
        let me = self.replica.me().id;
        let leader = self.replica.leadership().borrow().leader;
        let mut peers: Vec<_> =
            self.replica.members().iter().map(|member| member.id).filter(|id| *id != me).collect();
        peers.sort_by_key(|peer| Some(*peer) != leader);
        peers.into_iter()
    }
}

//! Makes this server's copies match the index: it fetches what is missing or damaged, and deletes what is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use allot_cache::Error;
use allot_model::Digest;
use allot_raft::ServerId;
use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use tokio::time::{Instant, sleep, timeout};

use super::room;
use super::uploads::HELD_FOR;
use crate::server::Server;

const PAUSE: Duration = Duration::from_secs(1);
/// Copies whose size and times are looked at between pauses.
const CHECKED_AT_ONCE: usize = 256;
/// After this a copy is read whole again, in case its disk has rotted.
const TRUSTED_FOR: Duration = Duration::from_secs(7 * 86_400);

/// The blobs that this server may lack.
#[derive(Default)]
pub(super) struct Repairs(Mutex<BTreeSet<Digest>>);

impl Repairs {
    fn set(&self) -> MutexGuard<'_, BTreeSet<Digest>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) async fn follow_index(server: Arc<Server>) {
    // A file that is not in the index may belong to an upload that was whole before this server started.
    let found = server.depot.on_disk(|depot| Ok(depot.store.list()?)).await.unwrap_or_default();
    let mut strays: BTreeMap<_, _> =
        found.into_iter().map(|digest| (digest, Instant::now() + HELD_FOR)).collect();
    let mut seen = OrdMap::new();
    let following = async {
        loop {
            let state = server.state();
            for change in seen.diff(state.blobs().all()) {
                match change {
                    DiffItem::Add(digest, _) => {
                        strays.remove(digest);
                        server.ask_repair(*digest);
                    }
                    DiffItem::Remove(digest, _) => drop(strays.insert(*digest, Instant::now())),
                    DiffItem::Update { .. } => {}
                }
            }
            seen = state.blobs().all().clone();
            metrics::gauge!("allot_cache_bytes").set(state.blobs().bytes() as f64);
            metrics::gauge!("allot_cache_blobs").set(seen.len() as f64);
            let released =
                server.depot.on_disk(move |depot| Ok(depot.uploads.sweep(&state))).await.unwrap_or_default();
            strays.extend(
                released
                    .into_iter()
                    .filter(|digest| !seen.contains_key(digest))
                    .map(|digest| (digest, Instant::now())),
            );
            server.delete(&mut strays).await;
            sleep(PAUSE / 4).await;
        }
    };
    tokio::join!(following, server.repair());
}

/// Goes round all the copies for ever, and rests at least as long as it works.
pub(crate) async fn check_copies(server: Arc<Server>) {
    let mut after = Unbounded;
    loop {
        let batch: Vec<_> = server
            .state()
            .blobs()
            .all()
            .range((after, Unbounded))
            .take(CHECKED_AT_ONCE)
            .map(|(digest, _)| *digest)
            .collect();
        after = batch.get(CHECKED_AT_ONCE - 1).map_or(Unbounded, |last| Excluded(*last));
        let began = Instant::now();
        let check = move |depot: &super::Depot| {
            Ok(Vec::from_iter(
                batch
                    .into_iter()
                    .filter_map(|digest| Some((digest, depot.store.check(digest, TRUSTED_FOR).err()?))),
            ))
        };
        for (digest, error) in server.depot.on_disk(check).await.unwrap_or_default() {
            server.note_fault(digest, &error);
        }
        sleep(PAUSE.max(began.elapsed())).await;
    }
}

impl Server {
    pub(super) fn note_fault(&self, digest: Digest, error: &Error) {
        match error {
            Error::Mismatch => {
                tracing::warn!("the copy of blob {digest} was damaged, and is dropped");
                metrics::counter!("allot_cache_damaged_copies_total").increment(1);
            }
            Error::Absent => {}
            Error::Busy => return,
            Error::Io(error) => return tracing::warn!("cannot read blob {digest}: {error}"),
        }
        self.ask_repair(digest);
    }

    fn ask_repair(&self, digest: Digest) {
        self.depot.repairs.set().insert(digest);
        self.depot.bell.notify_one();
    }

    async fn repair(&self) {
        loop {
            let asked = Vec::from_iter(std::mem::take(&mut *self.depot.repairs.set()));
            let mut left = Vec::new();
            let mut peers = Vec::from_iter(self.peers());
            for digest in self.absent_here(asked).await.unwrap_or_default() {
                let Some(size) = self.state().blobs().get(digest).map(|blob| blob.size) else { continue };
                if self.depot.uploads.is_arriving(digest) || !self.fetch(digest, size, &mut peers).await {
                    left.push(digest);
                }
            }
            metrics::gauge!("allot_cache_missing_copies").set(left.len() as f64);
            if left.is_empty() {
                self.depot.bell.notified().await;
            } else {
                self.depot.repairs.set().extend(left);
                sleep(PAUSE).await;
            }
        }
    }

    /// The peer that gives it is asked first the next time.
    async fn fetch(&self, digest: Digest, size: u64, peers: &mut [ServerId]) -> bool {
        if self.absent_here(vec![digest]).await.is_ok_and(|absent| absent.is_empty()) {
            return true;
        }
        for at in 0..peers.len() {
            match self.fetch_from(peers[at], digest, size).await {
                Ok(()) => {
                    tracing::info!("fetched a copy of blob {digest}");
                    metrics::counter!("allot_cache_repairs_total").increment(1);
                    peers.swap(0, at);
                    return true;
                }
                Err(cause) => tracing::debug!("cannot fetch blob {digest}: {cause}"),
            }
        }
        false
    }

    async fn fetch_from(&self, peer: ServerId, digest: Digest, size: u64) -> anyhow::Result<()> {
        let mut incoming = self.depot.on_disk(move |depot| Ok(depot.store.receive(digest)?)).await?;
        while incoming.received() < size {
            let left = size - incoming.received();
            self.depot.on_disk(move |depot| Ok(room::check(&depot.folder, left)?)).await?;
            let piece =
                self.read_from(peer, digest, incoming.received()).await.map_err(anyhow::Error::msg)?;
            anyhow::ensure!(!piece.is_empty(), "the peer's copy is short");
            incoming = self.depot.on_disk(move |_| Ok(incoming.append(&piece).map(|()| incoming)?)).await?;
        }
        self.depot.on_disk(move |depot| depot.store.commit(incoming)).await?;
        // It may have been evicted on the way, and its deletion have come too soon.
        self.delete(&mut BTreeMap::from([(digest, Instant::now())])).await;
        Ok(())
    }

    /// Deletes the files that are due, unless the index or an upload has them. Those that are settled leave `strays`.
    async fn delete(&self, strays: &mut BTreeMap<Digest, Instant>) {
        let due: Vec<_> =
            strays.iter().filter(|(_, due)| **due <= Instant::now()).map(|(digest, _)| *digest).collect();
        // A server that lags may not know yet that a blob has come back.
        if due.is_empty() || !matches!(timeout(PAUSE, self.fresh_state()).await, Ok(Ok(_))) {
            return;
        }
        let states = self.states.clone();
        let delete = move |depot: &super::Depot| {
            let is_settled = |digest: &Digest| {
                let remove =
                    || states.borrow().blobs().get(*digest).is_some() || depot.store.remove(*digest).is_ok();
                depot.uploads.unless_held(*digest, remove) == Some(true)
            };
            Ok(Vec::from_iter(due.into_iter().filter(is_settled)))
        };
        for digest in self.depot.on_disk(delete).await.unwrap_or_default() {
            strays.remove(&digest);
        }
    }
}

//! The cache actor, which keeps this server's copies in step with the replicated index of blobs.
//!
//! One runs on every server, under a supervisor. It deletes the copies that the index has dropped and, on the
//! leader, decides what to evict. Slow disk and network work goes to two children, so that it delays neither:
//! the [`Repairer`] fetches missing copies, and the [`Scrubber`] looks for damaged ones. If any of the three fails,
//! all start again, and work out from the index and the disk what is left to do.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use allot_model::Digest;
use allot_policy::CacheLimits;
use allot_state::{Blob, Command};
use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::time::{Instant, timeout};

use super::repair::{Repair, Repairer};
use super::scrub::Scrubber;
use crate::blob_store::{BlobStore, CacheMessage, KEEP_COMPLETE_FOR};
use crate::server::Server;

/// The time between comparisons with the index, so that blobs are handled in batches.
const TICK: Duration = Duration::from_millis(250);
const QUORUM_TIMEOUT: Duration = Duration::from_secs(1);

pub struct CacheActor;

pub struct CacheState {
    server: Arc<Server>,
    repairer: ActorRef<Repair>,
    /// The index as it was at the last tick.
    index: OrdMap<Digest, Arc<Blob>>,
    /// Files that may not be in the index, each with the time from which it may be deleted.
    unindexed: BTreeMap<Digest, Instant>,
    /// Blobs that may have no good copy here, and that the repairer has yet to be given.
    missing: BTreeSet<Digest>,
    /// The repairer gets one batch at a time, which bounds its mailbox.
    is_repairing: bool,
}

impl Actor for CacheActor {
    type Msg = CacheMessage;
    type State = CacheState;
    type Arguments = Arc<Server>;

    async fn pre_start(
        &self,
        myself: ActorRef<CacheMessage>,
        server: Arc<Server>,
    ) -> Result<CacheState, ActorProcessingErr> {
        // A file that is not in the index may be an upload that is complete, and not yet committed to the log.
        let files = server.blobs.run_blocking(|blobs| Ok(blobs.files.list()?)).await.unwrap_or_default();
        let unindexed =
            files.into_iter().map(|digest| (digest, Instant::now() + KEEP_COMPLETE_FOR)).collect();
        *server.blobs.cache_actor.lock() = Some(myself.clone());
        let (repairer, _) = Actor::spawn_linked(None, Repairer, server.clone(), myself.get_cell()).await?;
        Actor::spawn_linked(None, Scrubber, server.clone(), myself.get_cell()).await?;
        myself.cast(CacheMessage::Tick)?;
        Ok(CacheState {
            server,
            repairer,
            index: OrdMap::new(),
            unindexed,
            missing: BTreeSet::new(),
            is_repairing: false,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<CacheMessage>,
        message: CacheMessage,
        cache: &mut CacheState,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            CacheMessage::Tick => {
                cache.follow_index().await;
                cache.delete_unindexed().await;
                cache.evict().await;
                myself.send_after(TICK, || CacheMessage::Tick);
            }
            CacheMessage::CopyLost(digest) => {
                cache.missing.insert(digest);
            }
            CacheMessage::RepairEnded { fetched, missing } => {
                cache.is_repairing = false;
                cache.missing.extend(missing);
                // A blob may have been evicted, and its file deleted, while the copy was being fetched.
                cache.unindexed.extend(fetched.into_iter().map(|digest| (digest, Instant::now())));
            }
        }
        if !cache.is_repairing && !cache.missing.is_empty() {
            cache.is_repairing = true;
            cache.repairer.cast(Repair(std::mem::take(&mut cache.missing).into_iter().collect()))?;
        }
        Ok(())
    }
}

impl CacheState {
    async fn follow_index(&mut self) {
        let state = self.server.state();
        for change in self.index.diff(state.blobs().all()) {
            match change {
                DiffItem::Add(digest, _) => {
                    self.unindexed.remove(digest);
                    self.missing.insert(*digest);
                }
                DiffItem::Remove(digest, _) => {
                    self.unindexed.insert(*digest, Instant::now());
                }
                DiffItem::Update { .. } => {}
            }
        }
        self.index = state.blobs().all().clone();
        metrics::gauge!("allot_cache_bytes").set(state.blobs().bytes() as f64);
        metrics::gauge!("allot_cache_blobs").set(self.index.len() as f64);
        let ended = self.server.blobs.run_blocking(move |blobs| Ok(blobs.uploads.remove_ended(&state))).await;
        let uncommitted =
            ended.unwrap_or_default().into_iter().filter(|digest| !self.index.contains_key(digest));
        self.unindexed.extend(uncommitted.map(|digest| (digest, Instant::now())));
    }

    /// Deletes the files that are due, unless the index lists them or an upload needs them.
    async fn delete_unindexed(&mut self) {
        let due = self.unindexed.iter().filter(|(_, from)| **from <= Instant::now());
        let mut due: Vec<_> = due.map(|(digest, _)| *digest).collect();
        // A server that lags behind the log may not know yet that a blob has been uploaded again.
        if due.is_empty() || !matches!(timeout(QUORUM_TIMEOUT, self.server.fresh_state()).await, Ok(Ok(_))) {
            return;
        }
        let states = self.server.states.clone();
        let delete = move |blobs: &BlobStore| {
            let is_indexed = |digest| states.borrow().blobs().get(digest).is_some();
            due.retain(|&digest| {
                let remove = || is_indexed(digest) || blobs.files.remove(digest).is_ok();
                blobs.uploads.unless_uploading(digest, remove) == Some(true)
            });
            Ok(due)
        };
        for handled in self.server.blobs.run_blocking(delete).await.unwrap_or_default() {
            self.unindexed.remove(&handled);
        }
    }

    /// On the leader, proposes to drop the blobs that are past the cache's limits. A failure needs no handling,
    /// because the next tick finds the same blobs.
    async fn evict(&self) {
        let Server { config, replica, .. } = &*self.server;
        if replica.leadership().borrow().leader_period.is_none() {
            return;
        }
        let state = self.server.state();
        let limits = CacheLimits { bytes: config.cache_limit, age: config.keep_blobs_for };
        if let Some(decision) = limits.evict(&state, state.clock_at(self.server.deletion_time())) {
            let _ =
                self.server.commit(&Command::Decide { leader_epoch: state.leader_epoch(), decision }).await;
        }
    }
}

//! The cache actor, which keeps this server's copies in step with the replicated index of blobs.
//!
//! One runs on every server, under a supervisor. It deletes the copies that the index has dropped or that are now in
//! S3. It evicts blobs when its own disk is short of space and, on the leader, when they are past the cache's limits.
//! Slow disk and network work goes to two children, so that it delays neither:
//! the [`Repairer`] fetches missing copies, and the [`Scrubber`] looks for damaged ones. If any of the three fails,
//! all start again, and work out from the index and the disk what is left to do.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use allot_model::Digest;
use allot_policy::CacheLimits;
use allot_state::{Blob, Command, Decision, State};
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
const EVICTED_AT_ONCE: usize = 4096;

pub struct CacheActor;

pub struct CacheState {
    server: Arc<Server>,
    repairer: ActorRef<Repair>,
    /// The index as it was at the last tick.
    index: OrdMap<Digest, Arc<Blob>>,
    /// Files that the index may not want here, each with the time from which it may be deleted.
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
                cache.make_room(0).await;
                cache.evict().await;
                myself.send_after(TICK, || CacheMessage::Tick);
            }
            CacheMessage::MakeRoom(bytes, done) => {
                if !done.is_closed() {
                    cache.make_room(bytes).await;
                    let _ = done.send(());
                }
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
    /// Deletes the files that are due. If `bytes` more would still not fit on the disk, evicts as much as it takes.
    async fn make_room(&mut self, bytes: u64) {
        let state = self.server.state();
        self.follow_index(state.clone()).await;
        if !self.delete_unindexed().await {
            return;
        }
        let shortfall = self.server.blobs.shortfall(bytes).await;
        // With S3, it is the mover that frees the disks.
        if shortfall == 0 || state.blobs().count_in_s3() > 0 {
            return;
        }
        let blobs = state.blobs().at(state.clock_at(self.server.now()));
        // Nothing is evicted for a blob that would not fit anyway.
        if bytes > 0 && blobs.bytes() - blobs.kept().bytes < shortfall {
            return;
        }
        let mut victims = Vec::new();
        let mut freed = 0;
        for (used_at, digest) in blobs.evictable() {
            if freed >= shortfall {
                break;
            }
            freed += blobs.get(digest).map_or(0, |blob| blob.size);
            victims.push((used_at, digest));
        }
        for batch in victims.chunks(EVICTED_AT_ONCE) {
            self.decide(&state, Decision::Evict(batch.to_vec())).await;
        }
        if !victims.is_empty()
            && let Ok(state) = self.server.fresh_state().await
        {
            self.follow_index(state).await;
            self.delete_unindexed().await;
        }
    }

    async fn follow_index(&mut self, state: Arc<State>) {
        for change in self.index.diff(state.blobs().all()) {
            let (digest, was_on_disks) = match change {
                DiffItem::Add(digest, _) => (*digest, false),
                DiffItem::Remove(digest, old) | DiffItem::Update { old: (digest, old), .. } => {
                    (*digest, old.object.is_none())
                }
            };
            match (was_on_disks, state.blobs().is_on_disks(digest)) {
                (false, true) => {
                    self.unindexed.remove(&digest);
                    self.missing.insert(digest);
                }
                (true, false) => drop(self.unindexed.insert(digest, Instant::now())),
                _ => {}
            }
        }
        self.index = state.blobs().all().clone();
        metrics::gauge!("allot_cache_bytes").set(state.blobs().bytes() as f64);
        metrics::gauge!("allot_cache_blobs").set(self.index.len() as f64);
        let unwanted = self.server.blobs.run_blocking(move |blobs| {
            let mut ended = blobs.uploads.remove_ended(&state);
            ended.retain(|digest| !state.blobs().is_on_disks(*digest));
            Ok(ended)
        });
        let unwanted = unwanted.await.unwrap_or_default();
        self.unindexed.extend(unwanted.into_iter().map(|digest| (digest, Instant::now())));
    }

    /// Deletes the files that are due, unless the index wants them here or an upload needs them. Returns false if
    /// that could not be found out.
    async fn delete_unindexed(&mut self) -> bool {
        let due = self.unindexed.iter().filter(|(_, from)| **from <= Instant::now());
        let mut due: Vec<_> = due.map(|(digest, _)| *digest).collect();
        // A server that lags behind the log may not know yet that a blob has been uploaded again.
        if due.is_empty() || !matches!(timeout(QUORUM_TIMEOUT, self.server.fresh_state()).await, Ok(Ok(_))) {
            return due.is_empty();
        }
        let states = self.server.states.clone();
        let delete = move |blobs: &BlobStore| {
            let is_indexed = |digest| states.borrow().blobs().is_on_disks(digest);
            due.retain(|&digest| {
                let remove = || is_indexed(digest) || blobs.files.remove(digest).is_ok();
                blobs.uploads.unless_uploading(digest, remove) == Some(true)
            });
            Ok(due)
        };
        for handled in self.server.blobs.run_blocking(delete).await.unwrap_or_default() {
            self.unindexed.remove(&handled);
        }
        true
    }

    /// On the leader, proposes to drop the blobs that are past the cache's limits.
    async fn evict(&self) {
        let Server { config, replica, .. } = &*self.server;
        if replica.leadership().borrow().leader_period.is_none() {
            return;
        }
        let state = self.server.state();
        let limits = CacheLimits { bytes: config.cache_limit, age: config.keep_blobs_for };
        if let Some(decision) = limits.evict(&state, self.server.deletion_clock(&state)) {
            self.decide(&state, decision).await;
        }
    }

    /// A failure needs no handling, because the next tick finds the same blobs.
    async fn decide(&self, state: &State, decision: Decision) {
        let _ = self.server.commit(&Command::Decide { leader_epoch: state.leader_epoch(), decision }).await;
    }
}

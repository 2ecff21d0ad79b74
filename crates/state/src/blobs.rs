//! The index of the shared cache: which blobs there are, who may use them, and what keeps them. Their bytes are not here.

use std::sync::Arc;
use std::time::Duration;

use allot_model::{Digest, Identity, Name, Timestamp, limits};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::Rejection;

/// How long an upload is kept for the submission that should follow it.
const FRESH_FOR: Duration = Duration::from_secs(600);
const STALED_AT_ONCE: usize = 4096;

/// One user's right to a blob, which they won by uploading its bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlobAccess {
    pub label: Name,
    pub pinned: bool,
    pub public: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub size: u64,
    /// In log time. An eviction names it, and so misses a blob that has been used or uploaded since.
    pub used_at: Timestamp,
    /// Uploaded lately, and not yet used.
    fresh: bool,
    pub grants: OrdMap<Name, BlobAccess>,
}

impl Blob {
    pub fn is_pinned(&self) -> bool {
        self.grants.values().any(|grant| grant.pinned)
    }

    pub fn is_public(&self) -> bool {
        self.grants.values().any(|grant| grant.public)
    }

    pub fn is_open_to(&self, identity: &Identity) -> bool {
        identity.is_admin()
            || identity.person().is_some_and(|user| self.grants.contains_key(user) || self.is_public())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct References {
    /// Live jobs that need it.
    pub jobs: u64,
    /// Tasks of kept jobs whose outputs it holds.
    pub outputs: u64,
}

/// Blobs by when they were last used, and the sum of their sizes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Shelf {
    blobs: OrdSet<(Timestamp, Digest)>,
    bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blobs {
    by_digest: OrdMap<Digest, Arc<Blob>>,
    /// No zeros. Outputs may refer to a blob that has been removed by hand.
    #[serde(skip)]
    references: OrdMap<Digest, References>,
    #[serde(skip)]
    bytes: u64,
    #[serde(skip)]
    fresh: Shelf,
    /// Those that nothing keeps.
    #[serde(skip)]
    evictable: Shelf,
}

impl Blobs {
    pub fn get(&self, digest: Digest) -> Option<&Arc<Blob>> {
        self.by_digest.get(&digest)
    }

    /// To anyone else a blob is not there, so that a checksum tells them nothing.
    pub fn open_to(&self, digest: Digest, identity: &Identity) -> Result<&Arc<Blob>, Rejection> {
        self.get(digest).filter(|blob| blob.is_open_to(identity)).ok_or(Rejection::NoSuchBlob(digest))
    }

    pub fn all(&self) -> &OrdMap<Digest, Arc<Blob>> {
        &self.by_digest
    }

    pub fn references(&self, digest: Digest) -> References {
        self.references.get(&digest).copied().unwrap_or_default()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Those that may be evicted, least recently used first.
    pub fn evictable(&self) -> impl Iterator<Item = (Timestamp, Digest)> {
        self.evictable.blobs.iter().copied()
    }

    /// Those that may not be evicted, with their sizes.
    pub fn retained(&self) -> impl Iterator<Item = (Digest, u64)> {
        let kept = self
            .by_digest
            .iter()
            .filter(|(digest, blob)| !self.evictable.blobs.contains(&(blob.used_at, **digest)));
        kept.map(|(digest, blob)| (*digest, blob.size))
    }

    /// The index as a command at log time `now` would find it.
    pub fn at(&self, now: Timestamp) -> Self {
        let mut blobs = self.clone();
        blobs.let_time_pass(now);
        blobs
    }

    /// Whether the blob would fit under `limit`, once all that may be evicted had been.
    pub fn check_space(&self, digest: Digest, size: u64, limit: u64) -> Result<(), Rejection> {
        let kept = self.bytes - self.evictable.bytes;
        match self.get(digest) {
            Some(blob) if blob.size != size => Err(Rejection::Malformed),
            Some(blob) if !self.evictable.blobs.contains(&(blob.used_at, digest)) => Ok(()),
            _ if size > limits::BLOB_BYTES => Err(Rejection::BlobTooLarge),
            None if self.by_digest.len() - self.evictable.blobs.len() >= limits::BLOBS => {
                Err(Rejection::TooManyBlobs)
            }
            _ if kept.saturating_add(size) > limit => Err(Rejection::CacheFull { size, kept, limit }),
            _ => Ok(()),
        }
    }

    pub(crate) fn let_time_pass(&mut self, now: Timestamp) {
        for _ in 0..STALED_AT_ONCE {
            let Some(&(_, digest)) =
                self.fresh.blobs.get_min().filter(|(since, _)| now.since(*since) >= FRESH_FOR)
            else {
                break;
            };
            self.change(digest, |blob| blob.fresh = false);
        }
    }

    pub(crate) fn store(&mut self, digest: Digest, size: u64, (user, label): (Name, Name), now: Timestamp) {
        let known = self.take(digest);
        let mut blob = known.unwrap_or(Blob { size, used_at: now, fresh: true, grants: OrdMap::new() });
        blob.used_at = now;
        blob.fresh = true;
        blob.grants.entry(user).or_insert(BlobAccess { label, pinned: false, public: false });
        self.put(digest, blob);
    }

    /// One who may use a public blob but has never sent its bytes cannot pin it, or it would outlast its owner's wish.
    pub(crate) fn pin(&mut self, digest: Digest, user: &Name, public: bool) -> Result<(), Rejection> {
        let grant = self
            .get(digest)
            .and_then(|blob| blob.grants.get(user))
            .cloned()
            .ok_or(Rejection::NotYourBlob(digest))?;
        self.change(digest, |blob| {
            drop(blob.grants.insert(user.clone(), BlobAccess { pinned: true, public, ..grant }))
        });
        Ok(())
    }

    pub(crate) fn remove(&mut self, digest: Digest, author: &Identity) -> Result<(), Rejection> {
        let blob = self.open_to(digest, author)?;
        let others = blob.grants.without(&author.user);
        if !author.is_admin() && others.len() == blob.grants.len() {
            return Err(Rejection::NotYourBlob(digest));
        }
        match self.references(digest).jobs {
            _ if !author.is_admin() && !others.is_empty() => self.change(digest, |blob| blob.grants = others),
            0 => drop(self.take(digest)),
            jobs => return Err(Rejection::BlobInUse { digest, jobs }),
        }
        Ok(())
    }

    /// Returns its size, if it was still idle and had not been used since `used_at`.
    pub(crate) fn evict(&mut self, used_at: Timestamp, digest: Digest) -> Option<u64> {
        self.evictable.blobs.contains(&(used_at, digest)).then(|| self.take(digest))?.map(|blob| blob.size)
    }

    /// With `now`, this is a use of the blob; without, the references are being rebuilt.
    pub(crate) fn refer(
        &mut self,
        digest: Digest,
        now: Option<Timestamp>,
        change: impl FnOnce(&mut References),
    ) {
        let blob = self.take(digest);
        let mut references = self.references(digest);
        change(&mut references);
        if references == References::default() {
            self.references.remove(&digest);
        } else {
            self.references.insert(digest, references);
        }
        if let Some(blob) = blob {
            self.put(
                digest,
                Blob { used_at: now.unwrap_or(blob.used_at), fresh: blob.fresh && now.is_none(), ..blob },
            );
        }
    }

    /// Drops those whose bytes the other cache does not have.
    pub(crate) fn keep_only(&mut self, other: &Self) {
        for (digest, _) in self.by_digest.clone() {
            if other.get(digest).is_none() {
                self.take(digest);
            }
        }
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        for (digest, blob) in std::mem::take(&mut self.by_digest) {
            self.put(digest, Arc::unwrap_or_clone(blob));
        }
    }

    fn change(&mut self, digest: Digest, change: impl FnOnce(&mut Blob)) {
        if let Some(mut blob) = self.take(digest) {
            change(&mut blob);
            self.put(digest, blob);
        }
    }

    fn take(&mut self, digest: Digest) -> Option<Blob> {
        let blob = Arc::unwrap_or_clone(self.by_digest.remove(&digest)?);
        self.bytes -= blob.size;
        for shelf in [&mut self.fresh, &mut self.evictable] {
            if shelf.blobs.remove(&(blob.used_at, digest)).is_some() {
                shelf.bytes -= blob.size;
            }
        }
        Some(blob)
    }

    fn put(&mut self, digest: Digest, blob: Blob) {
        let is_idle = !self.references.contains_key(&digest) && !blob.is_pinned();
        if let Some(shelf) =
            if blob.fresh { Some(&mut self.fresh) } else { is_idle.then_some(&mut self.evictable) }
        {
            shelf.blobs.insert((blob.used_at, digest));
            shelf.bytes += blob.size;
        }
        self.bytes += blob.size;
        self.by_digest.insert(digest, Arc::new(blob));
    }
}

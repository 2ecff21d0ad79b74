//! Tracks which blobs are in the cache, which of them are pinned, and which to evict next.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use allot_model::Digest;
use tokio::sync::Mutex;

use super::blob::CachedBlob;

#[derive(Default)]
pub struct Index {
    pub evicting: bool,
    slots: HashMap<Digest, Slot>,
    bytes: u64,
}

struct Slot {
    /// This is locked while the blob is verified or written.
    blob: Arc<Mutex<CachedBlob>>,
    pins: usize,
    bytes: u64,
    used_at: SystemTime,
}

impl Slot {
    fn new(blob: CachedBlob, bytes: u64, used_at: SystemTime) -> Self {
        Self { blob: Arc::new(Mutex::new(blob)), pins: 0, bytes, used_at }
    }

    fn is_idle(&self) -> bool {
        self.pins == 0 && self.blob.try_lock().is_ok()
    }
}

impl Index {
    pub fn load(dir: &Path) -> io::Result<Self> {
        let mut index = Self::default();
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let Some(digest) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            let blob = CachedBlob::new(dir, digest);
            let bytes = blob.bytes();
            index.bytes += bytes;
            index.slots.insert(digest, Slot::new(blob, bytes, entry.metadata()?.modified()?));
        }
        Ok(index)
    }

    pub fn pin(&mut self, dir: &Path, digest: Digest) -> Arc<Mutex<CachedBlob>> {
        let vacant = || Slot::new(CachedBlob::new(dir, digest), 0, SystemTime::now());
        let slot = self.slots.entry(digest).or_insert_with(vacant);
        slot.pins += 1;
        slot.blob.clone()
    }

    pub fn unpin(&mut self, digest: Digest) {
        let Some(slot) = self.slots.get_mut(&digest) else { return };
        slot.pins -= 1;
        slot.used_at = SystemTime::now();
        if slot.bytes == 0 && slot.is_idle() {
            self.slots.remove(&digest);
        }
    }

    pub fn is_pinned(&self, digest: Digest) -> bool {
        self.slots.get(&digest).is_some_and(|slot| slot.pins > 0)
    }

    pub fn resize(&mut self, digest: Digest, to: impl FnOnce(u64) -> u64) {
        let Some(slot) = self.slots.get_mut(&digest) else { return };
        self.bytes -= slot.bytes;
        slot.bytes = to(slot.bytes);
        self.bytes += slot.bytes;
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How many bytes eviction could free.
    pub fn idle_bytes(&self) -> u64 {
        self.slots.values().filter(|slot| self.evicting && slot.is_idle()).map(|slot| slot.bytes).sum()
    }

    /// Moves blobs to `scratch`, so that no task finds one half removed. The caller removes them from there.
    pub fn evict_to(&mut self, bytes: u64, dir: &Path, scratch: &Path) -> Vec<PathBuf> {
        let mut evicted = Vec::new();
        if !self.evicting || self.bytes <= bytes {
            return evicted;
        }
        let idle = self.slots.iter().filter(|(_, slot)| slot.is_idle());
        let mut idle: Vec<_> = idle.map(|(digest, slot)| (slot.used_at, *digest)).collect();
        idle.sort_unstable();
        for (_, digest) in idle {
            if self.bytes <= bytes {
                break;
            }
            let from = dir.join(digest.to_string());
            let to = scratch.join(rand::random::<u64>().to_string());
            match fs::rename(&from, &to) {
                Ok(()) => evicted.push(to),
                // A full disk may refuse even a rename.
                Err(_) => crate::remove::discard(&from),
            }
            tracing::debug!("evicted blob {digest}");
            self.bytes -= self.slots.remove(&digest).map_or(0, |slot| slot.bytes);
        }
        evicted
    }
}

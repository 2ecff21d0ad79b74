//! What the cache holds, who needs it, and what goes next.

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
    /// Locked while it is checked or filled.
    shelf: Arc<Mutex<CachedBlob>>,
    leases: usize,
    bytes: u64,
    used_at: SystemTime,
}

impl Slot {
    fn new(shelf: CachedBlob, bytes: u64, used_at: SystemTime) -> Self {
        Self { shelf: Arc::new(Mutex::new(shelf)), leases: 0, bytes, used_at }
    }

    fn is_idle(&self) -> bool {
        self.leases == 0 && self.shelf.try_lock().is_ok()
    }
}

impl Index {
    pub fn load(folder: &Path) -> io::Result<Self> {
        let mut index = Self::default();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let Some(digest) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            let shelf = CachedBlob::new(folder, digest);
            let bytes = shelf.bytes();
            index.bytes += bytes;
            index.slots.insert(digest, Slot::new(shelf, bytes, entry.metadata()?.modified()?));
        }
        Ok(index)
    }

    pub fn enter(&mut self, folder: &Path, digest: Digest) -> Arc<Mutex<CachedBlob>> {
        let vacant = || Slot::new(CachedBlob::new(folder, digest), 0, SystemTime::now());
        let slot = self.slots.entry(digest).or_insert_with(vacant);
        slot.leases += 1;
        slot.shelf.clone()
    }

    pub fn leave(&mut self, digest: Digest) {
        let Some(slot) = self.slots.get_mut(&digest) else { return };
        slot.leases -= 1;
        slot.used_at = SystemTime::now();
        if slot.bytes == 0 && slot.is_idle() {
            self.slots.remove(&digest);
        }
    }

    pub fn is_leased(&self, digest: Digest) -> bool {
        self.slots.get(&digest).is_some_and(|slot| slot.leases > 0)
    }

    pub fn resize(&mut self, digest: Digest, to: impl FnOnce(u64) -> u64) {
        let Some(slot) = self.slots.get_mut(&digest) else { return };
        self.bytes -= slot.bytes;
        slot.bytes = to(slot.bytes);
        self.bytes += slot.bytes;
    }

    /// Moves shelves to `scratch`, so that no lease finds one half removed. The caller removes them from there.
    pub fn evict_to(&mut self, bytes: u64, folder: &Path, scratch: &Path) -> Vec<PathBuf> {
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
            let from = folder.join(digest.to_string());
            let to = scratch.join(rand::random::<u64>().to_string());
            match fs::rename(&from, &to) {
                Ok(()) => evicted.push(to),
                // A full disk may refuse even that.
                Err(_) => super::discard(&from),
            }
            tracing::debug!("evicted blob {digest}");
            self.bytes -= self.slots.remove(&digest).map_or(0, |slot| slot.bytes);
        }
        evicted
    }
}

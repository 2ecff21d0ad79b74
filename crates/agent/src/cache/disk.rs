//! The free space on the cache's disk.

use std::path::Path;

/// Inputs never take the last of the disk, so that the keeper can still start other tasks.
const MARGIN_BYTES: u64 = 16 << 20;
const MARGIN_INODES: u64 = 64;
/// Idle blobs are evicted to keep a tenth of the disk free, but no more than this.
const HEADROOM_BYTES: u64 = 2 << 30;

pub struct Disk {
    pub size: u64,
    pub free: u64,
    has_inodes: bool,
}

impl Disk {
    /// A file system that reports no size counts as unlimited.
    pub fn of(dir: &Path) -> Self {
        match rustix::fs::statvfs(dir) {
            Ok(disk) if disk.f_blocks > 0 => Self {
                size: disk.f_blocks.saturating_mul(disk.f_frsize),
                free: disk.f_bavail.saturating_mul(disk.f_frsize),
                has_inodes: disk.f_files == 0 || disk.f_favail >= MARGIN_INODES,
            },
            _ => Self { size: u64::MAX, free: u64::MAX, has_inodes: true },
        }
    }

    fn margin(&self) -> u64 {
        MARGIN_BYTES.min(self.size / 20)
    }

    /// How many more bytes inputs may take.
    pub fn room(&self) -> u64 {
        self.free.saturating_sub(self.margin())
    }

    /// How many bytes must be freed before inputs may take `bytes` more.
    pub fn shortfall(&self, bytes: u64) -> u64 {
        bytes.saturating_add(self.margin()).saturating_sub(self.free)
    }

    /// How many bytes of idle blobs should go, to leave space for what tasks write.
    pub fn lacking_headroom(&self) -> u64 {
        HEADROOM_BYTES.min(self.size / 10).saturating_sub(self.free)
    }

    /// Whether the disk is too full for any task. Inputs alone never bring it to that.
    pub fn is_full(&self) -> bool {
        self.free < self.margin() / 2 || !self.has_inodes
    }
}

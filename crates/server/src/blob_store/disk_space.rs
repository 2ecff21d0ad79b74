//! Keeps blobs from taking the disk space that the Raft log and its snapshots need.

use std::io;
use std::path::PathBuf;

use crate::Config;

/// The log gets at least this much, or a quarter of the file system if that is less.
const LEAST_LOG_BYTES: u64 = 256 << 20;
/// The log's file may be this many times as large as its entries.
const LOG_OVERHEAD: u64 = 4;
const RESERVED_INODES: u64 = 64;

pub struct DiskSpace {
    folder: PathBuf,
    snapshot: PathBuf,
    log_bytes: u64,
}

impl DiskSpace {
    pub fn new(folder: PathBuf, config: &Config) -> Self {
        let log_bytes = config.snapshot_after_bytes.saturating_mul(LOG_OVERHEAD).max(LEAST_LOG_BYTES);
        Self { folder, snapshot: config.dir.join("snapshot"), log_bytes }
    }

    /// How many more bytes blobs may take. It is negative if the space that they must leave is partly used.
    pub fn spare(&self) -> io::Result<i128> {
        let disk = rustix::fs::statvfs(&self.folder)?;
        let size = disk.f_blocks.saturating_mul(disk.f_frsize);
        // Some file systems report no size, or no number of inodes.
        if size == 0 {
            return Ok(u64::MAX.into());
        }
        let is_out_of_inodes = disk.f_files > 0 && disk.f_favail < RESERVED_INODES;
        // The next snapshot is written beside this one, and may be larger.
        let snapshot = self.snapshot.metadata().map_or(0, |file| file.len());
        let reserve = self.log_bytes.min(size / 4).saturating_add(snapshot.saturating_mul(2));
        let spare = i128::from(disk.f_bavail.saturating_mul(disk.f_frsize)) - i128::from(reserve);
        Ok(if is_out_of_inodes { spare.min(0) } else { spare })
    }

    /// How many bytes must be freed before `bytes` more fit.
    pub fn shortfall(&self, bytes: u64) -> io::Result<u64> {
        Ok((i128::from(bytes) - self.spare()?).max(0).try_into().unwrap_or(u64::MAX))
    }

    /// Fails with [`io::ErrorKind::StorageFull`] unless `bytes` more fit.
    pub fn check(&self, bytes: u64) -> io::Result<()> {
        if self.shortfall(bytes)? == 0 {
            return Ok(());
        }
        let message = format!("too little free disk space for {}", self.folder.display());
        Err(io::Error::new(io::ErrorKind::StorageFull, message))
    }
}

//! Keeps blobs from taking the disk space that the Raft log needs.

use std::io;
use std::path::Path;

/// Blobs leave this much of their file system free, or a quarter of the file system if that is less.
const RESERVE_BYTES: u64 = 256 << 20;

/// Fails with [`io::ErrorKind::StorageFull`] unless `bytes` more fit in `folder`.
pub fn check(folder: &Path, bytes: u64) -> io::Result<()> {
    let disk = rustix::fs::statvfs(folder)?;
    let size = disk.f_blocks.saturating_mul(disk.f_frsize);
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    // Some file systems report no size.
    if size == 0 || free >= bytes.saturating_add(RESERVE_BYTES.min(size / 4)) {
        return Ok(());
    }
    let message = format!("too little free disk space for {}", folder.display());
    Err(io::Error::new(io::ErrorKind::StorageFull, message))
}

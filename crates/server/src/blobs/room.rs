//! Keeps blobs from taking the room that the log needs.

use std::io;
use std::path::Path;

use crate::error::{Error, Result};

/// Blobs leave this much of their file system free, or a quarter of a smaller one.
const RESERVE_BYTES: u64 = 256 << 20;
/// Peers give their causes as text, and this marks a lack of room.
const NO_ROOM: &str = "too little free disk space";

/// Fails unless `bytes` more fit in `folder`.
pub(super) fn check(folder: &Path, bytes: u64) -> io::Result<()> {
    let disk = rustix::fs::statvfs(folder)?;
    let [size, free] = [disk.f_blocks, disk.f_bavail].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    // Some file systems give no figures.
    if size == 0 || free >= bytes.saturating_add(RESERVE_BYTES.min(size / 4)) {
        return Ok(());
    }
    Err(io::Error::new(io::ErrorKind::StorageFull, format!("{NO_ROOM} for {}", folder.display())))
}

/// The servers that have no room for one blob.
pub(super) struct Shortage {
    servers: usize,
    full: usize,
}

impl Shortage {
    pub(super) fn among(servers: usize) -> Self {
        Self { servers, full: 0 }
    }

    pub(super) fn explains(cause: &str) -> bool {
        cause.contains(NO_ROOM)
    }

    /// Takes one server's cause of failure, and refuses the blob for good once no majority can hold it.
    pub(super) fn note(&mut self, cause: &str) -> Result<()> {
        self.full += usize::from(Self::explains(cause));
        if self.full * 2 < self.servers {
            return Ok(());
        }
        Err(Error::resource_exhausted(format!("too few servers have room for the file: {cause}")))
    }
}

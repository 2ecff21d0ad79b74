//! Refuses a file that the cache could never hold, before any time is spent on reading it.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use allot_api::Error;
use anyhow::{Result, anyhow, ensure};
use tokio::runtime::Builder;

use crate::connection::connect;
use crate::show;

/// A smaller file is hashed in about the time that it takes to ask the cluster.
const WORTH_ASKING: u64 = 16 << 20;

/// The size of the configured cluster's cache. It is asked for once, and only if a large file is met.
#[derive(Default)]
pub struct Capacity(OnceLock<u64>);

impl Capacity {
    /// For a cluster that has not started yet.
    pub fn unknown() -> Self {
        Self(u64::MAX.into())
    }

    pub fn check(&self, path: &Path) -> Result<()> {
        let size = bytes_in(path);
        if size < WORTH_ASKING {
            return Ok(());
        }
        let capacity = match self.0.get() {
            Some(known) => *known,
            None => ask().map(|answer| *self.0.get_or_init(|| answer))?,
        };
        ensure!(
            size <= capacity,
            "cannot upload {}: it has {}, and is larger than the whole cache of {}",
            path.display(),
            show::size(size),
            show::size(capacity)
        );
        Ok(())
    }
}

/// Files are read by blocking code on the runtime's only thread, so the call needs a thread of its own.
fn ask() -> Result<u64> {
    let call = async || match connect()?.storage().await {
        Ok(storage) => Ok(storage.capacity),
        // A server of release 0.1 cannot say, and refuses the upload itself.
        Err(Error::Refused { .. }) => Ok(u64::MAX),
        Err(error) => Err(error.into()),
    };
    let asking = std::thread::spawn(move || -> Result<u64> {
        Builder::new_current_thread().enable_all().build()?.block_on(call())
    });
    asking.join().map_err(|_| anyhow!("cannot ask the cluster for the size of its cache"))?
}

/// The bytes of a file, or of a folder's files. What cannot be read counts as empty, and is reported by packing.
fn bytes_in(path: &Path) -> u64 {
    let mut size = path.metadata().ok().filter(fs::Metadata::is_file).map_or(0, |file| file.len());
    let mut folders = vec![path.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            match entry.metadata() {
                Ok(found) if found.is_dir() => folders.push(entry.path()),
                Ok(found) if found.is_file() => size = size.saturating_add(found.len()),
                _ => {}
            }
        }
    }
    size
}

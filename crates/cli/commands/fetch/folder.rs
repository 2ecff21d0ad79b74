//! The local directory into which a job's outputs are fetched.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use allot_api::Client;
use allot_cache::{Incoming, archive};
use allot_model::{AttemptId, Digest};
use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use tempfile::{NamedTempFile, TempDir};

pub struct Destination {
    /// This is inside the destination, so that a task's outputs can be renamed into place atomically.
    staging: TempDir,
}

impl Destination {
    pub fn create(dir: &Path) -> Result<Self> {
        let staging = fs::create_dir_all(dir).and_then(|()| TempDir::with_prefix_in(".allot-fetch-", dir));
        Ok(Self { staging: staging.with_context(|| format!("cannot write in {}", dir.display()))? })
    }

    /// Replaces `folder` with an attempt's outputs. If the download or unpacking fails, `folder` is
    /// unchanged.
    pub async fn fetch(&self, client: &Client, digest: Digest, of: AttemptId, folder: PathBuf) -> Result<()> {
        let work = TempDir::new_in(&self.staging)?;
        let mut incoming = Incoming::create(work.path(), digest, false)?;
        let mut download = client.download(digest, Some(of)).await?;
        while let Some(piece) = download.pieces.try_next().await? {
            incoming.append(&piece)?;
        }
        let packed = incoming.finish()?;
        tokio::task::spawn_blocking(move || install(packed, work.path(), &folder)).await?
    }
}

fn install(packed: NamedTempFile, work: &Path, folder: &Path) -> Result<()> {
    let new = work.join("new");
    let old = work.join("old");
    archive::unpack(packed.as_file(), &new)?;
    // Neither a rename nor the removal of `work` follows a symbolic link.
    let replaced = match fs::rename(folder, old) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => fs::rename(new, folder),
    };
    replaced.with_context(|| format!("cannot replace {}", folder.display()))
}

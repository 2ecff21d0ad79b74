//! The local directory into which a job's outputs are fetched.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use allot_api::Client;
use allot_cache::archive::{self, Omission};
use allot_model::{AttemptId, Digest};
use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use parking_lot::RwLock;
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::record::Record;

const NEW: &str = "new";
const OLD: &str = "old";

/// An attempt's outputs in the cluster.
#[derive(Clone, Copy)]
pub struct Source {
    pub digest: Digest,
    pub attempt: AttemptId,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{entry:?} was not written by fetch, or has changed since; give another directory, or --force to delete \
     all that is in {folder:?}"
)]
pub struct Foreign {
    entry: PathBuf,
    folder: PathBuf,
}

pub struct Destination {
    dir: PathBuf,
    force: bool,
    record: Arc<Record>,
    /// This is inside the destination, so that a task's outputs can be renamed into place atomically.
    staging: TempDir,
    /// Each thread that unpacks holds this for reading.
    unpacking: Arc<RwLock<()>>,
}

impl Destination {
    /// With `force`, a task's folder is replaced whatever is in it.
    pub fn create(dir: &Path, force: bool) -> Result<Self> {
        let staging = fs::create_dir_all(dir).and_then(|()| TempDir::with_prefix_in(".allot-fetch-", dir));
        let staging = staging.with_context(|| format!("cannot write in {}", dir.display()))?;
        let record = Arc::new(Record::load(dir)?);
        Ok(Self { dir: dir.into(), force, record, staging, unpacking: Arc::default() })
    }

    /// Fails with [`Foreign`] if [`Self::fetch`] would, and changes nothing in the directory.
    pub async fn check(&self, client: &Client, source: Source, name: &str) -> Result<()> {
        if self.check_recorded(name).await.is_ok() {
            return Ok(());
        }
        // The record may be gone, or on another machine. Replacing a file that is in the outputs loses nothing.
        self.download(client, source, name).await?;
        self.check_recorded(name).await
    }

    /// Replaces the folder `name` with an attempt's outputs, and returns what was left out of them. After an
    /// error the folder is unchanged.
    pub async fn fetch(&self, client: &Client, source: Source, name: &str) -> Result<Vec<Omission>> {
        let (work, omissions) = self.download(client, source, name).await?;
        self.check_recorded(name).await?;
        let folder = self.dir.join(name);
        // Neither a rename nor the removal of `work` follows a symbolic link.
        let replaced = match fs::rename(&folder, work.path().join(OLD)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => fs::rename(work.path().join(NEW), &folder),
        };
        replaced.with_context(|| format!("cannot replace {}", folder.display()))?;
        spawn_blocking(move || drop(work)).await?;
        Ok(omissions)
    }

    /// The names of the folders that this or an earlier fetch wrote.
    pub fn fetched_folders(&self) -> BTreeSet<String> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| self.record.has_folder(name)).collect()
    }

    async fn check_recorded(&self, name: &str) -> Result<()> {
        if self.force {
            return Ok(());
        }
        let record = self.record.clone();
        let folder = self.dir.join(name);
        let name = name.to_owned();
        let find = move || record.find_foreign(&name, &folder).map(|entry| Foreign { entry, folder });
        spawn_blocking(find).await?.map_or(Ok(()), |foreign| Err(foreign.into()))
    }

    /// Unpacks the outputs as they arrive, into [`NEW`] in the returned directory, and records their entries.
    async fn download(
        &self,
        client: &Client,
        source: Source,
        name: &str,
    ) -> Result<(TempDir, Vec<Omission>)> {
        let work = TempDir::new_in(&self.staging)?;
        let mut download = client.download(source.digest, Some(source.attempt)).await?;
        let (sender, mut pieces) = mpsc::channel(1);
        let tree = work.path().join(NEW);
        let lock = self.unpacking.clone();
        let unpacking = spawn_blocking(move || {
            let _guard = lock.read();
            let unpacked = archive::unpack_pieces(std::iter::from_fn(|| pieces.blocking_recv()), &tree);
            (unpacked, work)
        });
        while let Some(piece) = download.pieces.try_next().await?
            && sender.send(piece).await.is_ok()
        {}
        drop(sender);
        let (unpacked, work) = unpacking.await?;
        let (digest, omissions) = unpacked?;
        ensure!(digest == source.digest, "what arrived does not match the checksum {}", source.digest);
        let record = self.record.clone();
        let tree = work.path().join(NEW);
        let name = name.to_owned();
        spawn_blocking(move || record.add(&name, &tree)).await??;
        Ok((work, omissions))
    }
}

/// A thread that was still unpacking would make the staging directory again after its removal.
impl Drop for Destination {
    fn drop(&mut self) {
        drop(self.unpacking.write());
    }
}

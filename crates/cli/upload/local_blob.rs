//! One local file or directory, hashed and ready to upload.

use std::fs::{File, Metadata};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use allot_api::{Client, Code, Error, Purpose};
use allot_cache::{archive, checksum};
use allot_model::Digest;
use allot_model::limits::{BLOB_BYTES, NAME_BYTES};
use anyhow::{Context, Result, anyhow, ensure};
use indicatif::ProgressBar;

use crate::show::{self, bytes_bar, printable};

const CHANGED: &str = "it changed while it was being read";

pub struct LocalBlob {
    pub digest: Digest,
    pub size: u64,
    /// Whether any task needs it unpacked.
    pub is_archive: bool,
    path: PathBuf,
    /// A directory's archive, or a sweep's list. The file is unnamed, so nothing is left behind even after a
    /// crash.
    packed: Option<File>,
    /// The version of the file that was hashed. It is `None` for `packed` bytes, which cannot change.
    version: Option<FileVersion>,
}

/// A file's length and modification time.
type FileVersion = (u64, i64, i64);

fn version_of(metadata: &Metadata) -> FileVersion {
    (metadata.len(), metadata.mtime(), metadata.mtime_nsec())
}

/// Refuses pipes, devices and the like, which may have no end or cannot be read twice.
pub fn inspect(path: &Path) -> Result<Metadata> {
    let metadata = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(metadata.is_file() || metadata.is_dir(), "{} is neither a file nor a folder", path.display());
    Ok(metadata)
}

impl LocalBlob {
    pub fn read(path: &Path, is_folder: bool) -> Result<Self> {
        let read = || {
            let packed = is_folder.then(|| pack(path)).transpose()?;
            let version = if is_folder { None } else { Some(version_of(&path.metadata()?)) };
            let (digest, size) = hash(&open(path, packed.as_ref())?, &label(path))?;
            anyhow::Ok(Self { digest, size, is_archive: false, path: path.into(), packed, version })
        };
        read().with_context(|| format!("cannot upload {}", path.display()))
    }

    /// Makes a blob of `bytes`, which were generated from the file at `path`.
    pub fn of_bytes(path: &Path, digest: Digest, bytes: &[u8]) -> Result<Self> {
        let file = tempfile::tempfile()
            .and_then(|mut file| file.write_all(bytes).map(|()| file))
            .context("cannot write a temporary file")?;
        let size = bytes.len() as u64;
        Ok(Self { digest, size, is_archive: false, path: path.into(), packed: Some(file), version: None })
    }

    /// Refuses an archive that no node would unpack. A directory was checked by the same rules as it was
    /// packed.
    pub async fn check(&self) -> Result<()> {
        if !self.is_archive || self.packed.is_some() {
            return Ok(());
        }
        let check = async {
            let file = open(&self.path, self.packed.as_ref())?;
            tokio::task::spawn_blocking(move || archive::check(&file)).await??;
            anyhow::Ok(())
        };
        check.await.with_context(|| format!("cannot upload {}", self.path.display()))
    }

    /// Advances `bar` as the server receives the bytes.
    pub async fn upload(&self, client: &Client, bar: &ProgressBar) -> Result<()> {
        let mut counted = 0;
        // After a failover, the count may restart from zero.
        let count = |arrived: u64| {
            bar.set_position((bar.position() + arrived).saturating_sub(counted));
            counted = arrived;
        };
        let upload = async {
            let purpose = Purpose::Input { label: label(&self.path) };
            let sent = client
                .upload(open(&self.path, self.packed.as_ref())?, (self.digest, self.size), purpose, count)
                .await;
            sent.map_err(|error| match error {
                // The server found the wrong checksum, or the file ended early.
                Error::Refused { code: Code::InvalidArgument, .. } | Error::Unreadable(_)
                    if self.has_changed() =>
                {
                    anyhow!(CHANGED)
                }
                other => other.into(),
            })
        };
        upload.await.with_context(|| format!("cannot upload {}", self.path.display()))
    }

    fn has_changed(&self) -> bool {
        self.version.is_some_and(|hashed| self.path.metadata().is_ok_and(|now| version_of(&now) != hashed))
    }
}

/// Opens the file again, because a job may have more files than a process may keep open.
fn open(path: &Path, packed: Option<&File>) -> Result<File> {
    let Some(mut packed) = packed else {
        // If the file has been replaced by a named pipe, opening it must not block.
        return Ok(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?);
    };
    packed.rewind()?;
    Ok(packed.try_clone()?)
}

fn label(path: &Path) -> String {
    let mut label = printable(&path.file_name().unwrap_or_default().to_string_lossy());
    label.truncate(label.floor_char_boundary(NAME_BYTES));
    if label.trim().is_empty() { "unnamed".into() } else { label }
}

fn pack(folder: &Path) -> Result<File> {
    let file = tempfile::tempfile().context("cannot make a temporary file")?;
    let bar = bytes_bar(format!("packing {}", folder.display()), None);
    archive::pack_folder(folder, bar.wrap_write(&file))?;
    Ok(file)
}

fn hash(file: &File, label: &str) -> Result<(Digest, u64)> {
    let before = file.metadata()?;
    ensure!(before.len() <= BLOB_BYTES, "it is larger than the limit of {}", show::size(BLOB_BYTES));
    let bar = bytes_bar(format!("hashing {label}"), Some(before.len()));
    // Reading one extra byte detects growth, without following a file that grows for ever.
    let (digest, size) = checksum(file.take(before.len() + 1), |read| bar.set_position(read))?;

    ensure!(size == before.len() && version_of(&file.metadata()?) == version_of(&before), CHANGED);
    Ok((digest, size))
}

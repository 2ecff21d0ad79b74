//! One blob on disk, in the forms that tasks have asked for. Every call blocks.
//!
//! A file is verified completely before it is first trusted. After that its metadata is compared, which any write
//! changes. An unpacked tree is checked against its seal, a file that summarises the metadata of every entry.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use allot_cache::{Stamp, archive, checksum, stamp};
use allot_model::{Digest, InputKind};
use tempfile::NamedTempFile;
use walkdir::WalkDir;

use crate::account::{Account, act_in};
use crate::disk::Disk;
use crate::remove::discard;

const FILE: &str = "file";
const EXECUTABLE: &str = "executable";
const TREE: &str = "tree";
const SEAL: &str = "seal";
const BLOCK: u64 = 4096;
/// A disk can corrupt a file without changing its metadata, so the file is verified again after this long.
const TRUST_FILE_FOR: Duration = Duration::from_secs(24 * 3600);
/// A tree with more entries than this is not walked for every task.
const MAX_ENTRIES_TO_ALWAYS_WALK: u64 = 1000;
const TRUST_TREE_FOR: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub enum Error {
    /// The input is at fault, and would fail on any node like this one.
    Input(String),
    /// The cluster did not provide the blob.
    Cluster(#[from] allot_api::Error),
    Disk(#[from] io::Error),
}

impl From<archive::Error> for Error {
    fn from(error: archive::Error) -> Self {
        match error {
            archive::Error::Disk { ref cause, .. } => io::Error::new(cause.kind(), error).into(),
            _ => Self::Input(error.to_string()),
        }
    }
}

/// A file or an unpacked tree in the cache.
#[derive(Clone, Debug)]
pub struct Item {
    pub path: PathBuf,
    pub bytes: u64,
    pub entries: u64,
}

#[derive(Default)]
pub struct CachedBlob {
    dir: PathBuf,
    digest: Digest,
    /// When the plain and the executable file were last read whole.
    checked: [Option<(Stamp, Instant)>; 2],
    walked: Option<(Item, Instant)>,
    /// Why the blob cannot be unpacked. Another try would fail in the same way.
    unpack_error: Option<String>,
}

impl CachedBlob {
    pub fn new(cache: &Path, digest: Digest) -> Self {
        Self { dir: cache.join(digest.to_string()), digest, ..Self::default() }
    }

    /// Looks for the form that `kind` needs, and drops a copy that has changed.
    pub fn find(&mut self, kind: InputKind, boot: &str) -> Result<Option<Item>, Error> {
        match (kind, &self.unpack_error) {
            (InputKind::Archive, Some(unpack_error)) => Err(Error::Input(unpack_error.clone())),
            (InputKind::Archive, None) => Ok(self.find_tree(boot)),
            _ => Ok(self.find_file(kind)),
        }
    }

    pub fn any_file(&mut self) -> Option<Item> {
        self.find_file(InputKind::File).or_else(|| self.find_file(InputKind::Executable))
    }

    /// Returns the file's path, its mode, and its index in `checked`.
    fn file(&self, kind: InputKind) -> (PathBuf, u32, usize) {
        match kind {
            InputKind::Executable => (self.dir.join(EXECUTABLE), 0o555, 1),
            InputKind::File | InputKind::Archive => (self.dir.join(FILE), 0o444, 0),
        }
    }

    fn find_file(&mut self, kind: InputKind) -> Option<Item> {
        let (path, mode, at) = self.file(kind);
        let found = path.symlink_metadata().ok()?;
        if !self.checked[at]
            .is_some_and(|(was, when)| was == stamp(&found) && when.elapsed() < TRUST_FILE_FOR)
        {
            let is_valid = found.is_file()
                && found.mode() & 0o100 == mode & 0o100
                && File::open(&path)
                    .and_then(|file| checksum(file, drop))
                    .is_ok_and(|(sum, _)| sum == self.digest);
            self.checked[at] = is_valid.then(|| (stamp(&found), Instant::now()));
            if !is_valid {
                tracing::warn!("dropping this node's copy of blob {}, which is damaged", self.digest);
                discard(&path);
                return None;
            }
        }
        Some(Item { path, bytes: found.len(), entries: 1 })
    }

    /// The caller must have verified the file's checksum.
    pub fn put_file(&mut self, file: NamedTempFile, kind: InputKind) -> io::Result<Item> {
        let (path, mode, at) = self.file(kind);
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        fs::create_dir_all(&self.dir)?;
        let found = file.persist(&path)?.metadata()?;
        self.checked[at] = Some((stamp(&found), Instant::now()));
        Ok(Item { path, bytes: found.len(), entries: 1 })
    }

    /// A hard link cannot have a mode of its own, so each mode needs a copy.
    pub fn copy_file(&mut self, blob: &Item, kind: InputKind, scratch: &Path) -> io::Result<Item> {
        let mut copy = NamedTempFile::new_in(scratch)?;
        io::copy(&mut File::open(&blob.path)?, copy.as_file_mut())?;
        self.put_file(copy, kind)
    }

    fn find_tree(&mut self, boot: &str) -> Option<Item> {
        let path = self.dir.join(TREE);
        let walked = self.walked.take();
        path.symlink_metadata().ok()?;
        self.walked = walked.filter(|(tree, when)| {
            tree.entries > MAX_ENTRIES_TO_ALWAYS_WALK && when.elapsed() < TRUST_TREE_FOR
        });
        if self.walked.is_none() {
            let sealed = fs::read_to_string(self.dir.join(SEAL)).ok();
            let valid = measure_tree(&path, boot).ok().filter(|(_, seal)| Some(seal) == sealed.as_ref());
            self.walked = valid.map(|(tree, _)| (tree, Instant::now()));
        }
        if self.walked.is_none() {
            tracing::info!("dropping the tree of blob {}, which may have changed", self.digest);
            discard(&self.dir.join(SEAL));
            discard(&path);
        }
        self.walked.as_ref().map(|(tree, _)| tree.clone())
    }

    pub fn unpack(
        &mut self,
        blob: &Item,
        scratch: &Path,
        boot: &str,
        limit: u64,
        account: Option<&Account>,
    ) -> Result<Item, Error> {
        let partial = tempfile::tempdir_in(scratch)?;
        let path = self.dir.join(TREE);
        let unpacked = partial.path().join(TREE);
        let archive = File::open(&blob.path)?;
        account.map_or(Ok(()), |account| account.chown(partial.path()))?;
        let room = Disk::of(scratch).room();
        let unpack = |place: &Path| archive::unpack_at_most(&archive, &place.join(TREE), limit.min(room));
        if let Err(error) = act_in(account, partial.path(), unpack)? {
            let why = match error {
                archive::Error::Disk { .. } => return Err(error.into()),
                archive::Error::TooLarge(_) if room < limit.min(archive::MAX_UNPACKED_BYTES) => {
                    let why = format!("{error}, and this node's disk has no more room");
                    return Err(io::Error::new(io::ErrorKind::StorageFull, why).into());
                }
                archive::Error::TooLarge(_) => format!("{error}; see this node's cache_limit"),
                _ => error.to_string(),
            };
            return Err(Error::Input(self.unpack_error.insert(why).clone()));
        }
        fs::rename(unpacked, &path)?;
        let sealed = measure_tree(&path, boot)
            .and_then(|(tree, seal)| fs::write(self.dir.join(SEAL), seal).map(|()| tree));
        let tree = sealed.inspect_err(|_| discard(&path))?;
        self.walked = Some((tree.clone(), Instant::now()));
        Ok(tree)
    }

    /// Records the time of use on disk, for the next agent.
    pub fn touch(&self) {
        let _ = File::open(&self.dir).and_then(|dir| dir.set_modified(SystemTime::now()));
    }

    /// Estimates the space that the blob takes on disk.
    pub fn bytes(&self) -> u64 {
        let files = [FILE, EXECUTABLE].map(|name| self.dir.join(name).symlink_metadata());
        let files = files.iter().flatten().map(|found| found.len().max(1).next_multiple_of(BLOCK));
        let seal = fs::read_to_string(self.dir.join(SEAL)).unwrap_or_default();
        let tree = seal.split(' ').next().and_then(|bytes| bytes.parse::<u64>().ok());
        files.sum::<u64>() + tree.map_or(0, |bytes| bytes.min(2 * archive::MAX_UNPACKED_BYTES))
    }
}

/// Measures a tree, and computes its seal. A tree is never synced, so a seal is valid for one boot only.
fn measure_tree(root: &Path, boot: &str) -> io::Result<(Item, String)> {
    let mut tree = Item { path: root.to_owned(), bytes: 0, entries: 0 };
    let mut sum = 0u64;
    for entry in WalkDir::new(root).min_depth(1) {
        let entry = entry?;
        let found = entry.metadata()?;
        let mut crc = crc32fast::Hasher::new();
        crc.update(entry.file_name().as_bytes());
        stamp(&found).iter().for_each(|field| crc.update(&field.to_le_bytes()));
        // A sum does not depend on the order of the listing, which may change.
        sum = sum.wrapping_add(crc.finalize().into());
        let links = if found.is_dir() { 1 } else { found.nlink().max(1) };
        tree.bytes += found.len().max(1).next_multiple_of(BLOCK) / links;
        tree.entries += 1;
    }
    let seal = format!("{} {} {sum} {boot}\n", tree.bytes, tree.entries);
    Ok((tree, seal))
}

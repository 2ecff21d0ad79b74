//! One blob on disk, in the forms that tasks have asked for. Every call blocks.
//!
//! A file is read whole before it is first trusted, and after that known by its metadata, which any write changes.
//! A tree is known by the metadata of all that is in it, which its seal records.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use allot_cache::{archive, checksum};
use allot_model::{Digest, InputKind};
use tempfile::NamedTempFile;

use super::{Error, discard};
use crate::account::{Account, act_in};

const FILE: &str = "file";
const EXECUTABLE: &str = "executable";
const TREE: &str = "tree";
const SEAL: &str = "seal";
const BLOCK: u64 = 4096;
/// A disk can spoil a file without a trace in its metadata.
const TRUST_FILE_FOR: Duration = Duration::from_secs(24 * 3600);
/// A tree with more entries than this is not walked for every task.
const QUICK_WALK: u64 = 1000;
const TRUST_TREE_FOR: Duration = Duration::from_secs(10);

/// A file or an unpacked tree in the cache.
#[derive(Clone, Debug)]
pub struct Item {
    pub path: PathBuf,
    pub bytes: u64,
    pub entries: u64,
}

pub struct CachedBlob {
    folder: PathBuf,
    digest: Digest,
    /// When the plain and the executable file were last read whole.
    checked: [Option<(Stamp, Instant)>; 2],
    walked: Option<(Item, Instant)>,
    /// Why it does not unpack, which another try would not change.
    refusal: Option<String>,
}

type Stamp = [u64; 5];

fn stamp(found: &Metadata) -> Stamp {
    [found.ino(), found.len(), found.mode().into(), found.ctime() as u64, found.ctime_nsec() as u64]
}

impl CachedBlob {
    pub fn new(cache: &Path, digest: Digest) -> Self {
        Self {
            folder: cache.join(digest.to_string()),
            digest,
            checked: [None; 2],
            walked: None,
            refusal: None,
        }
    }

    /// Drops a copy that proves to have changed.
    pub fn find(&mut self, kind: InputKind, boot: &str) -> Result<Option<Item>, Error> {
        match (kind, &self.refusal) {
            (InputKind::Archive, Some(refusal)) => Err(Error::Input(refusal.clone())),
            (InputKind::Archive, None) => Ok(self.find_tree(boot)),
            _ => Ok(self.find_file(kind)),
        }
    }

    pub fn any_file(&mut self) -> Option<Item> {
        self.find_file(InputKind::File).or_else(|| self.find_file(InputKind::Executable))
    }

    /// Its path, its mode, and its place in `checked`.
    fn file(&self, kind: InputKind) -> (PathBuf, u32, usize) {
        match kind {
            InputKind::Executable => (self.folder.join(EXECUTABLE), 0o555, 1),
            InputKind::File | InputKind::Archive => (self.folder.join(FILE), 0o444, 0),
        }
    }

    fn find_file(&mut self, kind: InputKind) -> Option<Item> {
        let (path, mode, at) = self.file(kind);
        let found = path.symlink_metadata().ok()?;
        if !self.checked[at]
            .is_some_and(|(was, when)| was == stamp(&found) && when.elapsed() < TRUST_FILE_FOR)
        {
            let is_sound = found.is_file()
                && found.mode() & 0o100 == mode & 0o100
                && File::open(&path)
                    .and_then(|file| checksum(file, drop))
                    .is_ok_and(|(sum, _)| sum == self.digest);
            self.checked[at] = is_sound.then(|| (stamp(&found), Instant::now()));
            if !is_sound {
                tracing::warn!("dropping this node's copy of blob {}, which is damaged", self.digest);
                discard(&path);
                return None;
            }
        }
        Some(Item { path, bytes: found.len(), entries: 1 })
    }

    /// The bytes must have been verified.
    pub fn put_file(&mut self, file: NamedTempFile, kind: InputKind) -> io::Result<Item> {
        let (path, mode, at) = self.file(kind);
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        fs::create_dir_all(&self.folder)?;
        let found = file.persist(&path)?.metadata()?;
        self.checked[at] = Some((stamp(&found), Instant::now()));
        Ok(Item { path, bytes: found.len(), entries: 1 })
    }

    /// A link cannot have a mode of its own, so each mode needs a file.
    pub fn copy_file(&mut self, blob: &Item, kind: InputKind, scratch: &Path) -> io::Result<Item> {
        let mut copy = NamedTempFile::new_in(scratch)?;
        io::copy(&mut File::open(&blob.path)?, copy.as_file_mut())?;
        self.put_file(copy, kind)
    }

    fn find_tree(&mut self, boot: &str) -> Option<Item> {
        let path = self.folder.join(TREE);
        let walked = self.walked.take();
        path.symlink_metadata().ok()?;
        self.walked =
            walked.filter(|(tree, when)| tree.entries > QUICK_WALK && when.elapsed() < TRUST_TREE_FOR);
        if self.walked.is_none() {
            let sealed = fs::read_to_string(self.folder.join(SEAL)).ok();
            let sound = survey(&path, boot).ok().filter(|(_, seal)| Some(seal) == sealed.as_ref());
            self.walked = sound.map(|(tree, _)| (tree, Instant::now()));
        }
        if self.walked.is_none() {
            tracing::info!("dropping the tree of blob {}, which may have changed", self.digest);
            discard(&self.folder.join(SEAL));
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
        let path = self.folder.join(TREE);
        let unpacked = partial.path().join(TREE);
        let archive = File::open(&blob.path)?;
        account.map_or(Ok(()), |account| account.give(partial.path()))?;
        let unpack = |place: &Path| archive::unpack_at_most(&archive, &place.join(TREE), limit);
        if let Err(error) = act_in(account, partial.path(), unpack)? {
            let why = match error {
                archive::Error::Disk { ref cause, .. } => {
                    return Err(io::Error::new(cause.kind(), error).into());
                }
                archive::Error::TooLarge(_) => format!("{error}; see this node's cache_limit"),
                _ => error.to_string(),
            };
            return Err(Error::Input(self.refusal.insert(why).clone()));
        }
        fs::rename(unpacked, &path)?;
        let sealed = survey(&path, boot)
            .and_then(|(tree, seal)| fs::write(self.folder.join(SEAL), seal).map(|()| tree));
        let tree = sealed.inspect_err(|_| discard(&path))?;
        self.walked = Some((tree.clone(), Instant::now()));
        Ok(tree)
    }

    /// Notes the time of use for the next agent.
    pub fn touch(&self) {
        let _ = File::open(&self.folder).and_then(|folder| folder.set_modified(SystemTime::now()));
    }

    /// About what it takes on disk.
    pub fn bytes(&self) -> u64 {
        let files = [FILE, EXECUTABLE].map(|name| self.folder.join(name).symlink_metadata());
        let files = files.iter().flatten().map(|found| found.len().max(1).next_multiple_of(BLOCK));
        let seal = fs::read_to_string(self.folder.join(SEAL)).unwrap_or_default();
        let tree = seal.split(' ').next().and_then(|bytes| bytes.parse::<u64>().ok());
        files.sum::<u64>() + tree.map_or(0, |bytes| bytes.min(2 * archive::MAX_UNPACKED_BYTES))
    }
}

/// Measures a tree, and makes its seal. A tree is never synced, so a seal holds for one boot only.
fn survey(root: &Path, boot: &str) -> io::Result<(Item, String)> {
    let mut tree = Item { path: root.to_owned(), bytes: 0, entries: 0 };
    let mut sum = 0u64;
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let found = entry.metadata()?;
            let mut crc = crc32fast::Hasher::new();
            crc.update(entry.file_name().as_bytes());
            stamp(&found).iter().for_each(|field| crc.update(&field.to_le_bytes()));
            // A sum, since the order of a listing may change.
            sum = sum.wrapping_add(crc.finalize().into());
            tree.bytes += found.len().max(1).next_multiple_of(BLOCK)
                / if found.is_dir() { 1 } else { found.nlink().max(1) };
            tree.entries += 1;
            if found.is_dir() {
                folders.push(entry.path());
            }
        }
    }
    let seal = format!("{} {} {sum} {boot}\n", tree.bytes, tree.entries);
    Ok((tree, seal))
}

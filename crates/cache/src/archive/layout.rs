//! The rules for an archive's entries. They are judged in memory, so checking and unpacking agree.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use allot_model::limits::NAME_BYTES;

use super::{Error, MAX_ENTRIES, MAX_UNPACKED_BYTES};

/// Leaves room, in the kernel's 4096, for the folder that is unpacked into.
const PATH_BYTES: usize = 3072;
/// Links are held in memory until all are known.
const LINK_BYTES: usize = 32 << 20;
/// As in the kernel.
const LINK_HOPS: u32 = 40;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Folder,
    File,
    Link,
}

pub(super) struct Layout {
    pub max_bytes: u64,
    pub max_entries: u64,
    /// By a keyed hash of the path, so that a million long names take little memory.
    kinds: HashMap<u64, Kind>,
    hasher: RandomState,
    links: BTreeMap<PathBuf, PathBuf>,
    link_bytes: usize,
    entries: u64,
    bytes: u64,
}

impl Layout {
    pub fn new() -> Self {
        Self {
            max_bytes: MAX_UNPACKED_BYTES,
            max_entries: MAX_ENTRIES,
            kinds: HashMap::new(),
            hasher: RandomState::new(),
            links: BTreeMap::new(),
            link_bytes: 0,
            entries: 0,
            bytes: 0,
        }
    }

    /// Returns the entry's plain path. A file may replace an earlier file, as in an archive that was added to.
    pub fn add(&mut self, entry: &Path, kind: Kind, size: u64) -> Result<PathBuf, Error> {
        let path = plain(entry).map_err(|why| Error::refused(entry, why))?;
        if path.as_os_str().is_empty() && kind != Kind::Folder {
            return Err(Error::refused(entry, "has no name"));
        }
        for folder in path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty()) {
            match self.kinds.insert(self.key(folder), Kind::Folder) {
                None => self.entries += 1,
                Some(Kind::Folder) => break,
                Some(_) => {
                    return Err(Error::refused(
                        entry,
                        format!("lies inside {folder:?}, which is not a folder"),
                    ));
                }
            }
        }
        let earlier = self.kinds.insert(self.key(&path), kind);
        if earlier.is_some_and(|earlier| earlier != kind) {
            return Err(Error::refused(entry, "is there twice, as different kinds of file"));
        }
        self.entries += 1;
        self.bytes = self.bytes.saturating_add(size);
        if self.entries > self.max_entries {
            return Err(Error::TooLarge(format!("{} entries", self.max_entries)));
        }
        if self.bytes > self.max_bytes {
            let (amount, unit) = if self.max_bytes.is_multiple_of(1 << 30) {
                (self.max_bytes >> 30, "GiB")
            } else {
                (self.max_bytes, "bytes")
            };
            return Err(Error::TooLarge(format!("{amount} {unit} when unpacked")));
        }
        Ok(path)
    }

    pub fn add_link(&mut self, entry: &Path, target: &Path) -> Result<PathBuf, Error> {
        let text = target.as_os_str().as_bytes();
        if text.is_empty() || text.len() > PATH_BYTES || text.contains(&0) {
            return Err(Error::refused(entry, "is a link to an impossible path"));
        }
        if target.has_root() {
            return Err(leaves(entry, target));
        }
        let path = self.add(entry, Kind::Link, 0)?;
        self.link_bytes += path.as_os_str().len() + text.len();
        if self.link_bytes > LINK_BYTES {
            return Err(Error::TooLarge(format!("{} MiB of links", LINK_BYTES >> 20)));
        }
        self.links.insert(path.clone(), target.to_owned());
        Ok(path)
    }

    /// The plain path of the file that a hard link names.
    pub fn original(&self, entry: &Path, target: &Path) -> Result<PathBuf, Error> {
        let path = plain(target).map_err(|_| leaves(entry, target))?;
        if self.kinds.get(&self.key(&path)) != Some(&Kind::File) {
            return Err(Error::refused(
                entry,
                format!("is a hard link to {target:?}, which is no earlier file"),
            ));
        }
        Ok(path)
    }

    /// Where a link leads depends on the others, so they are judged last. Returns each with its target.
    pub fn finish(self) -> Result<BTreeMap<PathBuf, PathBuf>, Error> {
        for (link, target) in &self.links {
            let mut at = link.clone();
            let mut hops = 0;
            at.pop();
            if self.follow(&mut at, target, &mut hops).is_none() {
                let is_loop = hops > LINK_HOPS;
                return Err(if is_loop {
                    Error::refused(link, "is in a loop of links")
                } else {
                    leaves(link, target)
                });
            }
        }
        Ok(self.links)
    }

    fn follow(&self, at: &mut PathBuf, target: &Path, hops: &mut u32) -> Option<()> {
        *hops += 1;
        (*hops <= LINK_HOPS).then_some(())?;
        for part in target.components() {
            match part {
                Component::CurDir => {}
                Component::ParentDir => at.pop().then_some(())?,
                Component::Normal(name) => {
                    at.push(name);
                    if let Some(next) = self.links.get(at) {
                        at.pop();
                        self.follow(at, next, hops)?;
                    }
                }
                Component::RootDir | Component::Prefix(_) => return None,
            }
        }
        Some(())
    }

    fn key(&self, path: &Path) -> u64 {
        self.hasher.hash_one(path.as_os_str())
    }
}

fn leaves(link: &Path, target: &Path) -> Error {
    Error::refused(link, format!("is a link to {target:?}, which leaves the folder"))
}

pub(super) fn plain(entry: &Path) -> Result<PathBuf, &'static str> {
    if entry.as_os_str().len() > PATH_BYTES {
        return Err("has too long a path");
    }
    let parts = entry.components().filter(|part| *part != Component::CurDir).map(|part| match part {
        Component::Normal(name) if name.len() > NAME_BYTES => Err("has too long a name"),
        Component::Normal(name) if name.as_bytes().contains(&0) => Err("has a NUL in its name"),
        Component::Normal(name) => Ok(name),
        _ => Err("leaves the folder"),
    });
    parts.collect()
}

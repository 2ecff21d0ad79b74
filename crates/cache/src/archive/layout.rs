//! The rules for an archive's entries. They are checked in memory, so that checking and unpacking always agree.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use allot_model::limits::NAME_BYTES;

use super::{Error, MAX_ENTRIES, MAX_UNPACKED_BYTES};

/// The kernel allows 4096 bytes, and the rest is left for the path of the destination folder.
const PATH_BYTES: usize = 3072;
/// Links stay in memory until all of them are known.
const LINK_BYTES: usize = 32 << 20;
/// This is the kernel's limit.
const LINK_HOPS: u32 = 40;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Folder,
    File,
    Link,
}

#[derive(Default)]
pub(super) struct Layout {
    pub max_bytes: u64,
    pub max_entries: u64,
    /// The key is a keyed hash of the path, so that a million long names take little memory.
    kinds: HashMap<u64, Kind>,
    hasher: RandomState,
    links: BTreeMap<PathBuf, PathBuf>,
    link_bytes: usize,
    entries: u64,
    bytes: u64,
}

impl Layout {
    pub fn new() -> Self {
        Self { max_bytes: MAX_UNPACKED_BYTES, max_entries: MAX_ENTRIES, ..Self::default() }
    }

    /// Returns the entry's normalised path. A file may replace an earlier file, as it does in an archive that was
    /// appended to.
    pub fn add(&mut self, entry: &Path, kind: Kind, size: u64) -> Result<PathBuf, Error> {
        let path = normalize(entry).map_err(|why| Error::refused(entry, why))?;
        if path.as_os_str().is_empty() && kind != Kind::Folder {
            return Err(Error::refused(entry, "has no name"));
        }
        for folder in path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty()) {
            match self.kinds.insert(self.key(folder), Kind::Folder) {
                None => self.entries += 1,
                Some(Kind::Folder) => break,
                Some(_) => {
                    let why = format!("lies inside {folder:?}, which is not a folder");
                    return Err(Error::refused(entry, why));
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

    pub fn add_link(&mut self, entry: &Path, target: &Path) -> Result<(), Error> {
        let text = target.as_os_str().as_bytes();
        if text.is_empty() || text.len() > PATH_BYTES || text.contains(&0) {
            return Err(Error::refused(entry, "is a link to an impossible path"));
        }
        if target.has_root() {
            return Err(escapes(entry, target));
        }
        let path = self.add(entry, Kind::Link, 0)?;
        self.link_bytes += path.as_os_str().len() + text.len();
        if self.link_bytes > LINK_BYTES {
            return Err(Error::TooLarge(format!("{} MiB of links", LINK_BYTES >> 20)));
        }
        self.links.insert(path, target.to_owned());
        Ok(())
    }

    /// Returns the normalised path of the file that a hard link refers to.
    pub fn original(&self, entry: &Path, target: &Path) -> Result<PathBuf, Error> {
        let path = normalize(target).map_err(|_| escapes(entry, target))?;
        if self.kinds.get(&self.key(&path)) != Some(&Kind::File) {
            let why = format!("is a hard link to {target:?}, which is no earlier file");
            return Err(Error::refused(entry, why));
        }
        Ok(path)
    }

    /// Checks the links, which is done last because one link's destination depends on the others. Returns each link
    /// with its target.
    pub fn finish(self) -> Result<BTreeMap<PathBuf, PathBuf>, Error> {
        if let Some((link, why)) = self.broken_links(false).next() {
            return Err(Error::refused(&link, why));
        }
        Ok(self.links)
    }

    /// Removes the links that [`Self::finish`] would refuse, and with `needs_targets` those that lead to no entry.
    /// Returns what is wrong with each.
    pub fn remove_broken_links(&mut self, needs_targets: bool) -> BTreeMap<PathBuf, String> {
        let mut removed = BTreeMap::new();
        loop {
            let broken: Vec<_> = self.broken_links(needs_targets).collect();
            if broken.is_empty() {
                return removed;
            }
            // Other links may have led through these, so all are checked again.
            for (link, why) in broken {
                self.links.remove(&link);
                self.kinds.remove(&self.key(&link));
                removed.insert(link, why);
            }
        }
    }

    fn broken_links(&self, needs_targets: bool) -> impl Iterator<Item = (PathBuf, String)> {
        self.links.iter().filter_map(move |(link, target)| {
            let mut at = link.clone();
            let mut hops = 0;
            at.pop();
            let why = match self.follow(&mut at, target, &mut hops) {
                None if hops > LINK_HOPS => "is in a loop of links".into(),
                None => leaves(target),
                Some(()) if !needs_targets || at.as_os_str().is_empty() => return None,
                Some(()) if self.kinds.contains_key(&self.key(&at)) => return None,
                Some(()) => format!("is a link to {target:?}, which is not among the saved files"),
            };
            Some((link.clone(), why))
        })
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

fn escapes(link: &Path, target: &Path) -> Error {
    Error::refused(link, leaves(target))
}

fn leaves(target: &Path) -> String {
    format!("is a link to {target:?}, which leaves the folder")
}

pub(super) fn normalize(entry: &Path) -> Result<PathBuf, &'static str> {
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

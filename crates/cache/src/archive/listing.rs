//! Lists what is to be packed. An entry that cannot be packed is left out and named, and costs no other.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::layout::{Kind, Layout, normalize};
use super::omissions::{Cause, Omissions};
use super::select::{self, real_path};
use super::{Error, MAX_ENTRIES, MAX_UNPACKED_BYTES, Proceed};

#[derive(Clone)]
pub(super) struct Entry {
    pub name: PathBuf,
    /// Where the entry is below the root, if a link leads from `name` to there.
    source: Option<PathBuf>,
    pub content: Content,
    pub version: Version,
    /// When the inode last changed, from the Unix epoch. No program can set this time.
    pub changed: Duration,
}

#[derive(Clone, PartialEq)]
pub(super) enum Content {
    Folder,
    File { is_executable: bool },
    Link(PathBuf),
}

/// What any write to a file changes.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Version {
    pub size: u64,
    pub modified: Duration,
}

impl Version {
    pub fn of(found: &Metadata) -> Self {
        Self { size: found.len(), modified: since_epoch(found.mtime(), found.mtime_nsec()) }
    }
}

fn since_epoch(seconds: i64, nanoseconds: i64) -> Duration {
    Duration::new(seconds.try_into().unwrap_or(0), nanoseconds.try_into().unwrap_or(0))
}

impl Entry {
    pub fn path(&self, root: &Path) -> PathBuf {
        root.join(self.source.as_ref().unwrap_or(&self.name))
    }

    /// How many bytes of data the entry has in an archive.
    pub fn size(&self) -> u64 {
        if matches!(self.content, Content::File { .. }) { self.version.size } else { 0 }
    }
}

/// The file may have been replaced by a link or a pipe since it was listed.
pub(super) fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

#[derive(Default)]
pub(super) struct Listing {
    /// The entries in order of name, so a folder comes just before its contents.
    pub entries: Vec<Entry>,
    pub omissions: Omissions,
    /// What each pattern matched, both as it is named and with its links resolved.
    pub matches: Vec<BTreeSet<PathBuf>>,
}

impl Listing {
    /// Lists a folder's contents. `root` must have no link in it.
    pub fn of_folder(root: &Path) -> Result<Self, Error> {
        let mut listing = Self::default();
        listing.add_tree((root, root), PathBuf::new(), PathBuf::new(), &|| true)?;
        Ok(listing)
    }

    /// A match that is a link to something below `root` is replaced by its target, which would otherwise not be
    /// saved.
    pub fn of_matches(root: &Path, patterns: &[String], proceed: Proceed) -> Result<Self, Error> {
        let real_root = real_path(root).map_err(Error::disk("read", root))?;
        let mut listing = Self::default();
        let mut chosen = BTreeSet::new();
        for pattern in patterns {
            let mut matches = BTreeSet::new();
            for name in select::matches(root, &real_root, pattern, &mut listing.omissions, proceed)? {
                let source = resolve(root, &real_root, &name);
                matches.extend(source.into_iter().chain([name.clone()]));
                chosen.insert(name);
            }
            listing.matches.push(matches);
        }
        for name in chosen.iter().filter(|name| !name.ancestors().skip(1).any(|outer| chosen.contains(outer)))
        {
            match resolve(root, &real_root, name) {
                Ok(source) => listing.add_tree((root, &real_root), source, name.clone(), proceed)?,
                Err(why) => listing.omissions.add(Cause::Unsupported, name, why),
            }
        }
        Ok(listing)
    }

    fn add_tree(
        &mut self,
        (root, real_root): (&Path, &Path),
        source: PathBuf,
        name: PathBuf,
        proceed: Proceed,
    ) -> Result<(), Error> {
        let mut waiting = vec![(source, name)];
        while let Some((source, name)) = waiting.pop() {
            Error::unless(proceed)?;
            let (content, found, inner) = match inspect(&root.join(".").join(&source), &name, real_root) {
                Ok(inspected) => inspected,
                Err((cause, why)) => {
                    self.omissions.add(cause, &name, why);
                    continue;
                }
            };
            waiting.extend(inner.iter().rev().map(|inner| (source.join(inner), name.join(inner))));
            if name.as_os_str().is_empty() {
                continue;
            }
            if self.entries.len() as u64 == MAX_ENTRIES {
                return Err(Error::TooLarge(format!("{MAX_ENTRIES} entries")));
            }
            self.entries.push(Entry {
                source: (source != name).then_some(source),
                name,
                content,
                version: Version::of(&found),
                changed: since_epoch(found.ctime(), found.ctime_nsec()),
            });
        }
        Ok(())
    }

    /// Leaves out what could not be unpacked. With `needs_targets`, that includes links to what is not listed.
    pub fn fit_layout(&mut self, needs_targets: bool) -> Result<(), Error> {
        let mut layout = Layout::new();
        let mut bytes = 0;
        for entry in std::mem::take(&mut self.entries) {
            if entry.size() > MAX_UNPACKED_BYTES - bytes {
                let why =
                    format!("would take the archive past its limit of {} GiB", MAX_UNPACKED_BYTES >> 30);
                self.omissions.add(Cause::Lost, &entry.name, why);
                continue;
            }
            bytes += entry.size();
            let (added, cause) = match &entry.content {
                Content::Folder => (layout.add(&entry.name, Kind::Folder, 0).map(drop), Cause::Lost),
                Content::File { .. } => {
                    (layout.add(&entry.name, Kind::File, entry.size()).map(drop), Cause::Lost)
                }
                Content::Link(target) => (layout.add_link(&entry.name, target), Cause::Unsupported),
            };
            match added {
                Ok(()) => self.entries.push(entry),
                Err(Error::Refused { why, .. }) => self.omissions.add(cause, &entry.name, why),
                Err(error) => return Err(error),
            }
        }
        let broken = layout.remove_broken_links(needs_targets);
        self.entries.retain(|entry| !broken.contains_key(&entry.name));
        broken.iter().for_each(|(name, why)| self.omissions.add(Cause::Unsupported, name, why));
        Ok(())
    }
}

/// Returns where a match really is, relative to the root.
fn resolve(root: &Path, real_root: &Path, name: &Path) -> Result<PathBuf, String> {
    let real =
        real_path(&root.join(name)).map_err(|cause| format!("is a link that leads nowhere: {cause}"))?;
    let inside = real.strip_prefix(real_root).map(Path::to_owned);
    inside.map_err(|_| format!("leads by a link to {real:?}, which leaves the folder"))
}

/// Returns what is at `path`, and the names in it if it is a folder.
fn inspect(
    path: &Path,
    name: &Path,
    real_root: &Path,
) -> Result<(Content, Metadata, BTreeSet<PathBuf>), (Cause, String)> {
    let unreadable = |cause: io::Error| (Cause::Lost, format!("cannot be read: {cause}"));
    normalize(name).map_err(|why| (Cause::Lost, why.to_owned()))?;
    let found = path.symlink_metadata().map_err(unreadable)?;
    let kind = found.file_type();
    if kind.is_file() {
        // Opening a file also makes NFS ask the server for its times.
        let found = open(path).and_then(|file| file.metadata()).map_err(unreadable)?;
        Ok((Content::File { is_executable: found.mode() & 0o111 != 0 }, found, BTreeSet::new()))
    } else if kind.is_dir() {
        let inner = fs::read_dir(path)
            .and_then(|entries| entries.map(|entry| Ok(PathBuf::from(entry?.file_name()))).collect());
        Ok((Content::Folder, found, inner.map_err(unreadable)?))
    } else if kind.is_symlink() {
        let target = fs::read_link(path).map_err(unreadable)?;
        // An absolute link to something inside is kept as a relative one.
        let up = name.components().skip(1).map(|_| Path::new(".."));
        let target = match target.strip_prefix(real_root) {
            Ok(inside) => [Path::new(".")].into_iter().chain(up).chain([inside]).collect(),
            Err(_) => target,
        };
        Ok((Content::Link(target), found, BTreeSet::new()))
    } else {
        let what = if kind.is_socket() {
            "a socket"
        } else if kind.is_fifo() {
            "a named pipe"
        } else {
            "a device"
        };
        Err((Cause::Unsupported, format!("is not a file, a folder or a link, but {what}")))
    }
}

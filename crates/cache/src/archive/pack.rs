//! Uncompressed tar archives that are read straight from their files, and so take no space on disk.
//!
//! An archive depends only on the files' names, contents, executable bits and times, so an unchanged folder gives
//! the same blob again.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::ops::Bound;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use allot_model::Digest;
use sha2::{Digest as _, Sha256};
use tar::EntryType;

use super::header::{self, BLOCK};
use super::leftovers::Leftovers;
use super::listing::{self, Content, Entry, Listing, Version};
use super::omissions::{Cause, Omission, Omissions};
use super::{Error, Proceed};

const STEP_BYTES: u64 = 256 << 10;
/// An archive ends with two blocks of zeros.
const END_BYTES: u64 = 2 * BLOCK;

/// Packs the folder's contents, without the folder's own name. It refuses a folder of which it would leave anything
/// out.
pub fn pack_folder(folder: &Path, mut to: impl Write) -> Result<(), Error> {
    let folder = folder.canonicalize().map_err(Error::disk("read", folder))?;
    fs::read_dir(&folder).map_err(Error::disk("list", &folder))?;
    let mut listing = Listing::of_folder(&folder)?;
    listing.fit_layout(false)?;
    let archive = Archive::new(listing, 0);
    if let Some(omission) = archive.omissions().into_iter().next() {
        return Err(Error::Incomplete(omission.text));
    }
    let unwritable = |cause| Error::Disk { action: "write the archive".into(), cause };
    for offset in (0..archive.size()).step_by(STEP_BYTES as usize) {
        to.write_all(&archive.read(&folder, offset, STEP_BYTES)?).map_err(unwritable)?;
    }
    to.flush().map_err(unwritable)
}

/// The archive of what some patterns match below a root. Each call takes a path to that root, because a path through
/// a descriptor does not last.
#[derive(Clone)]
pub struct Archive {
    entries: Vec<Entry>,
    omissions: Omissions,
    /// The first bytes, which name the omissions.
    comments: Vec<u8>,
    /// The offset of each entry, and lastly that of the blocks at the end.
    starts: Vec<u64>,
    missing: u64,
}

impl Archive {
    /// Lists the files, and reads none yet.
    pub fn of_matches(
        root: &Path,
        patterns: &[String],
        leftovers: &Leftovers,
        proceed: Proceed,
    ) -> Result<Self, Error> {
        let mut listing = Listing::of_matches(root, patterns, proceed)?;
        let uncounted = leftovers.remove_from(&mut listing);
        listing.fit_layout(true)?;
        let names = listing.entries.iter().map(|entry| entry.name.as_path());
        let counted: BTreeSet<&Path> = names.filter(|name| !uncounted.contains(*name)).collect();
        let is_found = |name: &Path| {
            let mut from_there = counted.range::<Path, _>((Bound::Included(name), Bound::Unbounded));
            from_there.next().is_some_and(|found| found.starts_with(name))
        };
        let missing = (0..u64::BITS)
            .zip(&listing.matches)
            .filter(|(_, matches)| !matches.iter().any(|name| is_found(name)))
            .fold(0, |mask, (at, _)| mask | 1 << at);
        Ok(Self::new(listing, missing))
    }

    fn new(Listing { entries, omissions, .. }: Listing, missing: u64) -> Self {
        let mut archive = Self { entries, omissions, comments: Vec::new(), starts: Vec::new(), missing };
        archive.lay_out();
        archive
    }

    fn lay_out(&mut self) {
        self.comments = header::comments(self.omissions().into_iter().map(Omission::comment));
        let mut offset = self.comments.len() as u64;
        self.starts = vec![offset];
        for entry in &self.entries {
            offset += header_of(entry).len() as u64 + entry.size().next_multiple_of(BLOCK);
            self.starts.push(offset);
        }
    }

    /// Bit N is set if the Nth pattern matched nothing that is in the archive.
    pub fn missing(&self) -> u64 {
        self.missing
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn omissions(&self) -> Vec<Omission> {
        self.omissions.list()
    }

    pub fn size(&self) -> u64 {
        self.starts[self.entries.len()] + END_BYTES
    }

    /// Reads the whole archive. A file that cannot be read, or has changed since it was listed, is left out from
    /// now on.
    pub fn checksum(&mut self, root: &Path, proceed: Proceed) -> Result<Digest, Error> {
        loop {
            let mut hash = Sha256::new_with_prefix(&self.comments);
            let mut lost = BTreeSet::new();
            for at in 0..self.entries.len() {
                let end = self.starts[at + 1];
                for offset in (self.starts[at]..end).step_by(STEP_BYTES as usize) {
                    Error::unless(proceed)?;
                    match self.read(root, offset, STEP_BYTES.min(end - offset)) {
                        Ok(bytes) => hash.update(&bytes),
                        Err(Error::Refused { entry, why }) => {
                            self.omissions.add(Cause::Lost, &entry, why);
                            lost.insert(entry);
                            break;
                        }
                        Err(error) => return Err(error),
                    }
                }
            }
            if lost.is_empty() {
                hash.update([0_u8; END_BYTES as usize]);
                return Ok(Digest(hash.finalize().into()));
            }
            self.entries.retain(|entry| !lost.contains(&entry.name));
            self.lay_out();
        }
    }

    /// Returns `length` bytes, or fewer at the end. It fails if a file has changed since it was listed.
    pub fn read(&self, root: &Path, offset: u64, length: u64) -> Result<Vec<u8>, Error> {
        let mut window =
            Window { offset, bytes: vec![0; length.min(self.size().saturating_sub(offset)) as usize] };
        window.copy(0, &self.comments);
        let first = self.starts.partition_point(|start| *start <= offset).saturating_sub(1);
        let entries = self.entries[first..].iter().zip(&self.starts[first..]);
        for (entry, start) in entries.take_while(|(_, start)| **start < offset.saturating_add(length)) {
            let header = header_of(entry);
            window.copy(*start, &header);
            let (skipped, part) = window.part(start + header.len() as u64, entry.size());
            if !part.is_empty() {
                read_file(entry, root, skipped, part).map_err(|why| Error::refused(&entry.name, why))?;
            }
        }
        Ok(window.bytes)
    }
}

fn header_of(entry: &Entry) -> Vec<u8> {
    let none = Path::new("");
    let (kind, target, mode, modified) = match &entry.content {
        Content::Folder => (EntryType::Directory, none, 0o755, entry.version.modified),
        Content::File { is_executable } => {
            (EntryType::Regular, none, if *is_executable { 0o755 } else { 0o644 }, entry.version.modified)
        }
        Content::Link(target) => (EntryType::Symlink, target.as_path(), 0o777, Duration::ZERO),
    };
    header::entry(kind, &entry.name, target, mode, entry.size(), modified)
}

fn read_file(entry: &Entry, root: &Path, offset: u64, into: &mut [u8]) -> Result<(), String> {
    let unreadable = |cause: io::Error| format!("cannot be read: {cause}");
    let file = listing::open(&entry.path(root)).map_err(unreadable)?;
    let read = file.read_exact_at(into, offset);
    if Version::of(&file.metadata().map_err(unreadable)?) != entry.version {
        return Err("changed while it was read".into());
    }
    read.map_err(unreadable)
}

/// Consecutive bytes of an archive.
struct Window {
    offset: u64,
    bytes: Vec<u8>,
}

impl Window {
    /// Returns how many of the `length` bytes at `start` come before the window, and the place of those in it.
    fn part(&mut self, start: u64, length: u64) -> (u64, &mut [u8]) {
        let place = |at: u64| at.saturating_sub(self.offset).min(self.bytes.len() as u64) as usize;
        let range = place(start)..place(start + length);
        (self.offset.saturating_sub(start).min(length), &mut self.bytes[range])
    }

    fn copy(&mut self, start: u64, bytes: &[u8]) {
        let (skipped, part) = self.part(start, bytes.len() as u64);
        let length = part.len();
        part.copy_from_slice(&bytes[skipped as usize..][..length]);
    }
}

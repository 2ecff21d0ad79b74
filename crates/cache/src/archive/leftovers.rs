//! Tells what a task has written from what was in its working directory before it started.
//!
//! An entry's size and times are compared with its own earlier ones, so the result depends on no clock.

use std::collections::{HashMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use allot_model::Digest;

use super::listing::{Content, Entry, Listing};
use super::omissions::Cause;
use super::{Error, Proceed};

/// Linux takes files' times from a clock that ticks at least this often.
const FINE_TICK: Duration = Duration::from_millis(12);
/// Some file systems keep only whole seconds, and FAT only every second one.
const COARSE_TICK: Duration = Duration::from_secs(2);

/// Who left an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Unless the task changes the entry, it is not an output.
    Other,
    /// The entry is saved, but does not count as a match unless the task changes it.
    FailedAttempt,
}

type Mark = [u8; 8];

/// The entries that a task's outputs matched before it started.
#[derive(Debug, Default, PartialEq)]
pub struct Leftovers(HashMap<Mark, Origin>);

impl Leftovers {
    /// `origin` gets an entry's name and the time of its last change. It returns `None` for an entry that is to
    /// count as the task's own.
    ///
    /// This returns only once the file system's clock has moved on, so that any later write changes a file's times.
    pub fn find(
        root: &Path,
        patterns: &[String],
        origin: impl Fn(&Path, SystemTime) -> Option<Origin>,
        proceed: Proceed,
    ) -> Result<Self, Error> {
        let entries = Listing::of_matches(root, patterns, proceed)?.entries;
        let marks = entries.iter().filter_map(|entry| {
            Some((mark(entry), origin(&entry.name, SystemTime::UNIX_EPOCH + entry.changed)?))
        });
        let leftovers = Self(marks.collect());
        let is_coarse =
            !leftovers.is_empty() && entries.iter().all(|entry| entry.changed.subsec_nanos() == 0);
        std::thread::sleep(if is_coarse { COARSE_TICK } else { FINE_TICK });
        Ok(leftovers)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A stored format: each entry's mark and origin, and then a CRC-32.
    pub fn to_bytes(&self) -> Vec<u8> {
        let records = self.0.iter().flat_map(|(mark, origin)| mark.iter().copied().chain([*origin as u8]));
        let mut bytes: Vec<u8> = records.collect();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Returns `None` if the bytes are damaged.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (records, checksum) = bytes.split_last_chunk()?;
        if records.is_empty() || crc32fast::hash(records) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let record = |record: &[u8]| {
            let (mark, origin) = record.split_first_chunk()?;
            Some((*mark, if origin == [Origin::Other as u8] { Origin::Other } else { Origin::FailedAttempt }))
        };
        records.chunks(size_of::<Mark>() + 1).map(record).collect::<Option<_>>().map(Self)
    }

    /// Takes the stale entries out of the listing. Returns the names of those that stay but do not count as a match.
    pub(super) fn remove_from(&self, listing: &mut Listing) -> HashSet<PathBuf> {
        let mut uncounted = HashSet::new();
        if self.is_empty() {
            return uncounted;
        }
        let mut folders_of_leftovers = HashSet::new();
        let mut folders_of_kept = HashSet::new();
        let mut kept = Vec::new();
        let mut stale = Vec::new();
        // Backwards, a folder comes after its contents.
        for entry in std::mem::take(&mut listing.entries).into_iter().rev() {
            // A temporary file changes its folder's times, and that does not make the old files in it new.
            let origin = self.0.get(&mark(&entry)).copied();
            let origin = origin.or(folders_of_leftovers.contains(&entry.name).then_some(Origin::Other));
            let folder = entry.name.parent().map(Path::to_owned);
            folders_of_leftovers.extend(origin.and(folder.clone()));
            if origin == Some(Origin::Other) && !folders_of_kept.contains(&entry.name) {
                stale.extend((entry.content != Content::Folder).then_some(entry.name));
                continue;
            }
            uncounted.extend(origin.map(|_| entry.name.clone()));
            folders_of_kept.extend(folder);
            kept.push(entry);
        }
        for name in stale.iter().rev() {
            listing.omissions.add(
                Cause::Stale,
                name,
                "was in the working directory before, and the task did not write it",
            );
        }
        listing.entries = kept.into_iter().rev().collect();
        uncounted
    }
}

fn mark(entry: &Entry) -> Mark {
    let numbers = [entry.version.size.into(), entry.version.modified.as_nanos(), entry.changed.as_nanos()];
    let numbers = numbers.map(u128::to_le_bytes);
    let Digest(hash) = Digest::of(&[numbers.as_flattened(), entry.name.as_os_str().as_bytes()].concat());
    std::array::from_fn(|at| hash[at])
}

//! A server's copies of blobs. Each is a plain file named by its checksum, and every piece is verified when it is
//! read.
//!
//! A faulty copy is never removed, because it may be the last one or the fault may pass. It stays until a good copy
//! is renamed over it.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Seek};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::Digest;
use allot_model::limits::BLOB_PIECE;
use parking_lot::Mutex;

use crate::{Checksums, Error, Incoming, piece_crc};

/// How long a damaged copy is left alone, unless its file changes.
const RECHECK_DAMAGED_AFTER: Duration = Duration::from_secs(600);
/// The total size is kept up to date as files come and go. It is measured again in case others have changed them.
const MEASURE_EVERY: Duration = Duration::from_secs(3600);

pub struct Store {
    dir: PathBuf,
    incoming: PathBuf,
    /// Files are renamed and unlinked only under this lock, so that the index describes them.
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    /// The blobs that have been verified completely since the store was opened.
    checked: HashMap<Digest, Arc<Checked>>,
    checking: HashSet<Digest>,
    faults: HashMap<Digest, Fault>,
    /// The total size of the copies.
    bytes: u64,
    measured_at: Option<Instant>,
}

#[derive(Clone, Copy)]
enum Fault {
    Unreadable,
    /// The file with this stamp had a wrong checksum at this time.
    Damaged(Stamp, Instant),
}

struct Checked {
    pieces: Vec<u32>,
    stamp: Stamp,
    at: Instant,
}

/// A file's inode, size, mode, and change time in seconds and nanoseconds. Any write to the file changes its stamp.
pub type Stamp = [u64; 5];

pub fn stamp(file: &Metadata) -> Stamp {
    [file.ino(), file.len(), file.mode().into(), file.ctime() as u64, file.ctime_nsec() as u64]
}

impl Store {
    /// Removes partly received blobs. No other process may be using the directory.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let incoming = dir.join("incoming");
        if incoming.exists() {
            fs::remove_dir_all(&incoming)?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&incoming)?;
        File::open(dir.parent().unwrap_or(dir))?.sync_all()?;
        Ok(Self { dir: dir.to_owned(), incoming, index: Mutex::default() })
    }

    pub fn list(&self) -> io::Result<Vec<Digest>> {
        let names = fs::read_dir(&self.dir)?
            .map(|entry| Ok(entry?.file_name().to_str().and_then(|name| name.parse().ok())));
        names.filter_map(Result::transpose).collect()
    }

    /// Whether the blob has a file that is not known to be damaged.
    pub fn has(&self, digest: Digest) -> bool {
        let is_damaged = matches!(self.index.lock().faults.get(&digest), Some(Fault::Damaged(..)));
        !is_damaged && self.path(digest).try_exists().unwrap_or(true)
    }

    /// Whether the copy is absent or damaged, or could not be read when that was last tried.
    pub fn needs_repair(&self, digest: Digest) -> bool {
        let is_faulty = self.index.lock().faults.contains_key(&digest);
        is_faulty || !self.has(digest)
    }

    /// The total size of the files, including those that are being received.
    pub fn bytes(&self) -> io::Result<u64> {
        let is_due = self.index.lock().measured_at.is_none_or(|at| at.elapsed() >= MEASURE_EVERY);
        if is_due {
            let bytes = bytes_in(&self.dir)?;
            let mut index = self.index.lock();
            index.bytes = bytes;
            index.measured_at = Some(Instant::now());
        }
        let incoming = bytes_in(&self.incoming)?;
        Ok(self.index.lock().bytes + incoming)
    }

    pub fn receive(&self, digest: Digest) -> io::Result<Incoming> {
        Incoming::create(&self.incoming, digest, true)
    }

    /// Once this returns, the blob survives a loss of power.
    pub fn commit(&self, incoming: Incoming) -> Result<(), Error> {
        let (file, digest, pieces) = incoming.into_parts()?;
        {
            let mut index = self.index.lock();
            let replaced = self.size_of(digest);
            let stored = file.persist(self.path(digest)).map_err(|error| error.error)?.metadata()?;
            let stamp = stamp(&stored);
            index.bytes = index.bytes.saturating_sub(replaced) + stored.len();
            index.faults.remove(&digest);
            index.checked.insert(digest, Arc::new(Checked { pieces, stamp, at: Instant::now() }));
        }
        Ok(File::open(&self.dir)?.sync_all()?)
    }

    /// Returns the piece that starts at `offset`, or no bytes past the end.
    pub fn read(&self, digest: Digest, offset: u64) -> Result<Vec<u8>, Error> {
        let (file, checked) = self.open_checked(digest, Duration::MAX)?;
        let at = offset / BLOB_PIECE as u64;
        let Some(crc) = checked.pieces.get(at as usize) else { return Ok(Vec::new()) };
        let start = at * BLOB_PIECE as u64;
        let [_, size, ..] = checked.stamp;
        let mut piece = vec![0; (size - start).min(BLOB_PIECE as u64) as usize];
        let error = match file.read_exact_at(&mut piece, start) {
            Ok(()) if piece_crc(&piece) == *crc => return Ok(piece),
            Ok(()) => io::Error::other("a piece was read wrongly"),
            Err(error) => error,
        };
        // Only the checksum of the whole file tells damage from a passing fault.
        self.index.lock().checked.remove(&digest);
        self.check(digest, Duration::ZERO).and(Err(error.into()))
    }

    /// Verifies the whole copy if it has changed, or was last verified more than `max_age` ago. A damaged copy is
    /// a [`Error::Mismatch`] when it is found, and [`Error::Absent`] afterwards.
    pub fn check(&self, digest: Digest, max_age: Duration) -> Result<(), Error> {
        self.open_checked(digest, max_age).map(drop)
    }

    pub fn remove(&self, digest: Digest) -> io::Result<()> {
        let mut index = self.index.lock();
        index.checked.remove(&digest);
        index.faults.remove(&digest);
        let size = self.size_of(digest);
        match fs::remove_file(self.path(digest)) {
            Err(error) if !is_absent(&error) => return Err(error),
            _ => index.bytes = index.bytes.saturating_sub(size),
        }
        Ok(())
    }

    fn open_checked(&self, digest: Digest, max_age: Duration) -> Result<(File, Arc<Checked>), Error> {
        let open = || File::open(self.path(digest)).and_then(|file| Ok((stamp(&file.metadata()?), file)));
        let (stamp, file) = match open() {
            Ok(opened) => opened,
            Err(error) if is_absent(&error) => return Err(Error::Absent),
            Err(error) => {
                self.index.lock().faults.entry(digest).or_insert(Fault::Unreadable);
                return Err(error.into());
            }
        };
        {
            let mut index = self.index.lock();
            if let Some(Fault::Damaged(damaged, at)) = index.faults.get(&digest)
                && *damaged == stamp
                && at.elapsed() < RECHECK_DAMAGED_AFTER
            {
                return Err(Error::Absent);
            }
            let checked = index.checked.get(&digest).filter(|checked| checked.stamp == stamp).cloned();
            if let Some(checked) = checked.filter(|checked| checked.at.elapsed() < max_age) {
                index.faults.remove(&digest);
                return Ok((file, checked));
            }
            if !index.checking.insert(digest) {
                return Err(Error::Busy);
            }
        }
        // A wrong checksum is believed only the second time, since memory and cables err too.
        let verified = match verify(&file, digest) {
            Err(Error::Mismatch) => verify(&file, digest),
            verified => verified,
        };
        let mut index = self.index.lock();
        index.checking.remove(&digest);
        let [inode, ..] = stamp;
        let is_replaced =
            fs::metadata(self.path(digest)).map_or_else(|error| is_absent(&error), |now| now.ino() != inode);
        if is_replaced {
            return Err(Error::Busy);
        }
        match verified {
            Ok(pieces) => {
                let checked = Arc::new(Checked { pieces, stamp, at: Instant::now() });
                index.faults.remove(&digest);
                index.checked.insert(digest, checked.clone());
                Ok((file, checked))
            }
            Err(error) => {
                let fault = match error {
                    Error::Mismatch => Fault::Damaged(stamp, Instant::now()),
                    _ => Fault::Unreadable,
                };
                index.checked.remove(&digest);
                index.faults.insert(digest, fault);
                Err(error)
            }
        }
    }

    fn size_of(&self, digest: Digest) -> u64 {
        fs::metadata(self.path(digest)).map_or(0, |file| file.len())
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.dir.join(digest.to_string())
    }
}

/// Reads the whole file, and returns the CRCs of its pieces.
fn verify(mut file: &File, digest: Digest) -> Result<Vec<u32>, Error> {
    file.rewind()?;
    let checksums = Checksums::of(file, drop)?;
    if checksums.digest() == digest { Ok(checksums.pieces) } else { Err(Error::Mismatch) }
}

fn bytes_in(folder: &Path) -> io::Result<u64> {
    let entries = fs::read_dir(folder)?.filter_map(|entry| entry.ok()?.metadata().ok());
    Ok(entries.filter(Metadata::is_file).map(|file| file.len()).sum())
}

fn is_absent(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checksum;

    fn put(store: &Store, bytes: &[u8]) -> Digest {
        let (digest, _) = checksum(bytes, drop).unwrap();
        let mut incoming = store.receive(digest).unwrap();
        bytes.chunks(700_001).for_each(|part| incoming.append(part).unwrap());
        store.commit(incoming).unwrap();
        digest
    }

    #[test]
    fn pieces_come_back_as_they_went_in_and_after_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let bytes: Vec<_> = (0..2 * BLOB_PIECE + 5).map(|at| (at % 251) as u8).collect();
        let digest = put(&store, &bytes);
        let empty = put(&store, b"");
        assert_eq!(empty.to_string(), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
        for store in [store, Store::open(dir.path()).unwrap()] {
            let pieces = [0, 1, 2, 3].map(|at| store.read(digest, at * BLOB_PIECE as u64).unwrap());
            assert!(pieces.concat() == bytes && store.read(empty, 0).unwrap().is_empty());
        }
    }

    #[test]
    fn wrong_bytes_and_half_an_upload_leave_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let [mut wrong, half] = [1, 2].map(|byte| store.receive(Digest([byte; 32])).unwrap());
        wrong.append(b"other").unwrap();
        assert!(matches!(store.commit(wrong), Err(Error::Mismatch)));
        std::mem::forget(half);
        let store = Store::open(dir.path()).unwrap();
        assert!(store.list().unwrap().is_empty() && fs::read_dir(&store.incoming).unwrap().next().is_none());
    }

    #[test]
    fn a_damaged_copy_is_never_served_and_stays_until_a_good_one_replaces_it() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        for is_silent in [false, true] {
            let digest = put(&store, b"right");
            fs::write(store.path(digest), "wrong").unwrap();
            if is_silent {
                let stamp = stamp(&fs::metadata(store.path(digest)).unwrap());
                Arc::get_mut(store.index.lock().checked.get_mut(&digest).unwrap()).unwrap().stamp = stamp;
            }
            assert!(matches!(store.read(digest, 0), Err(Error::Mismatch)));
            assert!(matches!(store.read(digest, 0), Err(Error::Absent)));
            assert!(!store.has(digest) && store.needs_repair(digest));
            assert_eq!(fs::read(store.path(digest)).unwrap(), b"wrong");
        }
        let digest = put(&store, b"right");
        assert!(store.read(digest, 0).unwrap() == b"right" && !store.needs_repair(digest));
    }

    #[test]
    fn a_passing_read_error_costs_no_copy() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let digest = put(&store, b"right");
        // A link to a folder can be opened and removed, but not read.
        let target = dir.path().join("target");
        fs::create_dir(&target).unwrap();
        fs::remove_file(store.path(digest)).unwrap();
        std::os::unix::fs::symlink(&target, store.path(digest)).unwrap();
        assert!(matches!(store.read(digest, 0), Err(Error::Io(_))));
        assert!(store.has(digest) && store.needs_repair(digest));

        fs::remove_dir(&target).unwrap();
        fs::write(&target, "right").unwrap();
        assert!(store.read(digest, 0).unwrap() == b"right" && !store.needs_repair(digest));
    }

    #[test]
    fn the_total_size_follows_the_files() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let early = put(&store, b"early");
        assert_eq!(store.bytes().unwrap(), 5);
        let _ = [put(&store, b"twice.."), put(&store, b"twice..")];
        let mut partial = store.receive(Digest::default()).unwrap();
        partial.append(b"ab").unwrap();
        store.remove(early).unwrap();
        assert_eq!(store.bytes().unwrap(), 9);
    }
}

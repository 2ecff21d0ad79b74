//! A server's copies of blobs. Each is a plain file named by its checksum, and every piece is verified when it is
//! read.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::Digest;
use allot_model::limits::BLOB_PIECE;
use parking_lot::Mutex;

use crate::incoming::Checksums;
use crate::{Error, Incoming};

pub struct Store {
    dir: PathBuf,
    incoming: PathBuf,
    /// Files are renamed and unlinked only under this lock, so that removing a bad copy cannot remove a good one.
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    /// The blobs that have been verified completely since the store was opened.
    checked: HashMap<Digest, Arc<Checked>>,
    checking: HashSet<Digest>,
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

    /// Whether the blob has a file, which may still turn out to be damaged.
    pub fn has(&self, digest: Digest) -> bool {
        self.path(digest).exists()
    }

    pub fn receive(&self, digest: Digest) -> io::Result<Incoming> {
        Incoming::create(&self.incoming, digest, true)
    }

    /// Once this returns, the blob survives a loss of power.
    pub fn commit(&self, incoming: Incoming) -> Result<(), Error> {
        let (file, digest, pieces) = incoming.into_parts()?;
        {
            let mut index = self.index.lock();
            let stamp = stamp(&file.persist(self.path(digest)).map_err(|error| error.error)?.metadata()?);
            index.checked.insert(digest, Arc::new(Checked { pieces, stamp, at: Instant::now() }));
        }
        Ok(File::open(&self.dir)?.sync_all()?)
    }

    /// Returns the piece that starts at `offset`, or no bytes past the end. A damaged copy is removed.
    pub fn read(&self, digest: Digest, offset: u64) -> Result<Vec<u8>, Error> {
        let (file, checked) = self.open_checked(digest, Duration::MAX)?;
        let at = offset / BLOB_PIECE as u64;
        let Some(crc) = checked.pieces.get(at as usize) else { return Ok(Vec::new()) };
        let start = at * BLOB_PIECE as u64;
        let [_, size, ..] = checked.stamp;
        let mut piece = vec![0; (size - start).min(BLOB_PIECE as u64) as usize];
        if file.read_exact_at(&mut piece, start).is_err() || crc32fast::hash(&piece) != *crc {
            return Err(self.discard(digest, checked.stamp));
        }
        Ok(piece)
    }

    /// Verifies the whole copy if it has changed, or was last verified more than `max_age` ago. A damaged copy is
    /// removed.
    pub fn check(&self, digest: Digest, max_age: Duration) -> Result<(), Error> {
        self.open_checked(digest, max_age).map(drop)
    }

    pub fn remove(&self, digest: Digest) -> io::Result<()> {
        let mut index = self.index.lock();
        index.checked.remove(&digest);
        fs::remove_file(self.path(digest))
            .or_else(|error| if is_absent(&error) { Ok(()) } else { Err(error) })
    }

    fn open_checked(&self, digest: Digest, max_age: Duration) -> Result<(File, Arc<Checked>), Error> {
        let file = File::open(self.path(digest))
            .map_err(|error| if is_absent(&error) { Error::Absent } else { error.into() })?;
        let stamp = stamp(&file.metadata()?);
        {
            let mut index = self.index.lock();
            match index.checked.get(&digest).filter(|checked| checked.stamp == stamp).cloned() {
                Some(checked) if checked.at.elapsed() < max_age => return Ok((file, checked)),
                _ if !index.checking.insert(digest) => return Err(Error::Busy),
                _ => {}
            }
        }
        let sums = Checksums::of(&file, drop).ok().filter(|sums| sums.digest() == digest);
        let checked = sums.map(|sums| Arc::new(Checked { pieces: sums.pieces, stamp, at: Instant::now() }));
        {
            let mut index = self.index.lock();
            index.checking.remove(&digest);
            index.checked.extend(checked.clone().map(|checked| (digest, checked)));
        }
        checked.map(|checked| (file, checked)).ok_or_else(|| self.discard(digest, stamp))
    }

    fn discard(&self, digest: Digest, [damaged_inode, ..]: Stamp) -> Error {
        let mut index = self.index.lock();
        let path = self.path(digest);
        if fs::metadata(&path).is_ok_and(|now| now.ino() == damaged_inode) {
            index.checked.remove(&digest);
            // If the removal fails, the copy is found damaged again, and a good copy is renamed over it.
            let _ = fs::remove_file(path);
        }
        Error::Mismatch
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.dir.join(digest.to_string())
    }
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
    fn a_damaged_copy_is_never_served_and_is_dropped() {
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
        }
    }
}

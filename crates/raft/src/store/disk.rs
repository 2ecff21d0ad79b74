//! Stores the log in sled. No other module uses sled, and every call here blocks.
//!
//! sled 0.34.7 is not durable by default, and these guards depend on its internals:
//! - Its `flush` only calls `sync_file_range`, so [`Disk::sync`] follows it with an `fdatasync` of sled's file.
//! - A page over a quarter of a segment goes to a file in `blobs/` that is never synced. Large segments and small
//!   values keep every page under that size.
//! - It writes an index file when it opens. If a crash or a full disk interrupts that, it later reports the partial
//!   file as damage, so [`Disk::open`] removes such files.
//! - Its `flush_async` can deadlock, and is never called.
//!
//! After a crash, sled recovers a prefix of its writes, so ordering two writes needs no sync between them. It
//! also recovers a prefix after damage. The [`Watermark`] distinguishes that from a crash.

use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;
use std::panic::PanicHookInfo;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use openraft::LogIdOptionExt;
use parking_lot::Mutex;

use super::files;
use super::format::{self, damaged};
use super::watermark::{FlushedPosition, Watermark};
use crate::types::{Entry, LogId, Vote};
use crate::{OpenError, ServerId};

const SEGMENT_BYTES: usize = 4 << 20;
const CHUNK_BYTES: usize = 8 << 10;
/// The cache is small, because recent entries are read from the tail in memory. sled really uses about three
/// times this.
const CACHE_BYTES: u64 = 1 << 20;
const REOPEN_TIMEOUT: Duration = Duration::from_secs(10);
const UNFINISHED_INDEX: &str = ".generating";

const OWNER: &[u8] = b"owner";
const VOTE: &[u8] = b"vote";
const COMMITTED: &[u8] = b"committed";
const PURGED: &[u8] = b"purged";
/// No other key starts with this byte.
const ENTRY: u8 = b'e';

/// The byte [`ENTRY`], the entry's index and the chunk's number. The numbers are big-endian, so that keys
/// sort in log order.
fn key(index: u64, chunk: u16) -> [u8; 11] {
    let mut key = [ENTRY; 11];
    key[1..9].copy_from_slice(&index.to_be_bytes());
    key[9..].copy_from_slice(&chunk.to_be_bytes());
    key
}

fn index_of(key: &[u8]) -> io::Result<u64> {
    let index = key.get(1..).and_then(<[u8]>::first_chunk).ok_or_else(|| damaged("a key is cut short"))?;
    Ok(u64::from_be_bytes(*index))
}

fn sled_error(error: sled::Error) -> io::Error {
    match error {
        sled::Error::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            damaged("a file is cut short")
        }
        sled::Error::Io(error) => error,
        sled::Error::Corruption { .. } => damaged("a part of it fails its checksum"),
        other => damaged(other),
    }
}

/// sled's own threads keep its file locked for a moment after this process has closed the database.
fn wait_until_unlocked(path: &Path) -> io::Result<()> {
    let Ok(file) = File::open(path) else { return Ok(()) };
    let started = Instant::now();
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && started.elapsed() < REOPEN_TIMEOUT {
        std::thread::sleep(Duration::from_millis(10));
    }
    file.unlock()
}

/// A message for a panic that came from the storage of the replica in `dir`, or `None` for any other panic.
pub fn explain_storage_panic(dir: &Path, panic: &PanicHookInfo) -> Option<String> {
    panic.location().filter(|location| location.file().contains("/sled-"))?;
    let cause = panic.payload_as_str().and_then(|text| text.lines().next()).unwrap_or_default();
    Some(format!("{} is damaged, or its disk has failed: {cause:.200}", dir.join("log").display()))
}

/// What a log contained when it was opened.
pub struct Recovered {
    pub owner: Option<ServerId>,
    pub vote: Option<Vote>,
    pub committed: Option<LogId>,
    pub purged: Option<LogId>,
    /// The last entry, or `purged` if none is left.
    pub last: Option<LogId>,
}

pub struct Disk {
    db: sled::Db,
    /// Our own handle on the file that sled writes.
    file: File,
    watermark: Mutex<Watermark>,
    pub dir: PathBuf,
}

impl Disk {
    pub fn exists(dir: &Path) -> bool {
        dir.join("db").exists()
    }

    /// The caller must have the directory's lock.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let watermark = Mutex::new(Watermark::open(dir)?);
        files::remove_where(dir, |name| name.ends_with(UNFINISHED_INDEX))?;
        let config = sled::Config::new().path(dir).segment_size(SEGMENT_BYTES).cache_capacity(CACHE_BYTES);
        wait_until_unlocked(&dir.join("db"))?;
        let db = config.open().map_err(sled_error)?;
        for path in [&dir.join("conf"), dir, &dir.join("..")] {
            files::sync(path)?;
        }
        let file = File::options().write(true).open(dir.join("db"))?;
        let disk = Self { db, file, watermark, dir: dir.to_owned() };
        // Sync what a killed process left in the page cache, because it is about to be acknowledged as
        // flushed.
        disk.sync()?;
        Ok(disk)
    }

    /// Reads the whole log, checking that every entry is there and can be decoded.
    pub fn recover(&self) -> Result<Recovered, OpenError> {
        let at = OpenError::at(&self.dir);
        let purged = self.get(PURGED, format::decode_position).map_err(&at)?.flatten();
        let committed = self.get(COMMITTED, format::decode_position).map_err(&at)?.flatten();
        let mut last = purged;
        let hole_after =
            |last: Option<LogId>| OpenError::Hole { path: self.dir.clone(), index: last.next_index() };
        for entry in self.entries(purged.next_index()..u64::MAX) {
            let id = entry.map_err(&at)?.log_id;
            ensure!(id.index == last.next_index(), hole_after(last));
            last = Some(id);
        }
        ensure!(committed.next_index() <= last.next_index(), hole_after(last));
        let owner = self.get(OWNER, format::decode_owner).map_err(&at)?;
        let vote = self.get(VOTE, format::decode_vote).map_err(&at)?;
        let recovered = Recovered { owner, vote, committed, purged, last };
        let mut watermark = self.watermark.lock();
        watermark.check(FlushedPosition { vote, last }, purged).map_err(&at)?;
        watermark.pending = FlushedPosition { vote, last };
        watermark.advance().map_err(&at)?;
        Ok(recovered)
    }

    /// Makes every earlier write durable.
    pub fn sync(&self) -> io::Result<()> {
        self.db.flush().map_err(sled_error)?;
        self.file.sync_data()?;
        self.watermark.lock().advance()
    }

    pub fn set_owner(&self, id: ServerId) -> io::Result<()> {
        self.set(OWNER, format::encode_owner(id)?)
    }

    pub fn set_vote(&self, vote: &Vote) -> io::Result<()> {
        self.watermark.lock().pending.vote = Some(*vote);
        self.set(VOTE, format::encode_vote(vote)?)
    }

    pub fn set_committed(&self, id: Option<LogId>) -> io::Result<()> {
        self.set(COMMITTED, format::encode_position(id)?)
    }

    pub fn set_purged(&self, id: LogId) -> io::Result<()> {
        self.set(PURGED, format::encode_position(Some(id))?)
    }

    /// Writes an entry atomically, at an index that has none. Returns how many chunks it took.
    pub fn append(&self, entry: &Entry) -> io::Result<usize> {
        let record = format::encode_entry(entry)?;
        self.watermark.lock().pending.last = Some(entry.log_id);
        if record.len() <= CHUNK_BYTES {
            return self.set(&key(entry.log_id.index, 0), record).map(|()| 1);
        }
        let mut batch = sled::Batch::default();
        for (chunk, number) in record.chunks(CHUNK_BYTES).zip(0..) {
            batch.insert(&key(entry.log_id.index, number)[..], chunk);
        }
        self.db.apply_batch(batch).map_err(sled_error)?;
        Ok(record.len().div_ceil(CHUNK_BYTES))
    }

    /// The entries that are present in the range, joined from their chunks as the iterator is advanced.
    pub fn entries(&self, range: Range<u64>) -> impl Iterator<Item = io::Result<Entry>> {
        let mut chunks = self.chunks(range).peekable();
        std::iter::from_fn(move || {
            let first = chunks.next()?;
            Some(first.and_then(|(index, chunk)| {
                let mut record = chunk.to_vec();
                // A failed read is consumed here too, so that it is reported as a read error and not as a bad
                // checksum.
                while let Some(next) = chunks.next_if(|next| !matches!(next, Ok((of, _)) if *of != index)) {
                    record.extend_from_slice(&next?.1);
                }
                format::decode_entry(&record)
            }))
        })
    }

    /// Removes the entries from `first` on. It goes backward, a whole entry at a time, so a crash leaves no
    /// hole.
    pub fn remove_from(&self, first: u64) -> io::Result<()> {
        let purged = self.get(PURGED, format::decode_position)?.flatten();
        let kept = if first > purged.next_index() {
            self.entries(first - 1..first).next().transpose()?.map(|entry| entry.log_id)
        } else {
            purged
        };
        self.watermark.lock().lower_to(kept)?;
        while let Some(last) = self.chunks(first..u64::MAX).next_back() {
            let (index, _) = last?;
            self.remove(self.keys(index..index + 1))?;
        }
        Ok(())
    }

    /// Removes at most `limit` chunks of the entries before `end`, and returns whether that was all of them.
    pub fn delete_before(&self, end: u64, limit: usize) -> io::Result<bool> {
        Ok(self.remove(self.keys(0..end).take(limit))? < limit)
    }

    fn remove(&self, keys: impl Iterator<Item = sled::Result<sled::IVec>>) -> io::Result<usize> {
        let mut batch = sled::Batch::default();
        let mut count = 0;
        for key in keys {
            batch.remove(key.map_err(sled_error)?);
            count += 1;
        }
        self.db.apply_batch(batch).map_err(sled_error)?;
        Ok(count)
    }

    fn keys(&self, range: Range<u64>) -> impl Iterator<Item = sled::Result<sled::IVec>> {
        self.db.range(key(range.start, 0)..key(range.end, 0)).keys()
    }

    fn chunks(&self, range: Range<u64>) -> impl DoubleEndedIterator<Item = io::Result<(u64, sled::IVec)>> {
        self.db.range(key(range.start, 0)..key(range.end, 0)).map(|pair| {
            let (key, chunk) = pair.map_err(sled_error)?;
            Ok((index_of(&key)?, chunk))
        })
    }

    fn get<T>(&self, key: &[u8], decode: fn(&[u8]) -> io::Result<T>) -> io::Result<Option<T>> {
        self.db.get(key).map_err(sled_error)?.map(|record| decode(&record)).transpose()
    }

    fn set(&self, key: &[u8], record: Vec<u8>) -> io::Result<()> {
        self.db.insert(key, record).map(drop).map_err(sled_error)
    }
}

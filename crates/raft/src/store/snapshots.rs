//! Snapshots are plain files, which are streamed and never loaded whole. Every call but
//! [`Snapshots::current`] blocks.
//!
//! ```text
//! "ALLOTSNP" | the header's length: u32 | the header: a versioned record | the state's bytes | CRC-32 of all that
//! ```

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::files::{self, Staged};
use super::format::{self, MAX_RECORD_BYTES, damaged};
use crate::lifecycle::stopped;
use crate::traits::SnapshotWriter;
use crate::types::{LeaderId, MemberInfo, SnapshotMeta};
use crate::{OpenError, ServerId};

const FILE: &str = "snapshot";
const MAGIC: [u8; 8] = *b"ALLOTSNP";
const PREAMBLE_BYTES: u64 = 12;
const CHECKSUM_BYTES: u64 = 4;
/// Any sequence of bytes that ends in its own CRC-32 has this CRC-32.
const CHECKSUM_RESIDUE: u32 = 0x2144_df1c;
const BUFFER_BYTES: usize = 64 << 10;

pub type Snapshot = openraft::Snapshot<LeaderId, ServerId, MemberInfo, SnapshotFile>;

/// A complete snapshot with a valid checksum. It stays readable after a newer snapshot has replaced its file.
#[derive(Clone, Debug)]
pub struct SnapshotFile {
    pub meta: SnapshotMeta,
    /// The file's final path, for error messages.
    path: PathBuf,
    file: Arc<File>,
    /// The position of the state machine's bytes in the file.
    body: Range<u64>,
    /// This is set until the file has its final name.
    staged: Option<Arc<Staged>>,
}

impl SnapshotFile {
    /// Checks a file that came from another server.
    pub fn received(staged: Staged) -> io::Result<Self> {
        staged.file.sync_all()?;
        let checked = Self::check(staged.file.try_clone()?, staged.sibling(FILE))?;
        Ok(Self { staged: Some(Arc::new(staged)), ..checked })
    }

    fn check(file: File, path: PathBuf) -> io::Result<Self> {
        let file = Arc::new(file);
        let section = |range| Section { file: file.clone(), range };
        let end = file.metadata()?.len().saturating_sub(CHECKSUM_BYTES);
        ensure!(end >= PREAMBLE_BYTES, damaged("it is cut short"));
        ensure!(read_array(&file, 0)? == MAGIC, damaged("it is not a snapshot"));
        let header_bytes = u32::from_le_bytes(read_array(&file, MAGIC.len() as u64)?);
        let body = PREAMBLE_BYTES + u64::from(header_bytes)..end;
        let fits = header_bytes as usize <= MAX_RECORD_BYTES && body.start <= body.end;
        ensure!(fits, damaged("its header is cut short"));
        // The header is decoded first, because its version says how to read the rest.
        let mut header = Vec::new();
        section(PREAMBLE_BYTES..body.start).read_to_end(&mut header)?;
        let meta = format::decode_snapshot_header(&header)?;

        let mut checksummed = ChecksumWriter { inner: io::sink(), checksum: crc32fast::Hasher::new() };
        io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, section(0..end)), &mut checksummed)?;
        let stored = u32::from_le_bytes(read_array(&file, end)?);
        ensure!(checksummed.checksum.finalize() == stored, damaged("it fails its checksum"));
        Ok(Self { meta, path, file, body, staged: None })
    }

    /// Reads the bytes that the state machine wrote.
    pub fn body(&self) -> impl Read + use<> {
        BufReader::with_capacity(BUFFER_BYTES, Section { file: self.file.clone(), range: self.body.clone() })
    }

    /// Reads the whole file, to send it to another server. The last read fails if the file has been damaged
    /// since it was checked.
    pub fn contents(&self) -> impl Read + Send + use<> {
        let section = Section { file: self.file.clone(), range: 0..self.body.end + CHECKSUM_BYTES };
        VerifyingReader { section, checksum: crc32fast::Hasher::new(), path: self.path.clone() }
    }
}

struct VerifyingReader {
    section: Section,
    checksum: crc32fast::Hasher,
    path: PathBuf,
}

impl Read for VerifyingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let failure = |error| files::failure("read", &self.path, &error);
        let count = self.section.read(buffer).map_err(failure)?;
        self.checksum.update(&buffer[..count]);
        if count == 0 && !buffer.is_empty() && self.checksum.clone().finalize() != CHECKSUM_RESIDUE {
            return Err(failure(damaged("it fails its checksum")));
        }
        Ok(count)
    }
}

fn read_array<const N: usize>(file: &File, offset: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).map(|()| bytes)
}

/// Reads part of a file without moving the cursor that its handles share.
struct Section {
    file: Arc<File>,
    range: Range<u64>,
}

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.range.end - self.range.start).min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.range.start)?;
        self.range.start += count as u64;
        Ok(count)
    }
}

/// Computes the CRC-32 of the bytes that pass through it.
struct ChecksumWriter<W> {
    inner: W,
    checksum: crc32fast::Hasher,
}

impl<W: Write> Write for ChecksumWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.checksum.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// A directory's latest snapshot.
pub struct Snapshots {
    dir: PathBuf,
    current: Mutex<Option<SnapshotFile>>,
    /// This is locked while the file is being replaced. It is false once the directory is closed.
    open: Mutex<bool>,
}

impl Snapshots {
    pub(super) fn open(dir: &Path) -> Result<Self, OpenError> {
        let path = dir.join(FILE);
        let current = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            file => Some(file.and_then(|file| SnapshotFile::check(file, path.clone()))),
        };
        let current = Mutex::new(current.transpose().map_err(OpenError::at(&path))?);
        Ok(Self { dir: dir.to_owned(), current, open: Mutex::new(true) })
    }

    pub fn current(&self) -> Option<SnapshotFile> {
        self.current.lock().clone()
    }

    pub fn write_failure(&self, cause: &io::Error) -> io::Error {
        files::failure("write", &self.dir.join(FILE), cause)
    }

    /// Creates an empty file for an incoming snapshot.
    pub fn stage(&self) -> io::Result<Staged> {
        Staged::create(&self.dir)
    }

    /// Writes a snapshot of the local state machine, and makes it the current one.
    pub(super) fn save(&self, meta: SnapshotMeta, write_state: SnapshotWriter) -> io::Result<SnapshotFile> {
        let header = format::encode_snapshot_header(&meta)?;
        let staged = self.stage()?;
        let mut file = &staged.file;
        let checksummed = ChecksumWriter { inner: file, checksum: crc32fast::Hasher::new() };
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, checksummed);
        out.write_all(&[&MAGIC[..], &(header.len() as u32).to_le_bytes(), &header].concat())?;
        write_state(&mut out)?;
        let checksum = out.into_inner()?.checksum.finalize();
        let body = PREAMBLE_BYTES + header.len() as u64..file.metadata()?.len();
        file.write_all(&checksum.to_le_bytes())?;

        let file = Arc::new(file.try_clone()?);
        let snapshot =
            SnapshotFile { meta, path: staged.sibling(FILE), file, body, staged: Some(Arc::new(staged)) };
        self.keep(&snapshot)?;
        Ok(snapshot)
    }

    /// Durably makes a snapshot the current one, unless the current one is at least as new. That can happen
    /// because a slow local snapshot may finish after a later one has come from the leader.
    pub(super) fn keep(&self, snapshot: &SnapshotFile) -> io::Result<()> {
        let open = self.open.lock();
        ensure!(*open, stopped());
        if self.current().is_some_and(|current| current.meta.last_log_id >= snapshot.meta.last_log_id) {
            return Ok(());
        }
        match &snapshot.staged {
            Some(staged) => staged.commit(FILE)?,
            None => {
                let mut copy = self.stage()?;
                io::copy(&mut snapshot.contents(), &mut copy.file)?;
                copy.commit(FILE)?;
            }
        }
        metrics::gauge!("allot_raft_snapshot_bytes").set((snapshot.body.end + CHECKSUM_BYTES) as f64);
        // Closing the old file frees its blocks, which takes too long to do under the lock that readers take.
        let replaced = self.current.lock().replace(SnapshotFile { staged: None, ..snapshot.clone() });
        drop(replaced);
        Ok(())
    }

    pub(super) fn close(&self) {
        *self.open.lock() = false;
    }
}

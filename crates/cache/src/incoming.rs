//! Bytes that are checked as they arrive, and have no name until they are whole.

use std::io::{self, Read, Write};
use std::path::Path;

use allot_model::Digest;
use allot_model::limits::BLOB_PIECE;
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;

use crate::Error;

/// So that the last flush is short, however large the blob.
const FLUSH_EVERY: u64 = 128 << 20;

/// The SHA-256 of some bytes, and a CRC of each piece, by which one piece can be checked alone.
#[derive(Default)]
pub(crate) struct Sums {
    whole: Sha256,
    pub(crate) pieces: Vec<u32>,
    size: u64,
}

impl Sums {
    pub(crate) fn of(mut reader: impl Read, mut on_progress: impl FnMut(u64)) -> io::Result<Self> {
        let mut sums = Self::default();
        let mut buffer = vec![0; 256 << 10];
        loop {
            match reader.read(&mut buffer) {
                Ok(0) => return Ok(sums),
                Ok(read) => sums.add(&buffer[..read]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
            on_progress(sums.size);
        }
    }

    pub(crate) fn digest(&self) -> Digest {
        Digest(self.whole.clone().finalize().into())
    }

    fn add(&mut self, mut bytes: &[u8]) {
        self.whole.update(bytes);
        while !bytes.is_empty() {
            let filled = (self.size % BLOB_PIECE as u64) as usize;
            let (now, later) = bytes.split_at(bytes.len().min(BLOB_PIECE - filled));
            let mut crc =
                crc32fast::Hasher::new_with_initial(self.pieces.pop_if(|_| filled > 0).unwrap_or(0));
            crc.update(now);
            self.pieces.push(crc.finalize());
            self.size += now.len() as u64;
            bytes = later;
        }
    }
}

/// The checksum and the size of all that `reader` gives. `on_progress` is told how many bytes have been read.
pub fn checksum(reader: impl Read, on_progress: impl FnMut(u64)) -> io::Result<(Digest, u64)> {
    Sums::of(reader, on_progress).map(|sums| (sums.digest(), sums.size))
}

/// Dropping it leaves nothing behind.
pub struct Incoming {
    digest: Digest,
    file: NamedTempFile,
    sums: Sums,
    durable: bool,
}

impl Incoming {
    /// If `durable`, it is flushed to disk on the way and at the end.
    pub fn create(folder: &Path, digest: Digest, durable: bool) -> io::Result<Self> {
        Ok(Self { digest, file: NamedTempFile::new_in(folder)?, sums: Sums::default(), durable })
    }

    pub fn received(&self) -> u64 {
        self.sums.size
    }

    /// After an error it can only be dropped.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let before = self.received();
        self.file.as_file_mut().write_all(bytes)?;
        self.sums.add(bytes);
        if self.durable && self.received() / FLUSH_EVERY > before / FLUSH_EVERY {
            self.file.as_file().sync_data()?;
        }
        Ok(())
    }

    /// The file, if it has the right bytes. The caller gives it its name.
    pub fn finish(self) -> Result<NamedTempFile, Error> {
        self.into_parts().map(|(file, ..)| file)
    }

    pub(crate) fn into_parts(self) -> Result<(NamedTempFile, Digest, Vec<u32>), Error> {
        if self.sums.digest() != self.digest {
            return Err(Error::Mismatch);
        }
        if self.durable {
            self.file.as_file().sync_all()?;
        }
        Ok((self.file, self.digest, self.sums.pieces))
    }
}

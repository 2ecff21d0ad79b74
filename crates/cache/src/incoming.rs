//! Receives a blob into a temporary file, and verifies its checksum.

use std::io::{self, Read, Write};
use std::path::Path;

use allot_model::Digest;
use allot_model::limits::BLOB_PIECE;
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;

use crate::Error;

/// The file is flushed after this many bytes, so that the last flush is short however large the blob is.
const FLUSH_EVERY: u64 = 128 << 20;

/// The SHA-256 of some bytes, and a CRC of each piece so that a piece can be verified alone.
#[derive(Default)]
pub struct Checksums {
    whole: Sha256,
    pub pieces: Vec<u32>,
    size: u64,
}

impl Checksums {
    pub(crate) fn of(mut reader: impl Read, mut on_progress: impl FnMut(u64)) -> io::Result<Self> {
        let mut checksums = Self::default();
        let mut buffer = vec![0; 256 << 10];
        loop {
            match reader.read(&mut buffer) {
                Ok(0) => return Ok(checksums),
                Ok(read) => checksums.add(&buffer[..read]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
            on_progress(checksums.size);
        }
    }

    pub fn digest(&self) -> Digest {
        Digest(self.whole.clone().finalize().into())
    }

    pub fn add(&mut self, mut bytes: &[u8]) {
        self.whole.update(bytes);
        while !bytes.is_empty() {
            let filled = (self.size % BLOB_PIECE as u64) as usize;
            let (this_piece, rest) = bytes.split_at(bytes.len().min(BLOB_PIECE - filled));
            let mut crc =
                crc32fast::Hasher::new_with_initial(self.pieces.pop_if(|_| filled > 0).unwrap_or(0));
            crc.update(this_piece);
            self.pieces.push(crc.finalize());
            self.size += this_piece.len() as u64;
            bytes = rest;
        }
    }
}

/// The CRC that [`Checksums`] keeps of a piece.
pub fn piece_crc(piece: &[u8]) -> u32 {
    crc32fast::hash(piece)
}

/// Returns the checksum and the size of everything that `reader` yields. `on_progress` gets the number of bytes read
/// so far.
pub fn checksum(reader: impl Read, on_progress: impl FnMut(u64)) -> io::Result<(Digest, u64)> {
    Checksums::of(reader, on_progress).map(|checksums| (checksums.digest(), checksums.size))
}

/// A blob that is being received. Dropping it removes its file.
pub struct Incoming {
    digest: Digest,
    file: NamedTempFile,
    checksums: Checksums,
    durable: bool,
}

impl Incoming {
    /// If `durable`, the file is flushed to disk periodically and at the end.
    pub fn create(folder: &Path, digest: Digest, durable: bool) -> io::Result<Self> {
        Ok(Self { digest, file: NamedTempFile::new_in(folder)?, checksums: Checksums::default(), durable })
    }

    pub fn received(&self) -> u64 {
        self.checksums.size
    }

    /// After an error, `self` can only be dropped.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let before = self.received();
        self.file.as_file_mut().write_all(bytes)?;
        self.checksums.add(bytes);
        if self.durable && self.received() / FLUSH_EVERY > before / FLUSH_EVERY {
            self.file.as_file().sync_data()?;
        }
        Ok(())
    }

    /// Returns the temporary file if its checksum is right. The caller renames it.
    pub fn finish(self) -> Result<NamedTempFile, Error> {
        self.into_parts().map(|(file, ..)| file)
    }

    pub(crate) fn into_parts(self) -> Result<(NamedTempFile, Digest, Vec<u32>), Error> {
        if self.checksums.digest() != self.digest {
            return Err(Error::Mismatch);
        }
        if self.durable {
            self.file.as_file().sync_all()?;
        }
        Ok((self.file, self.digest, self.checksums.pieces))
    }
}

//! The stored form of the archive's blobs.
//!
//! A *section* is one byte with the format version, and then a value in bincode, compressed with zstd. A blob of
//! several sections starts with their number and their lengths, each in 8 bytes, least significant first.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use allot_model::limits::BLOB_PIECE;
use allot_model::{Digest, format};
use bytes::{Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::server::Server;
use crate::threads::run_blocking;

const NUMBER_BYTES: u64 = size_of::<u64>() as u64;
/// A blob has passed its checksum before it is decoded, so its lengths can be trusted.
const DECODED_LIMIT: usize = usize::MAX / 2;

pub fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::data_loss(format!("a blob of the history cannot be read: {cause}"))
}

pub fn encode_section(version: u32, value: &impl Serialize) -> Result<Vec<u8>> {
    let encode = || {
        let mut plain = Vec::new();
        format::write(version, value, &mut plain)?;
        io::Result::Ok([vec![version as u8], zstd::bulk::compress(&plain, 0)?].concat())
    };
    encode().map_err(Error::internal)
}

pub async fn decode_section<T: DeserializeOwned + Send + 'static>(section: Bytes) -> Result<T> {
    let decode = move || {
        let (&version, compressed) = section.split_first().ok_or_else(|| damaged("a section is empty"))?;
        if u32::from(version) > format::LATEST {
            return Err(damaged(format!("it is in format version {version}")));
        }
        let plain = zstd::decode_all(compressed).map_err(damaged)?;
        format::read::<T, DECODED_LIMIT>(version.into(), &mut &plain[..]).map_err(damaged)
    };
    run_blocking(decode).await?
}

pub fn join_sections(sections: &[Vec<u8>]) -> Vec<u8> {
    let numbers = [sections.len()].into_iter().chain(sections.iter().map(Vec::len));
    [numbers.flat_map(|number| (number as u64).to_le_bytes()).collect(), sections.concat()].concat()
}

impl Server {
    /// Stores a blob, and returns its checksum and size.
    pub(super) async fn store_archived(self: &Arc<Self>, bytes: Vec<u8>) -> Result<(Digest, u64)> {
        let size = bytes.len() as u64;
        let (digest, bytes) = run_blocking(move || (Digest::of(&bytes), bytes)).await?;
        self.put_blob(digest, bytes.into()).await.map(|()| (digest, size))
    }

    pub(super) async fn read_section<T: DeserializeOwned + Send + 'static>(
        &self,
        digest: Digest,
        position: u32,
    ) -> Result<T> {
        let header = self.read_range(digest, 0..(u64::from(position) + 2) * NUMBER_BYTES).await?;
        let numbers = Vec::from_iter(header.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        let [count, earlier @ .., length] = &numbers[..] else { return Err(damaged("it has no header")) };
        let start = (count + 1) * NUMBER_BYTES + earlier.iter().sum::<u64>();
        decode_section(self.read_range(digest, start..start + length).await?).await
    }

    pub(super) async fn read_range(&self, digest: Digest, mut range: Range<u64>) -> Result<Bytes> {
        let mut bytes = BytesMut::new();
        while !range.is_empty() {
            let within = range.start % BLOB_PIECE as u64;
            let key = (digest, range.start - within);
            let piece = match self.archive.pieces.get(&key) {
                Some(piece) => piece,
                None => {
                    let piece = self.read_anywhere(digest, key.1).await?;
                    self.archive.pieces.insert(key, piece.clone(), piece.len())
                }
            };
            let rest = piece.get(within as usize..).filter(|rest| !rest.is_empty());
            let rest = rest.ok_or_else(|| damaged("it is too short"))?;
            let wanted = &rest[..rest.len().min((range.end - range.start) as usize)];
            bytes.extend_from_slice(wanted);
            range.start += wanted.len() as u64;
        }
        Ok(bytes.freeze())
    }
}

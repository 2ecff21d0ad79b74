//! Versioned bincode, and the file format that the journal and the transfer plans share.
//!
//! A file starts with a magic string and a 16-bit format version. Each record that follows has a 32-bit length, a
//! CRC-32 and a bincode body. The version, length and checksum are little-endian.

use std::io;

use allot_model::format::{self, FIRST, LATEST};
use anyhow::{Context, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most bytes in one record, or in one message between the agent and the keeper.
pub const MAX_BYTES: usize = 8 << 20;

pub fn encode(version: u32, value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if format::write(version, value, &mut bytes)? > MAX_BYTES {
        return Err(io::Error::other("the message is too large"));
    }
    Ok(bytes)
}

pub fn decode<T: DeserializeOwned>(version: u32, mut bytes: &[u8]) -> io::Result<T> {
    // The limit counts decoded widths, which are up to eight times the encoded ones.
    let value = format::read::<T, { 8 * MAX_BYTES }>(version, &mut bytes).map_err(io::Error::other)?;
    if bytes.is_empty() { Ok(value) } else { Err(io::Error::other("bytes follow the message")) }
}

/// Encodes a whole file, and returns its version too. That is the lowest version that can represent the records,
/// so an older release can read the file for as long as no newer feature is in use.
pub fn encode_file<T: Serialize>(magic: &[u8], records: &[T]) -> io::Result<(u32, Vec<u8>)> {
    let version = format::required_version(&records);
    let mut bytes = [magic, &(version as u16).to_le_bytes()].concat();
    for record in records {
        append(&mut bytes, version, record)?;
    }
    Ok((version, bytes))
}

pub fn append(bytes: &mut Vec<u8>, version: u32, record: &impl Serialize) -> io::Result<()> {
    let body = encode(version, record)?;
    bytes.extend((body.len() as u32).to_le_bytes());
    bytes.extend(crc32fast::hash(&body).to_le_bytes());
    bytes.extend(body);
    Ok(())
}

/// Returns the records before the first torn one, or `None` if the file has no header.
///
/// A record with a valid checksum was written whole, so a failure to decode it is an error and not a torn end.
pub fn decode_file<T: DeserializeOwned>(magic: &[u8], bytes: &[u8]) -> anyhow::Result<Option<Vec<T>>> {
    let Some((version, mut rest)) = bytes.strip_prefix(magic).and_then(<[u8]>::split_first_chunk) else {
        return Ok(None);
    };
    let version = u16::from_le_bytes(*version).into();
    ensure!(
        (FIRST..=LATEST).contains(&version),
        "it is of version {version}, and this release reads versions {FIRST} to {LATEST}"
    );
    let records = std::iter::from_fn(|| take_body(&mut rest)).zip(1_u64..).map(|(body, number)| {
        decode(version, body).with_context(|| format!("record {number} is whole but cannot be decoded"))
    });
    records.collect::<Result<_, _>>().map(Some)
}

/// Returns `None` at the end of the file and at a torn record.
fn take_body<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *bytes = rest;
    // A crash can leave zeros at the end of a file, and those look like an empty body with a valid checksum.
    (!body.is_empty() && crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then_some(body)
}

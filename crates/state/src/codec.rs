//! The stored form of commands, results and snapshots: a tag, a format version, then bincode.
//!
//! All three are written at the cluster's version, not at the latest that this release knows. Servers of the
//! previous release can therefore read them, and every server gets the same digest. See
//! [`allot_model::format`].

use std::io::{self, Read, Write};

use allot_model::Digest;
use allot_model::format::{self, TooNew};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest as _, Sha256};

use crate::{Command, CommandResult, Job, State};

/// The largest encoded command.
pub const MAX_COMMAND_BYTES: usize = 1 << 20;
/// bincode limits the decoded size, and one byte can decode to a 16-byte integer.
const RECORD_LIMIT: usize = 32 * MAX_COMMAND_BYTES;
const SNAPSHOT_LIMIT: usize = usize::MAX / 2;

#[derive(Clone, Copy)]
struct Kind {
    tag: u8,
    name: &'static str,
}

const COMMAND: Kind = Kind { tag: b'C', name: "command" };
const RESULT: Kind = Kind { tag: b'A', name: "result" };
const SNAPSHOT: Kind = Kind { tag: b'S', name: "snapshot" };
const JOB: Kind = Kind { tag: b'J', name: "job" };

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a {kind} is in format version {found}, and this release reads up to version {}", format::LATEST)]
    UnknownVersion { kind: &'static str, found: u32 },
    #[error("a {kind} is damaged: {cause}")]
    Damaged { kind: &'static str, cause: String },
    #[error("the request takes {0} bytes, over the limit of {MAX_COMMAND_BYTES}")]
    TooLarge(usize),
    #[error(transparent)]
    TooNew(#[from] TooNew),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            other => Self::new(io::ErrorKind::InvalidData, other),
        }
    }
}

/// Refuses a command that some server of a cluster at `version` could not decode, because a committed command
/// that cannot be decoded stops that server.
pub fn encode_command(version: u32, command: &Command) -> Result<Vec<u8>, Error> {
    let bytes = encode(COMMAND, version, command)?;
    ensure!(bytes.len() <= MAX_COMMAND_BYTES, Error::TooLarge(bytes.len()));
    Ok(bytes)
}

/// The most bytes that `part` can add to a command.
pub fn encoded_len(part: &impl Serialize) -> usize {
    format::write(format::LATEST, part, &mut io::sink()).unwrap_or(usize::MAX)
}

pub fn decode_command(mut bytes: &[u8]) -> Result<Command, Error> {
    ensure!(bytes.len() <= MAX_COMMAND_BYTES, Error::TooLarge(bytes.len()));
    read::<_, RECORD_LIMIT>(COMMAND, &mut bytes)
}

pub fn encode_result(version: u32, result: &CommandResult) -> Result<Vec<u8>, Error> {
    encode(RESULT, version, result)
}

pub fn decode_result(mut bytes: &[u8]) -> Result<CommandResult, Error> {
    read::<_, RECORD_LIMIT>(RESULT, &mut bytes)
}

pub fn write_snapshot(state: &State, to: &mut impl Write) -> Result<(), Error> {
    write(SNAPSHOT, state.version(), state, to)
}

/// The SHA-256 of the state's snapshot.
pub fn digest(state: &State) -> Result<Digest, Error> {
    struct Hashing(Sha256);
    impl Write for Hashing {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.update(bytes);
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut hashing = Hashing(Sha256::new());
    write_snapshot(state, &mut hashing)?;
    Ok(Digest(hashing.0.finalize().into()))
}

/// The bytes must have passed a checksum, because a damaged length could ask for any amount of memory.
pub fn read_snapshot(from: &mut impl Read) -> Result<State, Error> {
    let mut state = read::<State, SNAPSHOT_LIMIT>(SNAPSHOT, from)?;
    state.rebuild_indexes();
    Ok(state)
}

/// Encodes a finished job, for the history.
pub fn encode_job(version: u32, job: &Job) -> Result<Vec<u8>, Error> {
    encode(JOB, version, job)
}

/// The bytes must have passed a checksum, as for [`read_snapshot`].
pub fn decode_job(mut bytes: &[u8]) -> Result<Job, Error> {
    let mut job = read::<Job, SNAPSHOT_LIMIT>(JOB, &mut bytes)?;
    job.rebuild_indexes();
    Ok(job)
}

/// The format version in the header of an encoded value, or 0 if there is no header.
pub(crate) fn format_version(bytes: &[u8]) -> u32 {
    bytes.get(1).map_or(0, |version| (*version).into())
}

fn encode(kind: Kind, version: u32, value: &impl Serialize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    write(kind, version, value, &mut bytes)?;
    Ok(bytes)
}

fn write(kind: Kind, version: u32, value: &impl Serialize, to: &mut impl Write) -> Result<(), Error> {
    ensure!(version <= format::LATEST, Error::UnknownVersion { kind: kind.name, found: version });
    to.write_all(&[kind.tag, version as u8])?;
    if let Err(error) = format::write(version, value, to) {
        // Finding the name of a feature that is too new takes a second pass, so only a failure pays for it.
        format::check(version, value)?;
        return Err(error.into());
    }
    Ok(())
}

fn read<T: DeserializeOwned, const LIMIT: usize>(kind: Kind, from: &mut impl Read) -> Result<T, Error> {
    let damaged = |cause: String| Error::Damaged { kind: kind.name, cause };
    let mut header = [0; 2];
    from.read_exact(&mut header).map_err(|error| damaged(error.to_string()))?;
    ensure!(header[0] == kind.tag, damaged("it has the wrong tag".into()));
    let version = format_version(&header);
    let is_known = (format::FIRST..=format::LATEST).contains(&version);
    ensure!(is_known, Error::UnknownVersion { kind: kind.name, found: version });
    let value = format::read::<T, LIMIT>(version, from).map_err(|error| damaged(error.to_string()))?;
    ensure!(from.read(&mut [0])? == 0, damaged("bytes follow its end".into()));
    Ok(value)
}

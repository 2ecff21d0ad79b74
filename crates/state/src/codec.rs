//! The stored form of commands, answers and snapshots: a tag, a format version, then bincode.

use std::io::{self, Read, Write};

use allot_model::Digest;
use bincode::config::{Config, standard};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest as _, Sha256};

use crate::{Command, CommandResult, State};

const VERSION: u8 = 1;

/// The most that one encoded command may take.
pub const MAX_COMMAND_BYTES: usize = 1 << 20;
/// bincode counts decoded widths, and one byte can decode to a 16-byte integer.
const RECORD_LIMIT: usize = 32 * MAX_COMMAND_BYTES;
const SNAPSHOT_LIMIT: usize = usize::MAX / 2;

#[derive(Clone, Copy)]
struct Kind {
    tag: u8,
    name: &'static str,
}

const COMMAND: Kind = Kind { tag: b'C', name: "command" };
const ANSWER: Kind = Kind { tag: b'A', name: "answer" };
const SNAPSHOT: Kind = Kind { tag: b'S', name: "snapshot" };

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a {kind} is in format version {found}, and this release reads only version {VERSION}")]
    UnknownVersion { kind: &'static str, found: u8 },
    #[error("a {kind} is damaged: {cause}")]
    Damaged { kind: &'static str, cause: String },
    #[error("the request takes {0} bytes, over the limit of {MAX_COMMAND_BYTES}")]
    TooLarge(usize),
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

/// Refuses what [`decode_command`] would, since a committed command that cannot be read stops every server.
pub fn encode_command(command: &Command) -> Result<Vec<u8>, Error> {
    let bytes = encode(COMMAND, command)?;
    if bytes.len() > MAX_COMMAND_BYTES {
        return Err(Error::TooLarge(bytes.len()));
    }
    Ok(bytes)
}

/// What a part of a command adds to its length.
pub fn encoded_len(part: &impl Serialize) -> usize {
    bincode::serde::encode_into_std_write(part, &mut io::sink(), standard()).unwrap_or(usize::MAX)
}

pub fn decode_command(mut bytes: &[u8]) -> Result<Command, Error> {
    if bytes.len() > MAX_COMMAND_BYTES {
        return Err(Error::TooLarge(bytes.len()));
    }
    read(COMMAND, &mut bytes, standard().with_limit::<RECORD_LIMIT>())
}

pub fn encode_answer(answer: &CommandResult) -> Result<Vec<u8>, Error> {
    encode(ANSWER, answer)
}

pub fn decode_answer(mut bytes: &[u8]) -> Result<CommandResult, Error> {
    read(ANSWER, &mut bytes, standard().with_limit::<RECORD_LIMIT>())
}

pub fn write_snapshot(state: &State, to: &mut impl Write) -> Result<(), Error> {
    write(SNAPSHOT, state, to)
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

/// The bytes must have passed a checksum: a damaged length could ask for any amount of memory.
pub fn read_snapshot(from: &mut impl Read) -> Result<State, Error> {
    let mut state: State = read(SNAPSHOT, from, standard().with_limit::<SNAPSHOT_LIMIT>())?;
    state.rebuild_indexes();
    Ok(state)
}

fn encode(kind: Kind, value: &impl Serialize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    write(kind, value, &mut bytes)?;
    Ok(bytes)
}

fn write(kind: Kind, value: &impl Serialize, to: &mut impl Write) -> Result<(), Error> {
    to.write_all(&[kind.tag, VERSION])?;
    match bincode::serde::encode_into_std_write(value, to, standard()) {
        Ok(_) => Ok(()),
        Err(bincode::error::EncodeError::Io { inner, .. }) => Err(inner.into()),
        Err(error) => Err(io::Error::other(error).into()),
    }
}

fn read<T: DeserializeOwned>(kind: Kind, from: &mut impl Read, config: impl Config) -> Result<T, Error> {
    let damaged = |cause: String| Error::Damaged { kind: kind.name, cause };
    let mut header = [0; 2];
    from.read_exact(&mut header).map_err(|error| damaged(error.to_string()))?;
    match header {
        [tag, _] if tag != kind.tag => return Err(damaged("it has the wrong tag".into())),
        [_, VERSION] => {}
        [_, found] => return Err(Error::UnknownVersion { kind: kind.name, found }),
    }
    let value =
        bincode::serde::decode_from_std_read(from, config).map_err(|error| damaged(error.to_string()))?;
    if from.read(&mut [0])? > 0 {
        return Err(damaged("bytes follow its end".into()));
    }
    Ok(value)
}

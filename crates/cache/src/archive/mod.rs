//! Packs and unpacks archives as streams. Every archive that is packed here can also be unpacked here.

mod layout;
mod pack;
mod select;
#[cfg(test)]
mod tests;
mod unpack;

use std::io;
use std::path::{Path, PathBuf};

pub use pack::{pack_folder, pack_outputs};
pub use unpack::{check, unpack, unpack_at_most};

pub const MAX_UNPACKED_BYTES: u64 = 64 << 30;
/// Folders count as entries, including those that an archive only implies.
pub const MAX_ENTRIES: u64 = 1_000_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not a zip, jar, tar, tar.gz or tar.zst archive")]
    UnknownFormat,
    #[error("the archive is broken: {0}")]
    Broken(String),
    #[error("{entry:?} {why}")]
    Refused { entry: PathBuf, why: String },
    #[error("it holds more than {0}")]
    TooLarge(String),
    /// This machine is at fault, and not the archive.
    #[error("cannot {action}: {cause}")]
    Disk { action: String, cause: io::Error },
}

impl Error {
    fn refused(entry: &Path, why: impl Into<String>) -> Self {
        Self::Refused { entry: entry.to_owned(), why: why.into() }
    }

    fn disk(verb: &str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Disk { action: format!("{verb} {path:?}"), cause }
    }
}

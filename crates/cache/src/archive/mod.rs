//! Packs and unpacks archives as streams. Every archive that is packed here can also be unpacked here.

mod header;
mod layout;
mod leftovers;
mod listing;
mod omissions;
mod pack;
mod select;
#[cfg(test)]
mod tests;
mod times;
mod unpack;

use std::io;
use std::path::{Path, PathBuf};

pub use leftovers::{Leftovers, Origin};
pub use omissions::Omission;
pub use pack::{Archive, pack_folder};
pub use select::{matching_paths, may_overlap};
pub use unpack::{check, unpack, unpack_at_most, unpack_pieces};

/// This is called after each small step of long work, which stops once it returns false.
pub type Proceed<'a> = &'a dyn Fn() -> bool;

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
    /// The text names an entry that cannot be packed.
    #[error("{0}")]
    Incomplete(String),
    #[error("it is no longer wanted")]
    Abandoned,
    /// This machine is at fault, and not the archive.
    #[error("cannot {action}: {cause}")]
    Disk { action: String, cause: io::Error },
}

impl Error {
    fn unless(proceed: Proceed) -> Result<(), Self> {
        if proceed() { Ok(()) } else { Err(Self::Abandoned) }
    }

    fn refused(entry: &Path, why: impl Into<String>) -> Self {
        Self::Refused { entry: entry.to_owned(), why: why.into() }
    }

    fn disk(verb: &str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Disk { action: format!("{verb} {path:?}"), cause }
    }
}

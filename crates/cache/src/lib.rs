//! Blobs and archives on disk, for servers, agents and clients. Every call blocks, and none uses the network.

pub mod archive;
mod incoming;
mod store;

pub use incoming::{Checksums, Incoming, checksum, piece_crc};
pub use store::{Stamp, Store, stamp};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the bytes do not match their checksum")]
    Mismatch,
    #[error("there is no copy here")]
    Absent,
    #[error("the copy here is being checked")]
    Busy,
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

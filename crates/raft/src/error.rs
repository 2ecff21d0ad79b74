use std::io;
use std::path::{Path, PathBuf};

use crate::ClusterId;

/// Why a request failed. Only after [`Error::Unknown`] can a proposal have been written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the cluster has not been initialised")]
    NotBootstrapped,
    /// Nothing was written, so it is safe to try again.
    #[error("the cluster has no leader")]
    NoLeader,
    #[error("this server is not the leader")]
    NotLeader,
    #[error("lost touch with the leader; the change may or may not have been made")]
    Unknown,
    #[error("the server is too busy")]
    Busy,
    #[error("{bytes} bytes is over the limit of {limit}")]
    TooLarge { bytes: usize, limit: usize },
    /// The message names the server and the cause.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Refused(String),
    #[error("the server is stopping")]
    Stopped,
}

impl Error {
    pub(crate) fn check_size(bytes: usize, limit: usize) -> Result<(), Self> {
        if bytes > limit { Err(Self::TooLarge { bytes, limit }) } else { Ok(()) }
    }
}

/// Stored data has a format version that this release cannot read. It travels inside an [`io::Error`].
#[derive(Debug, thiserror::Error)]
#[error("format version {0} is unknown to this release")]
pub struct UnknownVersion(pub u32);

impl From<UnknownVersion> for io::Error {
    fn from(version: UnknownVersion) -> Self {
        Self::new(io::ErrorKind::Unsupported, version)
    }
}

/// Why a replica could not start.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{0}")]
    Config(String),
    #[error("{path} is locked by another process")]
    Locked { path: PathBuf },
    #[error("{path} belongs to cluster {found}, not {expected}")]
    OtherCluster { path: PathBuf, found: ClusterId, expected: ClusterId },
    #[error("{path} belongs to server {found}, not {expected}")]
    OtherServer { path: PathBuf, found: String, expected: String },
    #[error("{path} has format version {version}, which this release cannot read")]
    UnknownVersion { path: PathBuf, version: u32 },
    #[error("{path} is damaged: {cause}")]
    Damaged { path: PathBuf, cause: String },
    #[error("the log in {path} has a hole at entry {index}")]
    Hole { path: PathBuf, index: u64 },
    #[error("cannot replay {path}: {cause}")]
    Replay { path: PathBuf, cause: String },
    #[error("cannot use {path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
}

impl OpenError {
    /// Returns a function that classifies an error from work on `path`.
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| {
            let path = path.to_owned();
            if let Some(&UnknownVersion(version)) = cause.get_ref().and_then(|inner| inner.downcast_ref()) {
                Self::UnknownVersion { path, version }
            } else if cause.kind() == io::ErrorKind::InvalidData {
                Self::Damaged { path, cause: cause.to_string() }
            } else {
                Self::Io { path, cause }
            }
        }
    }

    pub(crate) fn damaged(path: &Path, cause: &str) -> Self {
        Self::Damaged { path: path.to_owned(), cause: cause.to_owned() }
    }
}

//! Attempts' standard output and error, on disk. The keeper writes them, and the agent serves and uploads them,
//! without a lock.
//!
//! A stream consists of a few segment files, each named by the offset of its first byte. A file is only ever
//! appended to or removed, so whatever a reader finds at an offset is what the task wrote there.

mod read;
#[cfg(test)]
mod tests;
mod upload;
mod write;

use std::path::{Path, PathBuf};

pub use read::{Segments, kept_lengths, open_streams, serve};
pub use upload::LogUploader;
pub use write::{Writer, append_to_stderr};

use crate::disk::free_bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    fn prefix(self) -> &'static str {
        match self {
            Self::Stdout => "stdout.",
            Self::Stderr => "stderr.",
        }
    }

    fn segment(self, attempt: &Path, start: u64) -> PathBuf {
        attempt.join(format!("{}{start}", self.prefix()))
    }

    fn segment_start(self, file_name: &str) -> Option<u64> {
        file_name.strip_prefix(self.prefix())?.parse().ok()
    }
}

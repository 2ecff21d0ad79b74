//! Makes each attempt's `TMPDIR`.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use allot_model::AttemptId;

use crate::account::Account;
use crate::directory::Directory;
use crate::tag::Tag;

/// A Unix socket's path has at most 107 bytes, and programs put their sockets a directory or two below `TMPDIR`.
const MAX_PATH_BYTES: usize = 60;

pub struct TempDirs {
    directory: Directory,
    /// The same directory as tasks name it.
    pub absolute: PathBuf,
}

pub struct TempDir {
    /// The path by which the keeper reaches the directory.
    pub path: PathBuf,
    /// The value of `TMPDIR`.
    pub absolute: PathBuf,
}

impl TempDirs {
    pub fn new(directory: Directory, absolute: &Directory) -> Self {
        let absolute = fs::canonicalize(absolute.root()).unwrap_or_else(|_| absolute.root().into());
        Self { directory, absolute }
    }

    /// The directory is beside the attempt's working directory. It is in `/tmp` instead if that path would be too
    /// long, or if the account could not reach it.
    pub fn create(&self, id: AttemptId, tag: Tag, account: Option<&Account>) -> io::Result<TempDir> {
        let create = |path: PathBuf| {
            DirBuilder::new().mode(0o700).create(&path)?;
            if let Some(Err(error)) = account.map(|account| account.chown(&path)) {
                let _ = fs::remove_dir(&path);
                return Err(error);
            }
            Ok(TempDir { absolute: self.absolute.join(&path), path })
        };
        let [beside, short] = places(&self.directory, id, tag);
        let is_usable = self.absolute.join(&beside).as_os_str().len() <= MAX_PATH_BYTES
            && (account.is_none() || self.is_reachable());
        if is_usable { create(beside) } else { create(short).or_else(|_| create(beside)) }
    }

    /// Whether any account can reach the agent's directory by its path.
    pub fn is_reachable(&self) -> bool {
        self.absolute.ancestors().all(anyone_may_enter)
    }
}

/// Where an attempt's temporary directory may be.
pub fn places(directory: &Directory, id: AttemptId, tag: Tag) -> [PathBuf; 2] {
    [directory.attempt(id).join("tmp"), format!("/tmp/allot-{:x}", tag.0).into()]
}

fn anyone_may_enter(dir: &Path) -> bool {
    fs::metadata(dir).is_ok_and(|found| found.mode() & 0o011 == 0o011)
}

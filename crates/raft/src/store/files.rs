//! File operations that survive a loss of power.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::OpenError;

const STAGED_PREFIX: &str = "staged-";
const STAGED_SUFFIX: &str = ".tmp";
const CHECKSUM_LINE: &str = "\n# Do not edit. CRC-32: ";

/// Makes a file's contents, or a directory's list of names, durable.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Rewrites the error from a failed `action` so that it names the file.
pub fn failure(action: &str, path: &Path, cause: &io::Error) -> io::Error {
    let path = path.display();
    let message = match cause.kind() {
        io::ErrorKind::InvalidData => format!("{path} is damaged: {cause}"),
        _ => format!("cannot {action} {path}: {cause}"),
    };
    io::Error::new(cause.kind(), message)
}

/// Ends a TOML file with a comment that holds its checksum.
pub fn with_checksum(text: &str) -> String {
    format!("{text}{CHECKSUM_LINE}{:08x}\n", crc32fast::hash(text.as_bytes()))
}

pub fn passes_checksum(text: &str) -> bool {
    text.rsplit_once(CHECKSUM_LINE).is_some_and(|(content, _)| with_checksum(content) == text)
}

/// Creates a directory and its missing ancestors, durably.
pub fn create_dir(dir: &Path) -> io::Result<()> {
    let dir = std::path::absolute(dir)?;
    let missing = dir.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    fs::create_dir_all(&dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(sync)
}

/// Use this for files that a library creates, whose own permissions cannot be chosen.
pub fn create_private_dir(dir: &Path) -> io::Result<()> {
    create_dir(dir)?;
    fs::set_permissions(dir, fs::Permissions::from_mode(0o700))
}

/// Removes what a crash left half written.
pub fn remove_staged(dir: &Path) -> io::Result<()> {
    remove_where(dir, |name| name.starts_with(STAGED_PREFIX) && name.ends_with(STAGED_SUFFIX))
}

pub fn remove_where(dir: &Path, should_remove: impl Fn(&str) -> bool) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().to_str().is_some_and(&should_remove) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// A file under a temporary name. It is removed unless it is committed.
#[derive(Debug)]
pub struct Staged {
    pub file: File,
    path: PathBuf,
}

impl Staged {
    pub fn create(dir: &Path) -> io::Result<Self> {
        let path = dir.join(format!("{STAGED_PREFIX}{:016x}{STAGED_SUFFIX}", rand::random::<u64>()));
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        Ok(Self { file, path })
    }

    pub fn sibling(&self, name: &str) -> PathBuf {
        self.path.with_file_name(name)
    }

    /// Replaces the sibling called `name`, so that a crash leaves either the old file or the whole new one.
    pub fn commit(&self, name: &str) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.path, self.sibling(name))?;
        sync(&self.sibling("."))
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // A committed file is already gone. Any file that cannot be removed now is removed when the directory
        // is next opened.
        fs::remove_file(&self.path).ok();
    }
}

/// Keeps other replicas out of a directory. The kernel releases the lock if the process dies.
pub struct DirectoryLock(File);

impl DirectoryLock {
    pub fn take(dir: &Path) -> Result<Self, OpenError> {
        let path = dir.join("lock");
        let file = File::options().create(true).append(true).open(&path).map_err(OpenError::at(&path))?;
        match file.try_lock() {
            Ok(()) => Ok(Self(file)),
            Err(TryLockError::WouldBlock) => Err(OpenError::Locked { path: dir.to_owned() }),
            Err(TryLockError::Error(cause)) => Err(OpenError::Io { path, cause }),
        }
    }
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        // Closing alone would leave the lock with any child that is between fork and exec.
        self.0.unlock().ok();
    }
}

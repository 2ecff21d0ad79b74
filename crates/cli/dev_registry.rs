//! How clients find a running `allot dev`. Each one registers by writing a file that names its `client.toml`,
//! and keeps that file locked. An unlocked file is stale, even if its writer was killed.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

/// The file that marks a directory as a development cluster's.
pub const CONFIG_FILE: &str = "dev.toml";
/// Tells a development cluster's agents which user its servers run as.
pub const SERVER_UID_VARIABLE: &str = "ALLOT_SERVER_UID";

/// If `client_file` is a development cluster's, returns the user that its servers run as. Any other user can
/// take the port of a server that is down, and must not be sent the token.
pub fn server_uid(client_file: &Path) -> Option<u32> {
    let config = fs::canonicalize(client_file).ok()?.with_file_name(CONFIG_FILE);
    let owner = config.metadata().ok()?.uid();
    (client_file.metadata().ok()?.uid() == owner).then_some(owner)
}

/// The file is removed when this is dropped.
pub struct Registration {
    _file: NamedTempFile,
}

impl Registration {
    pub fn publish(client_file: &Path) -> Result<Self> {
        let folder = folder().context("there is no home directory")?;
        Self::publish_in(&folder, client_file)
            .with_context(|| format!("cannot write in {}", folder.display()))
    }

    fn publish_in(folder: &Path, client_file: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        for stale in registrations(folder).filter(|registration| !is_locked(registration)) {
            let _ = fs::remove_file(stale);
        }
        let mut file = NamedTempFile::with_prefix_in("dev-", folder)?;
        file.as_file().lock()?;
        file.write_all(client_file.as_os_str().as_bytes())?;
        Ok(Self { _file: file })
    }
}

/// Returns the `client.toml` of this user's newest running `allot dev`.
pub fn running_client_file() -> Option<PathBuf> {
    newest_in(&folder()?)
}

fn newest_in(folder: &Path) -> Option<PathBuf> {
    let read = |registration: PathBuf| {
        let target = PathBuf::from(OsString::from_vec(fs::read(registration).ok()?));
        Some((target.metadata().ok()?.modified().ok()?, target))
    };
    registrations(folder)
        .filter(|registration| is_locked(registration))
        .filter_map(read)
        .max()
        .map(|(_, target)| target)
}

fn folder() -> Option<PathBuf> {
    Some(dirs::state_dir()?.join("allot/dev"))
}

/// Omits empty files, because their writers have not locked them yet.
fn registrations(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.metadata().is_ok_and(|file| file.len() > 0)).map(|entry| entry.path())
}

fn is_locked(registration: &Path) -> bool {
    File::open(registration).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_registration_whose_writer_is_running_is_used() {
        let dir = tempfile::tempdir().unwrap();
        let folder = dir.path().join("dev");
        let client_file = dir.path().join("client.toml");
        fs::write(&client_file, "").unwrap();
        let Registration { _file: file } = Registration::publish_in(&folder, &client_file).unwrap();
        assert_eq!(newest_in(&folder), Some(client_file.clone()));

        let (lock, left_behind) = file.keep().unwrap();
        drop(lock);
        assert_eq!(newest_in(&folder), None);
        let _next = Registration::publish_in(&folder, &client_file).unwrap();
        assert!(!left_behind.exists());
    }
}

//! The file of this server's keys, which has 64 hexadecimal digits on each line.
//!
//! Keys are only ever appended, so a file that an operator puts in place is never lost, and several servers can
//! share one.

use std::fs::{File, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use allot_model::Digest;
use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;

use super::key::{KEY_BYTES, Key};
use crate::Config;

const DEFAULT_NAME: &str = "secrets.key";
const SPARE_EXTENSION: &str = "spare";
const MOST_BYTES: u64 = 64 << 10;

pub struct KeyFile {
    path: PathBuf,
    /// Every key that this process has read or been given, oldest first.
    known: Mutex<Vec<Key>>,
}

impl KeyFile {
    pub fn of(config: &Config) -> Self {
        Self::at(config.secrets_key.clone().unwrap_or_else(|| config.dir.join(DEFAULT_NAME)))
    }

    fn at(path: PathBuf) -> Self {
        Self { path, known: Mutex::default() }
    }

    pub fn has(&self, id: Digest) -> bool {
        self.get(id).is_some()
    }

    pub(super) fn get(&self, id: Digest) -> Option<Key> {
        self.known.lock().iter().find(|key| key.id == id).cloned()
    }

    pub(super) fn all(&self) -> Vec<Key> {
        self.known.lock().clone()
    }

    pub(super) fn remember(&self, keys: Vec<Key>) {
        let mut known = self.known.lock();
        for key in keys {
            if !known.contains(&key) {
                known.push(key);
            }
        }
    }

    /// Returns the oldest key, after making one if there is none. A new key is not on disk yet.
    pub(super) fn oldest_or_new(&self) -> Result<Key> {
        let mut known = self.known.lock();
        if let Some(key) = known.first() {
            return Ok(key.clone());
        }
        let key = Key::generate().map_err(|_| anyhow!("the system gives no random numbers"))?;
        known.push(key.clone());
        Ok(key)
    }

    /// Reads the keys on disk. It blocks.
    pub fn load(&self) -> Result<()> {
        for path in [&self.path, &self.spare()] {
            self.remember(read(path).with_context(|| format!("cannot read secrets_key {}", path.display()))?);
        }
        Ok(())
    }

    /// Returns once the keys are flushed to disk. It blocks. `with_spare` also puts them in a second file, which
    /// outlasts an operator's replacing the first with an older one.
    pub(super) fn save(&self, keys: &[Key], with_spare: bool) -> Result<()> {
        append(&self.path, keys)
            .with_context(|| format!("cannot write secrets_key {}", self.path.display()))?;
        // An operator's own file may be in a read-only folder, which must not stop new secrets.
        if with_spare && let Err(error) = append(&self.spare(), keys) {
            tracing::warn!(
                "cannot write {}, so add to secrets_key and do not replace it: {error}",
                self.spare().display()
            );
        }
        self.remember(keys.to_vec());
        Ok(())
    }

    /// Whether the file itself has all these keys. It blocks.
    pub(super) fn contains(&self, keys: &[Key]) -> bool {
        read(&self.path).is_ok_and(|present| keys.iter().all(|key| present.contains(key)))
    }

    fn spare(&self) -> PathBuf {
        self.path.with_added_extension(SPARE_EXTENSION)
    }
}

fn read(path: &Path) -> Result<Vec<Key>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        file => file?,
    };
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "it is not a regular file");
    let keys = parse(&contents(&file)?)?;
    let mode = metadata.permissions().mode();
    if mode & 0o077 != 0 {
        // A copy may have the umask's mode. This fails if the file is another account's, whose choice then stands.
        let _ = file.set_permissions(Permissions::from_mode(mode & 0o700));
    }
    Ok(keys)
}

fn contents(file: &File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MOST_BYTES).read_to_end(&mut bytes)?;
    ensure!((bytes.len() as u64) < MOST_BYTES, "it is too large to be a file of keys");
    Ok(bytes)
}

/// Skips what a crash in the middle of a write may have left, but refuses some other kind of file.
fn parse(bytes: &[u8]) -> Result<Vec<Key>> {
    let words = bytes.split(|byte| byte.is_ascii_whitespace() || *byte == 0);
    let key = |word: &[u8]| {
        let mut key = [0; KEY_BYTES];
        hex::decode_to_slice(word, &mut key).ok().map(|()| Key::new(key))
    };
    let keys = Vec::from_iter(words.clone().filter_map(key));
    ensure!(
        !keys.is_empty() || words.flatten().all(u8::is_ascii_hexdigit) && bytes.len() < 2 * KEY_BYTES,
        "it has no line of 64 hexadecimal digits, as `openssl rand -hex 32` prints"
    );
    Ok(keys)
}

fn append(path: &Path, keys: &[Key]) -> Result<()> {
    let mut present = read(path)?;
    if keys.iter().all(|key| present.contains(key)) {
        // The file may have just been copied here. A read-only file system may refuse this, and needs no flush.
        let _ = File::open(path).and_then(|file| file.sync_all()).and_then(|()| sync_folder_of(path));
        return Ok(());
    }
    let mut file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
    file.lock()?;
    let before = contents(&file)?;
    present = parse(&before)?;
    let mut lines = String::from(if before.last().is_some_and(|last| *last != b'\n') { "\n" } else { "" });
    for key in keys.iter().filter(|key| !present.contains(key)) {
        lines += &hex::encode(key.bytes);
        lines.push('\n');
    }
    let written = file.write_all(lines.as_bytes()).and_then(|()| file.sync_all());
    // After a failed flush the bytes can still be read, and the next call must not take them for saved.
    written.and_then(|()| sync_folder_of(path)).inspect_err(|_| _ = file.set_len(before.len() as u64))?;
    Ok(())
}

fn sync_folder_of(path: &Path) -> std::io::Result<()> {
    File::open(path.canonicalize()?.parent().unwrap_or(Path::new("/")))?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn loaded(path: &Path) -> Vec<u8> {
        let file = KeyFile::at(path.into());
        file.load().unwrap();
        file.all().iter().map(|key| key.bytes[0]).collect()
    }

    #[test]
    fn keys_outlast_a_torn_write_and_with_a_spare_a_replaced_file() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("key");
        let file = KeyFile::at(path.clone());
        let keys = |first: &[u8]| Vec::from_iter(first.iter().map(|byte| Key::new([*byte; KEY_BYTES])));
        assert!(loaded(&path).is_empty());
        fs::write(&path, "0101").unwrap();
        file.save(&keys(&[1]), false).unwrap();
        file.save(&keys(&[1, 2]), false).unwrap();
        assert_eq!(loaded(&path), [1, 2]);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

        file.save(&keys(&[2]), true).unwrap();
        fs::write(&path, "03".repeat(KEY_BYTES) + "\r\n").unwrap();
        assert_eq!(loaded(&path), [3, 2]);
        assert!(!file.contains(&keys(&[2])));
    }

    #[test]
    fn another_kind_of_file_is_neither_used_nor_changed() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("key");
        fs::write(&path, "hunter2\n").unwrap();
        let file = KeyFile::at(path.clone());
        assert!(!format!("{:#}", file.load().unwrap_err()).contains("hunter2"));
        assert!(file.save(&[Key::new([1; KEY_BYTES])], false).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"hunter2\n");
    }
}

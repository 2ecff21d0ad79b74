//! Reads the files that users write, with a limit on size, and writes private files.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use allot_model::file::ParseError;
use allot_model::limits::FILE_BYTES;
use anyhow::{Context, Result, anyhow, ensure};

pub fn read(path: &Path, max_bytes: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= max_bytes, "{}: larger than the limit of {} KiB", path.display(), max_bytes >> 10);
    Ok(bytes)
}

pub fn read_text(path: &Path) -> Result<String> {
    read_text_up_to(path, FILE_BYTES)
}

pub fn read_text_up_to(path: &Path, max_bytes: usize) -> Result<String> {
    let bytes = read(path, max_bytes)?;
    String::from_utf8(bytes).map_err(|error| {
        let valid = error.as_bytes().iter().take(error.utf8_error().valid_up_to());
        let line = 1 + valid.filter(|byte| **byte == b'\n').count();
        anyhow!("{}:{line}: not UTF-8 text", path.display())
    })
}

/// Reads a file, and calls `parse` with its text and the directory from which its relative paths start.
pub fn load<T>(path: &Path, parse: impl FnOnce(&str, &Path) -> Result<T, ParseError>) -> Result<T> {
    let text = read_text(path)?;
    let file = absolute(path)?;
    Ok(parse(&text, file.parent().unwrap_or(&file)).map_err(|error| error.in_file(path.display()))?)
}

pub fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).with_context(|| format!("cannot make {path:?} an absolute path"))
}

/// Replaces the file atomically with one that only its owner can read.
pub fn write_private(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(contents.as_ref())?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_or_binary_file_is_refused_by_name() {
        let error = read_text(Path::new("/dev/zero")).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero: larger than the limit of 512 KiB");

        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("job.toml");
        write_private(&path, b"count = 1\nname = \"\xff\"").unwrap();
        assert!(read_text(&path).unwrap_err().to_string().ends_with("job.toml:2: not UTF-8 text"));
    }
}

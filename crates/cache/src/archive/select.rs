//! Finds the paths that a task's `outputs` match.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use super::Error;
use super::layout::normalize;

/// Globs match as they do in a shell.
const OPTIONS: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

/// Resolves links. Unlike `canonicalize`, this needs no permission on the folders above a path that starts at a
/// descriptor.
pub(super) fn real_path(path: &Path) -> io::Result<PathBuf> {
    let found = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd()))
}

/// Returns paths relative to `root`. `real_root` is `root` with its links resolved.
pub(super) fn matches(root: &Path, real_root: &Path, pattern: &str) -> Result<BTreeSet<PathBuf>, Error> {
    let literal = normalize(pattern.as_ref()).map_err(|why| Error::refused(pattern.as_ref(), why))?;
    if root.join(&literal).symlink_metadata().is_ok() {
        return Ok([literal].into());
    }
    let mut found = BTreeSet::from([PathBuf::new()]);
    for part in &literal {
        let mut folders: Vec<_> = std::mem::take(&mut found).into_iter().collect();
        let glob = part.to_str().and_then(|part| Pattern::new(part).ok());
        while let Some(folder) = folders.pop() {
            let path = root.join(&folder);
            if !path.is_dir() || !real_path(&path).is_ok_and(|real| real.starts_with(real_root)) {
                continue;
            }
            let entries = match fs::read_dir(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                entries => entries.map_err(Error::disk("list", &path))?,
            };
            for entry in entries {
                let entry = entry.map_err(Error::disk("list", &path))?;
                let name = entry.file_name();
                let text = name.to_string_lossy();
                if part == "**" {
                    if !text.starts_with('.') && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                        folders.push(folder.join(&name));
                    }
                } else if name == part || glob.as_ref().is_some_and(|glob| glob.matches_with(&text, OPTIONS))
                {
                    found.insert(folder.join(&name));
                }
            }
            if part == "**" {
                found.insert(folder);
            }
        }
    }
    Ok(found)
}

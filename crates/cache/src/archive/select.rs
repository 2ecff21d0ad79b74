//! Finds the paths that a task's `outputs` or `checkpoints` match.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use super::layout::normalize;
use super::omissions::{Cause, Omissions};
use super::{Error, Proceed};

/// Globs match as they do in a shell.
const OPTIONS: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

/// Resolves links. Unlike `canonicalize`, this needs no permission on the folders above a path that starts at a
/// descriptor.
pub(super) fn real_path(path: &Path) -> io::Result<PathBuf> {
    let found = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd()))
}

/// Whether the pattern could match `path`, something in it, or a folder that contains it.
pub fn may_overlap(pattern: &str, path: &Path) -> bool {
    let mut parts = Path::new(pattern).iter().zip(path).take_while(|(part, _)| *part != "**");
    parts.all(|(part, name)| is_match(part, glob(part).as_ref(), name))
}

/// Returns what the patterns match, relative to `root`.
pub fn matching_paths(root: &Path, patterns: &[String]) -> Result<BTreeSet<PathBuf>, Error> {
    let real_root = real_path(root).map_err(Error::disk("read", root))?;
    let mut found = BTreeSet::new();
    for pattern in patterns {
        found.extend(matches(root, &real_root, pattern, &mut Omissions::default(), &|| true)?);
    }
    Ok(found)
}

fn glob(part: &OsStr) -> Option<Pattern> {
    Pattern::new(part.to_str()?).ok()
}

fn is_match(part: &OsStr, glob: Option<&Pattern>, name: &OsStr) -> bool {
    name == part || glob.is_some_and(|glob| glob.matches_with(&name.to_string_lossy(), OPTIONS))
}

/// Returns paths relative to `root`. `real_root` is `root` with its links resolved.
pub(super) fn matches(
    root: &Path,
    real_root: &Path,
    pattern: &str,
    omissions: &mut Omissions,
    proceed: Proceed,
) -> Result<BTreeSet<PathBuf>, Error> {
    let literal = normalize(pattern.as_ref()).map_err(|why| Error::refused(pattern.as_ref(), why))?;
    if root.join(&literal).symlink_metadata().is_ok() {
        return Ok([literal].into());
    }
    let mut found = BTreeSet::from([PathBuf::new()]);
    for part in &literal {
        let mut folders: Vec<_> = std::mem::take(&mut found).into_iter().collect();
        let glob = glob(part);
        while let Some(folder) = folders.pop() {
            Error::unless(proceed)?;
            let path = root.join(&folder);
            if !path.is_dir() || !real_path(&path).is_ok_and(|real| real.starts_with(real_root)) {
                continue;
            }
            let entries = match fs::read_dir(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                // A shell's glob also passes over a closed folder, such as `lost+found`.
                Err(error)
                    if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidFilename) =>
                {
                    omissions.add(Cause::Unsupported, &folder, format!("cannot be searched: {error}"));
                    continue;
                }
                entries => entries.map_err(Error::disk("list", &path))?,
            };
            for entry in entries {
                let entry = entry.map_err(Error::disk("list", &path))?;
                let name = entry.file_name();
                if part == "**" {
                    let is_hidden = name.as_encoded_bytes().starts_with(b".");
                    if !is_hidden && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                        folders.push(folder.join(&name));
                    }
                } else if is_match(part, glob.as_ref(), &name) {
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

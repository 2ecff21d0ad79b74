//! Removes a directory tree that a task may have left in any state.
//!
//! Each subdirectory is moved to the top before it is entered. Any depth therefore takes constant memory and a few
//! descriptors, and a mount point, which cannot be moved, is never entered. No link is followed.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, chmodat, openat, renameat, statat, unlinkat};
use rustix::io::{Errno, Result};

/// The prefix of the name of a directory that has been moved to the top.
const MOVED_PREFIX: &str = "removing.";

/// Removes a file, a link or a tree, if there is one.
pub fn any(path: &Path) -> io::Result<()> {
    match unlinkat(CWD, path, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => tree(path, &|| true),
        Err(error) => Err(error.into()),
    }
}

/// Like [`any`], but only logs a failure.
pub fn discard(path: &Path) {
    if let Err(error) = any(path) {
        tracing::warn!("cannot remove {}: {error}", path.display());
    }
}

/// Removes as much as it can, and gives up once `wanted` returns false.
pub fn tree(path: &Path, wanted: &dyn Fn() -> bool) -> io::Result<()> {
    // A task can close its own directory to an agent that is not root.
    if !rustix::process::geteuid().is_root()
        && !Mode::from_raw_mode(statat(CWD, path, AtFlags::SYMLINK_NOFOLLOW)?.st_mode).contains(Mode::RWXU)
    {
        chmodat(CWD, path, Mode::RWXU, AtFlags::empty())?;
    }
    let top = open(CWD, path)?;
    let mut removal = Removal { top: top.as_fd(), wanted, progressed: true, first_error: None };
    while std::mem::take(&mut removal.progressed) {
        removal.clear(top.as_fd(), true)?;
    }
    match unlinkat(CWD, path, AtFlags::REMOVEDIR) {
        Err(error) if wanted() => Err(removal.first_error.unwrap_or(error).into()),
        _ => Ok(()),
    }
}

struct Removal<'a> {
    top: BorrowedFd<'a>,
    wanted: &'a dyn Fn() -> bool,
    progressed: bool,
    first_error: Option<Errno>,
}

impl Removal<'_> {
    fn clear(&mut self, directory: BorrowedFd, is_top: bool) -> Result<()> {
        let wanted = self.wanted;
        for entry in Dir::read_from(directory)?.take_while(|_| wanted()) {
            let entry = entry?;
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            let removed = match unlinkat(directory, name, AtFlags::empty()) {
                Err(Errno::ISDIR) if is_top && name.to_bytes().starts_with(MOVED_PREFIX.as_bytes()) => {
                    self.remove_moved(name)
                }
                Err(Errno::ISDIR) => self.move_to_top(directory, name),
                other => other,
            };
            match removed {
                Ok(()) => self.progressed = true,
                Err(error) => _ = self.first_error.get_or_insert(error),
            }
        }
        Ok(())
    }

    fn move_to_top(&self, parent: BorrowedFd, name: &CStr) -> Result<()> {
        let found = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        // Root needs no permission, and must not be tricked into changing a mode through a link that appears
        // meanwhile.
        if !Mode::from_raw_mode(found.st_mode).contains(Mode::RWXU) && !rustix::process::geteuid().is_root() {
            // With this mode, the directory can be neither moved nor emptied. A mount point's mode must not be
            // changed.
            match unlinkat(parent, name, AtFlags::REMOVEDIR) {
                Err(Errno::NOTEMPTY | Errno::EXIST) => chmodat(parent, name, Mode::RWXU, AtFlags::empty())?,
                outcome => return outcome,
            }
        }
        renameat(parent, name, self.top, format!("{MOVED_PREFIX}{}", found.st_ino))
    }

    fn remove_moved(&mut self, name: &CStr) -> Result<()> {
        self.clear(open(self.top, name)?.as_fd(), false)?;
        unlinkat(self.top, name, AtFlags::REMOVEDIR)
    }
}

fn open(parent: BorrowedFd, name: impl rustix::path::Arg) -> Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(parent, name, flags, Mode::empty())
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn closed_and_deep_directories_go_and_what_links_point_at_stays() {
        let temp = tempfile::tempdir().unwrap();
        let to_remove = temp.path().join("doomed");
        let to_keep = temp.path().join("precious");
        fs::create_dir_all(to_remove.join("read-only/closed")).unwrap();
        fs::create_dir(&to_keep).unwrap();
        for directory in [&to_keep, &to_remove.join("read-only"), &to_remove.join("read-only/closed")] {
            fs::write(directory.join("file"), "data").unwrap();
        }
        symlink(&to_keep, to_remove.join("read-only/link")).unwrap();
        symlink(&to_keep, to_remove.join(format!("{MOVED_PREFIX}1"))).unwrap();
        fs::set_permissions(to_remove.join("read-only/closed"), Permissions::from_mode(0o000)).unwrap();
        fs::set_permissions(to_remove.join("read-only"), Permissions::from_mode(0o500)).unwrap();
        // This is deeper than any path can name.
        let mut deepest = open(CWD, &to_remove).unwrap();
        for _ in 0..500 {
            rustix::fs::mkdirat(&deepest, "deeper-still", Mode::RWXU).unwrap();
            deepest = open(deepest.as_fd(), "deeper-still").unwrap();
        }

        tree(&to_remove, &|| true).unwrap();
        assert!(!to_remove.exists());
        assert_eq!(fs::read_to_string(to_keep.join("file")).unwrap(), "data");
    }
}

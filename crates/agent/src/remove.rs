//! Removes a tree that a task has had its way with.
//!
//! Each subdirectory is moved to the top before it is entered. So any depth takes constant memory and a
//! few descriptors, and a mount point, which cannot be moved, is never entered. No link is followed.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, chmodat, openat, renameat, statat, unlinkat};
use rustix::io::{Errno, Result};

/// Starts the name of a directory that has been moved to the top.
const HOISTED: &str = "removing.";

/// Removes a file, a link or a tree, if there is one.
pub fn any(path: &Path) -> io::Result<()> {
    match unlinkat(CWD, path, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => tree(path, &|| true),
        Err(error) => Err(error.into()),
    }
}

/// Removes all that it can, for as long as that is `wanted`.
pub fn tree(path: &Path, wanted: &dyn Fn() -> bool) -> io::Result<()> {
    let top = open(CWD, path)?;
    let mut removal = Removal { top: top.as_fd(), wanted, progressed: true, obstacle: None };
    while std::mem::take(&mut removal.progressed) {
        removal.clear(top.as_fd(), true)?;
    }
    match unlinkat(CWD, path, AtFlags::REMOVEDIR) {
        Err(error) if wanted() => Err(removal.obstacle.unwrap_or(error).into()),
        _ => Ok(()),
    }
}

struct Removal<'a> {
    top: BorrowedFd<'a>,
    wanted: &'a dyn Fn() -> bool,
    progressed: bool,
    obstacle: Option<Errno>,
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
                Err(Errno::ISDIR) if is_top && name.to_bytes().starts_with(HOISTED.as_bytes()) => {
                    self.dissolve(name)
                }
                Err(Errno::ISDIR) => self.hoist(directory, name),
                other => other,
            };
            match removed {
                Ok(()) => self.progressed = true,
                Err(error) => _ = self.obstacle.get_or_insert(error),
            }
        }
        Ok(())
    }

    fn hoist(&self, parent: BorrowedFd, name: &CStr) -> Result<()> {
        let found = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        // Root needs no leave, and must not be led to change a mode through a link that is put there meanwhile.
        if !Mode::from_raw_mode(found.st_mode).contains(Mode::RWXU) && !rustix::process::geteuid().is_root() {
            // It can be neither moved nor emptied as it is. If it is a mount point, it is not ours to change.
            match unlinkat(parent, name, AtFlags::REMOVEDIR) {
                Err(Errno::NOTEMPTY | Errno::EXIST) => chmodat(parent, name, Mode::RWXU, AtFlags::empty())?,
                settled => return settled,
            }
        }
        renameat(parent, name, self.top, format!("{HOISTED}{}", found.st_ino))
    }

    fn dissolve(&mut self, name: &CStr) -> Result<()> {
        self.clear(open(self.top, name)?.as_fd(), false)?;
        unlinkat(self.top, name, AtFlags::REMOVEDIR)
    }
}

fn open(parent: BorrowedFd, name: impl rustix::path::Arg) -> Result<OwnedFd> {
    openat(
        parent,
        name,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn closed_and_deep_directories_go_and_what_links_point_at_stays() {
        let temp = tempfile::tempdir().unwrap();
        let doomed = temp.path().join("doomed");
        let precious = temp.path().join("precious");
        fs::create_dir_all(doomed.join("read-only/closed")).unwrap();
        fs::create_dir(&precious).unwrap();
        for directory in [&precious, &doomed.join("read-only"), &doomed.join("read-only/closed")] {
            fs::write(directory.join("file"), "data").unwrap();
        }
        symlink(&precious, doomed.join("read-only/link")).unwrap();
        symlink(&precious, doomed.join(format!("{HOISTED}1"))).unwrap();
        fs::set_permissions(doomed.join("read-only/closed"), Permissions::from_mode(0o000)).unwrap();
        fs::set_permissions(doomed.join("read-only"), Permissions::from_mode(0o500)).unwrap();
        // Deeper than any path can name.
        let mut deepest = open(CWD, &doomed).unwrap();
        for _ in 0..500 {
            rustix::fs::mkdirat(&deepest, "deeper-still", Mode::RWXU).unwrap();
            deepest = open(deepest.as_fd(), "deeper-still").unwrap();
        }

        tree(&doomed, &|| true).unwrap();
        assert!(!doomed.exists());
        assert_eq!(fs::read_to_string(precious.join("file")).unwrap(), "data");
    }
}

//! Names a reserved account. Its task sees copies of `/etc/passwd` and `/etc/group` that have one more line.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use allot_cache::{Stamp, stamp};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::mounts::{Mount, on_own_thread};
use super::namespace::is_trusted;
use crate::account::Account;

pub const FILES: [&str; 2] = ["/etc/passwd", "/etc/group"];
/// The names of their copies, in the attempt's directory.
const COPIES: [&str; 2] = ["passwd", "group"];
/// The C library asks the daemon that listens here instead of reading the files, and the daemon reads the host's.
const NSCD: &str = "/var/run/nscd";

/// The host's files, as last read.
pub struct Names {
    stamps: [Option<Stamp>; 2],
    contents: [Vec<u8>; 2],
}

impl Names {
    pub fn read() -> Self {
        let stamps = stamps();
        let contents = FILES.map(|file| {
            let mut lines = fs::read(file).unwrap_or_default();
            if lines.last().is_some_and(|last| *last != b'\n') {
                lines.push(b'\n');
            }
            lines
        });
        Self { stamps, contents }
    }

    /// Reads the files again if they have changed, and returns whether they had.
    pub fn refresh(&mut self) -> bool {
        let has_changed = stamps() != self.stamps;
        if has_changed {
            *self = Self::read();
        }
        has_changed
    }

    /// An existing copy is overwritten in place, since it may be mounted.
    pub fn write_copies(&self, dir: &Path, account: &Account, home: &Path) -> io::Result<()> {
        let Account { name, uid, gid, .. } = account;
        let home = home.to_str().filter(|home| !home.contains([':', '\n'])).unwrap_or("/");
        let lines = [format!("{name}:*:{uid}:{gid}::{home}:/bin/sh\n"), format!("{name}:*:{gid}:\n")];
        for ((copy, host), line) in COPIES.into_iter().zip(&self.contents).zip(lines) {
            let mut file = File::create(dir.join(copy))?;
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.write_all(&[host.as_slice(), line.as_bytes()].concat())?;
        }
        Ok(())
    }
}

/// `dir` is the absolute path of the directory that has the copies.
pub fn mounts(dir: &Path) -> io::Result<Vec<Mount>> {
    let binds = COPIES.into_iter().zip(FILES).map(|(copy, file)| Mount::bind(&dir.join(copy), file));
    binds.chain(Path::new(NSCD).is_dir().then(|| Mount::tmpfs(NSCD, "mode=755"))).collect()
}

pub fn remove_copies(dir: &Path) {
    for copy in COPIES {
        let _ = fs::remove_file(dir.join(copy));
    }
}

fn stamps() -> [Option<Stamp>; 2] {
    FILES.map(|file| fs::metadata(file).ok().map(|found| stamp(&found)))
}

/// When the host replaces a file, as `useradd` does, the kernel unmounts what covers it in every namespace.
///
/// Each item is the path of a task's namespace, with the absolute path of the directory that has its copies.
pub fn mount_again(tasks: &[(String, PathBuf)]) {
    on_own_thread(|| {
        let own_mounts = identity("/proc/self/ns/mnt")?;
        for (path, dir) in tasks {
            let Ok(namespace) = File::open(path) else { continue };
            // A process that has only just been created is still in the keeper's namespace.
            let is_as_made = namespace.metadata().is_ok_and(|found| (found.dev(), found.ino()) != own_mounts)
                && is_trusted(&namespace);
            if !is_as_made
                || move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount)).is_err()
            {
                continue;
            }
            for (copy, file) in COPIES.into_iter().zip(FILES) {
                let copy = dir.join(copy);
                if identity(&copy) != identity(file)
                    && let Ok(mount) = Mount::bind(&copy, file)
                {
                    let _ = mount.apply();
                }
            }
        }
        Some(())
    });
}

fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|found| (found.dev(), found.ino()))
}

//! Finds the mount namespace that an attempt's steps share with its first process.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::MetadataExt;

use super::mounts::{Mount, enter_new_namespace, on_own_thread};

/// `NS_GET_USERNS` of `<linux/nsfs.h>`.
const GET_OWNER: libc::Ioctl = 0xb701;

pub struct Namespace {
    /// With none, the attempt is in the keeper's namespace.
    mounts: Vec<Mount>,
    /// This is opened for the first step, since most attempts have none.
    file: Option<File>,
}

impl Namespace {
    pub fn new(mounts: Vec<Mount>) -> Self {
        Self { mounts, file: None }
    }

    /// `main` is the attempt's first process, which must have passed `exec`. If there is none, or if it has moved to
    /// a namespace of its own making, the steps share a new one with the same mounts.
    pub fn open(&mut self, main: Option<i32>) -> io::Result<Option<BorrowedFd<'_>>> {
        if self.file.is_none() && !self.mounts.is_empty() {
            let of_main = main.and_then(|pid| File::open(format!("/proc/{pid}/ns/mnt")).ok());
            let file = of_main.filter(is_trusted).or_else(|| self.create());
            self.file = Some(file.ok_or_else(|| io::Error::other("its mounts cannot be made"))?);
        }
        Ok(self.file.as_ref().map(File::as_fd))
    }

    /// The paths of the namespaces that the attempt's first process and its steps are in.
    pub fn paths(&self, main: Option<i32>) -> Vec<String> {
        let opened = self.file.as_ref().map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()));
        main.map(|pid| format!("/proc/{pid}/ns/mnt")).into_iter().chain(opened).collect()
    }

    fn create(&self) -> Option<File> {
        on_own_thread(|| {
            enter_new_namespace().ok()?;
            let file = File::open("/proc/thread-self/ns/mnt").ok()?;
            self.mounts.iter().try_for_each(Mount::apply).ok()?;
            Some(file)
        })
    }
}

/// Whether the namespace belongs to the keeper's user namespace. In one that does not, the task decides where paths
/// lead. It could show a set-user-id program its own `/etc/shadow`, or have root mount any file for it.
#[expect(unsafe_code)]
pub fn is_trusted(namespace: &File) -> bool {
    // SAFETY: this request takes no argument, and returns a new descriptor that nothing else owns.
    let owner = unsafe {
        let fd = libc::ioctl(namespace.as_raw_fd(), GET_OWNER);
        (fd >= 0).then(|| File::from_raw_fd(fd))
    };
    let identity = |found: io::Result<fs::Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
    // A kernel without user namespaces has no such file, and no other owner.
    identity(fs::metadata("/proc/self/ns/user"))
        .is_none_or(|own| owner.and_then(|owner| identity(owner.metadata())) == Some(own))
}

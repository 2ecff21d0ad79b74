//! The mounts of a task's namespace. A new process applies them before `exec`, so applying allocates nothing.

use std::ffi::{CStr, CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io, thread};

use rustix::io::Result;
use rustix::mount::{MountFlags, mount};

use crate::keeper::exec::set_signal_mask;
use crate::keeper::syscall::syscall;

pub const SHM: &str = "/dev/shm";

#[derive(Clone)]
pub struct Mount {
    source: CString,
    target: CString,
    kind: &'static CStr,
    flags: MountFlags,
    options: CString,
}

impl Mount {
    pub fn bind(source: &Path, target: &str) -> io::Result<Self> {
        Ok(Self {
            source: CString::new(source.as_os_str().as_bytes())?,
            target: CString::new(target)?,
            kind: c"none",
            flags: MountFlags::BIND,
            options: CString::default(),
        })
    }

    /// This takes along what is mounted below `source`.
    pub fn bind_tree(source: &Path, target: &Path) -> io::Result<Self> {
        Ok(Self {
            target: CString::new(target.as_os_str().as_bytes())?,
            flags: MountFlags::BIND | MountFlags::REC,
            ..Self::bind(source, "")?
        })
    }

    /// A cgroup counts the files as the task's memory. The size bounds them where there is no cgroup.
    pub fn shm(bytes: u64) -> io::Result<Self> {
        Self::tmpfs(SHM, &format!("mode=1777,size={bytes}"))
    }

    pub fn tmpfs(target: &str, options: &str) -> io::Result<Self> {
        Ok(Self {
            source: c"tmpfs".into(),
            target: CString::new(target)?,
            kind: c"tmpfs",
            flags: MountFlags::NOSUID | MountFlags::NODEV,
            options: CString::new(options)?,
        })
    }

    /// Before Linux 5.8, the option would apply to the host's `/proc` too. Those kernels refuse this spelling of it.
    pub fn own_processes() -> Self {
        Self {
            source: c"proc".into(),
            target: c"/proc".into(),
            kind: c"proc",
            flags: MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC,
            options: c"hidepid=invisible".into(),
        }
    }

    pub fn apply(&self) -> Result<()> {
        mount(self.source.as_c_str(), self.target.as_c_str(), self.kind, self.flags, self.options.as_c_str())
    }
}

/// Moves this thread to a copy of its mount namespace.
pub fn enter_new_namespace() -> Result<()> {
    unshare(libc::CLONE_NEWNS)
}

#[expect(unsafe_code)]
fn unshare(flags: c_int) -> Result<()> {
    // SAFETY: this touches no memory, and no caller unshares the table of descriptors.
    unsafe { syscall(libc::SYS_unshare, [flags as usize, 0, 0, 0]) }
}

/// Runs `work` on a new thread, which may change its mount namespace, and waits for it.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Option<T> + Send) -> Option<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, || {
            // Only the main thread may handle signals.
            set_signal_mask(u64::MAX);
            unshare(libc::CLONE_FS).ok()?;
            work()
        });
        thread.ok()?.join().ok()?
    })
}

/// A container masks or replaces parts of `/proc` with mounts, which a new `/proc` would undo.
pub fn proc_is_plain() -> bool {
    let is_part = |point: &str| point.starts_with("/proc/") && !point.starts_with("/proc/sys/fs/");
    fs::read("/proc/self/mounts").is_ok_and(|table| {
        !String::from_utf8_lossy(&table).lines().filter_map(|line| line.split(' ').nth(1)).any(is_part)
    })
}

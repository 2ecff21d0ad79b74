//! Makes the node's cache read-only for tasks, so that large inputs can be mounted from it instead of copied.
//!
//! The mounts are in the keeper's own mount namespace, which its tasks inherit and which ends when they have all exited.

use std::path::Path;

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::io::{Errno, Result};
use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount};

/// Enters a new mount namespace, and fails where mounting is not allowed. The process must have no other thread.
#[allow(unsafe_code)]
pub fn enable(cache: &Path) -> Result<()> {
    // SAFETY: this touches no memory, and leaves the table of descriptors as it is.
    if unsafe { libc::unshare(libc::CLONE_NEWNS) } != 0 {
        return Err(Errno::PERM);
    }
    // The host's later mounts still appear here, and no mount made here reaches the host.
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    remount_read_only(cache)
}

/// Mounts an item of the cache at `mount_point`. Call this only after [`enable`] has succeeded.
///
/// The kernel unmounts the item when the agent, which is outside this namespace, deletes the mount point.
pub fn mount(cache: &Path, item: &Path, mount_point: &Path) -> Result<()> {
    // A bind mount is read-only if its source is. The cache's own mount disappears if somebody deletes the directory.
    remount_read_only(cache)?;
    mount_bind(item, mount_point)
}

fn remount_read_only(cache: &Path) -> Result<()> {
    let present = statvfs(cache)?.f_flag;
    if present.contains(StatVfsMountFlags::RDONLY) {
        return Ok(());
    }
    let mut flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::NOEXEC, present.contains(StatVfsMountFlags::NOEXEC));
    mount_bind(cache, cache)?;
    mount_remount(cache, flags, "")
}

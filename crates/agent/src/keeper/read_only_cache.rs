//! Shows tasks the node's cache read-only, so that large inputs can be mounted from it and need no copy.
//!
//! The mount is in a namespace of the keeper's own, which its tasks inherit and which goes when they have all gone.

use std::path::Path;

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::io::Result;
use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount};

pub struct Shield(());

impl Shield {
    /// `None` where mounting is not allowed. The process must have no other thread.
    #[allow(unsafe_code)]
    pub fn raise(cache: &Path) -> Option<Self> {
        // SAFETY: this touches no memory, and leaves the table of descriptors as it is.
        (unsafe { libc::unshare(libc::CLONE_NEWNS) } == 0).then_some(())?;
        // The host's later mounts still appear here, and none of ours reaches the host.
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC).ok()?;
        Some(Self(())).filter(|shield| shield.cover(cache).is_ok())
    }

    /// Mounts an item of the cache at `place`. The kernel unmounts it when the agent, outside this namespace, deletes that.
    pub fn show(&self, cache: &Path, item: &Path, place: &Path) -> Result<()> {
        // A bind mount is read-only if the mount that it is taken from is.
        self.cover(cache)?;
        mount_bind(item, place)
    }

    /// Mounts it unless it is mounted. The mount goes if somebody deletes the folder.
    fn cover(&self, cache: &Path) -> Result<()> {
        let present = statvfs(cache)?.f_flag;
        if present.contains(StatVfsMountFlags::RDONLY) {
            return Ok(());
        }
        let mut flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
        flags.set(MountFlags::NOEXEC, present.contains(StatVfsMountFlags::NOEXEC));
        mount_bind(cache, cache)?;
        mount_remount(cache, flags, "")
    }
}

//! How much space the agent's disk has left, and when the node deletes something to make more.

use std::path::Path;

const GIB: u64 = 1 << 30;

/// The free space of a file system. One that cannot be measured counts as having enough.
#[derive(Clone, Copy, Default)]
pub struct Space {
    bytes: u64,
    free_bytes: u64,
    inodes: u64,
    free_inodes: u64,
}

impl Space {
    pub fn of(dir: &Path) -> Self {
        rustix::fs::statvfs(dir).map_or_else(
            |_| Self::default(),
            |disk| Self {
                bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
                free_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
                inodes: disk.f_files,
                free_inodes: disk.f_favail,
            },
        )
    }

    /// Whether the files that ended tasks left behind should go. Nothing needs them, so they go long before the disk
    /// is full: a task can fill much of a small disk in less time than it takes to notice.
    pub fn is_low(self) -> bool {
        let wanted = (self.bytes / 5).max((self.bytes / 2).min(10 * GIB));
        self.free_bytes < wanted || self.free_inodes < self.inodes / 2
    }

    /// Whether the node's copies of the logs that are in the cluster should go too.
    pub fn is_short(self) -> bool {
        self.free_bytes < (self.bytes / 4).min(5 * GIB) || self.free_inodes < self.inodes / 10
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scratch_files_go_before_logs_on_a_disk_of_any_size() {
        let verdict = |gib: u64, free_gib: u64| {
            let space = Space { bytes: gib * GIB, free_bytes: free_gib * GIB, ..Space::default() };
            (space.is_low(), space.is_short())
        };
        assert_eq!([4, 3, 1].map(|free| verdict(8, free)), [(false, false), (true, false), (true, true)]);
        assert_eq!(
            [200, 199, 1].map(|free| verdict(1000, free)),
            [(false, false), (true, false), (true, true)]
        );
        assert_eq!(verdict(0, 0), (false, false));
        assert!(Space { inodes: 100, free_inodes: 10, ..Space::default() }.is_low());
    }
}

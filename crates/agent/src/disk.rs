//! How much space the agent's disk has left, and when the node deletes something to make more.

use std::path::Path;

const GIB: u64 = 1 << 30;
/// Inputs never take the last of the disk, so that the keeper can still start other tasks.
const MARGIN_BYTES: u64 = 16 << 20;
const MARGIN_INODES: u64 = 64;
/// Idle blobs are evicted to keep a tenth of the disk free, but no more than this.
const HEADROOM_BYTES: u64 = 2 << 30;
/// A task that has this much may be stopped to make room, even if that is under a tenth of the disk.
const SUBSTANTIAL_BYTES: u64 = 10 * GIB;

const UNLIMITED: Disk = Disk { size: u64::MAX, free: u64::MAX, inodes: 0, free_inodes: 0 };

pub struct Disk {
    /// What is used plus what is available, as `df` counts it. Reserved blocks can never become free.
    pub size: u64,
    free: u64,
    /// This is zero if the file system has no fixed number of inodes.
    inodes: u64,
    free_inodes: u64,
}

/// What some files take of a disk.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    pub inodes: u64,
}

impl Disk {
    /// A file system that cannot be measured, or reports no size, counts as unlimited.
    pub fn of(dir: &Path) -> Self {
        match rustix::fs::statvfs(dir) {
            Ok(disk) if disk.f_blocks > 0 => Self {
                size: (disk.f_blocks.saturating_sub(disk.f_bfree) + disk.f_bavail)
                    .saturating_mul(disk.f_frsize),
                free: disk.f_bavail.saturating_mul(disk.f_frsize),
                inodes: disk.f_files,
                free_inodes: disk.f_favail,
            },
            _ => UNLIMITED,
        }
    }

    /// Whether the files that ended tasks left behind should go. Nothing needs them, so they go long before the disk
    /// is full: a task can fill much of a small disk in less time than it takes to notice.
    pub fn is_low(&self) -> bool {
        let wanted = (self.size / 5).max((self.size / 2).min(10 * GIB));
        self.free < wanted || self.free_inodes < self.inodes / 2
    }

    /// Whether the node's copies of the logs that are in the cluster should go too.
    pub fn is_short(&self) -> bool {
        self.free < (self.size / 4).min(5 * GIB) || self.free_inodes < self.inodes / 10
    }

    fn margin(&self) -> u64 {
        MARGIN_BYTES.min(self.size / 20)
    }

    /// How many more bytes inputs may take.
    pub fn room(&self) -> u64 {
        self.free.saturating_sub(self.margin())
    }

    /// How many bytes must be freed before inputs may take `bytes` more.
    pub fn shortfall(&self, bytes: u64) -> u64 {
        bytes.saturating_add(self.margin()).saturating_sub(self.free)
    }

    /// How many bytes of idle blobs should go, to leave space for what tasks write.
    pub fn lacking_headroom(&self) -> u64 {
        HEADROOM_BYTES.min(self.size / 10).saturating_sub(self.free)
    }

    /// Whether a running task may be stopped to make room. Everything else that can be deleted goes earlier.
    pub fn is_nearly_full(&self) -> bool {
        self.free < HEADROOM_BYTES.min(self.size / 10) / 2 || self.lacks_inodes()
    }

    fn lacks_inodes(&self) -> bool {
        self.free_inodes < self.inodes / 20
    }

    /// The share of the inodes if those are running out, and otherwise the share of the bytes.
    pub fn percent_used_by(&self, usage: Usage) -> u64 {
        let (used, all) =
            if self.lacks_inodes() { (usage.inodes, self.inodes) } else { (usage.bytes, self.size) };
        used.saturating_mul(100) / all.max(1)
    }

    /// Whether deleting these files would make a difference.
    pub fn is_substantial(&self, usage: Usage) -> bool {
        self.percent_used_by(usage) >= 10 || !self.lacks_inodes() && usage.bytes >= SUBSTANTIAL_BYTES
    }

    /// Whether the disk is too full for any task. Inputs alone never bring it to that.
    pub fn is_full(&self) -> bool {
        self.free < self.margin() / 2 || self.free_inodes < MARGIN_INODES.min(self.inodes)
    }
}

pub fn free_bytes(dir: &Path) -> u64 {
    Disk::of(dir).free
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_task_with_much_of_what_is_running_out_may_be_stopped() {
        let disk = |free, free_inodes| Disk { size: 1000 * GIB, free, inodes: 1000, free_inodes };
        let [large, many] = [Usage { bytes: 10 * GIB, inodes: 1 }, Usage { bytes: GIB, inodes: 100 }];
        let verdict =
            |disk: Disk| [disk.is_nearly_full(), disk.is_substantial(large), disk.is_substantial(many)];
        assert_eq!(verdict(disk(GIB - 1, 500)), [true, true, false]);
        assert_eq!(verdict(disk(500 * GIB, 49)), [true, false, true]);
        assert!(!disk(GIB, 50).is_nearly_full() && !UNLIMITED.is_nearly_full());
    }

    #[test]
    fn scratch_files_go_before_logs_on_a_disk_of_any_size() {
        let verdict = |gib: u64, free_gib: u64| {
            let disk = Disk { size: gib * GIB, free: free_gib * GIB, ..UNLIMITED };
            (disk.is_low(), disk.is_short())
        };
        assert_eq!([4, 3, 1].map(|free| verdict(8, free)), [(false, false), (true, false), (true, true)]);
        assert_eq!(
            [200, 199, 1].map(|free| verdict(1000, free)),
            [(false, false), (true, false), (true, true)]
        );
        assert!(!UNLIMITED.is_low() && !UNLIMITED.is_short() && !UNLIMITED.is_full());
        assert!(Disk { inodes: 100, free_inodes: 10, ..UNLIMITED }.is_low());
    }
}

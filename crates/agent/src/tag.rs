//! A mark that every process of an attempt inherits, which identifies the attempt's orphans.
//!
//! The tag is in the name of the attempt's cgroup, which a task under another account cannot leave. For machines
//! without cgroups, the tag is also the soft `RLIMIT_LOCKS`, which Linux has not enforced since 2.4. That limit
//! survives everything that a daemon does to detach itself. But a process can change it, so it catches accidents and
//! not deliberate escapes.

use std::collections::HashMap;
use std::fs;

use serde::{Deserialize, Serialize};

use crate::procfs::ProcessTable;

const CGROUP_PREFIX: &str = "task-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tag(pub u64);

impl Tag {
    /// The value is far above any limit that a person would set, and differs from those of other keepers on the
    /// machine.
    pub fn random() -> Self {
        Self(rand::random_range(1 << 61..1 << 62))
    }

    pub fn cgroup(self) -> String {
        format!("{CGROUP_PREFIX}{}", self.0)
    }

    /// Returns the processes that have each tag.
    pub fn index(table: &ProcessTable) -> HashMap<Self, Vec<i32>> {
        let mut tagged: HashMap<Self, Vec<i32>> = HashMap::new();
        for pid in table.iter().map(|status| status.process.pid) {
            for tag in Self::all_of(pid) {
                tagged.entry(tag).or_default().push(pid);
            }
        }
        tagged
    }

    /// Returns a process's tags, the most reliable first. A process has several if its agent itself runs as a task.
    pub fn all_of(pid: i32) -> Vec<Self> {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let cgroups = read("cgroup");
        let limits = read("limits");
        let named = cgroups.split(['/', '\n']).filter_map(|name| name.strip_prefix(CGROUP_PREFIX));
        let limit =
            limits.lines().find_map(|line| line.strip_prefix("Max file locks")?.split_whitespace().next());
        let mut tags = Vec::from_iter(named.chain(limit).filter_map(|tag| tag.parse().ok().map(Self)));
        tags.dedup();
        tags
    }
}

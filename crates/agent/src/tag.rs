//! A mark that every process of an attempt inherits, by which its orphans are known.
//!
//! It is in the name of the attempt's cgroup, which a task under another account cannot leave. For machines without
//! cgroups it is also the soft `RLIMIT_LOCKS`, which Linux has not enforced since 2.4. That survives all that a
//! daemon does to detach itself, but a process can change it, so it catches accidents and not escapes.

use std::fs;

use serde::{Deserialize, Serialize};

const CGROUP_PREFIX: &str = "task-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tag(pub u64);

impl Tag {
    /// Far above any limit that a person would set, and unlike those of other keepers on the machine.
    pub fn random() -> Self {
        Self(rand::random_range(1 << 61..1 << 62))
    }

    pub fn cgroup(self) -> String {
        format!("{CGROUP_PREFIX}{}", self.0)
    }

    /// The surest first. A task that runs an agent has tasks with several.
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

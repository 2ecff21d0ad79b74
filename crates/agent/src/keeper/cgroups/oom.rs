//! Tells an attempt that exceeded its own limit from one that was killed because the machine, or a cgroup above the
//! keeper's, had no memory left. The count `oom_kill` rises in both cases.
//!
//! v2 counts the first case as `oom`. v1 has no such count, but an attempt that never reached its limit cannot have
//! exceeded it. One that has reached it may only have filled it with page cache, so from then on its OOM
//! notifications are counted.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::event::{EventfdFlags, eventfd};

use super::discover::{Hierarchy, Version, write};
use super::read;
use crate::tag::Tag;

/// The charge that fails may be of several pages, so the peak can stay this far below the limit.
const SLACK: u64 = 1 << 20;
/// Each watch takes a descriptor. An attempt that has none is judged by its peak.
const MAX_WATCHES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OomKill {
    OverLimit,
    NodeOutOfMemory,
}

#[derive(Default)]
pub struct Watches {
    /// The watch on the keeper's base cgroup. A cgroup is also notified of the OOMs of those above it.
    above: Option<Watch>,
    /// Each attempt's watch, with the count of `above` when it began.
    attempts: HashMap<Tag, (Watch, u64)>,
}

impl Watches {
    /// Says why a process of the attempt was killed for memory, if one was.
    pub fn check(&mut self, base: &Hierarchy, tag: Tag) -> Option<OomKill> {
        if !has_kill(base, tag) {
            return None;
        }
        let is_own = match (base.version, self.attempts.get_mut(&tag).zip(self.above.as_mut())) {
            (Version::Two, _) => read(base, tag, ("memory.events", "oom ")).is_none_or(|count| count > 0),
            (Version::One, Some(((own, before), above))) => own.count() > above.count() - *before,
            (Version::One, None) => has_reached_limit(base, tag),
        };
        Some(if is_own { OomKill::OverLimit } else { OomKill::NodeOutOfMemory })
    }

    /// Begins to count the attempt's notifications, if it has reached its limit. This is only for v1.
    pub fn watch(&mut self, base: &Hierarchy, tag: Tag) {
        if self.attempts.len() >= MAX_WATCHES
            || self.attempts.contains_key(&tag)
            || !has_reached_limit(base, tag)
        {
            return;
        }
        self.above = self.above.take().or_else(|| Watch::open(&base.path).ok());
        // A watch that began after the kill would clear the attempt wrongly.
        if let Some(above) = &mut self.above
            && let Ok(own) = Watch::open(&base.path.join(tag.cgroup()))
            && !has_kill(base, tag)
        {
            self.attempts.insert(tag, (own, above.count()));
        }
    }

    pub fn remove(&mut self, tag: Tag) {
        self.attempts.remove(&tag);
    }
}

struct Watch {
    events: OwnedFd,
    count: u64,
}

impl Watch {
    fn open(cgroup: &Path) -> io::Result<Self> {
        let events = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let control = File::open(cgroup.join("memory.oom_control"))?;
        write(
            &cgroup.join("cgroup.event_control"),
            &format!("{} {}", events.as_raw_fd(), control.as_raw_fd()),
        )?;
        Ok(Self { events, count: 0 })
    }

    fn count(&mut self) -> u64 {
        let mut new = [0_u8; 8];
        if rustix::io::read(&self.events, &mut new[..]).is_ok() {
            self.count += u64::from_ne_bytes(new);
        }
        self.count
    }
}

fn has_kill(base: &Hierarchy, tag: Tag) -> bool {
    let file = base.version.pick("memory.oom_control", "memory.events");
    read(base, tag, (file, "oom_kill ")).is_some_and(|kills| kills > 0)
}

fn has_reached_limit(base: &Hierarchy, tag: Tag) -> bool {
    let number = |file| read(base, tag, (file, ""));
    // What the machine has swapped out counts against the limit too.
    let peak = number("memory.max_usage_in_bytes").max(number("memory.memsw.max_usage_in_bytes"));
    peak.zip(number("memory.limit_in_bytes")).is_none_or(|(peak, limit)| peak.saturating_add(SLACK) >= limit)
}

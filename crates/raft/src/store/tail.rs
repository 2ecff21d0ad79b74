//! The part of the log that is in memory: its bounds and its newest entries.
//!
//! An entry is readable here as soon as it is appended. Replication therefore does not wait for the local
//! disk, and a server that keeps up never reads from the disk.

use std::collections::VecDeque;
use std::ops::Range;

use openraft::LogIdOptionExt;

use super::disk::Recovered;
use crate::types::{Entry, LogId, Vote, entry_size};

/// Beyond this size, entries that are on disk are dropped from memory.
const KEEP_BYTES: usize = 2 << 20;

pub struct Tail {
    pub vote: Option<Vote>,
    pub committed: Option<LogId>,
    pub purged: Option<LogId>,
    pub last: Option<LogId>,
    /// The entries are in ascending order. Unless there are none, they end with `last`.
    entries: VecDeque<Entry>,
    bytes: usize,
}

impl Tail {
    pub fn new(Recovered { vote, committed, purged, last, .. }: Recovered) -> Self {
        Self { vote, committed, purged, last, entries: VecDeque::new(), bytes: 0 }
    }

    pub fn append(&mut self, entry: Entry) {
        self.last = Some(entry.log_id);
        self.bytes += entry_size(&entry);
        self.entries.push_back(entry);
    }

    /// Records that the disk has every entry up to `index`.
    pub fn written(&mut self, index: u64) {
        while self.bytes > KEEP_BYTES && self.drop_first_up_to(index) {}
    }

    pub fn purge(&mut self, up_to: LogId) {
        self.purged = Some(up_to);
        if self.last.next_index() <= up_to.index + 1 {
            self.last = Some(up_to);
        }
        while self.drop_first_up_to(up_to.index) {}
    }

    pub fn truncate_after(&mut self, kept: Option<LogId>) {
        if kept.next_index() < self.last.next_index() {
            self.last = kept.max(self.purged);
        }
        while let Some(entry) = self.entries.pop_back_if(|entry| entry.log_id.index >= kept.next_index()) {
            self.bytes -= entry_size(&entry);
        }
    }

    /// The leading part of `range` that is in the log but not in memory. It may be empty.
    pub fn on_disk_only(&self, range: &Range<u64>) -> Range<u64> {
        let in_memory = self.entries.front().map_or(self.last.next_index(), |entry| entry.log_id.index);
        range.start.max(self.purged.next_index())..range.end.min(in_memory)
    }

    /// The entries in `range` that are in memory.
    pub fn in_memory(&self, range: &Range<u64>) -> impl Iterator<Item = &Entry> {
        let position = |index| self.entries.partition_point(|entry| entry.log_id.index < index);
        self.entries.range(position(range.start)..position(range.end.max(range.start)))
    }

    fn drop_first_up_to(&mut self, index: u64) -> bool {
        let dropped = self.entries.pop_front_if(|entry| entry.log_id.index <= index);
        self.bytes -= dropped.as_ref().map_or(0, entry_size);
        dropped.is_some()
    }
}

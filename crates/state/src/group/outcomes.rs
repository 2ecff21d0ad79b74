//! The last attempts of a group's ended tasks, stored as ranges of indexes.

use std::ops::Range;
use std::sync::Arc;

use allot_model::{End, NodeId, Progress};
use serde::{Deserialize, Serialize};

use crate::CompactMap;

/// How one attempt ended. Attempt number 0 stands for a task that was cancelled before its first attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptOutcome {
    pub attempt: u32,
    pub node: NodeId,
    pub end: End,
}

impl AttemptOutcome {
    /// The state of a task whose last attempt this is.
    pub fn progress(&self) -> Progress {
        match self.end {
            end if end.is_success() => Progress::Succeeded,
            End::Cancelled => Progress::Cancelled,
            _ => Progress::Failed,
        }
    }

    pub(crate) fn cancelled(self) -> Self {
        Self { end: End::Cancelled, ..self }
    }
}

pub(super) const PAGE_BITS: u32 = u8::BITS;

/// Consecutive tasks within one page that have the same outcome.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct PageRange {
    first: u8,
    last: u8,
    pub(super) outcome: AttemptOutcome,
}

impl PageRange {
    /// The indexes must not be empty, and must be in one page.
    pub(super) fn new(indexes: Range<u32>, outcome: AttemptOutcome) -> Self {
        Self { first: indexes.start as u8, last: (indexes.end - 1) as u8, outcome }
    }

    pub(super) fn indexes(&self, page: u32) -> Range<u32> {
        let index = |slot: u8| page << PAGE_BITS | u32::from(slot);
        index(self.first)..index(self.last) + 1
    }
}

/// Outcomes are kept in pages of 256 indexes, so a change copies one page. A task costs 20 bytes if its
/// outcome differs from those of both its neighbours, and nothing otherwise.
#[derive(Clone, Default)]
pub(super) struct Outcomes {
    pages: CompactMap<u32, Arc<Vec<PageRange>>>,
    len: u32,
}

fn split(index: u32) -> (u32, u8) {
    (index >> PAGE_BITS, index as u8)
}

impl Outcomes {
    /// The number of tasks.
    pub(super) fn len(&self) -> u32 {
        self.len
    }

    pub(super) fn get(&self, index: u32) -> Option<AttemptOutcome> {
        let (page, slot) = split(index);
        let ranges = self.pages.get(&page)?;
        let range = ranges.get(ranges.partition_point(|range| range.last < slot))?;
        (range.first <= slot).then_some(range.outcome)
    }

    /// None of the tasks may have an outcome already.
    pub(super) fn insert(&mut self, mut indexes: Range<u32>, outcome: AttemptOutcome) {
        while !indexes.is_empty() {
            let end = indexes.end.min((indexes.start | u32::from(u8::MAX)).saturating_add(1));
            self.insert_in_page(split(indexes.start).0, PageRange::new(indexes.start..end, outcome));
            self.len += end - indexes.start;
            indexes.start = end;
        }
    }

    fn insert_in_page(&mut self, page: u32, new: PageRange) {
        let ranges = Arc::make_mut(self.pages.or_default(&page));
        let at = ranges.partition_point(|range| range.last < new.first);
        ranges.reserve_exact(1);
        ranges.insert(at, new);
        for right in [at + 1, at] {
            if let Some([a, b]) = right.checked_sub(1).and_then(|left| ranges.get_mut(left..=right))
                && a.outcome == b.outcome
                && a.last + 1 == b.first
            {
                a.last = b.last;
                ranges.remove(right);
            }
        }
    }

    pub(super) fn remove(&mut self, index: u32) -> Option<AttemptOutcome> {
        let outcome = self.get(index)?;
        let (page, slot) = split(index);
        let ranges = Arc::make_mut(self.pages.get_mut(&page)?);
        let at = ranges.partition_point(|range| range.last < slot);
        let range = ranges[at];
        let before = (range.first < slot).then(|| PageRange { last: slot - 1, ..range });
        let after = (slot < range.last).then(|| PageRange { first: slot + 1, ..range });
        ranges.splice(at..=at, before.into_iter().chain(after));
        if ranges.is_empty() {
            self.pages.remove(&page);
        }
        self.len -= 1;
        Some(outcome)
    }

    /// The ranges from the page of the index `from` on.
    pub(super) fn ranges(&self, from: u32) -> impl Iterator<Item = (Range<u32>, AttemptOutcome)> {
        let pages = self.pages.range(split(from).0..);
        pages.flat_map(|(page, ranges)| ranges.iter().map(move |range| (range.indexes(*page), range.outcome)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_neighbours_merge_whatever_order_they_finish_in() {
        let outcome = |index: u32| AttemptOutcome {
            attempt: 1,
            node: NodeId(1),
            end: End::Exited((index == 300).into()),
        };
        let mut finished = Outcomes::default();
        for index in (0..512).map(|n| n * 37 % 512) {
            assert_eq!(finished.get(index), None);
            finished.insert(index..index + 1, outcome(index));
        }
        let ranges: Vec<_> = finished.ranges(10).map(|(indexes, _)| indexes).collect();
        assert_eq!(ranges, [0..256, 256..300, 300..301, 301..512]);
        assert!((0..512).all(|index| finished.get(index) == Some(outcome(index))));
        assert_eq!(size_of::<PageRange>(), 20);
    }
}

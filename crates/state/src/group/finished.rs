//! The outcomes of a group's finished tasks, stored as ranges of indexes.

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
}

/// Consecutive tasks within one page that have the same outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Range {
    first: u8,
    last: u8,
    outcome: AttemptOutcome,
}

/// Outcomes are kept in pages of 256 indexes, so a change copies one page. A task costs 20 bytes if its
/// outcome differs from those of both its neighbours, and nothing otherwise.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Finished {
    pages: CompactMap<u32, Arc<Vec<Range>>>,
}

fn split(index: u32) -> (u32, u8) {
    (index >> 8, index as u8)
}

impl Finished {
    pub(crate) fn get(&self, index: u32) -> Option<AttemptOutcome> {
        let (page, slot) = split(index);
        let ranges = self.pages.get(&page)?;
        let range = ranges.get(ranges.partition_point(|range| range.last < slot))?;
        (range.first <= slot).then_some(range.outcome)
    }

    /// The task must not be finished already.
    pub(crate) fn insert(&mut self, index: u32, outcome: AttemptOutcome) {
        let (page, slot) = split(index);
        let ranges = Arc::make_mut(self.pages.or_default(&page));
        let at = ranges.partition_point(|range| range.last < slot);
        ranges.reserve_exact(1);
        ranges.insert(at, Range { first: slot, last: slot, outcome });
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

    pub(crate) fn remove(&mut self, index: u32) -> Option<AttemptOutcome> {
        let outcome = self.get(index)?;
        let (page, slot) = split(index);
        let ranges = Arc::make_mut(self.pages.get_mut(&page)?);
        let at = ranges.partition_point(|range| range.last < slot);
        let range = ranges[at];
        let before = (range.first < slot).then(|| Range { last: slot - 1, ..range });
        let after = (slot < range.last).then(|| Range { first: slot + 1, ..range });
        ranges.splice(at..=at, before.into_iter().chain(after));
        Some(outcome)
    }

    /// The ranges that end at or after `from`, cut to start there.
    pub(crate) fn ranges(&self, from: u32) -> impl Iterator<Item = (std::ops::Range<u32>, AttemptOutcome)> {
        self.pages.range(split(from).0..).flat_map(move |(page, ranges)| {
            let index = move |slot: u8| page << 8 | u32::from(slot);
            let ranges = ranges
                .iter()
                .map(move |range| (index(range.first).max(from)..index(range.last) + 1, range.outcome));
            ranges.filter(|(indexes, _)| !indexes.is_empty())
        })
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
        let mut finished = Finished::default();
        for index in (0..512).map(|n| n * 37 % 512) {
            assert_eq!(finished.get(index), None);
            finished.insert(index, outcome(index));
        }
        let ranges: Vec<_> = finished.ranges(10).map(|(indexes, _)| indexes).collect();
        assert_eq!(ranges, [10..256, 256..300, 300..301, 301..512]);
        assert!((0..512).all(|index| finished.get(index) == Some(outcome(index))));
        assert_eq!(size_of::<Range>(), 20);
    }
}

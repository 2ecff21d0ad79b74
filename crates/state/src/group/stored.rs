//! The stored forms of a task table and of a set of indexes.
//!
//! From format version 2, both are lists of ranges. Version 1 has an entry for each reopened or released task, and
//! one for each 256 finished tasks. Those entries are made and read one at a time, and are never all in memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use allot_model::{Progress, format};
use serde::de::{self, DeserializeSeed, SeqAccess, Visitor};
use serde::ser::{self, SerializeSeq};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::outcomes::{AttemptOutcome, Outcomes, PAGE_BITS, PageRange};
use super::table::TaskTable;
use super::task::{Phase, RetryCounters, Task};
use crate::maps::{IndexSet, IndexSetBuilder};

/// A range, as its distance from the end of the one before and its length. Both are usually small.
type Step = (u32, u32);

/// Returns a function that converts each of some rising ranges to its step.
fn to_steps() -> impl FnMut(Range<u32>) -> Step {
    let mut end = 0;
    move |range| (range.start - std::mem::replace(&mut end, range.end), range.end - range.start)
}

fn from_steps() -> impl FnMut(Step) -> Range<u32> {
    let mut end = 0u32;
    move |(gap, length)| {
        let start = end.saturating_add(gap);
        end = start.saturating_add(length);
        start..end
    }
}

impl Serialize for IndexSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match format::current() {
            format::FIRST => Listed(|| self.ranges(0).flatten()).serialize(serializer),
            _ => Listed(|| self.ranges(0).map(to_steps())).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for IndexSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match format::current() {
            format::FIRST => Vec::<u32>::deserialize(deserializer)?.into_iter().collect(),
            _ => Vec::<Step>::deserialize(deserializer)?.into_iter().map(from_steps()).collect(),
        })
    }
}

impl Serialize for TaskTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if format::current() > format::FIRST {
            let ended = self.ended();
            let runs = Listed(|| {
                let mut step = to_steps();
                self.runs(&ended).map(move |(indexes, outcome)| (step(indexes), outcome))
            });
            return (&self.active, runs, &self.reopened, &self.reset).serialize(serializer);
        }
        ensure!(self.reset.is_empty(), ser::Error::custom("a task that was reset needs format version 2"));
        (Listed(|| self.unfinished_tasks()), Listed(|| self.pages())).serialize(serializer)
    }
}

/// The entries of version 1.
impl TaskTable {
    /// A reopened task is an active one that waits, and whose retry counters are zero.
    fn unfinished_tasks(&self) -> impl Iterator<Item = (u32, Task)> {
        let reopened = self.runs(&self.reopened).flat_map(|(indexes, last)| {
            let phase = Phase::Waiting { last, until: None };
            indexes
                .map(move |index| (index, Task { phase: phase.clone(), retries: RetryCounters::default() }))
        });
        let mut reopened = reopened.peekable();
        let mut active = self.active.iter().map(|(index, task)| (*index, task.clone())).peekable();
        std::iter::from_fn(move || {
            let is_first = |(index, _): &(u32, Task)| reopened.peek().is_none_or(|(other, _)| index < other);
            active.next_if(is_first).or_else(|| reopened.next())
        })
    }

    fn pages(&self) -> impl Iterator<Item = (u32, Vec<PageRange>)> {
        let finished = self.finished();
        let used = finished.union(&self.once_reopened);
        let first = used.first().map(|index| index >> PAGE_BITS);
        let next = move |page: &u32| Some(used.next_from((page + 1) << PAGE_BITS)? >> PAGE_BITS);
        std::iter::successors(first, next).map(move |page| {
            let in_page = finished.intersection(&IndexSet::from(page << PAGE_BITS..(page + 1) << PAGE_BITS));
            (page, self.runs(&in_page).map(|(indexes, outcome)| PageRange::new(indexes, outcome)).collect())
        })
    }
}

impl<'de> Deserialize<'de> for TaskTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parts = if format::current() > format::FIRST { 4 } else { 2 };
        deserializer.deserialize_tuple(parts, TableReader::default())
    }
}

#[derive(Default)]
struct TableReader {
    outcomes: Outcomes,
    succeeded: IndexSetBuilder,
    failed: IndexSetBuilder,
    cancelled: IndexSetBuilder,
}

impl TableReader {
    fn add(&mut self, indexes: Range<u32>, outcome: AttemptOutcome) {
        if outcome.attempt > 0 {
            self.outcomes.insert(indexes.clone(), outcome);
        }
        match outcome.progress() {
            Progress::Succeeded => self.succeeded.push(indexes),
            Progress::Cancelled => self.cancelled.push(indexes),
            _ => self.failed.push(indexes),
        }
    }
}

impl<'de> Visitor<'de> for TableReader {
    type Value = TaskTable;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of tasks")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut parts: A) -> Result<TaskTable, A::Error> {
        let missing = || <A::Error as de::Error>::custom("a table of tasks is incomplete");
        let mut table = TaskTable::default();
        if format::current() > format::FIRST {
            table.active = parts.next_element()?.ok_or_else(missing)?;
            let mut range = from_steps();
            let add = |(step, outcome): (Step, AttemptOutcome)| self.add(range(step), outcome);
            parts.next_element_seed(ForEach(add, PhantomData))?;
            table.reopened = parts.next_element()?.ok_or_else(missing)?;
            table.reset = parts.next_element()?.ok_or_else(missing)?;
        } else {
            let mut reopened = IndexSetBuilder::default();
            let add_task = |(index, task): (u32, Task)| match task.phase {
                Phase::Waiting { last, until: None } if task.retries == RetryCounters::default() => {
                    reopened.push(index..index + 1);
                    self.add(index..index + 1, last);
                }
                _ => table.active.insert(index, task),
            };
            parts.next_element_seed(ForEach(add_task, PhantomData))?;
            let mut emptied = IndexSetBuilder::default();
            let add_page = |(page, ranges): (u32, Vec<PageRange>)| {
                if ranges.is_empty() {
                    emptied.push(page << PAGE_BITS..(page + 1) << PAGE_BITS);
                }
                ranges.iter().for_each(|range| self.add(range.indexes(page), range.outcome));
            };
            parts.next_element_seed(ForEach(add_page, PhantomData))?;
            table.reopened = reopened.finish();
            table.once_reopened = emptied.finish().union(&table.reopened);
        }
        Ok(TaskTable {
            outcomes: self.outcomes,
            succeeded: self.succeeded.finish(),
            failed: self.failed.finish(),
            cancelled: self.cancelled.finish(),
            ..table
        })
    }
}

/// Writes the items of the iterator that a function makes, as a list. A map has the same bytes as the list of its
/// entries. The length comes first, so the function is called twice.
struct Listed<F>(F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for Listed<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(Some((self.0)().count()))?;
        (self.0)().try_for_each(|item| list.serialize_element(&item))?;
        list.end()
    }
}

/// Reads a list, and gives each item to a function.
struct ForEach<F, T>(F, PhantomData<T>);

impl<'de, F: FnMut(T), T: Deserialize<'de>> DeserializeSeed<'de> for ForEach<F, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de, F: FnMut(T), T: Deserialize<'de>> Visitor<'de> for ForEach<F, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            (self.0)(item);
        }
        Ok(())
    }
}

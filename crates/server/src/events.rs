//! The newest events. Each server keeps its own copy in memory, and a cursor means the same on every server.

use std::collections::VecDeque;

use allot_model::{Cursor, Event, EventView, JobId, Timestamp};
use allot_state::State;
use parking_lot::Mutex;

#[derive(Clone)]
pub struct Record {
    pub cursor: Cursor,
    pub time: Timestamp,
    pub event: Event,
}

#[derive(Default)]
pub struct EventLog(Mutex<Window>);

/// Has every event after `floor`, up to and including `head`.
#[derive(Default)]
struct Window {
    records: VecDeque<Record>,
    floor: Cursor,
    head: Cursor,
}

pub struct EventPage {
    pub events: Vec<EventView>,
    pub cursor: Cursor,
}

/// Some events after the cursor are no longer kept.
#[derive(Debug, PartialEq)]
pub struct Expired;

fn end_of(state: &State) -> Cursor {
    Cursor { epoch: state.epoch(), index: state.index(), ordinal: u32::MAX }
}

impl EventLog {
    pub const CAPACITY: usize = 1 << 16;

    /// Adds the events that led to `state`.
    pub fn append(&self, records: Vec<Record>, state: &State) {
        let mut window = self.0.lock();
        for record in records {
            if window.records.len() == Self::CAPACITY
                && let Some(oldest) = window.records.pop_front()
            {
                window.floor = oldest.cursor;
            }
            window.records.push_back(record);
        }
        window.head = end_of(state);
    }

    /// Drops every event. This is called after a snapshot is installed, because a snapshot has no events.
    pub fn restart_at(&self, state: &State) {
        *self.0.lock() = Window { records: VecDeque::new(), floor: end_of(state), head: end_of(state) };
    }

    /// Returns the first events `after` a cursor, or the newest events if there is no cursor.
    pub fn read(
        &self,
        after: Option<Cursor>,
        job: Option<JobId>,
        limit: usize,
    ) -> Result<EventPage, Expired> {
        let wanted = |record: &&Record| job.is_none() || record.event.job() == job;
        let window = self.0.lock();
        let (records, cursor): (Vec<Record>, _) = match after {
            Some(after) if after < window.floor || after.epoch > window.head.epoch => return Err(Expired),
            Some(after) => {
                let from = window.records.partition_point(|record| record.cursor <= after);
                let records: Vec<_> =
                    window.records.range(from..).filter(wanted).take(limit).cloned().collect();
                let last = records.last().filter(|_| records.len() == limit).map(|record| record.cursor);
                (records, last.unwrap_or(window.head.max(after)))
            }
            None => {
                let newest: Vec<_> = window.records.iter().rev().filter(wanted).take(limit).collect();
                (newest.into_iter().rev().cloned().collect(), window.head)
            }
        };
        drop(window);
        Ok(EventPage {
            events: records.iter().map(|record| record.event.view(record.cursor, record.time)).collect(),
            cursor,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a log in which each entry from 1 to `last` has one event, about job `index % 2`.
    fn log_up_to(last: u64) -> EventLog {
        let log = EventLog::default();
        let mut state = State::default();
        state.advance_to(last);
        let record = |index| Record {
            cursor: Cursor { epoch: 0, index, ordinal: 0 },
            time: Timestamp(0),
            event: Event::JobCancelled { job: JobId(index % 2), by: "ana".into() },
        };
        log.append((1..=last).map(record).collect(), &state);
        log
    }

    fn indexes(page: &EventPage) -> Vec<u64> {
        page.events.iter().map(|event| event.cursor.index).collect()
    }

    #[test]
    fn pages_miss_and_repeat_nothing() {
        let log = log_up_to(7);
        let first = log.read(Some(Cursor::default()), Some(JobId(1)), 3).unwrap();
        let second = log.read(Some(first.cursor), Some(JobId(1)), 3).unwrap();
        assert_eq!((indexes(&first), indexes(&second)), (vec![1, 3, 5], vec![7]));
        assert!(log.read(Some(second.cursor), None, 3).unwrap().events.is_empty());
        assert_eq!(indexes(&log.read(None, None, 2).unwrap()), [6, 7]);
    }

    #[test]
    fn a_snapshot_expires_the_cursors_of_the_events_that_it_skips() {
        let log = log_up_to(3);
        let mut state = State::default();
        let watcher = log.read(None, None, 1).unwrap().cursor;
        state.advance_to(9);
        log.restart_at(&state);
        assert_eq!(log.read(Some(watcher), None, 1).err(), Some(Expired));
        let newest = log.read(None, None, 1).unwrap().cursor;
        assert!(newest.index == 9 && log.read(Some(newest), None, 1).is_ok());
    }

    #[test]
    fn a_cursor_expires_when_an_event_after_it_is_dropped() {
        let log = log_up_to(EventLog::CAPACITY as u64 + 2);
        let after = |index| {
            log.read(Some(Cursor { epoch: 0, index, ordinal: 0 }), None, 1).map(|page| indexes(&page))
        };
        assert_eq!((after(1), after(2)), (Err(Expired), Ok(vec![3])));
        assert!(log.read(Some(Cursor { epoch: 1, ..Cursor::default() }), None, 1).is_err());
    }
}

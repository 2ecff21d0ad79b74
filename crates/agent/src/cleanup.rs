//! Removes the directories of attempts that ended long enough ago.
//!
//! It works from the disk alone, so restarts change nothing: a directory's age says when its attempt
//! ended, and the journal says which attempts are live or have an end that the servers still need.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::convert::Infallible;
use std::fs;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use allot_model::AttemptId;
use anyhow::Context;

use crate::directory::Directory;
use crate::journal::JournalState;
use crate::remove;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(300);
/// Directories checked against one reading of the journal.
const BATCH: usize = 4096;

#[derive(Clone)]
pub struct Cleaner {
    directory: Directory,
    keep_for: Duration,
    keep_at_most: usize,
}

impl Cleaner {
    pub fn new(directory: Directory, keep_for: Duration, keep_at_most: usize) -> Self {
        Self { directory, keep_for, keep_at_most }
    }

    pub async fn run(self) -> Infallible {
        // Dropped with this future, which tells a sweep on its own thread to give up.
        let running = Arc::new(());
        loop {
            let cleaner = self.clone();
            let running = Arc::downgrade(&running);
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || cleaner.sweep(&running)).await {
                tracing::warn!("cannot clean up {}: {error:#}", self.directory.tasks().display());
            }
            tokio::time::sleep((self.keep_for / 10).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)).await;
        }
    }

    fn sweep(&self, running: &Weak<()>) -> anyhow::Result<()> {
        let too_old = SystemTime::now().checked_sub(self.keep_for);
        let Some(cutoff) = too_old.max(self.newest_in_excess()?) else { return Ok(()) };
        let expired = |id: &AttemptId| self.modified(*id).is_some_and(|time| time <= cutoff);
        let wanted = || running.strong_count() > 0;

        let mut candidates = self.directory.attempts()?.take_while(|_| wanted()).filter(expired);
        let mut outcome = Ok(());
        loop {
            let batch: Vec<_> = candidates.by_ref().take(BATCH).collect();
            if batch.is_empty() {
                return outcome;
            }
            // Read after the listing: an attempt is in the journal before it has a directory.
            let ledger =
                JournalState::read(&self.directory.journal())?.context("the keeper has no journal")?;
            // Its age is asked again, in case it ended in between.
            for id in
                batch.into_iter().filter(|id| wanted() && !ledger.attempts.contains_key(id) && expired(id))
            {
                let removed = remove::tree(&self.directory.attempt(id), &wanted);
                outcome = outcome.and(removed.with_context(|| format!("attempt {id}")));
            }
        }
    }

    /// When the newest attempt that there is no room for ended.
    fn newest_in_excess(&self) -> anyhow::Result<Option<SystemTime>> {
        if self.directory.attempts()?.count() <= self.keep_at_most {
            return Ok(None);
        }
        let mut kept = BinaryHeap::new();
        let mut newest = None;
        for time in self.directory.attempts()?.filter_map(|id| self.modified(id)) {
            kept.push(Reverse(time));
            if kept.len() > self.keep_at_most {
                newest = newest.max(kept.pop().map(|Reverse(time)| time));
            }
        }
        Ok(newest)
    }

    fn modified(&self, id: AttemptId) -> Option<SystemTime> {
        fs::symlink_metadata(self.directory.attempt(id)).and_then(|found| found.modified()).ok()
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{End, JobId, TaskId};

    use super::*;
    use crate::journal::{Journal, Record};
    use crate::tag::Tag;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Attempt N was last modified N hours ago. Number 8 is live, and the end of 9 is unreported.
    fn survivors(keep_for: Duration, keep_at_most: usize) -> Vec<u32> {
        let temp = tempfile::tempdir().unwrap();
        let directory = Directory::at(temp.path()).unwrap();
        directory.create().unwrap();
        let id = |number| AttemptId { task: TaskId { job: JobId(1), group: 0, index: 0 }, number };
        for number in 1..10 {
            fs::create_dir_all(directory.work(id(number))).unwrap();
            let trace = fs::File::open(directory.attempt(id(number))).unwrap();
            trace.set_modified(SystemTime::now() - HOUR * number).unwrap();
        }
        let mut journal = Journal::new(directory.journal(), JournalState::default());
        journal.record(Record::Starting(id(8), Tag(1)));
        journal.record(Record::Ended(id(9), End::Exited(0)));
        journal.flush().unwrap();

        let running = Arc::new(());
        Cleaner::new(directory.clone(), keep_for, keep_at_most).sweep(&Arc::downgrade(&running)).unwrap();
        let mut numbers: Vec<_> = directory.attempts().unwrap().map(|id| id.number).collect();
        numbers.sort_unstable();
        numbers
    }

    #[test]
    fn old_attempts_go_unless_the_keeper_holds_them() {
        assert_eq!(survivors(HOUR * 7 / 2, 100), [1, 2, 3, 8, 9]);
    }

    #[test]
    fn the_oldest_go_early_when_there_are_too_many() {
        assert_eq!(survivors(Duration::MAX, 2), [1, 2, 8, 9]);
    }
}

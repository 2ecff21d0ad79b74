//! Removes the directories of attempts that ended long enough ago.
//!
//! The cleaner works from the disk alone, so restarts do not affect it. A directory's modification time says when
//! its attempt ended, and the journal says which attempts are live or have an exit that the servers still need. A log
//! that is not yet in the cluster is never removed.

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
/// How many directories are checked against one reading of the journal.
const BATCH: usize = 4096;

#[derive(Clone)]
pub struct Cleaner {
    pub directory: Directory,
    pub keep_for: Duration,
    pub keep_at_most: usize,
}

impl Cleaner {
    pub async fn run(self) -> Infallible {
        // This is dropped with the future, which tells a sweep on a blocking thread to give up.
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
        let expired = |id: &AttemptId| modified(&self.directory, *id).is_some_and(|time| time <= cutoff);
        let wanted = || running.strong_count() > 0;

        let mut candidates = self.directory.attempts()?.take_while(|_| wanted()).filter(expired);
        let mut outcome = Ok(());
        loop {
            let batch: Vec<_> = candidates.by_ref().take(BATCH).collect();
            if batch.is_empty() {
                return outcome;
            }
            // The journal is read after the listing, because an attempt is in the journal before it has a directory.
            let journal =
                JournalState::read(&self.directory.journal())?.context("the keeper has no journal")?;
            // The age is checked again, in case the attempt ended in between.
            let is_removable = |id: &AttemptId| wanted() && !journal.attempts.contains_key(id) && expired(id);
            for id in batch.into_iter().filter(is_removable) {
                let removed = if self.directory.has_unsaved_log(id) {
                    remove::any(&self.directory.work(id))
                } else {
                    remove::tree(&self.directory.attempt(id), &wanted)
                };
                outcome = outcome.and(removed.with_context(|| format!("attempt {id}")));
            }
        }
    }

    /// Returns when the newest attempt beyond `keep_at_most` ended.
    fn newest_in_excess(&self) -> anyhow::Result<Option<SystemTime>> {
        if self.directory.attempts()?.count() <= self.keep_at_most {
            return Ok(None);
        }
        let mut times =
            Vec::from_iter(self.directory.attempts()?.filter_map(|id| modified(&self.directory, id)));
        times.sort_unstable();
        Ok(times.into_iter().nth_back(self.keep_at_most))
    }
}

/// Removes the working directories of attempts whose exits the servers have, oldest first, until `is_enough`. Blocks.
pub fn free_scratch(directory: &Directory, is_enough: &dyn Fn() -> bool) {
    for id in forgotten(directory, |id| directory.work(id).exists()).into_iter().take_while(|_| !is_enough())
    {
        // The keeper may be removing it too. What stays is reported when the attempt's directory is due.
        let _ = remove::any(&directory.work(id));
    }
}

/// Lists the attempts that pass `filter` and have left the journal, oldest first.
fn forgotten(directory: &Directory, filter: impl Fn(AttemptId) -> bool) -> Vec<AttemptId> {
    let listed = directory.attempts().into_iter().flatten().filter(|id| filter(*id));
    let mut dated = Vec::from_iter(listed.filter_map(|id| Some((modified(directory, id)?, id))));
    dated.sort_unstable();
    // The journal is read after the listing, because an attempt is in the journal before it has a directory.
    let Ok(Some(journal)) = JournalState::read(&directory.journal()) else { return Vec::new() };
    dated.into_iter().map(|(_, id)| id).filter(|id| !journal.attempts.contains_key(id)).collect()
}

fn modified(directory: &Directory, id: AttemptId) -> Option<SystemTime> {
    fs::symlink_metadata(directory.attempt(id)).and_then(|found| found.modified()).ok()
}

#[cfg(test)]
mod tests {
    use allot_model::{End, JobId, TaskId};

    use super::*;
    use crate::journal::{Journal, Record};
    use crate::tag::Tag;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Attempt N was last modified N hours ago. Attempt 8 is live, and the exit of attempt 9 is unreported.
    fn survivors(keep_for: Duration, keep_at_most: usize) -> Vec<u32> {
        let temp = tempfile::tempdir().unwrap();
        let directory = Directory::at(temp.path()).unwrap();
        directory.create().unwrap();
        let id = |number| AttemptId { task: TaskId { job: JobId(1), group: 0, index: 0 }, number };
        for number in 1..10 {
            fs::create_dir_all(directory.work(id(number))).unwrap();
            let attempt_dir = fs::File::open(directory.attempt(id(number))).unwrap();
            attempt_dir.set_modified(SystemTime::now() - HOUR * number).unwrap();
        }
        let mut journal = Journal::new(directory.journal(), JournalState::default());
        journal.record(Record::Starting(id(8), Tag(1)));
        journal.record(Record::Ended(id(9), End::Exited(0)));
        journal.flush().unwrap();

        let running = Arc::new(());
        Cleaner { directory: directory.clone(), keep_for, keep_at_most }
            .sweep(&Arc::downgrade(&running))
            .unwrap();
        let mut numbers: Vec<_> = directory.attempts().unwrap().map(|id| id.number).collect();
        numbers.sort_unstable();
        numbers
    }

    #[test]
    fn old_attempts_are_removed_unless_the_journal_lists_them() {
        assert_eq!(survivors(HOUR * 7 / 2, 100), [1, 2, 3, 8, 9]);
    }

    #[test]
    fn the_oldest_are_removed_early_when_there_are_too_many() {
        assert_eq!(survivors(Duration::MAX, 2), [1, 2, 8, 9]);
    }
}

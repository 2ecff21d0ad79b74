//! Removes the directories of attempts that ended long enough ago, or whose logs take space that the disk lacks.
//!
//! The cleaner works from the disk alone, so restarts do not affect it. A directory's modification time says when
//! its attempt ended, and the journal says which attempts are live or have an exit that the servers still need. A log
//! that is not yet in the cluster is never removed.

use std::convert::Infallible;
use std::fs;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use allot_model::AttemptId;
use anyhow::Context;

use crate::directory::Directory;
use crate::disk::Disk;
use crate::journal::JournalState;
use crate::{output, remove};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(300);
const SPACE_INTERVAL: Duration = Duration::from_millis(500);
/// On a disk that stays short of space, the cleaner rests for this many times as long as a search took.
const REST_RATIO: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(30);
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
        tokio::select! {
            never = self.remove_old_attempts() => never,
            never = self.watch_space() => never,
        }
    }

    /// The keeper removes working directories itself, long before this removes any log.
    async fn watch_space(&self) -> Infallible {
        loop {
            let directory = self.directory.clone();
            let searched = tokio::task::spawn_blocking(move || {
                let began = Instant::now();
                free_logs(&directory, &|| !Disk::of(directory.root()).is_short());
                began.elapsed()
            });
            let rest = searched.await.unwrap_or_default() * REST_RATIO;
            tokio::time::sleep(rest.clamp(SPACE_INTERVAL, LONGEST_REST)).await;
        }
    }

    async fn remove_old_attempts(&self) -> Infallible {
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

/// Removes the directories of attempts whose logs are in the cluster, oldest first, until `is_enough`. Blocks.
fn free_logs(directory: &Directory, is_enough: &dyn Fn() -> bool) {
    if is_enough() || !directory.old_logs_marked().exists() {
        return;
    }
    // A directory with no log frees nothing, and may be all that keeps a silent keeper from starting its attempt.
    let has_log = |id| output::kept_lengths(&directory.attempt(id)) != [0; 2];
    let saved = forgotten(directory, has_log).into_iter().filter(|id| !directory.has_unsaved_log(*id));
    for id in saved.take_while(|_| !is_enough()) {
        remove::discard(&directory.attempt(id));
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

    fn id(number: u32) -> AttemptId {
        AttemptId { task: TaskId { job: JobId(1), group: 0, index: 0 }, number }
    }

    /// Attempt N was last modified N hours ago. The log of attempt 7 is not saved, attempt 8 is live, and the exit of
    /// attempt 9 is unreported. Returns the attempts that `clean` leaves with a log, and with a working directory.
    fn left_by(clean: impl FnOnce(&Directory)) -> [Vec<u32>; 2] {
        let temp = tempfile::tempdir().unwrap();
        let directory = Directory::at(temp.path()).unwrap();
        directory.create().unwrap();
        for number in 1..10 {
            fs::create_dir_all(directory.work(id(number))).unwrap();
            output::append_to_stderr(&directory.attempt(id(number)), "a line\n").unwrap();
            let attempt_dir = fs::File::open(directory.attempt(id(number))).unwrap();
            attempt_dir.set_modified(SystemTime::now() - HOUR * number).unwrap();
        }
        directory.mark_log_unsaved(id(7)).unwrap();
        let mut journal = Journal::new(directory.journal(), JournalState::default());
        journal.record(Record::Starting(id(8), Tag(1)));
        journal.record(Record::Ended(id(9), End::Exited(0)));
        journal.flush().unwrap();

        clean(&directory);
        [Directory::attempt, Directory::work]
            .map(|path| (1..10).filter(|number| path(&directory, id(*number)).exists()).collect())
    }

    fn survivors(keep_for: Duration, keep_at_most: usize) -> [Vec<u32>; 2] {
        left_by(|directory| {
            let running = Arc::new(());
            let cleaner = Cleaner { directory: directory.clone(), keep_for, keep_at_most };
            cleaner.sweep(&Arc::downgrade(&running)).unwrap();
        })
    }

    #[test]
    fn only_what_is_stored_or_unneeded_goes_to_make_space_and_the_oldest_first() {
        let [logs, work] = left_by(|directory| free_scratch(directory, &|| !directory.work(id(3)).exists()));
        assert_eq!((logs.len(), work), (9, vec![1, 2, 8, 9]));
        let [logs, _] = left_by(|directory| {
            fs::write(directory.old_logs_marked(), "").unwrap();
            free_logs(directory, &|| !directory.attempt(id(3)).exists());
        });
        assert_eq!(logs, [1, 2, 7, 8, 9]);
    }

    #[test]
    fn logs_from_before_the_cluster_stored_them_never_go_to_make_space() {
        let [logs, _] = left_by(|directory| free_logs(directory, &|| false));
        assert_eq!(logs.len(), 9);
    }

    #[test]
    fn old_attempts_are_removed_unless_the_journal_lists_them() {
        assert_eq!(survivors(HOUR * 7 / 2, 100), [vec![1, 2, 3, 7, 8, 9], vec![1, 2, 3, 8, 9]]);
    }

    #[test]
    fn the_oldest_are_removed_early_when_there_are_too_many() {
        assert_eq!(survivors(Duration::MAX, 2), [vec![1, 2, 7, 8, 9], vec![1, 2, 8, 9]]);
    }
}

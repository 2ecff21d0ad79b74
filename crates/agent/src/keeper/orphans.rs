//! Stops the processes that a dead keeper left running. They are not this keeper's children, so it searches for
//! them.

use std::cmp::Reverse;
use std::collections::HashSet;

use allot_model::AttemptId;
use rustix::process::Signal;

use super::temp_dirs;
use crate::directory::Directory;
use crate::journal::{Entry, Journal, JournalState};
use crate::procfs::{Process, ProcessTable};
use crate::remove;
use crate::tag::Tag;

/// An attempt is gone after this many empty searches in a row. One search can miss a process that forks and exits
/// meanwhile.
const EMPTY_SEARCHES: u8 = 2;

pub struct Orphans(Vec<OrphanedAttempt>);

struct OrphanedAttempt {
    id: AttemptId,
    tag: Tag,
    main: Option<Process>,
    /// The processes found so far.
    known: HashSet<Process>,
    empty_searches: u8,
}

/// Opens the journal, and finds the attempts that are live in it. The caller must have the keeper's lock.
pub fn recover(directory: &Directory) -> anyhow::Result<(Journal, Orphans)> {
    let boot = directory.boot()?;
    let mut state = JournalState::read(&directory.journal())?.unwrap_or_default();
    let live = state.attempts.iter().filter_map(|(&id, entry)| match *entry {
        Entry::Live { tag, main } => {
            Some(OrphanedAttempt { id, tag, main, known: HashSet::new(), empty_searches: 0 })
        }
        Entry::Ended(_) => None,
    });
    let mut attempts: Vec<_> = live.collect();
    if state.boot != boot {
        let is_a_copy = state.boot.split('/').next() == boot.split('/').next();
        for OrphanedAttempt { id, tag, .. } in attempts.drain(..) {
            let [beside, elsewhere] = temp_dirs::places(directory, id, tag);
            let _ = remove::any(&beside);
            // The original's attempts may still be running.
            if !is_a_copy {
                let _ = remove::any(&elsewhere);
            }
            directory.mark_ended(id);
        }
        // The journal was all that kept these attempts' logs until they are in the cluster.
        for id in state.attempts.keys().filter(|_| !is_a_copy) {
            let _ = directory.mark_log_unsaved(*id);
        }
        state = JournalState { boot, ..JournalState::default() };
    }
    Ok((Journal::new(directory.journal(), state), Orphans(attempts)))
}

impl Orphans {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sends SIGTERM (once) or SIGKILL to the processes that it finds. Removes and returns the attempts that are
    /// gone.
    pub fn sweep(&mut self, signal: Signal) -> Vec<(AttemptId, Tag)> {
        let Ok(table) = ProcessTable::read() else { return Vec::new() };
        let mut tagged = Tag::index(&table);
        for attempt in &mut self.0 {
            let tagged = tagged.remove(&attempt.tag).unwrap_or_default();
            attempt.sweep(&table, tagged, signal);
        }
        let gone = self.0.extract_if(.., |attempt| attempt.empty_searches >= EMPTY_SEARCHES);
        gone.map(|attempt| (attempt.id, attempt.tag)).collect()
    }
}

impl OrphanedAttempt {
    fn sweep(&mut self, table: &ProcessTable, tagged: Vec<i32>, signal: Signal) {
        // A process that starts after SIGTERM is part of the task's clean-up, and is left to finish.
        let due = signal == Signal::KILL || self.known.is_empty();
        self.known.retain(|process| table.has(*process));
        let mut roots: HashSet<i32> = self.known.iter().map(|process| process.pid).chain(tagged).collect();
        // Once the main process is gone, its pid may name an unrelated session.
        if let Some(main) = self.main.filter(|main| table.has(*main)) {
            let session = table.iter().filter(|other| other.session == main.pid);
            roots.extend(session.map(|other| other.process.pid));
        }
        let mut running: Vec<_> =
            table.with_descendants(roots).into_iter().filter(|member| member.running).collect();
        self.empty_searches = if running.is_empty() { self.empty_searches + 1 } else { 0 };
        // Children go first, because the kernel continues a stopped process group whose last parent has died.
        running.sort_unstable_by_key(|member| Reverse((member.process.started, member.process.pid)));
        for member in running {
            self.known.insert(member.process);
            if due {
                // A stopped process may belong to a paused attempt, which must not run again.
                let signal = if member.is_stopped { Signal::KILL } else { signal };
                // A process that may not be signalled keeps its attempt live until it exits.
                let _ = member.process.signal(signal);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{JobId, TaskId};

    use super::*;
    use crate::journal::Record;

    #[test]
    fn a_journal_is_discarded_after_a_reboot_and_in_a_copy() {
        let temp = tempfile::tempdir().unwrap();
        let [directory, original] = ["copy", "."].map(|name| Directory::at(&temp.path().join(name)).unwrap());
        directory.create().unwrap();
        let [own, originals] = [&directory, &original].map(|directory| directory.boot().unwrap());
        for (boot, is_discarded) in [(own, false), (originals, true), ("an earlier boot".into(), true)] {
            let has_rebooted = boot == "an earlier boot";
            let mut journal =
                Journal::new(directory.journal(), JournalState { boot, ..JournalState::default() });
            let id = AttemptId { task: TaskId { job: JobId(1), group: 0, index: 0 }, number: 1 };
            journal.record(Record::Starting(id, Tag::random()));
            journal.flush().unwrap();

            let (journal, orphans) = recover(&directory).unwrap();
            assert_eq!(
                (journal.state().attempts.is_empty(), orphans.is_empty()),
                (is_discarded, is_discarded)
            );
            assert_eq!(directory.has_unsaved_log(id), has_rebooted);
        }
    }
}

//! What a dead keeper left running. These processes are not our children, so they are found by search.

use std::collections::{HashMap, HashSet};

use allot_model::AttemptId;
use rustix::process::Signal;

use crate::directory::Directory;
use crate::journal::{Entry, Journal, JournalState};
use crate::procfs::{Process, ProcessTable};
use crate::tag::Tag;

/// One search can miss a process that forks and exits while it runs.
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

/// Opens the journal, and finds the attempts that it leaves unfinished. The caller holds the keeper's lock.
pub fn recover(directory: &Directory) -> anyhow::Result<(Journal, Orphans)> {
    let boot = directory.boot()?;
    let mut ledger = JournalState::read(&directory.journal())?.unwrap_or_default();
    let live = ledger.attempts.iter().filter_map(|(&id, entry)| match *entry {
        Entry::Live { tag, main } => {
            Some(OrphanedAttempt { id, tag, main, known: HashSet::new(), empty_searches: 0 })
        }
        Entry::Ended(_) => None,
    });
    let mut remnants: Vec<_> = live.collect();
    if ledger.boot != boot {
        remnants.drain(..).for_each(|remnant| directory.mark_ended(remnant.id));
        ledger = JournalState { boot, ..JournalState::default() };
    }
    Ok((Journal::new(directory.journal(), ledger), Orphans(remnants)))
}

impl Orphans {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sends SIGTERM (once) or SIGKILL to what it finds, and gives up the attempts that are gone.
    pub fn sweep(&mut self, signal: Signal) -> Vec<AttemptId> {
        let Ok(census) = ProcessTable::take() else { return Vec::new() };
        let mut tagged: HashMap<Tag, Vec<i32>> = HashMap::new();
        for pid in census.iter().map(|status| status.process.pid) {
            for tag in Tag::all_of(pid) {
                tagged.entry(tag).or_default().push(pid);
            }
        }
        for remnant in &mut self.0 {
            let tagged = tagged.remove(&remnant.tag).unwrap_or_default();
            remnant.sweep(&census, tagged, signal);
        }
        self.0
            .extract_if(.., |remnant| remnant.empty_searches >= EMPTY_SEARCHES)
            .map(|gone| gone.id)
            .collect()
    }
}

impl OrphanedAttempt {
    fn sweep(&mut self, census: &ProcessTable, tagged: Vec<i32>, signal: Signal) {
        // What a process starts after SIGTERM is part of its tidying up, and is left to finish.
        let due = signal == Signal::KILL || self.known.is_empty();
        self.known.retain(|process| census.has(*process));
        let mut roots: HashSet<i32> = self.known.iter().map(|process| process.pid).chain(tagged).collect();
        // Once the main process is gone, its number may name a stranger's session.
        if let Some(main) = self.main.filter(|main| census.has(*main)) {
            roots.extend(
                census.iter().filter(|other| other.session == main.pid).map(|other| other.process.pid),
            );
        }
        let running: Vec<_> = census.families(roots).into_iter().filter(|member| member.running).collect();
        self.empty_searches = if running.is_empty() { self.empty_searches + 1 } else { 0 };
        for member in running {
            self.known.insert(member.process);
            if due {
                // A process that may not be signalled keeps its attempt live until it exits.
                let _ = member.process.signal(signal).and_then(|()| member.process.signal(Signal::CONT));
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
    fn a_journal_is_void_after_the_machine_restarts_and_in_a_copy() {
        let temp = tempfile::tempdir().unwrap();
        let [directory, original] = ["copy", "."].map(|name| Directory::at(&temp.path().join(name)).unwrap());
        directory.create().unwrap();
        let [own, originals] = [&directory, &original].map(|directory| directory.boot().unwrap());
        for (boot, void) in [(own, false), (originals, true), ("an earlier boot".into(), true)] {
            let mut journal =
                Journal::new(directory.journal(), JournalState { boot, ..JournalState::default() });
            let id = AttemptId { task: TaskId { job: JobId(1), group: 0, index: 0 }, number: 1 };
            journal.record(Record::Starting(id, Tag::random()));
            journal.flush().unwrap();

            let (journal, remains) = recover(&directory).unwrap();
            assert_eq!((journal.state().attempts.is_empty(), remains.is_empty()), (void, void));
        }
    }
}

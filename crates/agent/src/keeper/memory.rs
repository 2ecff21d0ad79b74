//! Measures the memory that running attempts use. The agent calls this, and needs only the keeper's journal.

use std::cell::LazyCell;
use std::collections::HashMap;

use allot_model::AttemptId;

use super::cgroups;
use crate::directory::Directory;
use crate::journal::{Entry, JournalState};
use crate::procfs::{self, Process, ProcessTable};
use crate::tag::Tag;

/// Returns the bytes that each attempt uses now, or 0 for one that is not running here. Blocks.
pub fn memory_in_use(directory: &Directory, attempts: impl IntoIterator<Item = AttemptId>) -> Vec<u64> {
    let journal =
        LazyCell::new(|| JournalState::read(&directory.journal()).ok().flatten().unwrap_or_default());
    let mounts = LazyCell::new(|| std::fs::read_to_string("/proc/self/mountinfo").unwrap_or_default());
    let processes = LazyCell::new(Processes::read);
    let measure = |id| match journal.attempts.get(&id) {
        Some(&Entry::Live { tag, main }) => main
            .and_then(|main| cgroups::memory_in_use(main.pid, tag, &mounts))
            .unwrap_or_else(|| processes.resident_bytes(tag, main)),
        _ => 0,
    };
    attempts.into_iter().map(measure).collect()
}

struct Processes {
    table: ProcessTable,
    tagged: HashMap<Tag, Vec<i32>>,
}

impl Processes {
    fn read() -> Self {
        let table = ProcessTable::read().unwrap_or_default();
        Self { tagged: Tag::index(&table), table }
    }

    /// A page that several of the attempt's processes share counts for each.
    fn resident_bytes(&self, tag: Tag, main: Option<Process>) -> u64 {
        let main = main.filter(|main| self.table.has(*main)).map(|main| main.pid);
        let roots = self.tagged.get(&tag).into_iter().flatten().copied().chain(main);
        let members = self.table.with_descendants(roots);
        members.iter().filter_map(|member| procfs::resident_bytes(member.process.pid)).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use allot_model::{JobId, TaskId};

    use super::*;
    use crate::journal::{Journal, Record};
    use crate::procfs::Status;

    #[test]
    fn without_a_cgroup_the_memory_of_descendants_is_summed() {
        let temp = tempfile::tempdir().unwrap();
        let directory = Directory::at(temp.path()).unwrap();
        directory.create().unwrap();
        // `dd` has filled its buffer by the time that it prints, and it exits when the pipe is closed.
        let script = "dd if=/dev/zero bs=20M count=1 2>/dev/null; exit";
        let mut shell = Command::new("sh").args(["-c", script]).stdout(Stdio::piped()).spawn().unwrap();
        shell.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();

        let id = |number| AttemptId { task: TaskId { job: JobId(1), group: 0, index: 0 }, number };
        let mut journal = Journal::new(directory.journal(), JournalState::default());
        journal.record(Record::Starting(id(1), Tag::random()));
        journal.record(Record::Started(id(1), Status::of(shell.id() as i32).unwrap().process));
        journal.flush().unwrap();
        let used = memory_in_use(&directory, [id(1), id(2)]);
        assert!((20 << 20..40 << 20).contains(&used[0]) && used[1] == 0, "{used:?}");
        drop(shell.stdout.take());
        shell.wait().unwrap();
    }
}

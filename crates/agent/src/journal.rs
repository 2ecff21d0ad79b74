//! The keeper's attempts and their exits, written down for the next keeper.
//!
//! The file is in the format of [`records`]. It is never synced. It only needs to outlive processes, since a reboot
//! ends every attempt in it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use allot_model::{AttemptId, End, Spent};
use anyhow::Context;
use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};

use crate::procfs::Process;
use crate::protocol::Revision;
use crate::records;
use crate::tag::Tag;

const MAGIC: &[u8] = b"allot-journal\n";
/// The file is rewritten once this much has been appended.
const COMPACT_AFTER_BYTES: usize = 1 << 20;
/// At least this much disk space is kept allocated after the file's end. On a full disk the file then still shows which
/// attempts are forgotten, so that the agent can remove their logs.
const RESERVE_BYTES: usize = 32 << 10;

/// A stored format, like every type in it. Change it only by the rules of [`allot_model::format`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record {
    Boot(String),
    Observed(Revision),
    Starting(AttemptId, Tag),
    Started(AttemptId, Process),
    Ended(AttemptId, End),
    Forgotten(AttemptId),
    Spent(AttemptId, Spent),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Live { tag: Tag, main: Option<Process> },
    Ended(End),
}

/// The result of replaying a journal's records.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct JournalState {
    pub boot: String,
    pub observed: Revision,
    pub attempts: BTreeMap<AttemptId, Entry>,
    pub spent: BTreeMap<AttemptId, Spent>,
}

impl JournalState {
    /// Returns `None` if there is no journal, or if a crash of the machine left it without its header.
    pub fn read(path: &Path) -> anyhow::Result<Option<Self>> {
        match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => bytes.map_err(Into::into).and_then(|bytes| Self::decode(&bytes)),
        }
        .with_context(|| format!("cannot read {}", path.display()))
    }

    /// Whether every attempt in the journal has ended.
    pub fn is_idle(&self) -> bool {
        self.attempts.values().all(|entry| matches!(entry, Entry::Ended(_)))
    }

    fn decode(bytes: &[u8]) -> anyhow::Result<Option<Self>> {
        let Some(records) = records::decode_file(MAGIC, bytes)? else { return Ok(None) };
        let mut state = Self::default();
        for record in records {
            state.apply(record);
        }
        Ok(Some(state))
    }

    /// Returns the format version and the bytes of a journal that replays to this state.
    fn encode(&self) -> io::Result<(u32, Vec<u8>)> {
        let mut all = vec![Record::Boot(self.boot.clone()), Record::Observed(self.observed)];
        for (&id, entry) in &self.attempts {
            match *entry {
                Entry::Live { tag, main } => {
                    all.push(Record::Starting(id, tag));
                    all.extend(main.map(|main| Record::Started(id, main)));
                }
                Entry::Ended(end) => all.push(Record::Ended(id, end)),
            }
        }
        all.extend(self.spent.iter().map(|(id, spent)| Record::Spent(*id, *spent)));
        records::encode_file(MAGIC, &all)
    }

    fn apply(&mut self, record: Record) {
        match record {
            Record::Boot(boot) => self.boot = boot,
            Record::Observed(revision) => self.observed = self.observed.max(revision),
            Record::Starting(id, tag) => _ = self.attempts.insert(id, Entry::Live { tag, main: None }),
            Record::Started(id, process) => {
                if let Some(Entry::Live { main, .. }) = self.attempts.get_mut(&id) {
                    *main = Some(process);
                }
            }
            Record::Ended(id, end) => _ = self.attempts.insert(id, Entry::Ended(end)),
            Record::Forgotten(id) => {
                self.attempts.remove(&id);
                self.spent.remove(&id);
            }
            Record::Spent(id, spent) => _ = self.spent.insert(id, spent),
        }
    }
}

/// Only the process that has the keeper's lock may create a `Journal`.
pub struct Journal {
    path: PathBuf,
    state: JournalState,
    /// `None` when the file lacks more than the `pending` records, and so must be rewritten.
    file: Option<File>,
    /// The format version in the file's header.
    version: u32,
    pending: Vec<u8>,
    appended: usize,
}

impl Journal {
    /// Writes nothing yet, so that a full disk cannot prevent a keeper from starting.
    pub fn new(path: PathBuf, state: JournalState) -> Self {
        Self {
            path,
            state,
            file: None,
            version: allot_model::format::FIRST,
            pending: Vec::new(),
            appended: 0,
        }
    }

    pub fn state(&self) -> &JournalState {
        &self.state
    }

    /// Takes effect in the state at once, and in the file at the next flush that succeeds.
    pub fn record(&mut self, record: Record) {
        // A record that the file's version cannot represent forces a rewrite at a higher version.
        if records::append(&mut self.pending, self.version, &record).is_err() {
            self.file = None;
        }
        self.state.apply(record);
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let before = self.appended;
        self.appended += self.pending.len();
        let appended =
            self.file.take().and_then(|mut file| file.write_all(&self.pending).ok().map(|()| file));
        self.pending.clear();
        if let Some(file) =
            appended.as_ref().filter(|_| before / RESERVE_BYTES < self.appended / RESERVE_BYTES)
        {
            reserve_space(file);
        }
        self.file = Some(match appended {
            Some(file) if self.appended <= COMPACT_AFTER_BYTES => file,
            Some(file) => self.rewrite().unwrap_or(file),
            None => self.rewrite()?,
        });
        Ok(())
    }

    fn rewrite(&mut self) -> io::Result<File> {
        let temporary = self.path.with_extension("new");
        let mut file = File::create(&temporary)?;
        let (version, bytes) = self.state.encode()?;
        file.write_all(&bytes)?;
        fs::rename(temporary, &self.path)?;
        reserve_space(&file);
        self.version = version;
        self.appended = 0;
        Ok(file)
    }
}

fn reserve_space(file: &File) {
    if let Ok(found) = file.metadata() {
        let _ = fallocate(file, FallocateFlags::KEEP_SIZE, found.len(), 2 * RESERVE_BYTES as u64);
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{JobId, StartFailure, TaskId};

    use super::*;

    /// Release 0.1 wrote these bytes. They are compiled in, and no test writes to the golden files.
    const GOLDEN: &str = include_str!("../tests/golden/journal-v1.hex");
    const GOLDEN_MEANING: &str = include_str!("../tests/golden/journal-v1.txt");

    fn id(index: u32) -> AttemptId {
        AttemptId { task: TaskId { job: JobId(70_000), group: 1, index }, number: 2 }
    }

    /// Returns every kind of record, and a variety of exit reasons.
    fn history() -> Vec<Record> {
        let failures = [
            StartFailure::ProgramNotFound,
            StartFailure::NotExecutable,
            StartFailure::NoWorkdir,
            StartFailure::Other,
        ];
        let ends = [
            End::Exited(7),
            End::Signalled(9),
            End::TimedOut,
            End::OutOfMemory { peak_mib: 640 },
            End::NodeLost,
        ]
        .into_iter()
        .chain([End::Cancelled, End::Preempted, End::Released])
        .chain(failures.map(End::CouldNotStart));
        let mut records = vec![
            Record::Observed(Revision { epoch: 3, index: 500 }),
            Record::Starting(id(100), Tag(1 << 61)),
            Record::Started(id(100), Process { pid: 4321, started: 987_654 }),
        ];
        records.extend(ends.zip(0..).map(|(end, index)| Record::Ended(id(index), end)));
        records.push(Record::Spent(id(1), Spent { cpu_time_us: 1, run_time_us: 2, peak_memory: 3 }));
        records.push(Record::Forgotten(id(0)));
        records
    }

    fn journal_of(records: Vec<Record>) -> (Journal, tempfile::TempDir) {
        let temp = tempfile::tempdir().unwrap();
        let state = JournalState { boot: "boot".into(), ..JournalState::default() };
        let mut journal = Journal::new(temp.path().join("journal"), state);
        journal.flush().unwrap();
        for record in records {
            journal.record(record);
            journal.flush().unwrap();
        }
        (journal, temp)
    }

    fn golden() -> Vec<u8> {
        hex::decode(GOLDEN.replace('\n', "")).unwrap()
    }

    #[test]
    fn version_1_is_written_and_read_as_it_was_released() {
        let (journal, _temp) = journal_of(history());
        assert_eq!(hex::encode(fs::read(&journal.path).unwrap()), hex::encode(golden()));
        assert_eq!(JournalState::decode(&golden()).unwrap().as_ref(), Some(journal.state()));
        assert_eq!(JournalState::decode(&journal.state.encode().unwrap().1).unwrap(), Some(journal.state));
    }

    #[test]
    fn version_1_means_what_its_readable_file_says() {
        assert_eq!(crc32fast::hash(&golden()), 0x6b0e74b8, "a released golden file never changes");
        let state = JournalState::decode(&golden()).unwrap().unwrap();
        let mut lines = vec![state.boot, format!("{:?}", state.observed)];
        lines.extend(state.attempts.iter().map(|(id, entry)| format!("{id} {entry:?}")));
        lines.extend(state.spent.iter().map(|(id, spent)| format!("{id} {spent:?}")));
        assert_eq!(lines, Vec::from_iter(GOLDEN_MEANING.lines().filter(|line| !line.starts_with('#'))));
    }

    #[test]
    fn a_whole_record_that_cannot_be_decoded_is_an_error() {
        let unknown_variant = 99_u32;
        let mut bytes = golden();
        records::append(&mut bytes, 1, &unknown_variant).unwrap();
        let error = format!("{:#}", JournalState::decode(&bytes).unwrap_err());
        assert!(
            error.contains("record 20 is whole but cannot be decoded") && error.contains("99"),
            "{error}"
        );
    }

    #[test]
    fn zeros_at_the_end_are_a_torn_tail() {
        let padded = [golden(), vec![0; 4096]].concat();
        assert_eq!(JournalState::decode(&padded).unwrap(), JournalState::decode(&golden()).unwrap());
    }

    #[test]
    fn a_file_has_the_lowest_version_that_its_records_need() {
        #[derive(Debug, PartialEq, Serialize, Deserialize)]
        struct Extended(u8, #[serde(with = "allot_model::format::Since::<2>")] u8);

        for (record, expected) in [(Extended(1, 0), 1), (Extended(1, 7), 2)] {
            let written = vec![record];
            let (version, bytes) = records::encode_file(MAGIC, &written).unwrap();
            assert_eq!((version, records::decode_file(MAGIC, &bytes).unwrap()), (expected, Some(written)));
        }
    }

    #[test]
    fn a_torn_or_garbled_tail_loses_only_its_own_record() {
        let mut records = history();
        records.pop();
        let (journal, _temp) = journal_of(records);
        let whole = golden();
        for at in fs::read(&journal.path).unwrap().len()..whole.len() {
            assert_eq!(JournalState::decode(&whole[..at]).unwrap().as_ref(), Some(journal.state()));
            let mut garbled = whole.clone();
            garbled[at] ^= 0x80;
            assert_eq!(JournalState::decode(&garbled).unwrap().as_ref(), Some(journal.state()));
        }
    }

    #[test]
    fn an_unknown_version_is_refused_by_name() {
        let mut bytes = golden();
        bytes[MAGIC.len()] = 9;
        assert!(JournalState::decode(&bytes).unwrap_err().to_string().contains("version 9"));
    }

    #[test]
    fn the_file_stays_bounded_and_true() {
        let (mut journal, _temp) = journal_of(history());
        for index in 1000..100_000 {
            journal.record(Record::Ended(id(index), End::Exited(0)));
            journal.record(Record::Forgotten(id(index)));
            if index % 1000 == 999 {
                journal.flush().unwrap();
                assert!(fs::metadata(&journal.path).unwrap().len() < COMPACT_AFTER_BYTES as u64 + 1024);
            }
        }
        assert_eq!(JournalState::read(&journal.path).unwrap(), Some(journal.state));
    }

    #[test]
    fn records_that_could_not_be_written_are_written_later() {
        let (mut journal, _temp) = journal_of(history());
        let temporary = journal.path.with_extension("new");
        journal.file = Some(File::open(&journal.path).unwrap());
        fs::create_dir(&temporary).unwrap();
        journal.record(Record::Ended(id(100), End::Exited(1)));
        journal.flush().unwrap_err();

        fs::remove_dir(&temporary).unwrap();
        journal.flush().unwrap();
        let state = JournalState::read(&journal.path).unwrap().unwrap();
        assert_eq!(state.attempts[&id(100)], Entry::Ended(End::Exited(1)));
    }
}

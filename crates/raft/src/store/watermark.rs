//! The watermark records, outside sled, how far the log is known to have been flushed.
//!
//! sled treats damage as the end of its file, and silently opens with only what came before it. A server that
//! lost a vote or an acknowledged entry in that way could undo a commit. Comparing the log with the watermark
//! detects the loss.
//!
//! The watermark is written after each sync of the log, so it never claims too much. It is itself synced only
//! after a vote or when it is lowered, so after a loss of power it may claim too little.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use openraft::LogIdOptionExt;

use super::files::{self, Staged};
use super::format::{self, damaged};
use crate::types::{LogId, Vote};

const FILE: &str = "watermark";
/// The file is a length, a record and zeros. It is overwritten in place and fits in one sector, so no write
/// is torn.
const FILE_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FlushedPosition {
    pub vote: Option<Vote>,
    pub last: Option<LogId>,
}

pub struct Watermark {
    file: File,
    written: FlushedPosition,
    /// What the log will contain once it is next synced.
    pub pending: FlushedPosition,
}

impl Watermark {
    pub fn exists(dir: &Path) -> bool {
        dir.join(FILE).exists()
    }

    pub fn open(dir: &Path) -> io::Result<Self> {
        if !Self::exists(dir) {
            files::create_dir(dir)?;
            files::remove_staged(dir)?;
            let mut staged = Staged::create(dir)?;
            staged.file.write_all(&FlushedPosition::default().encode()?)?;
            staged.commit(FILE)?;
        }
        let path = dir.join(FILE);
        let flushed = FlushedPosition::decode(&fs::read(&path)?).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => damaged(format_args!("in its {FILE}, {error}")),
            _ => error,
        })?;
        Ok(Self { file: File::options().write(true).open(path)?, written: flushed, pending: flushed })
    }

    /// Fails if the log, which was found at `log` and is purged up to `purged`, has lost something that had
    /// been flushed.
    pub fn check(&self, log: FlushedPosition, purged: Option<LogId>) -> io::Result<()> {
        let FlushedPosition { vote, last } = self.written;
        // A snapshot from the leader may have replaced entries of a later term than its own.
        if let Some(LogId { index, .. }) = last
            && log.last < last
            && purged.next_index() <= index
        {
            return Err(damaged(format_args!("it has lost entries up to {index}, which had been flushed")));
        }
        let has_lost_vote = log.vote < vote;
        ensure!(!has_lost_vote, damaged("it has lost this server's latest vote"));
        Ok(())
    }

    /// Call this after the log has been synced.
    pub fn advance(&mut self) -> io::Result<()> {
        let has_voted = self.pending.vote != self.written.vote;
        if self.pending != self.written {
            self.write(self.pending)?;
        }
        if has_voted { self.file.sync_data() } else { Ok(()) }
    }

    /// Call this before the entries after `kept` are removed.
    pub fn lower_to(&mut self, kept: Option<LogId>) -> io::Result<()> {
        self.pending.last = self.pending.last.min(kept);
        self.write(FlushedPosition { last: self.written.last.min(kept), ..self.written })?;
        self.file.sync_data()
    }

    fn write(&mut self, flushed: FlushedPosition) -> io::Result<()> {
        self.file.write_all_at(&flushed.encode()?, 0)?;
        self.written = flushed;
        Ok(())
    }
}

impl FlushedPosition {
    pub fn encode(self) -> io::Result<Vec<u8>> {
        let record = format::encode_watermark(self.vote, self.last)?;
        let mut bytes = [&[record.len() as u8], &record[..]].concat();
        bytes.resize(FILE_BYTES, 0);
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let record = bytes.split_first().and_then(|(&length, rest)| rest.get(..length.into()));
        let record =
            record.filter(|_| bytes.len() == FILE_BYTES).ok_or_else(|| damaged("a length is wrong"))?;
        format::decode_watermark(record).map(|(vote, last)| Self { vote, last })
    }
}

//! Writes a task's stream to segment files, and drops its middle once it passes the limit or outgrows the disk.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::{Stream, free_bytes};

/// The files are private, because other tasks can traverse the directory.
const PRIVATE: u32 = 0o600;

/// The first file takes this fraction of the limit, and is never dropped.
const START_FRACTION: u64 = 4;
/// The rest of the limit is split among this many files, so dropping one keeps seven eighths of the limit.
const END_SEGMENTS: u64 = 6;
/// Each failed write starts another file, so bytes alone do not bound their number.
const MAX_SEGMENTS: usize = 16;
/// The disk is measured each time that a stream has grown by this much.
const MEASURED_EVERY: u64 = 256 << 10;
/// A lack of space never shrinks a stream below this, so that an attached reader still gets every byte.
pub const LEAST_ATTACHED_BYTES: u64 = 256 << 10;

/// Returns the bytes that a stream of this length has lost to the limit. It is empty within the limit.
pub fn past_limit(written: u64, limit: u64) -> Range<u64> {
    let start = limit / START_FRACTION;
    start..written.saturating_sub(limit - start).max(start)
}

/// Adds lines to the standard error of an attempt whose writer has finished.
pub fn append_to_stderr(attempt: &Path, lines: &str) -> io::Result<()> {
    let starts = fs::read_dir(attempt)?
        .filter_map(|entry| Stream::Stderr.segment_start(entry.ok()?.file_name().to_str()?));
    let last = Stream::Stderr.segment(attempt, starts.max().unwrap_or(0));
    // The task could reach this directory, so the name may be a link or a pipe.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut file =
        File::options().read(true).append(true).create(true).mode(PRIVATE).custom_flags(flags).open(last)?;
    let mut last_byte = *b"\n";
    file.read_at(&mut last_byte, file.metadata()?.len().saturating_sub(1))?;
    let start = if last_byte == *b"\n" { "" } else { "\n" };
    file.write_all([start, lines].concat().as_bytes())
}

/// Keeps the start and the end of one stream. It makes no file until there is something to keep.
pub struct Writer {
    attempt: PathBuf,
    stream: Stream,
    limit: u64,
    /// How much is kept of the stream's start, and of what follows it. They add up to `limit` on a disk with room.
    start_bytes: u64,
    end_bytes: u64,
    /// The stream's length so far, including dropped bytes.
    written: u64,
    /// The oldest segment is first.
    segments: VecDeque<Segment>,
    /// The last segment's file, for as long as the next byte belongs in it.
    open: Option<File>,
    /// The attached reader's offset. No byte from there on is dropped, even if that exceeds the limit.
    unread_from: Option<u64>,
}

struct Segment {
    start: u64,
    len: u64,
}

impl Writer {
    pub fn new(attempt: PathBuf, stream: Stream, limit: u64) -> Self {
        let start_bytes = limit / START_FRACTION;
        Self {
            attempt,
            stream,
            limit,
            start_bytes,
            end_bytes: limit - start_bytes,
            written: 0,
            segments: VecDeque::new(),
            open: None,
            unread_from: None,
        }
    }

    /// Keeps every byte from `offset` on for a reader. The caller must then stop appending while [`Self::is_full`].
    pub fn keep_from(&mut self, offset: u64) {
        self.unread_from = self.unread_from.max(Some(offset));
    }

    pub fn stop_keeping(&mut self) {
        self.unread_from = None;
    }

    /// Whether the reader should catch up before more is appended. The threshold is half the limit, which leaves
    /// space for the start, for the file that the reader is partway through, and for the append that crosses the
    /// threshold.
    pub fn is_full(&self) -> bool {
        let unread =
            || self.segments.iter().map(|segment| self.unread_bytes(segment)).filter(|bytes| *bytes > 0);
        unread().sum::<u64>() > self.end_bytes / 3 * 2 || unread().count() >= MAX_SEGMENTS
    }

    fn unread_bytes(&self, segment: &Segment) -> u64 {
        self.unread_from.map_or(0, |from| segment.len.saturating_sub(from.saturating_sub(segment.start)))
    }

    /// What cannot be written is lost and leaves a gap in the offsets. The writer remains usable.
    pub fn append(&mut self, data: &[u8]) -> io::Result<()> {
        if self.written % MEASURED_EVERY + data.len() as u64 >= MEASURED_EVERY {
            self.fit_to(free_bytes(&self.attempt));
        }
        self.append_fitted(data)
    }

    pub(super) fn append_fitted(&mut self, data: &[u8]) -> io::Result<()> {
        let for_start = self.start_bytes.saturating_sub(self.written).min(data.len() as u64);
        let (start, rest) = data.split_at(for_start as usize);
        let appended = self.append_all(start);
        let excess = (rest.len() as u64).saturating_sub(self.end_bytes);
        self.skip(excess);
        self.append_all(&rest[excess as usize..]).and(appended)
    }

    /// Lets the stream have only a part of the space that is left. However many tasks flood their streams, the disk
    /// then keeps room for other tasks' starts and logs.
    pub(super) fn fit_to(&mut self, free_bytes: u64) {
        self.start_bytes = self.start_bytes.min(self.written.max(free_bytes / 8));
        let share = self.kept_after_start().saturating_add(free_bytes) / 4 * 3;
        self.end_bytes = (self.limit - self.start_bytes).min(share.max(LEAST_ATTACHED_BYTES));
        if self.segments.back().is_some_and(|last| last.len >= self.capacity(last)) {
            self.open = None;
        }
    }

    fn is_start(&self, segment: &Segment) -> bool {
        segment.start == 0 && self.start_bytes > 0
    }

    fn capacity(&self, segment: &Segment) -> u64 {
        if self.is_start(segment) { self.start_bytes } else { self.end_bytes.div_ceil(END_SEGMENTS) }
    }

    fn kept_after_start(&self) -> u64 {
        self.segments.iter().filter(|segment| !self.is_start(segment)).map(|segment| segment.len).sum()
    }

    fn append_all(&mut self, mut rest: &[u8]) -> io::Result<()> {
        while !rest.is_empty() {
            match self.append_some(rest) {
                Ok(count) => rest = &rest[count..],
                Err(error) => {
                    self.skip(rest.len() as u64);
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn create_segment(&self) -> io::Result<File> {
        let path = self.stream.segment(&self.attempt, self.written);
        File::options().write(true).create_new(true).mode(PRIVATE).open(path)
    }

    /// If the last bytes were lost, leaves an empty file that tells readers how many there were.
    pub fn finish(&mut self) -> io::Result<()> {
        if self.segments.back().map_or(0, |last| last.start + last.len) < self.written {
            self.create_segment()?;
        }
        Ok(())
    }

    fn skip(&mut self, count: u64) {
        if count > 0 {
            self.written += count;
            self.open = None;
        }
    }

    fn append_some(&mut self, data: &[u8]) -> io::Result<usize> {
        let (mut file, mut segment) =
            match self.open.take().and_then(|file| Some((file, self.segments.pop_back()?))) {
                Some(open) => open,
                None => (self.create_segment()?, Segment { start: self.written, len: 0 }),
            };
        let capacity = self.capacity(&segment);
        let wanted = (capacity - segment.len).min(data.len() as u64);
        self.drop_oldest_for(segment.len + wanted);

        let outcome = match file.write(&data[..wanted as usize]) {
            Ok(0) => Err(io::ErrorKind::WriteZero.into()),
            outcome => outcome,
        };
        if let Ok(count) = outcome {
            segment.len += count as u64;
            self.written += count as u64;
            self.open = (segment.len < capacity).then_some(file);
        }
        if segment.len == 0 {
            self.remove(&segment);
        } else {
            self.segments.push_back(segment);
        }
        outcome
    }

    fn drop_oldest_for(&mut self, bytes: u64) {
        let after_start = usize::from(self.segments.front().is_some_and(|first| self.is_start(first)));
        while (self.segments.len() >= MAX_SEGMENTS || self.kept_after_start() + bytes > self.end_bytes)
            && self.segments.get(after_start).is_some_and(|oldest| self.unread_bytes(oldest) == 0)
            && let Some(oldest) = self.segments.remove(after_start)
        {
            self.remove(&oldest);
        }
    }

    fn remove(&self, segment: &Segment) {
        // A file that cannot be removed now is removed later with the attempt's directory.
        let _ = fs::remove_file(self.stream.segment(&self.attempt, segment.start));
    }
}

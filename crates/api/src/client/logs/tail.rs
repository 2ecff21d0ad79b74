//! Buffers what an attempt has printed so far, until its last lines are known.

use bytes::Bytes;

use super::{LogEvent, Stream};

/// A tail first reads back `LEAST_BYTES`, plus `BYTES_PER_LINE` for each line that is asked for.
const LEAST_BYTES: u32 = 128 << 10;
const BYTES_PER_LINE: u32 = 4 << 10;
/// If the lines are longer, it reads again from this many times as far back.
const WIDENING: u32 = 8;

pub(super) struct Tail {
    lines: u32,
    bytes: u32,
    /// The offset at which each buffer starts, once the first answer has come.
    starts: Option<[u64; 2]>,
    buffers: [Vec<u8>; 2],
    /// For each stream, the places in its buffer at which bytes are missing, and how many.
    gaps: [Vec<(usize, u64)>; 2],
}

impl Tail {
    pub fn new(lines: u32) -> Self {
        Self::reading_back(lines, lines.saturating_mul(BYTES_PER_LINE).saturating_add(LEAST_BYTES))
    }

    fn reading_back(lines: u32, bytes: u32) -> Self {
        Self { lines, bytes, starts: None, buffers: Default::default(), gaps: Default::default() }
    }

    /// How far back from the end the next read starts, if it is the first.
    pub fn bytes(&self) -> Option<u32> {
        self.starts.is_none().then_some(self.bytes)
    }

    /// Takes the streams' lengths from an answer, and returns the offsets before which nothing is wanted.
    pub fn starts(&mut self, written: [u64; 2]) -> [u64; 2] {
        *self.starts.get_or_insert(written.map(|written| written.saturating_sub(self.bytes.into())))
    }

    /// Returns the tail with which to start again, if this one has not read back far enough for its lines.
    pub fn widened(&self) -> Option<Self> {
        let starts = self.starts.filter(|_| self.lines > 0 && self.bytes < u32::MAX)?;
        let is_short = |at: usize| {
            let mut lines = self.buffers[at].split_inclusive(|byte| *byte == b'\n');
            starts[at] > 0 && self.gaps[at].is_empty() && lines.nth(self.lines as usize).is_none()
        };
        (is_short(0) || is_short(1))
            .then(|| Self::reading_back(self.lines, self.bytes.saturating_mul(WIDENING)))
    }

    /// Adds `data`, which follows `skipped` bytes that are not kept.
    pub fn add(&mut self, stream: Stream, skipped: u64, data: &[u8]) {
        let buffer = &mut self.buffers[stream as usize];
        if skipped > 0 {
            self.gaps[stream as usize].push((buffer.len(), skipped));
        }
        buffer.extend(data);
    }

    /// Returns the last lines, with the gaps among them.
    pub fn into_events(self) -> Vec<LogEvent> {
        let mut events = Vec::new();
        let streams = [Stream::Stdout, Stream::Stderr].into_iter().zip(self.buffers).zip(self.gaps);
        for ((stream, buffer), gaps) in streams.filter(|_| self.lines > 0) {
            let lines = buffer.split_inclusive(|byte| *byte == b'\n').rev().take(self.lines as usize);
            let first = buffer.len() - lines.map(<[u8]>::len).sum::<usize>();
            let buffer = Bytes::from(buffer);
            let output = |from, to| (from < to).then(|| LogEvent::Output(stream, buffer.slice(from..to)));
            let mut from = first;
            for (at, skipped) in gaps.into_iter().filter(|(at, _)| *at >= first) {
                events.extend(output(from, at));
                events.push(LogEvent::Dropped(stream, skipped));
                from = at;
            }
            events.extend(output(from, buffer.len()));
        }
        events
    }
}

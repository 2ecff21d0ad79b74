//! Buffers what an attempt has printed so far, until its last lines are known.

use bytes::Bytes;

use super::{LogEvent, Stream};

/// A tail reads back `LEAST_BYTES`, plus `BYTES_PER_LINE` for each line that is asked for.
const LEAST_BYTES: u32 = 128 << 10;
const BYTES_PER_LINE: u32 = 4 << 10;

pub(super) struct Tail {
    lines: u32,
    buffers: [Vec<u8>; 2],
    /// For each stream, the places in its buffer at which bytes are missing, and how many.
    gaps: [Vec<(usize, u64)>; 2],
}

impl Tail {
    pub fn new(lines: u32) -> Self {
        Self { lines, buffers: Default::default(), gaps: Default::default() }
    }

    pub fn bytes(&self) -> u32 {
        self.lines.saturating_mul(BYTES_PER_LINE).saturating_add(LEAST_BYTES)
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

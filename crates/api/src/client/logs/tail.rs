//! Buffers what an attempt has printed so far, until its last lines are known.

use super::{LogEvent, Stream};

/// A tail reads back `LEAST_BYTES`, plus `BYTES_PER_LINE` for each line that is asked for.
const LEAST_BYTES: u32 = 128 << 10;
const BYTES_PER_LINE: u32 = 4 << 10;

pub(super) struct Tail {
    lines: u32,
    pub buffers: [Vec<u8>; 2],
}

impl Tail {
    pub fn new(lines: u32) -> Self {
        Self { lines, buffers: Default::default() }
    }

    pub fn bytes(&self) -> u32 {
        self.lines.saturating_mul(BYTES_PER_LINE).saturating_add(LEAST_BYTES)
    }

    pub fn into_events(self) -> impl Iterator<Item = LogEvent> {
        [Stream::Stdout, Stream::Stderr].into_iter().zip(self.buffers).filter_map(
            move |(stream, mut bytes)| {
                let kept: usize = bytes
                    .split_inclusive(|byte| *byte == b'\n')
                    .rev()
                    .take(self.lines as usize)
                    .map(<[u8]>::len)
                    .sum();
                (kept > 0).then(|| LogEvent::Output(stream, bytes.split_off(bytes.len() - kept).into()))
            },
        )
    }
}

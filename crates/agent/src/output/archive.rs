//! Writes the output of a job's ended attempts as one file, in the form that `SavedLogs` describes.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use allot_api::proto::{LogIndex, log_index};
use allot_model::AttemptId;
use prost::Message;

use super::read::{Kept, open_streams};
use crate::directory::Directory;

const COPY_BYTES: u64 = 1 << 20;

/// Of an attempt's two streams. What cannot be read counts as empty here, and is met again by [`archive`].
pub fn kept_lengths(attempt: &Path) -> [u64; 2] {
    open_streams(attempt).map_or([0; 2], |(stdout, stderr)| [stdout.unbroken(), stderr.unbroken()])
}

/// The length to which the longest must be cut for all to fit in `budget`.
pub fn longest_within(mut lengths: Vec<u64>, mut budget: u64) -> u64 {
    lengths.sort_unstable();
    for (length, left) in lengths.iter().zip((1..=lengths.len() as u64).rev()) {
        if *length > budget / left {
            return budget / left;
        }
        budget -= length;
    }
    u64::MAX
}

/// Takes the last `longest` bytes of each stream. The attempts must be in order. Blocks.
pub fn archive(
    directory: &Directory,
    attempts: &[AttemptId],
    longest: u64,
    to: impl Write,
) -> io::Result<()> {
    let mut to = BufWriter::new(to);
    let mut index = LogIndex::default();
    let mut position = 0;
    let mut copy = |kept: Kept| {
        let written = kept.written();
        let length = kept.unbroken().min(longest);
        for offset in (written - length..written).step_by(COPY_BYTES as usize) {
            to.write_all(&kept.read(offset, COPY_BYTES)?.data)?;
        }
        position += length;
        io::Result::Ok(Some(log_index::Stream { position: position - length, length, written }))
    };
    for &id in attempts {
        let AttemptId { task, number } = id;
        let (stdout, stderr) = match open_streams(&directory.attempt(id)) {
            // It has just been cleaned up.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            streams => streams?,
        };
        let stdout = copy(stdout)?;
        let stderr = copy(stderr)?;
        index.attempts.push(log_index::Attempt {
            group: task.group,
            index: task.index,
            number,
            stdout,
            stderr,
        });
    }
    let index = index.encode_to_vec();
    to.write_all(&index)?;
    to.write_all(&(index.len() as u32).to_le_bytes())?;
    to.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_longest_streams_are_cut_to_fit() {
        let longest = |budget| longest_within(vec![100, 0, 10, 50], budget);
        assert_eq!([160, 159, 110, 60, 9, 0].map(longest), [u64::MAX, 99, 50, 25, 3, 0]);
    }
}

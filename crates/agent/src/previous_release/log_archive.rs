//! Writes the output of a job's ended attempts as one file, in the form that `SavedLogs` describes. Only a cluster of
//! version 1 is sent such files.

use std::io::{self, BufWriter, Write};

use allot_api::proto::{LogIndex, log_index};
use allot_model::{AttemptId, TaskId};
use prost::Message;

use crate::directory::Directory;
use crate::output::{Segments, open_streams};

const COPY_BYTES: u64 = 1 << 20;

/// Returns the length to which the longest streams must be truncated for all of them to fit in `budget`.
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

/// Writes the last `max_length` bytes of each stream. The attempts must be sorted. Blocks.
pub fn archive(
    directory: &Directory,
    attempts: &[AttemptId],
    max_length: u64,
    to: impl Write,
) -> io::Result<()> {
    let mut to = BufWriter::new(to);
    let mut entries = Vec::new();
    let mut position = 0;
    let mut copy = |segments: Segments| {
        let written = segments.written();
        let length = segments.contiguous_tail().min(max_length);
        for offset in (written - length..written).step_by(COPY_BYTES as usize) {
            to.write_all(&segments.read(offset, COPY_BYTES)?.data)?;
        }
        position += length;
        io::Result::Ok(Some(log_index::Stream { position: position - length, length, written }))
    };
    for &id in attempts {
        let AttemptId { task: TaskId { group, index, .. }, number } = id;
        let (stdout, stderr) = match open_streams(&directory.attempt(id)) {
            // The cleaner has just removed the attempt.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            streams => streams?,
        };
        let stdout = copy(stdout)?;
        let stderr = copy(stderr)?;
        entries.push(log_index::Attempt { group, index, number, stdout, stderr });
    }
    let index = LogIndex { attempts: entries }.encode_to_vec();
    to.write_all(&index)?;
    to.write_all(&(index.len() as u32).to_le_bytes())?;
    to.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_longest_streams_are_cut_to_fit() {
        let max_length = |budget| longest_within(vec![100, 0, 10, 50], budget);
        assert_eq!([160, 159, 110, 60, 9, 0].map(max_length), [u64::MAX, 99, 50, 25, 3, 0]);
    }
}

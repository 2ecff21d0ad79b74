//! Reads the parts of logs that are not yet in the cluster into blobs, in memory. Every call blocks.

use std::io;
use std::path::Path;

use allot_api::proto;
use allot_model::{AttemptId, limits};

use crate::directory::Directory;
use crate::output::read::{Segments, open_streams};
use crate::output::write::past_limit;

const BLOB_BYTES: u64 = 8 << 20;
/// A part of this size gets a blob of its own, which the cluster can delete when the stream passes its limit.
const LARGE_BYTES: u64 = 1 << 20;
/// Each gap in a stream starts another part.
const PARTS_PER_STREAM: usize = 16;

/// How much of an attempt's log to upload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    /// All that is written, if that fills a blob. A stream that has passed its limit does not count, or a task that
    /// never stops printing would keep the store busy with bytes that are dropped at once.
    IfPiledUp,
    /// All that is written.
    Written,
    /// Each stream up to at least this offset.
    Reach([u64; 2]),
    /// The whole log of an attempt that has ended.
    End,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub id: AttemptId,
    /// The cluster has each stream up to this offset.
    pub saved: [u64; 2],
    pub goal: Goal,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// The offsets once the blobs are stored, and what is then left to do.
    Packed([u64; 2], Option<Goal>),
    /// Other attempts filled the blobs.
    NoRoom,
    Unreadable(String),
}

#[derive(Default)]
pub struct Blob {
    pub data: Vec<u8>,
    pub parts: Vec<proto::LogPart>,
}

/// Returns an attempt's whole log, if it is small enough to travel with the exit.
pub fn inline(attempt: &Path) -> io::Result<Option<proto::InlineLog>> {
    let (stdout, stderr) = open_streams(attempt)?;
    let is_small = stdout.written().saturating_add(stderr.written()) <= limits::INLINE_LOG_BYTES as u64;
    if !is_small || stdout.gap().or(stderr.gap()).is_some() {
        return Ok(None);
    }
    let whole = |stream: &Segments| stream.read(0, stream.written()).map(|output| Vec::from(output.data));
    Ok(Some(proto::InlineLog { stdout: whole(&stdout)?, stderr: whole(&stderr)? }))
}

/// Returns the blobs, which must be stored in order, and one outcome for each request. There is either one blob with
/// the small parts of many attempts, or one for each stream of a single attempt.
pub fn pack(directory: &Directory, requests: &[Request], output_limit: u64) -> (Vec<Blob>, Vec<Outcome>) {
    let mut packer = Packer { output_limit, ..Packer::default() };
    let outcome = |request: &Request| match packer.add(&directory.attempt(request.id), request) {
        Ok(outcome) => outcome,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Outcome::Packed(request.saved, None),
        Err(error) => Outcome::Unreadable(error.to_string()),
    };
    let outcomes = requests.iter().map(outcome).collect();
    packer.blobs.push(packer.blob);
    packer.blobs.retain(|blob| !blob.parts.is_empty());
    (packer.blobs, outcomes)
}

#[derive(Default)]
struct Packer {
    output_limit: u64,
    blobs: Vec<Blob>,
    blob: Blob,
    has_large_part: bool,
}

impl Packer {
    fn add(&mut self, attempt: &Path, &Request { id, mut saved, goal }: &Request) -> io::Result<Outcome> {
        if self.has_large_part
            || self.blob.data.len() as u64 + 2 * LARGE_BYTES > BLOB_BYTES
            || self.blob.parts.len() + 2 * PARTS_PER_STREAM > limits::LOG_PARTS
        {
            return Ok(Outcome::NoRoom);
        }
        let streams = <[Segments; 2]>::from(open_streams(attempt)?);
        let written = streams.each_ref().map(Segments::written);
        let unsaved = [0, 1].map(|at| written[at].saturating_sub(saved[at]));
        let is_piled_up = |at: usize| unsaved[at] >= BLOB_BYTES && written[at] <= self.output_limit;
        if goal == Goal::IfPiledUp && !is_piled_up(0) && !is_piled_up(1) {
            return Ok(Outcome::Packed(saved, None));
        }
        let is_large = unsaved.iter().any(|bytes| *bytes >= LARGE_BYTES);
        if is_large && !self.blob.parts.is_empty() {
            return Ok(Outcome::NoRoom);
        }
        self.has_large_part = is_large;

        let part = proto::LogPart { attempt: Some(id.into()), ..Default::default() };
        for (at, stream) in streams.iter().enumerate().filter(|(at, _)| unsaved[*at] > 0) {
            if is_large {
                self.blobs.push(std::mem::take(&mut self.blob));
            }
            // The node also drops bytes for lack of space, and the cluster must keep its copy of those.
            let (dropped, excess) =
                (stream.gap().unwrap_or(0..0), past_limit(written[at], self.output_limit));
            let gap_start = dropped.start.max(excess.start);
            let gap_end = dropped.end.min(excess.end).max(gap_start);
            let part = proto::LogPart { stderr: at == 1, gap_start, gap_end, ..part };
            saved[at] = self.blob.add(part, stream, saved[at])?;
        }
        let target = match goal {
            Goal::Reach(target) => [0, 1].map(|at| target[at].min(written[at])),
            _ => written,
        };
        if saved.iter().zip(target).any(|(saved, target)| *saved < target) {
            let next = if goal == Goal::End { goal } else { Goal::Reach(target) };
            return Ok(Outcome::Packed(saved, Some(next)));
        }
        if goal == Goal::End {
            match self.blob.parts.last_mut().filter(|last| last.attempt == part.attempt) {
                Some(last) => last.last = true,
                None => self.blob.parts.push(proto::LogPart { offset: written[0], last: true, ..part }),
            }
        }
        Ok(Outcome::Packed(saved, None))
    }
}

impl Blob {
    /// Adds what fits of the stream from `offset` on, in parts like `part`, and returns the offset after them.
    fn add(&mut self, part: proto::LogPart, stream: &Segments, mut offset: u64) -> io::Result<u64> {
        for _ in 0..PARTS_PER_STREAM {
            let position = self.data.len() as u64;
            if offset >= stream.written() || position >= BLOB_BYTES {
                break;
            }
            let output = stream.read(stream.first_wanted(offset, None), BLOB_BYTES - position)?;
            let length = output.data.len() as u64;
            self.data.extend_from_slice(&output.data);
            self.parts.push(proto::LogPart { offset: output.offset, position, length, ..part });
            offset = output.offset + length;
        }
        Ok(offset)
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{JobId, TaskId};

    use super::*;
    use crate::output::{Stream, Writer};

    const MIB: u64 = 1 << 20;

    struct Node(Directory, #[expect(dead_code)] tempfile::TempDir);

    impl Node {
        fn new() -> Self {
            let temp = tempfile::tempdir().unwrap();
            Self(Directory::at(temp.path()).unwrap(), temp)
        }

        fn print(&self, index: u32, limit: u64, lengths: [u64; 2], goal: Goal) -> Request {
            let id = AttemptId { task: TaskId { job: JobId(1), group: 0, index }, number: 1 };
            std::fs::create_dir_all(self.0.attempt(id)).unwrap();
            for (stream, length) in [Stream::Stdout, Stream::Stderr].into_iter().zip(lengths) {
                Writer::new(self.0.attempt(id), stream, limit).append(&vec![b'x'; length as usize]).unwrap();
            }
            Request { id, saved: [0; 2], goal }
        }
    }

    /// The task, whether it is standard error, the offset, the length and `last` of each part of each blob.
    type Summary = Vec<Vec<(u32, bool, u64, u64, bool)>>;

    fn summary(blobs: &[Blob]) -> Summary {
        let part =
            |it: &proto::LogPart| (it.attempt.unwrap().index, it.stderr, it.offset, it.length, it.last);
        blobs.iter().map(|blob| blob.parts.iter().map(part).collect()).collect()
    }

    #[test]
    fn small_parts_share_a_blob_and_large_ones_have_their_own() {
        let node = Node::new();
        let large = node.print(1, u64::MAX, [9 * MIB, 5], Goal::End);
        let requests = [
            node.print(0, u64::MAX, [10, 20], Goal::End),
            large,
            node.print(2, u64::MAX, [30, 0], Goal::Written),
            node.print(3, u64::MAX, [40, 0], Goal::IfPiledUp),
            node.print(4, u64::MAX, [0, 0], Goal::End),
        ];
        let (blobs, outcomes) = pack(&node.0, &requests, u64::MAX);
        let shared = [
            (0, false, 0, 10, false),
            (0, true, 0, 20, true),
            (2, false, 0, 30, false),
            (4, false, 0, 0, true),
        ];
        assert_eq!(summary(&blobs), [shared]);
        assert_eq!(outcomes[1..3], [Outcome::NoRoom, Outcome::Packed([30, 0], None)]);

        let (blobs, outcomes) = pack(&node.0, &requests[1..3], u64::MAX);
        assert_eq!(summary(&blobs), [[(1, false, 0, 8 * MIB, false)], [(1, true, 0, 5, false)]]);
        assert_eq!(outcomes, [Outcome::Packed([8 * MIB, 5], Some(Goal::End)), Outcome::NoRoom]);
        let (blobs, _) = pack(&node.0, &[Request { saved: [8 * MIB, 5], ..large }], u64::MAX);
        assert_eq!(summary(&blobs), [[(1, false, 8 * MIB, MIB, true)]]);
        let (_, outcomes) = pack(&node.0, &[Request { goal: Goal::IfPiledUp, ..large }], u64::MAX);
        assert_eq!(outcomes, [Outcome::Packed([8 * MIB, 5], Some(Goal::Reach([9 * MIB, 5])))]);
    }

    #[test]
    fn a_log_with_a_gap_is_never_inline_and_the_cluster_drops_only_what_is_past_the_limit() {
        let node = Node::new();
        let request = node.print(0, 80, [1000, 0], Goal::End);
        assert_eq!(inline(&node.0.attempt(request.id)).unwrap(), None);
        let (blobs, _) = pack(&node.0, &[request], 80);
        assert_eq!(summary(&blobs), [[(0, false, 0, 20, false), (0, false, 940, 60, true)]]);
        assert!(blobs[0].parts.iter().all(|part| (part.gap_start, part.gap_end) == (20, 940)));
        let (blobs, _) = pack(&node.0, &[request], 1000);
        assert!(blobs[0].parts.iter().all(|part| part.gap_start == part.gap_end));
    }
}

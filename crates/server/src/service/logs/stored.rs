//! Reads logs from the parts that agents have put in the cluster.

use std::ops::Range;

use allot_api::proto::{AttemptOutput, Output, OutputRead};
use allot_model::AttemptId;
use allot_state::{AttemptKey, Job, LogData, LogPart};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};

use crate::error::{Code, Error, Result};
use crate::server::Server;

const BYTES_IN_A_CALL: u64 = 2 << 20;
/// A task that has printed a line a minute for weeks has many small parts, each in another blob.
const PARTS_IN_A_CALL: usize = 1024;
const CONCURRENT_READS: usize = 16;

/// What a call may still read. Later reads get no bytes, so the client asks for them again.
#[derive(Clone, Copy)]
pub struct Budget {
    bytes: u64,
    parts: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self { bytes: BYTES_IN_A_CALL, parts: PARTS_IN_A_CALL }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    /// Only a log that has its end, and of which the store has lost nothing.
    Whole,
    /// Whatever there is. What the store has lost is a gap.
    Any,
}

pub struct StoredLog {
    pub output: AttemptOutput,
    /// Whether the cluster has the log's end. Otherwise `written` is only how far the cluster's copy goes.
    pub has_end: bool,
}

impl Server {
    /// Returns one answer for each read, which is `None` if the cluster does not have what is wanted.
    pub(super) async fn read_stored(
        &self,
        job: &Job,
        reads: &[OutputRead],
        wanted: Wanted,
        budget: &mut Budget,
    ) -> Result<Vec<Option<StoredLog>>> {
        if reads.is_empty() {
            return Ok(Vec::new());
        }
        let mut parts = self.log_parts(job, &reads.iter().map(key).collect()).await?;
        parts.values_mut().for_each(|parts| parts.sort_by_key(|part| part.offset));

        let mut left = *budget;
        let mut fetches = Vec::new();
        let mut plans = Vec::new();
        for read in reads {
            let parts = parts.get(&key(read)).map_or(&[][..], Vec::as_slice);
            let has_end = parts.iter().any(|part| part.last);
            if parts.is_empty() || (wanted == Wanted::Whole && !has_end) {
                plans.push(None);
                continue;
            }
            let streams: [Vec<&LogPart>; 2] =
                [false, true].map(|stderr| parts.iter().filter(|part| part.stderr == stderr).collect());
            let spans = streams.each_ref().map(|parts| {
                Vec::from_iter(parts.iter().map(|part| part.offset..part.offset.saturating_add(part.len())))
            });
            let both = plan_both(&spans, read, &mut left);
            for (plan, parts) in both.iter().zip(&streams) {
                for (at, range) in &plan.ranges {
                    fetches.push(self.read_unless_lost(parts[*at], range.clone()).boxed());
                }
            }
            plans.push(Some((both, has_end)));
        }
        let fetched: Vec<_> = stream::iter(fetches).buffered(CONCURRENT_READS).try_collect().await?;
        *budget = left;

        let mut fetched = fetched.into_iter();
        let mut log = |(plans, has_end): ([Plan; 2], bool)| {
            let pieces =
                plans.each_ref().map(|plan| Vec::from_iter(fetched.by_ref().take(plan.ranges.len())));
            if wanted == Wanted::Whole && pieces.iter().flatten().any(Option::is_none) {
                // The caller may ask for this log again.
                for (_, range) in plans.iter().flat_map(|plan| &plan.ranges) {
                    budget.bytes += range.end - range.start;
                    budget.parts += 1;
                }
                return None;
            }
            let [stdout, stderr] = [0, 1].map(|at| Some(plans[at].output(&pieces[at])));
            Some(StoredLog { output: AttemptOutput { missing: false, stdout, stderr }, has_end })
        };
        Ok(plans.into_iter().map(|plan| plan.and_then(&mut log)).collect())
    }

    /// Returns `None` if the store has lost the bytes.
    async fn read_unless_lost(&self, part: &LogPart, range: Range<u64>) -> Result<Option<Bytes>> {
        match (self.read_log_part(part, range).await, &part.data) {
            (Err(error), LogData::Stored(extent))
                if matches!(error.code, Code::NotFound | Code::DataLoss) =>
            {
                match self.state().blobs().get(extent.digest) {
                    Some(_) => Ok(None),
                    None => Err(Error::unavailable("the log has just been moved to another blob")),
                }
            }
            (read, _) => read.map(Some),
        }
    }
}

pub fn key(read: &OutputRead) -> AttemptKey {
    let AttemptId { task, number } = read.attempt.unwrap_or_default().into();
    AttemptKey { group: task.group, index: task.index, number }
}

/// Which bytes of one stream answer a read.
#[derive(Debug, PartialEq)]
struct Plan {
    offset: u64,
    written: u64,
    /// Consecutive bytes from `offset` on: each part's position among the stream's, and a range within that part.
    ranges: Vec<(usize, Range<u64>)>,
}

impl Plan {
    /// `pieces` has the bytes of each range. Lost ones are skipped at the start, and otherwise end the output.
    fn output(&self, pieces: &[Option<Bytes>]) -> Output {
        let lost = pieces.iter().take_while(|piece| piece.is_none()).count();
        let skipped: u64 = self.ranges[..lost].iter().map(|(_, range)| range.end - range.start).sum();
        let data = Vec::from_iter(pieces[lost..].iter().map_while(|piece| piece.as_deref())).concat();
        Output { offset: self.offset + skipped, data: data.into(), written: self.written }
    }
}

/// Standard error gets at most half of what is left, so that a flood on one stream cannot hide the other.
fn plan_both([stdout, stderr]: &[Vec<Range<u64>>; 2], read: &OutputRead, left: &mut Budget) -> [Plan; 2] {
    let has_stdout = stdout.iter().any(|span| span.end > read.stdout_offset);
    let for_stdout = if has_stdout { left.bytes / 2 } else { 0 };
    left.bytes -= for_stdout;
    let stderr = plan(stderr, read.stderr_offset, read.tail_bytes, left);
    left.bytes += for_stdout;
    [plan(stdout, read.stdout_offset, read.tail_bytes, left), stderr]
}

/// `spans` are the parts' offsets in the stream, sorted by their starts. They may overlap. The plan skips a gap at
/// `offset`, and stops at the next.
fn plan(spans: &[Range<u64>], offset: u64, tail: Option<u32>, left: &mut Budget) -> Plan {
    let written = spans.iter().map(|span| span.end).max().unwrap_or(0);
    let wanted = offset.max(tail.map_or(0, |tail| written.saturating_sub(tail.into())));
    let first = spans.iter().find(|span| !span.is_empty() && span.end > wanted);
    let offset = wanted.max(first.map_or(written, |span| span.start));
    let mut next = offset;
    let mut ranges = Vec::new();
    for (at, span) in spans.iter().enumerate() {
        if span.start > next || left.bytes == 0 || left.parts == 0 {
            break;
        }
        if span.end > next {
            let length = (span.end - next).min(left.bytes);
            ranges.push((at, next - span.start..next - span.start + length));
            next += length;
            left.bytes -= length;
            left.parts -= 1;
        }
    }
    Plan { offset, written, ranges }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_parts_give_each_byte_once_and_a_gap_ends_a_read() {
        let spans = [0..4, 0..10, 6..8, 8..12, 15..15, 20..30, 40..40];
        let read = |offset, tail, bytes| {
            let Plan { offset, written, ranges } =
                plan(&spans, offset, tail, &mut Budget { bytes, parts: 9 });
            assert_eq!(written, 40);
            (offset, ranges)
        };
        assert_eq!(read(2, None, 99), (2, vec![(0, 2..4), (1, 4..10), (3, 2..4)]));
        assert_eq!(read(2, None, 3), (2, vec![(0, 2..4), (1, 4..5)]));
        assert_eq!(read(12, None, 99), (20, vec![(5, 0..10)]));
        assert_eq!(read(0, Some(15), 99), (25, vec![(5, 5..10)]));
        assert_eq!(read(30, None, 99), (40, vec![]));
        assert_eq!(read(u64::MAX, None, 99), (u64::MAX, vec![]));
    }

    #[test]
    fn bytes_that_the_store_has_lost_are_a_gap() {
        let plan = Plan { offset: 5, written: 9, ranges: Vec::from_iter((0..4).map(|at| (at, 0..1))) };
        let output = plan.output(&[None, Some("a".into()), None, Some("b".into())]);
        assert_eq!(output, Output { offset: 6, data: "a".into(), written: 9 });
    }

    #[test]
    fn a_flood_on_one_stream_does_not_hide_the_other() {
        let lengths = |stdout: u64, stderr: u64| {
            let spans = [stdout, stderr].map(|length| Vec::from_iter(std::iter::once(0..length)));
            let plans = plan_both(&spans, &OutputRead::default(), &mut Budget { bytes: 10, parts: 9 });
            plans.map(|plan| plan.ranges.iter().map(|(_, range)| range.end - range.start).sum::<u64>())
        };
        assert_eq!([lengths(99, 99), lengths(99, 2), lengths(0, 99)], [[5, 5], [8, 2], [0, 10]]);
    }
}

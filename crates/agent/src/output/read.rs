//! Serves the servers' requests for output.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use allot_api::proto::{AttemptOutput, Output, OutputRead, OutputReply, OutputRequest};

use super::Stream;
use crate::directory::Directory;

/// This caps any request, since heartbeats share the connection and wait behind a reply that is being sent.
const MAX_REPLY_BYTES: u32 = 2 << 20;
/// A fast writer can remove every listed file before it is opened, so the listing is retried this many times.
const MAX_LISTINGS: usize = 16;

/// Blocks on the disk.
pub fn serve(directory: &Directory, request: &OutputRequest) -> OutputReply {
    let mut budget = u64::from(request.max_bytes.min(MAX_REPLY_BYTES));
    let outputs = request.reads.iter().map(|read| {
        let Some(id) = read.attempt else { return AttemptOutput { missing: true, ..Default::default() } };
        read_attempt(&directory.attempt(id.into()), read, &mut budget).unwrap_or_else(|error| {
            let missing = error.kind() == io::ErrorKind::NotFound;
            if !missing {
                tracing::warn!(attempt = %allot_model::AttemptId::from(id), "cannot read output: {error}");
            }
            // An answer that is not `missing` and has no streams says that the files cannot be read.
            AttemptOutput { missing, stdout: None, stderr: None }
        })
    });
    OutputReply { id: request.id, outputs: outputs.collect(), memory: Vec::new() }
}

fn read_attempt(attempt: &Path, read: &OutputRead, budget: &mut u64) -> io::Result<AttemptOutput> {
    let (stdout, stderr) = open_streams(attempt)?;
    let stdout_from = stdout.first_wanted(read.stdout_offset, read.tail_bytes);
    let stderr_from = stderr.first_wanted(read.stderr_offset, read.tail_bytes);

    // A flood on standard output must not hide the errors.
    let for_stderr = stderr.written().saturating_sub(stderr_from).min(*budget / 2);
    let stdout = stdout.read(stdout_from, *budget - for_stderr)?;
    *budget -= stdout.data.len() as u64;
    let stderr = stderr.read(stderr_from, *budget)?;
    *budget -= stderr.data.len() as u64;
    Ok(AttemptOutput { missing: false, stdout: Some(stdout), stderr: Some(stderr) })
}

/// Returns how many bytes at the end of each stream are present without a gap. An unreadable stream counts as empty.
pub fn kept_lengths(attempt: &Path) -> [u64; 2] {
    open_streams(attempt)
        .map_or([0; 2], |(stdout, stderr)| [stdout.contiguous_tail(), stderr.contiguous_tail()])
}

pub fn open_streams(attempt: &Path) -> io::Result<(Segments, Segments)> {
    for _ in 0..MAX_LISTINGS {
        let names = fs::read_dir(attempt)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let names = names.collect::<io::Result<Vec<_>>>()?;
        let open = |stream| Segments::open(attempt, stream, &names);
        if let (Some(stdout), Some(stderr)) = (open(Stream::Stdout)?, open(Stream::Stderr)?) {
            return Ok((stdout, stderr));
        }
    }
    Err(io::Error::other("it is replaced faster than it can be opened"))
}

/// The open segment files of one stream, oldest first.
pub struct Segments(Vec<Segment>);

struct Segment {
    file: File,
    start: u64,
    end: u64,
}

impl Segments {
    /// Returns `None` if the listing is out of date.
    fn open(attempt: &Path, stream: Stream, names: &[String]) -> io::Result<Option<Self>> {
        let mut starts: Vec<u64> = names.iter().filter_map(|name| stream.segment_start(name)).collect();
        starts.sort_unstable();
        let mut segments = Vec::new();
        // The newest file is opened first, because a file's length is final once it has a successor.
        for start in starts.into_iter().rev() {
            // The task can reach this directory, so a name may be a link or a pipe.
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            match File::options().read(true).custom_flags(flags).open(stream.segment(attempt, start)) {
                Ok(file) => {
                    let end = start.saturating_add(file.metadata()?.len());
                    segments.push(Segment { file, start, end });
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                Err(_) if segments.is_empty() => return Ok(None),
                Err(_) => {}
            }
        }
        segments.reverse();
        Ok(Some(Self(segments)))
    }

    pub fn written(&self) -> u64 {
        self.0.last().map_or(0, |last| last.end)
    }

    pub(super) fn bytes_on_disk(&self) -> u64 {
        self.0.iter().map(|segment| segment.end - segment.start).sum()
    }

    /// Returns how many bytes at the end of the stream are present without a gap.
    pub fn contiguous_tail(&self) -> u64 {
        let join = |start, segment: &Segment| if segment.end == start { segment.start } else { start };
        self.written() - self.0.iter().rev().fold(self.written(), join)
    }

    /// Returns the longest run of bytes that is not kept. Failed writes can leave other gaps.
    pub(super) fn gap(&self) -> Option<Range<u64>> {
        let ends = std::iter::once(0).chain(self.0.iter().map(|segment| segment.end));
        let gaps = ends.zip(&self.0).map(|(end, next)| end..next.start);
        gaps.filter(|gap| !gap.is_empty()).max_by_key(|gap| gap.end - gap.start)
    }

    pub(super) fn first_wanted(&self, offset: u64, tail: Option<u32>) -> u64 {
        let written = self.written();
        let offset = offset.max(tail.map_or(0, |tail| written.saturating_sub(tail.into())));
        let containing = self.0.iter().find(|segment| segment.end > offset);
        offset.max(containing.map_or(written, |segment| segment.start))
    }

    /// Stops at a gap, which the next read skips.
    pub fn read(&self, offset: u64, max_bytes: u64) -> io::Result<Output> {
        let mut data = Vec::new();
        for segment in &self.0 {
            let filled = data.len();
            let next = offset + filled as u64;
            if (segment.start..segment.end).contains(&next) {
                data.resize(filled + (segment.end - next).min(max_bytes - filled as u64) as usize, 0);
                segment.file.read_exact_at(&mut data[filled..], next - segment.start)?;
            }
        }
        Ok(Output { offset, data: data.into(), written: self.written() })
    }
}

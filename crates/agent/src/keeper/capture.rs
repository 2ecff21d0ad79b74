//! Copies one of an attempt's streams from its pipe to the disk.
//!
//! When an attached reader is far behind, the pipe is left unread, so the task blocks as it would on any full pipe.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;

use super::steps::{self, Polled, Waker};
use crate::account::Account;
use crate::output::Writer;

pub struct Capture {
    /// `None` once every writer has closed it.
    pipe: Option<Polled>,
    /// Whether the pipe has been taken out of the poll.
    pub is_blocked: bool,
    pub writer: Writer,
    /// The first error that lost output.
    first_error: Option<io::Error>,
}

impl Capture {
    pub fn new(writer: Writer) -> Self {
        Self { pipe: None, is_blocked: false, writer, first_error: None }
    }

    /// Returns the end of the pipe that the task writes to.
    pub fn open_pipe(&mut self, waker: &Waker, account: Option<&Account>) -> io::Result<OwnedFd> {
        let (read_end, write_end) = steps::pipe(account)?;
        self.pipe = Some(waker.reader(read_end)?);
        Ok(write_end)
    }

    pub fn append(&mut self, bytes: &[u8]) {
        if let Err(error) = self.writer.append(bytes) {
            self.first_error.get_or_insert(error);
        }
    }

    /// Whether some process may still write to the pipe.
    pub fn is_open(&self) -> bool {
        self.pipe.is_some()
    }

    /// Takes the pipe out of the poll while the reader is far behind, and puts it back after.
    pub fn apply_backpressure(&mut self) {
        let Some(pipe) = self.pipe.as_mut().filter(|_| self.is_blocked != self.writer.is_full()) else {
            return;
        };
        self.is_blocked ^= pipe.set_polled(self.is_blocked).is_ok();
    }

    /// Copies at most one buffer, so that a task that never stops printing cannot starve the others.
    pub fn pump(&mut self, buffer: &mut [u8]) -> usize {
        let Some(pipe) = &self.pipe else { return 0 };
        match rustix::io::read(pipe, &mut *buffer) {
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Ok(0) | Err(_) => {
                self.pipe = None;
                0
            }
            Ok(count) => {
                self.append(&buffer[..count]);
                count
            }
        }
    }

    /// Saves what is in the pipe now, and then `last_line`. This does not wait for the pipe to close, since the task
    /// may have passed its end to an unrelated process.
    pub fn finish(mut self, buffer: &mut [u8], last_line: Option<String>) -> io::Result<()> {
        let mut waiting =
            self.pipe.as_ref().and_then(|pipe| rustix::io::ioctl_fionread(pipe).ok()).unwrap_or(0);
        while waiting > 0
            && let moved @ 1.. = self.pump(buffer)
        {
            waiting = waiting.saturating_sub(moved as u64);
        }
        let appended = last_line.map_or(Ok(()), |line| self.writer.append(line.as_bytes()));
        let finished = self.writer.finish().and(appended);
        self.first_error.map_or(finished, Err)
    }
}

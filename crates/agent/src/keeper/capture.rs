//! Copies one of an attempt's streams from its pipe to the disk.
//!
//! When an attached reader is far behind, the pipe is left unread, so the task blocks as it would on any full pipe.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::event::epoll;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::output::Writer;

/// The end of a pipe that the keeper reads.
struct Pipe {
    fd: OwnedFd,
    poll: Rc<OwnedFd>,
    token: u64,
}

impl Pipe {
    fn set_polled(&self, is_polled: bool) -> rustix::io::Result<()> {
        if is_polled {
            epoll::add(&*self.poll, &self.fd, epoll::EventData::new_u64(self.token), epoll::EventFlags::IN)
        } else {
            epoll::delete(&*self.poll, &self.fd)
        }
    }
}

/// A child that is still starting has a copy of the descriptor. Closing ours would leave the pipe in the poll, which
/// would report it again and again.
impl Drop for Pipe {
    fn drop(&mut self) {
        let _ = self.set_polled(false);
    }
}

pub struct Capture {
    /// `None` once every writer has closed it.
    pipe: Option<Pipe>,
    /// Whether the pipe has been taken out of the poll.
    pub is_blocked: bool,
    pub writer: Writer,
    /// The first error that lost output.
    first_error: Option<io::Error>,
}

impl Capture {
    /// Also returns the end of the pipe that the task writes to. The poll reports `token` when there is output.
    pub fn open(writer: Writer, poll: Rc<OwnedFd>, token: u64) -> io::Result<(Self, OwnedFd)> {
        let (read_end, write_end) = pipe_with(PipeFlags::CLOEXEC)?;
        fcntl_setfl(&read_end, OFlags::NONBLOCK)?;
        let pipe = Pipe { fd: read_end, poll, token };
        pipe.set_polled(true)?;
        Ok((Self { pipe: Some(pipe), is_blocked: false, writer, first_error: None }, write_end))
    }

    /// Whether some process may still write to the pipe.
    pub fn is_open(&self) -> bool {
        self.pipe.is_some()
    }

    /// Takes the pipe out of the poll while the reader is far behind, and puts it back after.
    pub fn apply_backpressure(&mut self) {
        let Some(pipe) = self.pipe.as_ref().filter(|_| self.is_blocked != self.writer.is_full()) else {
            return;
        };
        self.is_blocked ^= pipe.set_polled(self.is_blocked).is_ok();
    }

    /// Copies at most one buffer, so that a task that never stops printing cannot starve the others.
    pub fn pump(&mut self, buffer: &mut [u8]) -> usize {
        let Some(pipe) = &self.pipe else { return 0 };
        match rustix::io::read(&pipe.fd, &mut *buffer) {
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Ok(0) | Err(_) => {
                self.pipe = None;
                0
            }
            Ok(count) => {
                if let Err(error) = self.writer.append(&buffer[..count]) {
                    self.first_error.get_or_insert(error);
                }
                count
            }
        }
    }

    /// Saves what is in the pipe now, and then `last_line`. This does not wait for the pipe to close, since the task
    /// may have passed its end to an unrelated process.
    pub fn finish(mut self, buffer: &mut [u8], last_line: Option<String>) -> io::Result<()> {
        let mut waiting =
            self.pipe.as_ref().and_then(|pipe| rustix::io::ioctl_fionread(&pipe.fd).ok()).unwrap_or(0);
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

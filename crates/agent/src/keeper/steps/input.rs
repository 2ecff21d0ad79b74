//! Passes a client's bytes to a step, and counts those that the step has read.

use std::os::fd::OwnedFd;
use std::time::Duration;

use allot_api::proto::StepInputState;
use bytes::{Buf, BytesMut};
use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};

use super::polled::Polled;

/// Ctrl-D, with which a terminal ends its input.
const END_OF_TRANSMISSION: u8 = 4;
/// A pipe reports no partial read, so it is measured at intervals. They double while nothing is read.
const FIRST_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub enum Kind {
    /// This is the keeper's copy of the end that the process reads. It shows what is still unread, also after the
    /// other end has been closed.
    Pipe(OwnedFd),
    Terminal,
    Socket,
    #[default]
    Closed,
}

/// The default is an input that takes nothing.
#[derive(Default)]
pub struct Input {
    kind: Kind,
    sink: Option<Polled>,
    buffer: BytesMut,
    received: u64,
    written: u64,
    consumed: u64,
    has_end: bool,
    is_within_line: bool,
    interval: Duration,
    /// A socket reports a reset only once, and a read that follows such a write sees an orderly end.
    pub was_reset: bool,
    /// Whether the client has shown that it knows of some consumption.
    pub is_reported: bool,
}

impl Input {
    pub fn new(kind: Kind, sink: Polled) -> Self {
        Self { kind, sink: Some(sink), ..Self::default() }
    }

    pub fn state(&self) -> StepInputState {
        let closed = matches!(self.kind, Kind::Closed) || (self.has_end && self.consumed == self.received);
        StepInputState { received: self.received, consumed: self.consumed, closed }
    }

    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// Takes at most `room` of the bytes that are new. `offset` must not be past the bytes received.
    pub fn append(&mut self, offset: u64, data: &[u8], is_last: bool, room: usize) {
        let known = usize::try_from(self.received.saturating_sub(offset)).unwrap_or(usize::MAX);
        let Some(new) = data.get(known..).filter(|_| self.sink.is_some() && !self.has_end) else { return };
        let taken = &new[..new.len().min(room)];
        self.buffer.extend_from_slice(taken);
        self.received += taken.len() as u64;
        self.is_within_line = taken.last().map_or(self.is_within_line, |last| *last != b'\n');
        self.has_end = is_last && taken.len() == new.len();
        if self.has_end && matches!(self.kind, Kind::Terminal) {
            // Within a line, the first one only passes that line on.
            self.buffer.extend_from_slice(&[END_OF_TRANSMISSION; 2][..1 + usize::from(self.is_within_line)]);
        }
        self.interval = Duration::ZERO;
    }

    /// Writes what the process has room for, and measures what it has read.
    pub fn pump(&mut self) {
        if let Some(sink) = &mut self.sink {
            let outcome = match self.kind {
                _ if self.buffer.is_empty() => Ok(0),
                Kind::Socket => rustix::net::send(&*sink, &self.buffer, SendFlags::NOSIGNAL),
                _ => rustix::io::write(&*sink, &self.buffer),
            };
            match outcome {
                Ok(count) => {
                    self.buffer.advance(count);
                    self.written += count as u64;
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(error) => {
                    self.was_reset = error != Errno::PIPE;
                    return self.close();
                }
            }
            let _ = sink.set_polled(!self.buffer.is_empty());
            if self.has_end && self.buffer.is_empty() {
                if matches!(self.kind, Kind::Socket) {
                    // The input is complete, so closing the socket need no longer reset the connection.
                    let _ = rustix::net::sockopt::set_socket_linger(&*sink, None);
                    let _ = rustix::net::shutdown(&*sink, Shutdown::Write);
                }
                self.sink = None;
            }
        }
        self.measure();
    }

    pub fn measure(&mut self) {
        let unread = match &self.kind {
            Kind::Pipe(pipe) => rustix::io::ioctl_fionread(pipe).unwrap_or(u64::MAX),
            Kind::Terminal | Kind::Socket => 0,
            Kind::Closed => return,
        };
        let consumed = self.written.saturating_sub(unread).min(self.received);
        if consumed > self.consumed {
            self.consumed = consumed;
            self.interval = Duration::ZERO;
        }
    }

    /// Returns when to measure again, if the process may read without waking the keeper.
    pub fn next_interval(&mut self) -> Option<Duration> {
        self.interval = (self.interval * 2).clamp(FIRST_INTERVAL, LONGEST_INTERVAL);
        (matches!(self.kind, Kind::Pipe(_)) && self.consumed < self.written).then_some(self.interval)
    }

    /// Whether the process has read from its pipe, and the client may not have heard of that.
    pub fn has_unreported_use(&mut self) -> bool {
        self.measure();
        matches!(self.kind, Kind::Pipe(_)) && self.consumed > 0 && !self.is_reported && !self.has_end
    }

    /// Returns the pipe, if the process has read all that there is and the input has not ended.
    pub fn exhausted_pipe(&self) -> Option<&OwnedFd> {
        match &self.kind {
            Kind::Pipe(pipe) if !self.has_end && self.consumed == self.received => Some(pipe),
            _ => None,
        }
    }

    pub fn close(&mut self) {
        self.measure();
        self.kind = Kind::Closed;
        self.sink = None;
        self.buffer = BytesMut::new();
    }

    pub fn shrink(&mut self) {
        if self.buffer.is_empty() {
            self.buffer = BytesMut::new();
        }
    }
}

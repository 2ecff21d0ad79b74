//! Keeps one of a step's streams until the client has acknowledged it. While the buffer is full, the step blocks.

use allot_api::proto;
use bytes::{Buf, Bytes, BytesMut};
use rustix::io::Errno;

use super::polled::Polled;

/// A terminal holds more than it admits to, but never this much.
const TERMINAL_BYTES: u64 = 128 << 10;

/// The default is a stream that has ended.
#[derive(Default)]
pub struct Output {
    source: Option<Polled>,
    buffer: BytesMut,
    /// The offset of the buffer's first byte.
    start: u64,
    /// The most that is still read, once the stream is sealed.
    remaining: Option<u64>,
    pub is_blocked: bool,
    /// Whether the stream ended with an error, as a connection that is reset does.
    pub has_failed: bool,
}

impl Output {
    pub fn new(source: Polled) -> Self {
        Self { source: Some(source), ..Self::default() }
    }

    pub fn source(&self) -> Option<&Polled> {
        self.source.as_ref()
    }

    pub fn is_open(&self) -> bool {
        self.source.is_some()
    }

    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// Reads until the buffer has `capacity` bytes, and returns the new ones. Unless the stream is sealed it reads only
    /// once, so that a step that never stops printing cannot starve the others.
    pub fn pump(&mut self, scratch: &mut [u8], capacity: usize) -> &[u8] {
        let before = self.buffer.len();
        while let Some(source) = &self.source
            && let room @ 1.. = capacity.saturating_sub(self.buffer.len()).min(scratch.len())
        {
            match rustix::io::read(source, &mut scratch[..room]) {
                Ok(count @ 1..) => {
                    self.buffer.extend_from_slice(&scratch[..count]);
                    self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(count as u64));
                }
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) if self.remaining.is_none() => {}
                ended => {
                    self.has_failed = ended.is_err();
                    self.source = None;
                }
            }
            match self.remaining {
                None => break,
                Some(0) => self.source = None,
                Some(_) => {}
            }
        }
        self.is_blocked = self.is_open() && self.buffer.len() >= capacity;
        if let Some(source) = &mut self.source {
            let _ = source.set_polled(!self.is_blocked);
        }
        &self.buffer[before..]
    }

    /// Ends the stream after what has been written by now, although some process may still hold its other end.
    pub fn seal(&mut self) {
        if let Some(source) = self.source.as_ref().filter(|_| self.remaining.is_none()) {
            self.remaining = Some(rustix::io::ioctl_fionread(source).unwrap_or(0).max(TERMINAL_BYTES));
        }
    }

    pub fn close(&mut self) {
        self.source = None;
        self.is_blocked = false;
    }

    pub fn append(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Drops the bytes before `offset`.
    pub fn acknowledge(&mut self, offset: u64) {
        let count = offset.saturating_sub(self.start).min(self.buffer.len() as u64);
        self.buffer.advance(count as usize);
        self.start += count;
    }

    /// Returns the first bytes that have not been acknowledged.
    pub fn peek(&self, max_bytes: usize) -> proto::Output {
        proto::Output {
            offset: self.start,
            data: Bytes::copy_from_slice(&self.buffer[..self.buffer.len().min(max_bytes)]),
            written: self.start + self.buffer.len() as u64,
        }
    }

    pub fn shrink(&mut self) {
        if self.buffer.is_empty() {
            self.buffer = BytesMut::new();
        }
    }
}

//! The keeper's end of its connection to an agent. It never blocks on the agent.

use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use allot_model::format::LATEST;
use bytes::{Buf, BytesMut};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use crate::protocol::{Codec, KeeperEvent, KeeperRequest};

/// An agent that is this many bytes behind is disconnected. It gets the whole state when it reconnects.
const MAX_BACKLOG: usize = 4 << 20;
/// Requests are read in chunks this small, so that a burst of starts does not delay exits for long.
const READ_BYTES: usize = 8 << 10;
/// The rest of a request that is larger than that, such as a step's input, is read in these.
const BULK_READ_BYTES: usize = 256 << 10;
/// Steps' output is sent only while less than this waits, so that it delays no exit for long.
const OUTPUT_BACKLOG: usize = 512 << 10;

pub struct Connection {
    stream: UnixStream,
    token: EventData,
    codec: Codec,
    chunk: Vec<u8>,
    incoming: BytesMut,
    outgoing: BytesMut,
    awaiting_writable: bool,
}

impl Connection {
    pub fn new(stream: UnixStream, poll: BorrowedFd, token: u64) -> io::Result<Self> {
        let peer = rustix::net::sockopt::socket_peercred(&stream)?.uid;
        if peer != rustix::process::geteuid() && !peer.is_root() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        stream.set_nonblocking(true)?;
        let token = EventData::new_u64(token);
        epoll::add(poll, &stream, token, EventFlags::IN)?;
        let mut codec = Codec::new(LATEST);
        let mut outgoing = BytesMut::new();
        // In every release, the first message is the keeper's version.
        codec.put(&mut outgoing, &LATEST)?;
        let chunk = vec![0; BULK_READ_BYTES];
        Ok(Self {
            stream,
            token,
            codec,
            chunk,
            incoming: BytesMut::new(),
            outgoing,
            awaiting_writable: false,
        })
    }

    pub fn receive(&mut self) -> io::Result<Vec<KeeperRequest>> {
        let wanted = if self.incoming.len() < READ_BYTES { READ_BYTES } else { BULK_READ_BYTES };
        match rustix::io::read(&self.stream, &mut self.chunk[..wanted]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => self.incoming.extend_from_slice(&self.chunk[..count]),
            Err(Errno::AGAIN) => {}
            Err(error) => return Err(error.into()),
        }
        std::iter::from_fn(|| self.codec.take(&mut self.incoming).transpose()).collect()
    }

    pub fn room_for_output(&self) -> usize {
        OUTPUT_BACKLOG.saturating_sub(self.outgoing.len())
    }

    /// Queues these events, and sends as much of the queue as the socket accepts.
    pub fn send(&mut self, events: &[KeeperEvent], poll: BorrowedFd) -> io::Result<()> {
        events.iter().try_for_each(|event| self.codec.put(&mut self.outgoing, event))?;
        while !self.outgoing.is_empty() {
            match self.stream.write(&self.outgoing) {
                Ok(count) => self.outgoing.advance(count),
                Err(error) if self.outgoing.len() > MAX_BACKLOG => return Err(error),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        if self.awaiting_writable == self.outgoing.is_empty() {
            self.awaiting_writable = !self.awaiting_writable;
            let writable = if self.awaiting_writable { EventFlags::OUT } else { EventFlags::empty() };
            epoll::modify(poll, &self.stream, self.token, EventFlags::IN | writable)?;
        }
        Ok(())
    }
}

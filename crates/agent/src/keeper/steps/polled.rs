//! A descriptor that is in the keeper's poll only while the keeper wants to use it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use rustix::event::epoll::{self, EventData, EventFlags};

/// The poll, and the token that it reports for a group of descriptors.
#[derive(Clone)]
pub struct Waker {
    pub poll: Rc<OwnedFd>,
    pub token: u64,
}

pub struct Polled {
    fd: OwnedFd,
    waker: Waker,
    events: EventFlags,
    is_polled: bool,
}

impl Waker {
    /// This makes the descriptor non-blocking, and adds it to the poll.
    pub fn reader(&self, fd: OwnedFd) -> io::Result<Polled> {
        let mut polled = self.wrap(fd, EventFlags::IN)?;
        polled.set_polled(true)?;
        Ok(polled)
    }

    /// This makes the descriptor non-blocking.
    pub fn writer(&self, fd: OwnedFd) -> io::Result<Polled> {
        self.wrap(fd, EventFlags::OUT)
    }

    fn wrap(&self, fd: OwnedFd, events: EventFlags) -> io::Result<Polled> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Polled { fd, waker: self.clone(), events, is_polled: false })
    }
}

impl Polled {
    pub fn set_polled(&mut self, is_polled: bool) -> io::Result<()> {
        let Waker { poll, token } = &self.waker;
        match (self.is_polled, is_polled) {
            (false, true) => epoll::add(&**poll, &self.fd, EventData::new_u64(*token), self.events)?,
            (true, false) => epoll::delete(&**poll, &self.fd)?,
            _ => {}
        }
        self.is_polled = is_polled;
        Ok(())
    }
}

impl AsFd for Polled {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A child that is still starting has a copy of the descriptor. Closing ours would leave it in the poll, which would
/// report it again and again.
impl Drop for Polled {
    fn drop(&mut self) {
        let _ = self.set_polled(false);
    }
}

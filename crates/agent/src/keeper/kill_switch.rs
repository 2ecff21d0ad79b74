//! Has the kernel kill the process group of an attempt that runs under a lease, if the keeper dies.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

/// From `<asm-generic/fcntl.h>`; the libc crate lacks it.
const F_SETSIG: libc::c_int = 10;

/// The two ends of one socket. When either is closed, the other sends SIGKILL to the process group.
pub struct KillSwitch([UnixStream; 2]);

impl KillSwitch {
    pub fn new() -> io::Result<Self> {
        UnixStream::pair().map(|ends| Self(ends.into()))
    }

    /// The kernel keeps a reference to the group itself, so a later group with the same number is safe.
    #[allow(unsafe_code)]
    pub fn arm(&self, group: i32) -> io::Result<()> {
        for end in &self.0 {
            for (command, argument) in
                [(libc::F_SETOWN, -group), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)]
            {
                // SAFETY: the descriptor is open, and each of these commands takes one integer.
                nix::errno::Errno::result(unsafe { libc::fcntl(end.as_raw_fd(), command, argument) })?;
            }
        }
        Ok(())
    }

    /// Closes the switch without killing anything.
    pub fn disarm(self) {
        for end in &self.0 {
            let _ = rustix::fs::fcntl_setfl(end, rustix::fs::OFlags::empty());
        }
    }
}

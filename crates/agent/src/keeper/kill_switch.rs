//! What the kernel does for a keeper that cannot keep a lease itself. It kills a keeper that is frozen or hung,
//! and when a keeper dies, it kills the process groups of the attempts that ran under a lease.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{mem, ptr};

/// From `<asm-generic/fcntl.h>`; the libc crate lacks it.
const F_SETSIG: libc::c_int = 10;

/// Two ends of one socket. Whichever is closed first, the other signals the group that it is tied to.
pub struct KillSwitch([UnixStream; 2]);

impl KillSwitch {
    pub fn new() -> io::Result<Self> {
        UnixStream::pair().map(|ends| Self(ends.into()))
    }

    /// The kernel holds on to the group itself, so a later one with the same number is safe.
    #[allow(unsafe_code)]
    pub fn tie(&self, group: i32) -> io::Result<()> {
        for end in &self.0 {
            for (command, argument) in
                [(libc::F_SETOWN, -group), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)]
            {
                // SAFETY: the descriptor is open, and each of these commands takes one integer.
                check(unsafe { libc::fcntl(end.as_raw_fd(), command, argument) })?;
            }
        }
        Ok(())
    }
}

/// A timer that sends this process SIGKILL. It lasts as long as the process, and no child inherits it.
pub struct Watchdog(libc::timer_t);

#[allow(unsafe_code)]
impl Watchdog {
    /// It stands still while the machine is suspended, so that on waking the keeper has its turn first.
    pub fn new() -> io::Result<Self> {
        let mut timer = ptr::null_mut();
        // SAFETY: zeroes are a valid `sigevent`, and both pointers outlive the call.
        unsafe {
            let mut event: libc::sigevent = mem::zeroed();
            event.sigev_notify = libc::SIGEV_SIGNAL;
            event.sigev_signo = libc::SIGKILL;
            check(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer))?;
        }
        Ok(Self(timer))
    }

    /// Zero turns it off.
    pub fn set(&self, after: Duration) -> io::Result<()> {
        // SAFETY: zeroes are a valid `itimerspec`, the timer exists, and the old setting is not asked for.
        unsafe {
            let mut setting: libc::itimerspec = mem::zeroed();
            setting.it_value.tv_sec = after.as_secs().min(i32::MAX as u64) as _;
            setting.it_value.tv_nsec = after.subsec_nanos() as _;
            check(libc::timer_settime(self.0, 0, &setting, ptr::null_mut()))
        }
    }
}

fn check(outcome: libc::c_int) -> io::Result<()> {
    if outcome == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

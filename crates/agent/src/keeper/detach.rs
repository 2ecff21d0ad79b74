//! Detaches the keeper so that it can outlive its agent, and handles its signals.

use std::io::{self, Read};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::FdFlags;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGURG, SIGXFSZ};

pub fn detach() -> io::Result<()> {
    // This fails only for a process group's leader, as when the keeper is started by hand from a shell.
    let _ = rustix::process::setsid();
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    // Our allocator turns huge pages off for the whole process, and tasks would inherit that.
    let _ = rustix::thread::disable_transparent_huge_pages(false);
    close_inherited()
}

/// Closes the descriptors that the agent inherited, which the keeper and every task would otherwise keep open.
#[allow(unsafe_code)]
fn close_inherited() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let Some(fd @ 3..) = entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()) else {
            continue;
        };
        // SAFETY: it is open, as it was just listed and no other thread runs. Rust opens everything with
        // CLOEXEC, so one without came through `exec` and has no owner in this process.
        unsafe {
            if !rustix::io::fcntl_getfd(BorrowedFd::borrow_raw(fd))?.contains(FdFlags::CLOEXEC) {
                rustix::io::close(fd);
            }
        }
    }
    Ok(())
}

pub struct Signals {
    /// This becomes readable when a child has died, or when the keeper has been asked to exit.
    pub wakeups: UnixStream,
    terminated: Arc<AtomicBool>,
}

impl Signals {
    pub fn install() -> io::Result<Self> {
        let (wakeups, waker) = UnixStream::pair()?;
        wakeups.set_nonblocking(true)?;
        let terminated = Arc::new(AtomicBool::new(false));
        // systemd stops the keeper's scope with SIGURG, which its tasks ignore.
        for signal in [SIGTERM, SIGINT, SIGURG] {
            signal_hook::flag::register(signal, terminated.clone())?;
        }
        // SIGHUP and SIGXFSZ are caught only so that they do not kill the keeper.
        for signal in [SIGCHLD, SIGTERM, SIGINT, SIGURG, SIGHUP, SIGXFSZ] {
            signal_hook::low_level::pipe::register(signal, waker.try_clone()?)?;
        }
        // The signal mask is inherited, and a keeper that blocks SIGCHLD would never see an exit.
        super::exec::set_signal_mask(0);
        Ok(Self { wakeups, terminated })
    }

    pub fn acknowledge(&mut self) {
        // Any bytes that remain wake the keeper again.
        let _ = self.wakeups.read(&mut [0; 512]);
    }

    pub fn take_termination(&self) -> bool {
        self.terminated.swap(false, Ordering::SeqCst)
    }
}

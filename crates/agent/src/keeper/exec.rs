//! Creates a process as `posix_spawn` does, with two steps that it lacks: entering cgroups and changing accounts. A
//! fork would cost several times more.

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, mem, ptr};

use libc::{SIG_SETMASK, SYS_rt_sigaction, SYS_rt_sigprocmask, syscall};
use rustix::io::Errno;
use rustix::process::{
    Gid, Pid, Resource, Rlimit, Uid, WaitOptions, fchdir, getrlimit, setrlimit, setsid, waitpid,
};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

const STACK_BYTES: usize = 64 << 10;
/// The size of the kernel's signal set, which also covers the signals that the C library reserves.
const SIGNAL_SET_BYTES: usize = 8;

pub struct Program<'a> {
    pub path: &'a CStr,
    pub arguments: &'a [CString],
    pub env: &'a [CString],
    pub workdir: BorrowedFd<'a>,
    /// Standard input, output and error. None of these descriptors may be below 3.
    pub streams: [BorrowedFd<'a>; 3],
    pub cgroups: &'a [File],
    /// Each limit is set only if the hard limit allows it.
    pub soft_limits: [(Resource, Option<u64>); 2],
    pub account: Option<(Uid, Gid, Vec<Gid>)>,
}

pub enum Error {
    /// The failure came before `exec`, so the program is not to blame.
    Setup(&'static str, io::Error),
    Exec(io::Error),
}

/// What the child shares with its parent.
struct Child<'a> {
    program: &'a Program<'a>,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    failure: Option<Error>,
}

impl Program<'_> {
    /// Returns the pid of a process that leads a new session and has passed `exec`.
    #[expect(unsafe_code)]
    pub fn start(&self) -> Result<i32, Error> {
        let pointers =
            |strings: &[CString]| strings.iter().map(|it| it.as_ptr()).chain([ptr::null()]).collect();
        let mut child =
            Child { program: self, argv: pointers(self.arguments), envp: pointers(self.env), failure: None };
        let mut stack = Box::<[u128]>::new_uninit_slice(STACK_BYTES / size_of::<u128>());
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // The child shares this process's memory, so none of this process's signal handlers may run in it.
        let mask = set_signal_mask(u64::MAX);
        // SAFETY: this thread sleeps until the child has called `exec` or exited, so the child has `child` and `stack`
        // to itself while both live. It neither allocates nor locks nor unwinds.
        let pid =
            unsafe { libc::clone(run, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut child).cast()) };
        let clone_error = io::Error::last_os_error();
        set_signal_mask(mask);
        match (Pid::from_raw(pid.max(0)), child.failure) {
            (None, _) => Err(Error::Setup("cannot start a process", clone_error)),
            (Some(_), None) => Ok(pid),
            (child, Some(failure)) => {
                let _ = rustix::io::retry_on_intr(|| waitpid(child, WaitOptions::empty()));
                Err(failure)
            }
        }
    }
}

#[expect(unsafe_code)]
extern "C" fn run(child: *mut c_void) -> c_int {
    // SAFETY: it is the `Child` that `start` passed, which nothing else touches meanwhile.
    let child = unsafe { &mut *child.cast::<Child>() };
    child.failure = child.exec().err();
    127
}

impl Child<'_> {
    #[expect(unsafe_code)]
    fn exec(&self) -> Result<Infallible, Error> {
        let Self { program, argv, envp, .. } = self;
        let failed = |what| move |error: Errno| Error::Setup(what, error.into());
        for cgroup in program.cgroups {
            rustix::io::write(cgroup, b"0").map_err(failed("cannot enter the task's cgroup"))?;
        }
        setsid().map_err(failed("cannot start a session"))?;
        for (stream, number) in program.streams.iter().zip(0..) {
            // SAFETY: the child's table of descriptors is a copy, in which nothing owns these three.
            if unsafe { libc::dup2(stream.as_raw_fd(), number) } < 0 {
                return Err(Error::Setup("cannot connect the task's output", io::Error::last_os_error()));
            }
        }
        for (resource, current) in program.soft_limits {
            let _ = setrlimit(resource, Rlimit { current, ..getrlimit(resource) });
        }
        fchdir(program.workdir).map_err(|error| Error::Exec(error.into()))?;
        reset_signals();
        if let Some((uid, gid, groups)) = &program.account {
            set_thread_groups(groups)
                .and_then(|()| set_thread_res_gid(*gid, *gid, *gid))
                .and_then(|()| set_thread_res_uid(*uid, *uid, *uid))
                .map_err(failed("cannot change to the task's account"))?;
        }
        set_signal_mask(0);
        // SAFETY: every string and both arrays are terminated.
        unsafe { libc::execve(program.path.as_ptr(), argv.as_ptr(), envp.as_ptr()) };
        Err(Error::Exec(io::Error::last_os_error()))
    }
}

/// Sets this thread's signal mask, and returns the previous mask.
#[expect(unsafe_code)]
pub fn set_signal_mask(mask: u64) -> u64 {
    let mut before = 0u64;
    // SAFETY: both point to sets of the size that is given.
    unsafe { syscall(SYS_rt_sigprocmask, SIG_SETMASK, &raw const mask, &raw mut before, SIGNAL_SET_BYTES) };
    before
}

/// Restores every signal's default action, since an ignored signal would stay ignored after `exec`.
#[expect(unsafe_code)]
fn reset_signals() {
    // SAFETY: all zeros are the default action, in the C library's layout and in the kernel's smaller one.
    unsafe {
        let default: libc::sigaction = mem::zeroed();
        for signal in 1..=8 * SIGNAL_SET_BYTES {
            syscall(SYS_rt_sigaction, signal, &raw const default, ptr::null::<c_void>(), SIGNAL_SET_BYTES);
        }
    }
}

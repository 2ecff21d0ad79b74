//! Creates a process without waiting for it.
//!
//! The child shares the keeper's memory until `exec`, as with `posix_spawn`, since a fork would cost several times
//! more. Unlike with `posix_spawn`, the keeper runs on meanwhile. Only the child touches the paths that a job names,
//! so a mount that hangs blocks only that child.
//!
//! A step is forked all the same. It enters a cgroup that may be running out of memory, and the kernel would kill the
//! keeper along with a child that shared its memory.

use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::rc::Rc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, mem, ptr};

use rustix::fs::{FileType, Mode, stat, statfs};
use rustix::io::{Errno, FdFlags, Result, fcntl_setfd};
use rustix::process::{
    Gid, Pid, Resource, Rlimit, Signal, Uid, chdir, fchdir, getrlimit, ioctl_tiocsctty, kill_process,
    setrlimit, setsid, umask,
};
use rustix::thread::{
    CpuSet, LinkNameSpaceType, move_into_link_name_space, sched_setaffinity, set_thread_groups,
    set_thread_res_gid, set_thread_res_uid,
};

use super::isolation::{Mount, enter_new_namespace};
use super::progress::{Progress, Shared};
use super::syscall::{SPARES_ERRNO, syscall};
use crate::account::RESERVED_UMASK;

/// The descriptor of the PMI socket. Scripts use those below 10 as they please.
pub const PMI_FD: usize = 20;
const STACK_BYTES: usize = 64 << 10;
/// The size of the kernel's signal set, which also covers the signals that the C library reserves.
const SIGNAL_SET_BYTES: usize = 8;

/// The descriptors must be open until [`Self::start`] returns, and none may be below 3.
pub struct Program {
    pub path: Lookup,
    pub arguments: Vec<CString>,
    pub env: Vec<CString>,
    /// This is entered with the keeper's rights.
    pub base: Option<Base>,
    /// This is entered next, with the task's rights.
    pub workdir: Option<CString>,
    /// Standard input, output and error.
    pub streams: [RawFd; 3],
    /// Whether standard input becomes the controlling terminal.
    pub is_terminal: bool,
    pub pmi: Option<RawFd>,
    pub cgroups: Vec<RawFd>,
    pub cpus: Option<CpuSet>,
    /// Whether the child gets a copy of the keeper's memory.
    pub is_forked: bool,
    /// Each limit is set only if the hard limit allows it.
    pub soft_limits: [(Resource, Option<u64>); 2],
    pub account: Option<(Uid, Gid, Vec<Gid>)>,
    pub has_reserved_account: bool,
    /// If there are any, the process gets a mount namespace of its own.
    pub mounts: Vec<Mount>,
}

/// A relative path is relative to the working directory.
pub enum Lookup {
    Exact(CString),
    /// Like a shell, the child takes the first executable file among these, or else the first file.
    Search(Vec<CString>),
}

pub enum Base {
    Directory(RawFd),
    /// A mount namespace, and the absolute path of a directory in it.
    Namespace(RawFd, CString),
}

/// What the child does, in order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Cgroups,
    Session,
    Descriptors,
    Mounts,
    Account,
    Workdir,
    Search,
    Exec,
}

/// What the child shares with its parent.
struct Child {
    program: Program,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    /// The kernel sets this to zero when the child stops using this memory, at `exec` or at its exit.
    is_here: AtomicI32,
    progress: Shared,
}

/// A child that may not have passed `exec` yet.
pub struct Starting {
    pub pid: i32,
    child: Rc<Child>,
    stack: Vec<u128>,
}

impl Program {
    /// The process will lead a new session.
    #[expect(unsafe_code)]
    pub fn start(self) -> io::Result<Starting> {
        let pointers =
            |strings: &[CString]| strings.iter().map(|it| it.as_ptr()).chain([ptr::null()]).collect();
        let child = Rc::new(Child {
            argv: pointers(&self.arguments),
            envp: pointers(&self.env),
            is_here: AtomicI32::new((!self.is_forked).into()),
            progress: if self.is_forked { Shared::mapped()? } else { Shared::Inline(Progress::default()) },
            program: self,
        });
        let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>());
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        let sharing = libc::CLONE_VM | if SPARES_ERRNO { 0 } else { libc::CLONE_VFORK };
        let flags = libc::SIGCHLD | if child.program.is_forked { 0 } else { sharing };
        // The child shares this process's memory, so none of this process's signal handlers may run in it.
        let mask = set_signal_mask(u64::MAX);
        // SAFETY: `Starting` frees `child` and `stack` only once the child has left them. The child writes only to
        // its stack and to atomics. It neither allocates nor locks nor unwinds, and uses no thread-local variable.
        let pid = unsafe { libc::clone(run, top.cast(), flags, Rc::as_ptr(&child).cast_mut().cast()) };
        let error = io::Error::last_os_error();
        set_signal_mask(mask);
        if child.program.is_forked {
            stack = Vec::new();
        }
        if pid < 0 { Err(error) } else { Ok(Starting { pid, child, stack }) }
    }
}

impl Starting {
    /// Whether the child shares the keeper's memory, and has neither passed `exec` nor exited.
    pub fn is_pending(&self) -> bool {
        self.child.is_here.load(SeqCst) != 0
    }

    pub fn stage(&self) -> Stage {
        use Stage::{Account, Cgroups, Descriptors, Exec, Mounts, Search, Session, Workdir};
        [Cgroups, Session, Descriptors, Mounts, Account, Workdir, Search, Exec]
            [self.child.progress.stage.load(SeqCst)]
    }

    /// Why the child gave up at its [`Self::stage`], if it has.
    pub fn error(&self) -> Option<io::Error> {
        Some(self.child.progress.errno.load(SeqCst))
            .filter(|errno| *errno != 0)
            .map(io::Error::from_raw_os_error)
    }

    pub fn program_exists(&self) -> bool {
        self.child.progress.program_exists.load(SeqCst)
    }

    /// Kills the child unless it has passed `exec`. Returns whether it did, in which case the program never runs,
    /// however long the child takes to die. The child must not have been reaped.
    pub fn withdraw(&self) -> bool {
        let Some(pid) = Pid::from_raw(self.pid).filter(|_| self.is_pending()) else { return false };
        // With SIGSTOP pending, a child that passes `exec` after the next check still runs no instruction.
        let is_withdrawn = kill_process(pid, Signal::STOP).is_ok() && self.is_pending();
        let _ = kill_process(pid, if is_withdrawn { Signal::KILL } else { Signal::CONT });
        is_withdrawn
    }

    /// Call this when the child has been reaped, since it may have died before it asked the kernel to say so.
    pub fn reaped(&self) {
        self.child.is_here.store(0, SeqCst);
    }
}

impl Drop for Starting {
    fn drop(&mut self) {
        if self.is_pending() {
            mem::forget((self.child.clone(), mem::take(&mut self.stack)));
        }
    }
}

#[expect(unsafe_code)]
extern "C" fn run(child: *mut c_void) -> c_int {
    // SAFETY: it is the `Child` that `start` passed, which lives until this process has left it.
    let child = unsafe { &*child.cast::<Child>() };
    let Err(error) = child.exec();
    child.progress.errno.store(error.raw_os_error(), SeqCst);
    127
}

impl Child {
    fn begin(&self, stage: Stage) {
        self.progress.stage.store(stage as usize, SeqCst);
    }

    #[expect(unsafe_code)]
    fn exec(&self) -> Result<Infallible> {
        let Self { program, argv, envp, .. } = self;
        // SAFETY: the descriptors were open at the clone, which copied the table.
        let borrow = |fd: RawFd| unsafe { BorrowedFd::borrow_raw(fd) };
        // SAFETY: the word lives until the kernel has cleared it.
        unsafe { syscall(libc::SYS_set_tid_address, [self.is_here.as_ptr() as usize, 0, 0, 0]) }?;
        for cgroup in &program.cgroups {
            rustix::io::write(borrow(*cgroup), b"0")?;
        }
        self.begin(Stage::Session);
        setsid()?;
        for (resource, current) in program.soft_limits {
            let _ = setrlimit(resource, Rlimit { current, ..getrlimit(resource) });
        }
        // This fails only if all of the CPUs have gone offline, and the task is then better off with any.
        let _ = program.cpus.as_ref().map(|cpus| sched_setaffinity(None, cpus));

        self.begin(Stage::Descriptors);
        for (number, stream) in program.streams.into_iter().enumerate() {
            // SAFETY: the child's table of descriptors is a copy, in which nothing owns these three.
            unsafe { syscall(libc::SYS_dup3, [stream as usize, number, 0, 0]) }?;
        }
        if program.is_terminal {
            ioctl_tiocsctty(borrow(0))?;
        }
        match &program.base {
            Some(Base::Directory(directory)) => fchdir(borrow(*directory))?,
            Some(Base::Namespace(namespace, path)) => {
                move_into_link_name_space(borrow(*namespace), Some(LinkNameSpaceType::Mount))?;
                chdir(path.as_c_str())?;
            }
            None => {}
        }
        match program.pmi {
            Some(socket) if socket as usize == PMI_FD => fcntl_setfd(borrow(socket), FdFlags::empty())?,
            // SAFETY: the child has finished with whatever had that number.
            Some(socket) => unsafe { syscall(libc::SYS_dup3, [socket as usize, PMI_FD, 0, 0]) }?,
            None => {}
        }
        // A child that hangs must not hold the keeper's lock, or other tasks' pipes and kill switches. It has its tag
        // by now, so the next keeper can find it. Before Linux 5.9 this fails, and they are closed at `exec`.
        // SAFETY: the child uses none of these descriptors again.
        let close = |first, last| _ = unsafe { syscall(libc::SYS_close_range, [first, last, 0, 0]) };
        if program.pmi.is_some() {
            close(3, PMI_FD - 1);
        }
        close(if program.pmi.is_some() { PMI_FD + 1 } else { 3 }, u32::MAX as usize);
        reset_signals();

        // This follows `fchdir`, so that the working directory moves to the new namespace too.
        self.begin(Stage::Mounts);
        if !program.mounts.is_empty() {
            enter_new_namespace()?;
            program.mounts.iter().try_for_each(Mount::apply)?;
        }

        self.begin(Stage::Account);
        if program.has_reserved_account {
            umask(Mode::from_raw_mode(RESERVED_UMASK));
            // Otherwise all users' tasks would share the keeper's session keyring. A container may forbid keyrings.
            // SAFETY: a null name asks for a new keyring.
            let _ =
                unsafe { syscall(libc::SYS_keyctl, [libc::KEYCTL_JOIN_SESSION_KEYRING as usize, 0, 0, 0]) };
        }
        if let Some((uid, gid, groups)) = &program.account {
            set_thread_groups(groups)?;
            set_thread_res_gid(*gid, *gid, *gid)?;
            set_thread_res_uid(*uid, *uid, *uid)?;
        }
        self.begin(Stage::Workdir);
        if let Some(path) = &program.workdir {
            chdir(path.as_c_str())?;
            // The kernel may have answered from its cache. This call reaches the server of a network file system, so
            // a hung mount shows now, while the task can still go to another node.
            let _ = statfs(c".");
        }
        self.begin(Stage::Search);
        let path = program.path.find().ok_or(Errno::NOENT)?;

        self.begin(Stage::Exec);
        set_signal_mask(0);
        let arguments = [path.as_ptr() as usize, argv.as_ptr() as usize, envp.as_ptr() as usize, 0];
        // SAFETY: every string and both arrays are terminated.
        let failed = unsafe { syscall(libc::SYS_execve, arguments) };
        self.progress.program_exists.store(mode_of_file(path).is_some(), SeqCst);
        Err(failed.err().unwrap_or(Errno::NOEXEC))
    }
}

impl Lookup {
    fn find(&self) -> Option<&CString> {
        match self {
            Self::Exact(path) => Some(path),
            Self::Search(paths) => [0o111, !0].into_iter().find_map(|bits: u32| {
                paths.iter().find(|path| mode_of_file(path).is_some_and(|mode| mode & bits != 0))
            }),
        }
    }
}

fn mode_of_file(path: &std::ffi::CStr) -> Option<u32> {
    let mode = stat(path).ok()?.st_mode;
    FileType::from_raw_mode(mode).is_file().then_some(mode)
}

/// Sets this thread's signal mask, and returns the previous mask.
#[expect(unsafe_code)]
pub fn set_signal_mask(mask: u64) -> u64 {
    let mut before = 0u64;
    let sets = [&raw const mask as usize, &raw mut before as usize];
    let arguments = [libc::SIG_SETMASK as usize, sets[0], sets[1], SIGNAL_SET_BYTES];
    // SAFETY: both point to sets of the size that is given.
    let _ = unsafe { syscall(libc::SYS_rt_sigprocmask, arguments) };
    before
}

/// Restores every signal's default action, since an ignored signal would stay ignored after `exec`.
#[expect(unsafe_code)]
fn reset_signals() {
    // SAFETY: all zeros are the default action, in the C library's layout and in the kernel's smaller one.
    unsafe {
        let default: libc::sigaction = mem::zeroed();
        for signal in 1..=8 * SIGNAL_SET_BYTES {
            let _ =
                syscall(libc::SYS_rt_sigaction, [signal, &raw const default as usize, 0, SIGNAL_SET_BYTES]);
        }
    }
}

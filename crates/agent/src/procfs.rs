//! The machine's processes, as `/proc` shows them.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

pub fn boot_id() -> anyhow::Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    Ok(fs::read_to_string(PATH).with_context(|| format!("cannot read {PATH}"))?.trim().to_owned())
}

/// An open directory. Paths through its descriptor are short, and need no permission on the directory's ancestors.
pub struct OpenDir(fs::File);

impl OpenDir {
    pub fn open(path: &Path) -> io::Result<Self> {
        fs::File::open(path).map(Self)
    }

    /// The path is valid for as long as `self` exists.
    pub fn join(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}

/// Identifies one process, and never a later process that reuses its pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    /// The start time, in clock ticks since boot.
    pub started: u64,
}

impl Process {
    pub fn is_running(self) -> bool {
        Status::of(self.pid).is_some_and(|now| now.process == self && now.running)
    }

    /// Does nothing if the process is gone.
    pub fn signal(self, signal: Signal) -> io::Result<()> {
        let Some(pid) = Pid::from_raw(self.pid) else { return Ok(()) };
        // The pidfd is opened before the check, so that the signal goes to the process that was checked.
        let handle = pidfd_open(pid, PidfdFlags::empty());
        let sent = match handle {
            _ if !self.is_running() => Ok(()),
            Ok(handle) => pidfd_send_signal(handle, signal),
            // Old kernels and some sandboxes have no pidfds.
            Err(_) => kill_process(pid, signal),
        };
        match sent {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub process: Process,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// False for a zombie.
    pub running: bool,
    /// Whether the process has a CPU, or waits only for one.
    pub is_runnable: bool,
    /// Whether a signal or a debugger has stopped the process.
    pub is_stopped: bool,
    /// Whether the process is in an uninterruptible wait, as for a disk or a mount.
    pub awaits_io: bool,
}

impl Status {
    pub fn of(pid: i32) -> Option<Self> {
        Self::parse(pid, &fs::read(format!("/proc/{pid}/stat")).ok()?)
    }

    fn parse(pid: i32, stat: &[u8]) -> Option<Self> {
        // The process's name, before the last parenthesis, may contain any bytes.
        let rest = stat.rsplit(|byte| *byte == b')').next()?;
        let fields: Vec<&str> = str::from_utf8(rest).ok()?.split_ascii_whitespace().take(20).collect();
        let [state, parent, group, session, .., threads, _, started] = <[&str; 20]>::try_from(fields).ok()?;
        Some(Self {
            process: Process { pid, started: started.parse().ok()? },
            parent: parent.parse().ok()?,
            group: group.parse().ok()?,
            session: session.parse().ok()?,
            // A process whose first thread has exited reads as a zombie while its others run.
            running: !matches!(state, "Z" | "X") || threads.parse::<u32>().ok()? > 1,
            is_runnable: state == "R",
            is_stopped: matches!(state, "T" | "t"),
            awaits_io: state == "D",
        })
    }
}

/// A snapshot of every process. It is expensive, so it is not taken for an attempt that leaves no process behind.
#[derive(Default)]
pub struct ProcessTable {
    by_pid: HashMap<i32, Status>,
    children: HashMap<i32, Vec<i32>>,
}

impl ProcessTable {
    pub fn read() -> io::Result<Self> {
        let mut table = Self::default();
        for entry in fs::read_dir("/proc")? {
            let pid = entry?.file_name().to_str().and_then(|name| name.parse().ok());
            if let Some(status) = pid.and_then(Status::of) {
                table.children.entry(status.parent).or_default().push(status.process.pid);
                table.by_pid.insert(status.process.pid, status);
            }
        }
        Ok(table)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Status> {
        self.by_pid.values()
    }

    pub fn process(&self, pid: i32) -> Option<Process> {
        self.by_pid.get(&pid).map(|status| status.process)
    }

    pub fn has(&self, process: Process) -> bool {
        self.process(process.pid) == Some(process)
    }

    /// Returns the roots and all their descendants.
    pub fn with_descendants(&self, roots: impl IntoIterator<Item = i32>) -> Vec<Status> {
        let mut found = Vec::new();
        let mut visited = HashSet::new();
        let mut pending: Vec<Status> =
            roots.into_iter().filter_map(|pid| self.by_pid.get(&pid).copied()).collect();
        while let Some(status) = pending.pop() {
            if visited.insert(status.process.pid) {
                let children = self.children.get(&status.process.pid).into_iter().flatten();
                // A child that is older than its parent was the child of an earlier process with the same pid.
                let children = children.filter_map(|pid| self.by_pid.get(pid));
                pending.extend(children.filter(|child| child.process.started >= status.process.started));
                found.push(status);
            }
        }
        found
    }
}

/// Lists the children of this process's first thread, including zombies. Orphans are among them, since the kernel
/// gives those to the first thread.
pub fn own_children() -> io::Result<Vec<i32>> {
    let own = rustix::process::getpid().as_raw_pid();
    match fs::read_to_string(format!("/proc/self/task/{own}/children")) {
        Ok(list) => Ok(list.split_ascii_whitespace().filter_map(|pid| pid.parse().ok()).collect()),
        // The kernel was built without these lists.
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Ok(ProcessTable::read()?.children.remove(&own).unwrap_or_default())
        }
        Err(error) => Err(error),
    }
}

/// Whether a process's standard input is a pipe.
pub fn reads_a_pipe(pid: i32) -> bool {
    is_pipe(&format!("/proc/{pid}/fd/0"))
}

/// Whether a process's standard input is a pipe that has no writer left.
pub fn input_has_ended(pid: i32) -> bool {
    let open = |path: &str, flags: OFlags| rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty());
    // The process may replace its input at any time, and opening anything but a pipe could block.
    let Ok(input) = open(&format!("/proc/{pid}/fd/0"), OFlags::PATH) else { return false };
    let path = format!("/proc/self/fd/{}", input.as_raw_fd());
    is_pipe(&path)
        && open(&path, OFlags::RDONLY | OFlags::NONBLOCK).is_ok_and(|pipe| {
            let mut polled = [PollFd::new(&pipe, PollFlags::IN)];
            poll(&mut polled, Some(&Timespec::default())).is_ok()
                && polled[0].revents().contains(PollFlags::HUP)
        })
}

fn is_pipe(descriptor: &str) -> bool {
    fs::read_link(descriptor).is_ok_and(|target| target.to_string_lossy().starts_with("pipe:"))
}

/// Whether a thread of the process is blocked in a read of this pipe.
pub fn waits_to_read(pid: i32, pipe: impl AsFd) -> bool {
    let Ok(inode) = rustix::fs::fstat(pipe).map(|found| found.st_ino) else { return false };
    let target_of_read = |thread: fs::DirEntry| {
        let call = fs::read_to_string(thread.path().join("syscall")).ok()?;
        let mut words = call.split(' ');
        let number = words.next()?.parse().ok()?;
        let fd = u32::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
        let is_read = [libc::SYS_read, libc::SYS_readv, libc::SYS_splice].contains(&number);
        is_read.then(|| inode_behind(Path::new(&format!("/proc/{pid}/fd/{fd}")), "pipe"))?
    };
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(target_of_read).any(|target| target == inode)
}

/// Returns the inodes of the sockets that a process has open.
pub fn sockets(pid: i32) -> impl Iterator<Item = u64> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.filter_map(|descriptor| inode_behind(&descriptor.path(), "socket"))
}

/// This reads only the link, since following it could block on a network file system.
fn inode_behind(descriptor: &Path, kind: &str) -> Option<u64> {
    let target = fs::read_link(descriptor).ok()?;
    target.to_str()?.strip_prefix(kind)?.strip_prefix(":[")?.strip_suffix(']')?.parse().ok()
}

pub fn ignores(pid: i32, signal: Signal) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:\t")?, 16).ok());
    mask.is_some_and(|mask| mask & (1 << (signal.as_raw() - 1)) != 0)
}

pub fn resident_bytes(pid: i32) -> Option<u64> {
    let statm = fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
    let pages: u64 = statm.split_ascii_whitespace().nth(1)?.parse().ok()?;
    Some(pages.saturating_mul(rustix::param::page_size() as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_other_fields() {
        let stat = b"7 (a) Z 1 \xff) S 3 5 6 0 -1 4194304 1 0 0 0 0 0 0 0 20 0 1 0 9876 100 10";
        let process = Process { pid: 7, started: 9876 };
        let expected = Status {
            process,
            parent: 3,
            group: 5,
            session: 6,
            running: true,
            is_runnable: false,
            is_stopped: false,
            awaits_io: false,
        };
        assert_eq!(Status::parse(7, stat), Some(expected));
    }

    #[test]
    fn a_reused_pid_is_not_signalled() {
        use std::os::unix::process::ExitStatusExt;

        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let present = Status::of(child.id() as i32).unwrap().process;
        Process { started: present.started - 1, ..present }.signal(Signal::KILL).unwrap();
        present.signal(Signal::TERM).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    }
}

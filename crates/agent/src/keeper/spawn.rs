//! Starts an attempt's first process.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::fchown;
use std::path::Path;

use allot_model::StartFailure;
use rustix::fs::{Mode, OFlags, open};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::exec::{Lookup, Program, Starting, Step, Workdir};
use super::isolation::Mount;
use crate::account::Account;
use crate::protocol::{Inputs, ProcessSpec};
use crate::tag::Tag;

/// Each stream needs a pipe and a file, and a lease needs the two ends of a kill switch.
const FILES_PER_ATTEMPT: u64 = 6;
const OWN_FILES: u64 = 32;

/// Why an attempt did not start, with one line for its standard error.
pub struct StartError {
    pub kind: StartFailure,
    pub explanation: String,
}

impl StartError {
    pub fn node(what: &str, error: impl std::fmt::Display) -> Self {
        Self { kind: StartFailure::NodeFault, explanation: format!("{what}: {error}") }
    }

    pub fn disk(error: io::Error) -> Self {
        Self::node("cannot write to the agent's directory", error)
    }
}

/// Whether any other spawn would have failed too. A task must not be able to make the node look faulty.
pub fn is_resource_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE))
}

pub struct Spawner {
    /// The limit that the keeper was started with, which tasks get. Many programs break under a higher limit.
    open_files: Option<u64>,
    pub max_attempts: u32,
}

impl Spawner {
    /// Raises the keeper's own limit on open files, since it needs descriptors for each attempt.
    pub fn new() -> Self {
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        let raised = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let max_attempts = raised.saturating_sub(OWN_FILES) / FILES_PER_ATTEMPT;
        Self { open_files: limit.current, max_attempts: max_attempts.try_into().unwrap_or(u32::MAX) }
    }

    /// Refuses an attempt that could leave the keeper without the descriptors to look after the others.
    pub fn admit(&self, running: usize) -> Result<(), StartError> {
        if running < self.max_attempts as usize {
            return Ok(());
        }
        Err(StartError::node("too many tasks", format!("the agent's limit on open files allows {running}")))
    }

    /// Creates the process that will lead the attempt's session. It starts in `own_dir` unless the spec names another
    /// place.
    pub fn spawn(
        &self,
        spec: &ProcessSpec,
        own_dir: &Path,
        tag: Tag,
        cgroups: &[File],
        mounts: Vec<Mount>,
        [stdout, stderr]: [BorrowedFd; 2],
    ) -> Result<Start, StartError> {
        let name = spec.command.first().map_or("", String::as_str);
        if let Some(Account { uid, gid, .. }) = spec.account {
            // Otherwise the task could not open /dev/stdout.
            let _ = [stdout, stderr].map(|pipe| fchown(pipe, Some(uid), Some(gid)));
        }
        let stdin =
            File::open("/dev/null").map_err(|error| StartError::node("cannot open /dev/null", error))?;
        let own_dir = open(own_dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .map_err(|error| StartError::node("cannot open the task's directory", error))?;
        let text =
            |bytes: &[u8]| CString::new(bytes).map_err(|error| cannot_run(name, StartFailure::Other, &error));
        let arguments = spec.command.iter().map(|argument| text(argument.as_bytes()));
        let env =
            spec.env.iter().map(|(key, value)| text(&[key.as_bytes(), b"=", value.as_bytes()].concat()));
        let search = spec.env.get(OsStr::new("PATH")).map_or(OsStr::new(""), |path| path);
        let candidates = std::env::split_paths(search).map(|dir| text(dir.join(name).as_os_str().as_bytes()));
        let program = Program {
            path: if name.contains('/') {
                Lookup::Exact(text(name.as_bytes())?)
            } else {
                Lookup::Search(candidates.collect::<Result<_, _>>()?)
            },
            arguments: arguments.collect::<Result<_, _>>()?,
            env: env.collect::<Result<_, _>>()?,
            workdir: match &spec.workdir {
                Some(path) => Workdir::Named(text(path.as_bytes())?),
                None => Workdir::Open(own_dir.as_raw_fd()),
            },
            streams: [stdin.as_raw_fd(), stdout.as_raw_fd(), stderr.as_raw_fd()],
            cgroups: cgroups.iter().map(File::as_raw_fd).collect(),
            soft_limits: [(Resource::Nofile, self.open_files), (Resource::Locks, Some(tag.0))],
            account: spec.account.as_ref().map(Account::ids),
            has_reserved_account: spec.has_reserved_account,
            mounts,
        };
        Ok(Start {
            process: program.start().map_err(|error| StartError::node("cannot start a process", error))?,
            program: name.into(),
            workdir: spec.workdir.clone(),
            account: spec.account.as_ref().map(|account| account.name.clone()),
            starts_empty: spec.workdir.is_none() && spec.inputs == Inputs::None,
        })
    }
}

/// A start that is under way, with what it takes to explain a failure.
pub struct Start {
    pub process: Starting,
    program: String,
    workdir: Option<String>,
    account: Option<String>,
    starts_empty: bool,
}

impl Start {
    /// Why the process gave up before `exec`, if it has.
    pub fn failure(&self) -> Option<StartError> {
        let error = self.process.error()?;
        Some(match self.process.step() {
            Step::Cgroups => StartError::node("cannot enter the task's cgroup", error),
            Step::Session => StartError::node("cannot start a session", error),
            Step::Descriptors => StartError::node("cannot give the task its output and its directory", error),
            Step::Mounts => StartError::node("cannot give the task a mount namespace", error),
            Step::Account => StartError::node("cannot change to the task's account", error),
            Step::Workdir => {
                let path = self.workdir.as_deref().unwrap_or_default();
                let who = self.account.as_ref().map(|name| format!(" as {name}")).unwrap_or_default();
                let explanation = format!("cannot enter the working directory {path:?}{who}: {error}");
                StartError { kind: StartFailure::NoWorkdir, explanation }
            }
            Step::Search => {
                cannot_run(&self.program, StartFailure::ProgramNotFound, &"it is not in the task's PATH")
            }
            Step::Exec => self.explain_exec(error),
        })
    }

    /// Names what a start that hangs is waiting for.
    pub fn obstacle(&self) -> String {
        match (self.process.step(), &self.workdir) {
            (Step::Workdir, Some(path)) => format!("the working directory {path:?}"),
            (Step::Search, _) => "a directory in the task's PATH".into(),
            (Step::Exec, _) => format!("the file system of the program {:?}", self.program),
            _ => "the kernel".into(),
        }
    }

    fn explain_exec(&self, error: io::Error) -> StartError {
        use StartFailure::{NotExecutable, Other, ProgramNotFound};
        let (kind, why): (_, &dyn std::fmt::Display) = match error.raw_os_error() {
            Some(libc::ENOENT) if self.process.program_exists() => {
                (NotExecutable, &"its interpreter was not found")
            }
            Some(libc::ENOENT) if self.starts_empty && !self.program.starts_with('/') => (
                ProgramNotFound,
                &"a task starts in a new, empty directory; `--workdir .` starts it in yours",
            ),
            Some(libc::ENOENT | libc::ENOTDIR | libc::ENAMETOOLONG | libc::ELOOP) => {
                (ProgramNotFound, &error)
            }
            Some(libc::ENOEXEC) => (NotExecutable, &"it is no program for this machine, and has no #! line"),
            Some(libc::EACCES | libc::EPERM | libc::EISDIR) => (NotExecutable, &error),
            _ if is_resource_shortage(&error) => return StartError::node("cannot start a process", error),
            _ => (Other, &error),
        };
        cannot_run(&self.program, kind, why)
    }
}

fn cannot_run(name: &str, kind: StartFailure, why: &dyn std::fmt::Display) -> StartError {
    StartError { kind, explanation: format!("cannot run {name:?}: {why}") }
}

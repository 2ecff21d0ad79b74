//! Starts an attempt's first process, and its steps.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use allot_model::StartFailure;
use rustix::fs::{Mode, OFlags, open};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CpuSet;

use super::exec::{Base, Lookup, Program, Stage, Starting};
use super::isolation::Mount;
use crate::account::Account;
use crate::protocol::{Inputs, ProcessSpec};
use crate::tag::Tag;

/// Each stream needs a pipe and a file, and a lease needs the two ends of a kill switch.
const FILES_PER_ATTEMPT: u64 = 6;
/// A step has at most four for its streams, and a kill switch.
const FILES_PER_STEP: u64 = 6;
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

/// What differs between the processes that the keeper starts in one attempt.
pub struct Command<'a> {
    pub arguments: &'a [String],
    pub env: &'a BTreeMap<OsString, OsString>,
    /// A relative path starts at the task's working directory, which is the default.
    pub workdir: Option<&'a str>,
    /// Standard input, output and error.
    pub streams: [BorrowedFd<'a>; 3],
    pub is_terminal: bool,
    pub pmi: Option<BorrowedFd<'a>>,
}

pub enum Place<'a> {
    /// The attempt's first process, which makes these mounts.
    First(Vec<Mount>),
    /// A further process of an attempt that is in the keeper's mount namespace.
    Beside,
    /// A further process in this mount namespace, in which the attempt's own directory has this path.
    Within(BorrowedFd<'a>, PathBuf),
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

    /// How many steps the keeper has descriptors for. They get half of those that running attempts leave.
    pub fn affordable_steps(&self, running: usize) -> usize {
        let spare = u64::from(self.max_attempts).saturating_sub(running as u64) * FILES_PER_ATTEMPT;
        (spare / 2 / FILES_PER_STEP) as usize
    }

    /// Creates a process that leads a new session. It starts in `own_dir` unless the spec or the command names another
    /// place.
    pub fn spawn(
        &self,
        spec: &ProcessSpec,
        command: Command,
        place: Place,
        own_dir: &Path,
        tag: Tag,
        cgroups: &[File],
    ) -> Result<Start, StartError> {
        let name = command.arguments.first().map_or("", String::as_str);
        let is_first = matches!(place, Place::First(_));
        let workdir = match (&spec.workdir, command.workdir) {
            (Some(base), Some(path)) => Some(Path::new(base).join(path).to_string_lossy().into_owned()),
            (base, path) => path.or(base.as_deref()).map(str::to_owned),
        };
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let own_dir = (spec.workdir.is_none().then(|| open(own_dir, flags, Mode::empty())).transpose())
            .map_err(|error| StartError::node("cannot open the task's directory", error))?;
        let text =
            |bytes: &[u8]| CString::new(bytes).map_err(|error| cannot_run(name, StartFailure::Other, &error));
        let arguments = command.arguments.iter().map(|argument| text(argument.as_bytes()));
        let env =
            command.env.iter().map(|(key, value)| text(&[key.as_bytes(), b"=", value.as_bytes()].concat()));
        let search = command.env.get(OsStr::new("PATH")).map_or(OsStr::new(""), |path| path);
        let candidates = std::env::split_paths(search).map(|dir| text(dir.join(name).as_os_str().as_bytes()));
        let program = Program {
            path: if name.contains('/') {
                Lookup::Exact(text(name.as_bytes())?)
            } else {
                Lookup::Search(candidates.collect::<Result<_, _>>()?)
            },
            arguments: arguments.collect::<Result<_, _>>()?,
            env: env.collect::<Result<_, _>>()?,
            base: match &place {
                Place::Within(namespace, path) => {
                    Some(Base::Namespace(namespace.as_raw_fd(), text(path.as_os_str().as_bytes())?))
                }
                _ => own_dir.as_ref().map(|directory| Base::Directory(directory.as_raw_fd())),
            },
            workdir: workdir.as_ref().map(|path| text(path.as_bytes())).transpose()?,
            streams: command.streams.map(|stream| stream.as_raw_fd()),
            is_terminal: command.is_terminal,
            pmi: command.pmi.map(|socket| socket.as_raw_fd()),
            cpus: cpu_set(&spec.extras.held.cpus),
            is_forked: !is_first,
            cgroups: cgroups.iter().map(File::as_raw_fd).collect(),
            soft_limits: [(Resource::Nofile, self.open_files), (Resource::Locks, Some(tag.0))],
            account: spec.account.as_ref().map(Account::ids),
            has_reserved_account: spec.has_reserved_account,
            mounts: if let Place::First(mounts) = place { mounts } else { Vec::new() },
        };
        Ok(Start {
            process: program.start().map_err(|error| StartError::node("cannot start a process", error))?,
            program: name.into(),
            workdir,
            account: spec.account.as_ref().map(|account| account.name.clone()),
            starts_empty: is_first && spec.workdir.is_none() && spec.inputs == Inputs::None,
        })
    }
}

fn cpu_set(cpus: &[u32]) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    cpus.iter().map(|cpu| *cpu as usize).filter(|cpu| *cpu < CpuSet::MAX_CPU).for_each(|cpu| set.set(cpu));
    (!cpus.is_empty()).then_some(set)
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
        Some(match self.process.stage() {
            Stage::Cgroups => StartError::node("cannot enter the task's cgroup", error),
            Stage::Session => StartError::node("cannot start a session", error),
            Stage::Descriptors => {
                StartError::node("cannot give the task its output and its directory", error)
            }
            Stage::Mounts => StartError::node("cannot give the task a mount namespace", error),
            Stage::Account => StartError::node("cannot change to the task's account", error),
            Stage::Workdir => {
                let path = self.workdir.as_deref().unwrap_or_default();
                let who = self.account.as_ref().map(|name| format!(" as {name}")).unwrap_or_default();
                let explanation = format!("cannot enter the working directory {path:?}{who}: {error}");
                StartError { kind: StartFailure::NoWorkdir, explanation }
            }
            Stage::Search => {
                cannot_run(&self.program, StartFailure::ProgramNotFound, &"it is not in the task's PATH")
            }
            Stage::Exec => self.explain_exec(error),
        })
    }

    /// Names what a start that hangs is waiting for.
    pub fn obstacle(&self) -> String {
        match (self.process.stage(), &self.workdir) {
            (Stage::Workdir, Some(path)) => format!("the working directory {path:?}"),
            (Stage::Search, _) => "a directory in the task's PATH".into(),
            (Stage::Exec, _) => format!("the file system of the program {:?}", self.program),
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

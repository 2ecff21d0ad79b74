//! Starts an attempt's first process.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};

use allot_model::StartFailure;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, open, statat};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::exec::{self, Program};
use crate::account::Account;
use crate::protocol::{Inputs, ProcessSpec};
use crate::tag::Tag;

/// Each stream needs a pipe and a file.
const FILES_PER_ATTEMPT: u64 = 4;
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

    /// Returns the pid of a process that leads a new session and has passed `exec`. It starts in `own_dir` unless
    /// the spec names another place.
    pub fn spawn(
        &self,
        spec: &ProcessSpec,
        own_dir: &Path,
        tag: Tag,
        cgroups: &[File],
        [stdout, stderr]: [BorrowedFd; 2],
    ) -> Result<i32, StartError> {
        let name = spec.command.first().map_or("", String::as_str);
        let Resolved { workdir, program, exists } = resolve(spec, name, own_dir)?;
        if let Some(Account { uid, gid, .. }) = spec.account {
            // Otherwise the task could not open /dev/stdout.
            let _ = [stdout, stderr].map(|pipe| fchown(pipe, Some(uid), Some(gid)));
        }
        let stdin =
            File::open("/dev/null").map_err(|error| StartError::node("cannot open /dev/null", error))?;
        let text =
            |bytes: &[u8]| CString::new(bytes).map_err(|error| cannot_run(name, StartFailure::Other, &error));
        let arguments = spec.command.iter().map(|argument| text(argument.as_bytes()));
        let env =
            spec.env.iter().map(|(key, value)| text(&[key.as_bytes(), b"=", value.as_bytes()].concat()));
        let started = Program {
            path: &text(program.as_os_str().as_bytes())?,
            arguments: &arguments.collect::<Result<Vec<_>, _>>()?,
            env: &env.collect::<Result<Vec<_>, _>>()?,
            workdir: workdir.as_fd(),
            streams: [stdin.as_fd(), stdout, stderr],
            cgroups,
            soft_limits: [(Resource::Nofile, self.open_files), (Resource::Locks, Some(tag.0))],
            account: spec.account.as_ref().map(Account::ids),
        }
        .start();
        let starts_empty = spec.workdir.is_none() && spec.inputs == Inputs::None;
        started.map_err(|error| match error {
            exec::Error::Setup(what, error) => StartError::node(what, error),
            exec::Error::Exec(error) => explain(error, name, exists, starts_empty && program.is_relative()),
        })
    }
}

fn cannot_run(name: &str, kind: StartFailure, why: &dyn std::fmt::Display) -> StartError {
    StartError { kind, explanation: format!("cannot run {name:?}: {why}") }
}

fn explain(error: io::Error, name: &str, exists: bool, is_in_empty_dir: bool) -> StartError {
    use StartFailure::{NotExecutable, Other, ProgramNotFound};
    let (kind, why): (_, &dyn std::fmt::Display) = match error.raw_os_error() {
        Some(libc::ENOENT) if exists => (NotExecutable, &"its interpreter was not found"),
        Some(libc::ENOENT) if is_in_empty_dir => {
            (ProgramNotFound, &"a task starts in a new, empty directory; `--workdir .` starts it in yours")
        }
        Some(libc::ENOENT | libc::ENOTDIR | libc::ENAMETOOLONG | libc::ELOOP) => (ProgramNotFound, &error),
        Some(libc::ENOEXEC) => (NotExecutable, &"it is no program for this machine, and has no #! line"),
        Some(libc::EACCES | libc::EPERM | libc::EISDIR) => (NotExecutable, &error),
        _ if is_resource_shortage(&error) => return StartError::node("cannot start a process", error),
        _ => (Other, &error),
    };
    cannot_run(name, kind, why)
}

struct Resolved {
    workdir: OwnedFd,
    /// A relative path is relative to `workdir`.
    program: PathBuf,
    exists: bool,
}

/// Finds the working directory and the program with the task's rights. Only `own_dir` is opened with the keeper's
/// rights.
fn resolve(spec: &ProcessSpec, name: &str, own_dir: &Path) -> Result<Resolved, StartError> {
    // Looking up `.` fails unless the path is a directory that may be entered.
    let enter = |path: &Path| {
        open(path.join("."), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map_err(|error| {
            let who =
                spec.account.as_ref().map(|account| format!(" as {}", account.name)).unwrap_or_default();
            let explanation = format!("cannot enter the working directory {path:?}{who}: {error}");
            StartError { kind: StartFailure::NoWorkdir, explanation }
        })
    };
    let own_dir = enter(own_dir)?;
    let _impersonation = (spec.account.as_ref().map(Account::impersonate).transpose())
        .map_err(|error| StartError::node("cannot act as the task's account", error))?;
    let workdir = spec.workdir.as_ref().map_or(Ok(own_dir), |named| enter(Path::new(named)))?;

    let mode_of = |path: &Path| {
        let mode = statat(&workdir, path, AtFlags::empty()).ok()?.st_mode;
        FileType::from_raw_mode(mode).is_file().then_some(mode)
    };
    // Like a shell, this takes the first executable match, or else the first match.
    let search = spec.env.get(OsStr::new("PATH")).map_or(OsStr::new(""), |path| path);
    let first_with = |bits: u32| {
        let mut candidates = std::env::split_paths(search).map(|directory| directory.join(name));
        candidates.find(|path| mode_of(path).is_some_and(|mode| mode & bits != 0))
    };
    let program =
        if name.contains('/') { Some(name.into()) } else { first_with(0o111).or_else(|| first_with(!0)) };
    let program = program
        .ok_or_else(|| cannot_run(name, StartFailure::ProgramNotFound, &"it is not in the task's PATH"))?;
    Ok(Resolved { exists: mode_of(&program).is_some(), program, workdir })
}

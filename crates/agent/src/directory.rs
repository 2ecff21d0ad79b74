//! The layout of an agent's directory.
//!
//! ```text
//! agent.lock
//! cache/                          read-only to tasks, where the keeper may mount
//!   SHA256/                       file  executable  tree/  seal, as far as tasks have asked for them
//!   scratch/
//! gpus                            the position of each GPU, for the next agent of this boot
//! homes/UID-NAME/                 private to a reserved account, and shared by its tasks
//! identity.toml
//! keeper/                         open to its owner alone
//!   lock  journal  log  socket  stopped-boot
//!   cover/                        empty folders, which tasks see in place of a closed folder above this directory
//! tasks/JOB.GROUP.INDEX.ATTEMPT/  exists once the attempt has reached the keeper; last modified when it ended
//!   work/                         private to the task's account; the working directory, unless the job names one
//!   tmp/                          the task's TMPDIR while it runs, unless that has to be in /tmp
//!   passwd  group                 what a task under a reserved account sees in /etc, while it runs
//!   stdout.OFFSET  stderr.OFFSET  output, each file named by the offset of its first byte
//! tools/                          bin/allot and ca.pem, for tasks; in tasks/.tools if a folder above is closed to them
//! transfers/JOB.GROUP.INDEX.ATTEMPT/
//!   plan.checked  end.checked     the attempt's inputs and outputs, and its exit reason once the outputs are saved
//!   plan  end                     the same, in the format of release 0.1
//!   work/                         the staged inputs, until the attempt starts
//! unsaved-logs/JOB.GROUP.INDEX.ATTEMPT  an empty file for each ended attempt whose log is not yet in the cluster
//! ```

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;

use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use allot_model::{AttemptId, JobId, TaskId};
use anyhow::Context;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};

use crate::procfs;

/// How long to wait for a lock, whose last owner may still be exiting.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
/// With this mode, a task can reach its own directory but cannot list the others.
const TRAVERSE_ONLY: u32 = 0o711;

#[derive(Clone, Debug)]
pub struct Directory(PathBuf);

impl Directory {
    pub fn at(path: &Path) -> anyhow::Result<Self> {
        std::path::absolute(path).map(Self).with_context(|| format!("cannot use {path:?} as a directory"))
    }

    pub fn create(&self) -> anyhow::Result<()> {
        let private = |path| DirBuilder::new().recursive(true).mode(0o700).create(path);
        fs::create_dir_all(&self.0)
            .and_then(|()| private(self.keeper()))
            .and_then(|()| private(self.tasks()))
            .and_then(|()| fs::set_permissions(self.tasks(), Permissions::from_mode(TRAVERSE_ONLY)))
            .and_then(|()| private(self.cache()))
            .and_then(|()| private(self.transfers()))
            .with_context(|| format!("cannot create {}", self.0.display()))
    }

    /// Makes this the process's working directory, and returns a `Directory` with relative paths. If the directory
    /// is deleted and created again for another node, those paths reach none of that node's files.
    pub fn enter(&self) -> anyhow::Result<Self> {
        std::env::set_current_dir(&self.0).with_context(|| format!("cannot enter {}", self.0.display()))?;
        Ok(Self(PathBuf::new()))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// Identifies this boot of the machine together with this directory's inode. The processes in a journal exist
    /// neither after a reboot nor for a copy of the directory.
    pub fn boot(&self) -> anyhow::Result<String> {
        let found =
            fs::metadata(self.0.join(".")).with_context(|| format!("cannot use {}", self.0.display()))?;
        Ok(format!("{}/{}/{}", procfs::boot_id()?, found.dev(), found.ino()))
    }

    pub fn identity(&self) -> PathBuf {
        self.0.join("identity.toml")
    }

    pub fn homes(&self) -> PathBuf {
        self.0.join("homes")
    }

    pub fn keeper(&self) -> PathBuf {
        self.0.join("keeper")
    }

    pub fn keeper_lock(&self) -> PathBuf {
        self.keeper().join("lock")
    }

    pub fn keeper_log(&self) -> PathBuf {
        self.keeper().join("log")
    }

    pub fn journal(&self) -> PathBuf {
        self.keeper().join("journal")
    }

    pub fn tasks(&self) -> PathBuf {
        self.0.join("tasks")
    }

    pub fn attempt(&self, id: AttemptId) -> PathBuf {
        self.tasks().join(id.to_string())
    }

    pub fn create_attempt_dir(&self, id: AttemptId) -> io::Result<()> {
        DirBuilder::new().mode(TRAVERSE_ONLY).create(self.attempt(id))
    }

    pub fn work(&self, id: AttemptId) -> PathBuf {
        self.attempt(id).join("work")
    }

    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    fn transfers(&self) -> PathBuf {
        self.0.join("transfers")
    }

    pub fn transfer(&self, id: AttemptId) -> PathBuf {
        self.transfers().join(id.to_string())
    }

    pub fn staged(&self, id: AttemptId) -> PathBuf {
        self.transfer(id).join("work")
    }

    pub fn transferring(&self) -> io::Result<impl Iterator<Item = AttemptId> + use<>> {
        attempts_in(self.transfers())
    }

    /// Lists the attempts that have a directory here.
    pub fn attempts(&self) -> io::Result<impl Iterator<Item = AttemptId> + use<>> {
        attempts_in(self.tasks())
    }

    pub fn unsaved_logs(&self) -> PathBuf {
        self.0.join("unsaved-logs")
    }

    pub fn mark_log_unsaved(&self, id: AttemptId) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.unsaved_logs())?;
        File::create(self.unsaved_logs().join(id.to_string())).map(drop)
    }

    /// This file exists once the logs from before cluster version 2 have their markers.
    pub fn old_logs_marked(&self) -> PathBuf {
        self.unsaved_logs().join("old-logs-marked")
    }

    pub fn attempts_with_unsaved_logs(&self) -> io::Result<impl Iterator<Item = AttemptId> + use<>> {
        attempts_in(self.unsaved_logs())
    }

    /// Whether the log of an attempt that has left the journal is not yet in the cluster.
    pub fn has_unsaved_log(&self, id: AttemptId) -> bool {
        self.unsaved_logs().join(id.to_string()).exists()
    }

    /// Removes the attempt's working directory if it is empty, and sets the time from which its clean-up is counted.
    pub fn mark_ended(&self, id: AttemptId) {
        if fs::remove_dir(self.work(id)).is_err() {
            let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
            let times = Timestamps { last_access: now, last_modification: now };
            // This fails only where there is nothing to clean up.
            let _ = rustix::fs::utimensat(CWD, self.attempt(id), &times, AtFlags::SYMLINK_NOFOLLOW);
        }
    }

    /// Opens the directory of the keeper's socket, whose real path may be too long for a socket address.
    pub fn socket_dir(&self) -> io::Result<procfs::OpenDir> {
        procfs::OpenDir::open(&self.keeper())
    }

    pub fn lock_for_agent(&self) -> anyhow::Result<File> {
        lock(&self.0.join("agent.lock"), LOCK_TIMEOUT)?
            .with_context(|| format!("{} is locked by another agent", self.0.display()))
    }

    pub fn lock_for_keeper(&self) -> anyhow::Result<File> {
        lock(&self.keeper_lock(), LOCK_TIMEOUT)?.with_context(|| {
            format!(
                "{} is held by a keeper that does not answer; it may be of a release that this one cannot work with",
                self.0.display()
            )
        })
    }

    pub fn try_lock_for_keeper(&self) -> anyhow::Result<Option<File>> {
        lock(&self.keeper_lock(), Duration::ZERO)
    }
}

fn lock(path: &Path, timeout: Duration) -> anyhow::Result<Option<File>> {
    let context = || format!("cannot lock {}", path.display());
    let file = File::options().append(true).create(true).mode(0o600).open(path).with_context(context)?;
    let deadline = Instant::now() + timeout;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return Ok(None),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(error)) => return Err(error).with_context(context),
        }
    }
}

fn attempts_in(parent: PathBuf) -> io::Result<impl Iterator<Item = AttemptId>> {
    Ok(fs::read_dir(parent)?.filter_map(|entry| parse_attempt(entry.ok()?.file_name().to_str()?)))
}

fn parse_attempt(name: &str) -> Option<AttemptId> {
    let (job, rest) = name.split_once('.')?;
    let (group, rest) = rest.split_once('.')?;
    let (index, number) = rest.split_once('.')?;
    let task =
        TaskId { job: JobId(job.parse().ok()?), group: group.parse().ok()?, index: index.parse().ok()? };
    Some(AttemptId { task, number: number.parse().ok()? })
}

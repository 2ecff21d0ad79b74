//! Starts Open MPI's daemon in a member, and prepares each of its ranks.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::Error;

use super::NEEDS_MPIRUN;
use super::environment::Relocation;

/// Holds `HOME` while the daemon has another.
const SAVED_HOME: &str = "ALLOT_MPI_HOME";

/// Returns only if it fails.
pub fn become_daemon(script: &str, relocation: &Relocation) -> Error {
    // Open MPI 5 has no variable that keeps its daemon in the step.
    let script = script.replacen(" --daemonize ", " ", 1);
    // A warning to all the task's processes must not end the daemon, since `mpirun` would then kill the ranks.
    let mut shell = relocation.shell(&format!("trap '' USR1 USR2; {script}"));
    // A daemon that does not find the directory of `mpirun` starts its ranks in `HOME`.
    let workdir = relocation.workdir().filter(|path| Path::new(path).is_dir());
    shell.env(SAVED_HOME, env::var_os("HOME").unwrap_or_default());
    shell.env("HOME", workdir.as_ref().unwrap_or(&relocation.own_dir));
    Error::new(shell.exec()).context("cannot start /bin/sh")
}

/// Undoes what only the daemon needed, and gives the rank its own member's directory.
pub fn prepare_rank(rank: &mut Command) {
    if env::var(NEEDS_MPIRUN.0).is_ok_and(|value| value == NEEDS_MPIRUN.1) {
        rank.env_remove(NEEDS_MPIRUN.0);
    }
    // Without a descriptor, an MPICH program would take itself for the only rank. With this one it fails.
    rank.env("PMI_FD", i32::MAX.to_string()).env_remove("PMI_RANK").env_remove("PMI_SIZE");
    if let Some(home) = env::var_os(SAVED_HOME) {
        rank.env_remove(SAVED_HOME).env("HOME", home);
    }
    // A member on the leader's machine may be able to enter the leader's directory.
    if let (Ok(relocation), Ok(workdir)) = (Relocation::of_step(), env::current_dir())
        && let Some(own) = workdir.to_str().map(|path| relocation.apply(path))
        && Path::new(&own).is_dir()
    {
        rank.current_dir(&own).env("PWD", own);
    }
}

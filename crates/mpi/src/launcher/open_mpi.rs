//! Starts Open MPI's daemon in a member, and then each of its ranks.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Error, anyhow};

use super::NEEDS_MPIRUN;
use super::environment::{PYTORCH_RANKS, Relocation};

/// Holds `HOME` while the daemon has another.
const SAVED_HOME: &str = "ALLOT_MPI_HOME";
/// What Open MPI calls each of [`PYTORCH_RANKS`].
const RANKS: [&str; 4] = [
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
];

/// Returns only if it fails.
pub fn become_daemon(script: &str, relocation: &Relocation) -> Error {
    // Open MPI 5 has no variable that keeps its daemon in the step.
    let mut shell = relocation.shell(&script.replacen(" --daemonize ", " ", 1));
    // A daemon that does not find the directory of `mpirun` starts its ranks in `HOME`.
    let workdir = relocation.workdir().filter(|path| Path::new(path).is_dir());
    shell.env(SAVED_HOME, env::var_os("HOME").unwrap_or_default());
    shell.env("HOME", workdir.as_ref().unwrap_or(&relocation.own_dir));
    Error::new(shell.exec()).context("cannot start /bin/sh")
}

/// Replaces this process with a rank's program, and returns only if that fails. Open MPI starts each rank this way.
pub fn run_rank(command: &[OsString]) -> Error {
    let [program, arguments @ ..] = command else { return anyhow!("there is no program to run") };
    let mut rank = Command::new(program);
    rank.args(arguments);
    if env::var(NEEDS_MPIRUN.0).is_ok_and(|value| value == NEEDS_MPIRUN.1) {
        rank.env_remove(NEEDS_MPIRUN.0);
    }
    // Without a descriptor, an MPICH program would take itself for the only rank. With this one it fails.
    rank.env("PMI_FD", i32::MAX.to_string()).env_remove("PMI_RANK").env_remove("PMI_SIZE");
    rank.envs(
        PYTORCH_RANKS.into_iter().zip(RANKS).filter_map(|(name, from)| Some((name, env::var_os(from)?))),
    );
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
    Error::new(rank.exec()).context(format!("cannot start {}", program.display()))
}

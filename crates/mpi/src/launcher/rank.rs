//! Starts one rank. Both launchers start each of theirs through this.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Error, anyhow};
use tokio::signal::unix::{SignalKind, signal};

use super::environment::PYTORCH_RANKS;
use super::{Kind, THREAD_DEFAULTS, open_mpi};

/// Adds the thread counts for a number of CPUs, unless they are set.
pub type AddThreadCounts = fn(&mut BTreeMap<OsString, OsString>, u64);

/// Replaces this process with a rank's program, and returns only if that fails.
pub fn run_rank(kind: Kind, command: &[OsString], add_thread_counts: AddThreadCounts) -> Error {
    let [program, arguments @ ..] = command else { return anyhow!("there is no program to run") };
    // These are what the launcher calls each of `PYTORCH_RANKS`.
    let ranks @ [.., local_size] = match kind {
        Kind::Hydra => ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
        Kind::OpenMpi => [
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_RANK",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
        ],
    };
    let mut variables = BTreeMap::from_iter(env::vars_os());
    for (name, from) in PYTORCH_RANKS.into_iter().zip(ranks) {
        variables.extend(env::var_os(from).map(|value| (name.into(), value)));
    }
    let number = |name| env::var(name).ok()?.parse::<u64>().ok();
    if let Some(share) = number("ALLOT_CPUS").and_then(|cpus| cpus.checked_div(number(local_size)?)) {
        let defaults = env::var(THREAD_DEFAULTS).unwrap_or_default();
        for (name, default) in defaults.split(' ').filter_map(|entry| entry.split_once('=')) {
            variables.retain(|other, value| other != name || value != default);
        }
        add_thread_counts(&mut variables, share.max(1));
    }
    // Open MPI's daemon ignores these. A signal that is caught here has its default action in the program.
    let _caught = [SignalKind::user_defined1(), SignalKind::user_defined2()].map(signal);
    let start = |program: &Path| {
        let mut rank = Command::new(program);
        rank.args(arguments).env_clear().envs(&variables);
        if kind == Kind::OpenMpi {
            open_mpi::prepare_rank(&mut rank);
        }
        rank.exec()
    };
    let mut error = start(program.as_ref());
    // Open MPI also looks in the working directory, as in `mpirun a.out`. A search of a `PATH` with a closed
    // folder fails with the second error.
    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) && kind == Kind::OpenMpi {
        error = start(&Path::new(".").join(program));
    }
    Error::new(error).context(format!("cannot start {}", program.display()))
}

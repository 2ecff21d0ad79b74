//! Gives a gang's member what MPI programs and their launchers look for.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;

use allot_api::proto::Launch;
use allot_model::is_mpi_launcher;
pub use allot_mpi::Peer;
use allot_mpi::launcher::THREAD_DEFAULTS;
use allot_mpi::{Setup, VARIABLES_FOR_ROOT, pmi, variables_alone};

use super::variables::{self, Env};
use crate::protocol::{Pmi, ProcessSpec};

pub struct Member<'a> {
    pub rank: u32,
    /// The gang's members, by rank.
    pub peers: &'a [Peer],
    pub key: &'a [u8],
    pub pmi_port: u16,
    pub program: &'a Path,
    pub attempt_dir: &'a Path,
    pub is_leader_only: bool,
}

/// Adds the thread counts. In a gang it also lists those that Allot chose, so that each rank can have its share.
pub fn add_thread_counts(env: &mut Env, cpus: u64, launch: &Launch, is_member: bool) {
    // Here the launcher starts its ranks by itself, one for each CPU.
    if is_mpi_launcher(&launch.command) && !launch.leader_only {
        return variables::add_thread_counts(env, 1);
    }
    let own = is_member.then(|| BTreeSet::from_iter(env.keys().cloned()));
    variables::add_thread_counts(env, cpus);
    let Some(own) = own else { return };
    // The command may set a count to the same value, as in `-x NAME=2` or `-genv NAME 2`.
    let line = launch.command.join(" ");
    let is_set = |name| {
        [format!("{name}="), format!("-env {name} "), format!("-genv {name} ")]
            .iter()
            .any(|it| line.contains(it))
    };
    let chosen = env.iter().filter(|(name, _)| !own.contains(*name) && !is_set(name.display()));
    let list = Vec::from_iter(chosen.map(|(name, value)| format!("{}={}", name.display(), value.display())));
    env.insert(THREAD_DEFAULTS.into(), list.join(" ").into());
}

/// Without this, `mpirun` in a task of its own would start a rank for each of the machine's cores.
pub fn prepare_alone(cpus: u64, spec: &mut ProcessSpec) {
    if is_mpi_launcher(&spec.command) {
        add_defaults(spec, variables_alone(cpus));
    }
}

pub fn prepare(member: &Member, spec: &mut ProcessSpec) {
    let Member { rank, peers, program, .. } = *member;
    let Some(leader) = peers.first() else { return };
    spec.env.extend(pmi::variables(rank, peers.len()).map(|(name, value)| (name.into(), value.into())));
    let (size, port) = (peers.len().to_string(), member.pmi_port.to_string());
    let command =
        [&program.to_string_lossy(), "mpi", "pmi", &rank.to_string(), &size, &leader.address, &port];
    spec.extras.pmi = Some(Pmi {
        command: command.map(String::from).into(),
        env: BTreeMap::from([(pmi::KEY_VARIABLE.into(), pmi::encode_key(member.key).into())]),
    });

    // Such a job has asked for a separate `mpirun` in each member.
    if is_mpi_launcher(&spec.command) && !member.is_leader_only {
        return;
    }
    let arguments = if is_mpi_launcher(&spec.command) { spec.command[1..].to_vec() } else { Vec::new() };
    let setup = Setup { rank, peers, program, dir: member.attempt_dir, arguments: &arguments };
    spec.extras.files.extend(setup.files());
    add_defaults(spec, setup.variables());
}

fn add_defaults(spec: &mut ProcessSpec, mut variables: Vec<(&str, OsString)>) {
    if spec.account.as_ref().map_or(rustix::process::geteuid().as_raw(), |account| account.uid) == 0 {
        variables.extend(VARIABLES_FOR_ROOT.map(|name| (name, "1".into())));
    }
    for (name, value) in variables {
        spec.env.entry(name.into()).or_insert(value);
    }
}

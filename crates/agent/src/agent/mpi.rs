//! Gives a gang's member what MPI programs and their launchers look for.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

pub use allot_mpi::Peer;
use allot_mpi::{Setup, is_launcher, pmi, variables_alone};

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

/// Without this, `mpirun` in a task of its own would start a rank for each of the machine's cores.
pub fn prepare_alone(cpus: u64, spec: &mut ProcessSpec) {
    if is_launcher(&spec.command) {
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
    if is_launcher(&spec.command) && !member.is_leader_only {
        return;
    }
    let is_root =
        spec.account.as_ref().map_or(rustix::process::geteuid().as_raw(), |account| account.uid) == 0;
    let setup = Setup { rank, peers, program, dir: member.attempt_dir, is_root };
    spec.extras.files.extend(setup.files());
    add_defaults(spec, setup.variables());
}

fn add_defaults(spec: &mut ProcessSpec, variables: Vec<(&str, OsString)>) {
    for (name, value) in variables {
        spec.env.entry(name.into()).or_insert(value);
    }
}

//! Carries the variables of `mpirun` to its daemons, so that what a script exports reaches every rank.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;

use anyhow::{Context, Result};

use super::THREAD_DEFAULTS;

/// A step gets the leader's variables under this prefix, since the leader's `PATH` may not lead to `allot` there.
const PASSED_PREFIX: &str = "ALLOT_MPI_SET_";
const LEADER_DIR: &str = "ALLOT_MPI_LEADER_DIR";
const OWN_DIR: &str = "ALLOT_TASK_DIR";

/// These count a gang's members, and so are wrong for ranks.
pub const PYTORCH_RANKS: [&str; 4] = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];
const OWN_VARIABLES: [&str; 13] = [
    "CUDA_VISIBLE_DEVICES",
    "GLOO_SOCKET_IFNAME",
    "HOME",
    "HYDRA_HOST_FILE",
    "HYDRA_LAUNCHER_EXEC",
    "LOGNAME",
    "NCCL_HOSTID",
    "NCCL_SOCKET_IFNAME",
    "NODE_RANK",
    "PET_NODE_RANK",
    "TMPDIR",
    "TP_SOCKET_IFNAME",
    "USER",
];

/// Whether the variable describes a member or its node, so that each keeps its own.
pub fn is_members_own(name: &str) -> bool {
    let has_prefix = ["ALLOT_", "PMI_"].iter().any(|prefix| name.starts_with(prefix));
    has_prefix || OWN_VARIABLES.contains(&name) || PYTORCH_RANKS.contains(&name)
}

pub fn variable(name: &str) -> Result<String> {
    env::var(name).with_context(|| format!("cannot read {name}, which each member of a gang has"))
}

/// A step's variables are text, so any others are left out.
fn variables() -> impl Iterator<Item = (String, String)> {
    env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
}

/// The variables for a daemon's step.
pub fn to_pass_on() -> Result<BTreeMap<String, String>> {
    // Open MPI puts its settings on the daemon's command line, without those that are only for `mpirun`.
    let is_setting = |name: &str| name.starts_with("OMPI_MCA_") || name.starts_with("PRTE_MCA_");
    let passed = variables().filter(|(name, _)| !is_members_own(name) && !is_setting(name) && name != "PWD");
    let mut env = BTreeMap::from_iter(passed.map(|(name, value)| (format!("{PASSED_PREFIX}{name}"), value)));
    env.insert(LEADER_DIR.into(), variable(OWN_DIR)?);
    env.insert(THREAD_DEFAULTS.into(), env::var(THREAD_DEFAULTS).unwrap_or_default());
    let home = env::current_dir().context("cannot read the working directory")?;
    env.insert(format!("{PASSED_PREFIX}PWD"), home.to_string_lossy().into());
    Ok(env)
}

/// Turns paths in the leader's directory into paths in this member's.
pub struct Relocation {
    pub leader_dir: String,
    pub own_dir: String,
}

impl Relocation {
    pub fn of_step() -> Result<Self> {
        Ok(Self { leader_dir: variable(LEADER_DIR)?, own_dir: variable(OWN_DIR)? })
    }

    pub fn apply(&self, text: &str) -> String {
        text.replace(&self.leader_dir, &self.own_dir)
    }

    /// The directory in which `mpirun` runs, as this member has it.
    pub fn workdir(&self) -> Option<String> {
        env::var(format!("{PASSED_PREFIX}PWD")).ok().map(|path| self.apply(&path))
    }

    /// A shell that runs the script with the leader's variables.
    pub fn shell(&self, script: &str) -> Command {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", script]);
        for (passed, value) in variables() {
            let Some(name) = passed.strip_prefix(PASSED_PREFIX) else { continue };
            let mut value = self.apply(&value);
            // The member's own `PATH` ends with the folder that has `allot`.
            if let ("PATH", Ok(own)) = (name, env::var("PATH")) {
                value = format!("{value}:{own}");
            }
            shell.env_remove(&passed).env(name, value);
        }
        for name in ["PMI_FD", "PMI_RANK", "PMI_SIZE"].into_iter().chain(PYTORCH_RANKS) {
            shell.env_remove(name);
        }
        shell
    }
}

//! The variables that a task gets unless its job sets them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::desired_state::Member;
use super::network::Network;
use super::tools::Tools;
use crate::config::Config;

pub type Env = BTreeMap<OsString, OsString>;

/// These libraries otherwise fall back on `OMP_NUM_THREADS`.
const FOLLOW_OPENMP: [&str; 3] = ["MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"];
/// These otherwise count the machine's CPUs.
const OTHER_THREAD_COUNTS: [&str; 7] = [
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "GOMAXPROCS",
    "JULIA_CPU_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "PYTHON_CPU_COUNT",
];

/// Returns the value that the variable then has.
fn default(env: &mut Env, name: &str, value: impl Into<OsString>) -> OsString {
    env.entry(name.into()).or_insert_with(|| value.into()).clone()
}

fn has(env: &Env, name: &str) -> bool {
    env.contains_key(OsStr::new(name))
}

/// Tells the usual libraries how many threads to start, unless the variables already do.
pub fn add_thread_counts(env: &mut Env, cpus: u64) {
    let cpus = cpus.to_string();
    // For nested regions, the value is a list.
    let openmp = default(env, "OMP_NUM_THREADS", &cpus);
    let openmp = openmp.to_str().and_then(|list| list.split(',').next()?.trim().parse::<u32>().ok());
    let openmp = openmp.map_or_else(|| cpus.clone(), |count| count.to_string());
    for name in FOLLOW_OPENMP {
        default(env, name, &openmp);
    }
    // NumExpr refuses a count above its maximum, which is 64 unless it is set.
    let numexpr = default(env, "NUMEXPR_NUM_THREADS", openmp);
    if numexpr.to_str().and_then(|count| count.parse::<u32>().ok()).is_some_and(|count| count > 64) {
        default(env, "NUMEXPR_MAX_THREADS", numexpr);
    }
    for name in OTHER_THREAD_COUNTS {
        default(env, name, &cpus);
    }
}

/// The folder comes last, so it hides none of the job's programs and costs no lookup in most starts. A job that a task
/// has submitted with its own `PATH` may have it already.
pub fn add_to_path(env: &mut Env, folder: &Path) {
    let path = env.entry("PATH".into()).or_default();
    if !std::env::split_paths(path).any(|known| known == folder) {
        path.push(":");
        path.push(folder);
    }
}

/// Lets the task call its cluster, unless the job names a client configuration of its own.
pub fn add_credential(env: &mut Env, token: OsString, config: &Config, tools: &Tools) {
    if has(env, "ALLOT_CONFIG") {
        return;
    }
    let (has_servers, has_token) = (has(env, "ALLOT_SERVERS"), has(env, "ALLOT_TOKEN"));
    default(env, "ALLOT_TOKEN", token);
    // A job that names servers and a token may mean another cluster.
    if let Some(ca) = tools.ca().filter(|_| !(has_servers && has_token)) {
        default(env, "ALLOT_CA", ca);
    }
    if !has_servers {
        default(env, "ALLOT_SERVERS", config.servers.join(","));
        if let Some(uid) = config.trust.server_uid() {
            default(env, "ALLOT_SERVER_UID", uid.to_string());
        }
    }
}

/// What `torch.distributed`, `torchrun` and the libraries that follow them need in order to meet.
///
/// Each member counts as a machine of its own, since it has its own directory and sees only its own GPUs, from 0.
pub fn add_pytorch(env: &mut Env, member: &Member, master_port: u32, network: &Network) {
    let Some(leader) = member.gang.members.first() else { return };
    let (rank, size) = (member.rank.to_string(), member.gang.members.len().to_string());
    default(env, "RANK", &rank);
    default(env, "WORLD_SIZE", &size);
    default(env, "LOCAL_RANK", "0");
    default(env, "LOCAL_WORLD_SIZE", "1");
    let node_rank = default(env, "NODE_RANK", rank);
    let address = default(env, "MASTER_ADDR", &leader.address);
    let port = default(env, "MASTER_PORT", master_port.to_string());
    // These are the defaults of torchrun's flags. Without them, each member would train alone.
    default(env, "PET_NNODES", size);
    default(env, "PET_NODE_RANK", node_rank);
    default(env, "PET_MASTER_ADDR", address);
    default(env, "PET_MASTER_PORT", port);

    // NCCL takes processes with the same host name for neighbours, even in different network namespaces.
    default(env, "NCCL_HOSTID", &network.address);
    // Gloo otherwise listens on whatever the host's name resolves to, which is often a loopback address.
    let Some(interface) = &network.interface else { return };
    default(env, "GLOO_SOCKET_IFNAME", interface);
    default(env, "TP_SOCKET_IFNAME", interface);
    if !network.leaves_nccl_alone {
        default(env, "NCCL_SOCKET_IFNAME", format!("={interface}"));
    }
}

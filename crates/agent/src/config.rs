//! The settings of `allot agent`. A setting's doc comment is also the help of its flag.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use allot_model::{DEFAULT_POOL, Invalid, LOGIN_SOCKET, Resource, Resources, Taints, parse_label};
use allot_settings::{
    Kind, address, boolean, duration, host_name, identifier, internal, path, size, switch, text,
};
use allot_tls::Trust;

use crate::account::FIRST_USER_UID;
use crate::task_accounts::LAST_TASK_UID;

allot_settings::settings! {
    #[derive(Clone)]
    pub struct Config {
        /// The node's name, which must be unique in its cluster.
        pub name: String = identifier("NAME").computed_default(host_name(), "the host's name"),
        /// The directory for the node's identity, the keeper's journal, and tasks' directories and output.
        pub dir: PathBuf = path("DIR")
            .computed_default(PathBuf::new(), "~/.local/share/allot/agent; for root, /var/lib/allot/agent"),
        /// The resources to offer, as in cpu=8,memory=16Gi. CPU, memory and GPUs are detected unless given.
        pub resources: BTreeMap<Resource, u64> =
            Kind::new("K=N,...", Resources::parse_one).merged(|value| value.amounts()),
        /// The pool to join.
        pub pool: String = identifier("POOL").default(DEFAULT_POOL),
        /// A label for the node (repeatable).
        pub labels: BTreeMap<String, String> =
            Kind::new("K=V", parse_label).merged(|value| value.labels()).flag("label"),
        /// Accept only tasks that tolerate this taint (repeatable).
        pub taints: Taints = Kind::new("K[=V]", str::parse).merged(|value| value.taints()).flag("taint"),
        /// The address at which the other members of a gang reach this machine.
        pub address: Option<String> = text("HOST")
            .optional()
            .default_text("the host's name if it means this machine, or else the address that reaches the servers"),
        /// The ports from which tasks get those that they ask for, and gangs those at which they meet.
        // The default is below the kernel's ephemeral ports, Kubernetes' node ports and PyTorch's usual ones.
        pub port_range: RangeInclusive<u16> = Kind::new("FIRST-LAST", parse_port_range).default("20000-28999"),
        /// Give each task that asks for whole CPUs those of its own, near its GPUs.
        pub pin_cpus: bool = switch(),
        /// How long a task's directory stays on the node after it ends.
        pub keep_tasks_for: Duration = duration().default("72h"),
        /// How much to keep of each attempt's standard output, and of its standard error. Past it, the middle is dropped.
        pub output_limit: u64 = size().default("1Gi"),
        /// How often what running tasks have printed is uploaded to the cluster.
        pub log_interval: Duration = duration().default("45s"),
        /// How much to keep of jobs' files and unpacked archives, unless running tasks need more.
        pub cache_limit: u64 = size().default("20Gi"),
        /// One account under which all users' tasks run.
        pub task_user: Option<String> = text("NAME")
            .optional()
            .default_text("a uid for each user if the agent is root, otherwise the agent's account"),
        /// Run each task under the account that has its owner's name, instead of --task-user.
        pub run_as_owner: bool = switch(),
        /// A root agent runs a user's tasks under this uid plus the user's number. Give every node the same.
        // The default is above the ranges of sssd, subuid and systemd's containers.
        pub first_task_uid: u32 = Kind::new("UID", parse_first_uid).default("2100000000"),
        /// Run every user's tasks even if this agent cannot separate users, as when it is not root.
        pub shared: bool = switch(),
        /// Give each of this machine's users a token through a socket. The node's token must allow that.
        pub login_node: bool = switch(),
        /// Where a login node serves its socket. Clients look at ALLOT_LOGIN_SOCKET, or else at the default.
        pub login_socket: PathBuf = path("FILE").default(LOGIN_SOCKET),
        /// Join the cluster as a node, and run tasks.
        pub run_tasks: Option<bool> = boolean().optional().default_text("true, except on a login node"),
        /// Use cgroups to limit each task to the resources that it requested.
        pub cgroups: bool = boolean().default("true"),
        /// The maximum number of processes and threads in one task.
        pub max_processes: u32 = Kind::new("N", parse_processes).default("4096"),
        /// Serve Prometheus metrics at this address.
        pub metrics_listen: Option<SocketAddr> = address().optional().default_text("nowhere"),
        /// The servers' URLs, which the agent tries in turn.
        pub servers: Vec<String> = internal(Vec::new()),
        pub token: String = internal(String::new()),
        pub trust: Trust = internal(Trust::default()),
        /// The file that `trust` came from, of which a login node gives its users a copy.
        pub ca_file: Option<PathBuf> = internal(None),
        /// How many ended attempts are kept. Beyond that, the oldest are deleted early to save inodes.
        pub keep_tasks_at_most: usize = internal(100_000),
        /// A program that calls [`crate::keep`], and its leading arguments. The agent appends its directory.
        pub keeper_command: Vec<OsString> = internal(vec![this_program().into(), "keeper".into()]),
    }
}

impl Config {
    /// Returns the defaults, with this program as the keeper.
    pub fn new(dir: PathBuf, servers: Vec<String>, token: String) -> Self {
        Self { dir, servers, token, ..Self::default() }
    }

    pub(crate) fn runs_tasks(&self) -> bool {
        self.run_tasks.unwrap_or(!self.login_node)
    }
}

fn this_program() -> PathBuf {
    std::env::current_exe().unwrap_or_else(|_| "/proc/self/exe".into())
}

fn parse_first_uid(text: &str) -> Result<u32, Invalid> {
    let uid = text.trim().parse().ok().filter(|uid| (FIRST_USER_UID..LAST_TASK_UID).contains(uid));
    uid.ok_or_else(|| {
        Invalid(format!("{text:?} is not a uid from {FIRST_USER_UID} to {}", LAST_TASK_UID - 1))
    })
}

fn parse_port_range(text: &str) -> Result<RangeInclusive<u16>, Invalid> {
    let port = |text: &str| text.trim().parse().ok().filter(|port| *port >= 1024);
    let range = text.split_once('-').and_then(|(first, last)| Some(port(first)?..=port(last)?));
    range.filter(|range| !range.is_empty()).ok_or_else(|| {
        Invalid(format!("{text:?} is not a range of ports from 1024 to 65535, such as 20000-28999"))
    })
}

fn parse_processes(text: &str) -> Result<u32, Invalid> {
    const KERNEL_LIMIT: u32 = 1 << 22;
    let count = text.trim().parse().ok().filter(|count| (1..=KERNEL_LIMIT).contains(count));
    count.ok_or_else(|| Invalid(format!("{text:?} is not a number from 1 to {KERNEL_LIMIT}")))
}

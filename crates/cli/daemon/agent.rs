use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allot_agent::Config;
use allot_model::Resources;
use anyhow::{Context, Result};
use futures_util::future::OptionFuture;
use rustix::process::{Resource, Rlimit, Signal, geteuid, getrlimit, setrlimit};

use super::parent::{Parent, exit_of};
use super::settings::{CONNECTION_KEYS, ConnectionFlags, DaemonFlags, data_directory};
use crate::connection::Connection;
use crate::show::note;
use crate::signals::StopSignals;

/// The default directory for root. Tasks run as other users, who could not enter root's home directory.
const DIR_FOR_ROOT: &str = "/var/lib/allot/agent";

/// Offer this machine to a cluster as a node, and run its tasks
///
/// Tasks outlive the agent, so it can be restarted at any time. Unless the servers and a token are given here,
/// it finds them as a client does. Flags override environment variables, which override the configuration file.
/// ALLOT_LOG sets what is logged, as in ALLOT_LOG=allot=debug.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ALLOT_TOKEN=... allot agent --servers s1:7340,s2:7340,s3:7340
  allot agent --name big1 --pool highmem --resources memory=500Gi,licence=4 --label rack=r7
  allot agent --config /etc/allot/agent.toml")]
pub struct Agent {
    /// A configuration file with these settings
    #[arg(long, env = "ALLOT_AGENT_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    connection: ConnectionFlags,
    #[command(flatten)]
    flags: DaemonFlags<Config>,
    #[command(flatten)]
    parent: Parent,
    /// Stop the agent and all its tasks when the process with this id exits
    #[arg(long, hide = true)]
    follows: Option<i32>,
}

impl Agent {
    pub async fn run(self) -> Result<()> {
        self.parent.signal_on_exit(Signal::TERM)?;
        let (mut config, telemetry, from_file) = self.flags.load(self.config.as_deref(), CONNECTION_KEYS)?;
        let token_file = match (&from_file.token, Connection::for_daemon()?.token) {
            (Some(_), _) => self.config,
            (None, Some(_)) => None,
            (None, None) => Connection::file(),
        };
        let connection = self.connection.resolve(from_file)?;
        let _logging = telemetry.start("allot-agent")?;
        config.metrics_listen.map(allot_telemetry::serve).transpose()?;

        let is_root = geteuid().is_root();
        let needs_default = is_root && config.dir.as_os_str().is_empty();
        let dir = if needs_default { DIR_FOR_ROOT.into() } else { data_directory(&config.dir, "agent")? };
        config.dir.clone_from(&dir);
        config.servers = connection.servers()?.to_vec();
        config.token = connection.token()?.to_owned();
        config.ca_file.clone_from(&connection.ca);
        config.trust = connection.trust()?;
        Resources::from_iter(config.resources.clone()).check_node()?;

        raise_memory_lock_limit();
        let mut signals = StopSignals::catch()?;
        if is_root && (config.run_as_owner || config.task_user.as_deref() != Some("root")) {
            token_file.as_deref().map(make_private).transpose()?;
        }
        let followed_exit = self.follows.map(exit_of).transpose()?;
        let mut is_orphaned = false;
        let stop = async {
            tokio::select! {
                _ = signals.next() => {}
                Some(_) = OptionFuture::from(followed_exit) => is_orphaned = true,
            }
        };
        let result = allot_agent::run(config, stop).await;
        // `allot dev` normally stops the tasks. If it was killed, the agent must.
        if is_orphaned || self.parent.has_exited() {
            allot_agent::stop_tasks(&dir, Duration::ZERO)?;
        }
        result
    }
}

/// RDMA locks a task's buffers in memory. Tasks inherit this limit, and their cgroups still limit their memory.
fn raise_memory_lock_limit() {
    if setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None }).is_err() {
        // Without privileges, the hard limit is the most that can be had.
        let maximum = getrlimit(Resource::Memlock).maximum;
        let _ = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
    }
}

/// Removes other users' access to a file that contains the token, so that tasks cannot read it.
fn make_private(path: &Path) -> Result<()> {
    let mode = fs::metadata(path)?.permissions().mode();
    if mode & 0o007 != 0 && path.is_file() {
        fs::set_permissions(path, Permissions::from_mode(mode & !0o007)).with_context(|| {
            format!("every task could read the token in {}; close it to others", path.display())
        })?;
        note!("{} holds a token and was open to everyone, so it has been closed", path.display());
    }
    Ok(())
}

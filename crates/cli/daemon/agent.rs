use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allot_agent::Config;
use allot_api::server_url;
use allot_model::file::{self, ParseError, Value};
use allot_model::{Invalid, Resource, Resources, Taint, parse_duration, parse_label};
use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use futures_util::future::OptionFuture;
use rustix::process::{Signal, geteuid};

use super::{Telemetry, Tether, like_flag, parse_name, parse_size};
use crate::connection::Connection;
use crate::files;
use crate::show::note;
use crate::signals::StopSignals;

/// Tasks could not reach their directories in root's home.
const ROOTS_DIR: &str = "/var/lib/allot/agent";
const KEYS: &[&str] = &[
    "name",
    "dir",
    "servers",
    "token",
    "ca",
    "pool",
    "labels",
    "taints",
    "address",
    "resources",
    "keep_tasks_for",
    "output_limit",
    "cache_limit",
    "task_user",
    "run_as_owner",
    "cgroups",
    "max_processes",
    "log_format",
    "otlp",
    "metrics_listen",
];

/// Offer this machine to a cluster, and run its tasks
///
/// Tasks outlive the agent, so it can be restarted at any time. It finds the servers and a token as a client
/// does, unless they are given here. Flags override variables, which override the file. ALLOT_LOG sets what is
/// logged, as in ALLOT_LOG=allot=debug.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ALLOT_TOKEN=... allot agent --servers s1:7340,s2:7340,s3:7340
  allot agent --name big1 --pool highmem --resources memory=500Gi,licence=4 --label rack=r7
  allot agent --config /etc/allot/agent.toml")]
pub struct Agent {
    /// A file of these settings
    #[arg(long, env = "ALLOT_AGENT_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The servers, or their load balancer [env: ALLOT_SERVERS]
    #[arg(long, value_name = "URL,...", value_delimiter = ',', value_parser = server_url)]
    servers: Option<Vec<String>>,
    /// The authorities that may vouch for the servers [env: ALLOT_CA] [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    tether: Tether,
    /// Stop, with all tasks, when this process has gone
    #[arg(long, hide = true)]
    follows: Option<i32>,
}

#[derive(clap::Args, Default)]
struct Settings {
    /// Unique among the nodes [default: the host's name]
    #[arg(long, env = "ALLOT_NAME", value_parser = parse_name)]
    name: Option<String>,
    /// Where tasks' directories and output are kept [default: ~/.local/share/allot/agent; for root, /var/lib/allot/agent]
    #[arg(long, env = "ALLOT_DIR")]
    dir: Option<PathBuf>,
    /// What to offer, as in cpu=8,memory=16Gi [default: the machine's CPU, memory and GPUs]
    #[arg(long, env = "ALLOT_RESOURCES", value_name = "K=N,...", value_delimiter = ',')]
    #[arg(value_parser = Resources::parse_one)]
    resources: Vec<(Resource, u64)>,
    /// The pool to join [default: default]
    #[arg(long, env = "ALLOT_POOL", value_parser = parse_name)]
    pool: Option<String>,
    /// A label for the node (repeatable)
    #[arg(long = "label", env = "ALLOT_LABELS", value_name = "K=V", value_delimiter = ',', value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// Take only tasks that tolerate this (repeatable)
    #[arg(long = "taint", env = "ALLOT_TAINTS", value_name = "K[=V]", value_delimiter = ',')]
    taints: Vec<Taint>,
    /// Where the other members of a gang reach this machine [default: the host's name]
    #[arg(long, env = "ALLOT_ADDRESS", value_name = "HOST")]
    address: Option<String>,
    /// How long an ended task's directory and output are kept [default: 72h]
    #[arg(long, env = "ALLOT_KEEP_TASKS_FOR", value_name = "TIME", value_parser = parse_duration)]
    keep_tasks_for: Option<Duration>,
    /// The most that is kept of each of a task's two streams [default: 16Mi]
    #[arg(long, env = "ALLOT_OUTPUT_LIMIT", value_name = "SIZE", value_parser = parse_size)]
    output_limit: Option<u64>,
    /// The most that is kept of jobs' files and unpacked archives [default: 20Gi]
    #[arg(long, env = "ALLOT_CACHE_LIMIT", value_name = "SIZE", value_parser = parse_size)]
    cache_limit: Option<u64>,
    /// The account of tasks [default: nobody if the agent is root, else its own]
    #[arg(long, env = "ALLOT_TASK_USER", value_name = "NAME")]
    task_user: Option<String>,
    /// Run each task under the account that has its owner's name
    #[arg(long, env = "ALLOT_RUN_AS_OWNER", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    run_as_owner: Option<bool>,
    /// Hold tasks to their requests with cgroups [default: true]
    #[arg(long, env = "ALLOT_CGROUPS", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    cgroups: Option<bool>,
    /// The most processes and threads in one task [default: 4096]
    #[arg(long, env = "ALLOT_MAX_PROCESSES", value_name = "N", value_parser = parse_processes)]
    max_processes: Option<u32>,
    /// Serve Prometheus' metrics here [default: nowhere]
    #[arg(long, env = "ALLOT_METRICS_LISTEN", value_name = "HOST:PORT", value_parser = super::server::parse_listen)]
    metrics_listen: Option<std::net::SocketAddr>,
    #[command(flatten)]
    telemetry: Telemetry,
}

impl Agent {
    pub async fn run(self) -> Result<()> {
        self.tether.fasten(Signal::TERM)?;
        let file = self.config.as_ref().map(|path| files::load(path, Settings::parse)).transpose()?;
        let (file, file_connection) = file.unwrap_or_default();
        let mut token_files = Vec::from_iter(self.config.filter(|_| file_connection.token.is_some()));
        let flagged = Connection { servers: self.servers, ca: self.ca, ..Connection::default() };
        let mut connection = flagged.or(Connection::from_variables()?).or(file_connection);
        if connection.servers.is_none() || connection.token.is_none() {
            token_files.extend(Connection::file().filter(|_| connection.token.is_none()));
            connection = connection.or(Connection::find()?);
        }
        let _logging = self.settings.telemetry.start(&file.telemetry, "allot-agent")?;
        self.settings.metrics_listen.or(file.metrics_listen).map(allot_telemetry::serve).transpose()?;
        let config = self.settings.over(file, &connection)?;
        let dir = config.dir.clone();
        let mut signals = StopSignals::catch()?;
        if geteuid().is_root() && (config.run_as_owner || config.task_user.as_deref() != Some("root")) {
            token_files.iter().try_for_each(|path| close_to_others(path))?;
        }
        let followed = self.follows.map(super::exit_of).transpose()?;
        let mut is_alone = false;
        let stop = async {
            tokio::select! {
                _ = signals.next() => {}
                Some(_) = OptionFuture::from(followed) => is_alone = true,
            }
        };
        let result = allot_agent::run(config, stop).await;
        // With its `dev` killed, nobody else is left to do this.
        if is_alone || self.tether.is_cut() {
            allot_agent::stop_tasks(&dir, Duration::ZERO)?;
        }
        result
    }
}

/// Tasks could read the token in it.
fn close_to_others(path: &Path) -> Result<()> {
    let mode = fs::metadata(path)?.permissions().mode();
    if mode & 0o007 != 0 && path.is_file() {
        fs::set_permissions(path, Permissions::from_mode(mode & !0o007)).with_context(|| {
            format!("every task could read the token in {}; close it to others", path.display())
        })?;
        note!("{} holds a token and was open to everyone, so it has been closed", path.display());
    }
    Ok(())
}

fn parse_processes(text: &str) -> Result<u32, Invalid> {
    // The most that the kernel takes.
    const MOST: u32 = 1 << 22;
    let count = text.trim().parse().ok().filter(|count| (1..=MOST).contains(count));
    count.ok_or_else(|| Invalid(format!("{text:?} is not a number from 1 to {MOST}")))
}

impl Settings {
    fn parse(text: &str, folder: &Path) -> Result<(Self, Connection), ParseError> {
        file::read(text, KEYS, |table| {
            let settings = Self {
                telemetry: Telemetry::read(&table)?,
                metrics_listen: table.read("metrics_listen", like_flag(super::server::parse_listen))?,
                name: table.read("name", like_flag(parse_name))?,
                dir: table.read("dir", |value| Ok(folder.join(value.text()?)))?,
                resources: table.read("resources", Value::amounts)?.unwrap_or_default(),
                pool: table.read("pool", like_flag(parse_name))?,
                labels: table.read("labels", Value::labels)?.into_iter().flatten().collect(),
                taints: table.read("taints", Value::taints)?.into_iter().flatten().collect(),
                address: table.read("address", Value::string)?,
                keep_tasks_for: table.read("keep_tasks_for", Value::duration)?,
                output_limit: table.read("output_limit", like_flag(parse_size))?,
                cache_limit: table.read("cache_limit", like_flag(parse_size))?,
                task_user: table.read("task_user", Value::string)?,
                run_as_owner: table.read("run_as_owner", Value::boolean)?,
                cgroups: table.read("cgroups", Value::boolean)?,
                max_processes: table.read("max_processes", like_flag(parse_processes))?,
            };
            Ok((settings, Connection::read(&table, folder)?))
        })
    }

    fn over(self, file: Self, connection: &Connection) -> Result<Config> {
        let dir = self.dir.or(file.dir).or_else(|| geteuid().is_root().then(|| ROOTS_DIR.into()));
        let dir = super::directory(dir, "agent")?;
        let defaults = Config::new(dir, connection.servers()?.to_vec(), connection.token()?.to_owned());
        let config = Config {
            name: self.name.or(file.name).unwrap_or(defaults.name),
            pool: self.pool.or(file.pool).unwrap_or(defaults.pool),
            labels: file.labels.into_iter().chain(self.labels).collect(),
            taints: file.taints.into_iter().chain(self.taints).collect(),
            address: self.address.or(file.address).unwrap_or(defaults.address),
            resources: file.resources.into_iter().chain(self.resources).collect(),
            keep_tasks_for: self.keep_tasks_for.or(file.keep_tasks_for).unwrap_or(defaults.keep_tasks_for),
            output_limit: self.output_limit.or(file.output_limit).unwrap_or(defaults.output_limit),
            cache_limit: self.cache_limit.or(file.cache_limit).unwrap_or(defaults.cache_limit),
            trust: connection.trust()?,
            task_user: self.task_user.or(file.task_user),
            run_as_owner: self.run_as_owner.or(file.run_as_owner).unwrap_or(defaults.run_as_owner),
            cgroups: self.cgroups.or(file.cgroups).unwrap_or(defaults.cgroups),
            max_processes: self.max_processes.or(file.max_processes).unwrap_or(defaults.max_processes),
            ..defaults
        };
        Resources::from_iter(config.resources.clone()).check_node()?;
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHIPPED: &str = include_str!("../../../config/agent.toml");

    fn load(text: &str, flags: Settings) -> Config {
        let (file, connection) = Settings::parse(text, Path::new("/etc/allot")).unwrap();
        flags.over(file, &Connection { token: Some("t".into()), ca: None, ..connection }).unwrap()
    }

    #[test]
    fn the_shipped_file_has_the_defaults_and_shows_every_key() {
        let config = load(SHIPPED, Settings::default());
        let defaults = Config::new(config.dir.clone(), config.servers.clone(), config.token.clone());
        assert_eq!(format!("{config:?}"), format!("{defaults:?}"));

        let full = crate::daemon::uncommented(SHIPPED);
        assert_eq!(full.parse::<toml::Table>().unwrap().len(), KEYS.len());
        assert_eq!(load(&full, Settings::default()).name, "n1");
    }

    #[test]
    fn flags_override_one_resource_and_leave_the_rest() {
        let flags = Settings { resources: vec![(Resource::Cpu, 500)], ..Settings::default() };
        let config = load("servers = 's1'\nresources = { cpu = 8, memory = '1Ki' }", flags);
        assert_eq!(config.resources, [(Resource::Cpu, 500), (Resource::Memory, 1024)].into());
    }
}

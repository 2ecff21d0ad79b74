use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use allot_api::server_url;
use allot_model::file::{self, ParseError, Value};
use allot_model::{Invalid, parse_duration};
use allot_server::{Config, Credentials};
use anyhow::{Context, Result, bail};
use clap::builder::BoolishValueParser;
use rustix::process::Signal;

use super::{Telemetry, Tether, like_flag, parse_name, parse_size};
use crate::files;
use crate::signals::StopSignals;

const KEYS: &[&str] = &[
    "name",
    "dir",
    "listen",
    "peer_listen",
    "advertise",
    "peer_advertise",
    "cert",
    "key",
    "peer_ca",
    "peer_cert",
    "peer_key",
    "plain_text",
    "cluster",
    "heartbeat",
    "node_timeout",
    "keep_jobs_for",
    "cache_limit",
    "keep_blobs_for",
    "snapshot_after",
    "stop_notice",
    "providers",
    "log_format",
    "otlp",
];

/// Run a server: one of the 1, 3 or 5 that hold the cluster's state and schedule its jobs
///
/// New servers wait until `allot cluster init` joins them. Flags override variables, which override the file.
/// SIGTERM hands over the leadership and finishes calls first; a second signal stops it at once.
/// ALLOT_LOG sets what is logged, as in ALLOT_LOG=allot=debug.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot server --config /etc/allot/server.toml
  allot server --name s1 --dir /var/lib/allot --listen 10.0.0.1:7340 --peer-listen 10.0.0.1:7341 \\
    --cert 10.0.0.1.pem --key 10.0.0.1.key --peer-ca ca.pem")]
pub struct Server {
    /// A file of these settings
    #[arg(long, env = "ALLOT_SERVER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    tether: Tether,
}

#[derive(clap::Args, Default)]
struct Settings {
    /// Unique among the servers [default: the host's name]
    #[arg(long, env = "ALLOT_NAME", value_parser = parse_name)]
    name: Option<String>,
    /// Where the log, snapshots and blobs are kept [default: ~/.local/share/allot/server]
    #[arg(long, env = "ALLOT_DIR")]
    dir: Option<PathBuf>,
    /// For clients and agents [default: 127.0.0.1:7340]
    #[arg(long, env = "ALLOT_LISTEN", value_name = "HOST:PORT", value_parser = parse_listen)]
    listen: Option<SocketAddr>,
    /// For the other servers [default: 127.0.0.1:7341]
    #[arg(long, env = "ALLOT_PEER_LISTEN", value_name = "HOST:PORT", value_parser = parse_listen)]
    peer_listen: Option<SocketAddr>,
    /// Where clients reach this server, if not at --listen
    #[arg(long, env = "ALLOT_ADVERTISE", value_name = "URL", value_parser = server_url)]
    advertise: Option<String>,
    /// Where the other servers reach this one, if not at --peer-listen
    #[arg(long, env = "ALLOT_PEER_ADVERTISE", value_name = "HOST:PORT", value_parser = parse_peer)]
    peer_advertise: Option<String>,
    /// A certificate in PEM, with any intermediates. Clients must then use TLS
    #[arg(long, env = "ALLOT_CERT", value_name = "FILE")]
    cert: Option<PathBuf>,
    /// The key of --cert
    #[arg(long, env = "ALLOT_KEY", value_name = "FILE")]
    key: Option<PathBuf>,
    /// Speak TLS to the other servers, and take only those with a certificate from this authority
    #[arg(long, env = "ALLOT_PEER_CA", value_name = "FILE")]
    peer_ca: Option<PathBuf>,
    /// The certificate shown to the other servers [default: --cert]
    #[arg(long, env = "ALLOT_PEER_CERT", value_name = "FILE")]
    peer_cert: Option<PathBuf>,
    /// The key of --peer-cert
    #[arg(long, env = "ALLOT_PEER_KEY", value_name = "FILE")]
    peer_key: Option<PathBuf>,
    /// Let a port that has no TLS listen off loopback
    #[arg(long, env = "ALLOT_PLAIN_TEXT", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    plain_text: Option<bool>,
    /// Refuse a directory that belongs to any other cluster
    #[arg(long, env = "ALLOT_CLUSTER", value_name = "ID")]
    cluster: Option<String>,
    /// Between an agent's heartbeats [default: 1s]
    #[arg(long, env = "ALLOT_HEARTBEAT", value_name = "TIME", value_parser = parse_duration)]
    heartbeat: Option<Duration>,
    /// The silence after which a node is lost [default: 15s]
    #[arg(long, env = "ALLOT_NODE_TIMEOUT", value_name = "TIME", value_parser = parse_duration)]
    node_timeout: Option<Duration>,
    /// How long a finished job is kept [default: 72h]
    #[arg(long, env = "ALLOT_KEEP_JOBS_FOR", value_name = "TIME", value_parser = parse_duration)]
    keep_jobs_for: Option<Duration>,
    /// The most that the shared cache holds, on each server [default: 100Gi]
    #[arg(long, env = "ALLOT_CACHE_LIMIT", value_name = "SIZE", value_parser = parse_size)]
    cache_limit: Option<u64>,
    /// How long a blob that nothing keeps stays after its last use [default: 7d]
    #[arg(long, env = "ALLOT_KEEP_BLOBS_FOR", value_name = "TIME", value_parser = parse_duration)]
    keep_blobs_for: Option<Duration>,
    /// The log's growth between snapshots [default: 32Mi]
    #[arg(long, env = "ALLOT_SNAPSHOT_AFTER", value_name = "SIZE", value_parser = parse_size)]
    snapshot_after: Option<u64>,
    /// How long to serve on after SIGTERM, so that a balancer can notice [default: 1s]
    #[arg(long, env = "ALLOT_STOP_NOTICE", value_name = "TIME", value_parser = parse_duration)]
    stop_notice: Option<Duration>,
    #[arg(skip)]
    providers: BTreeMap<String, Vec<String>>,
    #[command(flatten)]
    telemetry: Telemetry,
}

impl Server {
    pub async fn run(self) -> Result<()> {
        self.tether.fasten(Signal::KILL)?;
        let file = self.config.map(|path| files::load(&path, Settings::parse)).transpose()?;
        let file = file.unwrap_or_default();
        let _logging = self.settings.telemetry.start(&file.telemetry, "allot-server")?;
        let config = self.settings.over(file)?;

        exit_on_storage_panic(config.dir.clone());
        let mut signals = StopSignals::catch()?;
        allot_server::run(config, async || _ = signals.next().await).await
    }
}

/// The log's library meets some damage with a panic, at times on a thread of its own that others then wait for.
fn exit_on_storage_panic(dir: PathBuf) {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match allot_server::explain_storage_panic(&dir, panic) {
        Some(cause) => {
            crate::show::complain(&anyhow::Error::msg(cause));
            std::process::exit(1);
        }
        None => usual(panic),
    }));
}

impl Settings {
    fn parse(text: &str, folder: &Path) -> Result<Self, ParseError> {
        file::read(text, KEYS, |table| {
            let path = |key| table.read(key, |value| Ok(folder.join(value.text()?)));
            Ok(Self {
                telemetry: Telemetry::read(&table)?,
                name: table.read("name", like_flag(parse_name))?,
                dir: path("dir")?,
                listen: table.read("listen", like_flag(parse_listen))?,
                peer_listen: table.read("peer_listen", like_flag(parse_listen))?,
                advertise: table.read("advertise", like_flag(server_url))?,
                peer_advertise: table.read("peer_advertise", like_flag(parse_peer))?,
                cert: path("cert")?,
                key: path("key")?,
                peer_ca: path("peer_ca")?,
                peer_cert: path("peer_cert")?,
                peer_key: path("peer_key")?,
                plain_text: table.read("plain_text", Value::boolean)?,
                cluster: table.read("cluster", Value::string)?,
                heartbeat: table.read("heartbeat", Value::duration)?,
                node_timeout: table.read("node_timeout", Value::duration)?,
                keep_jobs_for: table.read("keep_jobs_for", Value::duration)?,
                cache_limit: table.read("cache_limit", like_flag(parse_size))?,
                keep_blobs_for: table.read("keep_blobs_for", Value::duration)?,
                snapshot_after: table.read("snapshot_after", like_flag(parse_size))?,
                stop_notice: table.read("stop_notice", Value::duration)?,
                providers: table
                    .read("providers", |providers| {
                        providers.entries()?.into_iter().map(|entry| read_provider(entry, folder)).collect()
                    })?
                    .unwrap_or_default(),
            })
        })
    }

    fn over(self, file: Self) -> Result<Config> {
        let name = match self.name.or(file.name) {
            Some(name) => name,
            None => parse_name(&rustix::system::uname().nodename().to_string_lossy())
                .context("the host's name will not do; give --name")?,
        };
        let defaults = Config::new(name, super::directory(self.dir.or(file.dir), "server")?);
        Ok(Config {
            listen: self.listen.or(file.listen).unwrap_or(defaults.listen),
            peer_listen: self.peer_listen.or(file.peer_listen).unwrap_or(defaults.peer_listen),
            advertise: self.advertise.or(file.advertise),
            peer_advertise: self.peer_advertise.or(file.peer_advertise),
            credentials: credentials("", self.cert.or(file.cert), self.key.or(file.key))?,
            peer_ca: self.peer_ca.or(file.peer_ca),
            peer_credentials: credentials(
                "peer_",
                self.peer_cert.or(file.peer_cert),
                self.peer_key.or(file.peer_key),
            )?,
            plain_text: self.plain_text.or(file.plain_text).unwrap_or(defaults.plain_text),
            cluster: self.cluster.or(file.cluster).filter(|id| !id.is_empty()),
            heartbeat: self.heartbeat.or(file.heartbeat).unwrap_or(defaults.heartbeat),
            node_timeout: self.node_timeout.or(file.node_timeout).unwrap_or(defaults.node_timeout),
            keep_jobs_for: self.keep_jobs_for.or(file.keep_jobs_for).unwrap_or(defaults.keep_jobs_for),
            cache_limit: self.cache_limit.or(file.cache_limit).unwrap_or(defaults.cache_limit),
            keep_blobs_for: self.keep_blobs_for.or(file.keep_blobs_for).unwrap_or(defaults.keep_blobs_for),
            snapshot_after_bytes: self
                .snapshot_after
                .or(file.snapshot_after)
                .unwrap_or(defaults.snapshot_after_bytes),
            stop_notice: self.stop_notice.or(file.stop_notice).unwrap_or(defaults.stop_notice),
            providers: file.providers,
            ..defaults
        })
    }
}

fn credentials(prefix: &str, cert: Option<PathBuf>, key: Option<PathBuf>) -> Result<Option<Credentials>> {
    match (cert, key) {
        (Some(cert), Some(key)) => Ok(Some(Credentials { cert, key })),
        (None, None) => Ok(None),
        _ => bail!("{prefix}cert and {prefix}key go together"),
    }
}

/// A program with a `/` in it starts from the file's folder; any other is looked for on the PATH.
fn read_provider(entry: Value, folder: &Path) -> Result<(String, Vec<String>), ParseError> {
    let mut command = entry.texts(r#"["/usr/local/bin/buy-nodes", "--region", "west"]"#)?;
    let program = command.first_mut().ok_or_else(|| entry.error("the provider's command is empty"))?;
    if program.contains('/') {
        *program = folder.join(&*program).to_string_lossy().into_owned();
    }
    Ok((entry.blame(parse_name(entry.key()))?, command))
}

pub(super) fn parse_listen(text: &str) -> Result<SocketAddr, Invalid> {
    let address =
        text.trim().to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    address
        .ok_or_else(|| Invalid(format!("{text:?} is not an address such as 127.0.0.1:7340 or 0.0.0.0:7340")))
}

/// Looks up no name: a peer's may not resolve until it is up.
fn parse_peer(text: &str) -> Result<String, Invalid> {
    let text = text.trim();
    let sound =
        server_url(text).is_ok_and(|url| url.split_once("://").is_some_and(|(_, address)| address == text));
    sound.then(|| text.to_owned()).ok_or_else(|| Invalid(format!("{text:?} is not written HOST:PORT")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHIPPED: &str = include_str!("../../../config/server.toml");

    fn load(text: &str, flags: Settings) -> Result<Config> {
        flags.over(Settings::parse(text, Path::new("/etc/allot"))?)
    }

    #[test]
    fn the_shipped_file_has_the_defaults_and_shows_every_key() {
        let config = load(SHIPPED, Settings::default()).unwrap();
        assert_eq!(config, Config::new(config.name.clone(), config.dir.clone()));

        let full = crate::daemon::uncommented(SHIPPED);
        assert_eq!(full.parse::<toml::Table>().unwrap().len(), KEYS.len());
        assert_eq!(load(&full, Settings::default()).unwrap().name, "s1");
    }

    #[test]
    fn flags_win_and_paths_start_from_the_file() {
        let flags = Settings { name: Some("b".into()), ..Settings::default() };
        let config = load("name = 'a'\ndir = 'data'\nNode-Timeout = '1m'", flags).unwrap();
        assert_eq!((&*config.name, config.node_timeout.as_secs()), ("b", 60));
        assert_eq!(config.dir, Path::new("/etc/allot/data"));
    }

    #[test]
    fn a_wrong_setting_is_named() {
        let error = |text| load(text, Settings::default()).unwrap_err().to_string();
        assert!(error("\nlisten = 7340").starts_with("line 2: `listen`: \"7340\" is not an address"));
        assert!(error("peer_advertise = 's1'").contains("HOST:PORT"));
    }
}

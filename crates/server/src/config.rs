use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use allot_tls::Credentials;
use anyhow::ensure;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub name: String,
    pub dir: PathBuf,
    /// For clients and agents.
    pub listen: SocketAddr,
    /// For the other servers.
    pub peer_listen: SocketAddr,
    /// The URL at which clients reach this server, if not `listen`.
    pub advertise: Option<String>,
    /// The `HOST:PORT` at which the other servers reach this one, if not `peer_listen`.
    pub peer_advertise: Option<String>,
    /// With these, the client port takes only TLS.
    pub credentials: Option<Credentials>,
    /// With it, servers speak only TLS to each other, and take only certificates from an authority in this file.
    pub peer_ca: Option<PathBuf>,
    /// What is shown to the other servers, if not `credentials`.
    pub peer_credentials: Option<Credentials>,
    /// Allows a port that has no TLS to listen off loopback.
    pub plain_text: bool,
    /// If set, a directory that belongs to another cluster is refused.
    pub cluster: Option<String>,
    /// Between an agent's heartbeats.
    pub heartbeat: Duration,
    /// The silence after which a node is lost.
    pub node_timeout: Duration,
    /// How long a finished job is kept.
    pub keep_jobs_for: Duration,
    /// On the sum of the blobs in the shared cache.
    pub cache_limit: u64,
    /// How long a blob that nothing keeps stays after its last use.
    pub keep_blobs_for: Duration,
    /// The log's growth between snapshots.
    pub snapshot_after_bytes: u64,
    /// How long a server that is stopping goes on serving, so that its balancer can notice.
    pub stop_notice: Duration,
    /// The commands that pools may name: each a program and its arguments.
    pub providers: BTreeMap<String, Vec<String>>,
}

impl Config {
    pub fn new(name: String, dir: PathBuf) -> Self {
        Self {
            name,
            dir,
            listen: ([127, 0, 0, 1], 7340).into(),
            peer_listen: ([127, 0, 0, 1], 7341).into(),
            advertise: None,
            peer_advertise: None,
            credentials: None,
            peer_ca: None,
            peer_credentials: None,
            plain_text: false,
            cluster: None,
            heartbeat: Duration::from_secs(1),
            node_timeout: Duration::from_secs(15),
            keep_jobs_for: Duration::from_secs(72 * 3600),
            cache_limit: 100 << 30,
            keep_blobs_for: Duration::from_secs(7 * 86_400),
            snapshot_after_bytes: 32 << 20,
            stop_notice: Duration::from_secs(1),
            providers: BTreeMap::new(),
        }
    }

    pub(crate) fn check(&self) -> anyhow::Result<()> {
        allot_model::check_identifier("the server's name", &self.name)?;
        ensure!(self.heartbeat >= Duration::from_millis(10), "heartbeat must be at least 10ms");
        ensure!(
            self.node_timeout >= self.heartbeat * 3,
            "node_timeout must be at least three times heartbeat"
        );
        for (listen, advertise, key) in [
            (self.listen, &self.advertise, "advertise"),
            (self.peer_listen, &self.peer_advertise, "peer_advertise"),
        ] {
            ensure!(
                advertise.is_some() || !listen.ip().is_unspecified(),
                "others cannot dial {listen}; set {key} to this machine's own address"
            );
        }
        ensure!(
            self.peer_ca.is_none() || self.peer_tls().is_some(),
            "peer_ca needs cert and key, or peer_cert and peer_key"
        );
        ensure!(self.peer_credentials.is_none() || self.peer_ca.is_some(), "peer_cert needs peer_ca");
        for (listen, has_tls, keys) in [
            (self.listen, self.credentials.is_some(), "cert and key"),
            (self.peer_listen, self.peer_ca.is_some(), "peer_ca, with cert and key"),
        ] {
            ensure!(
                has_tls || self.plain_text || listen.ip().is_loopback(),
                "{listen} would be open to the network without TLS; set {keys} (`allot cluster certs` makes them), \
                 or set plain_text if the network is trusted"
            );
        }
        Ok(())
    }

    pub(crate) fn peer_tls(&self) -> Option<(&Credentials, &PathBuf)> {
        self.peer_credentials.as_ref().or(self.credentials.as_ref()).zip(self.peer_ca.as_ref())
    }
}

//! The settings of `allot server`. A setting's doc comment is also the help of its flag.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allot_api::server_url;
use allot_model::file::{ParseError, Value};
use allot_model::{Bound, Invalid, Resource, check_identifier};
use allot_settings::{
    Kind, address, duration, file_only, host_name, identifier, internal, path, size, switch, text,
};
use allot_tls::Credentials;
use anyhow::{Context, bail, ensure};

use crate::store_url::StoreUrl;

allot_settings::settings! {
    #[derive(Clone, PartialEq)]
    pub struct Config {
        /// This server's name, which must be unique among the servers.
        pub name: String = identifier("NAME").computed_default(host_name(), "the host's name"),
        /// The directory for the Raft log, snapshots and blobs.
        pub dir: PathBuf = path("DIR").computed_default(PathBuf::new(), "~/.local/share/allot/server"),
        /// The address to listen on for clients and agents.
        pub listen: SocketAddr = address().default("127.0.0.1:7340"),
        /// The address to listen on for the other servers.
        pub peer_listen: SocketAddr = address().default("127.0.0.1:7341"),
        /// The URL at which clients reach this server, if that is not --listen.
        pub advertise: Option<String> = Kind::new("URL", server_url).optional(),
        /// The address at which the other servers reach this one, if that is not --peer-listen.
        pub peer_advertise: Option<String> = Kind::new("HOST:PORT", parse_peer).optional(),
        /// The server's certificate in PEM, with any intermediates. Clients must then use TLS.
        cert: Option<PathBuf> = path("FILE").optional(),
        /// The private key of --cert.
        key: Option<PathBuf> = path("FILE").optional(),
        /// Use TLS between servers, and accept only servers with a certificate from a CA in this file.
        pub peer_ca: Option<PathBuf> = path("FILE").optional(),
        /// The certificate to present to the other servers.
        peer_cert: Option<PathBuf> = path("FILE").optional().default_text("--cert"),
        /// The private key of --peer-cert.
        peer_key: Option<PathBuf> = path("FILE").optional(),
        /// Allow a port without TLS to listen on an address other than loopback.
        pub plain_text: bool = switch(),
        /// The file with the key that encrypts users' secrets. It is made with the first secret, and is in no backup.
        pub secrets_key: Option<PathBuf> = path("FILE").optional().default_text("secrets.key in --dir"),
        /// The URL of the OpenID provider at which users sign in, exactly as its ID tokens give it.
        pub oidc_issuer: Option<String> = text("URL").optional().default_text("none"),
        /// The cluster's client id at the provider.
        pub oidc_client_id: Option<String> = text("ID").optional(),
        /// A file with the client's secret, if it has one.
        pub oidc_client_secret_file: Option<PathBuf> = path("FILE").optional(),
        /// The CA certificates with which to verify the provider.
        pub oidc_ca: Option<PathBuf> = path("FILE").optional().default_text("the system's"),
        /// The claim with the user's name. Users must not be able to choose its value.
        pub oidc_user_claim: String = text("CLAIM").default("preferred_username"),
        /// The claim with the user's groups.
        pub oidc_groups_claim: String = text("CLAIM").default("groups"),
        /// The scopes to ask the provider for, beside openid.
        pub oidc_scopes: Vec<String> =
            text("SCOPE,...").list(&["profile", "email"], r#"["profile", "groups"]"#).default_text("profile,email"),
        /// How long a sign-in at the provider lasts.
        pub oidc_token_lifetime: Duration = duration().default("24h"),
        /// Refuse to start if the directory belongs to a cluster with any other id.
        pub cluster: Option<String> = text("ID").optional(),
        /// The interval between an agent's heartbeats.
        pub heartbeat: Duration = duration().default("1s"),
        /// How long a node may be silent before it is marked as lost.
        pub node_timeout: Duration = duration().default("15s"),
        /// How long a task with a workdir runs on after its node is cut off, before it is paused.
        pub pause_after: Duration = duration().default("2m"),
        /// How long a finished job stays in memory, before it moves to the history.
        pub keep_jobs_for: Duration = duration().default("72h"),
        /// How long the logs and outputs of a finished job are kept, unless the job has --keep.
        pub keep_results_for: Duration = duration().default("90d"),
        /// How long the records of finished jobs, their usage and the audit log are kept.
        pub keep_history_for: Duration = duration().default("1826d"),
        /// How much of the blob store one user may fill, as an amount or a percentage.
        pub user_quota: Bound = Kind::new("SIZE", |text| Bound::parse(&Resource::Memory, text)).default("25%"),
        /// Keep blobs in an S3-compatible store, with the keys and the region from the AWS_* variables.
        pub store: Option<StoreUrl> = Kind::new("s3://BUCKET/PREFIX", StoreUrl::parse).optional().default_text("the servers' disks"),
        /// The URL of the S3 service.
        pub store_endpoint: Option<String> = text("URL").optional().default_text("AWS_ENDPOINT_URL, or Amazon's"),
        /// Ask the cloud instance's metadata service for the store's credentials, if no variable gives any.
        pub store_instance_credentials: bool = switch(),
        /// The maximum size of the blob store, on each server's disk or in S3.
        pub cache_limit: u64 = size().default("100Gi"),
        /// How long a blob is kept after its last use, unless it is pinned or a job needs it.
        pub keep_blobs_for: Duration = duration().default("7d"),
        /// Take a snapshot each time the Raft log has grown by this much.
        pub snapshot_after_bytes: u64 = size().default("32Mi").key("snapshot_after"),
        /// How long to keep serving after SIGTERM, so that a load balancer has time to notice.
        pub stop_notice: Duration = duration().default("1s"),
        /// The providers that pools may name. Each is a program and its arguments.
        pub providers: BTreeMap<String, Vec<String>> = file_only(read_providers),
        /// `cert` with `key`. If this is set, the client port accepts only TLS.
        pub credentials: Option<Credentials> = internal(None),
        /// `peer_cert` with `peer_key`. None means that the other servers are shown `credentials`.
        pub peer_credentials: Option<Credentials> = internal(None),
    }
}

impl Config {
    /// Fills in the fields that are derived from the settings. Call it once all of those have been read.
    pub fn complete(&mut self) -> anyhow::Result<()> {
        // A name that the user gave has been checked already, so only the default can fail here.
        check_identifier("the name", &self.name).context("the host's name will not do; give --name")?;
        self.credentials = credentials("", self.cert.clone(), self.key.clone())?;
        self.peer_credentials = credentials("peer_", self.peer_cert.clone(), self.peer_key.clone())?;
        self.cluster.take_if(|id| id.is_empty());
        Ok(())
    }

    pub fn check(&self) -> anyhow::Result<()> {
        check_identifier("the server's name", &self.name)?;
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
        ensure!(
            self.oidc_issuer.is_some() == self.oidc_client_id.is_some(),
            "oidc_issuer and oidc_client_id go together"
        );
        ensure!(!self.oidc_token_lifetime.is_zero(), "oidc_token_lifetime is zero");
        ensure!(self.store_endpoint.is_none() || self.store.is_some(), "store_endpoint needs store");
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

    pub fn peer_tls(&self) -> Option<(&Credentials, &PathBuf)> {
        self.peer_credentials.as_ref().or(self.credentials.as_ref()).zip(self.peer_ca.as_ref())
    }
}

fn credentials(
    prefix: &str,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
) -> anyhow::Result<Option<Credentials>> {
    match (cert, key) {
        (Some(cert), Some(key)) => Ok(Some(Credentials { cert, key })),
        (None, None) => Ok(None),
        _ => bail!("{prefix}cert and {prefix}key go together"),
    }
}

/// A program with a `/` in its name is relative to the file's directory. Any other is looked up on the PATH.
fn read_providers(providers: Value, folder: &Path) -> Result<BTreeMap<String, Vec<String>>, ParseError> {
    let mut commands = BTreeMap::new();
    for entry in providers.entries()? {
        let mut command = entry.texts(r#"["/usr/local/bin/buy-nodes", "--region", "west"]"#)?;
        let program = command.first_mut().ok_or_else(|| entry.error("the provider's command is empty"))?;
        if program.contains('/') {
            *program = folder.join(&*program).to_string_lossy().into_owned();
        }
        entry.locate(check_identifier("the name", entry.key()))?;
        commands.insert(entry.key().to_owned(), command);
    }
    Ok(commands)
}

/// Checks the syntax without a DNS lookup, because a server's name may not resolve until that server is up.
fn parse_peer(text: &str) -> Result<String, Invalid> {
    let text = text.trim();
    let is_valid =
        server_url(text).is_ok_and(|url| url.split_once("://").is_some_and(|(_, rest)| rest == text));
    is_valid.then(|| text.to_owned()).ok_or_else(|| Invalid(format!("{text:?} is not written HOST:PORT")))
}

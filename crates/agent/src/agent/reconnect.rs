//! Decides which server to try next, when to try it, and whether to give up.

use std::error::Error;

use std::time::Duration;

use allot_api::proto;
use allot_tls::Connector;
use anyhow::{Context, bail, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Endpoint;
use tonic::{Code, Status};

use super::session::{Session, root_cause};
use crate::config::Config;
use crate::directory::Directory;

/// The agent leaves a frozen server after the ping interval plus the ping timeout, and loses one `WELCOME_TIMEOUT`
/// more if it connects to that server again. The sum is well below the time after which a silent node is lost.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(3);
/// The time allowed from connecting to the welcome. It doubles once every server has failed, in case they are only
/// slow.
const WELCOME_TIMEOUT: Duration = Duration::from_secs(3);
/// The delay before a retry doubles with each round over the servers. Jitter adds up to as much again.
const FIRST_DELAY: Duration = Duration::from_millis(25);
const MAX_DELAY: Duration = Duration::from_millis(500);

/// The node no longer belongs to this agent.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub enum NodeRevoked {
    /// Another agent has taken over the node.
    NameTaken(String),
    Removed(String),
}

pub struct Reconnector {
    servers: Vec<(String, Endpoint)>,
    connector: Connector,
    authorization: AsciiMetadataValue,
    current: usize,
    /// The number of failures since a stream last worked.
    failures: usize,
    connected: bool,
    has_connected: bool,
    logged_waiting: bool,
}

impl Reconnector {
    pub fn new(Config { servers, token, trust, .. }: &Config) -> anyhow::Result<Self> {
        ensure!(!servers.is_empty(), "no servers are given");
        ensure!(!token.trim().is_empty(), "no token is given");
        let authorization = AsciiMetadataValue::try_from(format!("Bearer {}", token.trim()));
        let mut authorization = authorization.ok().context("the token has a character that no token has")?;
        authorization.set_sensitive(true);
        let endpoints = servers.iter().map(|url| Ok((url.clone(), endpoint(url)?)));
        Ok(Self {
            servers: endpoints.collect::<anyhow::Result<_>>()?,
            connector: Connector { trust: trust.clone(), timeout: 2 * WELCOME_TIMEOUT },
            authorization,
            // A random first choice spreads the nodes over the servers.
            current: rand::random_range(0..servers.len()),
            failures: 0,
            connected: false,
            has_connected: false,
            logged_waiting: false,
        })
    }

    /// Tries the next server once, after a delay if the last try failed.
    pub fn connect(
        &self,
        hello: proto::Hello,
        directory: Directory,
    ) -> impl Future<Output = Result<Session, Status>> + use<> {
        let backoff = ExponentialBuilder::new().with_min_delay(FIRST_DELAY).with_max_delay(MAX_DELAY);
        let mut delays = backoff.without_max_times().with_jitter().with_jitter_seed(rand::random()).build();
        let round = (self.failures / self.servers.len()).min(16);
        let delay = delays.nth(round).filter(|_| self.failures > 0).unwrap_or_default();
        let deadline = if self.failures > self.servers.len() { 2 * WELCOME_TIMEOUT } else { WELCOME_TIMEOUT };
        let server = self.servers[self.current].1.clone();
        let authorization = self.authorization.clone();
        let connector = self.connector.clone();
        async move {
            tokio::time::sleep(delay).await;
            tokio::time::timeout(deadline, Session::open(&server, connector, authorization, hello, directory))
                .await
                .unwrap_or_else(|_| Err(Status::unavailable(format!("no welcome within {deadline:?}"))))
        }
    }

    /// Records that the session has delivered a desired state.
    pub fn succeeded(&mut self) {
        tracing::info!("connected to {}", self.servers[self.current].0);
        self.failures = 0;
        self.connected = true;
        self.logged_waiting = false;
        self.has_connected = true;
    }

    /// Moves on to the next server, or returns an error if the refusal is permanent.
    pub fn failed(&mut self, status: &Status) -> anyhow::Result<()> {
        let server = &self.servers[self.current].0;
        let why = status.source().map_or_else(|| status.message().to_owned(), root_cause);
        let refusal = format!("{server} refused this agent: {why}");
        match status.code() {
            // Servers that replace the old ones recognise this agent only after their backup has been restored.
            Code::Unauthenticated | Code::FailedPrecondition if self.has_connected && !self.connected => {
                if !std::mem::replace(&mut self.logged_waiting, true) {
                    tracing::warn!("{refusal}; trying again, in case of a restore");
                }
            }
            Code::Unauthenticated | Code::FailedPrecondition => bail!(refusal),
            Code::PermissionDenied | Code::InvalidArgument => bail!(refusal),
            Code::AlreadyExists => bail!(NodeRevoked::NameTaken(refusal)),
            Code::NotFound => bail!(NodeRevoked::Removed(why)),
            Code::ResourceExhausted => {
                if !std::mem::replace(&mut self.logged_waiting, true) {
                    tracing::warn!("{why}; waiting");
                }
            }
            _ if self.connected => tracing::info!("left {server}: {why}"),
            _ if self.failures == self.servers.len() => {
                tracing::warn!("cannot reach the cluster ({server}: {why}); trying until it answers");
            }
            _ => tracing::debug!("cannot connect to {server}: {why}"),
        }
        self.connected = false;
        self.failures += 1;
        self.current = (self.current + 1) % self.servers.len();
        Ok(())
    }
}

fn endpoint(url: &str) -> anyhow::Result<Endpoint> {
    let endpoint = Endpoint::from_shared(url.to_owned())
        .ok()
        .filter(|endpoint| matches!(endpoint.uri().scheme_str(), Some("http" | "https")))
        .with_context(|| format!("server {url:?} is not a URL like https://HOST:PORT"))?;
    let pinging = endpoint.http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_TIMEOUT);
    Ok(pinging.keep_alive_while_idle(true))
}

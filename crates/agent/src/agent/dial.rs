//! Which server to try next, when, and whether to go on trying.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use allot_api::proto;
use allot_tls::{Connector, Trust};
use anyhow::{Context, bail, ensure};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Endpoint;
use tonic::{Code, Status};

use super::session::{Session, root_cause};
use crate::directory::Directory;

/// A frozen server is left after the sum of these, and costs one `GREETING` more if it is dialled again.
/// That is still well within the time after which a silent node is lost.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(3);
/// From dialling to the welcome. Doubled once every server has failed, in case they are only slow.
const GREETING: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The node is no longer this agent's.
#[derive(Debug)]
pub enum Dismissed {
    /// Another agent answers for it.
    NameTaken(String),
    Removed(String),
}

impl fmt::Display for Dismissed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::NameTaken(why) | Self::Removed(why)) = self;
        f.write_str(why)
    }
}

impl Error for Dismissed {}

pub struct Dialer {
    servers: Vec<(String, Endpoint)>,
    connector: Connector,
    authorization: AsciiMetadataValue,
    current: usize,
    /// Since a stream last worked.
    failures: usize,
    attending: bool,
    was_welcome: bool,
    told_to_wait: bool,
}

impl Dialer {
    pub fn new(servers: &[String], token: &str, trust: Trust) -> anyhow::Result<Self> {
        ensure!(!servers.is_empty(), "no servers are given");
        ensure!(!token.trim().is_empty(), "no token is given");
        let authorization = AsciiMetadataValue::try_from(format!("Bearer {}", token.trim()));
        let mut authorization = authorization.ok().context("the token has a character that no token has")?;
        authorization.set_sensitive(true);
        Ok(Self {
            servers: servers
                .iter()
                .map(|url| Ok((url.clone(), endpoint(url)?)))
                .collect::<anyhow::Result<_>>()?,
            connector: Connector { trust, timeout: 2 * GREETING },
            authorization,
            // Nodes that share a list spread over it.
            current: rand::random_range(0..servers.len()),
            failures: 0,
            attending: false,
            was_welcome: false,
            told_to_wait: false,
        })
    }

    /// One try at the next server, after a pause if the last one failed.
    pub fn dial(
        &self,
        hello: proto::Hello,
        directory: Directory,
    ) -> impl Future<Output = Result<Session, Status>> + use<> {
        let rounds = (self.failures / self.servers.len()).min(16) as u32;
        let pause = match self.failures {
            0 => Duration::ZERO,
            _ => (FIRST_PAUSE * 2u32.pow(rounds)).min(LONGEST_PAUSE).mul_f64(rand::random_range(0.5..1.0)),
        };
        let deadline = if self.failures > self.servers.len() { 2 * GREETING } else { GREETING };
        let server = self.servers[self.current].1.clone();
        let authorization = self.authorization.clone();
        let connector = self.connector.clone();
        async move {
            tokio::time::sleep(pause).await;
            tokio::time::timeout(deadline, Session::open(&server, connector, authorization, hello, directory))
                .await
                .unwrap_or_else(|_| Err(Status::unavailable(format!("no welcome within {deadline:?}"))))
        }
    }

    /// The session has brought a view.
    pub fn succeeded(&mut self) {
        tracing::info!("connected to {}", self.servers[self.current].0);
        self.failures = 0;
        self.attending = true;
        self.told_to_wait = false;
        self.was_welcome = true;
    }

    /// Moves on to the next server, unless the refusal will not pass.
    pub fn failed(&mut self, status: &Status) -> anyhow::Result<()> {
        let server = &self.servers[self.current].0;
        let why = status.source().map_or_else(|| status.message().to_owned(), root_cause);
        match status.code() {
            // New servers in the old ones' place know this agent only once their backup has been restored.
            Code::Unauthenticated | Code::FailedPrecondition if self.was_welcome && !self.attending => {
                if !std::mem::replace(&mut self.told_to_wait, true) {
                    tracing::warn!("{server} refused this agent: {why}; trying again, in case of a restore");
                }
            }
            Code::Unauthenticated
            | Code::PermissionDenied
            | Code::InvalidArgument
            | Code::FailedPrecondition => {
                bail!("{server} refused this agent: {why}")
            }
            Code::AlreadyExists => bail!(Dismissed::NameTaken(format!("{server} refused this agent: {why}"))),
            Code::NotFound => bail!(Dismissed::Removed(why)),
            Code::ResourceExhausted => {
                if !std::mem::replace(&mut self.told_to_wait, true) {
                    tracing::warn!("{why}; waiting");
                }
            }
            _ if self.attending => tracing::info!("left {server}: {why}"),
            _ if self.failures == self.servers.len() => {
                tracing::warn!("cannot reach the cluster ({server}: {why}); trying until it answers");
            }
            _ => tracing::debug!("cannot attend {server}: {why}"),
        }
        self.attending = false;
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
    Ok(endpoint
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .keep_alive_while_idle(true))
}

//! The agent's end of its connection to the keeper. It starts a keeper if there is none, and retires an outdated one.

mod scope;
mod watchdog;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::process::Stdio;
use std::time::Duration;

use allot_model::format::LATEST;
use anyhow::{Context, bail, ensure};
use bytes::BytesMut;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::time::{Interval, MissedTickBehavior, interval, sleep, timeout};

use self::scope::Scope;
use self::watchdog::Watchdog;
use super::launch::clean_environment;
use crate::config::Config;
use crate::directory::Directory;
use crate::previous_release;
use crate::procfs::Status;
use crate::protocol::{self, Codec, KeeperEvent, KeeperRequest, KeeperState};

/// How long a keeper may take to answer a new connection, or to exit when it is idle.
const TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The reconciler is asked for no more requests while this many bytes wait to be sent.
const MAX_BACKLOG: usize = 64 << 10;
const READ_BYTES: usize = 8 << 10;
/// The variables that the keeper needs beyond a task's environment. The rest may contain the token, and are withheld.
const KEEPER_ENV: [&str; 2] = ["LD_LIBRARY_PATH", "RUST_BACKTRACE"];

pub struct KeeperClient {
    stream: UnixStream,
    codec: Codec,
    incoming: BytesMut,
    outgoing: BytesMut,
    watchdog: Watchdog,
    checks: Interval,
    /// What the keeper was last told of the session with a server.
    is_reachable: bool,
}

impl KeeperClient {
    pub async fn open(directory: &Directory, config: &Config) -> anyhow::Result<(Self, KeeperState)> {
        let silent = |_| anyhow::anyhow!("the keeper of {} does not answer", directory.root().display());
        if let Some(opened) = timeout(TIMEOUT, Self::greet(directory)).await.map_err(silent)?? {
            return Ok(opened);
        }
        let mut words = config.keeper_command.clone();
        words.push(directory.root().into());
        let scope = Scope::find(&words).await;
        let start = async {
            let mut started = start_keeper(directory, config, scope.as_ref())?;
            loop {
                sleep(POLL_INTERVAL).await;
                if let Some(opened) = Self::greet(directory).await? {
                    // Dropping the child leaves it running, and the runtime reaps it.
                    return Ok(opened);
                }
                match started.try_wait()? {
                    None => {}
                    Some(status) if status.code().is_some() => {
                        let log = fs::read_to_string(directory.keeper_log()).unwrap_or_default();
                        let words: Vec<_> = log.split_whitespace().take(100).collect();
                        bail!("the keeper did not start ({status}): {}", words.join(" "));
                    }
                    Some(_killed) => started = start_keeper(directory, config, scope.as_ref())?,
                }
            }
        };
        timeout(TIMEOUT, start).await.map_err(silent)?
    }

    /// Returns the connection to the running keeper and its state, or `None` if no keeper accepts one.
    async fn greet(directory: &Directory) -> anyhow::Result<Option<(Self, KeeperState)>> {
        let Ok(mut client) = Self::connect(directory).await else { return Ok(None) };
        check_version(client.version())?;
        let Ok(KeeperEvent::State(state)) = client.receive().await else { return Ok(None) };
        client.watchdog.keepers_fault.clone_from(&state.fault);
        // The agent has not seen the silence that the watchdog may have noted meanwhile.
        client.watchdog.events.clear();
        Ok(Some((client, state)))
    }

    /// Connects to the keeper and learns its version.
    async fn connect(directory: &Directory) -> io::Result<Self> {
        let sockets = directory.socket_dir()?;
        let Ok(stream) = UnixStream::connect(sockets.join(protocol::SOCKET)).await else {
            let stream = UnixStream::connect(sockets.join(previous_release::SOCKET)).await?;
            return Ok(Self::new(stream, directory));
        };
        let mut client = Self::new(stream, directory);
        client.codec.version = client.receive().await?;
        Ok(client)
    }

    fn new(stream: UnixStream, directory: &Directory) -> Self {
        let keeper = stream.peer_cred().ok().and_then(|peer| Status::of(peer.pid()?));
        // An agent cannot join before its keeper answers, so it has no reason to wait.
        if let Some(stopped) = keeper.filter(|keeper| keeper.is_stopped) {
            let _ = stopped.process.signal(Signal::CONT);
        }
        let mut checks = interval(watchdog::CHECK_INTERVAL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            stream,
            codec: Codec::new(previous_release::VERSION),
            incoming: BytesMut::new(),
            outgoing: BytesMut::new(),
            watchdog: Watchdog::new(directory.clone(), keeper.map(|keeper| keeper.process)),
            checks,
            is_reachable: false,
        }
    }

    pub fn is_of_previous_release(&self) -> bool {
        self.version() == previous_release::VERSION
    }

    /// The keeper's format version, which this connection speaks.
    pub fn version(&self) -> u32 {
        self.codec.version
    }

    /// Tells an idle keeper to exit, and waits until it has released its lock.
    pub async fn shut_down(&mut self, directory: &Directory) -> anyhow::Result<()> {
        self.queue(&KeeperRequest::Shutdown { grace: Duration::ZERO })?;
        let exited = async {
            while self.exchange().await.is_ok() {}
            while directory.try_lock_for_keeper()?.is_none() {
                sleep(POLL_INTERVAL).await;
            }
            Ok(())
        };
        timeout(TIMEOUT, exited).await.context("the outdated keeper does not exit")?
    }

    pub fn has_capacity(&self) -> bool {
        self.outgoing.len() < MAX_BACKLOG
    }

    /// Fails only for a request that is too large, or that the keeper's version cannot represent.
    pub fn queue(&mut self, request: &KeeperRequest) -> io::Result<()> {
        let substitute =
            self.is_of_previous_release().then(|| previous_release::substitute(request)).flatten();
        self.codec.put(&mut self.outgoing, substitute.as_ref().unwrap_or(request))?;
        if let KeeperRequest::Start(id, _) = request {
            self.watchdog.start_queued(*id);
        }
        Ok(())
    }

    /// Tells the keeper whether the clients of steps can reach it, if that has changed.
    pub fn set_reachable(&mut self, is_reachable: bool) {
        if std::mem::replace(&mut self.is_reachable, is_reachable) != is_reachable
            && !self.is_of_previous_release()
        {
            let _ = self.queue(&KeeperRequest::Reachable(is_reachable));
        }
    }

    /// Queues a request that may be dropped because it will be repeated. The limit is above [`MAX_BACKLOG`], so
    /// other requests cannot starve it.
    pub fn queue_droppable(&mut self, request: &KeeperRequest) {
        if self.outgoing.len() < 2 * MAX_BACKLOG {
            let _ = self.queue(request);
        }
    }

    /// Waits until some bytes have been sent or received, or the keeper has been checked. It is safe to cancel.
    pub async fn exchange(&mut self) -> io::Result<()> {
        let is_quiet_by_design = self.is_of_previous_release();
        let (mut reader, mut writer) = self.stream.split();
        self.incoming.reserve(READ_BYTES);
        let moved = tokio::select! {
            sent = writer.write_buf(&mut self.outgoing), if !self.outgoing.is_empty() => sent?,
            received = reader.read_buf(&mut self.incoming) => {
                self.watchdog.heard();
                received?
            }
            _ = self.checks.tick() => {
                if is_quiet_by_design && !previous_release::keeper_is_stuck(self.watchdog.keeper) {
                    self.watchdog.heard();
                } else {
                    self.watchdog.check();
                }
                return Ok(());
            }
        };
        if moved == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    /// Returns the next event, if it has already arrived. While the keeper is silent, the watchdog speaks for it.
    pub fn take(&mut self) -> io::Result<Option<KeeperEvent>> {
        if let Some(event) = self.watchdog.events.pop_front() {
            return Ok(Some(event));
        }
        while let Some(event) = self.codec.take(&mut self.incoming)? {
            if self.watchdog.observe(&event) {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        loop {
            if let Some(message) = self.codec.take(&mut self.incoming)? {
                return Ok(message);
            }
            self.exchange().await?;
        }
    }
}

fn check_version(version: u32) -> anyhow::Result<()> {
    let oldest = previous_release::VERSION;
    ensure!(
        (oldest..=LATEST).contains(&version),
        "the running keeper is of version {version}, and this agent speaks versions {oldest} to {LATEST}; \
         run an agent of the keeper's release until the node has no tasks"
    );
    Ok(())
}

/// The agent's own environment may contain the token.
fn clean_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(clean_environment()).stdin(Stdio::null());
    command
}

fn start_keeper(directory: &Directory, config: &Config, scope: Option<&Scope>) -> anyhow::Result<Child> {
    let (program, arguments) =
        config.keeper_command.split_first().context("the keeper's command is empty")?;
    let path = directory.keeper_log();
    let log = File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
    let mut command = scope.map_or_else(|| clean_command(program), |scope| scope.command(program));
    command
        .args(arguments)
        .arg(directory.root())
        .envs(KEEPER_ENV.iter().filter_map(|key| Some((key, std::env::var_os(key)?))))
        .envs((!config.cgroups).then_some((protocol::WITHOUT_CGROUPS, "1")))
        .stdout(Stdio::null())
        .stderr(log)
        .spawn()
        .with_context(|| format!("cannot start the keeper {}", program.display()))
}

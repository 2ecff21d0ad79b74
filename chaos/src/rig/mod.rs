//! The cluster under test: its processes, network, disks and clocks.

mod clock;
mod delay;
mod disk;
mod hosts;
mod network;
mod process;
mod tool;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::sync::Arc;
use std::time::Duration;

use allot_api::{Client, new_token};
use allot_model::NodeState;
use allot_tls::ClusterKey;
use anyhow::{Context, Result, anyhow, ensure};
pub use clock::Clock;
pub use disk::{Disk, STALL_LOCK};
pub use hosts::{BALANCER, NODES, SERVERS};
pub use network::{CLIENTS, Link, Network};
pub use process::{Member, clean_up};
use rustix::process::Signal;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::history::{FaultKind, Record, Recorder, now};
use crate::options::Settings;
use crate::progress::note;

pub const NODE_CPUS: u32 = 4;
/// Allot's default.
pub const NODE_TIMEOUT: Duration = Duration::from_secs(15);
/// The timeout for anything that must happen. It is long, so that a slow machine does not reach it.
pub const TIMEOUT: Duration = Duration::from_secs(120);

const HAPROXY_CFG: &str = include_str!("../../../cluster/haproxy.cfg");
const CLIENT_PORT: u16 = 17340;
const PEER_PORT: u16 = 17341;

pub struct Rig {
    pub network: Network,
    pub disks: BTreeMap<&'static str, Disk>,
    pub clocks: BTreeMap<&'static str, Clock>,
    /// The servers that belong to the cluster now.
    pub voters: watch::Sender<Vec<&'static str>>,
    pub scratch: PathBuf,
    pub out: PathBuf,
    leader: watch::Sender<Option<&'static str>>,
    members: BTreeMap<&'static str, Member>,
    recorder: Arc<Recorder>,
    token: String,
    /// Servers in different network namespaces, with no certificates, need a key in common.
    key: ClusterKey,
}

/// Returns the folder for the files that are removed when the run ends.
pub fn scratch(settings: &Settings) -> PathBuf {
    if settings.isolated { "/run/chaos".into() } else { settings.out.join("scratch") }
}

/// Repeats `attempt` until it succeeds, or returns its last error after [`TIMEOUT`].
pub async fn retry<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(300)).await,
            result => return result,
        }
    }
}

impl Rig {
    pub async fn start(settings: &Settings, servers: usize) -> Result<Self> {
        let scratch = scratch(settings);
        let out = settings.out.clone();
        fs::create_dir_all(&scratch)?;
        fs::create_dir_all(out.join("logs"))?;
        // The binaries are copied, so that a build during the run changes nothing.
        fs::copy(&settings.binary, scratch.join("allot")).context("cannot copy the binary")?;
        fs::copy("/proc/self/exe", scratch.join("allot-chaos"))?;
        fs::write(scratch.join("haproxy.cfg"), HAPROXY_CFG)?;
        let mut rig = Self {
            network: Network::new(settings.isolated).await?,
            disks: BTreeMap::new(),
            clocks: BTreeMap::new(),
            voters: watch::Sender::new(SERVERS[..servers].into()),
            leader: watch::Sender::new(None),
            members: BTreeMap::new(),
            recorder: Arc::new(Recorder::open(&out)?),
            token: new_token(),
            key: ClusterKey::generate()?,
            scratch,
            out,
        };
        for name in SERVERS {
            rig.define_server(name, settings.isolated).await?;
        }
        for name in NODES {
            rig.define_agent(name);
        }
        rig.define_balancer()?;
        rig.bootstrap().await.context("cannot start the cluster")?;
        Ok(rig)
    }

    async fn define_server(&mut self, name: &'static str, isolated: bool) -> Result<()> {
        let disk = Disk::new(self.scratch.join(name), isolated).await?;
        let mut member = self.allot_member(name, "server", &disk.dir());
        let clients = self.address(name);
        let peers = format!("{}:{PEER_PORT}", self.network.ip(name));
        member.args([
            "--listen",
            &clients,
            "--peer-listen",
            &peers,
            "--snapshot-after",
            "128Ki",
            "--plain-text",
        ]);
        if let Some(clock) = Clock::new(self.scratch.join(format!("{name}.clock")))? {
            member.env.extend(clock.variables());
            self.clocks.insert(name, clock);
        }
        self.disks.insert(name, disk);
        self.members.insert(name, member);
        self.install_key(name)
    }

    /// Prepares an empty disk, so that its server can join the cluster even after a loss of power.
    pub fn install_key(&self, server: &str) -> Result<()> {
        let dir = self.disks[server].dir();
        let file = dir.join("cluster.key");
        fs::create_dir_all(&dir)?;
        fs::write(&file, self.key.pem())?;
        file.ancestors()
            .take(3)
            .try_for_each(|path| fs::File::open(path)?.sync_all())
            .context("cannot write the key")
    }

    fn define_agent(&mut self, name: &'static str) {
        let mut member = self.allot_member(name, "agent", &self.scratch.join(name));
        member.args(["--resources", &format!("cpu={NODE_CPUS},memory=64Gi,seat=2,stop_seat=2")]);
        // Its tasks write their marks to the run's own folder.
        if rustix::process::geteuid().is_root() {
            member.args(["--task-user", "root"]);
        }
        member.env.extend(self.connection());
        self.members.insert(name, member);
    }

    fn define_balancer(&mut self) -> Result<()> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let folders = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
        let haproxy = folders.map(|folder| folder.join("haproxy")).find(|path| path.exists());
        let mut member =
            self.new_member(BALANCER, &haproxy.context("haproxy is not installed")?, &self.scratch);
        member.args(["-db", "-f", &self.scratch.join("haproxy.cfg").to_string_lossy()]);
        for name in SERVERS.into_iter().chain([BALANCER]) {
            member.env.push((format!("ALLOT_{}", name.to_uppercase()), self.address(name)));
        }
        self.members.insert(BALANCER, member);
        Ok(())
    }

    fn allot_member(&self, name: &'static str, role: &str, dir: &Path) -> Member {
        let mut member = self.new_member(name, &self.scratch.join("allot"), dir);
        member.args([role, "--name", name, "--dir", &dir.to_string_lossy()]);
        member
    }

    fn new_member(&self, name: &'static str, program: &Path, dir: &Path) -> Member {
        let mut member = Member::new(name, dir, &self.out, self.recorder.clone());
        member.args(self.network.enter(name));
        member.args([program.to_string_lossy()]);
        member
    }

    fn connection(&self) -> [(String, String); 2] {
        [("ALLOT_SERVERS".into(), self.url(BALANCER)), ("ALLOT_TOKEN".into(), self.token.clone())]
    }

    async fn bootstrap(&self) -> Result<()> {
        let voters = self.voters.borrow().clone();
        voters.iter().chain(&[BALANCER]).try_for_each(|name| self.member(name).start())?;
        let client = Client::new(voters.iter().map(|name| self.url(name)))?;
        let key = Some(self.key.signing_key());
        retry(async || Ok(client.init_with_key("admin", &self.token, key).await?)).await?;
        NODES.iter().try_for_each(|name| self.member(name).start())?;
        self.await_nodes().await
    }

    pub async fn await_nodes(&self) -> Result<()> {
        let client = self.client(BALANCER)?;
        retry(async || {
            let nodes = client.nodes().all().await?;
            let ready = nodes.iter().filter(|node| node.state == NodeState::Ready).count();
            ensure!(ready == NODES.len(), "only {ready} nodes are ready");
            Ok(())
        })
        .await
    }

    /// Returns what this machine lacks for that kind of fault, if anything.
    pub fn lacks(&self, kind: FaultKind) -> Option<&'static str> {
        match kind {
            FaultKind::Partition | FaultKind::LostReplies if !self.network.is_isolated() => {
                Some("root and iproute2")
            }
            FaultKind::Delay if !self.network.can_delay() => Some("root, iproute2 and /dev/net/tun"),
            FaultKind::FullDisk | FaultKind::PowerLoss if !self.disks.values().all(Disk::is_isolated) => {
                Some("root, loop devices and e2fsprogs")
            }
            FaultKind::Clock if self.clocks.is_empty() => Some("libfaketime"),
            _ => None,
        }
    }

    pub fn record(&self, record: Record) {
        self.recorder.record(record);
    }

    /// Returns the value, or records the error as a failure to make progress.
    pub fn require<T>(&self, what: &str, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.record(Record::Stuck(now(), format!("{what}: {error:#}")))).ok()
    }

    pub fn member(&self, name: &str) -> &Member {
        &self.members[name]
    }

    pub fn url(&self, name: &str) -> String {
        format!("http://{}", self.address(name))
    }

    fn address(&self, name: &str) -> String {
        format!("{}:{CLIENT_PORT}", self.network.ip(name))
    }

    /// An admin's client that knows only one server, or only the balancer.
    pub fn client(&self, name: &str) -> Result<Client> {
        Ok(Client::new([self.url(name)])?.with_token(&self.token)?)
    }

    /// Runs the command line, through the balancer.
    pub async fn allot(&self, line: &str) -> Result<Output> {
        let mut command = Command::new(self.scratch.join("allot"));
        command.args(line.split_whitespace()).env_clear().envs(self.connection());
        let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
        Ok(timeout(TIMEOUT, output).await.map_err(|_| anyhow!("`allot {line}` hangs"))??)
    }

    /// Repeats a command until it succeeds, as its user would.
    pub async fn retry_command(&self, line: &str) -> Result<()> {
        retry(async || {
            let output = self.allot(line).await?;
            let said = String::from_utf8_lossy(&output.stderr);
            note(format_args!("    allot {line}: {}", said.lines().last().unwrap_or("done")));
            ensure!(output.status.success(), "`allot {line}`: {}", said.trim());
            Ok(())
        })
        .await
    }

    /// Returns the leader that was last seen, for choosing the targets of faults.
    pub fn leader(&self) -> Option<&'static str> {
        *self.leader.borrow()
    }

    pub async fn follow_leader(self: Arc<Self>) -> Result<()> {
        let clients: Vec<_> = SERVERS.iter().map(|name| self.client(name)).collect::<Result<_>>()?;
        let mut asked = 0;
        loop {
            let client = clients[asked].clone().retrying_for(Duration::ZERO);
            let view = timeout(Duration::from_millis(2500), client.cluster()).await.ok().and_then(Result::ok);
            let said = view.map(|view| SERVERS.into_iter().find(|name| view.leader.as_deref() == Some(name)));
            if let Some(leader) = said.filter(|leader| *leader != self.leader()) {
                self.leader.send_replace(leader);
                self.record(Record::Leader(now(), leader.map(Into::into)));
            }
            if said.flatten().is_none() {
                asked = (asked + 1) % SERVERS.len();
            }
            sleep(Duration::from_millis(if said.is_some() { 300 } else { 50 })).await;
        }
    }

    /// Starts every member that should be running and is not, so that one unexpected exit causes no further
    /// violations.
    pub fn restart_stopped_members(&self) -> Result<()> {
        let voters = self.voters.borrow();
        voters.iter().chain(&NODES).chain(&[BALANCER]).try_for_each(|name| self.member(name).start())
    }

    pub async fn stop(&self) -> Result<()> {
        for member in self.members.values() {
            member.signal(Signal::KILL);
            member.exited().await;
        }
        for node in NODES {
            let kept = self.out.join(format!("logs/{node}-keeper.log"));
            fs::copy(self.scratch.join(node).join("keeper/log"), &kept)
                .context("cannot keep a keeper's log")?;
            self.record(Record::Exit(process::killed_exit(&format!("{node}'s keeper"), &fs::read(kept)?)));
        }
        Ok(())
    }
}

//! Servers that can be stopped, frozen and wiped.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use allot_raft::{Applied, Config, Error, Handler, Member, OpenError, Replica};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use crate::journal::{Journal, View};

/// Only a test that has already failed waits this long.
const GIVE_UP: Duration = Duration::from_secs(60);

pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match check().await {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    };
    tokio::time::timeout(GIVE_UP, poll).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Answers with its server's name and the request, unless asked to refuse or to hang.
struct Echo(String);

impl Handler for Echo {
    fn handle(&self, request: Bytes) -> BoxFuture<'static, Result<Bytes, String>> {
        match &request[..] {
            b"refuse" => std::future::ready(Err("told to".into())).boxed(),
            b"hang" => std::future::pending().boxed(),
            _ => std::future::ready(Ok([self.0.as_bytes(), &request].concat().into())).boxed(),
        }
    }
}

pub struct Server {
    pub config: Config,
    address: SocketAddr,
    replica: Option<Replica>,
    view: Arc<Mutex<View>>,
    /// Each server has a runtime with one thread, so that it can be frozen like a process.
    runtime: Option<Runtime>,
    _dir: TempDir,
}

impl Server {
    /// Returns a stopped server. It has its own loopback address, so nothing takes its port while it is down.
    pub fn new(name: &str) -> Self {
        let host = Ipv4Addr::new(127, rand::random_range(1..255), rand::random(), rand::random_range(1..255));
        let address = std::net::TcpListener::bind((host, 0)).unwrap().local_addr().unwrap();
        let dir = TempDir::new().unwrap();
        let config =
            Config::new(dir.path().join("raft"), name.into(), address.to_string(), format!("http://{name}"));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        Self { config, address, replica: None, view: Arc::default(), runtime: runtime.ok(), _dir: dir }
    }

    pub async fn started(name: &str) -> Self {
        let mut server = Self::new(name);
        server.start().await.unwrap();
        server
    }

    pub async fn start(&mut self) -> Result<(), OpenError> {
        let config = self.config.clone();
        let address = self.address;
        let journal = Journal::default();
        self.view = journal.view.clone();
        let open = async move {
            let echo = Arc::new(Echo(config.name.clone()));
            Replica::open(config, TcpListener::bind(address).await.unwrap(), Box::new(journal), echo).await
        };
        self.replica = Some(self.runtime.as_ref().unwrap().spawn(open).await.unwrap()?);
        Ok(())
    }

    pub async fn stop(&mut self) {
        self.replica.take().unwrap().shutdown().await;
    }

    /// Drops the replica without shutting it down.
    pub fn drop_replica(&mut self) {
        self.replica = None;
    }

    /// Freezes the server until the result is dropped. Its connections stay open but silent.
    pub async fn freeze(&self) -> mpsc::Sender<()> {
        let (thaw, thawed) = mpsc::channel();
        let (report, frozen) = oneshot::channel();
        self.runtime.as_ref().unwrap().spawn(async move {
            report.send(()).unwrap();
            thawed.recv().ok();
        });
        frozen.await.unwrap();
        thaw
    }

    /// Changes the identity of a stopped server, and gives it the right checksum.
    pub fn edit_identity(&self, edit: impl FnOnce(String) -> String) {
        let path = self.config.dir.join("identity.toml");
        let marker = "\n# Do not edit. CRC-32: ";
        let text = edit(std::fs::read_to_string(&path).unwrap().split_once(marker).unwrap().0.to_owned());
        std::fs::write(path, format!("{text}{marker}{:08x}\n", crc32fast::hash(text.as_bytes()))).unwrap();
    }

    pub fn replica(&self) -> &Replica {
        self.replica.as_ref().unwrap()
    }

    pub fn leader_period(&self) -> Option<u64> {
        self.replica.as_ref()?.leadership().borrow().leader_period
    }

    pub fn view(&self) -> View {
        self.view.lock().unwrap().clone()
    }

    /// Retries until the proposal is acknowledged, so it may be applied more than once.
    pub async fn write(&self, proposal: impl Into<Bytes>) -> Applied {
        let proposal = proposal.into();
        eventually("a write", async || unless_electing(self.replica().propose(proposal.clone()).await)).await
    }

    /// A linearizable read.
    pub async fn read(&self) -> View {
        let index =
            eventually("a barrier", async || unless_electing(self.replica().read_barrier().await)).await;
        let view = self.view();
        assert!(view.index >= index);
        view
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

/// Returns None for the errors that an election can cause.
pub fn unless_electing<T>(outcome: Result<T, Error>) -> Option<T> {
    match outcome {
        Ok(value) => Some(value),
        Err(Error::NoLeader | Error::NotLeader | Error::Unknown) => None,
        Err(error) => panic!("{error}"),
    }
}

pub fn members(servers: &[Server]) -> Vec<Member> {
    servers.iter().map(|server| server.replica().me()).collect()
}

/// Running servers called s0, s1 and so on, with empty directories.
pub async fn empty_servers(count: usize, configure: impl Fn(&mut Config)) -> Vec<Server> {
    let mut servers: Vec<_> = (0..count).map(|number| Server::new(&format!("s{number}"))).collect();
    for server in &mut servers {
        configure(&mut server.config);
        server.start().await.unwrap();
    }
    servers
}

/// A cluster of which every member has applied the first entries.
pub async fn cluster_with(count: usize, configure: impl Fn(&mut Config)) -> Vec<Server> {
    let servers = empty_servers(count, configure).await;
    servers[0].replica().bootstrap(members(&servers)).await.unwrap();
    for server in &servers {
        eventually("the bootstrap to be applied", async || server.replica().read_barrier().await.ok()).await;
    }
    servers
}

pub async fn cluster(count: usize) -> Vec<Server> {
    cluster_with(count, |_| {}).await
}

pub async fn leader(servers: &[Server]) -> usize {
    eventually("a leader", async || servers.iter().position(|server| server.leader_period().is_some())).await
}

pub async fn transfer_leadership(servers: &[Server], transferee: usize) {
    let id = servers[transferee].replica().me().id;
    eventually("the transferee to lead", async || {
        servers[leader(servers).await].replica().transfer_leadership(Some(id)).await.ok()?;
        servers[transferee].leader_period()
    })
    .await;
}

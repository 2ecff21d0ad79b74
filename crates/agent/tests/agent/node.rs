//! An agent in this process, with its keeper and tasks outside it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allot_agent::Config;
use rustix::process::{Pid, Signal};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::server::{Peer, Server, Task, full, task};
use crate::{soon, until};

pub const TOKEN: &str = "the-node's-secret";

pub struct Node {
    pub config: Config,
    pub server: Server,
    agent: Option<(oneshot::Sender<()>, JoinHandle<anyhow::Result<()>>)>,
    temp: tempfile::TempDir,
}

impl Node {
    /// Creates a node without starting its agent.
    pub async fn new() -> Self {
        let temp = tempfile::tempdir().unwrap();
        let server = Server::start().await;
        // This path is too long for a socket address.
        let dir = temp.path().join("long".repeat(40));
        let mut config = Config::new(dir, vec![server.url.clone()], TOKEN.into());
        config.name = "n1".into();
        config.task_user = rustix::process::geteuid().is_root().then(|| "root".into());
        config.shared = true;
        config.keeper_command = vec![env!("CARGO_BIN_EXE_allot-test-keeper").into()];
        Self { config, server, agent: None, temp }
    }

    pub async fn connected() -> (Self, Peer) {
        let mut node = Self::new().await;
        let peer = node.connect(1, &[]).await;
        (node, peer)
    }

    pub fn start(&mut self) {
        let (stop, stopped) = oneshot::channel();
        let run = allot_agent::run(self.config.clone(), async { _ = stopped.await });
        self.agent = Some((stop, tokio::spawn(run)));
    }

    /// Starts the agent, and sends it a full desired state.
    pub async fn connect(&mut self, index: u64, tasks: &[&Task]) -> Peer {
        self.start();
        self.server.accept(full(index, tasks)).await
    }

    /// The agent does nothing when it exits, so to the keeper this looks like a crash.
    pub async fn stop_agent(&mut self) {
        let (stop, agent) = self.agent.take().unwrap();
        drop(stop);
        soon("the agent to exit", agent).await.unwrap().unwrap();
    }

    /// Waits for the agent to fail, and returns its error.
    pub async fn fault(&mut self) -> String {
        let (_stop, agent) = self.agent.take().unwrap();
        format!("{:#}", soon("the agent to give up", agent).await.unwrap().unwrap_err())
    }

    pub async fn stop_tasks(&self, grace: Duration) {
        let dir = self.config.dir.clone();
        tokio::task::spawn_blocking(move || allot_agent::stop_tasks(&dir, grace)).await.unwrap().unwrap();
    }

    /// Where scripts and tests leave files for each other.
    pub fn shared(&self) -> &Path {
        self.temp.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.shared().join(name)
    }

    /// A script that runs in the shared directory, where `await FILE` waits for a file.
    pub fn script(&self, job: u64, script: &str) -> Task {
        let prelude = r#"await() { until [ -s "$1" ]; do sleep 0.01; done; }"#;
        let mut task = task(job, &["sh", "-c", &format!("{prelude}\n{script}")]);
        task.launch.workdir = Some(self.shared().to_str().unwrap().into());
        task
    }

    pub fn write(&self, name: &str) {
        fs::write(self.path(name), "written\n").unwrap();
    }

    /// Waits for a script to write whole lines to the file.
    pub async fn lines(&self, name: &str) -> String {
        let read = || fs::read_to_string(self.path(name)).unwrap_or_default();
        until(name, || read().ends_with('\n')).await;
        read()
    }

    /// The process whose pid a script writes to the file.
    pub async fn process(&self, name: &str) -> Process {
        Process(self.lines(name).await.trim().parse().unwrap())
    }

    /// Finds the keeper by running a task that prints its parent's pid.
    pub async fn keeper(&self, peer: &mut Peer) -> Process {
        peer.run(&self.script(999, "echo $PPID > keeper")).await;
        self.process("keeper").await
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // An agent that still runs is on this thread, so it cannot exit and release its lock.
        let _ = fs::remove_file(self.config.dir.join("agent.lock"));
        let stopped = allot_agent::stop_tasks(&self.config.dir, Duration::ZERO);
        assert!(stopped.is_ok() || std::thread::panicking(), "{stopped:?}");
    }
}

#[derive(Clone, Copy)]
pub struct Process(pub i32);

impl Process {
    pub fn is_running(self) -> bool {
        fs::read_to_string(format!("/proc/{}/stat", self.0)).is_ok_and(|stat| !stat.contains(") Z "))
    }

    pub fn is_stopped(self) -> bool {
        fs::read_to_string(format!("/proc/{}/stat", self.0)).is_ok_and(|stat| stat.contains(") T "))
    }

    pub async fn gone(self) {
        until("a process to exit", || !self.is_running()).await;
    }

    pub fn signal(self, signal: Signal) {
        rustix::process::kill_process(Pid::from_raw(self.0).unwrap(), signal).unwrap();
    }
}

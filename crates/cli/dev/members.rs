//! The processes of a development cluster: started, restarted and stopped.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::select;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::files;
use crate::show::{note, printable};

const RESTART_DELAY: Duration = Duration::from_secs(1);
/// From SIGTERM to SIGKILL, for members and for tasks.
const MEMBER_GRACE: Duration = Duration::from_secs(2);
const TASK_GRACE: Duration = Duration::from_secs(1);
/// These would point a member at another cluster. Other variables, such as `ALLOT_NODE_TIMEOUT`, pass.
const FOREIGN_VARIABLES: [&str; 15] = [
    "ALLOT_CONFIG",
    "ALLOT_SERVERS",
    "ALLOT_SERVER_CONFIG",
    "ALLOT_AGENT_CONFIG",
    "ALLOT_CLUSTER",
    "ALLOT_ADVERTISE",
    "ALLOT_PEER_ADVERTISE",
    "ALLOT_CA",
    "ALLOT_CERT",
    "ALLOT_KEY",
    "ALLOT_PEER_CA",
    "ALLOT_PEER_CERT",
    "ALLOT_PEER_KEY",
    "ALLOT_TASK_USER",
    "ALLOT_RUN_AS_OWNER",
];

pub struct Member {
    pub name: String,
    pub dir: PathBuf,
    pub flags: Vec<String>,
    /// None for a server.
    pub agent_token: Option<String>,
}

impl Member {
    /// Its own `--dir`, apart from the `pid` and `log` that are kept for it.
    fn data(&self) -> PathBuf {
        self.dir.join("data")
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// A member's death is an error.
    Starting,
    Running,
    Stopping,
}

pub struct Members {
    launcher: Arc<Launcher>,
    phase: watch::Sender<Phase>,
    supervisors: JoinSet<Result<()>>,
    early_deaths: (mpsc::Sender<anyhow::Error>, mpsc::Receiver<anyhow::Error>),
}

struct Launcher {
    program: PathBuf,
    /// Members hold it as their standard input, so that the directory stays locked until the last has gone.
    lock: File,
}

struct Process {
    child: Child,
    /// Where its own part of the log starts.
    log_start: u64,
}

impl Members {
    pub fn new(lock: &File) -> Result<Self> {
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        Ok(Self {
            launcher: Arc::new(Launcher { program, lock: lock.try_clone()? }),
            phase: watch::Sender::new(Phase::Starting),
            supervisors: JoinSet::new(),
            early_deaths: mpsc::channel(1),
        })
    }

    pub fn start(&mut self, member: Member) -> Result<()> {
        let process =
            self.launcher.launch(&member).with_context(|| format!("cannot start {}", member.name))?;
        let supervisor = Supervisor {
            member,
            launcher: self.launcher.clone(),
            phase: self.phase.subscribe(),
            early_deaths: self.early_deaths.0.clone(),
        };
        self.supervisors.spawn(supervisor.run(process));
        Ok(())
    }

    /// Does `work`, or fails with the message of a member that dies first.
    pub async fn unless_one_dies<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        select! {
            biased;
            Some(error) = self.early_deaths.1.recv() => Err(error),
            result = work => result,
        }
    }

    /// From now on a member that dies is restarted.
    pub fn keep_alive(&self) {
        self.phase.send_replace(Phase::Running);
    }

    /// Returns once every member, keeper and task has gone.
    pub async fn stop(self) -> Result<()> {
        self.phase.send_replace(Phase::Stopping);
        self.supervisors.join_all().await.into_iter().collect()
    }
}

impl Launcher {
    fn launch(&self, member: &Member) -> Result<Process> {
        fs::create_dir_all(&member.dir).with_context(|| format!("cannot make {}", member.dir.display()))?;
        let log_path = member.dir.join("log");
        let log = File::options().create(true).append(true).open(&log_path);
        let log = log.with_context(|| format!("cannot write {}", log_path.display()))?;
        let log_start = log.metadata()?.len();

        let mut command = Command::new(&self.program);
        for name in FOREIGN_VARIABLES {
            command.env_remove(name);
        }
        let child = command
            .arg(if member.agent_token.is_some() { "agent" } else { "server" })
            .args(["--name", &member.name, "--dies-with", &std::process::id().to_string(), "--dir"])
            .arg(member.data())
            .args(&member.flags)
            .envs(member.agent_token.iter().map(|token| ("ALLOT_TOKEN", token)))
            .stdin(self.lock.try_clone()?)
            .stdout(log.try_clone()?)
            .stderr(log)
            // So that Ctrl-C reaches only `dev`.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        files::write_private(&member.dir.join("pid"), format!("{}\n", child.id().unwrap_or_default()))?;
        Ok(Process { child, log_start })
    }
}

struct Supervisor {
    member: Member,
    launcher: Arc<Launcher>,
    phase: watch::Receiver<Phase>,
    early_deaths: mpsc::Sender<anyhow::Error>,
}

impl Supervisor {
    async fn run(self, process: Process) -> Result<()> {
        let mut process = Some(process);
        let mut phase = self.phase.clone();
        select! {
            biased;
            _ = phase.wait_for(|phase| *phase == Phase::Stopping) => {}
            () = self.keep_running(&mut process) => {}
        }
        if let Some(process) = process {
            terminate(process.child).await;
        }
        let data = self.member.data();
        let Member { name, dir, agent_token, .. } = self.member;
        let _ = fs::remove_file(dir.join("pid"));
        if agent_token.is_none() {
            return Ok(());
        }
        let stopped = spawn_blocking(move || allot_agent::stop_tasks(&data, TASK_GRACE)).await?;
        stopped.with_context(|| format!("cannot stop the tasks of {name}"))
    }

    async fn keep_running(&self, process: &mut Option<Process>) {
        let name = &self.member.name;
        loop {
            if let Some(Process { child, log_start }) = process {
                let cause = self.cause_of_death(child.wait().await.ok(), *log_start);
                *process = None;
                if *self.phase.borrow() == Phase::Starting {
                    let _ = self.early_deaths.try_send(anyhow!("{name} could not start: {cause}"));
                } else {
                    note!("{name} died and will be restarted: {}", printable(&cause));
                }
            }
            sleep(RESTART_DELAY).await;
            *process =
                self.launcher.launch(&self.member).inspect_err(|error| note!("{name}: {error:#}")).ok();
        }
    }

    /// The member's own message, if it left one.
    fn cause_of_death(&self, status: Option<ExitStatus>, log_start: u64) -> String {
        const TAIL_BYTES: u64 = 8 << 10;
        let mut tail = Vec::new();
        let _ = File::open(self.member.dir.join("log")).and_then(|mut log| {
            log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(TAIL_BYTES).max(log_start)))?;
            log.take(TAIL_BYTES).read_to_end(&mut tail)
        });
        let tail = console::strip_ansi_codes(&String::from_utf8_lossy(&tail)).into_owned();
        let message = tail.lines().rev().find_map(|line| line.strip_prefix("error: ")).map(str::to_owned);
        message.or(status.map(|status| status.to_string())).unwrap_or_else(|| "cause unknown".into())
    }
}

async fn terminate(mut child: Child) {
    // The child is not reaped yet, so its pid is still its own.
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
        // A second signal spares a server its drain. One that is stopped takes no signal until it is continued.
        let _ = [Signal::TERM, Signal::INT, Signal::CONT].map(|signal| kill_process(pid, signal));
    }
    if timeout(MEMBER_GRACE, child.wait()).await.is_err() {
        let _ = child.kill().await;
    }
}

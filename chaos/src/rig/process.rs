//! Servers, agents and the balancer as processes. Every exit is recorded, whether or not the driver caused
//! it.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tokio::process::Command;
use tokio::sync::watch;

use super::clock::Clock;
use crate::history::{Exit, Record, Recorder, now};

#[derive(Clone, Copy)]
struct Running {
    pid: Pid,
    sent: Option<Signal>,
}

pub struct Member {
    pub env: Vec<(String, String)>,
    name: &'static str,
    command: Vec<String>,
    dir: PathBuf,
    log: PathBuf,
    running: watch::Sender<Option<Running>>,
    recorder: Arc<Recorder>,
}

impl Member {
    pub fn new(name: &'static str, dir: &Path, out: &Path, recorder: Arc<Recorder>) -> Self {
        let kept = ["PATH", "ALLOT_LOG"].into_iter();
        Self {
            env: kept.filter_map(|name| Some((name.into(), std::env::var(name).ok()?))).collect(),
            name,
            command: Vec::new(),
            dir: dir.into(),
            log: out.join(format!("logs/{name}.log")),
            running: watch::Sender::new(None),
            recorder,
        }
    }

    pub fn args(&mut self, args: impl IntoIterator<Item: Into<String>>) {
        self.command.extend(args.into_iter().map(Into::into));
    }

    /// Starts the process, unless it is already running.
    pub fn start(&self) -> Result<()> {
        if self.running.borrow().is_some() {
            return Ok(());
        }
        let log = File::options().create(true).append(true).open(&self.log)?;
        let earlier = log.metadata()?.len() as usize;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env_clear().envs(self.env.iter().cloned());
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let mut child = command.spawn().with_context(|| format!("cannot start {}", self.name))?;
        let pid = child.id().and_then(|id| Pid::from_raw(id as i32)).context("a child has no id")?;
        self.running.send_replace(Some(Running { pid, sent: None }));

        let name = self.name;
        let running = self.running.clone();
        let recorder = self.recorder.clone();
        let log = self.log.clone();
        let dir = self.dir.display().to_string();
        tokio::spawn(async move {
            let status = child.wait().await.ok();
            Clock::clean_up_after(pid);
            let log = fs::read(log).unwrap_or_default();
            recorder.record(Record::Exit(Exit {
                sent: running.send_replace(None).and_then(|running| running.sent).map(Signal::as_raw),
                code: status.and_then(|status| status.code()),
                signal: status.and_then(|status| status.signal()),
                dir,
                ..killed_exit(name, log.get(earlier..).unwrap_or_default())
            }));
        });
        Ok(())
    }

    /// The driver has one thread, so the id cannot have been reaped and used again.
    pub fn signal(&self, signal: Signal) {
        self.running.send_modify(|running| {
            let Some(running) = running else { return };
            let _ = kill_process(running.pid, signal);
            if [Signal::KILL, Signal::TERM].contains(&signal) {
                running.sent = Some(signal);
            }
        });
    }

    pub async fn exited(&self) {
        let _ = self.running.subscribe().wait_for(Option::is_none).await;
    }

    pub async fn kill(&self) {
        self.signal(Signal::KILL);
        self.exited().await;
    }
}

/// Returns the exit of a process that the driver killed, and that wrote `log`.
pub fn killed_exit(member: &str, log: &[u8]) -> Exit {
    let log = String::from_utf8_lossy(log);
    let lines: Vec<_> = log.lines().collect();
    let panic = lines.iter().position(|line| line.contains("panicked at"));
    Exit {
        at: now(),
        member: member.into(),
        sent: Some(Signal::KILL.as_raw()),
        signal: Some(Signal::KILL.as_raw()),
        panic: panic.map(|at| lines[at..lines.len().min(at + 2)].join(" ")),
        last_words: lines[lines.len().saturating_sub(3)..].join(" | "),
        ..Exit::default()
    }
}

/// Kills every descendant and removes `scratch`, for runs that have no namespace to do so. The driver is a
/// subreaper, so the orphans of one round are its children in the next.
pub fn clean_up(scratch: &Path) {
    let parent = std::process::id().to_string();
    let child = |entry: fs::DirEntry| {
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        (stat.rsplit_once(')')?.1.split_whitespace().nth(1)? == parent).then_some(())?;
        Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)
    };
    loop {
        let children: Vec<_> =
            fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect();
        if children.is_empty() {
            break;
        }
        for pid in children {
            let _ = kill_process(pid, Signal::KILL);
            let _ = waitpid(Some(pid), WaitOptions::NOHANG);
            Clock::clean_up_after(pid);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    let _ = fs::remove_dir_all(scratch);
}

//! Servers, agents and the balancer as processes. Every exit is recorded, asked for or not.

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

use super::Clock;
use crate::history::{Exit, Record, Recorder, now};

#[derive(Clone, Copy)]
struct Life {
    pid: Pid,
    sent: Option<Signal>,
}

pub struct Member {
    pub env: Vec<(String, String)>,
    name: &'static str,
    command: Vec<String>,
    dir: PathBuf,
    log: PathBuf,
    life: watch::Sender<Option<Life>>,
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
            life: watch::Sender::new(None),
            recorder,
        }
    }

    pub fn args(&mut self, args: impl IntoIterator<Item: Into<String>>) {
        self.command.extend(args.into_iter().map(Into::into));
    }

    /// Does nothing if it is running.
    pub fn start(&self) -> Result<()> {
        if self.life.borrow().is_some() {
            return Ok(());
        }
        let log = File::options().create(true).append(true).open(&self.log)?;
        let earlier = log.metadata()?.len() as usize;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env_clear().envs(self.env.iter().cloned());
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let mut child = command.spawn().with_context(|| format!("cannot start {}", self.name))?;
        let pid = child.id().and_then(|id| Pid::from_raw(id as i32)).context("a child has no id")?;
        self.life.send_replace(Some(Life { pid, sent: None }));

        let name = self.name;
        let life = self.life.clone();
        let recorder = self.recorder.clone();
        let log = self.log.clone();
        let dir = self.dir.display().to_string();
        tokio::spawn(async move {
            let status = child.wait().await.ok();
            Clock::tidy_after(pid);
            let log = fs::read(log).unwrap_or_default();
            recorder.record(Record::Exit(Exit {
                sent: life.send_replace(None).and_then(|life| life.sent).map(Signal::as_raw),
                code: status.and_then(|status| status.code()),
                signal: status.and_then(|status| status.signal()),
                dir,
                ..ending(name, log.get(earlier..).unwrap_or_default())
            }));
        });
        Ok(())
    }

    /// The driver has one thread, so the id cannot have been reaped and used again.
    pub fn signal(&self, signal: Signal) {
        self.life.send_modify(|life| {
            let Some(life) = life else { return };
            let _ = kill_process(life.pid, signal);
            if [Signal::KILL, Signal::TERM].contains(&signal) {
                life.sent = Some(signal);
            }
        });
    }

    pub async fn gone(&self) {
        let _ = self.life.subscribe().wait_for(Option::is_none).await;
    }

    pub async fn kill(&self) {
        self.signal(Signal::KILL);
        self.gone().await;
    }
}

/// The end of a process that the driver killed, and that wrote `log`.
pub fn ending(member: &str, log: &[u8]) -> Exit {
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

/// Cleans up where no namespace does. The driver is a subreaper, so each round's orphans are the next one's children.
pub fn sweep(scratch: &Path) {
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
            Clock::tidy_after(pid);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    let _ = fs::remove_dir_all(scratch);
}

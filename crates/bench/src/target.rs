//! The cluster under test, which consists of real processes on this machine.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use allot_api::Client;
use allot_model::file::{GroupDraft, JobDraft};
use allot_model::{JobId, JobSpec, Progress, Resource};
use anyhow::{Context, Result, ensure};
use serde::Serialize;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

pub const SERVERS: [&str; 3] = ["s1", "s2", "s3"];

pub struct Target<'a> {
    pub client: Client,
    /// An admin's token.
    pub token: &'a str,
    /// The cluster's directory, in the layout of `allot dev`.
    pub dir: &'a Path,
}

/// The highest memory and CPU use among some processes.
#[derive(Serialize)]
pub struct ProcessUsage {
    memory_mib: f64,
    percent_of_a_core: f64,
}

/// Records the CPU time that some processes have used so far, so that their later use can be measured.
pub struct UsageMeter {
    began: Instant,
    members: Vec<(Pid, u64)>,
}

pub fn job(command: &[&str], count: u32, cores: u64) -> Result<JobSpec> {
    let common = GroupDraft {
        command: Some(command.iter().map(ToString::to_string).collect()),
        count: Some(count),
        resources: [(Resource::Cpu, cores * 1000)].into(),
        ..GroupDraft::default()
    };
    Ok(JobDraft { common, ..JobDraft::default() }.resolve()?)
}

impl Target<'_> {
    pub(crate) fn pid(&self, member: &str) -> Result<u32> {
        Ok(std::fs::read_to_string(self.dir.join(member).join("pid"))?.trim().parse()?)
    }

    /// Runs this program as the admin's command line, and returns what it printed.
    pub(crate) async fn run_cli(&self, args: &[&str]) -> Result<String> {
        let output = tokio::process::Command::new(std::env::current_exe()?)
            .env_clear()
            .env("ALLOT_CONFIG", self.dir.join("client.toml"))
            .args(args)
            .output()
            .await?;
        let message = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`allot {}` failed: {message}", args.join(" "));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Counts the elections that the first server has logged.
    pub(crate) fn count_elections(&self) -> Result<usize> {
        let log = std::fs::read_to_string(self.dir.join(SERVERS[0]).join("log"))?;
        let elections = log.matches("is the leader").count();
        ensure!(elections > 0, "elections are counted from the servers' log, which ALLOT_LOG has silenced");
        Ok(elections)
    }

    pub(crate) fn meter(&self, members: &[&str]) -> Result<UsageMeter> {
        let read = |member: &&str| {
            let pid = Pid::from_u32(self.pid(member)?);
            Ok((pid, usage_of(pid).with_context(|| format!("{member} is not running"))?.0))
        };
        Ok(UsageMeter { began: Instant::now(), members: members.iter().map(read).collect::<Result<_>>()? })
    }

    pub(crate) async fn wait_for_success(&self, id: JobId) -> Result<()> {
        let state = self.client.wait(id).await?.state;
        ensure!(state == Progress::Succeeded, "job {id} {state}");
        Ok(())
    }

    /// Measures the time from `began` until a task starts. `submit` is given the task's command, which writes
    /// the time to a file.
    pub(crate) async fn time_to_start(
        &self,
        began: SystemTime,
        submit: impl AsyncFnOnce(&[&str]) -> Result<JobId>,
    ) -> Result<Duration> {
        let file = self.dir.join("started");
        self.wait_for_success(
            submit(&["/bin/sh", "-c", r#"exec date +%s%N >"$0""#, &file.to_string_lossy()]).await?,
        )
        .await?;
        let nanos = std::fs::read_to_string(&file)?.trim().parse()?;
        Ok((SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)).duration_since(began)?)
    }
}

impl UsageMeter {
    /// Returns `None` if any of the processes has died.
    pub fn read(&self) -> Option<ProcessUsage> {
        let mut max_ms = 0;
        let mut max_bytes = 0;
        for (pid, before) in &self.members {
            let (ms, bytes) = usage_of(*pid)?;
            max_ms = max_ms.max(ms.saturating_sub(*before));
            max_bytes = max_bytes.max(bytes);
        }
        Some(ProcessUsage {
            memory_mib: max_bytes as f64 / f64::from(1 << 20),
            percent_of_a_core: max_ms as f64 / 10.0 / self.began.elapsed().as_secs_f64(),
        })
    }
}

/// Returns a process's CPU time in milliseconds and its resident memory in bytes.
fn usage_of(pid: Pid) -> Option<(u64, u64)> {
    let mut system = System::new().ok()?;
    let wanted = ProcessRefreshKind::nothing().with_cpu().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), true, wanted);
    system.process(pid).map(|process| (process.accumulated_cpu_time(), process.memory()))
}

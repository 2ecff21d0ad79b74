//! The cluster that is measured: real processes on this machine.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use allot_api::Client;
use allot_model::file::{GroupDraft, JobDraft};
use allot_model::{JobId, JobSpec, Progress, Resource};
use anyhow::{Context, Result, ensure};
use serde::Serialize;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

pub const SERVERS: [&str; 3] = ["s1", "s2", "s3"];

pub struct Site<'a> {
    pub client: Client,
    /// An admin's.
    pub token: &'a str,
    /// As `allot dev` lays it out.
    pub dir: &'a Path,
}

/// Of the process that took most.
#[derive(Serialize)]
pub struct Cost {
    memory_mib: f64,
    percent_of_a_core: f64,
}

/// The CPU time that some members have had so far.
pub struct Meter {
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

impl Site<'_> {
    pub(crate) fn pid(&self, member: &str) -> Result<u32> {
        Ok(std::fs::read_to_string(self.dir.join(member).join("pid"))?.trim().parse()?)
    }

    /// How many leaders the first server has logged.
    pub(crate) fn terms(&self) -> Result<usize> {
        let log = std::fs::read_to_string(self.dir.join(SERVERS[0]).join("log"))?;
        let terms = log.matches("is the leader").count();
        ensure!(terms > 0, "elections are counted from the servers' log, which ALLOT_LOG has silenced");
        Ok(terms)
    }

    pub(crate) fn meter(&self, members: &[&str]) -> Result<Meter> {
        let read = |member: &&str| {
            let pid = Pid::from_u32(self.pid(member)?);
            Ok((pid, usage_of(pid).with_context(|| format!("{member} is not running"))?.0))
        };
        Ok(Meter { began: Instant::now(), members: members.iter().map(read).collect::<Result<_>>()? })
    }

    pub(crate) async fn finish(&self, id: JobId) -> Result<()> {
        let state = self.client.wait(id).await?.state;
        ensure!(state == Progress::Succeeded, "job {id} {state}");
        Ok(())
    }

    /// From `began` until a task that `submit` is given has read the clock.
    pub(crate) async fn time_to_start(
        &self,
        began: SystemTime,
        submit: impl AsyncFnOnce(&[&str]) -> Result<JobId>,
    ) -> Result<Duration> {
        let file = self.dir.join("started");
        self.finish(submit(&["/bin/sh", "-c", r#"exec date +%s%N >"$0""#, &file.to_string_lossy()]).await?)
            .await?;
        let nanos = std::fs::read_to_string(&file)?.trim().parse()?;
        Ok((SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)).duration_since(began)?)
    }
}

impl Meter {
    /// `None` if one has died.
    pub fn read(&self) -> Option<Cost> {
        let mut most_ms = 0;
        let mut most_bytes = 0;
        for (pid, before) in &self.members {
            let (ms, bytes) = usage_of(*pid)?;
            most_ms = most_ms.max(ms.saturating_sub(*before));
            most_bytes = most_bytes.max(bytes);
        }
        Some(Cost {
            memory_mib: most_bytes as f64 / f64::from(1 << 20),
            percent_of_a_core: most_ms as f64 / 10.0 / self.began.elapsed().as_secs_f64(),
        })
    }
}

/// Milliseconds of CPU, and resident bytes.
fn usage_of(pid: Pid) -> Option<(u64, u64)> {
    let mut system = System::new().ok()?;
    let wanted = ProcessRefreshKind::nothing().with_cpu().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), true, wanted);
    system.process(pid).map(|process| (process.accumulated_cpu_time(), process.memory()))
}

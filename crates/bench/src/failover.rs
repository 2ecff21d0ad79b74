//! Measures how long a cluster is unavailable after its leader is killed.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;

use crate::percentiles::Percentiles;
use crate::target::{Target, job};

const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_PERIOD: Duration = Duration::from_millis(50);

/// Both times are measured from the SIGKILL.
#[derive(Serialize)]
pub struct FailoverResult {
    kills: u32,
    next_submission: Option<Percentiles>,
    next_start: Option<Percentiles>,
}

/// The caller must arrange for each killed server to be restarted.
pub async fn measure_failover(target: &Target<'_>, kills: u32) -> Result<FailoverResult> {
    let mut submissions = Vec::new();
    let mut starts = Vec::new();
    for _ in 0..kills {
        let pid = target.pid(&leader_once_all_have_caught_up(target).await?)?;
        let killed_at = SystemTime::now();
        kill_process(Pid::from_raw(pid.try_into()?).context("the leader has no process")?, Signal::KILL)?;
        let submit = async |command: &[&str]| {
            let id = target.client.submit(&job(command, 1, 1)?).await?.id;
            submissions.push(killed_at.elapsed()?);
            Ok(id)
        };
        starts.push(target.time_to_start(killed_at, submit).await?);
    }
    let [next_submission, next_start] = [submissions, starts].map(Percentiles::of);
    Ok(FailoverResult { kills, next_submission, next_start })
}

async fn leader_once_all_have_caught_up(target: &Target<'_>) -> Result<String> {
    for _ in 0..RECOVERY_TIMEOUT.div_duration_f64(POLL_PERIOD) as u32 {
        let cluster = target.client.cluster().await?;
        let have_caught_up = cluster.servers.windows(2).all(|pair| pair[0].applied == pair[1].applied);
        match cluster.leader {
            Some(leader) if have_caught_up => return Ok(leader),
            _ => tokio::time::sleep(POLL_PERIOD).await,
        }
    }
    bail!("a killed server did not come back in {RECOVERY_TIMEOUT:?}")
}

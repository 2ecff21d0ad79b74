//! How long a cluster stands still when its leader is killed.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;

use crate::site::{Site, job};
use crate::spread::Spread;

const RECOVERY: Duration = Duration::from_secs(60);
const POLL_PERIOD: Duration = Duration::from_millis(50);

/// Both count from the signal.
#[derive(Serialize)]
pub struct FailoverResult {
    kills: u32,
    next_submission: Option<Spread>,
    next_start: Option<Spread>,
}

/// Something must start each killed server again.
pub async fn measure_failover(site: &Site<'_>, kills: u32) -> Result<FailoverResult> {
    let mut submissions = Vec::new();
    let mut starts = Vec::new();
    for _ in 0..kills {
        let pid = site.pid(&leader_of_a_whole_cluster(site).await?)?;
        let killed_at = SystemTime::now();
        kill_process(Pid::from_raw(pid.try_into()?).context("the leader has no process")?, Signal::KILL)?;
        let submit = async |command: &[&str]| {
            let id = site.client.submit(&job(command, 1, 1)?).await?.id;
            submissions.push(killed_at.elapsed()?);
            Ok(id)
        };
        starts.push(site.time_to_start(killed_at, submit).await?);
    }
    Ok(FailoverResult { kills, next_submission: Spread::of(submissions), next_start: Spread::of(starts) })
}

async fn leader_of_a_whole_cluster(site: &Site<'_>) -> Result<String> {
    for _ in 0..RECOVERY.div_duration_f64(POLL_PERIOD) as u32 {
        let cluster = site.client.cluster().await?;
        let is_level = cluster.servers.windows(2).all(|pair| pair[0].applied == pair[1].applied);
        match cluster.leader {
            Some(leader) if is_level => return Ok(leader),
            _ => tokio::time::sleep(POLL_PERIOD).await,
        }
    }
    bail!("a killed server did not come back in {RECOVERY:?}")
}

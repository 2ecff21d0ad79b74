//! How fast one real agent gets through tasks that do nothing, and what a cluster costs that has nothing to do.

use std::time::{Duration, Instant};

use allot_model::limits;
use anyhow::Result;
use serde::Serialize;

use crate::site::{Cost, SERVERS, Site, job};

#[derive(Serialize)]
pub struct TasksResult {
    tasks_per_s: f64,
    tasks: u32,
    seconds: f64,
    /// Afterwards, with every slot taken and a million tasks waiting.
    idle_server: Option<Cost>,
    idle_agent: Option<Cost>,
}

pub async fn measure_tasks(site: &Site<'_>, tasks: u32, rest: Duration) -> Result<TasksResult> {
    let began = Instant::now();
    site.finish(site.client.submit(&job(&["/bin/true"], tasks, 1)?).await?.id).await?;
    let seconds = began.elapsed().as_secs_f64();

    site.client.submit(&job(&["sleep", "86400"], limits::TASKS_PER_JOB.min(1_000_000), 1)?).await?;
    let servers = site.meter(&SERVERS)?;
    let agent = site.meter(&["n1"])?;
    tokio::time::sleep(rest).await;
    let idle_server = servers.read();
    let idle_agent = agent.read();
    Ok(TasksResult { tasks_per_s: f64::from(tasks) / seconds, tasks, seconds, idle_server, idle_agent })
}

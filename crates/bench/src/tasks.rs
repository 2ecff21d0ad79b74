//! Measures how fast one real agent runs tasks that do nothing, and then the resource use of an idle cluster.

use std::time::{Duration, Instant};

use allot_model::limits;
use anyhow::Result;
use serde::Serialize;

use crate::target::{ProcessUsage, SERVERS, Target, job};

#[derive(Serialize)]
pub struct TasksResult {
    tasks_per_s: f64,
    tasks: u32,
    seconds: f64,
    /// This and the next field are measured afterwards, with every slot taken and a million tasks waiting.
    idle_server: Option<ProcessUsage>,
    idle_agent: Option<ProcessUsage>,
}

pub async fn measure_tasks(target: &Target<'_>, tasks: u32, idle_time: Duration) -> Result<TasksResult> {
    let began = Instant::now();
    target.wait_for_success(target.client.submit(&job(&["/bin/true"], tasks, 1)?).await?.id).await?;
    let seconds = began.elapsed().as_secs_f64();

    target.client.submit(&job(&["sleep", "86400"], limits::TASKS_PER_JOB.min(1_000_000), 1)?).await?;
    let servers = target.meter(&SERVERS)?;
    let agent = target.meter(&["n1"])?;
    tokio::time::sleep(idle_time).await;
    let idle_server = servers.read();
    let idle_agent = agent.read();
    Ok(TasksResult { tasks_per_s: f64::from(tasks) / seconds, tasks, seconds, idle_server, idle_agent })
}

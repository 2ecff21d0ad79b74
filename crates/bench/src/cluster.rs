//! Keeps real servers busy with simulated agents, and counts the placements.

use std::cell::{Cell, RefCell};

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allot_model::JobId;
use allot_sim::Workload;
use anyhow::{Result, anyhow};
use futures_util::future::try_join_all;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::percentiles::Percentiles;
use crate::simulated_agents::{self, Tasks};
use crate::target::{ProcessUsage, SERVERS, Target};

const SUBMITTERS: usize = 192;
const POLL_PERIOD: Duration = Duration::from_millis(20);

/// The upper limit on the warm-up, in which the first tasks start and the initial burst passes.
const WARM_UP: Duration = Duration::from_secs(10);

pub struct ClusterLoad {
    pub workload: Workload,
    pub agents_per_connection: u32,
    /// How many tasks are kept live, as a fraction of the number that would fill the nodes.
    pub load: f64,
    pub mean_run: Duration,
    pub duration: Duration,
}

#[derive(Serialize)]
pub struct ClusterResult {
    placements_per_s: f64,
    /// The placement rate that the load would give if no task ever waited.
    offered_per_s: f64,
    placements: u64,
    seconds: f64,
    /// The number of tasks that the agents are running at the end.
    running: u64,
    jobs_submitted: u64,
    elections: usize,
    /// The time until a job is acknowledged.
    submission: Option<Percentiles>,
    /// The time until an agent receives a job's first task, or until the measurement ends if none has.
    start: Option<Percentiles>,
    server: Option<ProcessUsage>,
}

struct Submitted {
    job: JobId,
    at: Instant,
    took: Duration,
}

impl ClusterLoad {
    /// Runs the benchmark on an empty cluster, and calls `report_stage` as each stage begins.
    pub async fn run(self, target: &Target<'_>, report_stage: impl Fn(&str)) -> Result<ClusterResult> {
        let wanted = (self.workload.capacity_in_tasks() as f64 * self.load) as u64;
        target.client.apply_queues(&self.workload.queue_file(), false).await?;
        let nodes = self.workload.nodes;
        let tasks = Tasks { mean_run: self.mean_run, prints: false };
        let (mut agents, counters) =
            simulated_agents::start(target, nodes, self.agents_per_connection, tasks).await?;
        report_stage("The nodes have joined");

        let workload = RefCell::new(self.workload);
        let tasks = Cell::new(0);
        let sent = RefCell::new(Vec::new());
        let submit_lock = tokio::sync::Mutex::new(());
        let submit = async || -> Result<()> {
            loop {
                let guard = submit_lock.lock().await;
                while tasks.get() >= wanted + counters.finished.load(Relaxed) {
                    sleep(POLL_PERIOD).await;
                }
                let (owner, spec) = workload.borrow_mut().job()?;
                let at = Instant::now();
                tasks.set(tasks.get() + spec.task_count());
                drop(guard);
                let job = target.client.submit_for(Some(&owner), &spec).await?.id;
                sent.borrow_mut().push(Submitted { job, at, took: at.elapsed() });
            }
        };
        let measure = async {
            while tasks.get() < wanted || wanted > 0 && sent.borrow().is_empty() {
                sleep(POLL_PERIOD).await;
            }
            sleep(WARM_UP.min(self.duration / 4)).await;
            report_stage("The jobs are submitted; measuring");
            let began = Instant::now();
            let before = counters.placements.load(Relaxed);
            let meter = target.meter(&SERVERS)?;
            let elections_before = target.count_elections()?;
            sleep(self.duration).await;
            let seconds = began.elapsed().as_secs_f64();
            let placements = counters.placements.load(Relaxed) - before;
            let sent = sent.borrow();
            let starts = counters.first_starts.lock();
            let recent = || sent.iter().filter(|job| job.at >= began);
            let wait =
                |job: &Submitted| starts.get(&job.job).map_or(job.at.elapsed(), |start| *start - job.at);
            Ok(ClusterResult {
                placements_per_s: placements as f64 / seconds,
                offered_per_s: wanted as f64 / self.mean_run.as_secs_f64(),
                placements,
                seconds,
                running: counters.running.load(Relaxed),
                jobs_submitted: sent.len() as u64,
                elections: target.count_elections()? - elections_before,
                submission: Percentiles::of(recent().map(|job| job.took).collect()),
                start: Percentiles::of(recent().map(wait).collect()),
                server: meter.read(),
            })
        };
        tokio::select! {
            result = measure => result,
            Err(error) = try_join_all((0..SUBMITTERS).map(|_| submit())) => Err(error),
            Some(ended) = agents.join_next() => Err(ended?.err().unwrap_or_else(|| anyhow!("an agent ended"))),
        }
    }
}

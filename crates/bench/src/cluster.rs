//! Keeps real servers busy with simulated agents, and counts the placements.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allot_model::JobId;
use allot_sim::Workload;
use anyhow::{Result, anyhow};
use futures_util::future::try_join_all;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::fleet::{self, Tally};
use crate::site::{Cost, SERVERS, Site};
use crate::spread::Spread;

const SUBMITTERS: usize = 192;
const PAUSE: Duration = Duration::from_millis(20);

/// The longest wait for the first tasks to start and for their rush to pass.
const WARM_UP: Duration = Duration::from_secs(10);

pub struct ClusterLoad {
    pub workload: Workload,
    pub agents_per_connection: u32,
    /// How many tasks are kept live, as a part of those that would fill the nodes.
    pub load: f64,
    pub mean_run: Duration,
    pub duration: Duration,
}

#[derive(Serialize)]
pub struct ClusterResult {
    placements_per_s: f64,
    /// What the load would give if no task ever waited.
    offered_per_s: f64,
    placements: u64,
    seconds: f64,
    /// At the end, as the agents know.
    running: u64,
    jobs_submitted: u64,
    elections: usize,
    /// Until a job is acknowledged, and until an agent hears of its first task or the time is up.
    submission: Option<Spread>,
    start: Option<Spread>,
    server: Option<Cost>,
}

struct Sent {
    job: JobId,
    at: Instant,
    took: Duration,
}

impl ClusterLoad {
    /// The cluster must be empty. `tell` hears of each stage.
    pub async fn run(self, site: &Site<'_>, tell: impl Fn(&str)) -> Result<ClusterResult> {
        let tally = Arc::<Tally>::default();
        let wanted = (self.workload.room() as f64 * self.load) as u64;
        site.client.apply_queues(&self.workload.queue_file(), false).await?;
        let mut agents =
            fleet::start(site, (self.workload.nodes, self.agents_per_connection), self.mean_run, &tally)
                .await?;
        tell("The nodes have joined");

        let workload = RefCell::new(self.workload);
        let tasks = Cell::new(0);
        let sent = RefCell::new(Vec::new());
        let turn = tokio::sync::Mutex::new(());
        let submit = async || -> Result<()> {
            loop {
                let own_turn = turn.lock().await;
                while tasks.get() >= wanted + tally.finished.load(Relaxed) {
                    sleep(PAUSE).await;
                }
                let (owner, spec) = workload.borrow_mut().job()?;
                let at = Instant::now();
                tasks.set(tasks.get() + spec.task_count());
                drop(own_turn);
                let job = site.client.submit_for(Some(&owner), &spec).await?.id;
                sent.borrow_mut().push(Sent { job, at, took: at.elapsed() });
            }
        };
        let measure = async {
            while tasks.get() < wanted || wanted > 0 && sent.borrow().is_empty() {
                sleep(PAUSE).await;
            }
            sleep(WARM_UP.min(self.duration / 4)).await;
            tell("The jobs are submitted; measuring");
            let began = Instant::now();
            let before = tally.placements.load(Relaxed);
            let meter = site.meter(&SERVERS)?;
            let terms = site.terms()?;
            sleep(self.duration).await;
            let seconds = began.elapsed().as_secs_f64();
            let placements = tally.placements.load(Relaxed) - before;
            let sent = sent.borrow();
            let starts = tally.first_starts();
            let recent = || sent.iter().filter(|job| job.at >= began);
            let wait = |job: &Sent| starts.get(&job.job).map_or(job.at.elapsed(), |start| *start - job.at);
            Ok(ClusterResult {
                placements_per_s: placements as f64 / seconds,
                offered_per_s: wanted as f64 / self.mean_run.as_secs_f64(),
                placements,
                seconds,
                running: tally.running.load(Relaxed),
                jobs_submitted: sent.len() as u64,
                elections: site.terms()? - terms,
                submission: Spread::of(recent().map(|job| job.took).collect()),
                start: Spread::of(recent().map(wait).collect()),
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

//! Fills a cluster's history with short jobs, and measures what that costs a server and a query.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allot_api::Client;
use allot_model::{Identity, JobFilter, JobId, Progress, Role, TokenTerms};
use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::try_join_all;
use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;
use tokio::time::sleep;

use crate::percentiles::Percentiles;
use crate::simulated_agents::{self, Tasks, printed_line};
use crate::target::{SERVERS, Target, job};

/// A server runs only a few hundred of one user's calls at once, so several users submit.
const USERS: usize = 8;
const CALLS_PER_USER: usize = 128;
const NODES: u32 = 50;
/// Submissions pause at this many unfinished jobs, so that the server's memory is not that of a backlog.
const MOST_LIVE_JOBS: u64 = 4_000;
const PROJECTS: u64 = 100;
const POLL_PERIOD: Duration = Duration::from_millis(10);
const REPORT_EVERY: u64 = 100_000;
const QUERY_RUNS: usize = 5;
const RESTART_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Serialize)]
pub struct HistoryResult {
    jobs_per_s: f64,
    jobs: u64,
    filled: Measurements,
    /// From the SIGKILL until the server answers. It is started again after about a second.
    restart_seconds: f64,
    restarted: Measurements,
}

/// Each time is that of a whole run of the command line. The first run, whose caches are cold, is included.
#[derive(Serialize)]
struct Measurements {
    /// The server's resident memory after the queries, and its peak since it started.
    memory_mib: f64,
    peak_memory_mib: f64,
    status_of_oldest: Option<Percentiles>,
    logs_of_oldest: Option<Percentiles>,
    usage: Option<Percentiles>,
    usage_by_label: Option<Percentiles>,
}

/// Measures a new cluster of one server. The caller must arrange for the server to be restarted when it is
/// killed.
pub async fn measure_history(target: &Target<'_>, jobs: u64, report: impl Fn(&str)) -> Result<HistoryResult> {
    let began = Instant::now();
    fill_history(target, jobs, &report).await?;
    let jobs_per_s = jobs as f64 / began.elapsed().as_secs_f64();
    let filled = measure(target).await?;

    report("Restarting the server");
    let pid = Pid::from_raw(target.pid(SERVERS[0])?.try_into()?).context("the server has no process")?;
    let killed_at = Instant::now();
    kill_process(pid, Signal::KILL)?;
    let without_retries = target.client.clone().retrying_for(Duration::ZERO);
    while let Err(error) = without_retries.pools().await {
        ensure!(killed_at.elapsed() < RESTART_TIMEOUT, "the server did not come back: {error}");
        sleep(POLL_PERIOD).await;
    }
    let restart_seconds = killed_at.elapsed().as_secs_f64();
    Ok(HistoryResult { jobs_per_s, jobs, filled, restart_seconds, restarted: measure(target).await? })
}

/// Runs `jobs` jobs on simulated agents, and returns once the cluster has no live job. Each job has one task that
/// prints a line, a label `project` with one of a hundred values, and a label `run` that no other job has.
pub async fn fill_history(target: &Target<'_>, jobs: u64, report: impl Fn(&str)) -> Result<()> {
    let tasks = Tasks { mean_run: Duration::from_millis(1), prints: true };
    let (mut agents, counters) = simulated_agents::start(target, NODES, NODES, tasks).await?;
    let users = try_join_all((0..USERS).map(|number| new_user(target, number))).await?;
    let template = job(&["work"], 1, 1)?;
    let submitted = Cell::new(0);
    let submit = async |client: &Client| {
        while submitted.get() < jobs {
            if submitted.get() >= counters.finished.load(Relaxed) + MOST_LIVE_JOBS {
                sleep(POLL_PERIOD * 10).await;
                continue;
            }
            let number = submitted.get() + 1;
            submitted.set(number);
            let mut spec = template.clone();
            spec.labels.insert("project".into(), format!("p{}", number % PROJECTS));
            spec.labels.insert("run".into(), number.to_string());
            client.submit(&spec).await?;
            if number.is_multiple_of(REPORT_EVERY) {
                report(&format!("{number} jobs are submitted"));
            }
        }
        anyhow::Ok(())
    };
    let run_all = async {
        try_join_all(users.iter().cycle().take(USERS * CALLS_PER_USER).map(submit)).await?;
        let live = JobFilter { states: vec![Progress::Waiting, Progress::Running], ..JobFilter::default() };
        while !target.client.jobs_with(true, live.clone()).all().await?.is_empty() {
            sleep(POLL_PERIOD * 10).await;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        result = run_all => result,
        Some(ended) = agents.join_next() => Err(ended?.err().unwrap_or_else(|| anyhow!("an agent ended"))),
    }
}

/// Returns a new user's client, with connections of its own.
async fn new_user(target: &Target<'_>, number: usize) -> Result<Client> {
    let user = Identity { user: format!("u{number}").into(), groups: Default::default(), role: Role::User };
    let (_, token) = target.client.create_token(&user, &TokenTerms::default()).await?;
    Ok(Client::new(target.client.servers())?.with_token(&token)?)
}

async fn measure(target: &Target<'_>) -> Result<Measurements> {
    let status_of_oldest = time(target, "status 1 --json", "succeeded").await?;
    let logs_of_oldest = time(target, "logs 1", &printed_line(JobId(1))).await?;
    let usage = time(target, "usage --since 30d --json", "cpu_hours").await?;
    let usage_by_label = time(target, "usage --since 30d --by label:project --json", "project").await?;
    let status = std::fs::read_to_string(format!("/proc/{}/status", target.pid(SERVERS[0])?))?;
    let mib = |key: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"));
        anyhow::Ok(line.context("the server is not running")?.trim().parse::<f64>()? / 1024.0)
    };
    Ok(Measurements {
        memory_mib: mib("VmRSS:")?,
        peak_memory_mib: mib("VmHWM:")?,
        status_of_oldest,
        logs_of_oldest,
        usage,
        usage_by_label,
    })
}

/// Times a command, which must print `expected`, so that a quick wrong answer does not count.
async fn time(target: &Target<'_>, line: &str, expected: &str) -> Result<Option<Percentiles>> {
    let args = Vec::from_iter(line.split(' '));
    let mut times = Vec::new();
    for _ in 0..QUERY_RUNS {
        let began = Instant::now();
        let printed = target.run_cli(&args).await?;
        times.push(began.elapsed());
        ensure!(printed.contains(expected), "`allot {line}` printed {printed:?}, without {expected:?}");
    }
    Ok(Percentiles::of(times))
}

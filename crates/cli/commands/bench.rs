use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use allot_bench::{ClusterLoad, Target, measure_failover, measure_history, measure_submit, measure_tasks};
use allot_model::{limits, parse_duration};
use allot_sim::{Workload, measure_core, measure_node_events};
use anyhow::{Result, ensure};
use clap::value_parser;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;
use serde_json::Value;

use crate::dev::{Cluster, ClusterOptions};
use crate::show::{self, Format, note, say};
use crate::signals::StopSignals;

const CORES: u64 = 8;

/// Benchmark Allot on this machine
///
/// No existing cluster is needed. Every benchmark except `core` and `node-events` starts real servers on
/// loopback, which sync their data to the disk under TMPDIR. `history` starts one server, and the others three.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot bench tasks
  allot bench cluster --nodes 10000 --queues 1000")]
pub struct Bench {
    #[command(subcommand)]
    kind: Kind,
}

#[derive(clap::Subcommand)]
enum Kind {
    /// Measure the state machine and the scheduling policy alone, on one thread
    ///
    /// The nodes are kept 90% full, and tasks end at random. A placement counts when it is applied.
    #[command(after_help = "Example:\n  allot bench core --nodes 1000 --queues 100")]
    Core {
        #[command(flatten)]
        size: Size,
        /// How long to measure
        #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
        duration: Duration,
    },
    /// Measure the CPU time that the state machine and the policy take when a node comes or goes
    ///
    /// Jobs of 5 tasks on average fill the nodes, and the rest wait. Further nodes then join, are drained, are lost,
    /// return and are removed.
    #[command(after_help = "Example:\n  allot bench node-events --jobs 4000")]
    NodeEvents {
        /// How many jobs are live
        #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(1..=limits::LIVE_JOBS as i64))]
        jobs: u32,
        /// How many nodes there are at first
        #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u32).range(1..limits::NODES as i64))]
        nodes: u32,
        /// How many leaf queues
        #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=8000))]
        queues: u32,
    },
    /// Measure real servers with simulated agents, connected by real streams
    ///
    /// A placement counts once its agent has received it and its exit has been committed. The rate cannot
    /// exceed `offered_per_s`; a shorter --task-time raises that limit.
    #[command(after_help = "Examples:
  allot bench cluster --nodes 1000 --queues 100 --duration 20s
  allot bench cluster --load 0 --sharing 1           # what idle nodes cost
  allot bench cluster --dir large --duration 10m     # and `ALLOT_CONFIG=large/client.toml allot ui`")]
    Cluster {
        #[command(flatten)]
        size: Size,
        /// How many tasks to keep live, as a percentage of the number that would fill the nodes
        #[arg(long, value_name = "PERCENT", default_value_t = 90, value_parser = value_parser!(u32).range(..=10_000))]
        load: u32,
        /// How long a task runs, on average
        #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration)]
        task_time: Duration,
        /// How long to measure
        #[arg(long, value_name = "TIME", default_value = "20s", value_parser = parse_duration)]
        duration: Duration,
        /// How many simulated agents share one connection; a real agent has a connection to itself
        #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=limits::CALLS_PER_CONNECTION.into()))]
        sharing: u32,
        /// A new directory in which to keep the cluster [default: a temporary one]
        #[arg(long)]
        dir: Option<PathBuf>,
    },
    /// Measure runs of /bin/true on a real agent, and then the CPU and memory of the idle cluster
    #[command(after_help = "Example:\n  allot bench tasks --count 1000")]
    Tasks {
        /// How many tasks to run
        #[arg(long, value_name = "N", default_value_t = 5000, value_parser = value_parser!(u32).range(1..=limits::TASKS_PER_JOB.into()))]
        count: u32,
        /// How many tasks run at once
        #[arg(long, value_name = "N", default_value_t = CORES, value_parser = value_parser!(u64).range(1..=1024))]
        slots: u64,
        /// How long to measure the idle cluster
        #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
        idle: Duration,
    },
    /// Measure the latency from a submission to its process, and then submissions per second
    #[command(after_help = "Example:\n  allot bench submit --count 2000 --clients 8")]
    Submit {
        /// How many starts to time through the API, and again through the command line
        #[arg(long, value_name = "N", default_value_t = 101, value_parser = value_parser!(u32).range(1..=10_000))]
        starts: u32,
        /// How many jobs to submit
        #[arg(long, value_name = "N", default_value_t = 50_000, value_parser = value_parser!(u32).range(1..=limits::JOBS_PER_USER as i64))]
        count: u32,
        /// How many submissions are in flight at once
        #[arg(long, value_name = "N", default_value_t = 600, value_parser = value_parser!(u32).range(1..=4096))]
        clients: u32,
    },
    /// Measure the time from killing the leader to the next submission, and to the next process
    #[command(after_help = "Example:\n  allot bench failover --kills 20")]
    Failover {
        /// How many times to kill the leader
        #[arg(long, value_name = "N", default_value_t = 7, value_parser = value_parser!(u32).range(1..=1000))]
        kills: u32,
    },
    /// Measure a server's memory, `status` and `usage` with many jobs in its history, and again after a restart
    ///
    /// Simulated agents run the jobs. Each job has labels, and one task that prints a line.
    #[command(after_help = "Example:\n  allot bench history --jobs 100000")]
    History {
        /// How many jobs to run
        #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..))]
        jobs: u64,
        /// A new directory in which to keep the cluster [default: a temporary one]
        #[arg(long)]
        dir: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
struct Size {
    /// How many nodes
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=limits::NODES as i64))]
    nodes: u32,
    /// How many leaf queues
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..=8000))]
    queues: u32,
    /// How many tasks a job has, on average
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..=100_000))]
    job_size: u32,
}

impl Size {
    fn workload(&self) -> Workload {
        Workload::new(self.nodes, self.queues, self.job_size)
    }
}

impl Bench {
    pub async fn run(self, format: Format) -> Result<ExitCode> {
        match self.kind {
            Kind::Core { size, duration } => {
                print(measure_core(size.workload(), duration)?, format).map(|()| ExitCode::SUCCESS)
            }
            Kind::NodeEvents { jobs, nodes, queues } => {
                let cpu_time = || clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default();
                let result = measure_node_events(Workload::new(nodes, queues, 5), jobs, cpu_time)?;
                print(result, format).map(|()| ExitCode::SUCCESS)
            }
            Kind::Cluster { size, load, task_time, duration, sharing, dir } => {
                let load = ClusterLoad {
                    workload: size.workload(),
                    agents_per_connection: sharing,
                    load: f64::from(load) / 100.0,
                    mean_run: task_time,
                    duration,
                };
                on_cluster(dir, ClusterOptions::for_a_benchmark(None), format, async |target| {
                    load.run(target, |stage| note!("{stage}")).await
                })
                .await
            }
            Kind::Tasks { count, slots, idle } => {
                on_cluster(None, ClusterOptions::for_a_benchmark(Some(slots)), format, async |target| {
                    measure_tasks(target, count, idle).await
                })
                .await
            }
            Kind::Submit { starts, count, clients } => {
                let measure =
                    async |target: &Target| measure_submit(target, starts, count, clients, CORES).await;
                on_cluster(None, ClusterOptions::for_a_benchmark(Some(CORES)), format, measure).await
            }
            Kind::Failover { kills } => {
                on_cluster(None, ClusterOptions::for_a_benchmark(Some(CORES)), format, async |target| {
                    measure_failover(target, kills).await
                })
                .await
            }
            Kind::History { jobs, dir } => {
                let options = ClusterOptions { servers: Some(1), ..ClusterOptions::for_a_benchmark(None) };
                let measure =
                    async |target: &Target| measure_history(target, jobs, |stage| note!("{stage}")).await;
                on_cluster(dir, options, format, measure).await
            }
        }
    }
}

/// Runs a benchmark on a new development cluster, and prints its result.
async fn on_cluster<T: Serialize>(
    dir: Option<PathBuf>,
    options: ClusterOptions,
    format: Format,
    measure: impl AsyncFnOnce(&Target) -> Result<T>,
) -> Result<ExitCode> {
    ensure!(dir.as_ref().is_none_or(|dir| !dir.exists()), "--dir must be new");
    let mut signals = StopSignals::catch_with_hangup()?;
    let mut cluster = Cluster::open(dir.as_deref(), &options)?;
    let work = async {
        let client = cluster.start_unregistered(None).await?;
        print(measure(&Target { client, token: cluster.token(), dir: cluster.dir() }).await?, format)
    };
    let outcome = tokio::select! {
        outcome = work => outcome.map(|()| ExitCode::SUCCESS),
        code = signals.next() => Ok(code),
    };
    cluster.stop().await.and(outcome)
}

fn print(result: impl Serialize, format: Format) -> Result<()> {
    if format.json { show::json(&result) } else { print_figures("", &serde_json::to_value(result)?) }
}

/// Prints a line for each figure, under its name in the JSON. Rates come first.
fn print_figures(name: &str, value: &Value) -> Result<()> {
    match value {
        Value::Object(parts) => {
            let mut parts = Vec::from_iter(parts);
            parts.sort_by_key(|(key, _)| !key.ends_with("_per_s"));
            parts.into_iter().try_for_each(|(key, part)| print_figures(&format!("{name}.{key}"), part))
        }
        Value::Number(number) => {
            let decimals = if number.is_f64() { 2 } else { 0 };
            say!("{:<40}{:>12.decimals$}", &name[1..], number.as_f64().unwrap_or_default())
        }
        _ => Ok(()),
    }
}

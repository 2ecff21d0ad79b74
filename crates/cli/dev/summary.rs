//! The summary of how the cluster was shared between the jobs of `allot dev`, sampled while they ran.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use allot_api::Client;
use allot_model::{JobView, QueuePath, QueueView, Resource};
use anyhow::Result;
use serde_json::json;

use crate::show::{Format, Table, elapsed, left, optional, right, say};

const SAMPLE_PERIOD: Duration = Duration::from_millis(40);

/// The CPU that each queue used while there was contention, which is while two or more had waiting tasks.
#[derive(Default)]
pub struct Contention {
    seconds: f64,
    /// For each queue, its fraction of the cluster's CPU multiplied by the seconds for which it had that
    /// fraction.
    cpu_seconds: BTreeMap<QueuePath, f64>,
}

impl Contention {
    /// Samples the queues until the future is dropped.
    pub async fn measure(&mut self, client: &Client) -> Result<Infallible> {
        let nodes = client.nodes().all().await?;
        let cluster_cpu = nodes.iter().map(|node| node.capacity.get(&Resource::Cpu)).sum();
        let mut sampled = Instant::now();
        loop {
            tokio::time::sleep(SAMPLE_PERIOD).await;
            let queues = client.queues().await?;
            self.record(&queues, cluster_cpu, std::mem::replace(&mut sampled, Instant::now()).elapsed());
        }
    }

    fn record(&mut self, queues: &[QueueView], cluster_cpu: u64, span: Duration) {
        let leaves = queues.iter().filter(|queue| queue.leaf);
        if cluster_cpu == 0 || leaves.clone().filter(|queue| queue.waiting > 0).count() < 2 {
            return;
        }
        self.seconds += span.as_secs_f64();
        for queue in leaves {
            let fraction = queue.usage.get(&Resource::Cpu) as f64 / cluster_cpu as f64;
            *self.cpu_seconds.entry(queue.path.clone()).or_default() += fraction * span.as_secs_f64();
        }
    }

    fn average_fraction(&self, queue: &QueuePath) -> Option<f64> {
        Some(self.cpu_seconds.get(queue)? / self.seconds)
    }
}

pub fn print(jobs: &[JobView], queues: &[QueueView], contention: &Contention, format: Format) -> Result<()> {
    let weight =
        |job: &JobView| queues.iter().find(|queue| queue.path == job.queue).map(|queue| queue.weight);
    if format.json {
        let entry = |job| json!({ "job": job, "weight": weight(job), "queue_cpu_part": contention.average_fraction(&job.queue) });
        let summary: Vec<_> = jobs.iter().map(entry).collect();
        return say!("{}", json!({ "summary": summary, "competed_s": contention.seconds }));
    }
    let row = |job: &JobView| {
        let fraction = contention.average_fraction(&job.queue);
        let bar = |fraction: f64| "█".repeat((fraction.min(1.0) * 20.0).round() as usize);
        let mut cells = vec![
            left("JOB", &job.name),
            left("QUEUE", &job.queue),
            right("WEIGHT", optional(weight(job))),
            right("TASKS", format_args!("{}/{}", job.tasks.succeeded, job.tasks.total())),
            left("RESULT", job.state).coloured_by(job.state),
            right("TIME", optional(elapsed(job))),
        ];
        if !contention.cpu_seconds.is_empty() {
            cells.push(left(
                "CPU HELD",
                optional(fraction.map(|fraction| format!("{:3.0}% {}", fraction * 100.0, bar(fraction)))),
            ));
        }
        cells
    };
    let table = Table::default().render(jobs.iter().map(row));
    if contention.cpu_seconds.is_empty() {
        return say!("\n{}", table.trim_end());
    }
    say!(
        "\n{table}\nCPU held: the queue's average part of the cluster in the {:.1}s when several queues had tasks waiting.",
        contention.seconds
    )
}

#[cfg(test)]
mod tests {
    use allot_model::{Resources, Weight};

    use super::*;

    fn queue(path: &str, cores: u64, waiting: u64) -> QueueView {
        QueueView {
            path: path.parse().unwrap(),
            leaf: true,
            draining: false,
            created: false,
            starved: false,
            preemption: Default::default(),
            weight: Weight::ONE,
            running: cores,
            waiting,
            running_jobs: 1,
            waiting_jobs: 0,
            usage: [(Resource::Cpu, cores * 1000)].into_iter().collect(),
            share: Resources::ZERO,
            pools: BTreeMap::new(),
            default_time_limit: None,
            max_time_limit: None,
            default_memory_per_cpu: None,
            usage_half_life: None,
            budgets: Vec::new(),
            users: Vec::new(),
        }
    }

    #[test]
    fn only_the_time_when_queues_compete_is_averaged() {
        let mut contention = Contention::default();
        contention.record(&[queue("a", 8, 5), queue("b", 0, 5)], 8000, Duration::from_secs(1));
        contention.record(&[queue("a", 4, 5), queue("b", 4, 5)], 8000, Duration::from_secs(3));
        contention.record(&[queue("a", 0, 0), queue("b", 8, 5)], 8000, Duration::from_secs(60));
        let parts = ["a", "b"].map(|path| contention.average_fraction(&path.parse().unwrap()));
        assert_eq!(parts, [Some(0.625), Some(0.375)]);
    }
}

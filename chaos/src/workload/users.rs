//! The clients that submit, cancel and read.

use std::collections::VecDeque;
use std::time::Duration;

use allot_model::JobRef;
use anyhow::Result;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt};
use tokio::time::Instant;

use super::{Caller, Handle, Workload};
use crate::history::{Job, Queue, Reply};
use crate::rig::BALANCER;

/// The most live jobs of each user, so that the backlog stays short.
const LIVE_JOBS: usize = 3;

impl Workload {
    /// Submits jobs, follows them, cancels some, and reads the outputs and logs of those that succeed.
    pub(super) async fn run_jobs(&self, queue: Queue, mut rng: StdRng) -> Result<()> {
        let caller = self.caller(format!("{queue:?}").to_lowercase(), BALANCER)?;
        let mut live = VecDeque::new();
        // Urgent jobs are rare, so that preemption does not explain every stopped task in the batch queue.
        let (most, submit_chance) = if queue == Queue::Urgent { (1, 0.08) } else { (LIVE_JOBS, 0.6) };
        while self.pause(rng.random_range(50..400)).await {
            if live.len() < most && rng.random_bool(submit_chance) {
                live.extend(self.submit_work(&caller, queue, &mut rng).await?);
            } else if let Some(handle) = live.pop_front() {
                if rng.random_ratio(1, 30) {
                    caller.cancel(&handle).await;
                }
                match caller.status(&handle).await {
                    Reply::Job(job) if !job.is_finished() => live.push_back(handle),
                    Reply::Job(job) if job.failed + job.cancelled == 0 => {
                        caller.outputs(&job).await;
                        if rng.random_bool(0.5) {
                            caller.logs(&job).await;
                        }
                    }
                    Reply::Failed(_) => live.push_back(handle),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    async fn submit_work(&self, caller: &Caller, queue: Queue, rng: &mut StdRng) -> Result<Option<Handle>> {
        let mut input = None;
        if rng.random_ratio(1, 3) {
            // Some blobs are large enough to be uploaded in several pieces.
            let mut bytes =
                vec![0; if rng.random_ratio(1, 12) { 1_200_000 } else { rng.random_range(16..20_000) }];
            rng.fill_bytes(&mut bytes);
            input = caller.upload(&bytes).await?;
            self.blobs.borrow_mut().extend(input);
        } else if rng.random_ratio(1, 4) {
            input = self.blobs.borrow().choose(rng).copied();
            if let Some(digest) = input {
                caller.download(digest).await;
            }
        }
        let (tasks, millis) = match queue {
            Queue::Batch => (rng.random_range(2..=5), rng.random_range(1500..6000)),
            Queue::Urgent => (3, rng.random_range(500..1500)),
            Queue::Plain | Queue::Capped => (rng.random_range(1..=3), rng.random_range(20..1200)),
        };
        let job = Job {
            name: self.new_name(&caller.name),
            queue,
            tasks,
            cpus: if queue == Queue::Urgent || rng.random_ratio(1, 4) { 2 } else { 1 },
            stop: rng.random_ratio(1, 5),
            input: input.map(|digest| digest.to_string()),
            ..Job::default()
        };
        caller.submit(job, Duration::from_millis(millis), "").await
    }

    /// Returns one of a few keys that all clients share. The keys change over time, to keep each one's
    /// history short.
    fn shared_key(&self, rng: &mut StdRng) -> Handle {
        let name = format!("key-{}-{}", self.began.elapsed().as_secs() / 15, rng.random_range(0..2));
        Handle { job: JobRef::Key(name.clone()), name }
    }

    fn parked(&self, caller: &Caller, key: Option<String>) -> Job {
        Job { name: self.new_name(&caller.name), key, tasks: 1, cpus: 1, parked: true, ..Job::default() }
    }

    /// A key is a lock that submitting takes and cancelling frees, so the order of these calls shows in their replies.
    pub(super) async fn contend_for_keys(&self, number: u32, mut rng: StdRng) -> Result<()> {
        let mut caller = self.caller(format!("keys{number}"), BALANCER)?;
        if number == 1 {
            // This client gives up early, and so leaves changes whose outcome is unknown.
            caller.client = caller.client.retrying_for(Duration::from_secs(2));
        }
        while self.pause(rng.random_range(30..300)).await {
            let key = self.shared_key(&mut rng);
            match rng.random_range(0..5) {
                0 | 1 => drop(caller.submit(self.parked(&caller, Some(key.name)), Duration::ZERO, "").await?),
                2 | 3 => drop(caller.cancel(&key).await),
                _ => drop(caller.status(&key).await),
            }
        }
        Ok(())
    }

    /// Reads from one server directly. The balancer would hide a partitioned server that answers from stale
    /// state.
    pub(super) async fn read_from(&self, server: &'static str, mut rng: StdRng) -> Result<()> {
        let mut caller = self.caller(format!("read-{server}"), server)?;
        caller.client = caller.client.retrying_for(Duration::ZERO);
        while self.pause(rng.random_range(100..600)).await {
            if !self.rig.voters.borrow().contains(&server) {
                continue;
            }
            if rng.random_ratio(1, 5) {
                caller.export_queues().await;
            } else {
                caller.status(&self.shared_key(&mut rng)).await;
            }
        }
        Ok(())
    }

    /// Submits jobs with no key, since a key would make the servers refuse a doubled submission and so hide
    /// it.
    pub(super) async fn submit_in_bursts(&self, number: u32) -> Result<()> {
        let caller = self.caller(format!("rush{number}"), BALANCER)?;
        while self.pause(25).await {
            if Instant::now() < self.burst_until.get() {
                caller.submit(self.parked(&caller, None), Duration::ZERO, "").await?;
            }
        }
        Ok(())
    }
}

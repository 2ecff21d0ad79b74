//! What the clients do. All go through the balancer, except those that look for stale reads.

mod audit;
mod caller;
mod operator;
mod users;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use allot_model::Digest;
use anyhow::{Result, ensure};
use caller::{Caller, Handle};
use futures_util::future::try_join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::history::{Job, Queue, Reply};
use crate::rig::{BALANCER, Rig, SERVERS, retry};

const BURST: Duration = Duration::from_millis(900);
const SERVICE_RUN_TIME: Duration = Duration::from_secs(86_400);

pub struct Workload {
    rig: Arc<Rig>,
    admin: Caller,
    began: Instant,
    over: watch::Sender<bool>,
    burst_until: Cell<Instant>,
    names: Cell<u32>,
    blobs: RefCell<Vec<Digest>>,
    /// Jobs that run until the end.
    services: RefCell<Vec<Handle>>,
}

impl Workload {
    pub fn new(rig: Arc<Rig>) -> Result<Self> {
        Ok(Self {
            admin: Caller { name: "admin".into(), client: rig.client(BALANCER)?, rig: rig.clone() },
            rig,
            began: Instant::now(),
            over: watch::Sender::new(false),
            burst_until: Cell::new(Instant::now()),
            names: Cell::new(0),
            blobs: RefCell::default(),
            services: RefCell::default(),
        })
    }

    /// Sets up the queues, and two services whose tasks run through every fault. Each service takes four of
    /// the nodes' six `seat` resources, so its tasks are spread out and can move when a node is lost.
    pub async fn begin(&self) -> Result<()> {
        retry(async || {
            let reply = self.admin.apply_queues(1, 3).await;
            ensure!(reply == Reply::Done, "cannot set up the queues: {reply:?}");
            Ok(())
        })
        .await?;
        for (stop, seat) in [(false, "resources = { seat = 1 }"), (true, "resources = { stop_seat = 1 }")] {
            let job = Job { name: self.new_name("service"), tasks: 4, stop, ..Job::default() };
            let service = self.admin.submit(job, SERVICE_RUN_TIME, seat).await?;
            self.services.borrow_mut().extend(service);
        }
        Ok(())
    }

    /// Returns once [`Self::finish`] was called and every client has had its last answer.
    pub async fn run(&self, seed: u64) -> Result<()> {
        let mut seeds = StdRng::seed_from_u64(seed);
        let mut new_rng = || StdRng::seed_from_u64(seeds.random());
        let queues = [Queue::Plain, Queue::Capped, Queue::Batch, Queue::Urgent];
        tokio::try_join!(
            try_join_all(queues.map(|queue| self.run_jobs(queue, new_rng()))),
            try_join_all((1..=2).map(|number| self.contend_for_keys(number, new_rng()))),
            try_join_all((1..=4).map(|number| self.submit_in_bursts(number))),
            try_join_all(SERVERS.map(|server| self.read_from(server, new_rng()))),
            self.change_queues(new_rng()),
            self.drain_nodes(new_rng()),
            self.compare_replicas(new_rng()),
        )?;
        Ok(())
    }

    pub fn finish(&self) {
        self.over.send_replace(true);
    }

    /// Makes several clients submit as fast as they are answered, for a moment.
    pub fn burst(&self) {
        self.burst_until.set(Instant::now() + BURST);
    }

    /// Waits for so many milliseconds, and returns whether the workload goes on.
    async fn pause(&self, millis: u64) -> bool {
        let mut over = self.over.subscribe();
        tokio::select! {
            biased;
            _ = over.wait_for(|over| *over) => false,
            () = sleep(Duration::from_millis(millis)) => true,
        }
    }

    fn caller(&self, name: String, through: &str) -> Result<Caller> {
        Ok(Caller { name, client: self.rig.client(through)?, rig: self.rig.clone() })
    }

    fn new_name(&self, prefix: &str) -> String {
        format!("{prefix}-{}", self.names.replace(self.names.get() + 1))
    }
}

//! Watches a world, and keeps each queue's figures.

mod gauge;
mod history;
mod waits;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use allot_model::{
    End, Event, JobId, QueueId, QueuePath, Resource, Resources, TaskCounts, TaskId, Timestamp,
};
use allot_state::{Decision, Job, Queues};

use crate::{QueueReport, Report, Tasks, World};
use gauge::{Gauge, Hunger};
use history::History;
use waits::Waits;

/// An account is known by its position, which outlives the queue: one that is made again carries on.
type AccountId = usize;

#[derive(Default)]
struct Account {
    parent: Option<AccountId>,
    jobs: u64,
    tasks: Tasks,
    /// Of its own jobs only, since a copy for each queue above would cost too much.
    waits: Waits,
    usage: Gauge,
    share: Gauge,
    hunger: Hunger,
    preemptions: u64,
    /// Those that `history` has been told of.
    preemptions_traced: u64,
    lost_cpu: Duration,
    history: History,
}

struct LiveJob {
    account: AccountId,
    submitted: Timestamp,
    never_started: u64,
    started: BTreeMap<TaskId, Timestamp>,
    waiting_again: BTreeMap<TaskId, Timestamp>,
}

#[derive(Default)]
pub struct Recorder {
    traced: Option<Resource>,
    accounts: Vec<Account>,
    by_path: BTreeMap<QueuePath, AccountId>,
    /// The queues with a job, or that had one at the last sample. Only these can change.
    active: BTreeMap<QueueId, AccountId>,
    jobs: HashMap<JobId, LiveJob>,
    capacity: Gauge,
    starts: u64,
}

impl Recorder {
    /// Also keeps each queue's history in the `traced` resource.
    pub fn new(traced: Option<Resource>) -> Self {
        Self { traced, ..Self::default() }
    }

    /// How many attempts have started.
    pub fn starts(&self) -> u64 {
        self.starts
    }

    /// Takes the world's events, and has it forget the jobs that have finished.
    pub fn listen(&mut self, world: &mut World) {
        let mut finished = Vec::new();
        for (now, event) in world.take_events() {
            let job = event.job().and_then(|job| world.state().jobs().get(job));
            match (job, &event) {
                (Some(job), _) => self.hear(now, &event, job, world.state().queues()),
                (None, Event::QueuesApplied { .. }) => self.open_all(world.state().queues()),
                _ => {}
            }
            if let Event::JobFinished { job, .. } = event {
                finished.push(job);
            }
        }
        if !finished.is_empty() {
            world.decide(Decision::PurgeJobs(finished));
        }
    }

    /// Reads where the queues stand. Call it once at each instant, when the world has settled and been listened to.
    pub fn sample(&mut self, world: &World) {
        let now = world.now();
        let queues = world.state().queues();
        self.capacity.set(now, sum(world.state().nodes().pools().values()));
        let mut clocks = BTreeMap::new();
        for (id, fires) in allot_policy::clocks(queues) {
            clocks.entry(id.queue).and_modify(|first| *first = fires.min(*first)).or_insert(fires);
        }
        self.active.retain(|id, account| {
            let account = &mut self.accounts[*account];
            let tally = queues.totals(*id);
            let usage = sum(tally.iter().flat_map(|tally| tally.pools.values()).map(|pool| &pool.live));
            let share = tally.map(|_| world.share(*id)).unwrap_or_default();
            if let Some(resource) = &self.traced {
                let news = account.preemptions - account.preemptions_traced;
                account.history.set(
                    elapsed(now),
                    usage.get(resource) as f64,
                    share.get(resource) as f64,
                    news,
                );
                account.preemptions_traced = account.preemptions;
            }
            account.usage.set(now, usage);
            account.share.set(now, share);
            account.hunger.set(now, clocks.get(id).copied());
            tally.is_some()
        });
    }

    pub fn report(mut self, world: &World) -> Report {
        let now = world.now();
        self.open_all(world.state().queues());
        for job in world.state().jobs().live() {
            self.close(now, job.id, job.counts());
        }
        let paths: Vec<_> = std::mem::take(&mut self.by_path).into_iter().collect();
        let report = |(at, (path, id)): (usize, &(QueuePath, AccountId))| {
            let subtree = paths[at..].iter().take_while(|(other, _)| other == path || other.is_below(path));
            let waiting = Waits::summary(subtree.map(|(_, id)| &self.accounts[*id].waits));
            let mut account = std::mem::take(&mut self.accounts[*id]);
            account.hunger.set(now, None);
            QueueReport {
                path: path.clone(),
                jobs: account.jobs,
                tasks: account.tasks,
                waiting,
                usage: account.usage.mean(now),
                share: account.share.mean(now),
                short: account.hunger.short,
                starved: account.hunger.starved,
                preemptions: account.preemptions,
                lost_cpu: account.lost_cpu,
                history: account.history.close(elapsed(now)),
            }
        };
        Report {
            duration: elapsed(now),
            at_rest: false,
            queues: paths.iter().enumerate().map(report).collect(),
            capacity: self.capacity.mean(now),
            warnings: Vec::new(),
            schedule: Vec::new(),
        }
    }

    fn hear(&mut self, now: Timestamp, event: &Event, job: &Job, queues: &Queues) {
        match (event, self.jobs.get_mut(&job.id)) {
            (Event::JobSubmitted { tasks, .. }, _) => self.welcome(now, job, *tasks, queues),
            (Event::TaskStarted { attempt, .. }, Some(live)) => {
                let since = live.waiting_again.remove(&attempt.task).unwrap_or_else(|| {
                    live.never_started -= 1;
                    live.submitted
                });
                self.accounts[live.account].waits.add(now.since(since), 1);
                live.started.insert(attempt.task, now);
                self.starts += 1;
            }
            (Event::TaskEnded { attempt, end, runs_again, .. }, Some(live)) => {
                let ran = now.since(live.started.remove(&attempt.task).unwrap_or(now));
                live.waiting_again.extend(runs_again.then_some((attempt.task, now)));
                if *end == End::Preempted {
                    let millicores = job.spec.groups[attempt.task.group as usize].request.get(&Resource::Cpu);
                    let micros = ran.as_millis() * u128::from(millicores);
                    let lost = Duration::from_micros(micros.try_into().unwrap_or(u64::MAX));
                    let leaf = live.account;
                    self.up_from(leaf, |account| {
                        account.preemptions += 1;
                        account.lost_cpu = account.lost_cpu.saturating_add(lost);
                    });
                }
            }
            (Event::JobCancelled { .. }, Some(live)) => live.cut_short(now, &mut self.accounts),
            (Event::JobFinished { .. }, _) => self.close(now, job.id, job.counts()),
            _ => {}
        }
    }

    fn welcome(&mut self, now: Timestamp, job: &Job, tasks: u64, queues: &Queues) {
        for queue in queues.ancestors(job.queue) {
            if !self.active.contains_key(&queue.id) {
                let account = self.open(&queue.path);
                self.active.insert(queue.id, account);
            }
        }
        let account = self.open(&job.queue_path);
        self.up_from(account, |account| account.jobs += 1);
        let (started, waiting_again) = Default::default();
        self.jobs.insert(
            job.id,
            LiveJob { account, submitted: now, never_started: tasks, started, waiting_again },
        );
    }

    fn close(&mut self, now: Timestamp, job: JobId, counts: TaskCounts) {
        if let Some(mut live) = self.jobs.remove(&job) {
            live.cut_short(now, &mut self.accounts);
            self.up_from(live.account, |account| account.tasks.add(counts));
        }
    }

    fn open(&mut self, path: &QueuePath) -> AccountId {
        if let Some(id) = self.by_path.get(path) {
            return *id;
        }
        let parent = path.parent().map(|parent| self.open(&parent));
        self.accounts.push(Account { parent, ..Account::default() });
        *self.by_path.entry(path.clone()).or_insert(self.accounts.len() - 1)
    }

    fn open_all(&mut self, queues: &Queues) {
        for queue in queues.all().values() {
            self.open(&queue.path);
        }
    }

    fn up_from(&mut self, leaf: AccountId, change: impl Fn(&mut Account)) {
        let mut next = Some(leaf);
        while let Some(account) = next.map(|id| &mut self.accounts[id]) {
            change(account);
            next = account.parent;
        }
    }
}

impl LiveJob {
    /// Leaving these waits out would flatter the queue that is served worst.
    fn cut_short(&mut self, now: Timestamp, accounts: &mut [Account]) {
        let waits = &mut accounts[self.account].waits;
        waits.add(now.since(self.submitted), std::mem::take(&mut self.never_started));
        std::mem::take(&mut self.waiting_again)
            .into_values()
            .for_each(|since| waits.add(now.since(since), 1));
    }
}

fn elapsed(now: Timestamp) -> Duration {
    now.since(Timestamp(0))
}

fn sum<'a>(parts: impl Iterator<Item = &'a Resources>) -> Resources {
    parts.fold(Resources::ZERO, |sum, part| sum.plus(part))
}

/// To the nearest whole.
fn mean(sum: u128, count: u64) -> u64 {
    ((sum + u128::from(count / 2)) / u128::from(count.max(1))) as u64
}

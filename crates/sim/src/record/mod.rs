//! Observes a world, and records each queue's statistics.

mod budgets;
mod gauge;
mod history;
mod past_usage;
mod waits;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use allot_model::{
    End, Event, JobChange, JobId, QueueId, QueuePath, Resource, Resources, SlipCause, TaskCounts, TaskId,
    Timestamp,
};
use allot_state::{Decision, Job, Queues};

use crate::{QueueReport, Report, Tasks, World};
use budgets::Budgets;
use gauge::{Gauge, Starvation};
use history::History;
use past_usage::PastUsageHistory;
use waits::Waits;

/// An account's index. An account outlives its queue, so a queue that is created again continues in the same
/// account.
type AccountId = usize;

#[derive(Default)]
struct Account {
    parent: Option<AccountId>,
    jobs: u64,
    tasks: Tasks,
    /// Only the waits of this queue's own jobs, since a copy in each queue above would cost too much.
    waits: Waits,
    usage: Gauge,
    share: Gauge,
    starvation: Starvation,
    preemptions: u64,
    /// How many of `preemptions` are not in `history` yet.
    untraced_preemptions: u64,
    lost_cpu: Duration,
    slips: u64,
    history: History,
}

#[derive(Default)]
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
    /// The queues that have a job, or had one at the last sample. Only these can change.
    active: BTreeMap<QueueId, AccountId>,
    jobs: HashMap<JobId, LiveJob>,
    capacity: Gauge,
    starts: u64,
    nodes_ordered: u64,
    budgets: Budgets,
    past_usage: PastUsageHistory,
}

impl Recorder {
    /// If `traced` names a resource, the recorder also keeps each queue's history of that resource.
    pub fn new(traced: Option<Resource>) -> Self {
        Self { traced, ..Self::default() }
    }

    /// How many attempts have started.
    pub fn starts(&self) -> u64 {
        self.starts
    }

    /// Takes the world's events, and purges the jobs that have finished.
    pub fn record_events(&mut self, world: &mut World) {
        let mut finished = Vec::new();
        for (now, event) in world.take_events() {
            let job = event.job().and_then(|job| world.state().jobs().get(job));
            match (job, &event) {
                (Some(job), _) => self.record_event(now, &event, job, world.state().queues()),
                (None, Event::QueuesApplied { .. }) => self.open_all(world.state().queues()),
                (None, Event::NodesOrdered { nodes, .. }) => self.nodes_ordered += nodes.len() as u64,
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

    pub fn record_slips(&mut self, decisions: &[Decision]) {
        for decision in decisions {
            let Decision::Slips(slips) = decision else { continue };
            // A job that preempts gives up its reservation for a nomination, and as a rule starts earlier.
            for slip in slips.iter().filter(|slip| slip.cause != SlipCause::Preemption(slip.job)) {
                if let Some(leaf) = self.jobs.get(&slip.job).map(|job| job.account) {
                    self.up_from(leaf, |account| account.slips += 1);
                }
            }
        }
    }

    /// Call this before the world skips to `time`, so that the periods of budgets that end by then are recorded.
    pub fn look_ahead(&mut self, world: &World, time: Timestamp) {
        self.budgets.read_periods_ending_by(world.state(), time);
    }

    /// Samples every active queue. Call it once at each instant, after the world has settled and its events
    /// have been recorded.
    pub fn sample(&mut self, world: &World) {
        let now = world.now();
        let queues = world.state().queues();
        self.capacity.set(now, sum(world.state().nodes().pools().values()));
        if let Some(resource) = &self.traced {
            self.past_usage.sample(world.state(), resource);
        }
        let mut clocks = BTreeMap::new();
        for (id, fires) in allot_policy::clocks(queues) {
            clocks.entry(id.queue).and_modify(|first| *first = fires.min(*first)).or_insert(fires);
        }
        self.active.retain(|id, account| {
            let account = &mut self.accounts[*account];
            let totals = queues.totals(*id);
            let usage = sum(totals.iter().flat_map(|totals| totals.pools.values()).map(|pool| &pool.live));
            let share = totals.map(|_| world.share(*id)).unwrap_or_default();
            if let Some(resource) = &self.traced {
                let [usage, share] = [&usage, &share].map(|amounts| amounts.get(resource) as f64);
                account.history.set(
                    elapsed(now),
                    usage,
                    share,
                    std::mem::take(&mut account.untraced_preemptions),
                );
            }
            account.usage.set(now, usage);
            account.share.set(now, share);
            account.starvation.set(now, clocks.get(id).copied());
            totals.is_some()
        });
    }

    pub fn report(mut self, world: &World) -> Report {
        let now = world.now();
        let state = world.state();
        self.open_all(state.queues());
        self.budgets.read(state, now);
        if let Some(resource) = &self.traced {
            self.past_usage.add(state, resource);
        }
        for job in world.state().jobs().live() {
            self.close(now, job.id, job.counts());
        }
        let paths: Vec<_> = std::mem::take(&mut self.by_path).into_iter().collect();
        let report = |(at, (path, id)): (usize, &(QueuePath, AccountId))| {
            let subtree = paths[at..].iter().take_while(|(other, _)| other == path || other.is_below(path));
            let waiting = Waits::summary(subtree.map(|(_, id)| &self.accounts[*id].waits));
            let mut account = std::mem::take(&mut self.accounts[*id]);
            account.starvation.set(now, None);
            let queue = state.queues().at(path);
            QueueReport {
                path: path.clone(),
                jobs: account.jobs,
                tasks: account.tasks,
                waiting,
                usage: account.usage.mean(now),
                share: account.share.mean(now),
                short: account.starvation.short,
                starved: account.starvation.starved,
                preemptions: account.preemptions,
                lost_cpu: account.lost_cpu,
                slips: account.slips,
                past_usage: queue.into_iter().flat_map(|queue| past_usage::by_pool(state, queue)).collect(),
                half_life: queue.and_then(|queue| past_usage::half_life(state, queue)),
                users: queue.map(|queue| state.user_usage_views(queue.id, now)).unwrap_or_default(),
                orders_users_by_past_usage: queue
                    .is_some_and(|queue| queue.settings.usage_half_life.is_some()),
                budgets: self.budgets.take(path),
                history: account.history.close(elapsed(now)),
                past_usage_history: self.past_usage.take(path),
            }
        };
        Report {
            duration: elapsed(now),
            at_rest: false,
            queues: paths.iter().enumerate().map(report).collect(),
            capacity: self.capacity.mean(now),
            nodes_ordered: self.nodes_ordered,
            warnings: Vec::new(),
            schedule: Vec::new(),
        }
    }

    fn record_event(&mut self, now: Timestamp, event: &Event, job: &Job, queues: &Queues) {
        match (event, self.jobs.get_mut(&job.id)) {
            (Event::JobSubmitted { tasks, .. }, _) => self.open_job(now, job, *tasks, queues),
            (Event::TaskStarted { attempt, .. }, Some(live)) => {
                let since = live.waiting_again.remove(&attempt.task).unwrap_or_else(|| {
                    live.never_started = live.never_started.saturating_sub(1);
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
                        account.untraced_preemptions += 1;
                        account.lost_cpu = account.lost_cpu.saturating_add(lost);
                    });
                }
            }
            (Event::JobChanged { change, .. }, Some(_)) if matches!(**change, JobChange::Update(_)) => {
                self.update_job(job, queues);
            }
            (Event::JobCancelled { .. }, Some(live)) => live.cut_short(now, &mut self.accounts),
            (Event::JobFinished { .. }, _) => self.close(now, job.id, job.counts()),
            _ => {}
        }
    }

    fn open_job(&mut self, now: Timestamp, job: &Job, tasks: u64, queues: &Queues) {
        let account = self.enter(job, queues);
        self.jobs
            .insert(job.id, LiveJob { account, submitted: now, never_started: tasks, ..Default::default() });
    }

    /// An update may change the job's count, or move it. A job that has moved counts in its new queue.
    fn update_job(&mut self, job: &Job, queues: &Queues) {
        let Some(mut live) = self.jobs.remove(&job.id) else { return };
        self.up_from(live.account, |account| account.jobs -= 1);
        live.account = self.enter(job, queues);
        live.never_started = u64::from(job.counts().waiting).saturating_sub(live.waiting_again.len() as u64);
        self.jobs.insert(job.id, live);
    }

    /// Counts the job in its queue's account, and returns that.
    fn enter(&mut self, job: &Job, queues: &Queues) -> AccountId {
        for queue in queues.ancestors(job.queue) {
            if !self.active.contains_key(&queue.id) {
                let account = self.open(&queue.path);
                self.active.insert(queue.id, account);
            }
        }
        let account = self.open(&job.queue_path);
        self.up_from(account, |account| account.jobs += 1);
        account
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
    /// Counts unfinished waits up to `now`. Leaving them out would make the worst-served queue look better
    /// than it is.
    fn cut_short(&mut self, now: Timestamp, accounts: &mut [Account]) {
        let waits = &mut accounts[self.account].waits;
        waits.add(now.since(self.submitted), std::mem::take(&mut self.never_started));
        for since in std::mem::take(&mut self.waiting_again).into_values() {
            waits.add(now.since(since), 1);
        }
    }
}

fn elapsed(now: Timestamp) -> Duration {
    now.since(Timestamp(0))
}

fn sum<'a>(parts: impl Iterator<Item = &'a Resources>) -> Resources {
    parts.fold(Resources::ZERO, |sum, part| sum.plus(part))
}

//! A tally of every attempt's CPU time, against which each start is checked.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use allot_model::{AttemptId, Budget, GroupSpec, Name, QueueId, Resource, Timestamp};
use allot_state::{Job, State};

use super::run::seconds;
use super::{Counts, Fault, queues_of};

/// Amounts are in thousandths of a core times milliseconds.
struct Run {
    queues: Vec<QueueId>,
    user: Name,
    cpu: u64,
    started: Timestamp,
    ended: Option<Timestamp>,
    /// This is `None` if the attempt started with no time limit, or has not ended.
    final_limit: Option<Duration>,
    is_limited: bool,
}

/// One budget of one job.
#[derive(Clone, Copy)]
struct Account<'a> {
    queue: QueueId,
    user: Option<&'a Name>,
    budget: Budget,
}

#[derive(Default)]
pub struct Tally(BTreeMap<AttemptId, Run>);

fn accounts<'a>(state: &'a State, job: &'a Job) -> impl Iterator<Item = Account<'a>> {
    queues_of(state, job).flat_map(|queue| {
        let budgets = [(None, queue.settings.budget), (Some(&job.user), queue.settings.user_budget)];
        budgets
            .into_iter()
            .filter_map(|(user, budget)| Some(Account { queue: queue.id, user, budget: budget? }))
    })
}

impl Account<'_> {
    /// A budget is in millionths of an hour.
    fn limit(&self) -> u64 {
        self.budget.cpu_hours.unwrap().0 * 3600
    }

    fn counts(&self, run: &Run) -> bool {
        run.queues.contains(&self.queue) && self.user.is_none_or(|user| *user == run.user)
    }
}

impl Run {
    fn used_in(&self, period: &Range<Timestamp>, until: Timestamp) -> u64 {
        let end = self.ended.unwrap_or(until).min(until).min(period.end);
        self.cpu * end.since(self.started.max(period.start)).as_millis() as u64
    }
}

/// What the job's next task or gang may use, or `None` if it has no time limit.
fn charge(job: &Job) -> Option<u64> {
    let charge = |group: &GroupSpec| {
        let tasks = if job.spec.gang_of(0).is_some() { u64::from(group.tasks_per_gang()) } else { 1 };
        Some(tasks * group.request.get(&Resource::Cpu) * group.time_limit?.as_millis() as u64)
    };
    job.spec.groups.iter().map(charge).sum()
}

pub fn fits_whole_budgets(state: &State, job: &Job) -> bool {
    accounts(state, job).all(|account| charge(job).unwrap_or(0) <= account.limit())
}

impl Tally {
    /// Notes which attempts have ended. No event tells of a gang's member until the whole gang has ended.
    pub fn note_ends(&mut self, state: &State, now: Timestamp) {
        for (id, run) in self.0.iter_mut().filter(|(_, run)| run.ended.is_none()) {
            if state.jobs().get(id.task.job).unwrap().attempt(*id).is_none() {
                run.ended = Some(now);
                run.final_limit = state.jobs().spec_of(*id).unwrap().time_limit.filter(|_| run.is_limited);
            }
        }
    }

    pub fn start(
        &mut self,
        state: &State,
        now: Timestamp,
        id: AttemptId,
        counts: &mut Counts,
    ) -> Result<(), Fault> {
        let job = state.jobs().get(id.task.job).unwrap();
        let spec = &job.spec.groups[id.task.group as usize];
        let is_limited = spec.time_limit.is_some();
        let queues = queues_of(state, job).map(|queue| queue.id).collect();
        let cpu = spec.request.get(&Resource::Cpu);
        let user = job.user.clone();
        self.0
            .insert(id, Run { queues, user, cpu, started: now, ended: None, final_limit: None, is_limited });
        // A task that preempted others was checked when it did, so that they are not stopped in vain.
        for account in accounts(state, job).filter(|_| job.attempt(id).unwrap().claim.is_none()) {
            let (spent, committed) = self.balance(state, &account, now);
            if if is_limited { spent + committed > account.limit() } else { spent >= account.limit() } {
                let detail = format!(
                    "at {}s job {}: {spent} + {committed} of {}",
                    seconds(now),
                    job.id,
                    account.limit()
                );
                return Err(Fault("a start fits what is left of a budget", detail));
            }
            if (spent + committed) * 4 > account.limit() * 3 {
                counts.add("started near the end of a budget");
            }
        }
        Ok(())
    }

    /// What has been spent in the present period, and what running tasks may still use within their time limits.
    fn balance(&self, state: &State, account: &Account, now: Timestamp) -> (u64, u64) {
        let period = account.budget.period.around(now);
        let runs = || self.0.iter().filter(|(_, run)| account.counts(run));
        let committed = runs().filter(|(_, run)| run.ended.is_none()).filter_map(|(id, run)| {
            let end = run.started + state.jobs().spec_of(*id)?.time_limit?;
            Some(run.cpu * end.since(now).as_millis() as u64)
        });
        (runs().map(|(_, run)| run.used_in(&period, now)).sum(), committed.sum())
    }

    /// Whether a budget is too short for the job's next task or gang, or may be once the nominated tasks have started.
    pub fn may_stop(&self, state: &State, job: &Job, now: Timestamp) -> bool {
        let has_nominations = state.nodes().all().values().any(|node| !node.nominations.is_empty());
        accounts(state, job).any(|account| {
            let (spent, committed) = self.balance(state, &account, now);
            has_nominations || spent + committed + charge(job).unwrap_or(1) > account.limit()
        })
    }

    /// Checks that the tasks with time limits, within those limits, never used more than a budget in one period.
    pub fn check_totals(&self, state: &State) -> Result<(), Fault> {
        for (id, run) in &self.0 {
            let job = state.jobs().get(id.task.job).unwrap();
            let times = [run.started, run.ended.unwrap()];
            for (account, time) in accounts(state, job).flat_map(|account| times.map(|time| (account, time)))
            {
                let period = account.budget.period.around(time);
                let runs = self.0.values().filter(|run| account.counts(run));
                let used: u64 =
                    runs.filter_map(|run| Some(run.used_in(&period, run.started + run.final_limit?))).sum();
                if used > account.limit() {
                    let detail = format!("job {}'s budget: {used} of {}", job.id, account.limit());
                    return Err(Fault("tasks with time limits stay within a budget", detail));
                }
            }
        }
        Ok(())
    }
}

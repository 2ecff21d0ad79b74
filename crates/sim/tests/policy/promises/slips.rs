//! Follows every promised start. It is kept, or it slips for one of the causes that this check saw happen.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::{GroupSpec, JobId, Name, NodeId, Order, Precedence, Resources, Rule, SlipCause, Timestamp};
use allot_state::{Attempt, Decision, Job, Node, PUNCTUALITY, Queue, Slip, State};

use super::budgets::Tally;
use super::run::seconds;
use super::{Counts, Fault, Round, is_capped, queues_of};

struct Promise {
    job: JobId,
    group: u32,
    pool: Name,
    start: Timestamp,
    nodes: Vec<NodeId>,
    /// What has happened since the promise was made that may make it slip.
    causes: Vec<SlipCause>,
}

#[derive(Default)]
pub struct Promises {
    open: Vec<Promise>,
    /// These jobs have had a task fail, and so may come to avoid a node.
    pub failed: BTreeSet<JobId>,
}

/// When an attempt ends at the latest, if it takes no notice of the usual grace period.
pub fn expected_end(attempt: &Attempt, spec: &GroupSpec) -> Option<Timestamp> {
    let unusual_grace = spec.grace.saturating_sub(GroupSpec::DEFAULT_GRACE);
    let at_limit = spec.time_limit.map(|limit| attempt.started_at + limit + unusual_grace);
    attempt.stop.map(|_| attempt.stop_by).or(at_limit)
}

impl Promises {
    pub fn earliest(&self) -> Option<Timestamp> {
        self.open.iter().map(|promise| promise.start).min()
    }

    pub fn check_none_is_overdue(&self, now: Timestamp) -> Result<(), Fault> {
        let overdue = self.open.iter().find(|promise| promise.start + PUNCTUALITY <= now);
        overdue.map_or(Ok(()), |promise| Err(promise.fault("a missed start has a cause", "it has none")))
    }

    /// The node has shrunk or gone. Caps that are percentages shrink with it.
    pub fn note_smaller(&mut self, state: &State, node: &Node, is_gone: bool) {
        let cause = if is_gone { SlipCause::NodeUnavailable } else { SlipCause::NodeChanged };
        // A slip does not say in which pool it is, so the cause holds for the job's equal promises in the others.
        let on_node = self.open.iter().filter(|promise| promise.nodes.contains(&node.id));
        let broken = Vec::from_iter(on_node.map(|promise| (promise.job, promise.start)));
        for promise in self.open.iter_mut().filter(|promise| broken.contains(&(promise.job, promise.start))) {
            promise.causes.push(cause(node.spec.name.clone()));
        }
        self.note_new_caps(state);
    }

    /// A node that has grown may no longer be of the size that an exclusive job was given.
    pub fn note_larger(&mut self, state: &State, node: &Node) {
        let is_exclusive = |job: JobId| state.jobs().get(job).unwrap().spec.groups[0].exclusive;
        for promise in self.open.iter_mut().filter(|it| it.nodes.contains(&node.id) && is_exclusive(it.job)) {
            promise.causes.push(SlipCause::NodeChanged(node.spec.name.clone()));
        }
    }

    pub fn note_new_caps(&mut self, state: &State) {
        self.open.iter_mut().for_each(|promise| promise.allow_caps(state));
    }

    pub fn note_update(&mut self, state: &State, job: JobId) {
        for promise in self.open.iter_mut().filter(|promise| promise.job == job) {
            promise.causes.push(SlipCause::Withdrawn);
            promise.allow_caps(state);
        }
    }

    /// Returns the slips of this round whose tasks still wait.
    pub fn check(&mut self, round: &Round, tally: &Tally, counts: &mut Counts) -> Result<Vec<Slip>, Fault> {
        let slips = round.decisions.iter().flat_map(|decision| match decision {
            Decision::Slips(slips) => &slips[..],
            _ => &[],
        });
        let mut slips = Vec::from_iter(slips);
        let mut slipped = Vec::new();
        let mut open = BTreeMap::new();
        for mut promise in std::mem::take(&mut self.open) {
            let job = round.before.jobs().get(promise.job).unwrap();
            promise.note_takers(round, job);
            if self.failed.contains(&job.id) {
                let names =
                    promise.nodes.iter().filter_map(|node| round.before.nodes().name_of(*node).cloned());
                promise.causes.extend(names.map(SlipCause::NodeChanged));
            }
            let is_own = |slip: &&Slip| {
                (slip.job, slip.group, slip.promised) == (job.id, promise.group, promise.start)
            };
            // A job may have a promise in each pool, and a slip does not say which.
            let holds = round
                .after
                .reservations_in(&promise.pool)
                .iter()
                .any(|it| (it.job, it.promise()) == (job.id, Some(promise.start)));
            let slip = slips.iter().position(is_own).filter(|_| !holds).map(|at| slips.remove(at));
            let has_started = round.starts().any(|start| start == (job.id, promise.group));
            if let Some(slip) = slip {
                promise.check_cause(round, job, &slip.cause, tally)?;
                counts.add(name_of(slip));
                slipped.extend(Some(slip.clone()).filter(|_| !has_started && job.counts().waiting > 0));
            } else if has_started && round.now <= promise.start + PUNCTUALITY {
                counts.add(if job.spec.within.is_some() { "kept within a rack" } else { "kept" });
            } else if is_wanted(job, promise.group) {
                open.insert((promise.pool.clone(), promise.job, promise.group), promise);
            }
        }
        if let Some(slip) = slips.first() {
            return Err(Fault("only a promise slips", format!("{slip:?}")));
        }
        for (pool, reservations) in round.after.reservations() {
            for (reservation, start) in reservations.iter().filter_map(|it| Some((it, it.promise()?))) {
                let (job, group) = (reservation.job, reservation.group);
                let key = (pool.clone(), job, group);
                let causes = open.get(&key).map(|earlier| earlier.causes.clone()).unwrap_or_default();
                let nodes = reservation.nodes.clone();
                let mut promise = Promise { job, group, pool: pool.clone(), start, nodes, causes };
                // Preemption comes after the reservations of the same round.
                promise.note_preemptions(round, round.before.jobs().get(job).unwrap());
                self.open.push(promise);
            }
        }
        // A promise may move to an earlier time. A job's owner is told only the earliest of its promises in several pools.
        let is_covered = |lost: &Promise| {
            self.open
                .iter()
                .any(|other| (other.job, other.group) == (lost.job, lost.group) && other.start <= lost.start)
        };
        match open.into_values().find(|lost| !is_covered(lost)) {
            Some(promise) => {
                Err(promise.fault("a promise is withdrawn or delayed only for a cause", "it has none"))
            }
            None => Ok(slipped),
        }
    }
}

impl Promise {
    fn fault(&self, rule: &'static str, detail: &str) -> Fault {
        Fault(rule, format!("job {} was promised {}s, and {detail}", self.job, seconds(self.start)))
    }

    fn allow_caps(&mut self, state: &State) {
        let capped = queues_of(state, state.jobs().get(self.job).unwrap()).filter(|queue| is_capped(queue));
        self.causes.extend(capped.map(|queue| SlipCause::Cap(queue.path.clone())));
    }

    /// Notes the jobs that started or got a reservation, and that had a right to what was promised.
    fn note_takers(&mut self, round: &Round, job: &Job) {
        let reservers = round.after.reservations_in(&self.pool).iter().map(|reservation| reservation.job);
        for taker in round.starts().map(|(job, _)| job).chain(reservers).filter(|taker| *taker != job.id) {
            let rights = self.rights(round, round.before.jobs().get(taker).unwrap(), job);
            if !rights.is_empty() {
                self.causes.extend(rights);
                self.allow_caps(round.before);
            }
        }
        self.note_preemptions(round, job);
    }

    fn note_preemptions(&mut self, round: &Round, job: &Job) {
        for decision in round.decisions {
            let Decision::Preempt(preemptions) = decision else { continue };
            for preemption in preemptions {
                let rights = self.rights(round, round.before.jobs().get(preemption.job).unwrap(), job);
                // A clock with no timeout fires in the round in which it starts.
                let is_starved = |rule| matches!(rule, Rule::Guarantee | Rule::FairShare);
                let for_a_queue = preemption.victims.iter().any(|victims| is_starved(victims.grounds.rule));
                if preemption.job == job.id || for_a_queue || !rights.is_empty() {
                    self.causes.extend(rights);
                    self.causes.push(SlipCause::Preemption(preemption.job));
                    self.allow_caps(round.before);
                }
            }
        }
    }

    fn rights(&self, round: &Round, taker: &Job, job: &Job) -> Vec<SlipCause> {
        let (state, queues) = (round.before, round.before.queues());
        let own_side =
            || queues_of(state, taker).filter(|own| queues_of(state, job).all(|other| other.id != own.id));
        let capacity = state.nodes().pools().get(&self.pool).cloned().unwrap_or_default();
        let mut request = Resources::ZERO;
        for group in &taker.spec.groups {
            request.add_times(
                &group.request,
                if taker.spec.gang_of(0).is_some() { group.tasks_per_gang().into() } else { 1 },
            );
        }
        let is_within_guarantee = |queue: &Queue| {
            let usage = queues.pool_usage(queue.id, &self.pool).map(|it| it.live.minus(&it.stopping));
            let usage = usage.unwrap_or_default().plus(&request);
            let guarantee = queue.settings.bounds_in(&self.pool).guaranteed;
            let mut named = guarantee.iter().filter(|(resource, _)| request.get(resource) > 0).peekable();
            named.peek().is_some()
                && named.all(|(resource, bound)| usage.get(resource) <= bound.of(capacity.get(resource)))
        };
        let is_starved = |queue: &Queue| {
            let mut clocks = allot_policy::clocks(queues);
            clocks.any(|(clock, fires)| {
                clock.queue == queue.id && clock.pool == self.pool && fires <= round.now
            })
        };
        let is_shorter = (taker.queue, &taker.user) == (job.queue, &job.user)
            && taker.id != job.id
            && taker.spec.priority == job.spec.priority
            && queues.get(job.queue).unwrap().settings.order == Order::ShortestFirst;
        let rights = [
            has_priority(state, taker, job).then_some(SlipCause::Priority(taker.id)),
            is_shorter.then_some(SlipCause::Shorter(taker.id)),
            own_side().any(is_within_guarantee).then_some(SlipCause::Guarantee(taker.id)),
            own_side().any(is_starved).then_some(SlipCause::Starvation(taker.id)),
        ];
        rights.into_iter().flatten().collect()
    }

    /// Whether a task of `late` is in its grace period, and keeps promised resources or room under a cap of `job`.
    fn is_overrun_by(&self, round: &Round, job: &Job, late: &Job) -> bool {
        let shares_a_cap = queues_of(round.before, job)
            .any(|own| is_capped(own) && queues_of(round.before, late).any(|other| other.id == own.id));
        // A task that is told to stop at about its time limit gets the usual grace period from then.
        let grace = self.start..=self.start + PUNCTUALITY + GroupSpec::DEFAULT_GRACE;
        late.live_attempts().any(|(id, attempt)| {
            let spec = &late.spec.groups[id.task.group as usize];
            let end = expected_end(attempt, spec);
            let is_past_limit = spec.time_limit.is_some_and(|limit| attempt.started_at + limit < round.now);
            let is_late = end.is_some_and(|end| {
                end < round.now || attempt.stop.is_some() && (is_past_limit || grace.contains(&end))
            });
            is_late && (shares_a_cap || self.nodes.contains(&attempt.node))
        })
    }

    fn check_cause(&self, round: &Round, job: &Job, cause: &SlipCause, tally: &Tally) -> Result<(), Fault> {
        let jobs = round.before.jobs();
        let (is_true, rule) = match cause {
            SlipCause::Overrun(late) => {
                (self.is_overrun_by(round, job, jobs.get(*late).unwrap()), "an overrun is real")
            }
            SlipCause::Budget => (tally.may_stop(round.after, job, round.now), "a budget is really short"),
            SlipCause::Cap(_) => (
                self.causes.contains(cause) || jobs.live().any(|late| self.is_overrun_by(round, job, late)),
                "no ordinary task takes promised room under a cap",
            ),
            _ => (self.causes.contains(cause), "a named cause has happened"),
        };
        if is_true {
            Ok(())
        } else {
            Err(self.fault(rule, &format!("slipped for {cause:?}, not {:?}", self.causes)))
        }
    }
}

/// A group whose only waiting tasks are backing off after a failure needs no reservation.
fn is_wanted(job: &Job, group: u32) -> bool {
    let group = &job.groups[group as usize];
    job.is_live() && group.counts().waiting as usize > group.backoffs().count()
}

/// Whether `job` goes before `other` by its priority.
pub fn has_priority(state: &State, job: &Job, other: &Job) -> bool {
    let precedence = state.queues().get(job.queue).unwrap().settings.precedence;
    job.queue == other.queue
        && job.spec.priority > other.spec.priority
        && (job.user == other.user || precedence == Precedence::PriorityFirst)
}

fn name_of(slip: &Slip) -> &'static str {
    match slip.cause {
        SlipCause::Preemption(job) if job == slip.job => "replaced by a nomination",
        SlipCause::NodeUnavailable(_) | SlipCause::NodeChanged(_) => "slipped for a node",
        SlipCause::Priority(_) => "slipped for a priority",
        SlipCause::Guarantee(_) | SlipCause::Starvation(_) => "slipped for another queue",
        SlipCause::Shorter(_) => "slipped for a shorter job",
        SlipCause::Preemption(_) => "slipped for a preemption",
        SlipCause::Overrun(_) => "slipped for an overrun",
        SlipCause::Cap(_) | SlipCause::Budget => "slipped for a cap or budget",
        SlipCause::Withdrawn => "slipped for an update",
    }
}

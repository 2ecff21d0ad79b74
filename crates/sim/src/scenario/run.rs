//! Runs a scenario on a world, jumping from each instant at which something happens to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::file::ParseError;
use allot_model::{Invalid, JobId, Name, NodeId, Resource, Timestamp, format_duration};
use allot_policy::submission_warnings;
use allot_state::{Command, NodeSpec, Queues};

use super::{Arrivals, Change, Fleet, Scenario};
use crate::{Recorder, Report, World, limits};

const START: Timestamp = Timestamp(0);
const LATEST: Timestamp = Timestamp(allot_model::limits::DURATION_SECS * 1000);
/// Examining a job may cost a pass over the nodes, so only this many are examined.
const STUCK_JOBS_EXAMINED: usize = 100;
/// The kinds of reason in `why` that free resources would not remove, and that a submission may not warn of.
const LASTING_REASONS: [&str; 3] = ["budget", "user_budget", "pool_nodes_differ"];

/// A table of the scenario, by index. Actions that are due at the same time run in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Action {
    Join(usize),
    Change(usize),
    Submit(usize),
}

struct Run<'a> {
    scenario: &'a Scenario,
    world: World,
    recorder: Recorder,
    timeline: BTreeSet<(Timestamp, Action)>,
    /// For each `[[job]]`, the jobs that it has submitted.
    submitted: Vec<Vec<JobId>>,
    /// The first refusal of each `[[change]]` whose update was refused, by its line.
    refusals: BTreeMap<usize, String>,
}

impl Scenario {
    /// Runs the scenario. If `traced` names a resource, the report has each queue's history of that resource.
    pub fn run(&self, traced: Option<Resource>, with_schedule: bool) -> Result<Report, ParseError> {
        let mut run = Run::new(self, traced)?;
        if with_schedule {
            run.world.take_schedule();
        }
        let end = self.until.map(|until| START + until);
        loop {
            let is_over = end == Some(run.world.now());
            if !is_over {
                run.run_due_actions()?;
            }
            run.settle()?;
            let at_rest = run.world.is_at_rest() && run.timeline.is_empty();
            if is_over || at_rest && end.is_none() {
                let warnings = [self.warnings.clone(), run.warnings()].concat();
                let schedule = run.world.take_schedule();
                return Ok(Report { at_rest, warnings, schedule, ..run.recorder.report(&run.world) });
            }
            let action = run.timeline.first().map(|(time, _)| *time);
            let next = [action, run.world.next_event(), end].into_iter().flatten().min();
            let too_late =
                || Invalid("the scenario has not come to rest after ten years; set `until`".into());
            let next = next.filter(|next| *next <= LATEST).ok_or_else(too_late)?;
            run.recorder.look_ahead(&run.world, next);
            run.world.skip_to(next);
        }
    }
}

impl<'a> Run<'a> {
    fn new(scenario: &'a Scenario, traced: Option<Resource>) -> Result<Self, Invalid> {
        let mut world = World::default();
        let mut recorder = Recorder::new(traced);
        if let Some(time) = scenario.boot_time {
            world.set_boot_time(time);
        }
        scenario.deliveries.iter().for_each(|(pool, node)| world.deliver(pool, node.clone()));
        world.apply_tree(scenario.queues.clone(), "")?;
        recorder.record_events(&mut world);
        for (user, groups) in &scenario.users {
            world.add_user(user, &Vec::from_iter(groups.iter().map(String::as_str)))?;
        }
        let joins = scenario.fleets.iter().zip(0..).map(|(fleet, at)| (fleet.at, Action::Join(at)));
        let changes = scenario.changes.iter().zip(0..).map(|(change, at)| (change.at, Action::Change(at)));
        let jobs = scenario.jobs.iter().zip(0..).map(|(jobs, at)| (jobs.at, Action::Submit(at)));
        let timeline =
            joins.chain(changes).chain(jobs).map(|(after, action)| (START + after, action)).collect();
        let submitted = vec![Vec::new(); scenario.jobs.len()];
        Ok(Self { scenario, world, recorder, timeline, submitted, refusals: BTreeMap::new() })
    }

    fn run_due_actions(&mut self) -> Result<(), ParseError> {
        while let Some(&(_, action)) = self.timeline.first().filter(|(time, _)| *time <= self.world.now()) {
            self.timeline.pop_first();
            let outcome = match action {
                Action::Join(at) => self.join(&self.scenario.fleets[at]),
                Action::Change(at) => self.change(&self.scenario.changes[at]),
                Action::Submit(at) => self.submit(at),
            };
            let message = |error| format!("at {}: {error}", self.clock());
            outcome.map_err(|error| ParseError { line: Some(self.line(action)), message: message(error) })?;
            self.recorder.record_events(&mut self.world);
        }
        Ok(())
    }

    /// As [`World::settle`], but checks the limits after each round, so that they also stop a single busy
    /// instant.
    fn settle(&mut self) -> Result<(), Invalid> {
        loop {
            let decisions = self.world.step();
            self.recorder.record_slips(&decisions);
            self.recorder.record_events(&mut self.world);
            self.check_limits()?;
            if decisions.is_empty() && self.world.next_event().is_none_or(|next| next > self.world.now()) {
                self.recorder.sample(&self.world);
                return Ok(());
            }
        }
    }

    fn check_limits(&self) -> Result<(), Invalid> {
        let running = self.world.state().queues().totals(Queues::ROOT).map_or(0, |totals| totals.running);
        let limit = if running > limits::RUNNING {
            format!("{} tasks running at once", limits::RUNNING)
        } else if self.recorder.starts() > limits::STARTS {
            format!("{} tasks started", limits::STARTS)
        } else {
            return Ok(());
        };
        Err(Invalid(format!("at {}: the scenario passes the limit of {limit}", self.clock())))
    }

    fn join(&mut self, fleet: &Fleet) -> Result<(), Invalid> {
        let join = |name: &Name| {
            if let Some(after) = fleet.fails_after {
                self.world.fail_tasks_on(name, after);
            }
            self.world
                .join(NodeSpec::from_template(&fleet.node, name.clone(), fleet.pool.as_str().into()))
                .map(drop)
        };
        fleet.names.iter().try_for_each(join)
    }

    fn change(&mut self, change: &Change) -> Result<(), Invalid> {
        if let Some(tree) = &change.queues {
            self.world.apply_tree(tree.clone(), "")?;
        }
        self.world.lose(&self.nodes(&change.lose)?);
        for node in self.nodes(&change.restore)? {
            let command = Command::NodeRejoined { node, settled: self.world.state().index() };
            self.world.apply(command).map_err(|rejection| Invalid(rejection.to_string()))?;
        }
        if let Some((names, update)) = &change.update {
            for job in self.live_jobs(names) {
                // Whether an update is allowed is among the things that a simulation finds out.
                if let Err(error) = self.world.change_job(job, update.clone()) {
                    let refusal = format!("at {}: the update is refused: {error}", self.clock());
                    self.refusals.entry(change.line).or_insert(refusal);
                }
            }
        }
        self.live_jobs(&change.cancel).into_iter().try_for_each(|job| self.world.cancel(job))
    }

    fn live_jobs(&self, names: &[Name]) -> Vec<JobId> {
        let names = BTreeSet::from_iter(names);
        // A change that names no job must not cost a pass over all of them.
        let jobs = self.world.state().jobs().live().take_while(|_| !names.is_empty());
        jobs.filter(|job| names.contains(&job.spec.name)).map(|job| job.id).collect()
    }

    fn nodes(&self, names: &[Name]) -> Result<Vec<NodeId>, Invalid> {
        let find = |name: &Name| self.world.state().nodes().named(name).map(|node| node.id);
        let unknown = |name| Invalid(format!("node {name} has not joined yet"));
        names.iter().map(|name| find(name).ok_or_else(|| unknown(name))).collect()
    }

    fn submit(&mut self, at: usize) -> Result<(), Invalid> {
        let Arrivals { every, times, user, spec, behaviour, spread, .. } = &self.scenario.jobs[at];
        let job = self.world.submit(user, spec.clone(), *behaviour)?;
        if *spread > Duration::ZERO {
            self.world.spread(job, *spread);
        }
        self.submitted[at].push(job);
        if (self.submitted[at].len() as u64) < *times {
            self.timeline.insert((self.world.now() + *every, Action::Submit(at)));
        }
        Ok(())
    }

    /// Warns, at the end, of jobs that can never start, of refused updates, and of tables whose time never came.
    fn warnings(&mut self) -> Vec<String> {
        let state = &self.world.state().clone();
        let mut warnings = BTreeMap::<usize, Vec<String>>::new();
        let stuck = self.submitted.iter().zip(&self.scenario.jobs).filter_map(|(ids, arrivals)| {
            let mut jobs = ids.iter().filter_map(|id| state.jobs().get(*id));
            Some((arrivals.line, jobs.find(|job| job.counts().waiting > 0)?))
        });
        for (line, job) in stuck.take(STUCK_JOBS_EXAMINED) {
            let at_submission = submission_warnings(state, job);
            let is_explained = !at_submission.is_empty();
            warnings.entry(line).or_default().extend(at_submission);
            if !is_explained && (state.has_budgets() || !self.scenario.deliveries.is_empty()) {
                let reasons = self.world.explain(job.id).into_iter().flat_map(|why| why.reasons);
                let lasting = reasons.filter(|reason| LASTING_REASONS.contains(&reason.kind.as_str()));
                let texts = lasting.map(|reason| format!("at the end, the job waits: {}", reason.message));
                warnings.entry(line).or_default().extend(texts.take(1));
            }
        }
        for (line, refusal) in &self.refusals {
            warnings.entry(*line).or_default().push(refusal.clone());
        }
        let is_unused =
            |action: &Action| !matches!(action, Action::Submit(at) if !self.submitted[*at].is_empty());
        for action in self.timeline.iter().map(|(_, action)| *action).filter(is_unused) {
            let warning = "its `at` is not before `until`, so it has no effect";
            warnings.entry(self.line(action)).or_default().push(warning.into());
        }
        let with_line = |(line, texts): (usize, Vec<String>)| {
            texts.into_iter().map(move |text| format!("line {line}: {text}"))
        };
        warnings.into_iter().flat_map(with_line).collect()
    }

    fn line(&self, action: Action) -> usize {
        match action {
            Action::Join(at) => self.scenario.fleets[at].line,
            Action::Change(at) => self.scenario.changes[at].line,
            Action::Submit(at) => self.scenario.jobs[at].line,
        }
    }

    fn clock(&self) -> String {
        format_duration(self.world.now().since(START))
    }
}

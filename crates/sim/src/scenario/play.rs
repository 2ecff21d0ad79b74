//! Plays a scenario on a world, from one instant at which something happens to the next.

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
/// Each job that is looked into may cost a pass over the nodes.
const STUCK_JOBS_EXAMINED: usize = 100;

/// A table of the scenario, by position. Those that are due together go in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cue {
    Join(usize),
    Change(usize),
    Submit(usize),
}

struct Play<'a> {
    scenario: &'a Scenario,
    world: World,
    recorder: Recorder,
    agenda: BTreeSet<(Timestamp, Cue)>,
    /// For each `[[job]]`, the jobs that it has submitted.
    submitted: Vec<Vec<JobId>>,
}

impl Scenario {
    /// The report has each queue's history in the `traced` resource.
    pub fn play(&self, traced: Option<Resource>, with_schedule: bool) -> Result<Report, ParseError> {
        let mut play = Play::new(self, traced)?;
        if with_schedule {
            play.world.take_schedule();
        }
        let end = self.until.map(|until| START + until);
        loop {
            let is_over = end == Some(play.world.now());
            if !is_over {
                play.take_cues()?;
            }
            play.settle()?;
            let at_rest = play.world.is_at_rest() && play.agenda.is_empty();
            if is_over || at_rest && end.is_none() {
                let warnings = [self.warnings.clone(), play.warnings()].concat();
                return Ok(Report {
                    at_rest,
                    warnings,
                    schedule: play.world.take_schedule(),
                    ..play.recorder.report(&play.world)
                });
            }
            let cue = play.agenda.first().map(|(time, _)| *time);
            let next = [cue, play.world.next_event(), end].into_iter().flatten().min();
            let too_late =
                || Invalid("the scenario has not come to rest after ten years; set `until`".into());
            play.world.skip_to(next.filter(|next| *next <= LATEST).ok_or_else(too_late)?);
        }
    }
}

impl<'a> Play<'a> {
    fn new(scenario: &'a Scenario, traced: Option<Resource>) -> Result<Self, Invalid> {
        let mut world = World::default();
        let mut recorder = Recorder::new(traced);
        scenario.boot_time.inspect(|time| world.set_boot_time(*time));
        world.apply_tree(scenario.queues.clone(), "")?;
        recorder.listen(&mut world);
        for (user, groups) in &scenario.users {
            world.add_user(user, &Vec::from_iter(groups.iter().map(String::as_str)))?;
        }
        let joins = scenario.fleets.iter().zip(0..).map(|(fleet, at)| (fleet.at, Cue::Join(at)));
        let changes = scenario.changes.iter().zip(0..).map(|(change, at)| (change.at, Cue::Change(at)));
        let jobs = scenario.jobs.iter().zip(0..).map(|(jobs, at)| (jobs.at, Cue::Submit(at)));
        let agenda = joins.chain(changes).chain(jobs).map(|(after, cue)| (START + after, cue)).collect();
        Ok(Self { scenario, world, recorder, agenda, submitted: vec![Vec::new(); scenario.jobs.len()] })
    }

    fn take_cues(&mut self) -> Result<(), ParseError> {
        while let Some(&(_, cue)) = self.agenda.first().filter(|(time, _)| *time <= self.world.now()) {
            self.agenda.pop_first();
            let outcome = match cue {
                Cue::Join(at) => self.join(&self.scenario.fleets[at]),
                Cue::Change(at) => self.change(&self.scenario.changes[at]),
                Cue::Submit(at) => self.submit(at),
            };
            let message = |error| format!("at {}: {error}", self.clock());
            outcome.map_err(|error| ParseError { line: Some(self.line(cue)), message: message(error) })?;
            self.recorder.listen(&mut self.world);
        }
        Ok(())
    }

    /// As [`World::settle`], but a round at a time, so that the limits stop even one crowded instant.
    fn settle(&mut self) -> Result<(), Invalid> {
        loop {
            let decided = !self.world.step().is_empty();
            self.recorder.listen(&mut self.world);
            self.check_limits()?;
            if !decided && self.world.next_event().is_none_or(|next| next > self.world.now()) {
                self.recorder.sample(&self.world);
                return Ok(());
            }
        }
    }

    fn check_limits(&self) -> Result<(), Invalid> {
        let running = self.world.state().queues().totals(Queues::ROOT).map_or(0, |tally| tally.running);
        let limit = match () {
            () if running > limits::RUNNING => format!("{} tasks running at once", limits::RUNNING),
            () if self.recorder.starts() > limits::STARTS => format!("{} tasks started", limits::STARTS),
            () => return Ok(()),
        };
        Err(Invalid(format!("at {}: the scenario passes the limit of {limit}", self.clock())))
    }

    fn join(&mut self, fleet: &Fleet) -> Result<(), Invalid> {
        let join = |name: &Name| {
            self.world.join(NodeSpec::like(&fleet.node, name.clone(), fleet.pool.as_str().into())).map(drop)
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
        let names = BTreeSet::from_iter(&change.cancel);
        let named = self.world.state().jobs().live().filter(|job| names.contains(&job.spec.name));
        named.map(|job| job.id).collect::<Vec<_>>().into_iter().try_for_each(|job| self.world.cancel(job))
    }

    fn nodes(&self, names: &[Name]) -> Result<Vec<NodeId>, Invalid> {
        let find = |name: &Name| self.world.state().nodes().named(name).map(|node| node.id);
        names
            .iter()
            .map(|name| find(name).ok_or_else(|| Invalid(format!("node {name} has not joined yet"))))
            .collect()
    }

    fn submit(&mut self, at: usize) -> Result<(), Invalid> {
        let Arrivals { every, times, user, spec, behaviour, spread, .. } = &self.scenario.jobs[at];
        let job = self.world.submit(user, spec.clone(), *behaviour)?;
        if *spread > Duration::ZERO {
            self.world.spread(job, *spread);
        }
        self.submitted[at].push(job);
        if (self.submitted[at].len() as u64) < *times {
            self.agenda.insert((self.world.now() + *every, Cue::Submit(at)));
        }
        Ok(())
    }

    /// At the end: the jobs that wait for what cannot come, and the tables whose time never came.
    fn warnings(&self) -> Vec<String> {
        let state = self.world.state();
        let mut warnings = BTreeMap::<usize, Vec<String>>::new();
        let stuck = self.submitted.iter().zip(&self.scenario.jobs).filter_map(|(ids, arrivals)| {
            let mut jobs = ids.iter().filter_map(|id| state.jobs().get(*id));
            Some((arrivals.line, jobs.find(|job| job.counts().waiting > 0)?))
        });
        for (line, job) in stuck.take(STUCK_JOBS_EXAMINED) {
            warnings.entry(line).or_default().extend(submission_warnings(state, job));
        }
        let is_unused = |cue: &Cue| !matches!(cue, Cue::Submit(at) if !self.submitted[*at].is_empty());
        for cue in self.agenda.iter().map(|(_, cue)| *cue).filter(is_unused) {
            let warning = "its `at` is not before `until`, so it has no effect";
            warnings.entry(self.line(cue)).or_default().push(warning.into());
        }
        let with_line = |(line, texts): (usize, Vec<String>)| {
            texts.into_iter().map(move |text| format!("line {line}: {text}"))
        };
        warnings.into_iter().flat_map(with_line).collect()
    }

    fn line(&self, cue: Cue) -> usize {
        match cue {
            Cue::Join(at) => self.scenario.fleets[at].line,
            Cue::Change(at) => self.scenario.changes[at].line,
            Cue::Submit(at) => self.scenario.jobs[at].line,
        }
    }

    fn clock(&self) -> String {
        format_duration(self.world.now().since(START))
    }
}

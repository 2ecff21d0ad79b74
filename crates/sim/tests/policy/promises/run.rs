//! Runs a case round by round, and shows every round to the checks.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use allot_model::{End, Event, JobId, Timestamp};
use allot_state::{Command, Decision, NodeChange, NodeSpec, PUNCTUALITY, Slip};

use super::budgets::Tally;
use super::case::{Action, Case, queue_file};
use super::slips::Promises;
use super::{Counts, Fault, Round, turns};
use crate::script::Cluster;

/// A quarter of an hour before midnight, so that budgets renew while tasks run.
const START: Timestamp = Timestamp(85_500_000);
/// Far more than these clusters need, and far fewer than a loop would take.
const MOST_ROUNDS: usize = 2000;
const MOST_PREEMPTIONS_IN_A_ROW: usize = 60;

struct Run<'a> {
    cluster: Cluster,
    settings: BTreeMap<&'static str, &'static str>,
    jobs: BTreeMap<usize, JobId>,
    promises: Promises,
    /// The slips whose tasks have not started since.
    slips: Vec<Slip>,
    tally: Tally,
    rounds: usize,
    /// The preemptions since something last arrived, or ended by itself.
    preemptions: usize,
    /// The events and the decisions about reservations, which explain a failure.
    log: Vec<(Timestamp, Result<Event, Decision>)>,
    counts: &'a mut Counts,
}

pub fn run(case: &Case, counts: &mut Counts) -> Result<(), Fault> {
    let mut run = Run {
        cluster: Cluster::new(&queue_file(&case.settings), &case.nodes),
        settings: case.settings.clone(),
        jobs: BTreeMap::new(),
        promises: Promises::default(),
        slips: Vec::new(),
        tally: Tally::default(),
        rounds: 0,
        preemptions: 0,
        log: Vec::new(),
        counts,
    };
    let outcome = catch_unwind(AssertUnwindSafe(|| run.play(&case.actions))).unwrap_or_else(|panic| {
        Err(Fault("nothing panics", panic.downcast_ref::<String>().cloned().unwrap_or_default()))
    });
    outcome.map_err(|Fault(rule, detail)| Fault(rule, format!("{detail}\n{}", run.describe())))
}

/// The seconds since the case began.
pub fn seconds(time: Timestamp) -> f64 {
    time.since(START).as_secs_f64()
}

impl Run<'_> {
    fn play(&mut self, actions: &[(u64, Action)]) -> Result<(), Fault> {
        self.cluster.0.skip_to(START);
        self.cluster.0.take_events();
        let mut actions =
            actions.iter().map(|(after, action)| (START + Duration::from_secs(*after), action)).peekable();
        loop {
            let now = self.cluster.0.now();
            while let Some((_, action)) = actions.next_if(|(time, _)| *time <= now) {
                self.act(action);
                self.preemptions = 0;
                self.read_events()?;
            }
            while self.round()? || self.cluster.0.next_event().is_some_and(|next| next <= now) {}
            self.promises.check_none_is_overdue(now)?;
            let overdue = self.promises.earliest().map(|time| time + PUNCTUALITY);
            let next = [actions.peek().map(|(time, _)| *time), self.cluster.0.next_event()];
            let next = next.into_iter().flatten().min();
            self.ask_about_slips(next.unwrap_or(Timestamp(u64::MAX)))?;
            match next {
                // The policy gets no round that it has not asked for.
                Some(next) if overdue.is_none_or(|overdue| next <= overdue) => self.cluster.0.skip_to(next),
                _ => break self.promises.check_none_is_overdue(Timestamp(u64::MAX))?,
            }
        }
        self.tally.check_totals(self.cluster.0.state())?;
        turns::check_nothing_is_left(self.cluster.0.state())
    }

    /// Returns whether anything was decided.
    fn round(&mut self) -> Result<bool, Fault> {
        self.cluster.0.report_endings();
        self.read_events()?;
        let before = self.cluster.0.state().clone();
        let decisions = self.cluster.0.step();
        let now = self.cluster.0.now();
        self.rounds += 1;
        if self.rounds > MOST_ROUNDS {
            return Err(Fault("the cluster comes to rest", format!("at {}s: {decisions:?}", seconds(now))));
        }
        self.read_events()?;
        let is_logged = |decision: &&Decision| matches!(decision, Decision::Reserve(_) | Decision::Slips(_));
        self.log.extend(decisions.iter().filter(is_logged).map(|decision| (now, Err(decision.clone()))));
        let round = Round { now, before: &before, decisions: &decisions, after: self.cluster.0.state() };
        turns::check(&round, self.counts)?;
        self.slips.retain(|slip| round.starts().all(|start| start != (slip.job, slip.group)));
        self.slips.extend(self.promises.check(&round, &self.tally, self.counts)?);
        Ok(!decisions.is_empty())
    }

    /// Asks `why` about each start that has slipped, when its owner would: once the promised time has passed.
    fn ask_about_slips(&mut self, before: Timestamp) -> Result<(), Fault> {
        self.slips.sort_by_key(|slip| Reverse(slip.promised));
        while let Some(Slip { job, promised, .. }) =
            self.slips.pop_if(|slip| slip.promised + PUNCTUALITY < before)
        {
            self.cluster.0.skip_to(promised + PUNCTUALITY);
            let kinds = self.cluster.why(job);
            if self.cluster.job(job).counts().waiting > 0 && !kinds.iter().any(|kind| kind == "slipped") {
                return Err(Fault("`why` names a slip", format!("it says {kinds:?} of job {job}")));
            }
            self.counts.add("asked why");
        }
        Ok(())
    }

    fn read_events(&mut self) -> Result<(), Fault> {
        self.tally.note_ends(self.cluster.0.state(), self.cluster.0.now());
        for (time, event) in self.cluster.0.take_events() {
            self.log.push((time, Ok(event.clone())));
            let state = self.cluster.0.state();
            match &event {
                Event::TaskStarted { attempt, .. } if state.has_budgets() => {
                    self.tally.start(state, time, *attempt, self.counts)?
                }
                Event::TaskPreempted(_) => {
                    self.preemptions += 1;
                    self.counts.add("preempted");
                }
                Event::TaskEnded { attempt, end, .. } if *end != End::Preempted => {
                    self.preemptions = 0;
                    if !end.is_success() {
                        self.promises.failed.insert(attempt.task.job);
                    }
                }
                _ => {}
            }
        }
        if self.preemptions > MOST_PREEMPTIONS_IN_A_ROW {
            return Err(Fault("preemption ends", String::new()));
        }
        Ok(())
    }

    /// An action on a job or node that the case has lost by shrinking does nothing.
    fn act(&mut self, action: &Action) -> Option<()> {
        let world = &mut self.cluster.0;
        let named = |number: &usize| world.state().nodes().named(&format!("n{number}")).cloned();
        match action {
            Action::Submit(number, job) => _ = self.jobs.insert(*number, self.cluster.try_enqueue(job).ok()?),
            Action::Change(number, change) => {
                let job = *self.jobs.get(number)?;
                let old = world.state().jobs().get(job)?.clone();
                let outcome = world.change_job(job, change.clone());
                if old.counts().running > 0 {
                    self.counts.add(if outcome.is_ok() {
                        "running job changed"
                    } else {
                        "running job not changed"
                    });
                }
                outcome.ok()?;
                self.promises.note_update(world.state(), job);
            }
            Action::Cancel(number) => world.cancel(*self.jobs.get(number)?).ok()?,
            Action::Join(node) => self.cluster.add_node(node),
            Action::Lose(number) => {
                let node = named(number)?;
                world.lose(&[node.id]);
                self.promises.note_smaller(world.state(), &node, true);
            }
            Action::Restore(number) => {
                let node = named(number)?.id;
                world.apply(Command::NodeRejoined { node, settled: u64::MAX }).ok()?;
            }
            Action::Drain(number, deadline) => {
                let node = named(number)?;
                world.change_node(&node.spec.name, NodeChange::Drain { deadline: *deadline }).unwrap();
                self.promises.note_smaller(world.state(), &node, true);
            }
            Action::Resume(number) => {
                let node = named(number)?;
                world.change_node(&node.spec.name, NodeChange::Resume).unwrap();
            }
            Action::Resize(number, size) => {
                let node = named(number)?;
                let spec = NodeSpec { capacity: size.parse().unwrap(), ..NodeSpec::clone(&node.spec) };
                let shrinks = !node.spec.capacity.fits_in(&spec.capacity);
                world.join(spec).ok()?;
                if shrinks {
                    self.promises.note_smaller(world.state(), &node, false);
                } else {
                    self.promises.note_larger(world.state(), &node);
                }
            }
            Action::Set(key, value) => {
                self.settings.remove(key);
                self.settings.extend(value.map(|value| (*key, value)));
                world.apply_queues(&queue_file(&self.settings)).unwrap();
                self.promises.note_new_caps(world.state());
            }
            Action::ChangeLeader => world.change_leader(),
        }
        Some(())
    }

    fn describe(&self) -> String {
        let mut text = format!("  job ids by their numbers in the case: {:?}\n", self.jobs);
        for (time, entry) in &self.log[self.log.len().saturating_sub(30)..] {
            let line = match entry {
                Ok(Event::JobSubmitted { .. } | Event::JobFinished { .. } | Event::TokenCreated { .. }) => {
                    continue;
                }
                Ok(event) => event.to_string(),
                Err(Decision::Reserve(pools)) => {
                    let all = pools.iter().flat_map(|(_, reservations)| reservations);
                    let outline = all.map(|it| {
                        (it.job, &it.nodes, it.terms.as_ref().and_then(|terms| terms.start.map(seconds)))
                    });
                    format!("reserved: {:?}", Vec::from_iter(outline))
                }
                Err(decision) => format!("{decision:?}"),
            };
            writeln!(text, "    {}s {line}", seconds(*time)).unwrap();
        }
        text
    }
}

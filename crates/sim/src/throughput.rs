//! Measures how fast the state and the policy place tasks, with no log and no network.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::file::QueueFile;
use allot_model::{
    AttemptId, DEFAULT_POOL, End, Event, Invalid, NodeId, NodeTemplate, RequestId, Resource, Timestamp,
    TokenHash, TokenId, format,
};
use allot_policy::{PLACEMENTS_PER_PLAN, Planner, Retention};
use allot_state::{
    Change, Command, Decision, EntryHeader, Exit, NodeSpec, Preemption, Queues, Request, State,
};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Serialize;

use crate::{Workload, journals};

/// A task runs for up to this many steps, so each step ends about a fiftieth of the tasks.
const LONGEST_RUN: usize = 100;
const STEP: Duration = Duration::from_secs(1);
const TARGET_UTILISATION: f64 = 0.9;

#[derive(Serialize)]
pub struct CoreResult {
    pub placements_per_s: f64,
    pub placements: u64,
    pub seconds: f64,
    /// The preemptions since the start, including the warm-up.
    pub preemptions: u64,
    /// This field and the next two are measured at the end.
    pub live_jobs: usize,
    pub running: u64,
    /// The fraction of the CPUs that is in use.
    pub fullness: f64,
}

struct Core {
    workload: Workload,
    state: State,
    planner: Planner,
    now: Timestamp,
    events: Vec<Event>,
    rng: StdRng,
    /// The coming exits, grouped by step, starting with the present step.
    endings: VecDeque<Vec<(NodeId, Exit)>>,
    wanted: u64,
    placements: u64,
    preemptions: u64,
}

/// Fills the cluster, lets all the first tasks end, and then measures. The time includes everything:
/// submissions, exits, rounds, plans, and purging old jobs.
pub fn measure_core(workload: Workload, duration: Duration) -> Result<CoreResult, Invalid> {
    let mut core = Core::new(workload)?;
    (0..LONGEST_RUN).try_for_each(|_| core.step())?;
    let began = Instant::now();
    let before = core.placements;
    core.step()?;
    while began.elapsed() < duration {
        core.step()?;
    }
    let seconds = began.elapsed().as_secs_f64();
    let placements = core.placements - before;
    let state = &core.state;
    let [used, all] =
        [state.queues().usage(Queues::ROOT, DEFAULT_POOL), state.nodes().pools().get(DEFAULT_POOL)]
            .map(|amounts| amounts.map_or(0.0, |amounts| amounts.get(&Resource::Cpu) as f64));
    Ok(CoreResult {
        placements_per_s: placements as f64 / seconds,
        placements,
        seconds,
        preemptions: core.preemptions,
        live_jobs: state.jobs().live_count(),
        running: state.queues().totals(Queues::ROOT).map_or(0, |totals| totals.running),
        fullness: used / all,
    })
}

impl Core {
    fn new(workload: Workload) -> Result<Self, Invalid> {
        let mut core = Self {
            wanted: (workload.capacity_in_tasks() as f64 * TARGET_UTILISATION) as u64,
            workload,
            state: State::default(),
            planner: Planner::default(),
            now: Timestamp(0),
            events: Vec::new(),
            rng: StdRng::seed_from_u64(2),
            endings: vec![Vec::new(); LONGEST_RUN].into(),
            placements: 0,
            preemptions: 0,
        };
        core.apply(Command::Bootstrap { admin: "admin".into(), token: TokenHash([1; 32]) })?;
        core.apply(Command::RaiseVersion(format::LATEST))?;
        let source = core.workload.queue_file();
        let tree = QueueFile::parse(&source).map_err(|error| Invalid(error.to_string()))?.tree;
        core.request(Change::ApplyQueues { tree, source: source.into() })?;
        for number in 0..core.workload.nodes {
            let node = NodeTemplate { resources: Workload::node(number), ..NodeTemplate::default() };
            let spec = NodeSpec::from_template(&node, format!("n{number}").into(), DEFAULT_POOL.into());
            core.apply(Command::Join(spec))?;
        }
        Ok(core)
    }

    fn step(&mut self) -> Result<(), Invalid> {
        self.now = self.now + STEP;
        let mut ending = self.endings.pop_front().unwrap_or_default();
        ending.sort_unstable_by_key(|(_, exit)| exit.attempt);
        self.apply(Command::Exits { exits: ending, refill: None })?;
        self.endings.push_back(Vec::new());
        while self.state.queues().totals(Queues::ROOT).map_or(0, |totals| totals.running + totals.waiting)
            < self.wanted
        {
            let (owner, spec) = self.workload.job()?;
            self.request(Change::SubmitFor { owner, spec: Arc::new(spec) })?;
        }
        loop {
            let before = self.placements;
            let round = self.planner.round(&self.state, self.now);
            round.decisions.into_iter().try_for_each(|decision| self.decide(decision))?;
            if self.placements - before < PLACEMENTS_PER_PLAN as u64 {
                return self.free_memory();
            }
        }
    }

    /// Drops what a server would archive, since there is no blob store here.
    fn free_memory(&mut self) -> Result<(), Invalid> {
        let finished = self.state.jobs().finished();
        let excess = finished.len().saturating_sub(Retention::DEFAULT_COUNT);
        let oldest = Vec::from_iter(finished.iter().take(excess).map(|(_, job)| *job));
        if !oldest.is_empty() {
            self.decide(Decision::PurgeJobs(oldest))?;
        }
        while let Some(flush) = journals::flush(&self.state) {
            self.decide(flush)?;
        }
        Ok(())
    }

    fn decide(&mut self, decision: Decision) -> Result<(), Invalid> {
        if let Decision::Preempt(claims) = &decision {
            for victim in claims.iter().flat_map(Preemption::attempts) {
                self.endings[0].extend(exit(&self.state, victim, End::Preempted));
                self.preemptions += 1;
            }
        }
        self.apply(Command::Decide { leader_epoch: self.state.leader_epoch(), decision })?;
        for event in &self.events {
            if let Event::TaskStarted { attempt, .. } = event {
                let steps = self.rng.random_range(..LONGEST_RUN);
                self.endings[steps].extend(exit(&self.state, *attempt, End::Exited(0)));
                self.placements += 1;
            }
        }
        Ok(())
    }

    fn request(&mut self, change: Change) -> Result<(), Invalid> {
        let id = RequestId(self.rng.random());
        self.apply(Command::Request(Request { id, author: TokenId(1), change }))
    }

    fn apply(&mut self, command: Command) -> Result<(), Invalid> {
        self.events.clear();
        let header = EntryHeader { index: self.state.index() + 1, stamp: self.now };
        let result = self.state.apply(header, command, &mut self.events);
        result.map(drop).map_err(|rejection| Invalid(rejection.to_string()))
    }
}

fn exit(state: &State, id: AttemptId, end: End) -> Option<(NodeId, Exit)> {
    Some((state.jobs().get(id.task.job)?.attempt(id)?.node, Exit::unmeasured(id, end)))
}

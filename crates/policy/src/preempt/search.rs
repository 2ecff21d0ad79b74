//! Choosing the node for one claimant.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow::{Break, Continue};

use allot_model::{NodeId, QueueId, Resources, Spared};
use allot_state::{Preemption, Queues, State, Victims};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Mode;
use super::ranking::Ranking;
use super::rules::{Claimant, Freed, Judge, Scope};
use super::tenants::{Member, Tenants};
use super::trial::Trial;
use crate::ledger::pool::Pool;
use crate::ledger::room::{Room, Seat, Space};

/// How many more nodes are tried for fewer victims once one will do, and for fewer drivers.
const RIVAL_NODES: usize = 16;
const RIVAL_NODES_TO_SPARE_A_DRIVER: usize = 1024;
/// After so many nodes that will not do, it is quicker to survey them.
const FAILURES_BEFORE_A_SURVEY: usize = 16;
const FIRST_SURVEY: usize = 128;
/// Steps of exhaustive search for one claim.
const PATIENCE: u32 = 2000;
/// In steps of a walk.
const EFFORT_TO_JUDGE_A_TASK: u64 = 8;
const EFFORT_OF_A_STEP_OF_PATIENCE: u64 = 40;

/// What a line's earlier claims have found out.
#[derive(Default)]
pub(crate) enum Survey {
    #[default]
    NotNeeded,
    /// Nodes whose lawful victims add up to enough, likeliest first. Unless they are all that
    /// there are, `next` is how many to look for when they run out.
    Nodes {
        nodes: VecDeque<NodeId>,
        next: Option<usize>,
    },
    Hopeless,
}

/// The best node so far for one claim.
#[derive(Default)]
struct Contest<'a> {
    best: Option<Solution<'a>>,
    /// Of the best.
    cost: Option<(usize, usize)>,
    /// Below this, no node is better.
    least: (usize, usize),
    tried: FxHashSet<NodeId>,
    /// How many had been tried when the first was found.
    found_after: usize,
}

impl Contest<'_> {
    fn is_won(&self) -> bool {
        self.cost.is_some_and(|cost| cost <= self.least)
    }

    fn is_over(&self) -> bool {
        let rivals = |(drivers, _)| if drivers == 0 { RIVAL_NODES } else { RIVAL_NODES_TO_SPARE_A_DRIVER };
        self.is_won() || self.cost.is_some_and(|cost| self.tried.len() - self.found_after >= rivals(cost))
    }
}

/// What the searches of one pass share.
#[derive(Default)]
pub(crate) struct Scratch<'a> {
    pub(super) tenants: Tenants<'a>,
    pub(super) ranking: Ranking,
    /// Of each resource, the most that a running task has.
    largest: Option<Resources>,
    pub(super) effort: u64,
    pub(super) met_observers: bool,
}

/// With no victim, what is already leaving the node will be enough.
pub(crate) struct Solution<'a> {
    pub(super) node: NodeId,
    pub(super) devices: u64,
    pub(super) trial: Trial<'a>,
}

pub(crate) struct Search<'a, 'b> {
    pub(super) state: &'a State,
    pub(super) room: &'b Room,
    pub(super) judge: Judge<'b>,
    pub(super) scratch: &'b mut Scratch<'a>,
    patience: u32,
}

impl<'a: 'b, 'b> Search<'a, 'b> {
    pub(crate) fn new(
        state: &'a State,
        pool: &'b Pool,
        claimant: Claimant<'b>,
        mode: Mode,
        scratch: &'b mut Scratch<'a>,
    ) -> Self {
        Self {
            state,
            room: &pool.room,
            judge: Judge { state, accounts: &pool.accounts, claimant, mode, heeds_protection: true },
            scratch,
            patience: PATIENCE,
        }
    }

    /// Whether any running task ranks below the claimant, wherever it is, whatever started it, and even if it is protected.
    pub(crate) fn outranks_any(&mut self) -> bool {
        self.judge.heeds_protection = false;
        let outranks = self.walk(self.top(), None, &mut |_, _| Break(())).is_break();
        self.judge.heeds_protection = true;
        outranks
    }

    pub(crate) fn solve(&mut self, survey: &mut Survey) -> Option<Solution<'a>> {
        let start = Trial::under_caps(&self.judge)?;
        let solution = match start.capped_by() {
            _ if matches!(survey, Survey::Hopeless) => None,
            None => match self.room.find_coming(self.judge.claimant.part) {
                Some(Seat { node, devices, .. }) => Some(Solution { node, devices, trial: start }),
                None => self.best_node(&start, self.top(), Vec::new(), survey),
            },
            Some(capped) => {
                let under_cap = if self.judge.claimant.scope == Scope::Within { self.top() } else { capped };
                self.best_node(&start, under_cap, Vec::new(), survey)
                    .or_else(|| self.across_nodes(start, under_cap))
            }
        };
        self.scratch.effort += u64::from(PATIENCE - self.patience) * EFFORT_OF_A_STEP_OF_PATIENCE;
        if solution.is_none() {
            *survey = Survey::Hopeless;
        }
        solution
    }

    /// How many of the running tasks could be taken on their own, and why the others could not.
    pub(crate) fn census(&mut self) -> (u64, Vec<(Spared, u64)>) {
        let judge = self.judge;
        let top = self.top();
        let mut lawful = 0;
        let mut spared = BTreeMap::<_, u64>::new();
        for (id, _) in judge
            .accounts
            .jobs
            .iter()
            .filter(|(_, job)| judge.accounts.is_below(judge.accounts.users[job.user].leaf, top))
        {
            for of in self.members(*id) {
                for tenant in self.scratch.tenants.of(of, self.state, |node| self.room.space(node).is_some())
                {
                    match judge.lawful(tenant, &Freed::default()) {
                        Ok(_) => lawful += 1,
                        Err(why) => *spared.entry(why).or_default() += 1,
                    }
                }
            }
        }
        (lawful, spared.into_iter().collect())
    }

    pub(super) fn decision(&self, Solution { node, devices, trial }: &Solution<'a>) -> Preemption {
        let mut by_grounds = BTreeMap::new();
        for (victim, rule) in &trial.victims {
            let victims =
                by_grounds.entry((victim.of.job, victim.of.group, rule.as_str())).or_insert_with(|| {
                    Victims {
                        attempts: Vec::new(),
                        grace: self.judge.queue(victim.of.leaf).queue.settings.preemption.grace,
                        grounds: self.judge.grounds(victim.of, *rule),
                    }
                });
            victims.attempts.extend(victim.bodies(self.state, None).map(|body| body.id));
        }
        let Member { job, group, .. } = self.judge.claimant.of;
        let observed = self.judge.mode == Mode::Observing;
        Preemption {
            job,
            group,
            node: *node,
            devices: *devices,
            victims: by_grounds.into_values().collect(),
            observed,
        }
    }

    fn top(&self) -> QueueId {
        if self.judge.claimant.scope == Scope::Within { self.judge.claimant.of.leaf } else { Queues::ROOT }
    }

    /// Where no one node has enough under the cap: frees the cap first, wherever its tasks are, and then finds room.
    fn across_nodes(&mut self, mut trial: Trial<'a>, under_cap: QueueId) -> Option<Solution<'a>> {
        let judge = self.judge;
        let relieved = self.walk(under_cap, None, &mut |_, tenant| {
            if let Some(rule) = trial.would_take(&tenant, &judge) {
                trial.take(tenant, rule, &judge);
            }
            if trial.is_met(&judge) { Break(()) } else { Continue(()) }
        });
        relieved.break_value()?;
        let vacated = trial.victims.iter().map(|(victim, _)| victim.node);
        let first = self
            .room
            .find_coming(judge.claimant.part)
            .map(|seat| seat.node)
            .into_iter()
            .chain(vacated)
            .collect();
        self.best_node(&trial, self.top(), first, &mut Survey::default())
    }

    /// Tries the `first` nodes, then those of the lawful victims below `top` in their order, then the roomiest.
    fn best_node(
        &mut self,
        start: &Trial<'a>,
        top: QueueId,
        first: Vec<NodeId>,
        survey: &mut Survey,
    ) -> Option<Solution<'a>> {
        let mut contest = Contest { least: start.cost(&self.judge).max((0, 1)), ..Contest::default() };
        for node in first {
            if !contest.is_over() {
                self.enter(node, start, &mut contest);
            }
        }
        if !contest.is_over() && matches!(survey, Survey::NotNeeded) {
            let walk = self.walk(top, None, &mut |search, tenant| {
                search.enter(tenant.node, start, &mut contest);
                let is_hard = contest.best.is_none() && contest.tried.len() >= FAILURES_BEFORE_A_SURVEY;
                if is_hard || contest.is_over() { Break(()) } else { Continue(()) }
            });
            match walk {
                Continue(()) => return contest.best,
                Break(()) if contest.best.is_none() => *survey = self.survey(start, FIRST_SURVEY),
                Break(()) => {}
            }
        }
        while let Survey::Nodes { nodes, next } = survey {
            let mut at = 0;
            while let Some(&node) = nodes.get(at).filter(|_| !contest.is_over()) {
                // Victims only get scarcer in a pass, so a node that will not do is not tried again.
                if self.enter(node, start, &mut contest) {
                    at += 1;
                } else {
                    nodes.remove(at);
                }
            }
            let Some(wanted) = next.filter(|_| contest.best.is_none()) else { break };
            *survey = self.survey(start, wanted);
        }
        let mut roomiest = Vec::new();
        if contest.best.is_some() && !contest.is_won() {
            self.room.visit_roomiest(self.judge.claimant.part, |node| {
                roomiest.push(node);
                roomiest.len() < RIVAL_NODES
            });
        }
        for node in roomiest {
            if !contest.is_won() {
                self.enter(node, start, &mut contest);
            }
        }
        contest.best
    }

    /// Adds up the lawful victims on each node, which costs far less than choosing among them.
    fn survey(&mut self, start: &Trial<'a>, wanted: usize) -> Survey {
        let mut lacks = FxHashMap::<NodeId, Option<Resources>>::default();
        let mut nodes = VecDeque::new();
        let walk = self.walk(self.top(), None, &mut |search, tenant| {
            let lack = lacks.entry(tenant.node).or_insert_with(|| {
                search.site(tenant.node).map(|space| start.least_needed(tenant.node, space, &search.judge))
            });
            lack.iter_mut().for_each(|lack| lack.subtract(&tenant.of.spec.request));
            nodes.extend(lack.take_if(|lack| lack.is_zero()).map(|_| tenant.node));
            if nodes.len() < wanted { Continue(()) } else { Break(()) }
        });
        Survey::Nodes { nodes, next: walk.is_break().then_some(wanted * 4) }
    }

    /// Tries a node, unless it could not beat the best. Returns `false` if it turns out not to do.
    fn enter(&mut self, node: NodeId, start: &Trial<'a>, contest: &mut Contest<'a>) -> bool {
        let Some(space) = self.site(node) else {
            return false;
        };
        let to_beat = contest.cost;
        let lack = space.lack(&self.judge.claimant.part.request);
        let is_beaten = |largest: &Resources| {
            let each =
                lack.iter().map(|(resource, lack)| lack.div_ceil(largest.get(&resource).max(1)) as usize);
            start.victims.is_empty() && to_beat <= Some((0, each.max().unwrap_or(0)))
        };
        if !contest.tried.insert(node) || to_beat.is_some() && is_beaten(self.largest()) {
            return true;
        }
        let tenants = self.scratch.tenants.on(node, self.state, self.judge.accounts);
        self.scratch.effort += tenants.len() as u64;
        if to_beat.is_some() && is_beaten(&largest_of(tenants.iter().map(|tenant| &tenant.of.spec.request))) {
            return true;
        }
        self.scratch.effort += tenants.len() as u64 * EFFORT_TO_JUDGE_A_TASK;
        let Some(trial) =
            start.on(node, space, &self.judge).complete(tenants, &self.judge, &mut self.patience)
        else {
            return false;
        };
        let cost = trial.cost(&self.judge);
        let devices = trial.devices(None, &self.judge);
        if let Some(devices) = devices
            && to_beat.is_none_or(|to_beat| cost < to_beat)
        {
            contest.found_after = if to_beat.is_none() { contest.tried.len() } else { contest.found_after };
            contest.best = Some(Solution { node, devices, trial });
            contest.cost = Some(cost);
        }
        true
    }

    /// `None` if the claimant could not run there however many went.
    fn site(&self, node: NodeId) -> Option<&'b Space> {
        let part = self.judge.claimant.part;
        self.room
            .space(node)
            .filter(|space| part.request.fits_in(space.size()) && space.spec.passes(&part.filter))
    }

    fn largest(&mut self) -> &Resources {
        self.scratch.largest.get_or_insert_with(|| {
            let groups =
                self.judge.accounts.jobs.values().flat_map(|job| job.groups.iter().zip(&job.spec.groups));
            largest_of(groups.filter(|(group, _)| group.tasks.here.live > 0).map(|(_, spec)| &spec.request))
        })
    }
}

fn largest_of<'a>(requests: impl Iterator<Item = &'a Resources>) -> Resources {
    let mut largest = Resources::ZERO;
    requests.for_each(|request| largest.raise_to(request));
    largest
}

//! Chooses the node for one claimant: among the nodes tried, the one whose victims cost least.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow::{Break, Continue};

use allot_model::{Exemption, NodeId, QueueId, Resources};
use allot_state::{Preemption, Queues, State, Victims};
use rustc_hash::{FxHashMap, FxHashSet};

use super::candidates::{Candidates, Owner};
use super::ranking::Ranking;
use super::rules::{Freed, Mode, Scope, VictimRules};
use super::victims::VictimSet;
use crate::ledger::accounts::JobAccount;
use crate::ledger::pending_claims::Shortlist;
use crate::nodes::picker::Fit;
use crate::nodes::{NodeInfo, PoolNodes};

/// Once a node is found, this many more are tried for fewer victims. Many more are tried if a driver would be
/// a victim.
const EXTRA_NODES: usize = 16;
const EXTRA_NODES_TO_SPARE_A_DRIVER: usize = 1024;
/// After this many unsuitable nodes, it is faster to build a shortlist.
const FAILURES_BEFORE_A_SHORTLIST: usize = 16;
const FIRST_SHORTLIST: usize = 128;
/// The steps of exhaustive search that one claim may take.
pub(super) const SEARCH_BUDGET: u32 = 2000;
/// These costs are measured in steps of a walk over the candidates.
const EFFORT_TO_CHECK_A_TASK: u64 = 8;
const EFFORT_OF_A_SEARCH_STEP: u64 = 40;

/// The best node so far for one claim.
#[derive(Default)]
struct BestSoFar<'a> {
    best: Option<Solution<'a>>,
    /// The cost of `best`.
    cost: Option<(usize, usize)>,
    /// No node can cost less than this.
    least: (usize, usize),
    tried: FxHashSet<NodeId>,
    /// How many nodes had been tried when the first solution was found.
    found_after: usize,
}

impl BestSoFar<'_> {
    fn is_optimal(&self) -> bool {
        self.cost.is_some_and(|cost| cost <= self.least)
    }

    fn is_done(&self) -> bool {
        let extra = |(drivers, _)| if drivers == 0 { EXTRA_NODES } else { EXTRA_NODES_TO_SPARE_A_DRIVER };
        self.is_optimal() || self.cost.is_some_and(|cost| self.tried.len() - self.found_after >= extra(cost))
    }
}

/// The caches and counters that the searches of one pass share.
#[derive(Default)]
pub(crate) struct Scratch<'a> {
    pub(super) candidates: Candidates<'a>,
    pub(super) ranking: Ranking,
    /// For each resource, the most that any running task has.
    largest: Option<Resources>,
    pub(super) effort: u64,
    pub(super) saw_observe_only: bool,
}

/// A node and its victims. With no victims, the tasks that are already stopping there free enough.
pub(crate) struct Solution<'a> {
    pub(super) node: NodeId,
    pub(super) devices: u64,
    pub(super) set: VictimSet<'a>,
}

/// The search for one claimant's node.
pub(crate) struct Search<'a, 'b> {
    pub(super) state: &'a State,
    pub(super) nodes: &'b PoolNodes,
    pub(super) rules: VictimRules<'b>,
    pub(super) scratch: &'b mut Scratch<'a>,
    pub(super) budget: u32,
}

impl<'a: 'b, 'b> Search<'a, 'b> {
    /// Finds a node and its victims.
    pub(crate) fn solve(&mut self, shortlist: &mut Shortlist) -> Option<Solution<'a>> {
        let start = VictimSet::under_caps(&self.rules)?;
        let solution = match start.capped_by() {
            _ if matches!(shortlist, Shortlist::Infeasible) => None,
            None => match self.nodes.find_projected(self.rules.claimant.part) {
                Some(Fit { node, devices, .. }) => Some(Solution { node, devices, set: start }),
                None => self.best_node(&start, self.top(), Vec::new(), shortlist),
            },
            Some(capped) => {
                let under_cap = if self.rules.claimant.scope == Scope::Within { self.top() } else { capped };
                self.best_node(&start, under_cap, Vec::new(), shortlist)
                    .or_else(|| self.across_nodes(start, under_cap))
            }
        };
        self.scratch.effort += u64::from(SEARCH_BUDGET - self.budget) * EFFORT_OF_A_SEARCH_STEP;
        if solution.is_none() {
            *shortlist = Shortlist::Infeasible;
        }
        solution
    }

    /// Counts the running tasks that are eligible as a first victim, and the others by why they are spared.
    pub(crate) fn count_eligible(&mut self) -> (u64, Vec<(Exemption, u64)>) {
        let rules = self.rules;
        let top = self.top();
        let mut eligible = 0;
        let mut spared = BTreeMap::<_, u64>::new();
        let is_below = |job: &JobAccount| rules.accounts.is_below(rules.accounts.users[job.user].leaf, top);
        for (id, _) in rules.accounts.jobs.iter().filter(|(_, job)| is_below(job)) {
            for owner in self.running_groups(*id) {
                for candidate in self.scratch.candidates.in_group(owner, self.state, self.nodes) {
                    match rules.eligible(candidate, &Freed::default()) {
                        Ok(_) => eligible += 1,
                        Err(why) => *spared.entry(why).or_default() += 1,
                    }
                }
            }
        }
        (eligible, spared.into_iter().collect())
    }

    pub(super) fn decision(&self, Solution { node, devices, set }: &Solution<'a>) -> Preemption {
        let mut by_grounds = BTreeMap::new();
        for (victim, rule) in &set.victims {
            let key = (victim.owner.job, victim.owner.group, rule.as_str());
            let victims = by_grounds.entry(key).or_insert_with(|| Victims {
                attempts: Vec::new(),
                grace: self.rules.queue(victim.owner.leaf).queue.settings.preemption.grace,
                grounds: self.rules.grounds(victim.owner, *rule),
            });
            victims.attempts.extend(victim.attempts(self.state, None).map(|attempt| attempt.id));
        }
        let Owner { job, group, .. } = self.rules.claimant.owner;
        let observed = self.rules.mode == Mode::Observing;
        let victims = by_grounds.into_values().collect();
        Preemption { job, group, node: *node, devices: *devices, victims, observed }
    }

    /// The queue below which the claim's victims are.
    pub(super) fn top(&self) -> QueueId {
        if self.rules.claimant.scope == Scope::Within { self.rules.claimant.owner.leaf } else { Queues::ROOT }
    }

    /// Handles a cap that no single node's victims can relieve. It first takes victims under the cap on any
    /// nodes, and then finds a node for the claimant.
    fn across_nodes(&mut self, mut set: VictimSet<'a>, under_cap: QueueId) -> Option<Solution<'a>> {
        let rules = self.rules;
        let freed_cap = self.walk(under_cap, None, &mut |_, candidate| {
            if let Some(rule) = set.would_take(&candidate, &rules) {
                set.take(candidate, rule, &rules);
            }
            if set.is_met(&rules) { Break(()) } else { Continue(()) }
        });
        freed_cap.break_value()?;
        let vacated = set.victims.iter().map(|(victim, _)| victim.node);
        let projected = self.nodes.find_projected(rules.claimant.part).map(|fit| fit.node);
        let first = projected.into_iter().chain(vacated).collect();
        self.best_node(&set, self.top(), first, &mut Shortlist::default())
    }

    /// Tries the `first` nodes, then the nodes of the eligible victims below `top` in their order, and then
    /// the nodes with the most free.
    fn best_node(
        &mut self,
        start: &VictimSet<'a>,
        top: QueueId,
        first: Vec<NodeId>,
        shortlist: &mut Shortlist,
    ) -> Option<Solution<'a>> {
        let mut so_far = BestSoFar { least: start.cost(&self.rules).max((0, 1)), ..BestSoFar::default() };
        for node in first {
            if !so_far.is_done() {
                self.try_node(node, start, &mut so_far);
            }
        }
        if !so_far.is_done() && matches!(shortlist, Shortlist::NotNeeded) {
            let walk = self.walk(top, None, &mut |search, candidate| {
                search.try_node(candidate.node, start, &mut so_far);
                let is_hard = so_far.best.is_none() && so_far.tried.len() >= FAILURES_BEFORE_A_SHORTLIST;
                if is_hard || so_far.is_done() { Break(()) } else { Continue(()) }
            });
            match walk {
                Continue(()) => return so_far.best,
                Break(()) if so_far.best.is_none() => *shortlist = self.shortlist(start, FIRST_SHORTLIST),
                Break(()) => {}
            }
        }
        while let Shortlist::Nodes { nodes, next } = shortlist {
            let mut at = 0;
            while let Some(&node) = nodes.get(at).filter(|_| !so_far.is_done()) {
                // Victims only get scarcer during a pass, so an unsuitable node is not tried again.
                if self.try_node(node, start, &mut so_far) {
                    at += 1;
                } else {
                    nodes.remove(at);
                }
            }
            let Some(wanted) = next.filter(|_| so_far.best.is_none()) else { break };
            *shortlist = self.shortlist(start, wanted);
        }
        let mut most_free_first = Vec::new();
        if so_far.best.is_some() && !so_far.is_optimal() {
            self.nodes.visit_most_free(self.rules.claimant.part, |node| {
                most_free_first.push(node);
                most_free_first.len() < EXTRA_NODES
            });
        }
        for node in most_free_first {
            if !so_far.is_optimal() {
                self.try_node(node, start, &mut so_far);
            }
        }
        so_far.best
    }

    /// Builds a shortlist by adding up the eligible victims on each node, which costs far less than choosing
    /// among them.
    fn shortlist(&mut self, start: &VictimSet<'a>, wanted: usize) -> Shortlist {
        let mut lacks = FxHashMap::<NodeId, Option<Resources>>::default();
        let mut nodes = VecDeque::new();
        let walk = self.walk(self.top(), None, &mut |search, candidate| {
            let lack = lacks.entry(candidate.node).or_insert_with(|| {
                Some(start.least_needed(candidate.node, search.suitable_node(candidate.node)?, &search.rules))
            });
            if let Some(lack) = lack {
                lack.subtract(&candidate.owner.spec.request);
            }
            nodes.extend(lack.take_if(|lack| lack.is_zero()).map(|_| candidate.node));
            if nodes.len() < wanted { Continue(()) } else { Break(()) }
        });
        Shortlist::Nodes { nodes, next: walk.is_break().then_some(wanted * 4) }
    }

    /// Tries a node, unless it cannot beat the best so far. Returns `false` if the node proves unsuitable.
    fn try_node(&mut self, node: NodeId, start: &VictimSet<'a>, so_far: &mut BestSoFar<'a>) -> bool {
        let Some(info) = self.suitable_node(node) else { return false };
        let to_beat = so_far.cost;
        let lack = info.lack(&self.rules.claimant.part.request);
        let is_beaten = |largest: &Resources| {
            let each =
                lack.iter().map(|(resource, lack)| lack.div_ceil(largest.get(&resource).max(1)) as usize);
            start.victims.is_empty() && to_beat <= Some((0, each.max().unwrap_or(0)))
        };
        if !so_far.tried.insert(node) || to_beat.is_some() && is_beaten(self.largest()) {
            return true;
        }
        let candidates = self.scratch.candidates.on(node, self.state, self.rules.accounts);
        self.scratch.effort += candidates.len() as u64;
        let requests = candidates.iter().map(|candidate| &candidate.owner.spec.request);
        if to_beat.is_some() && is_beaten(&largest_of(requests)) {
            return true;
        }
        self.scratch.effort += candidates.len() as u64 * EFFORT_TO_CHECK_A_TASK;
        let set = start.on(node, info, &self.rules).complete(candidates, &self.rules, &mut self.budget);
        let Some(set) = set else { return false };
        let cost = set.cost(&self.rules);
        let devices = set.devices(None, &self.rules);
        if let Some(devices) = devices
            && to_beat.is_none_or(|to_beat| cost < to_beat)
        {
            so_far.found_after = if to_beat.is_none() { so_far.tried.len() } else { so_far.found_after };
            so_far.best = Some(Solution { node, devices, set });
            so_far.cost = Some(cost);
        }
        true
    }

    /// Returns `None` if the claimant could not run on the node, however many victims were taken.
    fn suitable_node(&self, node: NodeId) -> Option<&'b NodeInfo> {
        self.nodes.info(node).filter(|info| self.rules.claimant.part.could_run_on(&info.spec))
    }

    fn largest(&mut self) -> &Resources {
        self.scratch.largest.get_or_insert_with(|| {
            let groups =
                self.rules.accounts.jobs.values().flat_map(|job| job.groups.iter().zip(&job.spec.groups));
            largest_of(groups.filter(|(group, _)| group.tasks.here.live > 0).map(|(_, spec)| &spec.request))
        })
    }
}

fn largest_of<'a>(requests: impl Iterator<Item = &'a Resources>) -> Resources {
    let mut largest = Resources::ZERO;
    requests.for_each(|request| largest.raise_to(request));
    largest
}

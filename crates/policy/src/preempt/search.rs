//! Chooses the node for one claimant: among the nodes tried, the one whose victims cost least.

use std::collections::BTreeMap;
use std::ops::ControlFlow::{Break, Continue};

use allot_model::{Exemption, NodeId, QueueId, Timestamp};
use allot_state::{Preemption, Queues, State, Victims};
use rustc_hash::FxHashSet;

use super::candidates::{Candidates, Owner};
use super::cheaper::ByWork;
use super::cost::Best;
use super::domains::Domain;
use super::least_work::EFFORT_TO_CHECK_A_TASK;
use super::ranking::Ranking;
use super::rules::{Freed, Mode, Scope, VictimRules};
use super::shortlists::CompleteLists;
use super::victims::VictimSet;
use crate::ledger::accounts::JobAccount;
use crate::ledger::pending_claims::Shortlist;
use crate::nodes::{NodeInfo, PoolNodes};

/// Once a node is found, this many more are tried in the order of victims. Many more are tried if a driver
/// would be a victim.
const EXTRA_NODES: usize = 16;
const EXTRA_NODES_TO_SPARE_A_DRIVER: usize = 1024;
/// After this many unsuitable nodes, it is faster to build a shortlist.
const FAILURES_BEFORE_A_SHORTLIST: usize = 16;
const FIRST_SHORTLIST: usize = 128;
/// The steps of exhaustive search that one claim may take.
pub(super) const SEARCH_BUDGET: u32 = 2000;
/// Effort is measured in steps of a walk over the candidates.
const EFFORT_OF_A_SEARCH_STEP: u64 = 40;

/// The progress of the search for one claim's node.
#[derive(Default)]
struct Progress<'a> {
    best: Best<Solution<'a>>,
    /// The drivers that are victims on any node.
    least_drivers: usize,
    tried: FxHashSet<NodeId>,
    /// How many nodes had been tried when the first solution was found.
    found_after: usize,
    /// The effort of the pass at which to settle for the best so far.
    until: u64,
}

impl Progress<'_> {
    fn is_done(&self, effort: u64) -> bool {
        let more = self.tried.len() - self.found_after;
        self.best.cost().is_some_and(|cost| {
            if cost.drivers > self.least_drivers {
                more >= EXTRA_NODES_TO_SPARE_A_DRIVER
            } else {
                more >= EXTRA_NODES || effort >= self.until
            }
        })
    }
}

/// The caches and counters that the searches of one pass share.
#[derive(Default)]
pub(crate) struct Scratch<'a> {
    pub(super) candidates: Candidates<'a>,
    pub(super) ranking: Ranking,
    pub(super) by_work: Option<ByWork<'a>>,
    pub(super) complete_lists: CompleteLists,
    pub(super) effort: u64,
    pub(super) saw_observe_only: bool,
}

impl Scratch<'_> {
    /// For a pass at log time `now`.
    pub(crate) fn at(now: Timestamp) -> Self {
        let mut scratch = Self::default();
        scratch.candidates.now = now;
        scratch
    }
}

/// A node and its victims. With no victims, the tasks that are already stopping there free enough.
pub(crate) struct Solution<'a> {
    pub(super) node: NodeId,
    pub(super) devices: u64,
    pub(super) set: VictimSet<'a>,
}

/// The nodes among which a search chooses.
#[derive(Clone, Copy)]
pub(super) enum Area<'a, 'b> {
    Pool,
    Domain(&'b Domain<'a>),
    Node(NodeId),
}

impl Area<'_, '_> {
    /// A walk over the whole pool would seldom come upon the nodes of a smaller area, so those are listed.
    pub(super) fn shortlist(self) -> Shortlist {
        match self {
            Self::Pool => Shortlist::NotNeeded,
            Self::Domain(domain) => Shortlist::Nodes { nodes: domain.nodes.clone().into(), next: None },
            Self::Node(node) => Shortlist::Nodes { nodes: [node].into(), next: None },
        }
    }
}

/// The search for one claimant's node.
pub(crate) struct Search<'a, 'b> {
    pub(super) state: &'a State,
    pub(super) nodes: &'b PoolNodes,
    pub(super) area: Area<'a, 'b>,
    /// The nodes that are reserved for a job to which the claimant yields.
    pub(super) reserved: &'b [NodeId],
    /// If the claimant has `one_per_node`, the nodes of the earlier members of its gang that have it too.
    pub(super) occupied: Option<&'b FxHashSet<NodeId>>,
    pub(super) rules: VictimRules<'b>,
    pub(super) scratch: &'b mut Scratch<'a>,
    pub(super) budget: u32,
    /// A walk visits at most this many tasks of each group.
    pub(super) tasks_per_group: usize,
}

impl<'a: 'b, 'b> Search<'a, 'b> {
    /// Finds a node and its victims.
    pub(super) fn solve(&mut self, shortlist: &mut Shortlist) -> Option<Solution<'a>> {
        let start = VictimSet::under_caps(&self.rules)?;
        let solution = match start.capped_by() {
            _ if matches!(shortlist, Shortlist::Infeasible) => None,
            None => match self.without_victims() {
                Some((node, devices)) => Some(Solution { node, devices, set: start }),
                None => self.best_node(&start, self.top(), Vec::new(), shortlist).into_inner(),
            },
            Some(capped) => {
                let under_cap = if self.rules.claimant.scope == Scope::Within { self.top() } else { capped };
                let mut best = self.best_node(&start, under_cap, Vec::new(), shortlist);
                self.across_nodes(&start, under_cap, &mut best);
                best.into_inner()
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

    /// The node and GPUs on which the claimant fits once the tasks that are already stopping have gone.
    fn without_victims(&self) -> Option<(NodeId, u64)> {
        let part = self.rules.claimant.part;
        let fit = |node| Some((node, self.suitable_node(node)?.projected_fit(part.size())?));
        if let Area::Node(node) = self.area {
            return fit(node);
        }
        let found = self.nodes.find_projected(part)?;
        if self.suitable_node(found.node).is_some() {
            return Some((found.node, found.devices));
        }
        self.nodes.all().filter_map(|(node, _)| fit(node)).min()
    }

    /// Relieves a cap with victims on any nodes, and then finds a node for the claimant. `best` has the solution
    /// whose victims are all on one node, if there is one.
    fn across_nodes(&mut self, start: &VictimSet<'a>, under_cap: QueueId, best: &mut Best<Solution<'a>>) {
        let rules = self.rules;
        let mut in_order = best.to_beat::<VictimSet<'a>>();
        if best.get().is_none() {
            let mut set = start.clone();
            let walk = self.walk(under_cap, None, &mut |_, candidate| {
                if let Some(rule) = set.would_take(&candidate, &rules) {
                    set.take(candidate, rule, &rules);
                }
                if set.is_met(&rules) { Break(()) } else { Continue(()) }
            });
            if walk.is_continue() {
                return;
            }
            let cost = set.cost(&rules);
            in_order.offer(set, cost);
        }
        let cheapest = self.cheapest_under_caps(start, &in_order);
        for set in in_order.into_inner().into_iter().chain(cheapest) {
            let vacated = set.victims.iter().map(|(victim, _)| victim.node);
            let first = self.without_victims().map(|(node, _)| node).into_iter().chain(vacated).collect();
            let found = self.best_node(&set, self.top(), first, &mut self.area.shortlist());
            if let Some(Solution { node, set, .. }) = found.into_inner() {
                self.offer(node, set, best);
            }
        }
    }

    /// Tries the `first` nodes, then the nodes of the eligible victims below `top` in their order, and then
    /// the nodes on which less work might be lost.
    fn best_node(
        &mut self,
        start: &VictimSet<'a>,
        top: QueueId,
        first: Vec<NodeId>,
        shortlist: &mut Shortlist,
    ) -> Best<Solution<'a>> {
        let mut so_far = Progress { least_drivers: start.cost(&self.rules).drivers, ..Progress::default() };
        for node in first {
            self.try_node(node, start, &mut so_far);
            if so_far.best.get().is_some_and(|best| best.set.victims.iter().all(|(own, _)| start.has(own))) {
                return so_far.best;
            }
        }
        if !so_far.is_done(self.scratch.effort) && matches!(shortlist, Shortlist::NotNeeded) {
            let walk = self.walk(top, None, &mut |search, candidate| {
                search.try_node(candidate.node, start, &mut so_far);
                let is_hard =
                    so_far.best.get().is_none() && so_far.tried.len() >= FAILURES_BEFORE_A_SHORTLIST;
                if is_hard || so_far.is_done(search.scratch.effort) { Break(()) } else { Continue(()) }
            });
            if walk.is_break() && so_far.best.get().is_none() {
                *shortlist = self.shortlist(start, FIRST_SHORTLIST);
            }
        }
        while let Shortlist::Nodes { nodes, next } = shortlist {
            let mut at = 0;
            while let Some(&node) = nodes.get(at).filter(|_| !so_far.is_done(self.scratch.effort)) {
                // Victims only get scarcer during a pass, so an unsuitable node is not tried again.
                if self.try_node(node, start, &mut so_far) {
                    at += 1;
                } else {
                    nodes.remove(at);
                }
            }
            let Some(wanted) = next.filter(|_| so_far.best.get().is_none()) else { break };
            *shortlist = self.shortlist(start, wanted);
        }
        self.improve(start, &mut so_far.best);
        so_far.best
    }

    /// Takes the node's victims in their order. Returns `false` if the node proves unsuitable.
    fn try_node(&mut self, node: NodeId, start: &VictimSet<'a>, so_far: &mut Progress<'a>) -> bool {
        let Some(info) = self.suitable_node(node) else { return false };
        if !so_far.tried.insert(node) {
            return true;
        }
        let candidates = self.scratch.candidates.on(node, self.state, self.rules.accounts);
        self.scratch.effort += candidates.len() as u64 * EFFORT_TO_CHECK_A_TASK;
        let set = start.on(node, info, &self.rules).complete(candidates, &self.rules, &mut self.budget);
        let Some(set) = set else { return false };
        if so_far.best.get().is_none() {
            so_far.found_after = so_far.tried.len();
            so_far.until = self.scratch.effort + self.scratch.spare_effort() / 8;
        }
        self.offer(node, set, &mut so_far.best);
        true
    }

    pub(super) fn offer(&self, node: NodeId, set: VictimSet<'a>, best: &mut Best<Solution<'a>>) {
        if let Some(devices) = set.devices(None, &self.rules) {
            let cost = set.cost(&self.rules);
            best.offer(Solution { node, devices, set }, cost);
        }
    }

    /// Returns `None` if the claimant could not run on the node, however many victims were taken.
    pub(super) fn suitable_node(&self, node: NodeId) -> Option<&'b NodeInfo> {
        let is_allowed = !matches!(self.area, Area::Node(only) if only != node)
            && self.reserved.binary_search(&node).is_err()
            && self.occupied.is_none_or(|occupied| !occupied.contains(&node));
        self.nodes.info(node).filter(|info| is_allowed && self.rules.claimant.part.could_run_on(&info.spec))
    }
}

//! Plans one claim, of a task or of a whole gang. Either every member gets a node and victims, or none does.

use std::ops::ControlFlow::Break;

use allot_model::{AttemptId, NodeId};
use allot_state::{Job, Preemption, State};

use super::candidates::Owner;
use super::rules::{Claimant, Mode, Scope, VictimRules};
use super::search::{SEARCH_BUDGET, Scratch, Search, Solution};
use crate::ledger::pending_claims::Shortlist;
use crate::ledger::pool::Pool;
use crate::need::{Need, Part};
use crate::nodes::NodeInfo;

const EFFORT_OF_A_VICTIM: u64 = 200;

/// The changes that one claim has made to a pool, which can still be rolled back.
#[derive(Default)]
pub(crate) struct PreemptionPlan {
    /// One preemption for each member of the gang.
    pub(crate) preemptions: Vec<Preemption>,
    pub(crate) victims: Vec<(AttemptId, NodeId)>,
    /// The changed nodes, each as it was before the change.
    infos: Vec<(NodeId, NodeInfo)>,
}

/// A waiting task or gang that may preempt. `group` is a gang's first group.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub(crate) job: &'a Job,
    pub(crate) group: u32,
    pub(crate) need: &'a Need,
    pub(crate) scope: Scope,
}

/// Plans claims against one pool.
pub(crate) struct Preemptor<'a, 'b> {
    pub(crate) state: &'a State,
    pub(crate) pool: &'b mut Pool,
    pub(crate) mode: Mode,
    pub(crate) scratch: &'b mut Scratch<'a>,
}

impl<'a> Preemptor<'a, '_> {
    /// Starts a search for the claim's first task.
    pub(crate) fn search<'s>(&'s mut self, claim: Claim<'s>) -> Option<Search<'a, 's>> {
        let part = claim.need.parts.first()?;
        let owner = Owner::new(claim.job, claim.group + part.offset, &self.pool.accounts)?;
        Some(self.search_for(Claimant { owner, scope: claim.scope, part, request: &claim.need.total }))
    }

    /// Whether any running task ranks below the claimant, regardless of its node, of what started it, and of
    /// protection.
    pub(crate) fn outranks_any(&mut self, claim: Claim) -> bool {
        self.search(claim).is_some_and(|mut search| {
            search.rules.checks_protection = false;
            search.walk(search.top(), None, &mut |_, _| Break(())).is_break()
        })
    }

    fn search_for<'s>(&'s mut self, claimant: Claimant<'s>) -> Search<'a, 's> {
        let Pool { accounts, nodes, .. } = &*self.pool;
        let rules =
            VictimRules { state: self.state, accounts, claimant, mode: self.mode, checks_protection: true };
        Search { state: self.state, nodes, rules, scratch: self.scratch, budget: SEARCH_BUDGET }
    }

    /// Records the victims and the nominations in the pool. Returns `None`, and changes nothing, if some
    /// member gets no node.
    pub(crate) fn plan(&mut self, claim: Claim, shortlist: &mut Shortlist) -> Option<PreemptionPlan> {
        let Claim { job, group, need, scope } = claim;
        if matches!(shortlist, Shortlist::Infeasible) || !self.pool.nodes.could_fit(need) {
            return None;
        }
        let mut plan = PreemptionPlan::default();
        let mut rest = need.total.clone();
        for part in &need.parts {
            let owner = Owner::new(job, group + part.offset, &self.pool.accounts)?;
            let mut part_shortlist = Shortlist::default();
            for _ in 0..part.count {
                let mut search = self.search_for(Claimant { owner, scope, part, request: &rest });
                let own = if need.one_task().is_some() { &mut *shortlist } else { &mut part_shortlist };
                let Some(solution) = search.solve(own) else {
                    self.roll_back(plan);
                    *shortlist = Shortlist::Infeasible;
                    return None;
                };
                plan.preemptions.push(search.decision(&solution));
                self.record(owner, part, solution, &mut plan);
                rest.subtract(&part.request);
            }
        }
        Some(plan)
    }

    pub(crate) fn roll_back(&mut self, plan: PreemptionPlan) {
        if plan.preemptions.is_empty() {
            return;
        }
        let Pool { accounts, nodes, .. } = &mut *self.pool;
        plan.infos.into_iter().rev().for_each(|(node, was)| nodes.update(node, |info| *info = was));
        for (AttemptId { task, .. }, _) in &plan.victims {
            accounts.update(task.job, task.group, |tasks| tasks.here.stopping -= 1);
        }
        for member in &plan.preemptions {
            accounts.update(member.job, member.group, |tasks| tasks.here.nominated -= 1);
        }
        self.scratch.candidates.restore(plan.victims.iter().map(|(id, _)| *id));
        self.scratch.ranking = Default::default();
    }

    fn record(&mut self, owner: Owner, part: &Part, solution: Solution<'a>, plan: &mut PreemptionPlan) {
        let Solution { node, devices, set } = solution;
        let Pool { accounts, nodes, .. } = &mut *self.pool;
        for (victim, _) in &set.victims {
            for attempt in victim.attempts(self.state, None) {
                accounts.update(attempt.id.task.job, attempt.id.task.group, |tasks| tasks.here.stopping += 1);
                nodes.update(attempt.node, |info| {
                    plan.infos.push((attempt.node, info.clone()));
                    info.remove_projected(attempt.request, attempt.devices);
                });
                self.scratch.candidates.take(attempt.id);
                self.scratch.effort += EFFORT_OF_A_VICTIM;
                plan.victims.push((attempt.id, attempt.node));
            }
            self.scratch.ranking.reindex(victim.owner, accounts, self.state.queues());
        }
        accounts.update(owner.job, owner.group, |tasks| tasks.here.nominated += 1);
        nodes.update(node, |info| {
            plan.infos.push((node, info.clone()));
            info.take(&part.request, devices);
        });
        self.scratch.ranking.reindex(owner, accounts, self.state.queues());
    }
}

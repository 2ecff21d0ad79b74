//! Lists the nodes whose eligible victims add up to enough, which costs far less than choosing among them.
//!
//! A list costs a walk over every eligible task. Claimants with the same request often have the same victims, as
//! sibling leaves do, so a pass keeps its complete lists and narrows them for later claimants.

use std::collections::VecDeque;
use std::ops::ControlFlow::{Break, Continue};

use allot_model::{Filter, JobId, NodeId, Resources};
use rustc_hash::{FxHashMap, FxHashSet};

use super::candidates::Candidate;
use super::search::{Area, Search};
use super::victims::VictimSet;
use crate::ledger::pending_claims::Shortlist;

const LISTS_KEPT: usize = 256;

type Groups = FxHashSet<(JobId, u32)>;

/// Every node on which the tasks of `groups` added up to enough for one request.
struct CompleteList {
    request: Resources,
    filter: Filter,
    groups: Groups,
    nodes: Vec<NodeId>,
    /// How many of the pass's vacated nodes the list has taken into account.
    vacated: usize,
}

#[derive(Default)]
pub(super) struct CompleteLists {
    lists: Vec<CompleteList>,
    /// The nodes of the pass's victims. What a victim leaves over may let its node join a list.
    pub(super) vacated: Vec<NodeId>,
}

impl<'a: 'b, 'b> Search<'a, 'b> {
    /// The first `wanted` nodes in the order of their victims, or all of them if those are known.
    pub(super) fn shortlist(&mut self, start: &VictimSet<'a>, wanted: usize) -> Shortlist {
        let is_plain = start.capped_by().is_none()
            && matches!(self.area, Area::Pool)
            && self.reserved.is_empty()
            && self.occupied.is_none();
        let groups = is_plain.then(|| self.eligible_groups());
        if let Some(nodes) = groups.as_ref().and_then(|groups| self.narrow_known_list(groups, start)) {
            return Shortlist::Nodes { nodes: nodes.into(), next: None };
        }
        let mut lacks = FxHashMap::default();
        let mut nodes = VecDeque::new();
        let walk = self.walk(self.top(), None, &mut |search, candidate| {
            nodes.extend(search.is_now_enough(&mut lacks, &candidate, start).then_some(candidate.node));
            if nodes.len() < wanted { Continue(()) } else { Break(()) }
        });
        let CompleteLists { lists, vacated } = &mut self.scratch.complete_lists;
        if let Some(groups) = groups.filter(|_| walk.is_continue() && lists.len() < LISTS_KEPT) {
            let part = self.rules.claimant.part;
            let (request, filter) = (part.request.clone(), part.filter.clone());
            let nodes = nodes.iter().copied().collect();
            lists.push(CompleteList { request, filter, groups, nodes, vacated: vacated.len() });
        }
        Shortlist::Nodes { nodes, next: walk.is_break().then_some(wanted * 4) }
    }

    /// Subtracts the candidate from what its node lacks. Returns `true` once for a node, when nothing is left.
    pub(super) fn is_now_enough(
        &self,
        lacks: &mut FxHashMap<NodeId, Option<Resources>>,
        candidate: &Candidate,
        start: &VictimSet<'a>,
    ) -> bool {
        let lack = lacks.entry(candidate.node).or_insert_with(|| {
            Some(start.least_needed(candidate.node, self.suitable_node(candidate.node)?, &self.rules))
        });
        if let Some(lack) = lack {
            lack.subtract(&candidate.owner.spec.request);
        }
        lack.take_if(|lack| lack.is_zero()).is_some()
    }

    fn eligible_groups(&mut self) -> Groups {
        let mut groups = Groups::default();
        let tasks_per_group = std::mem::replace(&mut self.tasks_per_group, 1);
        let _ = self.walk(self.top(), None, &mut |_, candidate| {
            groups.insert((candidate.owner.job, candidate.owner.group));
            Continue(())
        });
        self.tasks_per_group = tasks_per_group;
        groups
    }

    /// The nodes on which the tasks of `groups` are enough, if a list is known for at least those groups.
    fn narrow_known_list(&mut self, groups: &Groups, start: &VictimSet<'a>) -> Option<Vec<NodeId>> {
        let part = self.rules.claimant.part;
        let CompleteLists { lists, vacated } = &mut self.scratch.complete_lists;
        let at = lists.iter().position(|list| {
            list.request == part.request && list.filter == part.filter && groups.is_subset(&list.groups)
        })?;
        let mut list = lists.swap_remove(at);
        list.nodes.extend(&vacated[list.vacated..]);
        list.vacated = vacated.len();
        let mut seen = FxHashSet::default();
        list.nodes.retain(|node| seen.insert(*node) && self.has_enough(*node, &list.groups, start));
        let is_same = groups.len() == list.groups.len();
        let nodes = list.nodes.iter().copied();
        let nodes = nodes.filter(|node| is_same || self.has_enough(*node, groups, start)).collect();
        self.scratch.complete_lists.lists.push(list);
        Some(nodes)
    }

    fn has_enough(&mut self, node: NodeId, groups: &Groups, start: &VictimSet<'a>) -> bool {
        let Some(info) = self.suitable_node(node) else { return false };
        let mut lack = start.least_needed(node, info, &self.rules);
        let candidates = self.scratch.candidates.on(node, self.state, self.rules.accounts);
        self.scratch.effort += candidates.len() as u64;
        // One member of a gang stands for all, whichever of its groups is listed.
        let may_be_listed = |task: &&Candidate| {
            let mut unit = task.owner.gang().unwrap_or(task.owner.group..task.owner.group + 1);
            unit.any(|group| groups.contains(&(task.owner.job, group)))
        };
        let attempts =
            candidates.iter().filter(may_be_listed).flat_map(|task| task.attempts(self.state, Some(node)));
        attempts.for_each(|attempt| lack.subtract(attempt.size.request));
        lack.is_zero()
    }
}

//! Finds where a gang could fit if it preempted, and roughly what that would cost, without changing the pool.
//!
//! A gang with `within` has one domain for each value of its label. Any other gang has one, which is the pool.

use std::collections::BTreeMap;
use std::ops::ControlFlow::Continue;
use std::rc::Rc;

use allot_model::NodeId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::candidates::Candidate;
use super::cheaper::sort_by_work;
use super::rules::Freed;
use super::search::Search;
use crate::need::{Need, TaskSize};
use crate::nodes::picker::Fit;
use crate::nodes::{NodeInfo, PoolNodes, fit_projected};

/// The bisection for how many candidates must go stops after this many steps.
const MOST_PROBES: usize = 10;

pub(super) struct Domain<'a> {
    /// The need, with its selectors narrowed to the domain.
    pub(super) need: Need,
    /// The nodes, in the order of their victims.
    pub(super) nodes: Vec<NodeId>,
    /// The tasks on those nodes that are eligible as a first victim, least work first.
    pub(super) by_work: Rc<[Candidate<'a>]>,
    /// Some ways to place all the members, the most promising first.
    pub(super) layouts: Vec<Vec<Fit>>,
    /// An estimate of the work that the first layout loses.
    work: f64,
}

impl<'a: 'b, 'b> Search<'a, 'b> {
    /// The domains in which the gang fits once eligible victims have gone, the most promising first. Among equals
    /// the smallest is first, which leaves the larger domains for larger gangs.
    pub(super) fn domains(&mut self, need: &Need) -> Vec<Domain<'a>> {
        let pool = self.nodes;
        let mut nodes = pool.candidates(need);
        nodes.retain(|node| self.reserved.binary_search(node).is_err());
        let mut eligible = FxHashMap::<NodeId, (usize, Vec<Candidate<'a>>)>::default();
        let _ = self.walk(self.top(), None, &mut |search, candidate| {
            if nodes.binary_search(&candidate.node).is_ok()
                && (candidate.protection.is_none()
                    || search.rules.eligible(&candidate, &Freed::default()).is_ok())
            {
                let position = eligible.len();
                eligible.entry(candidate.node).or_insert((position, Vec::new())).1.push(candidate);
            }
            Continue(())
        });
        nodes.sort_by_key(|node| eligible.get(node).map_or(usize::MAX, |(position, _)| *position));
        let mut by_value = BTreeMap::<Option<&String>, Vec<NodeId>>::new();
        for node in nodes {
            let value = need.within.as_deref().and_then(|label| pool.info(node)?.spec.labels.get(label));
            by_value.entry(value).or_default().push(node);
        }
        let mut domains = Vec::new();
        for (value, nodes) in by_value {
            let need = value.map_or_else(|| need.clone(), |value| need.in_domain(value));
            let tasks = nodes.iter().filter_map(|node| eligible.remove(node)).flat_map(|(_, tasks)| tasks);
            let tasks = tasks.collect();
            let mut solver = Solver { pool, need: &need, nodes: &nodes, effort: &mut self.scratch.effort };
            if let Some((by_work, mut layouts)) = solver.layouts(tasks) {
                layouts.sort_by(|a, b| a.0.total_cmp(&b.0));
                let work = layouts[0].0;
                let layouts = layouts.into_iter().map(|(_, layout)| layout).collect();
                domains.push(Domain { need, nodes, by_work, layouts, work });
            }
        }
        domains.sort_by(|a, b| a.work.total_cmp(&b.work).then(a.nodes.len().cmp(&b.nodes.len())));
        domains
    }
}

/// A node for each member of a gang, with the work that this would lose.
type Layout = (f64, Vec<Fit>);

/// Runs the search for gangs on one domain, as it would be without some of its tasks.
struct Solver<'b> {
    pool: &'b PoolNodes,
    need: &'b Need,
    nodes: &'b [NodeId],
    effort: &'b mut u64,
}

impl Solver<'_> {
    /// Returns the tasks by least work, and at least one layout. Returns `None` if the gang does not fit even
    /// without all of the tasks.
    fn layouts<'a>(&mut self, mut tasks: Vec<Candidate<'a>>) -> Option<(Rc<[Candidate<'a>]>, Vec<Layout>)> {
        let without_all = self.layout_without(&tasks)?;
        sort_by_work(&mut tasks);
        let by_work = Rc::from(tasks.as_slice());
        if let Some(layout) = self.layout_without(&[]) {
            return Some((by_work, vec![layout]));
        }
        let cheapest = self.layout_without_fewest(&tasks);
        // A large victim loses more work than a small one, but it may make room for several members.
        tasks.sort_by(|a, b| (a.work / a.owner.size).total_cmp(&(b.work / b.owner.size)));
        let youngest = self.layout_without_fewest(&tasks);
        let mut layouts = Vec::from_iter(cheapest.into_iter().chain(youngest).chain([without_all]));
        let place = |fit: &Fit| (fit.offset, fit.node);
        layouts.dedup_by(|(_, a), (_, b)| a.iter().map(place).eq(b.iter().map(place)));
        Some((by_work, layouts))
    }

    /// The layout that needs the shortest prefix of `tasks` gone. Returns `None` if that is all of them.
    fn layout_without_fewest(&mut self, tasks: &[Candidate]) -> Option<Layout> {
        let (mut too_few, mut enough) = (0, tasks.len());
        let mut layout = None;
        for _ in 0..MOST_PROBES {
            let count = usize::midpoint(too_few, enough);
            if count == too_few {
                break;
            }
            match self.layout_without(&tasks[..count]) {
                Some(found) => (enough, layout) = (count, Some(found)),
                None => too_few = count,
            }
        }
        layout
    }

    fn layout_without(&mut self, tasks: &[Candidate]) -> Option<Layout> {
        *self.effort += (self.nodes.len() + tasks.len()) as u64;
        let mut changed = FxHashMap::<NodeId, NodeInfo>::default();
        for task in tasks {
            let info = self.pool.info(task.node)?;
            let info = changed.entry(task.node).or_insert_with(|| info.clone());
            info.remove_projected(TaskSize::of(task.owner.spec), task.devices);
        }
        let info = |node: &NodeId| Some((*node, changed.get(node).or_else(|| self.pool.info(*node))?));
        let fits = fit_projected(self.need, self.nodes.iter().filter_map(info))?;
        for fit in &fits {
            let part = self.need.parts.iter().find(|part| part.offset == fit.offset)?;
            changed.entry(fit.node).and_modify(|info| info.add_projected(part.size(), fit.devices));
        }
        // The tasks that fit beside the gang stay, and the last in the list have the first chance.
        let used = FxHashSet::from_iter(fits.iter().map(|fit| fit.node));
        let mut gangs = FxHashSet::default();
        let mut work = 0.0;
        for task in tasks.iter().rev().filter(|task| used.contains(&task.node)) {
            let size = TaskSize::of(task.owner.spec);
            let info = changed.get_mut(&task.node)?;
            match info.projected_fit(size) {
                Some(devices) => info.add_projected(size, devices),
                None if task.owner.gang_id().is_none_or(|gang| gangs.insert(gang)) => work += task.work,
                None => {}
            }
        }
        Some((work, fits))
    }
}

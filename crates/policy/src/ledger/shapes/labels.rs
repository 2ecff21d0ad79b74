//! Counts a pool's nodes by label, to tell the tests that pick out hosts from those that name a class of node.
//!
//! The counts only decide how footprints are grouped, and so how fast a round is. They never decide whether a
//! task fits, so a grouping may outlast the counts that it was made from.

use std::sync::Arc;

use allot_model::Requirement;
use allot_state::NodeSpec;
use rustc_hash::FxHashMap;

use crate::need::Need;

/// Up to one in this many nodes are few.
const FEW: usize = 16;
/// A test with more values than this is taken for a list of hosts.
const VALUES_OF_A_CLASS: usize = 4;

#[derive(Default)]
pub(super) struct LabelCounts {
    nodes: usize,
    by_key: FxHashMap<String, KeyCounts>,
}

#[derive(Default)]
struct KeyCounts {
    nodes: usize,
    by_value: FxHashMap<String, usize>,
}

impl LabelCounts {
    pub(super) fn replace_node(&mut self, old: Option<&NodeSpec>, new: Option<&NodeSpec>) {
        self.nodes = self.nodes + usize::from(new.is_some()) - usize::from(old.is_some());
        for (key, value) in new.iter().flat_map(|spec| spec.testable()) {
            let counts = self.by_key.entry(key.to_owned()).or_default();
            counts.nodes += 1;
            *counts.by_value.entry(value.to_owned()).or_default() += 1;
        }
        for (key, value) in old.iter().flat_map(|spec| spec.testable()) {
            let Some(counts) = self.by_key.get_mut(key) else { continue };
            counts.nodes -= 1;
            if let Some((value, nodes @ 2..)) = counts.by_value.remove_entry(value) {
                counts.by_value.insert(value, nodes - 1);
            }
            if counts.nodes == 0 {
                self.by_key.remove(key);
            }
        }
    }

    /// The outline of a footprint. A gang is its own outline, because the search for its nodes is bounded, and
    /// so may fail with more nodes where it succeeds with fewer.
    pub(super) fn outline(&self, footprint: &Arc<Need>) -> Arc<Need> {
        let mut outline = footprint.clone();
        if let Some(part) = footprint.one_task()
            && !(part.filter.avoided.is_empty() && part.filter.selector.0.iter().all(|test| self.keeps(test)))
        {
            let filter = &mut Arc::make_mut(&mut outline).parts[0].filter;
            filter.avoided.clear();
            filter.selector.0.retain(|test| self.keeps(test));
        }
        outline
    }

    /// Of the tests that list the values which every node of the need has, the one that the fewest nodes pass.
    pub(super) fn narrowest<'a>(&self, need: &'a Need) -> Option<&'a Requirement> {
        let [part] = &need.parts[..] else { return None };
        let listing = part.filter.selector.0.iter().filter(|test| !test.negated && !test.values.is_empty());
        listing.min_by_key(|test| self.passing(test))
    }

    /// Without a test that few nodes pass, or one that keeps a class of node out, an outline would often fit
    /// where its tasks do not.
    fn keeps(&self, test: &Requirement) -> bool {
        let passing = self.passing(test);
        let is_few = |nodes: usize| nodes * FEW <= self.nodes;
        is_few(passing) || test.values.len() <= VALUES_OF_A_CLASS && !is_few(self.nodes - passing)
    }

    fn passing(&self, test: &Requirement) -> usize {
        let listed = match self.by_key.get(&test.key) {
            None => 0,
            Some(counts) if test.values.is_empty() => counts.nodes,
            Some(counts) => test.values.iter().filter_map(|value| counts.by_value.get(value)).sum(),
        };
        if test.negated { self.nodes - listed } else { listed }
    }
}

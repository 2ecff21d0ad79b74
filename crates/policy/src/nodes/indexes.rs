//! Chooses the index in which to search for a filter's nodes, and decides which indexes are worth building.
//!
//! A search can use any index that contains the filter's nodes, by skipping the others. Each filter has a chain of
//! ever wider *scopes*:
//!
//! 1. The nodes that pass the filter.
//! 2. Those that pass it without its exclusions of a few nodes, such as `host!=h7` or the nodes that a job avoids.
//! 3. Those that pass its narrowest test of a label.
//! 4. All the nodes.
//!
//! A search uses the first scope that has an index. A scope gets one only when searches have spent more time on
//! skipping than it takes to build it. So distinct filters share the wide indexes, while a filter that is both
//! selective and much used soon has its own.

use std::cell::Cell;

use allot_model::{Filter, Requirement};
use allot_state::NodeSpec;
use rustc_hash::FxHashMap;

use super::index::{NodeIndex, Selection};
use super::table::NodeTable;

/// Skipping this many nodes in a search costs about as much as adding one to an index.
const SKIPS_PER_NODE_INDEXED: usize = 4;
/// Reading this many entries of the log costs about as much as adding one node to an index.
const CHANGES_PER_NODE_INDEXED: usize = 16;
/// And reading this many costs about as much as checking that one node is filed in the right place.
const CHANGES_PER_NODE_REFRESHED: usize = 4;
/// This many nodes are cheap both to skip and to index.
const FEW_NODES: usize = 64;
/// A test that only one node in this many passes gets an index at once, since one search could skip all the rest.
const NARROW: usize = 16;
/// Everything is dropped once the scopes hold more nodes and selector values than this, plus so many for each node.
const MOST_HELD: usize = 1 << 17;
const MOST_HELD_PER_NODE: usize = 32;

#[derive(Default)]
pub(super) struct Indexes {
    scopes: Vec<Scope>,
    by_filter: FxHashMap<Filter, usize>,
    by_test: FxHashMap<Option<Requirement>, usize>,
    held: usize,
}

struct Scope {
    /// The test whose nodes are the only ones to consider. It is not negated. `None` means all nodes.
    test: Option<Requirement>,
    /// What those nodes must pass as well.
    filter: Option<Filter>,
    wider: Option<usize>,
    /// The index, and the position in the log up to which it is right.
    index: Option<(NodeIndex, u64)>,
    /// How many nodes had to be considered when they were last counted.
    considered: usize,
    /// How many nodes searches have skipped for lack of this index.
    skipped: usize,
}

impl Indexes {
    pub(super) fn search<T>(
        &mut self,
        filter: &Filter,
        table: &NodeTable,
        query: impl FnOnce(Selection) -> T,
    ) -> T {
        if self.held > MOST_HELD + MOST_HELD_PER_NODE * table.len() {
            *self = Self::default();
        }
        let own = self.scope_of_filter(filter, table);
        let used = self.indexed_scope(own, table);
        let scope = &mut self.scopes[used];
        let before = scope.index.as_ref().map_or(0, |(index, _)| index.len());
        let index = scope.catch_up(table);
        self.held = self.held + index.len() - before;
        let skipped = Cell::new(0);
        let result =
            query(Selection { index, table, filter: (used != own).then_some(filter), skipped: &skipped });
        let mut at = own;
        while at != used {
            self.scopes[at].skipped += skipped.get();
            at = self.scopes[at].wider.unwrap_or(used);
        }
        result
    }

    /// The first scope from `at` outward that has an index. Failing that, the widest that deserves one, since more
    /// filters can share it.
    fn indexed_scope(&mut self, mut at: usize, table: &NodeTable) -> usize {
        let mut deserving = None::<usize>;
        loop {
            let scope = &mut self.scopes[at];
            let Some(wider) = scope.wider.filter(|_| scope.index.is_none()) else { break };
            if scope.deserves_index(table) {
                // What was skipped so far says nothing about whether a narrower index is needed beside this one.
                if let Some(narrower) = deserving.replace(at) {
                    self.scopes[narrower].skipped = 0;
                }
            }
            at = wider;
        }
        deserving.unwrap_or(at)
    }

    fn scope_of_filter(&mut self, filter: &Filter, table: &NodeTable) -> usize {
        if let Some(at) = self.by_filter.get(filter) {
            return *at;
        }
        let tests = || filter.selector.0.iter();
        // A test that is not negated is kept, or else selectors for single nodes of a small pool would all be wide.
        let excludes_few = |test: &&Requirement| {
            test.negated && table.len() - table.count_passing(test) <= FEW_NODES.max(test.values.len())
        };
        let test = tests().filter(|test| !test.negated).min_by_key(|test| table.count_passing(test)).cloned();
        let wider = if filter.avoided.is_empty() && !tests().any(|test| excludes_few(&test)) {
            self.scope_of_test(test.clone(), table)
        } else {
            let selector =
                tests().filter(|test| !excludes_few(test)).map(|test| test.clone().into()).collect();
            self.scope_of_filter(&Filter { selector, avoided: Default::default(), ..filter.clone() }, table)
        };
        self.held += tests().map(|test| 1 + test.values.len()).sum::<usize>();
        self.held += filter.avoided.len() + filter.tolerations.len();
        let at = self.add(test, Some(filter.clone()), Some(wider), table);
        self.by_filter.insert(filter.clone(), at);
        at
    }

    fn scope_of_test(&mut self, test: Option<Requirement>, table: &NodeTable) -> usize {
        if let Some(at) = self.by_test.get(&test) {
            return *at;
        }
        let wider = test.is_some().then(|| self.scope_of_test(None, table));
        let at = self.add(test.clone(), None, wider, table);
        self.by_test.insert(test, at);
        at
    }

    fn add(
        &mut self,
        test: Option<Requirement>,
        filter: Option<Filter>,
        wider: Option<usize>,
        table: &NodeTable,
    ) -> usize {
        let mut scope = Scope { test, filter, wider, index: None, considered: 0, skipped: 0 };
        scope.count(table);
        self.scopes.push(scope);
        self.held += 1;
        self.scopes.len() - 1
    }

    /// How many nodes are in all the indexes together.
    #[cfg(test)]
    pub(super) fn nodes_indexed(&self) -> usize {
        self.scopes.iter().filter_map(|scope| Some(scope.index.as_ref()?.0.len())).sum()
    }
}

impl Scope {
    fn count(&mut self, table: &NodeTable) {
        self.considered = self.test.as_ref().map_or(table.len(), |test| table.count_passing(test));
    }

    fn deserves_index(&mut self, table: &NodeTable) -> bool {
        let deserves = |scope: &Self| {
            scope.filter.is_none() && scope.considered <= FEW_NODES.max(table.len() / NARROW)
                || scope.skipped > (scope.considered + 1) * SKIPS_PER_NODE_INDEXED
        };
        // Many nodes may have joined since the last count.
        deserves(self) && {
            self.count(table);
            deserves(self)
        }
    }

    fn contains(&self, spec: &NodeSpec) -> bool {
        match &self.filter {
            Some(filter) => spec.passes(filter),
            None => self.test.as_ref().is_none_or(|test| spec.meets(test)),
        }
    }

    /// Brings the index up to date, from the log, from its members or by building it anew, whichever is cheapest.
    fn catch_up(&mut self, table: &NodeTable) -> &NodeIndex {
        if self.index.as_ref().is_none_or(|(_, position)| *position != table.position()) {
            let caught_up =
                self.index.take().and_then(|(index, position)| self.replay(index, position, table));
            self.index = Some((caught_up.unwrap_or_else(|| self.build(table)), table.position()));
        }
        &self.index.get_or_insert_default().0
    }

    fn replay(&self, mut index: NodeIndex, position: u64, table: &NodeTable) -> Option<NodeIndex> {
        let changes = (table.position() - position) as usize;
        if table.membership_changed_at <= position && changes > index.len() * CHANGES_PER_NODE_REFRESHED {
            index.refresh_all(table);
            return Some(index);
        }
        let most = (self.considered.max(index.len()) + 1) * CHANGES_PER_NODE_INDEXED;
        for change in table.changes_since(position).filter(|changes| changes.len() <= most)? {
            if !change.is_membership {
                index.refresh(change.node, table);
                continue;
            }
            index.remove(change.node);
            if let Some(info) = table.get(change.node).filter(|info| self.contains(&info.spec)) {
                index.insert(change.node, info);
            }
        }
        Some(index)
    }

    fn build(&mut self, table: &NodeTable) -> NodeIndex {
        let all = || table.iter().map(|(id, _)| id).collect();
        let ids = self.test.as_ref().map_or_else(all, |test| table.listed(test));
        self.considered = ids.len();
        let mut index = NodeIndex::default();
        let infos = ids.into_iter().filter_map(|id| Some((id, table.get(id)?)));
        infos.filter(|(_, info)| self.contains(&info.spec)).for_each(|(id, info)| index.insert(id, info));
        index
    }
}

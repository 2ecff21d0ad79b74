//! A persistent set of task indexes. It is a trie of bitmaps in which a full or an empty subtree is one word, so
//! a range costs the same whatever its length, and the most scattered set costs under three bits for each index.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use allot_model::Indexes;

const WORD_BITS: u32 = u64::BITS.ilog2();
const BRANCH_BITS: u32 = 3;
const CHILDREN: usize = 1 << BRANCH_BITS;
const EMPTY: u64 = 0;
const FULL: u64 = u64::MAX;

/// Equal sets have the same shape: the root is as low as it can be, and no branch is full or empty.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct IndexSet {
    root: Node,
    height: u32,
}

#[derive(Clone, PartialEq, Eq)]
enum Node {
    /// At height 0, one bit for each index. Higher up it is `EMPTY` or `FULL`.
    Word(u64),
    Branch(Arc<Branch>),
}

#[derive(PartialEq, Eq)]
struct Branch {
    len: u32,
    /// The branches in this subtree, with this one.
    branches: u32,
    children: [Node; CHILDREN],
}

/// The number of indexes that a node at this height covers.
fn span(height: u32) -> u64 {
    1 << (WORD_BITS + BRANCH_BITS * height)
}

impl Node {
    fn len(&self, height: u32) -> u32 {
        match self {
            Self::Word(word) => word.count_ones() << (BRANCH_BITS * height),
            Self::Branch(branch) => branch.len,
        }
    }

    fn branches(&self) -> u32 {
        if let Self::Branch(branch) = self { branch.branches } else { 0 }
    }

    fn child(&self, at: usize) -> &Self {
        if let Self::Branch(branch) = self { &branch.children[at] } else { self }
    }

    fn is(&self, word: u64) -> bool {
        matches!(self, Self::Word(own) if *own == word)
    }

    fn join(height: u32, child: impl FnMut(usize) -> Self) -> Self {
        let children: [Self; CHILDREN] = std::array::from_fn(child);
        if let Some(word) = [EMPTY, FULL].into_iter().find(|word| children.iter().all(|it| it.is(*word))) {
            return Self::Word(word);
        }
        let len = children.iter().map(|child| child.len(height - 1)).sum();
        let branches = 1 + children.iter().map(Self::branches).sum::<u32>();
        Self::Branch(Branch { len, branches, children }.into())
    }

    /// A copy with the bits of `word` in `range`. `first` is the lowest index that this node covers.
    fn filled(&self, height: u32, first: u64, range: &Range<u64>, word: u64) -> Self {
        let end = first + span(height);
        match self {
            _ if range.end <= first || end <= range.start => self.clone(),
            _ if range.start <= first && end <= range.end => Self::Word(word),
            Self::Word(old) if height == 0 => {
                let from = |index: u64| FULL.unbounded_shl((index.clamp(first, end) - first) as u32);
                let mask = from(range.start) & !from(range.end);
                Self::Word(old & !mask | word & mask)
            }
            _ => Self::join(height, |at| {
                self.child(at).filled(height - 1, first + at as u64 * span(height - 1), range, word)
            }),
        }
    }

    /// Applies a bitwise operation. It shares each subtree that the operation leaves as it is.
    fn combined(&self, other: &Self, height: u32, op: fn(u64, u64) -> u64) -> Self {
        let (results, branch) = match (self, other) {
            (Self::Word(a), Self::Word(b)) => return Self::Word(op(*a, *b)),
            (Self::Word(a), branch) => (Some((op(*a, EMPTY), op(*a, FULL))), branch),
            (branch, Self::Word(b)) => (Some((op(EMPTY, *b), op(FULL, *b))), branch),
            _ => (None, self),
        };
        match results {
            Some((EMPTY, FULL)) => branch.clone(),
            Some((a, b)) if a == b => Self::Word(a),
            _ => Self::join(height, |at| self.child(at).combined(other.child(at), height - 1, op)),
        }
    }

    /// The first index from `from` on whose bit differs from those of `skipped`. `from` must not be past this node.
    fn find(&self, height: u32, first: u64, from: u64, skipped: u64) -> Option<u64> {
        let offset = from.saturating_sub(first);
        match self {
            Self::Word(word) if height > 0 => (*word != skipped).then_some(first + offset),
            Self::Word(word) => {
                let bits = (word ^ skipped) >> offset;
                (bits != 0).then(|| first + offset + u64::from(bits.trailing_zeros()))
            }
            Self::Branch(branch) => {
                let step = span(height - 1);
                let mut children = branch.children.iter().zip(0u64..).skip((offset / step) as usize);
                children.find_map(|(child, at)| child.find(height - 1, first + at * step, from, skipped))
            }
        }
    }

    fn end(&self, height: u32) -> u64 {
        match self {
            Self::Word(word) => u64::from(u64::BITS - word.leading_zeros()) << (BRANCH_BITS * height),
            Self::Branch(branch) => {
                let at = branch.children.iter().rposition(|child| !child.is(EMPTY)).unwrap_or(0);
                at as u64 * span(height - 1) + branch.children[at].end(height - 1)
            }
        }
    }
}

impl Default for IndexSet {
    fn default() -> Self {
        Self { root: Node::Word(EMPTY), height: 0 }
    }
}

impl IndexSet {
    pub(crate) fn len(&self) -> u32 {
        self.root.len(self.height)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.root.is(EMPTY)
    }

    /// The number of allocations that the set takes.
    pub(crate) fn branches(&self) -> u32 {
        self.root.branches()
    }

    pub(crate) fn contains(&self, index: u32) -> bool {
        self.next_from(index) == Some(index)
    }

    pub(crate) fn first(&self) -> Option<u32> {
        self.next_from(0)
    }

    /// One more than the highest index, or 0 if the set is empty.
    pub(crate) fn end(&self) -> u32 {
        self.root.end(self.height) as u32
    }

    /// The lowest index from `from` on that is in the set.
    pub(crate) fn next_from(&self, from: u32) -> Option<u32> {
        self.find(from, EMPTY)
    }

    /// The lowest index from `from` on that is not in the set.
    pub(crate) fn next_gap(&self, from: u32) -> u32 {
        self.find(from, FULL).unwrap_or_else(|| span(self.height).max(from.into()) as u32)
    }

    /// The longest ranges of the indexes from `from` on, in order.
    pub(crate) fn ranges(&self, mut from: u32) -> impl Iterator<Item = Range<u32>> + use<> {
        let set = self.clone();
        std::iter::from_fn(move || {
            let start = set.next_from(from)?;
            from = set.next_gap(start);
            Some(start..from)
        })
    }

    pub(crate) fn insert(&mut self, range: Range<u32>) {
        self.fill(range, FULL);
    }

    pub(crate) fn remove(&mut self, index: u32) {
        if self.contains(index) {
            self.fill(index..index + 1, EMPTY);
        }
    }

    pub(crate) fn union(&self, other: &Self) -> Self {
        self.combined(other, |a, b| a | b)
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        self.combined(other, |a, b| a & b)
    }

    pub(crate) fn difference(&self, other: &Self) -> Self {
        self.combined(other, |a, b| a & !b)
    }

    fn find(&self, from: u32, skipped: u64) -> Option<u32> {
        let from = Some(u64::from(from)).filter(|from| *from < span(self.height))?;
        self.root.find(self.height, 0, from, skipped).map(|index| index as u32)
    }

    fn fill(&mut self, range: Range<u32>, word: u64) {
        let range = u64::from(range.start)..u64::from(range.end);
        if !range.is_empty() {
            let height = (self.height..).find(|height| span(*height) >= range.end).unwrap_or(self.height);
            *self = Self::lowered(self.root_at(height).filled(height, 0, &range, word), height);
        }
    }

    fn combined(&self, other: &Self, op: fn(u64, u64) -> u64) -> Self {
        let height = self.height.max(other.height);
        Self::lowered(self.root_at(height).combined(&other.root_at(height), height, op), height)
    }

    fn root_at(&self, height: u32) -> Node {
        (self.height + 1..=height).fold(self.root.clone(), |low, height| {
            Node::join(height, |at| if at == 0 { low.clone() } else { Node::Word(EMPTY) })
        })
    }

    fn lowered(mut root: Node, mut height: u32) -> Self {
        while height > 0 && (1..CHILDREN).all(|at| root.child(at).is(EMPTY)) {
            root = root.child(0).clone();
            height -= 1;
        }
        Self { root, height }
    }
}

/// Builds a set from many ranges, and inserts consecutive ones in a single step.
#[derive(Default)]
pub(crate) struct IndexSetBuilder {
    set: IndexSet,
    pending: Range<u32>,
}

impl IndexSetBuilder {
    pub(crate) fn push(&mut self, range: Range<u32>) {
        if range.start == self.pending.end {
            self.pending.end = range.end;
        } else {
            self.set.insert(std::mem::replace(&mut self.pending, range));
        }
    }

    pub(crate) fn finish(mut self) -> IndexSet {
        self.set.insert(self.pending);
        self.set
    }
}

impl FromIterator<Range<u32>> for IndexSet {
    fn from_iter<I: IntoIterator<Item = Range<u32>>>(ranges: I) -> Self {
        let mut builder = IndexSetBuilder::default();
        ranges.into_iter().for_each(|range| builder.push(range));
        builder.finish()
    }
}

impl FromIterator<u32> for IndexSet {
    fn from_iter<I: IntoIterator<Item = u32>>(indexes: I) -> Self {
        indexes.into_iter().map(|index| index..index.saturating_add(1)).collect()
    }
}

impl From<Range<u32>> for IndexSet {
    fn from(range: Range<u32>) -> Self {
        std::iter::once(range).collect()
    }
}

impl From<&Indexes> for IndexSet {
    fn from(indexes: &Indexes) -> Self {
        indexes.ranges().iter().cloned().collect()
    }
}

impl fmt::Debug for IndexSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.ranges(0)).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_behaves_like_a_btree_and_equal_sets_have_one_shape() {
        for seed in 0..200 {
            let mut rng = StdRng::seed_from_u64(seed);
            let base = [0, 0, 4000, (1 << 31) - 700][seed as usize % 4];
            let mut random = || {
                let mut set = IndexSet::default();
                let mut model = BTreeSet::new();
                for _ in 0..rng.random_range(0..6) {
                    let start = base + [0, 64, rng.random_range(0..100)][rng.random_range(0..3)];
                    let range = start..start + [1, 64, 512, rng.random_range(0..600)][rng.random_range(0..4)];
                    set.insert(range.clone());
                    model.extend(range);
                    let index = base + rng.random_range(0..2000);
                    set.remove(index);
                    model.remove(&index);
                }
                (set, model)
            };
            let ((a, model_a), (b, model_b)) = (random(), random());
            for (set, model) in [
                (a.union(&b), &model_a | &model_b),
                (a.intersection(&b), &model_a & &model_b),
                (a.difference(&b), &model_a - &model_b),
                (a, model_a),
            ] {
                let from = base + rng.random_range(0..700);
                assert!(set.ranges(from).flatten().eq(model.range(from..).copied()), "seed {seed}");
                assert_eq!((set.len() as usize, set.is_empty()), (model.len(), model.is_empty()));
                assert_eq!(set.end(), model.last().map_or(0, |last| last + 1));
                assert_eq!(Some(set.next_gap(from)), (from..).find(|index| !model.contains(index)));
                assert_eq!(set, model.into_iter().rev().collect::<IndexSet>(), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_range_takes_two_paths_whatever_its_length() {
        let set = IndexSet::from(1..i32::MAX as u32);
        assert_eq!((set.len(), set.branches()), (i32::MAX as u32 - 1, 17));
    }
}

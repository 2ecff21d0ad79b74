//! Finds a node and GPUs for every member of a gang.
//!
//! Members that have the same request, filter and rules are of one *kind*. A greedy pass places one kind after another,
//! which is enough for most gangs, and for all that have one kind. If it fails, `search` looks for any arrangement
//! at all, using `mixes`. Every caller comes through [`arrange`], so that placement, reservation, preemption and
//! `why` agree on whether a gang fits.

mod mixes;
mod search;

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};

use allot_model::{NodeId, Packing, Resources};
use rustc_hash::{FxHashMap, FxHashSet};

use super::domains::tightness;
use super::node_info::NodeInfo;
use super::picker::Fit;
use crate::need::{Need, Part};

pub(super) use search::Searches;

/// Why a gang got no nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unfit {
    /// There is no arrangement.
    Proven,
    /// The search reached its limit.
    GaveUp,
}

/// Nodes on which one member of a kind fits, best first.
pub(super) type Candidates<'a> = Vec<(NodeId, Cow<'a, NodeInfo>)>;

struct Kind<'a> {
    /// The first of `parts`, which differ only in their counts.
    like: &'a Part,
    parts: Vec<&'a Part>,
    count: usize,
    nodes: Candidates<'a>,
}

/// The members that have been placed so far, and the nodes as they leave them.
#[derive(Default)]
struct Arrangement {
    /// Each member's kind, node and GPUs.
    members: Vec<(usize, NodeId, u64)>,
    infos: FxHashMap<NodeId, NodeInfo>,
    /// The nodes that have a member with `one_per_node`.
    closed: FxHashSet<NodeId>,
}

/// The first of `nodes` on which the part fits, without repeats.
///
/// As many nodes as the gang has members are enough: whatever the other members take, one of them stays untouched.
/// So the cost of arranging a gang depends on its size, and not on the pool's.
pub(super) fn candidates<'a>(
    need: &Need,
    part: &Part,
    nodes: impl Iterator<Item = (NodeId, Cow<'a, NodeInfo>)>,
) -> Candidates<'a> {
    let mut seen = FxHashSet::default();
    let fitting = nodes.filter(|(id, info)| info.fit(part.size()).is_some() && seen.insert(*id));
    fitting.take(need.tasks() as usize).collect()
}

/// Arranges the gang on the nodes that `nodes_for` gives for each part, with no regard to `within`.
pub(super) fn arrange<'a>(
    need: &'a Need,
    packing: Packing,
    searches: &mut Searches,
    mut nodes_for: impl FnMut(&Part) -> Candidates<'a>,
) -> Result<Vec<Fit>, Unfit> {
    let mut kinds = Vec::<Kind>::new();
    for part in &need.parts {
        let is_alike = |&Kind { like, .. }: &Kind| {
            (&like.request, &like.filter, like.is_exclusive, like.one_per_node)
                == (&part.request, &part.filter, part.is_exclusive, part.one_per_node)
        };
        let at = kinds.iter().position(is_alike).unwrap_or_else(|| {
            kinds.push(Kind { like: part, parts: Vec::new(), count: 0, nodes: nodes_for(part) });
            kinds.len() - 1
        });
        kinds[at].parts.push(part);
        kinds[at].count += part.count as usize;
        if !kinds[at].may_fit_alone() {
            return Err(Unfit::Proven);
        }
    }
    let greedy = |order: &[usize]| Arrangement::default().extend(&kinds, order, packing);
    let largest_first = Vec::from_iter(0..kinds.len());
    let mut least_choice_first = largest_first.clone();
    least_choice_first.sort_by_key(|at| kinds[*at].nodes.len());
    let arrangement = match greedy(&largest_first) {
        Some(arrangement) => arrangement,
        None if kinds.len() == 1 => return Err(Unfit::Proven),
        None => match greedy(&least_choice_first) {
            Some(arrangement) => arrangement,
            None => searched(need, &kinds, packing, searches)?,
        },
    };
    Ok(arrangement.into_fits(&kinds))
}

/// Searches for the kinds that are short of nodes. The others always find a node that is still untouched.
fn searched(
    need: &Need,
    kinds: &[Kind],
    packing: Packing,
    searches: &mut Searches,
) -> Result<Arrangement, Unfit> {
    let (scarce, ample): (Vec<_>, Vec<_>) =
        (0..kinds.len()).partition(|at| kinds[*at].nodes.len() < need.tasks() as usize);
    let mut rooms = BTreeMap::new();
    for (kind, &at) in scarce.iter().enumerate() {
        for (id, info) in &kinds[at].nodes {
            rooms.entry(*id).or_insert_with(|| (search::Room::of(info, need), &**info)).0.kinds.push(kind);
        }
    }
    let mut rooms = Vec::from_iter(rooms.into_iter().map(|(id, (room, info))| (room, (id, info))));
    rooms.sort_by(|a, b| a.0.cmp(&b.0));
    let (rooms, nodes): (Vec<_>, Vec<_>) = rooms.into_iter().unzip();
    let wanted =
        Vec::from_iter(scarce.iter().map(|at| (search::request_of(kinds[*at].like, need), kinds[*at].count)));
    let mut arrangement = Arrangement::default();
    for search::Member { kind, room, devices } in searches.run(&wanted, rooms)? {
        let (id, info) = nodes[room];
        let like = kinds[scarce[kind]].like;
        arrangement.infos.entry(id).or_insert_with(|| info.clone()).take(like.size(), devices);
        arrangement.closed.extend(like.one_per_node.then_some(id));
        arrangement.members.push((scarce[kind], id, devices));
    }
    arrangement.extend(kinds, &ample, packing).ok_or(Unfit::Proven)
}

impl Kind<'_> {
    fn may_fit_alone(&self) -> bool {
        let copies = |info: &NodeInfo| {
            info.free.count_fitting(&self.like.request).min(info.slots as u64).min(self.like.most_per_node())
        };
        self.nodes.iter().map(|(_, info)| copies(info)).sum::<u64>() >= self.count as u64
    }
}

impl Arrangement {
    /// Places the kinds in that order, each on the first of its nodes that have room.
    fn extend(mut self, kinds: &[Kind], order: &[usize], packing: Packing) -> Option<Self> {
        for &at in order {
            let Kind { like, count, nodes, .. } = &kinds[at];
            let wanted = self.members.len() + count;
            let in_a_turn = if packing == Packing::Spread { 1 } else { *count };
            let mut open = VecDeque::from_iter(nodes);
            while self.members.len() < wanted {
                let node @ (id, info) = open.pop_front()?;
                let info = self.infos.entry(*id).or_insert_with(|| NodeInfo::clone(info));
                let before = self.members.len();
                while self.members.len() < wanted.min(before + in_a_turn)
                    && let Some(devices) = info.fit(like.size())
                    && (!like.one_per_node || self.closed.insert(*id))
                {
                    info.take(like.size(), devices);
                    self.members.push((at, *id, devices));
                }
                open.extend((self.members.len() == before + in_a_turn).then_some(node));
            }
        }
        Some(self)
    }

    fn into_fits(mut self, kinds: &[Kind]) -> Vec<Fit> {
        self.members.sort_by_key(|(kind, ..)| *kind);
        let parts = kinds.iter().flat_map(|kind| &kind.parts);
        let offsets = parts.flat_map(|part| std::iter::repeat_n(part.offset, part.count as usize));
        offsets.zip(self.members).map(|(offset, (_, node, devices))| Fit { offset, node, devices }).collect()
    }
}

/// The first arrangement that one of `attempts` gives.
pub(super) fn first_found(
    attempts: impl Iterator<Item = Result<Vec<Fit>, Unfit>>,
) -> Result<Vec<Fit>, Unfit> {
    let mut unfit = Unfit::Proven;
    for attempt in attempts {
        match attempt {
            Ok(fits) => return Ok(fits),
            Err(why) => unfit = unfit.max(why),
        }
    }
    Err(unfit)
}

/// Arranges the gang on the free resources of these nodes, in the tightest domain that fits. Earlier nodes are
/// preferred.
pub(crate) fn fit_on(need: &Need, nodes: &[(NodeId, NodeInfo)]) -> Result<Vec<Fit>, Unfit> {
    let mut domains = BTreeMap::<_, (Resources, Vec<_>)>::new();
    for (id, info) in nodes {
        let value = need.within.as_ref().and_then(|label| info.spec.labels.get(&**label));
        let (free, members) = domains.entry(value).or_default();
        free.add(&info.free);
        members.push((*id, info));
    }
    let mut domains = Vec::from_iter(domains.into_values().filter(|(free, _)| need.total.fits_in(free)));
    domains.sort_by_key(|(free, _)| tightness(free));
    let mut searches = Searches::default();
    first_found(domains.iter().map(|(_, members)| {
        arrange(need, Packing::Pack, &mut searches, |part| {
            let passing = members.iter().filter(|(_, info)| info.spec.passes(&part.filter));
            candidates(need, part, passing.map(|(id, info)| (*id, Cow::Borrowed(*info))))
        })
    }))
}

/// As [`fit_on`], against the nodes' projected usage.
pub(crate) fn fit_projected<'a>(
    need: &Need,
    nodes: impl IntoIterator<Item = (NodeId, &'a NodeInfo)>,
) -> Option<Vec<Fit>> {
    fit_on(need, &Vec::from_iter(nodes.into_iter().map(|(id, info)| (id, info.after_stops())))).ok()
}

//! The search for a gang's arrangement, which is exact unless it reaches its limit of work.
//!
//! The three most numerous kinds are arranged by dynamic programming, in `mixes`. Members of any further kinds are
//! tried in every place, by backtracking.

use std::cmp::Reverse;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use allot_model::{Resource, Resources};
use allot_state::{WHOLE_GPU, device_count, device_indexes, per_device};
use rustc_hash::FxHashMap;

use super::Unfit;
use super::mixes::{self, Counts, Mixes, Sweep, Work};
use crate::need::{Need, Part};
use crate::nodes::NodeInfo;

/// The steps that one search may take. A step updates one cell of a table.
const STEPS: u64 = 1 << 27;
/// Searches that fail draw on a pool's allowance, which each change to a node refills. While it is too low for a
/// whole search, each gets only a few steps. Gangs that do not fit thus add a bounded cost to each event.
const ALLOWANCE: u64 = 4 * STEPS;
const REFILL: u64 = 1 << 12;
const FEW_STEPS: u64 = 1 << 20;
/// These costs are in steps.
const COST_OF_A_MIX: u64 = 64;
const COST_OF_A_ROOM: u64 = 256;
const OUTCOMES_KEPT: usize = 256;

/// A kind's request, and its number of members.
type Wanted = (Resources, usize);

/// The search knows only resources, so the rules about sharing a node become two more. No real name has a space.
///
/// A node has one place for a member with `one_per_node`. It also has a share for each of the gang's members, and an
/// exclusive member takes them all.
fn rules_as_resources(need: &Need, places: u64, shares: u64) -> Resources {
    let has_places = need.parts.iter().any(|part| part.one_per_node);
    let amounts = [("node place", places, has_places), ("node share", shares, need.takes_whole_nodes())];
    let needed = amounts.into_iter().filter(|(.., is_needed)| *is_needed);
    needed.map(|(name, amount, _)| (Resource::Named(name.into()), amount)).collect()
}

/// What one member of the part takes from a [`Room`].
pub(super) fn request_of(part: &Part, need: &Need) -> Resources {
    let shares = if part.is_exclusive { need.tasks() } else { 1 };
    part.request.plus(&rules_as_resources(need, part.one_per_node.into(), shares))
}

/// What one node can give the gang. Amounts that the gang could not use are left out, so that more nodes are equal.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Room {
    free: Resources,
    slots: usize,
    /// What is free on each GPU.
    devices: Vec<u64>,
    /// The kinds that may use the node.
    pub(super) kinds: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) kind: usize,
    pub(super) room: usize,
    pub(super) devices: u64,
}

/// Remembers the outcomes of searches, and limits what failures may cost.
#[derive(Default)]
pub(in crate::nodes) struct Searches {
    /// The outcomes, by a hash of the kinds and the rooms.
    outcomes: FxHashMap<u64, Result<Vec<Member>, Unfit>>,
    /// How much of the allowance is used.
    spent: u64,
}

impl Searches {
    pub(in crate::nodes) fn refill(&mut self) {
        self.spent = self.spent.saturating_sub(REFILL);
    }

    /// `rooms` must be sorted.
    pub(super) fn run(&mut self, wanted: &[Wanted], rooms: Vec<Room>) -> Result<Vec<Member>, Unfit> {
        let key = BuildHasherDefault::<DefaultHasher>::default().hash_one((wanted, &rooms));
        if let Some(outcome) = self.outcomes.get(&key) {
            return outcome.clone();
        }
        let steps = if self.spent + STEPS <= ALLOWANCE { STEPS } else { FEW_STEPS };
        let mut search = Search::new(wanted, rooms, Work(steps));
        let outcome = search.run().map(|()| std::mem::take(&mut search.members));
        if outcome.is_err() {
            self.spent = ALLOWANCE.min(self.spent + steps - search.work.0);
        }
        if steps == STEPS || !matches!(outcome, Err(Unfit::GaveUp)) {
            if self.outcomes.len() == OUTCOMES_KEPT {
                self.outcomes.clear();
            }
            self.outcomes.insert(key, outcome.clone());
        }
        outcome
    }
}

struct Search<'a> {
    wanted: &'a [Wanted],
    rooms: Vec<Room>,
    /// The three most numerous kinds, the most numerous last.
    main: [Option<usize>; 3],
    /// The kind of each other member.
    others: Vec<usize>,
    members: Vec<Member>,
    work: Work,
}

/// One of the main kinds, as one room sees it.
#[derive(Clone, Copy)]
struct Limit<'a> {
    request: &'a Resources,
    most: usize,
}

impl<'a> Search<'a> {
    fn new(wanted: &'a [Wanted], rooms: Vec<Room>, work: Work) -> Self {
        let mut kinds = Vec::from_iter(0..wanted.len());
        kinds.sort_by_key(|kind| Reverse((wanted[*kind].1, *kind)));
        let main = [2, 1, 0].map(|rank| kinds.get(rank).copied());
        let others = (0..wanted.len()).filter(|kind| !main.contains(&Some(*kind)));
        let others = others.flat_map(|kind| std::iter::repeat_n(kind, wanted[kind].1)).collect();
        Self { wanted, rooms, main, others, members: Vec::new(), work }
    }

    fn run(&mut self) -> Result<(), Unfit> {
        let mut lack = Resources::ZERO;
        self.wanted.iter().for_each(|(request, count)| lack.add_times(request, *count as u64));
        self.rooms.iter().for_each(|room| lack.subtract(&room.free));
        if !lack.is_zero() {
            return Err(Unfit::Proven);
        }
        // If the main kinds do not fit by themselves, there is no need to try the others in every place.
        if !self.others.is_empty() {
            self.place_main()?;
            self.members.clear();
        }
        self.place_others()
    }

    /// Tries the next of the other members in each room, and then the main kinds.
    fn place_others(&mut self) -> Result<(), Unfit> {
        let Some(&kind) = self.others.get(self.members.len()) else { return self.place_main() };
        let request = &self.wanted[kind].0;
        // Members of one kind are interchangeable, and so are equal rooms.
        let first = self.members.last().filter(|last| last.kind == kind).map_or(0, |last| last.room);
        for room in first..self.rooms.len() {
            self.work.spend(COST_OF_A_MIX)?;
            if room > first && self.rooms[room] == self.rooms[room - 1] {
                continue;
            }
            for devices in self.rooms[room].choices(kind, request) {
                self.work.spend(COST_OF_A_ROOM)?;
                let taken = self.rooms[room].without(request, devices);
                let before = std::mem::replace(&mut self.rooms[room], taken);
                self.members.push(Member { kind, room, devices });
                match self.place_others() {
                    Err(Unfit::Proven) => {}
                    outcome => return outcome,
                }
                self.members.pop();
                self.rooms[room] = before;
            }
        }
        Err(Unfit::Proven)
    }

    fn place_main(&mut self) -> Result<(), Unfit> {
        let (wanted, main) = (self.wanted, self.main);
        let nothing = Resources::ZERO;
        let limits = |room: &Room| {
            main.map(|kind| match kind.filter(|kind| room.kinds.contains(kind)) {
                Some(kind) => Limit { request: &wanted[kind].0, most: wanted[kind].1 },
                None => Limit { request: &nothing, most: 0 },
            })
        };
        let mut classes = Vec::<(Mixes, usize)>::new();
        for equal in self.rooms.chunk_by(|a, b| a == b) {
            self.work.spend(COST_OF_A_ROOM * equal.len() as u64)?;
            classes.push((equal[0].mixes(limits(&equal[0]), &mut self.work)?, equal.len()));
        }
        let target = main.map(|kind| kind.map_or(0, |kind| wanted[kind].1));
        let shares = mixes::divide(&classes, target, &mut self.work)?;
        for (at, (room, counts)) in self.rooms.iter().zip(shares).enumerate() {
            for (kind, masks) in main.into_iter().zip(room.assign_devices(limits(room), counts)) {
                let members =
                    masks.into_iter().map(|devices| Some(Member { kind: kind?, room: at, devices }));
                self.members.extend(members.flatten());
            }
        }
        Ok(())
    }
}

impl Room {
    pub(super) fn of(info: &NodeInfo, need: &Need) -> Self {
        let mut free = info.free.clone();
        free.lower_to(&need.total);
        free.add(&rules_as_resources(need, 1, need.tasks()));
        let devices = info.free_gpus().filter(|_| need.total.get(&Resource::Gpu) > 0).collect();
        Self { free, slots: info.slots.min(need.tasks() as usize), devices, kinds: Vec::new() }
    }

    /// The sets of GPUs that a member could take here, leaving out those that are as good as another.
    fn choices(&self, kind: usize, request: &Resources) -> Vec<u64> {
        if self.slots == 0 || !self.kinds.contains(&kind) || !request.fits_in(&self.free) {
            return Vec::new();
        }
        let mut usable = self.fullest_devices();
        usable.retain(|(free, _)| *free >= per_device(request));
        if (1..WHOLE_GPU).contains(&per_device(request)) {
            usable.dedup_by_key(|(free, _)| *free);
            return usable.into_iter().map(|(_, mask)| mask).collect();
        }
        Vec::from_iter(
            usable.get(..device_count(request)).map(|taken| taken.iter().map(|(_, mask)| mask).sum()),
        )
    }

    /// What is free on each GPU, with its mask, least first.
    fn fullest_devices(&self) -> Vec<(u64, u64)> {
        let mut devices = Vec::from_iter(self.devices.iter().enumerate().map(|(at, free)| (*free, 1 << at)));
        devices.sort_unstable();
        devices
    }

    fn without(&self, request: &Resources, devices: u64) -> Self {
        let mut room = self.clone();
        room.free.subtract(request);
        room.slots -= 1;
        device_indexes(devices).for_each(|at| room.devices[at] -= per_device(request));
        room
    }

    /// The mixes of the main kinds that fit here.
    fn mixes(&self, mut limits: [Limit; 3], work: &mut Work) -> Result<Mixes, Unfit> {
        let copies = |free: &Resources, slots: usize, limit: Limit| {
            free.count_fitting(limit.request).min(slots.min(limit.most) as u64) as usize
        };
        limits = limits.map(|limit| Limit { most: copies(&self.free, self.slots, limit), ..limit });
        let widths = limits.map(|limit| device_count(limit.request));
        let on_devices = self.device_mixes(limits, work)?;
        let on_devices = Sweep::whole(&on_devices, pieces(limits, limits.map(|limit| limit.most)), work)?;
        let mut mixes = Mixes::default();
        let mut after_first = self.free.clone();
        for first in 0..=limits[0].most {
            let mut free = after_first.clone();
            let mut row = Vec::new();
            for second in 0..=copies(&free, self.slots - first, limits[1]) {
                work.spend(COST_OF_A_MIX)?;
                let Some(pieces) = on_devices.most_of_third(first * widths[0], second * widths[1]) else {
                    break;
                };
                let third = copies(&free, self.slots - first - second, limits[2]);
                row.push(third.min(pieces.checked_div(widths[2]).unwrap_or(third)));
                free.subtract(limits[1].request);
            }
            mixes.push_row(row);
            after_first.subtract(limits[0].request);
        }
        Ok(mixes)
    }

    /// For each GPU, fullest first, the mixes of pieces that fit on it. A member has one *piece* for each GPU that
    /// it uses, so sharing out a node's GPUs is the same problem as sharing out the nodes.
    fn device_mixes(&self, limits: [Limit; 3], work: &mut Work) -> Result<Vec<Mixes>, Unfit> {
        let sizes = limits.map(|limit| per_device(limit.request));
        let most = pieces(limits, limits.map(|limit| limit.most));
        let copies = |free: u64, at: usize| most[at].min(free.checked_div(sizes[at]).unwrap_or(0) as usize);
        let mut all = Vec::new();
        for (free, _) in self.fullest_devices() {
            let mut mixes = Mixes::default();
            for first in 0..=copies(free, 0) {
                let free = free - first as u64 * sizes[0];
                work.spend(COST_OF_A_MIX * (1 + copies(free, 1) as u64))?;
                mixes
                    .push_row((0..=copies(free, 1)).map(|second| copies(free - second as u64 * sizes[1], 2)));
            }
            all.push(mixes);
        }
        Ok(all)
    }

    /// The GPUs of each member in a mix that fits here.
    fn assign_devices(&self, limits: [Limit; 3], counts: Counts) -> [Vec<u64>; 3] {
        let limits = [0, 1, 2].map(|at| Limit { most: counts[at], ..limits[at] });
        let target = pieces(limits, counts);
        let mut shares = Vec::new();
        // This repeats a part of the work that made the room's mixes, so it needs no limit and cannot fail.
        let work = &mut Work(u64::MAX);
        if target != [0; 3]
            && let Ok(on_devices) = self.device_mixes(limits, work)
            && let Ok(sweep) = Sweep::whole(&on_devices, target, work)
        {
            shares = sweep.shares(target);
        }
        let devices = self.fullest_devices();
        [0, 1, 2].map(|at| {
            let on_each = devices.iter().zip(&shares);
            let mut masks = on_each.flat_map(|((_, mask), share)| std::iter::repeat_n(*mask, share[at]));
            let width = device_count(limits[at].request);
            (0..counts[at]).map(|_| masks.by_ref().take(width).sum()).collect()
        })
    }
}

/// How many pieces these numbers of members have.
fn pieces(limits: [Limit; 3], counts: Counts) -> Counts {
    [0, 1, 2].map(|at| counts[at] * device_count(limits[at].request))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_use_up_the_allowance_until_nodes_change_and_an_outcome_is_remembered() {
        let room =
            Room { free: "cpu=11".parse().unwrap(), slots: 11, devices: Vec::new(), kinds: vec![0, 1, 2] };
        let run = |searches: &mut Searches, large: usize| {
            let wanted = [("cpu=5", large), ("cpu=3", 900), ("cpu=1", 600)];
            let wanted = wanted.map(|(request, count)| (request.parse().unwrap(), count));
            searches.run(&wanted, vec![room.clone(); 500]).map(|members| members.len())
        };
        let searches = &mut Searches { spent: ALLOWANCE - STEPS + 1, ..Searches::default() };
        assert_eq!(run(searches, 400), Err(Unfit::GaveUp));
        assert_eq!(searches.spent, ALLOWANCE - STEPS + 1 + FEW_STEPS);
        (0..=FEW_STEPS / REFILL).for_each(|_| searches.refill());
        assert_eq!(run(searches, 400), Ok(1900));
        searches.spent = ALLOWANCE;
        assert_eq!([run(searches, 400), run(searches, 399)], [Ok(1900), Err(Unfit::GaveUp)]);
    }
}

//! Choosing the nodes and GPUs for a task or a gang.

use std::borrow::Cow;

use allot_model::{NodeId, Packing, Resource};
use allot_state::WHOLE_GPU;
use rustc_hash::FxHashMap;

use super::{Mix, Room, Space};
use crate::need::{Need, Part};

/// Of the distinct parts of a GPU that would do, the smallest so many are weighed.
const SHARED_GPUS_WEIGHED: usize = 32;

/// Where one task goes.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    /// Of its part.
    pub(crate) offset: u32,
    pub(crate) node: NodeId,
    pub(crate) devices: u64,
}

/// Nodes on which room is kept, each as it will be when that is taken.
pub(crate) type Kept = FxHashMap<NodeId, Space>;

/// A pool's room, less what is kept.
#[derive(Clone, Copy)]
pub(crate) struct Seating<'a> {
    pub(super) room: &'a Room,
    /// For each of its reservations.
    pub(super) kept: [Option<&'a Kept>; 2],
}

impl<'a> Seating<'a> {
    pub(crate) fn fits(self, need: &Need) -> bool {
        need.one_task().map_or_else(|| self.gang(need).is_some(), |part| self.tightest(part).is_some())
    }

    /// On the fullest node that takes the task, so that large gaps are kept for large tasks.
    pub(crate) fn tightest(self, part: &Part) -> Option<Seat> {
        self.room
            .in_zone(&part.filter, |zone| zone.fullest(&part.request).find_map(|node| self.on(node, part)))
    }

    pub(crate) fn loosest(self, part: &Part) -> Option<Seat> {
        self.room
            .in_zone(&part.filter, |zone| zone.emptiest(&part.request).find_map(|node| self.on(node, part)))
    }

    pub(crate) fn best(self, part: &Part, mix: &Mix) -> Option<Seat> {
        match self.room.packing {
            Packing::Pack if mix.is_empty() => self.tightest(part),
            Packing::Pack => self.least_harmful(part, mix),
            Packing::Spread => self.room.in_zone(&part.filter, |zone| {
                let whole = |node| self.on_gpus_with(WHOLE_GPU, node, part);
                zone.emptiest(&part.request).find_map(|node| whole(node).or_else(|| self.on(node, part)))
            }),
        }
    }

    /// On that node, if it passes the task's filter and has room.
    pub(crate) fn at(self, node: NodeId, part: &Part) -> Option<Seat> {
        self.room
            .space(node)
            .filter(|space| space.spec.passes(&part.filter))
            .and_then(|_| self.on(node, part))
    }

    /// For every member, or for none.
    pub(crate) fn gang(self, need: &Need) -> Option<Vec<Seat>> {
        self.room.in_either_order(need, |parts| self.parts(parts))
    }

    fn parts(self, parts: &[Part]) -> Option<Vec<Seat>> {
        let mut seats = Vec::new();
        let mut spaces = FxHashMap::<NodeId, Space>::default();
        for part in parts {
            let wanted = seats.len() + part.count as usize;
            let spreads = self.room.packing == Packing::Spread;
            while seats.len() < wanted {
                let before = seats.len();
                let mut visit = |node| {
                    let Some(space) = self.space(node) else { return false };
                    let space = spaces.entry(node).or_insert_with(|| space.into_owned());
                    for _ in 0..if spreads { 1 } else { wanted - seats.len() } {
                        let Some(devices) = space.seat(&part.request) else { break };
                        space.take(&part.request, devices);
                        seats.push(Seat { offset: part.offset, node, devices });
                    }
                    seats.len() == wanted
                };
                let is_done = self.room.in_zone(&part.filter, |zone| match spreads {
                    true => zone.emptiest(&part.request).any(&mut visit),
                    false => zone.fullest(&part.request).any(&mut visit),
                });
                if !is_done && (!spreads || seats.len() == before) {
                    return None;
                }
            }
        }
        Some(seats)
    }

    /// Weighs the fullest and the emptiest node of each GPU offer, so the cost does not grow with the pool.
    fn least_harmful(self, part: &Part, mix: &Mix) -> Option<Seat> {
        self.room
            .in_zone(&part.filter, |zone| {
                let request = &part.request;
                let gpus = part.request.get(&Resource::Gpu);
                let ends = |offer: u64| {
                    let seat = |node| self.on_gpus_with(offer.min(WHOLE_GPU), node, part);
                    Some([
                        zone.rising(offer, request).find_map(seat)?,
                        zone.falling(offer, request).find_map(seat)?,
                    ])
                };
                // A node with no free GPU has none to strand.
                if gpus == 0
                    && let Some(seat) = zone.rising(0, request).find_map(|node| self.on(node, part))
                {
                    return Some(seat);
                }
                let shared = zone.offers(gpus).take_while(|offer| *offer < WHOLE_GPU).filter_map(ends);
                let seats =
                    shared.take(SHARED_GPUS_WEIGHED).chain(zone.offers(gpus.max(WHOLE_GPU)).filter_map(ends));
                let weighed = seats
                    .flatten()
                    .map(|seat| (mix.loss(&self.room.nodes[&seat.node], request, seat.devices), seat));
                weighed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, seat)| seat)
            })
            // On a node where room is kept, the GPU of the offer may not be the one that is spare.
            .or_else(|| self.tightest(part))
    }

    fn on(self, node: NodeId, part: &Part) -> Option<Seat> {
        self.on_gpus_with(0, node, part)
    }

    fn on_gpus_with(self, free: u64, node: NodeId, part: &Part) -> Option<Seat> {
        Some(Seat { offset: part.offset, node, devices: self.space(node)?.seat_on(&part.request, free)? })
    }

    fn space(self, node: NodeId) -> Option<Cow<'a, Space>> {
        let later = self.kept.iter().flatten().filter_map(|kept| kept.get(&node));
        Some(
            later
                .fold(Cow::Borrowed(self.room.space(node)?), |space, later| Cow::Owned(space.sparing(later))),
        )
    }
}

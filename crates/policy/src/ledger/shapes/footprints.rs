//! The footprints of one pool, and which of them are feasible as nodes come and go.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use allot_model::NodeId;
use allot_state::NodeSpec;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::Probe;
use crate::ledger::ask::{LineId, OutlineId};
use crate::need::Need;
use crate::nodes::PoolNodes;

pub(super) type FootprintId = usize;

#[derive(Default)]
pub(super) struct Footprints {
    footprints: Slab<Footprint>,
    by_need: FxHashMap<Arc<Need>, FootprintId>,
    /// Each footprint under the node event that could change its feasibility.
    by_trigger: BTreeSet<(Trigger, FootprintId)>,
}

pub(super) struct Footprint {
    pub(super) probe: Probe,
    pub(super) outline: OutlineId,
    /// A new footprint counts as feasible until it is checked.
    pub(super) is_feasible: bool,
    /// The lines that are parked until this footprint fits.
    pub(super) parked: BTreeSet<LineId>,
    lines: BTreeSet<LineId>,
    trigger: Trigger,
}

/// When a footprint's feasibility must be checked again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trigger {
    Now,
    /// It is one task, which could run on this node.
    LossOf(NodeId),
    /// It is a feasible gang.
    AnyLoss,
    /// It is not feasible.
    AnyArrival,
}

impl Footprints {
    /// Adds a line to the footprint of `need`. `outline` is called if that footprint is new.
    pub(super) fn acquire(
        &mut self,
        need: &Need,
        line: LineId,
        outline: impl FnOnce(&Arc<Need>) -> OutlineId,
    ) -> FootprintId {
        let need = Need { time_limit: None, longest_run: None, ..need.clone() };
        let id = self.by_need.get(&need).copied().unwrap_or_else(|| {
            let need = Arc::new(need);
            let id = self.footprints.insert(Footprint {
                outline: outline(&need),
                probe: Probe { need: need.clone(), hint: None },
                is_feasible: true,
                parked: BTreeSet::new(),
                lines: BTreeSet::new(),
                trigger: Trigger::Now,
            });
            self.by_need.insert(need, id);
            self.by_trigger.insert((Trigger::Now, id));
            id
        });
        self.footprints[id].lines.insert(line);
        id
    }

    /// Removes a line. Returns whether it was the last, so that the footprint has gone.
    pub(super) fn release(&mut self, id: FootprintId, line: LineId) -> bool {
        let footprint = &mut self.footprints[id];
        footprint.parked.remove(&line);
        footprint.lines.remove(&line);
        let is_last = footprint.lines.is_empty();
        if is_last {
            let Footprint { probe, trigger, .. } = self.footprints.remove(id);
            self.by_need.remove(&probe.need);
            self.by_trigger.remove(&(trigger, id));
        }
        is_last
    }

    pub(super) fn replace_node(&mut self, id: NodeId, old: Option<&NodeSpec>, new: Option<&NodeSpec>) {
        let mut affected = Vec::from_iter(self.with(Trigger::LossOf(id)));
        for (trigger, spec) in [(Trigger::AnyLoss, old), (Trigger::AnyArrival, new)] {
            let Some(spec) = spec else { continue };
            let could_run =
                |id: &FootprintId| self[*id].probe.need.parts.iter().any(|part| part.could_run_on(spec));
            affected.extend(self.with(trigger).filter(could_run));
        }
        affected.into_iter().for_each(|id| self.set_trigger(id, Trigger::Now));
    }

    /// Returns the lines of the footprints whose feasibility changed.
    pub(super) fn check_feasibility(&mut self, nodes: &PoolNodes) -> Vec<LineId> {
        let mut changed = Vec::new();
        for id in Vec::from_iter(self.with(Trigger::Now)) {
            let footprint = &mut self.footprints[id];
            let need = &footprint.probe.need;
            let loss = match need.one_task() {
                Some(part) => nodes.host_for(part).map(Trigger::LossOf),
                None => nodes.could_fit(need).then_some(Trigger::AnyLoss),
            };
            if std::mem::replace(&mut footprint.is_feasible, loss.is_some()) != loss.is_some() {
                changed.extend(&footprint.lines);
            }
            self.set_trigger(id, loss.unwrap_or(Trigger::AnyArrival));
        }
        changed
    }

    fn with(&self, trigger: Trigger) -> impl Iterator<Item = FootprintId> {
        self.by_trigger.range((trigger, 0)..=(trigger, FootprintId::MAX)).map(|(_, id)| *id)
    }

    fn set_trigger(&mut self, id: FootprintId, trigger: Trigger) {
        let old = std::mem::replace(&mut self.footprints[id].trigger, trigger);
        self.by_trigger.remove(&(old, id));
        self.by_trigger.insert((trigger, id));
    }
}

impl Index<FootprintId> for Footprints {
    type Output = Footprint;

    fn index(&self, id: FootprintId) -> &Footprint {
        &self.footprints[id]
    }
}

impl IndexMut<FootprintId> for Footprints {
    fn index_mut(&mut self, id: FootprintId) -> &mut Footprint {
        &mut self.footprints[id]
    }
}

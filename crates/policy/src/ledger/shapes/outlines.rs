//! The outlines of one pool: which of them fit nowhere, and which a node's freed resources unblock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use allot_model::{NodeId, Requirement};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::footprints::{FootprintId, Footprints};
use super::labels::LabelCounts;
use super::{Probe, Unblocked};
use crate::ledger::ask::{FamilyId, OutlineId, UserId};
use crate::need::Need;
use crate::nodes::PoolNodes;

#[derive(Default)]
pub(super) struct Outlines {
    outlines: Slab<Outline>,
    by_need: FxHashMap<Arc<Need>, OutlineId>,
    pub(super) labels: LabelCounts,
    /// The outlines that have a footprint which may fit.
    active: BTreeSet<OutlineId>,
    /// The outlines that have no `label`, and that are blocked or have a footprint that is.
    watching: BTreeSet<OutlineId>,
    /// The outlines that have a `label`, by its key and each of its values.
    by_label: FxHashMap<String, FxHashMap<String, BTreeSet<OutlineId>>>,
}

struct Outline {
    probe: Probe,
    /// Only a node that passes this test can unblock the outline.
    label: Option<Requirement>,
    footprints: usize,
    /// How many shapes have each [`Need::longest_run`], with `Duration::MAX` for none.
    runs: BTreeMap<Duration, usize>,
    /// The outline fitted nowhere, and no node has gained enough since.
    is_blocked: bool,
    /// The users whose families are parked until the outline fits.
    parked: BTreeSet<UserId>,
    /// The footprints that fitted nowhere although the outline did.
    blocked_alone: BTreeSet<FootprintId>,
}

impl Outlines {
    /// Adds a new footprint to its outline.
    pub(super) fn acquire(&mut self, footprint: &Arc<Need>) -> OutlineId {
        let need = self.labels.outline(footprint);
        let id = self.by_need.get(&need).copied().unwrap_or_else(|| self.create(need));
        self.outlines[id].footprints += 1;
        self.reindex(id);
        id
    }

    fn create(&mut self, need: Arc<Need>) -> OutlineId {
        let id = self.outlines.vacant_key();
        let label = self.labels.narrowest(&need).cloned();
        if let Some(Requirement { key, values, .. }) = &label {
            let by_value = self.by_label.entry(key.clone()).or_default();
            values.iter().for_each(|value| _ = by_value.entry(value.clone()).or_default().insert(id));
        }
        self.by_need.insert(need.clone(), id);
        self.outlines.insert(Outline {
            probe: Probe { need, hint: None },
            label,
            footprints: 0,
            runs: BTreeMap::new(),
            is_blocked: false,
            parked: BTreeSet::new(),
            blocked_alone: BTreeSet::new(),
        })
    }

    /// Removes a footprint that has gone.
    pub(super) fn release(&mut self, id: OutlineId, footprint: FootprintId) {
        let outline = &mut self.outlines[id];
        outline.blocked_alone.remove(&footprint);
        outline.footprints -= 1;
        if outline.footprints > 0 {
            return self.reindex(id);
        }
        let Outline { probe, label, .. } = self.outlines.remove(id);
        self.by_need.remove(&probe.need);
        self.active.remove(&id);
        self.watching.remove(&id);
        if let Some(Requirement { key, values, .. }) = label
            && let Some(by_value) = self.by_label.get_mut(&key)
        {
            for value in &values {
                if by_value.get_mut(value).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                    by_value.remove(value);
                }
            }
            if by_value.is_empty() {
                self.by_label.remove(&key);
            }
        }
    }

    /// Counts a shape that is added to the outline, or one that is removed.
    pub(super) fn count_run(&mut self, id: OutlineId, run: Option<Duration>, is_added: bool) {
        let runs = &mut self.outlines[id].runs;
        let run = run.unwrap_or(Duration::MAX);
        let shapes = runs.entry(run).or_default();
        *shapes = if is_added { *shapes + 1 } else { *shapes - 1 };
        if *shapes == 0 {
            runs.remove(&run);
        }
    }

    pub(super) fn get(&self, id: OutlineId) -> (&Need, Option<Duration>) {
        let Outline { probe, runs, .. } = &self.outlines[id];
        (&probe.need, runs.keys().next().copied().filter(|run| *run != Duration::MAX))
    }

    pub(super) fn active(&self) -> impl Iterator<Item = OutlineId> {
        self.active.iter().copied()
    }

    pub(super) fn is_blocked(&self, id: OutlineId) -> bool {
        self.outlines[id].is_blocked
    }

    pub(super) fn is_blocked_alone(&self, id: OutlineId, footprint: FootprintId) -> bool {
        self.outlines[id].blocked_alone.contains(&footprint)
    }

    /// Records that a footprint, whose need this is, fits nowhere.
    pub(super) fn block(&mut self, id: OutlineId, footprint: FootprintId, need: &Need, nodes: &PoolNodes) {
        let outline = &mut self.outlines[id];
        if *outline.probe.need != *need && outline.probe.fits(nodes) {
            outline.blocked_alone.insert(footprint);
        } else {
            outline.is_blocked = true;
        }
        self.reindex(id);
    }

    pub(super) fn any_fits(&mut self, nodes: &PoolNodes) -> bool {
        while let Some(&id) = self.active.first() {
            if self.outlines[id].probe.fits(nodes) {
                return true;
            }
            self.outlines[id].is_blocked = true;
            self.reindex(id);
        }
        false
    }

    /// Remembers the family for [`Self::unblock`] if its outline is blocked, and returns whether that is so.
    pub(super) fn park(&mut self, family: FamilyId) -> bool {
        let outline = &mut self.outlines[family.outline];
        outline.parked.extend(outline.is_blocked.then_some(family.user));
        outline.is_blocked
    }

    pub(super) fn unblock(
        &mut self,
        gained: &[NodeId],
        nodes: &PoolNodes,
        footprints: &mut Footprints,
    ) -> Unblocked {
        let mut unblocked = Unblocked::default();
        if gained.is_empty() {
            return unblocked;
        }
        let mut candidates = Vec::from_iter(self.watching.iter().map(|id| (*id, gained)));
        for node in gained.iter().filter(|_| !self.by_label.is_empty()) {
            let labels = nodes.info(*node).into_iter().flat_map(|info| info.spec.testable());
            let listing = labels.filter_map(|(key, value)| self.by_label.get(key)?.get(value)).flatten();
            let watching = listing.filter(|id| self.outlines[**id].is_watching());
            candidates.extend(watching.map(|id| (*id, std::slice::from_ref(node))));
        }
        for (id, gained) in candidates {
            let outline = &mut self.outlines[id];
            if !outline.is_watching() || !outline.probe.fits_on_any(gained, nodes) {
                continue;
            }
            outline.is_blocked = false;
            let users = std::mem::take(&mut outline.parked).into_iter();
            unblocked.families.extend(users.map(|user| FamilyId { user, outline: id }));
            outline.blocked_alone.retain(|footprint| {
                let footprint = &mut footprints[*footprint];
                let fits = footprint.probe.fits_on_any(gained, nodes);
                if fits {
                    unblocked.lines.extend(std::mem::take(&mut footprint.parked));
                }
                !fits
            });
            self.reindex(id);
        }
        unblocked
    }

    fn reindex(&mut self, id: OutlineId) {
        let outline = &self.outlines[id];
        let is_active = !outline.is_blocked && outline.blocked_alone.len() < outline.footprints;
        let is_watching = outline.label.is_none() && outline.is_watching();
        for (set, is_member) in [(&mut self.active, is_active), (&mut self.watching, is_watching)] {
            _ = if is_member { set.insert(id) } else { set.remove(&id) };
        }
    }
}

impl Outline {
    fn is_watching(&self) -> bool {
        self.is_blocked || !self.blocked_alone.is_empty()
    }
}

//! Tracks the asks that must be checked for fit before they are first in order.
//!
//! An entity is ranked by the ask that it puts forward, and an ask that fits nowhere is usually discovered
//! only when it comes first. That is too late if the entity's next ask would rank better. For example, a GPU
//! task that waits for a device would keep its queue's CPU tasks at the back for ever.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::Resources;

use crate::ledger::ask::{Entity, LineId};
use crate::ledger::shapes::Shapes;

/// If an entity has more waiting sizes than this, its ask is always checked, without comparing the sizes.
const SIZES_COMPARED: usize = 8;

#[derive(Default)]
pub(crate) struct FitChecks {
    asks: BTreeMap<Entity, LineId>,
    unchecked: BTreeSet<Entity>,
}

impl FitChecks {
    /// Records whether the entity's newly ranked ask needs a check. `could_beat` says whether a task of
    /// another size might rank better.
    pub(super) fn review(
        &mut self,
        entity: Entity,
        ask: Option<LineId>,
        sizes: &BTreeMap<Resources, u64>,
        shapes: &Shapes,
        could_beat: impl Fn(&Resources) -> bool,
    ) {
        let needs_check = |ask: &LineId| {
            let own = shapes.request(ask.shape);
            let may_rank_better = |other| !own.names_the_same_as(other) || could_beat(other);
            sizes.len() > SIZES_COMPARED || sizes.keys().any(|other| other != own && may_rank_better(other))
        };
        if let Some(ask) = ask.filter(needs_check) {
            self.asks.insert(entity, ask);
            self.unchecked.insert(entity);
        } else {
            self.asks.remove(&entity);
            self.unchecked.remove(&entity);
        }
    }

    /// Marks every tracked ask as unchecked, since resources may have been taken since the last round.
    pub(crate) fn renew(&mut self) {
        self.unchecked.extend(self.asks.keys());
    }

    pub(crate) fn next_to_check(&mut self) -> Option<LineId> {
        self.asks.get(&self.unchecked.pop_first()?).copied()
    }
}

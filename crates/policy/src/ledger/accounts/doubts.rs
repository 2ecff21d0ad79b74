//! Offers that must be known to fit before their turn comes.
//!
//! A level is ranked by the task that it offers, and a task that fits nowhere is usually found
//! out only when it is first in line. That will not do where the level's next task would rank
//! better: a GPU task that waits for a device would keep its queue's CPU tasks at the back for ever.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::Resources;

use crate::ledger::offer::{LineId, Party, ShapeId};
use crate::ledger::shapes::Shapes;

/// With more shapes than this below it, a level's offer is doubted without a look at them.
const SHAPES_COMPARED: usize = 8;

#[derive(Default)]
pub(crate) struct Doubts {
    offers: BTreeMap<Party, LineId>,
    unchecked: BTreeSet<Party>,
}

impl Doubts {
    /// After a level's offer has been ranked. `could_beat` says whether a task of another size might rank better.
    pub(super) fn review(
        &mut self,
        party: Party,
        offer: Option<LineId>,
        (waiting, shapes): (impl ExactSizeIterator<Item = ShapeId>, &Shapes),
        could_beat: impl Fn(&Resources) -> bool,
    ) {
        let is_doubtful = |offer: &LineId| {
            let mut waiting = waiting;
            let own = shapes.request(offer.shape);
            waiting.len() > SHAPES_COMPARED
                || waiting.any(|other| {
                    other != offer.shape
                        && (!own.names_the_same_as(shapes.request(other))
                            || could_beat(shapes.request(other)))
                })
        };
        if let Some(offer) = offer.filter(is_doubtful) {
            self.offers.insert(party, offer);
            self.unchecked.insert(party);
        } else {
            self.offers.remove(&party);
            self.unchecked.remove(&party);
        }
    }

    /// Room may have gone since the last round.
    pub(crate) fn renew(&mut self) {
        self.unchecked.extend(self.offers.keys());
    }

    pub(crate) fn next_to_check(&mut self) -> Option<LineId> {
        self.offers.get(&self.unchecked.pop_first()?).copied()
    }
}

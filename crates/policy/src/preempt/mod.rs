//! Preemption: the claims that are due, served one task after another.
//!
//! `claims` says whose turn it is, `rules` which tasks may be taken for it, `ranking` and `walk` in
//! which order to look at them, `trial` which to take on one node, `search` which node, and `suit` does
//! that for each member of a gang.

mod claims;
mod ranking;
mod rules;
mod search;
mod suit;
mod tenants;
mod trial;
mod walk;

use std::collections::BTreeMap;

use allot_model::{AttemptId, NodeId, QueueId, Timeout, Timestamp};
use allot_state::{ClockId, Decision, Preemption, Queues, codec};

use crate::ledger::accounts::{Accounts, QueueAccount};
use crate::ledger::offer::LineId;
use crate::starvation;
pub(crate) use claims::serve;
pub(crate) use rules::Scope;
pub(crate) use search::{Scratch, Survey};
pub(crate) use suit::Court;

const SURVEYED_NODES_KEPT: usize = 1 << 21;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Leaves the queues under `observe_only` out, as claimants and as victims.
    Real,
    /// Finds what more would happen with them in.
    Observing,
}

/// The outcome of one pass over the claims.
#[derive(Default)]
pub struct Preemptions {
    /// Each is one task's, or a whole gang's.
    pub chosen: Vec<Vec<Preemption>>,
    /// The pass was cut short so that the allocator gets its turn, and another must follow.
    pub unfinished: bool,
    cut_short: bool,
    pub(crate) met_observers: bool,
    pub(crate) taken: Vec<(AttemptId, NodeId)>,
    pub(crate) effort: u64,
}

impl Preemptions {
    /// In the order in which they must be applied, each small enough for one command.
    pub fn into_decisions(self) -> Vec<Decision> {
        let mut batches = Vec::<Vec<_>>::new();
        let mut room = 0usize;
        for claim in self.chosen {
            let bytes = codec::encoded_len(&claim);
            match batches.last_mut().filter(|_| bytes <= room) {
                Some(batch) => batch.extend(claim),
                None => {
                    room = codec::MAX_COMMAND_BYTES / 4;
                    batches.push(claim);
                }
            }
            room = room.saturating_sub(bytes);
        }
        batches.into_iter().map(Decision::Preempt).collect()
    }
}

/// A line, and whether its claim is within its queue.
type Case = (LineId, bool);

/// What one pool remembers between passes.
#[derive(Default)]
pub(crate) struct Docket {
    /// The leaves that may have a claim within them, each with the log time from which it may.
    leaves: BTreeMap<QueueId, Timestamp>,
    /// From passes that were cut short, so that the next goes on where they left off.
    surveys: BTreeMap<Case, Survey>,
    /// The log index at which the first of those began.
    surveyed_at: Option<u64>,
}

impl Docket {
    /// Only a change in a leaf can make one of its tasks outrank another, so a quiet one is not looked at again.
    pub(crate) fn stir<'a>(&mut self, leaves: impl Iterator<Item = &'a QueueAccount>) {
        for leaf in leaves {
            let settings = leaf.queue.settings.preemption;
            if settings.within_queue
                && settings.preemptable
                && settings.within_queue_timeout != Timeout::NEVER
            {
                self.leaves.insert(leaf.queue.id, Timestamp(0));
            }
        }
    }

    /// A leaf in which nothing waits has no claim.
    pub(crate) fn drop_idle(&mut self, accounts: &Accounts) {
        self.leaves.retain(|leaf, _| accounts.queues.get(leaf).is_some_and(QueueAccount::has_waiting));
    }

    /// Returns whether another pass must follow: to go on, or to try again what failed in an older state.
    fn close_pass(&mut self, cut_short: bool, mut surveys: BTreeMap<Case, Survey>, index: u64) -> bool {
        if !cut_short {
            return self.surveyed_at.take().is_some_and(|began| began != index);
        }
        let mut room = SURVEYED_NODES_KEPT;
        surveys.retain(|_, survey| match survey {
            Survey::NotNeeded => false,
            Survey::Nodes { nodes, .. } => room.checked_sub(nodes.len()).map(|left| room = left).is_some(),
            Survey::Hopeless => true,
        });
        self.surveys = surveys;
        self.surveyed_at = self.surveyed_at.or(Some(index));
        true
    }

    pub(crate) fn deadlines(&self) -> impl Iterator<Item = Timestamp> {
        self.leaves.values().copied()
    }
}

/// The running clocks, each with the log time at which it fires.
pub fn clocks(queues: &Queues) -> impl Iterator<Item = (&ClockId, Timestamp)> {
    queues.clocks().keys().filter_map(|id| Some((id, fires_at(queues, id)?)))
}

pub(crate) fn fires_at(queues: &Queues, id: &ClockId) -> Option<Timestamp> {
    starvation::timeout(&queues.get(id.queue)?.settings.preemption, id.clock).after(*queues.clocks().get(id)?)
}

//! How long each node has been silent, and when that makes it lost.

use std::cmp::Reverse;
use std::time::Duration;

use allot_model::NodeId;
use allot_state::{ReadyPeriod, State};
use rustc_hash::FxHashMap;

/// In a mass silence, a node is lost only after this many timeouts.
const PATIENCE_IN_TIMEOUTS: u32 = 4;
/// And then they go in this many batches, a timeout apart.
const BATCHES: usize = 10;

/// Counts only time spent listening. A node starts at zero when its spell is first seen here, so
/// a new reign gives every node a full timeout; and time is told by the caller in steps, so a
/// leader that was itself frozen does not blame its nodes.
///
/// When over a third of the nodes, and more than one, are silent together, the fault is more likely
/// on the way to them. Their tasks probably run on, and there is little room to run them again.
#[derive(Default)]
pub struct Silence {
    silent_for: FxHashMap<NodeId, (ReadyPeriod, Duration)>,
    mass: Option<Mass>,
}

struct Mass {
    batch: usize,
    until_next_batch: Duration,
    /// Since too many were last silent. Nodes come back one by one, so the last get a whole timeout more.
    calm_for: Duration,
}

#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    pub lost: Vec<ReadyPeriod>,
    /// How many more would be, but for a mass silence.
    pub deferred: usize,
}

impl Silence {
    pub fn heard(&mut self, nodes: &[NodeId]) {
        for node in nodes {
            self.silent_for.remove(node);
        }
    }

    /// Lets `step` pass.
    pub fn listen(&mut self, state: &State, step: Duration, timeout: Duration) -> Verdict {
        let before = std::mem::take(&mut self.silent_for);
        let mut lost = Vec::new();
        let mut overdue = Vec::new();
        let mut working = 0_usize;
        let mut quiet = 0;
        let mut count = |spell: ReadyPeriod| {
            let same = before.get(&spell.node).filter(|(judged, _)| *judged == spell);
            let silent = same.map_or(Duration::ZERO, |(_, silent)| *silent + step);
            self.silent_for.insert(spell.node, (spell, silent));
            silent
        };
        // An adapter's loss ends nothing, and it answers for its nodes.
        lost.extend(
            state
                .adapter_leases()
                .map(|(_, tenure)| tenure.ready_period)
                .filter(|spell| count(*spell) >= timeout),
        );
        for node in state.nodes().all().values().filter(|node| node.spec.adapter.is_none()) {
            let Some(spell) = node.ready_period() else { continue };
            let silent = count(spell);
            // Emptied nodes are often switched off together, and their loss harms nothing.
            if node.drain.is_some() && node.attempts.is_empty() {
                lost.extend((silent >= timeout).then_some(spell));
                continue;
            }
            working += 1;
            // Half, since the last heartbeats of nodes that are cut off together come at different times.
            quiet += usize::from(silent >= timeout / 2);
            overdue.extend((silent >= timeout).then_some((silent, spell)));
        }
        let is_massive = quiet > 1 && quiet * 3 > working;
        if is_massive {
            let batch = working.div_ceil(BATCHES);
            self.mass.get_or_insert(Mass {
                batch,
                until_next_batch: Duration::ZERO,
                calm_for: Duration::ZERO,
            });
        }
        self.mass.take_if(|mass| {
            mass.calm_for = if is_massive { Duration::ZERO } else { mass.calm_for + step };
            mass.calm_for >= timeout
        });
        let due = self.mass.as_mut().map_or(overdue.len(), |mass| mass.pace(&mut overdue, step, timeout));
        lost.extend(overdue.drain(..due).map(|(_, spell)| spell));
        Verdict { lost, deferred: overdue.len() }
    }
}

impl Mass {
    /// Puts the longest silent first, and returns how many of them are lost now.
    fn pace(&mut self, overdue: &mut [(Duration, ReadyPeriod)], step: Duration, timeout: Duration) -> usize {
        self.until_next_batch = self.until_next_batch.saturating_sub(step);
        if !self.until_next_batch.is_zero() || !self.calm_for.is_zero() {
            return 0;
        }
        overdue.sort_by_key(|(silent, _)| Reverse(*silent));
        let patience = timeout.saturating_mul(PATIENCE_IN_TIMEOUTS);
        let due = overdue.partition_point(|(silent, _)| *silent >= patience).min(self.batch);
        if due > 0 {
            self.until_next_batch = timeout;
        }
        due
    }
}

//! Decides when the leased attempts on a lost node have certainly stopped or been paused.

use std::time::Duration;

use allot_model::format::AgentVersion;
use allot_model::{AttemptId, GroupSpec, NodeId, lease};
use allot_state::{Node, State};
use rustc_hash::FxHashMap;

const EXPIRED_AT_ONCE: usize = 8192;

/// The lease renewals of one leader epoch. Every lease counts as renewed when the epoch began, since an
/// earlier leader may have renewed it just before. The caller advances time in steps, so this clock never
/// runs ahead of a real one.
#[derive(Default)]
pub struct Leases {
    /// The time from the first step to the next step.
    clock: Duration,
    renewed_at: FxHashMap<NodeId, Duration>,
}

impl Leases {
    /// Records a renewal, dated at the next step. Call this before the nodes are told of the renewal.
    pub fn renew(&mut self, nodes: &[NodeId]) {
        self.renewed_at.extend(nodes.iter().map(|node| (*node, self.clock)));
    }

    /// Takes one step, and returns the attempts whose leases have expired. The next call must come no sooner
    /// than `step` after this one.
    pub fn expired(&mut self, state: &State, step: Duration) -> Vec<AttemptId> {
        self.renewed_at.retain(|node, _| state.nodes().get(*node).is_some());
        let lost = state.nodes().all().values().filter(|node| !node.is_ready());
        let expired = lost.flat_map(|node| {
            let unrenewed = self.clock - self.renewed_at.get(&node.id).copied().unwrap_or_default();
            node.attempts.keys().copied().filter(move |attempt| {
                let wait = state.jobs().spec_of(*attempt).and_then(|spec| replaceable_after(spec, node));
                wait.is_none_or(|wait| unrenewed >= wait)
            })
        });
        let expired = expired.take(EXPIRED_AT_ONCE).collect();
        self.clock += step;
        expired
    }
}

/// Returns `None` for a group that has no lease.
fn replaceable_after(spec: &GroupSpec, node: &Node) -> Option<Duration> {
    // An agent that cannot pause an attempt stops it instead, with its whole grace period.
    let is_paused = spec.pauses && node.spec.agent_version >= AgentVersion(2);
    let grace = if is_paused { lease::time_to_pause(spec.grace) } else { spec.grace };
    Some(lease::replaceable_after(spec.lease?, grace))
}

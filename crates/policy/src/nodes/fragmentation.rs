//! Measures GPU fragmentation, against the kinds of task that run and wait in a pool.
//!
//! Part of a GPU is useless to a task that needs more, and so is a GPU on a node with no CPU left. Each task
//! goes to the node where it adds the least fragmentation. The idea of weighing fragments by the workload is
//! from Weng et al., "Beware of Fragmentation" (USENIX ATC 2023).

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::{Filter, Resource, Resources};
use allot_state::per_device;

use super::node_info::NodeInfo;

/// Only this many of the most common kinds count, so that scoring a node takes a bounded time.
const KINDS_SCORED: usize = 32;

/// The request and node filter of a task that needs a GPU.
pub(crate) type GpuKind = Arc<(Resources, Filter)>;

/// Each kind of GPU task, with its number of tasks.
#[derive(Default)]
pub(crate) struct GpuWorkload(Vec<(GpuKind, u64)>);

impl GpuWorkload {
    pub(crate) fn of(tasks: &BTreeMap<GpuKind, u64>) -> Self {
        let mut kinds: Vec<_> = tasks.iter().collect();
        kinds.sort_by_key(|(_, tasks)| Reverse(**tasks));
        Self(kinds.into_iter().take(KINDS_SCORED).map(|(kind, tasks)| (kind.clone(), *tasks)).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How much GPU capacity, usable by this workload, the node loses if the task is placed on it.
    pub(super) fn loss(&self, before: &NodeInfo, request: &Resources, devices: u64) -> f64 {
        let mut after = before.clone();
        after.take(request, devices);
        let matching = self.0.iter().filter(|(kind, _)| before.spec.passes(&kind.1));
        let lost = |request| usable_gpus(before, request) - usable_gpus(&after, request);
        matching.map(|(kind, tasks)| lost(&kind.0) * *tasks as f64).sum()
    }
}

/// The free GPUs that a task of size `request` could use, plus the part of them that such tasks could fill
/// before the node's other resources run out.
fn usable_gpus(info: &NodeInfo, request: &Resources) -> f64 {
    let gpus = request.get(&Resource::Gpu);
    let usable: u64 = info.free_gpus().filter(|free| *free >= per_device(request)).sum();
    if usable < gpus || !request.fits_in(&info.free) {
        return 0.0;
    }
    let others = request.iter().filter(|(resource, _)| *resource != Resource::Gpu);
    let supported =
        others.map(|(resource, amount)| info.free.get(&resource) as f64 / amount as f64 * gpus as f64);
    usable as f64 + supported.fold(usable as f64, f64::min)
}

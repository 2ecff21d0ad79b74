//! Measures GPU fragmentation, against the kinds of task that run and wait in a pool.
//!
//! Part of a GPU is worth only what further tasks can fill of it, and a GPU is worth nothing on a node with no CPU
//! left. Each task goes to the node whose worth it lowers least. The idea of weighing fragments by the workload is
//! from Weng et al., "Beware of Fragmentation" (USENIX ATC 2023).

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{Filter, Resource, Resources};
use allot_state::{WHOLE_GPU, per_device};

use super::node_info::NodeInfo;
use super::stranding::Proportions;

/// Only this many of the most common kinds count, so that scoring a node takes a bounded time.
const KINDS_SCORED: usize = 64;
/// A free part of a GPU is taken to go to the task that suits it best, among this many. With too few, a rare size
/// that would fit exactly is ignored. With too many, parts are kept for tasks that never come.
const TASKS_AHEAD: f64 = 48.0;
/// Parts of a GPU are rounded down to a multiple of this.
const STEP: u64 = WHOLE_GPU / 100;

/// The request and node filter of a task that needs a GPU.
pub(crate) type GpuKind = Arc<(Resources, Filter)>;

/// How many tasks of each kind run or wait.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct GpuTasks {
    by_kind: BTreeMap<GpuKind, u64>,
    most_common_first: BTreeSet<(Reverse<u64>, GpuKind)>,
}

impl GpuTasks {
    /// Records that one group of that kind has gone from `before` tasks to `after`.
    pub(crate) fn recount(&mut self, kind: &GpuKind, before: u64, after: u64) {
        if before == after {
            return;
        }
        let old = self.by_kind.remove(kind).unwrap_or(0);
        self.most_common_first.remove(&(Reverse(old), kind.clone()));
        if let new @ 1.. = old + after - before {
            self.by_kind.insert(kind.clone(), new);
            self.most_common_first.insert((Reverse(new), kind.clone()));
        }
    }
}

/// The most common kinds of GPU task, each with its number of tasks.
#[derive(Default)]
pub(crate) struct GpuWorkload {
    kinds: Vec<(GpuKind, u64)>,
    /// This is worked out only in a round that places a task on a node with a free GPU.
    outlook: OnceCell<Outlook>,
}

/// What follows from a workload, whatever the node.
struct Outlook {
    tasks: f64,
    gpus: f64,
    others: Proportions,
    /// For each free part of a GPU, in steps, how much of it tasks are expected to fill.
    fillable: Vec<f64>,
}

/// A node's free resources, before or after a placement.
struct Free {
    resources: Resources,
    whole_gpus: u64,
    /// How much of its free GPUs tasks would fill, if they needed nothing else.
    fillable: f64,
}

impl GpuWorkload {
    pub(crate) fn of(tasks: &GpuTasks) -> Self {
        let common = tasks.most_common_first.iter().take(KINDS_SCORED);
        let kinds = common.map(|(Reverse(tasks), kind)| (kind.clone(), *tasks)).collect();
        Self { kinds, outlook: OnceCell::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.kinds.is_empty()
    }

    /// How much the node's worth falls if the task is placed on it. It is a whole number, so that rounding does not
    /// break a tie.
    pub(super) fn loss(&self, info: &NodeInfo, request: &Resources, devices: u64) -> i64 {
        let outlook = self.outlook.get_or_init(|| Outlook::of(&self.kinds));
        let before = outlook.free(info, &Resources::ZERO, 0);
        let after = outlook.free(info, request, devices);
        let matching = self.kinds.iter().filter(|(kind, _)| info.spec.passes(&kind.1));
        let lost_to = |request| before.worth_to(request) - after.worth_to(request);
        let lost_to_kinds: f64 = matching.map(|(kind, tasks)| lost_to(&kind.0) * *tasks as f64).sum();
        // Kinds that want more CPU for each GPU than a node has can share it with kinds that want less.
        let worth_to_mix = |free: &Free| {
            free.fillable.min(outlook.others.supported(&free.resources, info.size()) * outlook.gpus)
        };
        let loss = lost_to_kinds / outlook.tasks + worth_to_mix(&before) - worth_to_mix(&after);
        (loss * 1000.0).round() as i64
    }
}

impl Outlook {
    fn of(kinds: &[(GpuKind, u64)]) -> Self {
        let tasks: f64 = kinds.iter().map(|(_, tasks)| *tasks as f64).sum();
        let mut total = Resources::ZERO;
        let mut by_size = BTreeMap::<usize, f64>::new();
        for (kind, count) in kinds {
            total.add_times(&kind.0, *count);
            *by_size.entry((per_device(&kind.0) / STEP).max(1) as usize).or_default() += *count as f64;
        }
        let chance_of_coming = |count: f64| 1.0 - (-TASKS_AHEAD * count / tasks).exp();
        let sizes = Vec::from_iter(by_size.into_iter().map(|(size, count)| (size, chance_of_coming(count))));
        let gpus = total.get(&Resource::Gpu) as f64;
        Self { tasks, gpus, others: Proportions::of(total), fillable: expected_fills(&sizes) }
    }

    /// What is free on the node once `request` has been taken from it.
    fn free(&self, info: &NodeInfo, request: &Resources, devices: u64) -> Free {
        let mut free = Free { resources: info.free.minus(request), whole_gpus: 0, fillable: 0.0 };
        for (at, part) in info.free_gpus().enumerate() {
            let part = part.saturating_sub(((devices >> at) & 1) * per_device(request));
            free.whole_gpus += u64::from(part == WHOLE_GPU);
            free.fillable += self.fillable[(part / STEP) as usize];
        }
        free
    }
}

/// For each free part of a GPU, how much of it will be filled. It takes the best of the sizes that come, and what is
/// then left does the same. `sizes` has each size in steps, with the chance that it comes.
fn expected_fills(sizes: &[(usize, f64)]) -> Vec<f64> {
    let mut fills = Vec::<f64>::new();
    let mut options = Vec::new();
    for part in 0..=(WHOLE_GPU / STEP) as usize {
        let fitting = sizes.iter().filter(|(size, _)| *size <= part);
        options.extend(
            fitting.map(|&(size, chance)| ((size as u64 * STEP) as f64 + fills[part - size], chance)),
        );
        options.sort_by(|a, b| a.0.total_cmp(&b.0));
        fills.push(
            options.drain(..).fold(0.0, |worse, (fill, chance)| chance * fill + (1.0 - chance) * worse),
        );
    }
    fills
}

impl Free {
    /// Nothing if a task of size `request` lacks something other than part of a GPU. Otherwise the fillable GPUs,
    /// plus the part of them that such tasks could take before another resource runs out.
    fn worth_to(&self, request: &Resources) -> f64 {
        let gpus = request.get(&Resource::Gpu);
        let others = request.iter().filter(|(resource, _)| *resource != Resource::Gpu);
        let copies = others.map(|(resource, amount)| self.resources.get(&resource) as f64 / amount as f64);
        let copies = copies.fold(f64::MAX, f64::min);
        if copies < 1.0 || gpus > WHOLE_GPU && gpus > self.whole_gpus * WHOLE_GPU {
            return 0.0;
        }
        self.fillable + self.fillable.min(copies * gpus as f64)
    }
}

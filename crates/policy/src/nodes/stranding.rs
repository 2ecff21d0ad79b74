//! Measures how a task's resources match a node's, so that one resource does not run out while another is left.
//!
//! Further tasks will want resources in about the proportions in which the pool uses them now. A node's free
//! resources are thus worth only as much as the scarcest of them supports, and the rest is *stranded*. A task
//! that needs much memory costs least on a node that is short of CPU, and the other way round.

use allot_model::{Resource, Resources};

/// Losses that differ by less than this fraction are equal, so that rounding does not decide.
const TOLERANCE: f64 = 1e-9;

/// The proportions in which resources other than GPUs are used.
pub(super) struct Proportions(Resources);

impl Proportions {
    pub(super) fn of(mut usage: Resources) -> Self {
        usage.set(&Resource::Gpu, 0);
        Self(usage)
    }

    /// How many times the usage fits in `free`, counting only the resources that a node of that size has.
    pub(super) fn supported(&self, free: &Resources, size: &Resources) -> f64 {
        let present = self.0.iter().filter(|(resource, _)| size.get(resource) > 0);
        present.map(|(resource, used)| free.get(&resource) as f64 / used as f64).fold(f64::MAX, f64::min)
    }

    /// How much less a node supports once the task is on it.
    pub(super) fn loss(&self, free: &Resources, size: &Resources, request: &Resources) -> f64 {
        self.supported(free, size) - self.supported(&free.minus(request), size)
    }

    /// The loss on a node whose surplus the task takes. Hardly any node does better.
    pub(super) fn ideal_loss(&self, request: &Resources) -> f64 {
        self.supported(request, &self.0)
    }

    /// Whether the task has more memory for each CPU than the usage has.
    pub(super) fn is_memory_heavy(&self, request: &Resources) -> bool {
        let product = |a: &Resources, b: &Resources| {
            u128::from(a.get(&Resource::Memory)) * u128::from(b.get(&Resource::Cpu))
        };
        product(request, &self.0) > product(&self.0, request)
    }
}

pub(super) fn is_clearly_less(loss: f64, other: f64) -> bool {
    loss < other * (1.0 - TOLERANCE)
}

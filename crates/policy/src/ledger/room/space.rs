//! The room on one node.

use std::sync::Arc;

use allot_model::Resources;
use allot_state::{Device, Gpus, Node, NodeSpec, WHOLE_GPU, device_count, per_device};

#[derive(Clone, PartialEq)]
pub(crate) struct Space {
    pub(crate) spec: Arc<NodeSpec>,
    /// Neither used nor needed by a hold.
    pub(crate) free: Resources,
    pub(crate) slots: usize,
    pub(crate) gpus: Gpus,
    /// What it will run once those that are leaving have left and its holds have started.
    pub(crate) settled: Resources,
    settled_tasks: usize,
    pub(crate) is_clearing: bool,
}

impl Space {
    pub(super) fn of(node: &Node) -> Self {
        Self {
            spec: node.spec.clone(),
            free: node.free(),
            slots: node.free_slots(),
            gpus: node.gpus.clone(),
            settled: node.usage.projected(),
            settled_tasks: node.projected_tasks(),
            is_clearing: !node.usage.stopping.is_zero(),
        }
    }

    pub(super) fn empty(spec: Arc<NodeSpec>) -> Self {
        Self {
            free: spec.capacity.clone(),
            slots: spec.max_tasks as usize,
            gpus: Gpus::default(),
            settled: Resources::ZERO,
            settled_tasks: 0,
            is_clearing: false,
            spec,
        }
    }

    pub(crate) fn size(&self) -> &Resources {
        &self.spec.capacity
    }

    pub(crate) fn coming(&self) -> Resources {
        self.size().minus(&self.settled)
    }

    /// The GPUs that such a task would get, if it can start here now.
    pub(crate) fn seat(&self, request: &Resources) -> Option<u64> {
        self.seat_on(request, 0)
    }

    /// The same, of the GPUs that have `at_least` so much free.
    pub(super) fn seat_on(&self, request: &Resources, at_least: u64) -> Option<u64> {
        (self.slots > 0 && request.fits_in(&self.free))
            .then(|| self.devices(request, Device::free, at_least))?
    }

    /// The same, once the node has settled.
    pub(crate) fn coming_seat(&self, request: &Resources) -> Option<u64> {
        (self.slots_lacking() == 0 && request.fits_in(&self.coming()))
            .then(|| self.coming_devices(request))?
    }

    pub(crate) fn coming_devices(&self, request: &Resources) -> Option<u64> {
        self.devices(request, Device::free_after_stops, 0)
    }

    /// The fullest that are large enough, and of those the ones that are free soonest.
    fn devices(&self, request: &Resources, room: fn(Device) -> u64, at_least: u64) -> Option<u64> {
        let count = device_count(request);
        if count == 0 {
            return Some(0);
        }
        let devices =
            self.gpus.of(self.size()).enumerate().map(|(at, device)| (room(device), device.live, at));
        let mut open: Vec<_> =
            devices.filter(|(room, ..)| *room >= per_device(request).max(at_least)).collect();
        open.sort_unstable();
        Some(open.get(..count)?.iter().map(|(.., at)| 1 << at).sum())
    }

    pub(super) fn free_gpus(&self) -> impl Iterator<Item = u64> + Clone {
        self.gpus.of(self.size()).map(Device::free)
    }

    /// The largest requests for GPUs that it could grant: the rest of each shared one, and all the whole ones.
    pub(super) fn gpu_offers(&self) -> impl Iterator<Item = u64> {
        let whole: u64 = self.free_gpus().filter(|free| *free == WHOLE_GPU).sum();
        let parts = self.free_gpus().filter(|free| (1..WHOLE_GPU).contains(free));
        let has_parts = parts.clone().next().is_some();
        parts.chain((whole > 0 || !has_parts).then_some(whole))
    }

    /// What victims must free here for such a task. More than it asks for, if the node is overfull.
    pub(crate) fn lack(&self, request: &Resources) -> Resources {
        self.settled.of_those_in(request).plus(request).minus(self.size())
    }

    /// How many tasks must go before another may start.
    pub(crate) fn slots_lacking(&self) -> usize {
        (self.settled_tasks + 1).saturating_sub(self.spec.max_tasks as usize)
    }

    /// Gives room to a task that is neither running nor held here yet.
    pub(crate) fn take(&mut self, request: &Resources, devices: u64) {
        self.free.subtract(request);
        self.slots = self.slots.saturating_sub(1);
        self.gpus.update(devices, request, |device, amount| device.live += amount);
        self.expect(request, devices);
    }

    /// Notes that a task will be here once the node has settled.
    pub(crate) fn expect(&mut self, request: &Resources, devices: u64) {
        self.settled.add(request);
        self.settled_tasks += 1;
        self.gpus.update(devices, request, |device, amount| device.projected += amount);
    }

    /// Notes that a task will not be here once the node has settled.
    pub(crate) fn expect_back(&mut self, request: &Resources, devices: u64) {
        self.settled.subtract(request);
        self.settled_tasks = self.settled_tasks.saturating_sub(1);
        self.gpus.update(devices, request, |device, amount| {
            device.projected = device.projected.saturating_sub(amount)
        });
        self.is_clearing = true;
    }

    /// The room that is free now, and will also be spare when the node has come to be `later`.
    pub(super) fn sparing(&self, later: &Self) -> Self {
        let mut space = self.clone();
        space.free.lower_to(&later.coming());
        space.slots = space.slots.min((self.spec.max_tasks as usize).saturating_sub(later.settled_tasks));
        space.gpus.raise_to(&later.gpus);
        space
    }
}

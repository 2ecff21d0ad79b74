//! The free resources of one node, now and once its stopping tasks are gone.

use std::sync::Arc;

use allot_model::Resources;
use allot_state::{Device, Gpus, Node, NodeSpec, WHOLE_GPU, device_count, per_device};

use crate::need::{TaskSize, copies_in};

#[derive(Clone, PartialEq)]
pub(crate) struct NodeInfo {
    pub(crate) spec: Arc<NodeSpec>,
    /// The resources that are neither in use nor needed by a nomination.
    pub(crate) free: Resources,
    pub(crate) slots: usize,
    pub(crate) gpus: Gpus,
    /// The node's usage once its stopping tasks are gone and its nominated tasks have started.
    pub(crate) projected: Resources,
    projected_slots: usize,
    pub(crate) has_stopping: bool,
}

impl NodeInfo {
    pub(super) fn of(node: &Node) -> Self {
        Self {
            spec: node.spec.clone(),
            free: node.free(),
            slots: node.free_slots(),
            gpus: node.gpus.clone(),
            projected: node.usage.projected(),
            projected_slots: node.projected_slots(),
            has_stopping: !node.usage.stopping.is_zero(),
        }
    }

    pub(crate) fn empty(spec: Arc<NodeSpec>) -> Self {
        Self {
            free: spec.capacity.clone(),
            slots: spec.max_tasks as usize,
            gpus: Gpus::unused(spec.faulty_gpus()),
            projected: Resources::ZERO,
            projected_slots: 0,
            has_stopping: false,
            spec,
        }
    }

    pub(crate) fn size(&self) -> &Resources {
        &self.spec.capacity
    }

    /// How many tasks of size `request` the node could run if it were empty. Faulty GPUs do not count.
    pub(super) fn copies_when_empty(&self, request: &Resources) -> u64 {
        copies_in(&self.spec.usable_capacity(), self.spec.max_tasks, request)
    }

    /// This node once its stopping tasks are gone and its nominated tasks have started.
    pub(super) fn after_stops(&self) -> Self {
        let mut info = self.clone();
        info.free = self.projected_free();
        info.slots = (self.spec.max_tasks as usize).saturating_sub(self.projected_slots);
        let all = (0..device_count(self.size()).min(u64::BITS as usize)).map(|at| 1 << at).sum();
        info.gpus.update(all, &Resources::ZERO, |device, _| device.live = device.projected);
        info
    }

    pub(crate) fn projected_free(&self) -> Resources {
        self.size().minus(&self.projected)
    }

    pub(crate) fn slots_of(&self, task: TaskSize) -> usize {
        self.spec.slots_of(task.is_exclusive)
    }

    /// The GPUs that the task would get, as a bit mask, if it can start here now.
    pub(crate) fn fit(&self, task: TaskSize) -> Option<u64> {
        self.fit_on(task, 0)
    }

    /// As [`Self::fit`], using only GPUs that have `at_least` this much free.
    pub(super) fn fit_on(&self, task: TaskSize, at_least: u64) -> Option<u64> {
        let fits = self.slots >= self.slots_of(task) && task.request.fits_in(&self.free);
        if fits { self.devices(task.request, Device::free, at_least) } else { None }
    }

    /// As [`Self::fit`], against the projected usage.
    pub(crate) fn projected_fit(&self, task: TaskSize) -> Option<u64> {
        let fits = self.slots_lacking(task) == 0 && task.request.fits_in(&self.projected_free());
        if fits { self.projected_devices(task.request) } else { None }
    }

    pub(crate) fn projected_devices(&self, request: &Resources) -> Option<u64> {
        self.devices(request, Device::free_after_stops, 0)
    }

    /// Chooses the fullest GPUs that have enough `available`. Among equals, the GPUs with the least live
    /// usage win, since they are free soonest.
    fn devices(&self, request: &Resources, available: fn(Device) -> u64, at_least: u64) -> Option<u64> {
        let count = device_count(request);
        if count == 0 {
            return Some(0);
        }
        let devices =
            self.gpus.of(self.size()).enumerate().map(|(at, device)| (available(device), device.live, at));
        let mut usable: Vec<_> =
            devices.filter(|(available, ..)| *available >= per_device(request).max(at_least)).collect();
        usable.sort_unstable();
        Some(usable.get(..count)?.iter().map(|(.., at)| 1 << at).sum())
    }

    pub(super) fn free_gpus(&self) -> impl Iterator<Item = u64> + Clone {
        self.gpus.of(self.size()).map(Device::free)
    }

    /// The node's GPU grants, which are the largest GPU requests that it could satisfy: the free part of each
    /// shared GPU, and all the whole GPUs together.
    pub(super) fn gpu_grants(&self) -> impl Iterator<Item = u64> {
        let whole: u64 = self.free_gpus().filter(|free| *free == WHOLE_GPU).sum();
        let parts = self.free_gpus().filter(|free| (1..WHOLE_GPU).contains(free));
        let has_parts = parts.clone().next().is_some();
        parts.chain((whole > 0 || !has_parts).then_some(whole))
    }

    /// What victims must free here for a task of size `request`. On an overfull node, that is more than the
    /// request.
    pub(crate) fn lack(&self, request: &Resources) -> Resources {
        self.projected.of_those_in(request).plus(request).minus(self.size())
    }

    /// How many task slots must be freed before the task may start.
    pub(crate) fn slots_lacking(&self, task: TaskSize) -> usize {
        (self.projected_slots + self.slots_of(task)).saturating_sub(self.spec.max_tasks as usize)
    }

    /// Whether the projected usage has more task slots than the node does.
    pub(crate) fn is_over_its_slots(&self) -> bool {
        self.projected_slots > self.spec.max_tasks as usize
    }

    /// Allocates resources to a task that is neither running nor nominated here yet.
    pub(crate) fn take(&mut self, task: TaskSize, devices: u64) {
        self.free.subtract(task.request);
        self.slots = self.slots.saturating_sub(self.slots_of(task));
        self.gpus.update(devices, task.request, |device, amount| device.live += amount);
        self.add_projected(task, devices);
    }

    /// Adds a task to the projected usage.
    pub(crate) fn add_projected(&mut self, task: TaskSize, devices: u64) {
        self.projected.add(task.request);
        self.projected_slots += self.slots_of(task);
        self.gpus.update(devices, task.request, |device, amount| device.projected += amount);
    }

    /// Removes a task from the projected usage.
    pub(crate) fn remove_projected(&mut self, task: TaskSize, devices: u64) {
        self.projected.subtract(task.request);
        self.projected_slots = self.projected_slots.saturating_sub(self.slots_of(task));
        self.gpus.update(devices, task.request, |device, amount| {
            device.projected = device.projected.saturating_sub(amount)
        });
        self.has_stopping = true;
    }

    /// This node, with only those free resources that will also be spare when the node is as `later`
    /// describes.
    pub(super) fn excluding(&self, later: &Self) -> Self {
        let mut info = self.clone();
        info.free.lower_to(&later.projected_free());
        info.slots = info.slots.min((self.spec.max_tasks as usize).saturating_sub(later.projected_slots));
        info.gpus.raise_to(&later.gpus);
        info
    }
}

//! The usage of a node's GPUs, device by device. A task has some whole devices or part of one, and a bit mask
//! says which.

use allot_model::{Resource, Resources, limits};

/// One GPU, in the unit of requests.
pub const WHOLE_GPU: u64 = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gpus {
    /// The usage of each device. Trailing idle devices are left out.
    devices: Vec<Device>,
    /// A mask of the devices that take no new task. The tasks that they have keep running.
    pub(crate) faulty: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub live: u64,
    /// The usage once the stopping attempts have gone and the nominated tasks have started.
    pub projected: u64,
}

impl Device {
    /// The amount that no attempt uses and no nomination needs.
    pub fn free(self) -> u64 {
        WHOLE_GPU.saturating_sub(self.live.max(self.projected))
    }

    /// The amount that no attempt uses.
    pub fn idle(self) -> u64 {
        WHOLE_GPU.saturating_sub(self.live)
    }

    pub fn free_after_stops(self) -> u64 {
        WHOLE_GPU.saturating_sub(self.projected)
    }
}

/// How many devices a node has or a task needs.
pub fn device_count(amounts: &Resources) -> usize {
    amounts.get(&Resource::Gpu).div_ceil(WHOLE_GPU).min(limits::GPUS_PER_NODE + 1) as usize
}

/// The amount that a task takes of each of its devices.
pub fn per_device(request: &Resources) -> u64 {
    request.get(&Resource::Gpu).min(WHOLE_GPU)
}

pub fn device_indexes(mask: u64) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(mask), |rest| Some(rest & rest.wrapping_sub(1)))
        .take_while(|rest| *rest != 0)
        .map(|rest| rest.trailing_zeros() as usize)
}

impl Gpus {
    pub fn unused(faulty: u64) -> Self {
        Self { devices: Vec::new(), faulty }
    }

    /// Every device of a node with this capacity. A faulty one appears full, whatever ends on it.
    pub fn of(&self, capacity: &Resources) -> impl Iterator<Item = Device> + Clone {
        let count = (capacity.get(&Resource::Gpu) / WHOLE_GPU).min(limits::GPUS_PER_NODE);
        (0..count as usize).map(|at| match (self.faulty >> at) & 1 {
            0 => self.devices.get(at).copied().unwrap_or_default(),
            _ => Device { live: WHOLE_GPU, projected: WHOLE_GPU },
        })
    }

    /// Whether the mask names the right number of devices, and enough of each is `available`.
    pub fn can_give(
        &self,
        mask: u64,
        request: &Resources,
        capacity: &Resources,
        available: fn(Device) -> u64,
    ) -> bool {
        let has_enough = |device| available(device) >= per_device(request);
        mask.count_ones() as usize == device_count(request)
            && device_indexes(mask).all(|at| self.of(capacity).nth(at).is_some_and(has_enough))
    }

    /// Calls `change` for each device in the mask, with the amount that the task takes of it.
    pub fn update(&mut self, mask: u64, request: &Resources, change: impl Fn(&mut Device, u64)) {
        for at in device_indexes(mask) {
            self.devices.resize(self.devices.len().max(at + 1), Device::default());
            change(&mut self.devices[at], per_device(request));
        }
        while self.devices.pop_if(|device| *device == Device::default()).is_some() {}
    }

    /// Raises each device's usage to at least that of the same device in `other`.
    pub fn raise_to(&mut self, other: &Self) {
        self.devices.resize(self.devices.len().max(other.devices.len()), Device::default());
        for (own, other) in self.devices.iter_mut().zip(&other.devices) {
            *own = Device { live: own.live.max(other.live), projected: own.projected.max(other.projected) };
        }
    }
}

//! Groups whose tasks each have a node to themselves.
//!
//! Such a task must be charged for its whole node, but caps, shares and budgets need its size before a node is chosen.
//! So the leader first chooses a size of node for the group. That raises the group's request to that size, and keeps
//! its tasks off larger nodes.

use serde::{Deserialize, Serialize};

use crate::{GroupSpec, Resource, Resources};

/// A node's CPU, memory and GPUs. The derived order compares GPUs first, since they are the dearest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Hardware {
    pub gpu: u64,
    pub cpu: u64,
    pub memory: u64,
}

impl Hardware {
    pub fn of(resources: &Resources) -> Self {
        let [gpu, cpu, memory] =
            [Resource::Gpu, Resource::Cpu, Resource::Memory].map(|it| resources.get(&it));
        Self { gpu, cpu, memory }
    }

    pub fn resources(self) -> Resources {
        [(Resource::Gpu, self.gpu), (Resource::Cpu, self.cpu), (Resource::Memory, self.memory)]
            .into_iter()
            .collect()
    }

    pub fn fits_in(self, other: Self) -> bool {
        self.gpu <= other.gpu && self.cpu <= other.cpu && self.memory <= other.memory
    }
}

/// What the leader has chosen for an `exclusive` group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSize {
    /// The request as it was submitted.
    pub asked: Resources,
    /// The largest node that a task may take.
    pub largest: Hardware,
}

impl GroupSpec {
    /// The request as it was submitted.
    pub fn asked(&self) -> &Resources {
        self.node_size.as_ref().map_or(&self.request, |size| &size.asked)
    }

    /// The largest node that a task may take, if there is a limit. An `exclusive` group that has no size yet may take
    /// none.
    pub fn largest_node(&self) -> Option<Hardware> {
        self.exclusive.then(|| self.node_size.as_ref().map(|size| size.largest).unwrap_or_default())
    }

    /// Gives the tasks the nodes from `smallest` to `largest`. The group must have no live attempt and no nomination.
    pub fn set_node_size(&mut self, smallest: Hardware, largest: Hardware) {
        self.forget_node_size();
        self.node_size = Some(NodeSize { asked: self.request.clone(), largest }.into());
        self.request.raise_to(&smallest.resources());
    }

    /// Restores the request as it was submitted. The group must have no live attempt and no nomination.
    pub fn forget_node_size(&mut self) {
        if let Some(size) = self.node_size.take() {
            self.request = size.asked;
        }
    }
}

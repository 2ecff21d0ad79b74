//! The unit of scheduling: one task, or a whole gang.

use std::cmp::Reverse;
use std::time::Duration;

use allot_model::{Filter, JobSpec, Resource, Resources};
use allot_state::{Job, NodeSpec, State, WHOLE_GPU, device_count};

/// The resources that must be found all at once. For fair shares, caps and ordering, a gang counts as one
/// task that requests `total`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Need {
    pub(crate) total: Resources,
    /// One part for each group, largest request first.
    pub(crate) parts: Vec<Part>,
    pub(crate) time_limit: Option<Duration>,
}

/// The tasks of one group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Part {
    /// The index of the group, counted from the gang's first group.
    pub(crate) offset: u32,
    pub(crate) count: u32,
    pub(crate) request: Resources,
    pub(crate) filter: Filter,
}

impl Part {
    /// Whether one task of this part could run on the node if the node were empty.
    pub(crate) fn could_run_on(&self, node: &NodeSpec) -> bool {
        self.request.fits_in(&node.capacity) && node.passes(&self.filter)
    }
}

impl Need {
    pub(crate) fn of(state: &State, job: &Job, group: u32) -> Self {
        Self::new(&job.spec, group, |group| state.filter(job, group))
    }

    pub(crate) fn new(spec: &JobSpec, group: u32, filter: impl Fn(u32) -> Filter) -> Self {
        let unit = spec.unit_of(group);
        let is_gang = spec.gang_of(group).is_some();
        let mut need = Self { total: Resources::ZERO, parts: Vec::new(), time_limit: Some(Duration::ZERO) };
        for (at, offset) in unit.zip(0..) {
            let own = &spec.groups[at as usize];
            let count = if is_gang { own.count } else { 1 };
            need.total.add_times(&own.request, count.into());
            need.time_limit = need.time_limit.zip(own.time_limit).map(|(a, b)| a.max(b));
            need.parts.push(Part { offset, count, request: own.request.clone(), filter: filter(at) });
        }
        need.parts.sort_by_key(|part| Reverse((part.request.get(&Resource::Gpu), part.request.clone())));
        need
    }

    /// The only task, or `None` for a gang of several tasks.
    pub(crate) fn one_task(&self) -> Option<&Part> {
        self.parts.first().filter(|part| self.parts.len() == 1 && part.count == 1)
    }

    pub(crate) fn tasks(&self) -> u64 {
        self.parts.iter().map(|part| u64::from(part.count)).sum()
    }
}

/// How many tasks of size `request` an empty node can run at once.
pub(crate) fn copies_in(size: &Resources, max_tasks: u32, request: &Resources) -> u64 {
    let on_gpus = match request.get(&Resource::Gpu) {
        part @ 1..WHOLE_GPU => device_count(size) as u64 * (WHOLE_GPU / part),
        _ => u64::MAX,
    };
    size.count_fitting(request).min(on_gpus).min(max_tasks.into())
}

/// The groups at which the job's needs start: each group that is in no gang, and the first group of each gang.
pub(crate) fn first_groups(job: &Job) -> impl Iterator<Item = u32> {
    (0..job.groups.len() as u32).filter(|&group| job.spec.unit_of(group).start == group)
}

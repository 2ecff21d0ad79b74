//! The unit of scheduling: one task, or a whole gang.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::{Filter, JobSpec, Name, Requirement, Resource, Resources};
use allot_state::{Job, NodeSpec, WHOLE_GPU, device_count};

/// The resources that must be found all at once. For fair shares, caps and ordering, a gang counts as one
/// task that requests `total`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Need {
    pub(crate) total: Resources,
    /// One part for each group, largest request first.
    pub(crate) parts: Vec<Part>,
    pub(crate) time_limit: Option<Duration>,
    /// The longest that any of the tasks keeps its resources, as reservations count it.
    pub(crate) longest_run: Option<Duration>,
    /// All the members of the gang must be on nodes that have the same value of this label. Each part's selector
    /// requires the label.
    pub(crate) within: Option<Name>,
}

/// The tasks of one group.
///
/// A rule about which nodes a task may use belongs in `filter`, and a rule about all the members together in
/// [`Need`]. How many members may share a node follows from `request` and the node's task slots.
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
    pub(crate) fn new(spec: &JobSpec, group: u32, filter: impl Fn(u32) -> Filter) -> Self {
        let unit = spec.unit_of(group);
        let is_gang = spec.gang_of(group).is_some();
        let mut need = Self {
            total: Resources::ZERO,
            parts: Vec::new(),
            time_limit: Some(Duration::ZERO),
            longest_run: Some(Duration::ZERO),
            within: spec.within_of(group).cloned(),
        };
        for (at, offset) in unit.zip(0..) {
            let own = &spec.groups[at as usize];
            let count = if is_gang { own.count } else { 1 };
            need.total.add_times(&own.request, count.into());
            need.time_limit = need.time_limit.zip(own.time_limit).map(|(a, b)| a.max(b));
            need.longest_run = need.longest_run.zip(own.longest_run()).map(|(a, b)| a.max(b));
            need.parts.push(Part { offset, count, request: own.request.clone(), filter: filter(at) });
        }
        need.parts.sort_by_key(|part| Reverse((part.request.get(&Resource::Gpu), part.request.clone())));
        need
    }

    /// This need, kept off the nodes that have these names.
    pub(crate) fn avoiding(mut self, nodes: &BTreeSet<Name>) -> Self {
        self.parts.iter_mut().for_each(|part| part.filter.avoided.clone_from(nodes));
        self
    }

    /// This need, kept to the nodes that have this value of its `within` label. The result has no `within`.
    pub(crate) fn in_domain(&self, value: &str) -> Self {
        let mut need = self.clone();
        if let Some(label) = need.within.take() {
            let test = Requirement { values: [value.to_owned()].into(), ..Requirement::exists(&label) };
            need.parts.iter_mut().for_each(|part| _ = part.filter.selector.0.insert(test.clone()));
        }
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

//! One reservation of nodes, with each of those nodes as it will be once the reserver has started.

use std::sync::Arc;

use allot_model::{NodeId, Resource, Resources, SlipCause, Timestamp};
use allot_state::{Device, Job, Reservation, TaskPlacement};
use rustc_hash::FxHashSet;

use super::planning::by_node;
use super::timeline::{Load, Timelines};
use super::{Context, start_of};
use crate::need::{Need, TaskSize};
use crate::nodes::NodeInfo;
use crate::nodes::picker::{Fit, ReservedNodes};
use crate::order::shorter_jobs_overtake;

pub(super) struct Reserver {
    pub(super) reservation: Reservation,
    /// The nodes at the start, with the reserver on them.
    later: ReservedNodes,
    /// The same with less to spare, if only part of what is spare is offered to a task.
    rationed: Option<ReservedNodes>,
    /// The nodes that have changed since they were put in `later`.
    changed: FxHashSet<NodeId>,
    /// Why the last task that may have taken the reserver's resources in this round was allowed to.
    pub(super) overtaken_by: Option<SlipCause>,
    /// Whether a change to a node may have broken the reservation.
    pub(super) is_in_doubt: bool,
    /// Whether one of the nodes has changed since the last review.
    pub(super) has_news: bool,
    /// This is `None` for a reservation that has only been read from the state.
    pub(super) last_review: Option<Review>,
}

pub(super) struct Review {
    pub(super) need: Arc<Need>,
    /// The log time, and the pool's count of changes to nodes.
    pub(super) as_of: (Timestamp, u64),
    /// The log times from which the reserved nodes may all be read again, and others may be searched.
    pub(super) read_from: Timestamp,
    pub(super) search_from: Timestamp,
}

impl Reserver {
    pub(super) fn new(reservation: Reservation) -> Self {
        Self {
            changed: reservation.nodes.iter().copied().collect(),
            reservation,
            later: ReservedNodes::default(),
            rationed: None,
            overtaken_by: None,
            is_in_doubt: false,
            has_news: false,
            last_review: None,
        }
    }

    pub(super) fn places(&self) -> &[TaskPlacement] {
        self.reservation.terms.as_ref().map_or(&[], |terms| &terms.places)
    }

    fn places_on(&self, node: NodeId) -> &[TaskPlacement] {
        let places = self.places();
        &places[places.partition_point(|own| own.node < node)..places.partition_point(|own| own.node <= node)]
    }

    pub(super) fn is_open_ended(&self) -> bool {
        self.reservation.terms.as_ref().is_some_and(|terms| terms.is_open_ended)
    }

    pub(super) fn shares_a_node_with(&self, other: &Self) -> bool {
        self.reservation.nodes.iter().any(|node| other.has(*node))
    }

    fn has(&self, node: NodeId) -> bool {
        self.reservation.nodes.binary_search(&node).is_ok()
    }

    /// The nodes, with only that left free which a task may use beyond the start.
    pub(super) fn offered(&self) -> &ReservedNodes {
        self.rationed.as_ref().unwrap_or(&self.later)
    }

    pub(super) fn note_change(&mut self, node: NodeId) {
        if self.has(node) {
            self.changed.insert(node);
        }
    }

    pub(super) fn read_changed_nodes(&mut self, context: Context) {
        self.overtaken_by = None;
        if !self.changed.is_empty()
            && let Some(job) = context.state.jobs().get(self.reservation.job)
            && let Some(mut timelines) = Timelines::new(job, self.reservation.group, context)
        {
            self.has_news = true;
            self.project_changed(job, &mut timelines, context);
        }
    }

    /// Works out `later` afresh, after a review.
    pub(super) fn project(&mut self, job: &Job, timelines: &mut Timelines, context: Context) {
        self.later.clear();
        self.rationed = None;
        self.changed = self.reservation.nodes.iter().copied().collect();
        self.project_changed(job, timelines, context);
        (self.is_in_doubt, self.has_news, self.overtaken_by) = (false, false, None);
    }

    fn project_changed(&mut self, job: &Job, timelines: &mut Timelines, context: Context) {
        let queue = context.state.queues().get(job.queue);
        if queue.is_some_and(|queue| shorter_jobs_overtake(queue.settings.order)) {
            self.rationed.get_or_insert_default();
        }
        let start = start_of(&self.reservation);
        for node in std::mem::take(&mut self.changed) {
            let Some(timeline) = timelines.read(node) else {
                self.is_in_doubt = true;
                continue;
            };
            let mut later = timeline.at(start);
            let is_short = !Load::add_to(&mut later, job, self.places_on(node)).shortage(&later).is_none();
            let is_another = self.later.get(&node).is_some_and(|old| !Arc::ptr_eq(&old.spec, &later.spec));
            self.is_in_doubt |= is_another || is_short && start.is_some();
            self.later.insert(node, later);
            self.change_node(node, |_| {});
        }
    }

    /// Changes what the node will have at the start. Returns false if it is not one of the reserved nodes.
    pub(super) fn change_node(&mut self, node: NodeId, change: impl FnOnce(&mut NodeInfo)) -> bool {
        let Some(later) = self.later.get_mut(&node) else { return false };
        change(later);
        if let Some(rationed) = &mut self.rationed {
            rationed.insert(node, with_half_its_spare(later));
        }
        true
    }

    /// Whether the reserver's places on the node would still fit after `change`. Other nodes always do.
    pub(super) fn allows(&self, node: NodeId, job: &Job, change: impl FnOnce(&mut NodeInfo)) -> bool {
        let Some(mut later) = self.later.get(&node).cloned() else { return true };
        change(&mut later);
        Load::of(job, self.places_on(node)).shortage(&later).is_none()
    }

    pub(super) fn due_places(&self, Context { state, pool, now, .. }: Context) -> Option<Vec<Fit>> {
        self.reservation.promise().filter(|start| *start <= now)?;
        let job = state.jobs().get(self.reservation.job)?;
        let mut fits = Vec::new();
        for (node, here) in by_node(self.places()) {
            let mut info = pool.nodes.info(node)?.clone();
            for &TaskPlacement { group, count, devices, .. } in here {
                let size = TaskSize::of(job.spec.groups.get(group as usize)?);
                for _ in 0..count {
                    info.fit(size)
                        .filter(|_| info.gpus.can_give(devices, size.request, info.size(), Device::free))?;
                    info.take(size, devices);
                    fits.push(Fit { offset: group.checked_sub(self.reservation.group)?, node, devices });
                }
            }
        }
        Some(fits)
    }
}

/// Under `shortest_first`, a task that will outlast the reserver's start may take only half of what is then spare.
/// The rest stays for the shorter jobs that are next in turn. GPUs are too few to divide.
fn with_half_its_spare(later: &NodeInfo) -> NodeInfo {
    let spare = later.projected_free();
    let kept = spare.iter().filter(|(resource, _)| *resource != Resource::Gpu);
    let mut info = later.clone();
    info.projected.add(&Resources::from_iter(kept.map(|(resource, amount)| (resource, amount / 2))));
    info
}

//! Keeps users' changes from breaking reservations, and records the promises that have slipped.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::{AttemptId, GroupSpec, JobId, Name, NodeId, Resources, Timestamp};

use crate::constants::{BACKFILL_WITHOUT_PROMISE, PUNCTUALITY};
use crate::{
    Attempt, Job, Node, Reservation, ResourceUsage, Slip, State, TaskPlacement, WHOLE_GPU, device_indexes,
    per_device,
};

/// What some tasks on one node take.
#[derive(Default)]
struct Footprint {
    resources: Resources,
    tasks: usize,
    /// Whether one of the tasks must have the node to itself.
    has_exclusive: bool,
    /// The amount of each GPU, by its position.
    devices: BTreeMap<usize, u64>,
}

impl Footprint {
    fn add(&mut self, group: &GroupSpec, devices: u64, count: u32) {
        let request = &group.request;
        self.has_exclusive |= group.exclusive;
        self.resources.add_times(request, count.into());
        self.tasks += count as usize;
        device_indexes(devices).for_each(|at| *self.devices.entry(at).or_default() += per_device(request));
    }
}

fn outlasts(attempt: &Attempt, group: &GroupSpec, horizon: Timestamp) -> bool {
    attempt.ends_by(group).is_none_or(|end| end >= horizon)
}

impl State {
    pub(super) fn record_slip(&mut self, slip: Slip) {
        if self.jobs.get(slip.job).is_some_and(|job| job.is_live())
            && let Some(job) = self.jobs.get_mut(slip.job)
        {
            job.slip = Some(slip.into());
        }
    }

    /// The reservations that are still wanted, each with its pool and its job.
    fn wanted_reservations(&self) -> impl Iterator<Item = (&Name, &Reservation, &Job)> {
        let all = self.reservations.iter().flat_map(|(pool, all)| all.iter().map(move |one| (pool, one)));
        all.filter_map(|(pool, reservation)| {
            let job = self.jobs.get(reservation.job).filter(|job| reservation.is_wanted_by(job))?;
            Some((pool, reservation, &**job))
        })
    }

    /// Checks the time limits that the live attempts of `old` have now. An error names a job whose reservation they
    /// would delay.
    pub(super) fn check_extension(&self, old: &Job) -> Result<(), JobId> {
        let is_changed = |job: &Job| {
            old.spec.groups.iter().zip(&job.spec.groups).any(|(old, new)| old.time_limit != new.time_limit)
        };
        let Some(job) = self.jobs.get(old.id).filter(|job| is_changed(job)) else { return Ok(()) };
        for (pool, reservation, reserver) in self.wanted_reservations() {
            // A user may delay their own waiting work, as long as no start has been promised for it.
            let binds = reserver.user != job.user || reservation.promise().is_some();
            let Some(terms) = reservation.terms.as_ref().filter(|_| binds) else { continue };
            let horizon = terms.start.unwrap_or(self.clock + BACKFILL_WITHOUT_PROMISE) + PUNCTUALITY;
            let mut extended = BTreeMap::<NodeId, Footprint>::new();
            for (id, attempt) in job.live_attempts() {
                let [old, new] = [old, job].map(|job| &job.spec.groups[id.task.group as usize]);
                let is_in_pool = || self.nodes.get(attempt.node).is_some_and(|node| node.spec.pool == *pool);
                if outlasts(attempt, new, horizon) && !outlasts(attempt, old, horizon) && is_in_pool() {
                    extended.entry(attempt.node).or_default().add(new, attempt.devices, 1);
                }
            }
            let crowds_node = |places: &[TaskPlacement]| {
                let found = self.nodes.get(places[0].node).zip(extended.get(&places[0].node));
                found.is_some_and(|(node, extended)| {
                    self.crowds_out(node, extended, (reserver, places), horizon)
                })
            };
            let resources =
                extended.values().fold(Resources::ZERO, |sum, on_node| sum.plus(&on_node.resources));
            let delays = terms.places.chunk_by(|a, b| a.node == b.node).any(crowds_node)
                || self.keeps_over_cap((job, &resources), (reserver, reservation.group), pool);
            ensure!(!delays, reserver.id);
        }
        Ok(())
    }

    /// Whether the `extended` attempts are part of why the reserver's places on the node will not fit at `horizon`.
    fn crowds_out(
        &self,
        node: &Node,
        extended: &Footprint,
        (reserver, places): (&Job, &[TaskPlacement]),
        horizon: Timestamp,
    ) -> bool {
        let mut all = Footprint::default();
        for place in places {
            let group = reserver.spec.groups.get(place.group as usize);
            group.into_iter().for_each(|group| all.add(group, place.devices, place.count));
        }
        let contended = all.resources.of_those_in(&extended.resources);
        let shared_devices =
            Vec::from_iter(all.devices.keys().copied().filter(|at| extended.devices.contains_key(at)));
        for id in node.attempts.keys() {
            let found =
                self.jobs.get(id.task.job).and_then(|job| job.attempt(*id)).zip(self.jobs.spec_of(*id));
            if let Some((attempt, group)) = found.filter(|(attempt, group)| outlasts(attempt, group, horizon))
            {
                all.add(group, attempt.devices, 1);
            }
        }
        for nomination in &node.nominations {
            let group =
                self.jobs.get(nomination.job).and_then(|job| job.spec.groups.get(nomination.group as usize));
            group.into_iter().for_each(|group| all.add(group, nomination.devices, 1));
        }
        !all.resources.of_those_in(&contended).fits_in(&node.spec.capacity)
            || all.tasks > if all.has_exclusive { 1 } else { node.slots() }
            || shared_devices.iter().any(|at| all.devices[at] > WHOLE_GPU)
    }

    /// Whether the reserver waits for a cap that also counts `extended`, which are resources of `job`.
    fn keeps_over_cap(
        &self,
        (job, extended): (&Job, &Resources),
        (reserver, group): (&Job, u32),
        pool: &Name,
    ) -> bool {
        let mut amount = Resources::ZERO;
        for at in reserver.spec.unit_of(group) {
            let member = &reserver.spec.groups[at as usize];
            amount.add_times(&member.request.of_those_in(extended), reserver.spec.members_of(at).into());
        }
        let capacity = self.nodes.pools().get(pool).cloned().unwrap_or_default();
        let largest = self.queues.rules().largest(pool, &capacity);
        let counted = |usage: &ResourceUsage| usage.live.plus(&usage.nominated);
        let covers_job = |id| self.queues.ancestors(job.queue).any(|above| above.id == id);
        self.queues.ancestors(reserver.queue).filter(|queue| covers_job(queue.id)).any(|queue| {
            let exceeds = |user| self.queues.exceeds_cap(queue, user, (pool, &largest), &amount, counted);
            exceeds(None) || job.user == reserver.user && exceeds(Some(&job.user))
        })
    }

    /// The grace period of an attempt that is cancelled with `asked`. A task that ignores SIGTERM runs for all of it,
    /// so it may not reach past a promised start that relies on the attempt's end.
    pub(super) fn grace_within_reservations(&self, id: AttemptId, asked: Duration) -> Duration {
        let found = || self.jobs.get(id.task.job)?.attempt(id).zip(self.jobs.spec_of(id));
        let Some((attempt, group)) = (asked > GroupSpec::DEFAULT_GRACE).then(found).flatten() else {
            return asked;
        };
        let here =
            self.wanted_reservations().filter(|(_, it, _)| it.nodes.binary_search(&attempt.node).is_ok());
        let starts = here.filter_map(|(_, reservation, _)| reservation.promise());
        let relying = starts.filter(|start| !outlasts(attempt, group, *start + PUNCTUALITY));
        relying.map(|start| start.since(self.clock).max(GroupSpec::DEFAULT_GRACE)).fold(asked, Duration::min)
    }
}

//! Decides when a queue is starved, that is, below its guarantee or its fair-share threshold.
//!
//! While a queue is starved its starvation clock runs. Once the clock has fired, the queue may preempt until
//! it is no longer starved.

use allot_model::{Clock, PreemptionSettings, Resource, Resources, Timeout, Timestamp};
use allot_state::{ClockId, Queue, Queues};

use crate::bounds::{Entitlement, Limit, QueueLimits};

pub(crate) fn timeout(settings: &PreemptionSettings, clock: Clock) -> Timeout {
    match clock {
        Clock::Guarantee => settings.guarantee_timeout,
        Clock::FairShare => settings.fair_share_timeout,
    }
}

/// The running starvation clocks, each with the log time at which it fires.
pub fn clocks(queues: &Queues) -> impl Iterator<Item = (&ClockId, Timestamp)> {
    queues.clocks().keys().filter_map(|id| Some((id, fires_at(queues, id)?)))
}

pub(crate) fn fires_at(queues: &Queues, id: &ClockId) -> Option<Timestamp> {
    timeout(&queues.get(id.queue)?.settings.preemption, id.clock).after(*queues.clocks().get(id)?)
}

/// The amounts below which one queue is starved in one pool.
pub(crate) struct Thresholds<'a> {
    queue: &'a Queue,
    guarantee: &'a Limit,
    entitlement: &'a Entitlement,
}

impl<'a> Thresholds<'a> {
    pub(crate) fn new(queue: &'a Queue, limits: &'a QueueLimits, entitlement: &'a Entitlement) -> Self {
        Self { queue, guarantee: &limits.guarantee, entitlement }
    }

    /// Whether the clock can ever fire. The root has no clocks, since it has no sibling to preempt.
    pub(crate) fn has(&self, clock: Clock) -> bool {
        self.queue.parent.is_some()
            && timeout(&self.queue.settings.preemption, clock) != Timeout::NEVER
            && (clock == Clock::FairShare || !self.guarantee.is_empty())
    }

    /// Whether the queue is starved for a waiting task that requests the resources in `request`.
    ///
    /// The queue must be below its threshold in every resource that limits the task. Otherwise a queue that
    /// has all its CPU would starve for ever for memory that it cannot use.
    pub(crate) fn is_under(&self, clock: Clock, usage: &Resources, request: &Resources) -> bool {
        self.is_short(clock, request, |resource| usage.get(&resource) < self.threshold(clock, &resource))
    }

    /// As [`Self::is_under`], for the whole of the fair share.
    pub(crate) fn is_under_share(&self, usage: &Resources, request: &Resources) -> bool {
        let share = &self.entitlement.share;
        self.is_short(Clock::FairShare, request, |resource| usage.get(&resource) < share.get(&resource))
    }

    fn is_short(&self, clock: Clock, request: &Resources, is_short: impl Fn(Resource) -> bool) -> bool {
        let Entitlement { share, demand } = self.entitlement;
        let limiting = || {
            let asked = request.iter().map(|(resource, _)| resource);
            asked.filter(|resource| match clock {
                Clock::Guarantee => self.guarantee.get(resource).is_some(),
                Clock::FairShare => share.get(resource) < demand.get(resource),
            })
        };
        match limiting().next() {
            Some(_) => limiting().all(is_short),
            None => request.iter().map(|(resource, _)| resource).any(is_short),
        }
    }

    pub(crate) fn amounts(&self, clock: Clock, request: &Resources) -> Resources {
        request.iter().map(|(resource, _)| (resource.clone(), self.threshold(clock, &resource))).collect()
    }

    fn threshold(&self, clock: Clock, resource: &Resource) -> u64 {
        let share = self.entitlement.share.get(resource);
        match clock {
            Clock::Guarantee => self.guarantee.get(resource).unwrap_or(0).min(share),
            Clock::FairShare => self.queue.settings.preemption.fair_share_threshold.of(share),
        }
    }
}

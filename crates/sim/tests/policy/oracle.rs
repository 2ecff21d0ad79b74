//! Checks by brute force whether some guarantee could still be met, trying every order of victims on every
//! node.

use std::collections::BTreeSet;

use allot_model::{JobId, NodeId, QueueId, QueueView, Resources, Rule};
use allot_state::{Job, Node, State};

use crate::reference::Reference;

/// Finds a waiting task with no gang, no GPU and no whole node, and a node on which preemption for a guarantee
/// would make it fit. The cluster must be at rest.
pub fn unmet_guarantee(state: &State, views: &[QueueView]) -> Option<(JobId, NodeId)> {
    for node in state.nodes().all().values().filter(|node| node.is_schedulable()) {
        let pool = &*node.spec.pool;
        let reference = Reference { state, pool, capacity: &state.nodes().pools()[pool] };
        let is_plain = |job: &Job| {
            job.spec.gang_of(0).is_none()
                && !job.spec.groups[0].exclusive
                && job.spec.groups[0].request.get(&allot_model::Resource::Gpu) == 0
        };
        for claimant in reference.jobs().filter(|job| job.groups[0].startable() > 0 && is_plain(job)) {
            // A task that already fits is yielding to a reservation.
            if reference.nodes_for(claimant).all(|open| open.id != node.id)
                || reference.fits(claimant, false) && reference.caps_allow(claimant)
            {
                continue;
            }
            let search = Search { reference: &reference, views, node, claimant };
            if search.succeeds(&mut Vec::new(), &mut BTreeSet::new()) {
                return Some((claimant.id, node.id));
            }
        }
    }
    None
}

struct Search<'a> {
    reference: &'a Reference<'a>,
    views: &'a [QueueView],
    node: &'a Node,
    claimant: &'a Job,
}

fn request(job: &Job) -> &Resources {
    &job.spec.groups[0].request
}

impl<'a> Search<'a> {
    fn succeeds(&self, victims: &mut Vec<&'a Job>, seen: &mut BTreeSet<Vec<JobId>>) -> bool {
        let mut ids: Vec<_> = victims.iter().map(|job| job.id).collect();
        ids.sort();
        if !seen.insert(ids) {
            return false;
        }
        if !victims.is_empty() && self.fits(victims) {
            return true;
        }
        let state = self.reference.state;
        state.jobs().live().filter(|job| job.spec.gang_of(0).is_none()).any(|job| {
            let is_open = |attempt: &allot_state::Attempt| {
                attempt.node == self.node.id
                    && !attempt.claim.is_some_and(|claim| {
                        claim.rule == Rule::Guarantee && claim.protects_in(state.generation())
                    })
            };
            let open = job.live_attempts().filter(|(_, attempt)| is_open(attempt)).count();
            if victims.iter().filter(|victim| victim.id == job.id).count() >= open
                || !self.is_eligible(job, victims)
            {
                return false;
            }
            victims.push(job);
            let succeeds = self.succeeds(victims, seen);
            victims.pop();
            succeeds
        })
    }

    fn fits(&self, victims: &[&Job]) -> bool {
        let Self { reference, claimant, .. } = self;
        let asked = request(self.claimant);
        let on_node =
            victims.iter().fold(self.node.usage.live.clone(), |usage, job| usage.minus(request(job)));
        let user_usage = |queue| {
            let own = victims
                .iter()
                .filter(|job| job.user == claimant.user && reference.is_below(job.queue, queue));
            own.fold(reference.usage_of(&claimant.user, queue), |usage, job| usage.minus(request(job)))
        };
        asked.fits_in(&self.node.spec.capacity.minus(&on_node))
            && reference
                .exclusive_on(self.node)
                .iter()
                .all(|id| victims.iter().any(|job| job.id == id.task.job))
            && reference.allowed(claimant.queue, asked, |queue| self.usage(queue, victims)) > 0
            && reference.allowed_a_user(claimant.queue, asked, user_usage) > 0
    }

    fn is_eligible(&self, victim: &Job, earlier: &[&Job]) -> bool {
        let reference = self.reference;
        let queues = self.reference.state.queues();
        let Some(own_side) = queues
            .ancestors(self.claimant.queue)
            .take_while(|queue| !reference.is_below(victim.queue, queue.id))
            .last()
        else {
            return false;
        };
        let mut other_side = queues
            .ancestors(victim.queue)
            .take_while(|queue| !reference.is_below(self.claimant.queue, queue.id));
        let asked = request(self.claimant);
        let [theirs, ours] =
            [victim, self.claimant].map(|job| queues.get(job.queue).unwrap().settings.preemption);
        theirs.preemptable
            && !theirs.observe_only
            && !ours.observe_only
            && self.is_within(own_side.id, &reference.usage(own_side.id).plus(asked), asked)
            && !other_side
                .any(|queue| self.is_within(queue.id, &self.usage(queue.id, earlier), request(victim)))
    }

    fn usage(&self, queue: QueueId, victims: &[&Job]) -> Resources {
        let below = victims.iter().filter(|job| self.reference.is_below(job.queue, queue));
        below.fold(self.reference.usage(queue), |usage, job| usage.minus(request(job)))
    }

    fn is_within(&self, queue: QueueId, usage: &Resources, request: &Resources) -> bool {
        let Reference { state, pool, capacity } = *self.reference;
        let queue = state.queues().get(queue).unwrap();
        let share = &self.views.iter().find(|view| view.path == queue.path).unwrap().pools[pool].share;
        let guarantee = queue.settings.bounds_in(pool).guaranteed;
        let named: Vec<_> = guarantee.iter().filter(|(resource, _)| request.get(resource) > 0).collect();
        !named.is_empty()
            && named.iter().all(|(resource, bound)| {
                usage.get(resource) <= bound.of(capacity.get(resource)).min(share.get(resource))
            })
    }
}

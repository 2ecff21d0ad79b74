//! Victims being told to stop, and the holds that keep their room.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{End, Event, JobId, NodeId, NominationId, Preempted, Resources, Rule};

use super::Step;
use crate::resource_usage::{Entry, Stake};
use crate::{Claim, Device, Nomination, Preemption, ResourceUsage, Stale, State, Stop, StopCause, Victims};

const PREEMPTIONS_KEPT: usize = 1000;

impl State {
    fn check_victims(&self, claim: &[Preemption], observed: bool) -> Result<(), Stale> {
        let mut seen = BTreeSet::new();
        let mut gangs = BTreeMap::new();
        for victim in claim.iter().flat_map(Preemption::attempts) {
            let job = self.jobs.get(victim.task.job).ok_or(Stale::VictimGone)?;
            if job.attempt(victim).is_none_or(|attempt| attempt.stop_cause.is_some()) || !seen.insert(victim)
            {
                return Err(Stale::VictimGone);
            }
            if job.attempt(victim).is_some_and(|attempt| attempt.protected)
                || self.queues.get(job.queue).is_none_or(|queue| {
                    let settings = queue.settings.preemption;
                    !settings.preemptable || settings.observe_only && !observed
                })
            {
                return Err(Stale::Protected);
            }
            gangs.extend(job.spec.gang_of(victim.task.group).map(|gang| ((job.id, gang.start), (job, gang))));
        }
        let mut members = gangs.into_values().flat_map(|(job, gang)| job.attempts_in(gang));
        if members.any(|(id, attempt)| attempt.stop_cause.is_none() && !seen.contains(&id)) {
            return Err(Stale::PartOfAGang);
        }
        if seen.is_empty() { Err(Stale::Needless) } else { Ok(()) }
    }

    /// Whether the claimant will be able to start once all that is leaving has left.
    fn check_hold(&self, node: NodeId, hold: &Nomination) -> Result<(), Stale> {
        let (job, node, pool) = self.site(hold.job, hold.group, node)?;
        let mut others = node.gpus.clone();
        others.update(hold.devices, &hold.request, |device, amount| device.projected -= amount);
        if !node.usage.projected().of_those_in(&hold.request).fits_in(&node.spec.capacity)
            || !node.has_settled_slots()
            || !others.can_give(hold.devices, &hold.request, &node.spec.capacity, Device::free_after_stops)
        {
            return Err(Stale::InsufficientResources);
        }
        let others = |footprint: &ResourceUsage| footprint.projected().minus(&hold.request);
        self.queues
            .cap_passed(job, pool, &hold.request, others)
            .map_or(Ok(()), |queue| Err(Stale::OverCap(queue)))
    }
}

impl Step<'_> {
    /// Of one task, or of each member of a gang. It takes effect whole or not at all, so nobody is stopped for a
    /// start that cannot happen.
    pub(super) fn preempt(&mut self, claim: &[Preemption]) -> Result<(), Stale> {
        let observed = claim.iter().any(|preemption| preemption.observed);
        if claim.iter().any(|preemption| preemption.observed != observed) {
            return Err(Stale::PartOfAGang);
        }
        self.state.check_victims(claim, observed)?;
        if !observed {
            // Something else may have ended since the victims were chosen.
            match self.state.check_start(&Vec::from_iter(claim.iter().map(Preemption::as_placement))) {
                Ok(()) => return Err(Stale::Needless),
                Err(Stale::InsufficientResources | Stale::OverCap(_)) => {}
                Err(stale) => return Err(stale),
            }
            let rules =
                claim.iter().flat_map(|preemption| &preemption.victims).map(|victims| victims.grounds.rule);
            let rule = rules.max_by_key(|rule| rule.strength()).ok_or(Stale::Needless)?;
            // Trying it on a copy is cheap, and cannot disagree with doing it.
            let mut after = self.state.clone();
            claim.iter().try_for_each(|preemption| after.displace(preemption, rule))?;
            *self.state = after;
        }
        for preemption in claim {
            preemption.victims.iter().for_each(|victims| self.record(preemption, victims));
        }
        Ok(())
    }

    fn record(&mut self, preemption: &Preemption, victims: &Victims) {
        let state = &mut *self.state;
        let Some(by_user) = state.jobs.get(preemption.job).map(|job| job.user.clone()) else { return };
        for &id in &victims.attempts {
            let Some(job) = state.jobs.get_mut(id.task.job) else { continue };
            let Some(attempt) = job.attempt_mut(id) else { continue };
            // What is only observed goes on being a victim, round after round, but is told of once.
            if preemption.observed && std::mem::replace(&mut attempt.observed, true) {
                continue;
            }
            let Some(node) = state.nodes.get(attempt.node) else { continue };
            let ran_ms = state.clock.0.saturating_sub(attempt.started_at.0);
            let record = Arc::new(Preempted {
                ran_ms,
                queue: job.queue_path.clone(),
                time: state.stamp,
                job: job.id,
                group: job.spec.groups[id.task.group as usize].name.clone(),
                index: id.task.index,
                attempt: id.number,
                node: node.spec.name.clone(),
                by_job: preemption.job,
                by_user: by_user.clone(),
                grounds: victims.grounds.clone(),
                observed: preemption.observed,
            });
            job.remember(record.clone());
            if state.preemptions.len() >= PREEMPTIONS_KEPT {
                state.preemptions.pop_front();
            }
            state.preemptions.push_back(record.clone());
            self.events.push(Event::TaskPreempted(record));
        }
    }
}

impl State {
    /// Stops the victims and holds their room. After an error, the state is of no use.
    fn displace(&mut self, preemption: &Preemption, rule: Rule) -> Result<(), Stale> {
        let Preemption { job: id, group, node: node_id, devices, .. } = *preemption;
        let (job, node, _) = self.site(id, group, node_id)?;
        let request = job.spec.groups[group as usize].request.clone();
        let mut own_room = node.free();
        for victim in preemption.attempts().filter(|victim| node.attempts.contains_key(victim)) {
            own_room.add(self.jobs.spec_of(victim).map_or(&Resources::ZERO, |spec| &spec.request));
        }
        let hold = Nomination {
            id: self.nodes.next_hold_id(),
            job: id,
            group,
            leans: !request.fits_in(&own_room),
            request,
            devices,
            claim: Claim { rule, generation: self.generation },
            victims: 0,
            covered: Resources::ZERO,
        };
        let departure = StopCause::Preempted { node: node_id, hold: hold.id };
        self.add_hold(node_id, hold.clone());
        for victims in &preemption.victims {
            let stop = Stop { end: End::Preempted, grace: victims.grace };
            victims.attempts.iter().for_each(|victim| self.stop(*victim, stop, Some(departure)));
        }
        self.check_hold(node_id, &hold)
    }

    /// A gang's holds are of no use without each other.
    pub(super) fn release_nomination(&mut self, job: JobId, id: NominationId) {
        let gang = self.remove_hold(job, id).and_then(|hold| self.jobs.get(job)?.spec.gang_of(hold.group));
        let Some(gang) = gang else { return };
        let fellows = self.nodes.nominations_of(job).filter(|(_, hold)| gang.contains(&hold.group));
        Vec::from_iter(fellows.map(|(_, hold)| hold.id))
            .into_iter()
            .for_each(|id| drop(self.remove_hold(job, id)));
    }

    /// After the queue file has changed: gives up the holds on nodes that their tasks may no longer use.
    pub(super) fn release_forbidden_holds(&mut self) {
        for node in self.nodes.all().clone().values() {
            for hold in &node.nominations {
                if self.site(hold.job, hold.group, node.id).is_err() {
                    self.release_nomination(hold.job, hold.id);
                }
            }
        }
    }

    pub(crate) fn add_hold(&mut self, node: NodeId, hold: Nomination) {
        self.book(hold.job, hold.group, (node, hold.devices), Entry::Add(Stake::Held, 1));
        self.nodes.add_hold(node, hold);
    }

    pub(super) fn remove_hold(&mut self, job: JobId, id: NominationId) -> Option<Nomination> {
        let (node, hold) = self.nodes.remove_hold(job, id)?;
        self.book(job, hold.group, (node, hold.devices), Entry::Remove(Stake::Held));
        Some(hold)
    }
}

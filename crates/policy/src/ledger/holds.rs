//! Starts the tasks for which room is held.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{Filter, JobId, NodeId, NominationId, Resources};
use allot_state::{Device, Node, Nomination, State, TaskPlacement};
use rustc_hash::FxHashMap;

use super::accounts::{Accounts, Stakes};
use super::room::{Room, Seat};
use crate::need::Part;

#[derive(Default)]
pub(crate) struct Holds {
    /// Those that have any.
    nodes: FxHashMap<NodeId, Arc<Node>>,
    /// With each one's group.
    by_request: BTreeMap<Resources, BTreeMap<(JobId, NominationId), u32>>,
    /// The nodes that have changed, or on which a hold waits for something other than its victims.
    due: BTreeSet<NodeId>,
}

impl Holds {
    pub(super) fn read_node(&mut self, id: NodeId, node: Option<&Arc<Node>>) {
        if let Some(old) = self.nodes.remove(&id) {
            old.nominations.iter().for_each(|hold| self.forget(hold));
        }
        if let Some(node) = node.filter(|node| !node.nominations.is_empty()) {
            for hold in &node.nominations {
                self.by_request
                    .entry(hold.request.clone())
                    .or_default()
                    .insert((hold.job, hold.id), hold.group);
            }
            self.nodes.insert(id, node.clone());
            self.due.insert(id);
        }
    }

    /// Starts those whose victims are gone, or that can do without them, on their own nodes.
    pub(super) fn start(
        &mut self,
        state: &State,
        accounts: &mut Accounts,
        room: &mut Room,
        runs: &mut Vec<TaskPlacement>,
        most: usize,
    ) {
        let busy = self.start_a_gang(state, accounts, room, runs);
        for id in std::mem::take(&mut self.due) {
            if runs.len() >= most || busy.contains(&id) {
                self.due.insert(id);
                continue;
            }
            let Some(node) = self.nodes.get(&id).cloned() else { continue };
            let mut idle = node.spec.capacity.minus(&node.usage.live);
            let mut slots = node.slots().saturating_sub(node.attempts.len());
            for hold in &node.nominations {
                let unreserved = hold.request.minus(&hold.need());
                let fits = slots > 0
                    && hold.request.fits_in(&idle)
                    && gang_of(state, hold).is_none()
                    && room.space(id).is_some_and(|space| {
                        unreserved.fits_in(&space.free)
                            && space.gpus.can_give(hold.devices, &hold.request, space.size(), Device::idle)
                    });
                if fits && caps_allow(accounts, hold.job, &hold.request, hold.victims == 0) {
                    runs.push(self.spend_at_home(id, hold, accounts, room));
                    idle.subtract(&hold.request);
                    slots -= 1;
                } else {
                    idle.subtract(&hold.need());
                    self.due.extend((hold.victims == 0).then_some(id));
                }
            }
        }
    }

    /// Starts a gang whose victims have all gone, and returns its nodes. The state is asked whether it can start,
    /// so nothing may be planned before it, and a second must wait for the next round.
    fn start_a_gang(
        &mut self,
        state: &State,
        accounts: &mut Accounts,
        room: &mut Room,
        runs: &mut Vec<TaskPlacement>,
    ) -> BTreeSet<NodeId> {
        let due = self.due.iter().filter_map(|id| self.nodes.get(id)).flat_map(|node| &node.nominations);
        let gangs = BTreeSet::from_iter(due.filter_map(|hold| Some((hold.job, gang_of(state, hold)?))));
        let mut gangs = gangs.into_iter().map(|(job, gang)| {
            Vec::from_iter(
                state.nodes().nominations_of(job).filter(|(_, hold)| gang_of(state, hold) == Some(gang)),
            )
        });
        let ready = gangs.find(|holds| {
            holds.iter().all(|(_, hold)| hold.victims == 0)
                && state
                    .check_start(&Vec::from_iter(holds.iter().map(|(node, hold)| at_home(node.id, hold))))
                    .is_ok()
        });
        runs.extend(
            ready.iter().flatten().map(|(node, hold)| self.spend_at_home(node.id, hold, accounts, room)),
        );
        ready.iter().flatten().map(|(node, _)| node.id).collect()
    }

    fn spend_at_home(
        &mut self,
        node: NodeId,
        hold: &Nomination,
        accounts: &mut Accounts,
        room: &mut Room,
    ) -> TaskPlacement {
        room.amend(node, |space| {
            space.free.subtract(&hold.request.minus(&hold.need()));
            space.gpus.update(hold.devices, &hold.request, |device, amount| device.live += amount);
        });
        self.forget(hold);
        spend(accounts, at_home(node, hold))
    }

    /// Gives room that no other task wants to those that still wait, so that a slow victim keeps none from idle room.
    pub(super) fn start_elsewhere(
        &mut self,
        state: &State,
        accounts: &mut Accounts,
        room: &mut Room,
        runs: &mut Vec<TaskPlacement>,
        budget: &mut usize,
    ) {
        for (request, holds) in &mut self.by_request {
            let mut from = (JobId(0), NominationId(0));
            while *budget > 0
                && let Some((&key, &group)) = holds.range(from..).next()
                && let Some(job) = state.jobs().get(key.0)
            {
                let part =
                    Part { offset: 0, count: 1, request: request.clone(), filter: state.filter(job, group) };
                let seat = room.all().tightest(&part);
                if seat.is_none() && part.filter == Filter::default() {
                    break;
                }
                if let Some(Seat { node, devices, .. }) = seat
                    && job.spec.gang_of(group).is_none()
                    && caps_allow(accounts, key.0, request, false)
                {
                    room.amend(node, |space| space.take(request, devices));
                    runs.push(spend(
                        accounts,
                        TaskPlacement { job: key.0, group, node, count: 1, devices, nomination: Some(key.1) },
                    ));
                    holds.remove(&key);
                    *budget -= 1;
                } else {
                    from = (key.0, NominationId(u64::MAX));
                }
            }
        }
        self.by_request.retain(|_, holds| !holds.is_empty());
    }

    /// Gives up those that could not start even when all that is leaving has left, since a node shrank or a cap fell.
    pub(super) fn release(
        &mut self,
        accounts: &mut Accounts,
        room: &mut Room,
    ) -> Vec<(NodeId, JobId, NominationId)> {
        let mut released = Vec::new();
        for node in self.due.iter().filter_map(|id| self.nodes.get(id)) {
            for hold in node.nominations.iter().rev().filter(|hold| hold.victims == 0) {
                let waits = self
                    .by_request
                    .get(&hold.request)
                    .is_some_and(|holds| holds.contains_key(&(hold.job, hold.id)));
                let Some((space, job)) =
                    room.space(node.id).zip(accounts.jobs.get(&hold.job)).filter(|_| waits)
                else {
                    continue;
                };
                let others = |stakes: &Stakes| stakes.usage.minus(&hold.request);
                if !space.settled.of_those_in(&hold.request).fits_in(space.size())
                    || accounts.capped_by(job.user, &hold.request, others).is_some()
                {
                    room.amend(node.id, |space| space.expect_back(&hold.request, hold.devices));
                    accounts.amend(hold.job, hold.group, |tasks| tasks.here.nominated -= 1);
                    released.push((node.id, hold.job, hold.id));
                }
            }
        }
        released
    }

    fn forget(&mut self, hold: &Nomination) {
        if let Some(holds) = self.by_request.get_mut(&hold.request) {
            holds.remove(&(hold.job, hold.id));
        }
    }
}

/// One that would start before its victims are gone must leave the other holds their part of each cap.
fn caps_allow(accounts: &Accounts, job: JobId, request: &Resources, is_ready: bool) -> bool {
    let counted = |stakes: &Stakes| if is_ready { stakes.live() } else { stakes.committed().minus(request) };
    accounts.jobs.get(&job).is_some_and(|job| accounts.capped_by(job.user, request, counted).is_none())
}

/// The first group of the hold's gang.
fn gang_of(state: &State, hold: &Nomination) -> Option<u32> {
    Some(state.jobs().get(hold.job)?.spec.gang_of(hold.group)?.start)
}

fn at_home(node: NodeId, hold: &Nomination) -> TaskPlacement {
    TaskPlacement {
        job: hold.job,
        group: hold.group,
        node,
        count: 1,
        devices: hold.devices,
        nomination: Some(hold.id),
    }
}

fn spend(accounts: &mut Accounts, run: TaskPlacement) -> TaskPlacement {
    accounts.amend(run.job, run.group, |tasks| {
        tasks.here.nominated -= 1;
        tasks.here.live += 1;
    });
    run
}

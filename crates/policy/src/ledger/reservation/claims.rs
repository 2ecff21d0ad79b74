//! Holds preemption to the promises. A claimant that does not overtake a reserver may preempt on its nodes only if
//! it will have ended by the promised start, or the reserver will fit beside it.

use std::collections::BTreeSet;

use allot_model::{AttemptId, NodeId, Timestamp};
use allot_state::{Preemption, State};

use super::reserver::Reserver;
use super::timeline::{EndTime, end_from};
use super::{ends_in_time, is_for};
use crate::ledger::ask::Ask;
use crate::ledger::pool::Pool;
use crate::need::TaskSize;
use crate::nodes::NodeInfo;

/// A task that a claim adds to a node or takes from it, and that would be running there at a promised start.
struct Change<'a> {
    node: NodeId,
    is_added: bool,
    size: TaskSize<'a>,
    devices: u64,
}

impl Change<'_> {
    fn apply(&self, later: &mut NodeInfo) {
        match self.is_added {
            true => later.add_projected(self.size, self.devices),
            false => later.remove_projected(self.size, self.devices),
        }
    }
}

fn victims_gone(claim: &[Preemption], now: Timestamp) -> Timestamp {
    now + claim
        .iter()
        .flat_map(|member| &member.victims)
        .map(|victims| victims.grace)
        .max()
        .unwrap_or_default()
}

/// What the claim changes at `start`. A victim stays for its grace period, and the claimant starts after the last.
fn changes_at<'a>(
    start: Timestamp,
    claim: &[Preemption],
    state: &'a State,
    now: Timestamp,
) -> Vec<Change<'a>> {
    let victims = || claim.iter().flat_map(|member| &member.victims);
    let mut changes = Vec::new();
    for (id, grace) in victims().flat_map(|victims| victims.attempts.iter().map(|id| (*id, victims.grace))) {
        let AttemptId { task, .. } = id;
        let Some(job) = state.jobs().get(task.job) else { continue };
        let Some(attempt) = job.attempt(id) else { continue };
        let spec = &job.spec.groups[task.group as usize];
        let would_stay = attempt.ends_by(spec).map_or(EndTime::Unknown, EndTime::By).outlasts(start);
        let will_stay = EndTime::By(now + grace).outlasts(start) && (would_stay || attempt.stop.is_none());
        if will_stay != would_stay {
            changes.push(Change {
                node: attempt.node,
                is_added: will_stay,
                size: TaskSize::of(spec),
                devices: attempt.devices,
            });
        }
    }
    let victims_gone = victims_gone(claim, now);
    for &Preemption { job, group, node, devices, .. } in claim {
        let Some(spec) = state.jobs().get(job).map(|job| &job.spec.groups[group as usize]) else { continue };
        if end_from(victims_gone, spec).outlasts(start) {
            changes.push(Change { node, is_added: true, size: TaskSize::of(spec), devices });
        }
    }
    changes.sort_by_key(|change| change.node);
    changes
}

impl Pool {
    /// The promises that the ask must keep, each with its reserver's ask.
    fn promises_binding(
        &self,
        ask: Ask,
        state: &State,
        now: Timestamp,
    ) -> impl Iterator<Item = (&Reserver, Ask)> {
        self.reservations.of_nodes.iter().filter_map(move |reserver| {
            let reservation =
                Some(&reserver.reservation).filter(|own| own.promise().is_some() && !is_for(own, ask))?;
            let own = self.accounts.ask_of(reservation.job, reservation.group)?;
            self.overtakes(ask, own, state, now).is_none().then_some((reserver, own))
        })
    }

    /// Whether the claim leaves every promise that binds the ask intact. The accounts must have recorded it, so that
    /// they show what it leaves of the caps and budgets.
    pub(crate) fn may_claim(&self, ask: Ask, claim: &[Preemption], state: &State, now: Timestamp) -> bool {
        self.promises_binding(ask, state, now).all(|(reserver, own)| {
            if self.accounts.is_stopped(own.line) {
                return false;
            }
            let reservation = &reserver.reservation;
            let Some((job, start)) = state.jobs().get(reservation.job).zip(reservation.promise()) else {
                return true;
            };
            let run = self.accounts.shapes.need(ask.line.shape).longest_run;
            if !ends_in_time(reservation, run, victims_gone(claim, now)) && self.has_filled_a_cap(ask, own) {
                return false;
            }
            changes_at(start, claim, state, now).chunk_by(|a, b| a.node == b.node).all(|here| {
                !here.iter().any(|change| change.is_added)
                    || reserver
                        .allows(here[0].node, job, |later| here.iter().for_each(|change| change.apply(later)))
            })
        })
    }

    /// Records a claim that will be proposed, so that later claims of the same pass see what it leaves.
    pub(crate) fn book_claim(&mut self, ask: Ask, claim: &[Preemption], state: &State, now: Timestamp) {
        for reserver in self.reservations.of_nodes.iter_mut().filter(|own| !is_for(&own.reservation, ask)) {
            let Some(start) = reserver.reservation.promise() else { continue };
            for change in changes_at(start, claim, state, now) {
                reserver.change_node(change.node, |later| change.apply(later));
            }
        }
    }

    /// The nodes of the promises that bind the ask, sorted.
    pub(crate) fn promised_nodes(&self, ask: Ask, state: &State, now: Timestamp) -> Vec<NodeId> {
        let binding = self.promises_binding(ask, state, now).map(|(reserver, _)| &reserver.reservation);
        Vec::from_iter(BTreeSet::from_iter(binding.flat_map(|reservation| reservation.nodes.iter().copied())))
    }
}

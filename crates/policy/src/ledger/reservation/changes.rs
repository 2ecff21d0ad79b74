//! Turns what a round has done to the reservations into decisions.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use allot_model::{JobId, Name, SlipCause};
use allot_state::{Decision, Reservation, Slip, State};
use rustc_hash::FxHashMap;

use super::{Context, Reservations};
use crate::ledger::non_empty;

/// What one round has changed in all the pools.
pub(crate) struct Changes<'a> {
    state: &'a State,
    /// The reservations of the pools in which they differ from the state's.
    reservations: BTreeMap<Name, Vec<Reservation>>,
    slips: Vec<Slip>,
    /// The last pool in which each group has started a task. It is kept only if there are several pools.
    started_in: FxHashMap<(JobId, u32), Name>,
}

impl<'a> Changes<'a> {
    /// Ends the reservations of the pools that have no node left.
    pub(crate) fn of_lost_pools(state: &'a State, exists: impl Fn(&Name) -> bool) -> Self {
        let lost = || state.reservations().iter().filter(|(pool, _)| !exists(pool));
        let slips = lost().flat_map(|(_, all)| all).filter_map(|reservation| {
            let node = state.nodes().name_of(*reservation.nodes.first()?).cloned().unwrap_or_default();
            slip(reservation, SlipCause::NodeUnavailable(node))
        });
        let reservations = lost().map(|(pool, _)| (pool.clone(), Vec::new())).collect();
        Self { state, reservations, slips: slips.collect(), started_in: FxHashMap::default() }
    }

    /// The slips go first, so that a promise never leaves the state without its cause.
    pub(crate) fn into_decisions(mut self) -> impl Iterator<Item = Decision> + use<> {
        self.end_those_started_elsewhere();
        self.drop_slips_covered_elsewhere();
        // A job keeps only its last slip, and the earliest promise is the one that its owner was shown.
        self.slips.sort_by_key(|slip| Reverse(slip.promised));
        let reservations = self.reservations.into_iter().collect();
        [non_empty(self.slips, Decision::Slips), non_empty(reservations, Decision::Reserve)]
            .into_iter()
            .flatten()
    }

    /// A promise has not slipped while another pool promises the same task a start that is no later.
    fn drop_slips_covered_elsewhere(&mut self) {
        let Self { state, reservations, slips, .. } = self;
        let in_pool = |pool: &Name| reservations.get(pool).map_or(state.reservations_in(pool), Vec::as_slice);
        slips.retain(|slip| {
            let own = state
                .nodes()
                .pools()
                .keys()
                .flat_map(in_pool)
                .filter(|own| (own.job, own.group) == (slip.job, slip.group));
            own.filter_map(Reservation::promise).all(|start| start > slip.promised)
        });
    }

    /// A task that may use several pools has had what it was promised once it starts in any of them.
    fn end_those_started_elsewhere(&mut self) {
        let Self { state, reservations, slips, started_in } = self;
        slips.retain(|slip| !started_in.contains_key(&(slip.job, slip.group)));
        for pool in state.nodes().pools().keys().filter(|_| !started_in.is_empty()) {
            let waits =
                |own: &&Reservation| started_in.get(&(own.job, own.group)).is_none_or(|other| other == pool);
            let logged = state.reservations_in(pool);
            let kept = Vec::from_iter(
                reservations.get(pool).map_or(logged, Vec::as_slice).iter().filter(waits).cloned(),
            );
            _ = if kept == logged {
                reservations.remove(pool)
            } else {
                reservations.insert(pool.clone(), kept)
            };
        }
    }
}

/// Returns `None` if the reservation promised nothing.
fn slip(reservation: &Reservation, cause: SlipCause) -> Option<Slip> {
    Some(Slip { job: reservation.job, group: reservation.group, promised: reservation.promise()?, cause })
}

/// Whether `logged` is what the state has for `own`. Version 1 cannot store the terms.
pub(super) fn is_logged_as(own: &Reservation, logged: &Reservation, state: &State) -> bool {
    (own.job, own.group, &own.nodes) == (logged.job, logged.group, &logged.nodes)
        && (state.version() < 2 || own.terms == logged.terms)
}

impl Reservations {
    /// Ends a pool's round, and adds what the log does not have yet to `changes`.
    pub(crate) fn log(&self, Context { state, pool, planned, .. }: Context, changes: &mut Changes) {
        let all = || self.of_nodes().chain(self.under_caps.all());
        let logged = state.reservations_in(&pool.name);
        if all().count() != logged.len()
            || !all().zip(logged).all(|(own, logged)| is_logged_as(own, logged, state))
        {
            let terms = |own: &Reservation| own.terms.clone().filter(|_| state.version() >= 2);
            let stored = all().map(|own| Reservation { terms: terms(own), ..own.clone() });
            changes.reservations.insert(pool.name.clone(), stored.collect());
        }
        // Only the logged promises count. One that was made or improved within this round was given to nobody.
        changes.slips.extend(logged.iter().filter_map(|old| {
            let (_, _, cause) =
                self.setbacks.iter().find(|(job, group, _)| (*job, *group) == (old.job, old.group))?;
            let mut same = self.of_nodes().filter(|new| (new.job, new.group) == (old.job, old.group));
            let is_kept = same.any(|new| new.promise().is_some() && new.promise() <= old.promise());
            slip(old, cause.clone()).filter(|_| !is_kept)
        }));
        if state.nodes().pools().len() > 1 {
            changes.started_in.extend(
                planned.iter().map(|placement| ((placement.job, placement.group), pool.name.clone())),
            );
        }
    }
}

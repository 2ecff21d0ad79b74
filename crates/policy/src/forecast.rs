//! Predicts the effect of a queue file, by running the scheduler on a copy of the state.

use std::sync::Arc;

use allot_model::{End, Event, Forecast, QueuePoolView, QueueView, ShareMove, Timestamp};
use allot_state::{Command, Decision, EntryHeader, Exit, Preemption, State};

use crate::planner::Planner;

const ROUNDS: usize = 500;
const VICTIMS_LISTED: usize = 200;

/// `before` is the queues as they are now, `state` has the file applied, and `stamp` is the wall clock. The
/// forecast assumes that no job arrives or ends, and that victims stop at once.
pub fn forecast(before: &[QueueView], mut state: State, mut stamp: Timestamp) -> Forecast {
    let mut planner = Planner::default();
    let shares = share_moves(before, &planner.queue_views(&state, state.clock_at(stamp)));
    let mut forecast = Forecast { shares, partial: true, ..Forecast::default() };
    stamp = stamp.max(state.stamp());
    for _ in 0..ROUNDS {
        let now = state.clock_at(stamp);
        let round = planner.round(&state, now);
        // Only claims are waited for. The other reasons to wake suppose that tasks end, or that budgets renew.
        let wake = round.wake.filter(|wake| *wake <= now).or_else(|| planner.ledger.next_deadline(now));
        match wake {
            _ if !round.decisions.is_empty() => {}
            Some(wake) => stamp = stamp + wake.since(now),
            None => return Forecast { partial: false, ..forecast },
        }
        for decision in round.decisions {
            apply_and_record(decision, &mut state, stamp, &mut forecast);
        }
    }
    forecast
}

/// Applies the decision, stops its victims at once, and adds them to the forecast.
fn apply_and_record(decision: Decision, state: &mut State, stamp: Timestamp, forecast: &mut Forecast) {
    let mut commands = Vec::new();
    if let Decision::Preempt(preemptions) = &decision {
        for id in preemptions.iter().filter(|preemption| !preemption.observed).flat_map(Preemption::attempts)
        {
            let live = state.jobs().get(id.task.job).and_then(|job| job.attempt(id));
            commands
                .extend(live.map(|live| Command::exits(live.node, [Exit::unmeasured(id, End::Preempted)])));
        }
    }
    commands.insert(0, Command::Decide { leader_epoch: state.leader_epoch(), decision });
    let mut events = Vec::new();
    for command in commands {
        let _ = state.apply(EntryHeader { index: state.index() + 1, stamp }, command, &mut events);
    }
    for event in events {
        if let Event::TaskPreempted(record) = event {
            forecast.preemptions += u64::from(!record.observed);
            if forecast.victims.len() < VICTIMS_LISTED {
                forecast.victims.push(Arc::unwrap_or_clone(record));
            }
        }
    }
}

/// Both lists must be sorted by queue path.
fn share_moves(before: &[QueueView], after: &[QueueView]) -> Vec<ShareMove> {
    let mut moves = Vec::new();
    for queue in after {
        let earlier = before.binary_search_by(|other| other.path.cmp(&queue.path)).ok().map(|at| &before[at]);
        for (pool, QueuePoolView { usage, share: after, .. }) in queue.pools.clone() {
            let earlier = earlier.and_then(|queue| queue.pools.get(&pool));
            let before = earlier.map(|pool| pool.share.clone()).unwrap_or_default();
            if before != after {
                moves.push(ShareMove { queue: queue.path.clone(), pool, usage, before, after });
            }
        }
    }
    moves
}

//! What a queue file would do, found by running the scheduler on a copy of the state.

use std::sync::Arc;

use allot_model::{End, Event, Forecast, QueueView, ShareMove, Timestamp};
use allot_state::{Command, Decision, EntryHeader, Exit, State};

use crate::Planner;

const ROUNDS: usize = 500;
const VICTIMS_LISTED: usize = 200;

/// `before` is the queues as they are, `state` has the file applied, and `stamp` is the wall clock.
/// It supposes that nothing arrives or ends, and that victims stop at once.
pub fn forecast(before: &[QueueView], mut state: State, mut stamp: Timestamp) -> Forecast {
    let mut planner = Planner::default();
    let shares = share_moves(before, &planner.queue_views(&state, state.clock_at(stamp)));
    let mut forecast = Forecast { shares, partial: true, ..Forecast::default() };
    stamp = stamp.max(state.stamp());
    for _ in 0..ROUNDS {
        let now = state.clock_at(stamp);
        let round = planner.round(&state, now);
        match round.wake {
            _ if !round.decisions.is_empty() => {}
            Some(wake) => stamp = stamp + wake.since(now),
            None => return Forecast { partial: false, ..forecast },
        }
        for decision in round.decisions {
            forecast_of(decision, &mut state, stamp, &mut forecast);
        }
    }
    forecast
}

fn forecast_of(decision: Decision, state: &mut State, stamp: Timestamp, forecast: &mut Forecast) {
    let mut commands = Vec::new();
    if let Decision::Preempt(preemptions) = &decision {
        for attempt in
            preemptions.iter().filter(|preemption| !preemption.observed).flat_map(|real| real.attempts())
        {
            let live = state.jobs().get(attempt.task.job).and_then(|job| job.attempt(attempt));
            commands.extend(
                live.map(|live| Command::exits(live.node, [Exit::unmeasured(attempt, End::Preempted)])),
            );
        }
    }
    let mut events = Vec::new();
    for command in
        [Command::Decide { leader_epoch: state.leader_epoch(), decision }].into_iter().chain(commands)
    {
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

/// Both lists are in the order of their paths.
fn share_moves(before: &[QueueView], after: &[QueueView]) -> Vec<ShareMove> {
    let mut moves = Vec::new();
    for queue in after {
        let earlier = before.binary_search_by(|other| other.path.cmp(&queue.path)).ok().map(|at| &before[at]);
        for (pool, now) in &queue.pools {
            let before = earlier
                .and_then(|queue| queue.pools.get(pool))
                .map(|pool| pool.share.clone())
                .unwrap_or_default();
            if before != now.share {
                let queue = queue.path.clone();
                let pool = pool.clone();
                moves.push(ShareMove {
                    queue,
                    pool,
                    usage: now.usage.clone(),
                    before,
                    after: now.share.clone(),
                });
            }
        }
    }
    moves
}

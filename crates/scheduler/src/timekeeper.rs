//! The timekeeper actor, which acts when time passes. It ends back-offs, enforces the deadlines of drains,
//! fires schedules, and removes old jobs and empty queues.

use std::time::Duration;

use allot_model::Timestamp;
use allot_state::{Decision, State};
use ractor::ActorCell;
use tokio::time::Instant;

use crate::actor::{ActorResult, Repeat};
use crate::calendar;
use crate::context::Context;

/// The pause between checks for old jobs, so that they are removed in batches.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// While a step of the time is unconfirmed, the longest pause between entries. Only an entry tells the state that
/// there has been such a step, or that it is now trusted.
const UNCONFIRMED_TICK: Duration = Duration::from_secs(60);

pub(crate) struct Timekeeper {
    context: Context,
    next_sweep: Instant,
    /// The latest time since the schedules were last checked for being too far ahead.
    latest: Option<Timestamp>,
}

impl Repeat for Timekeeper {
    async fn start(context: Context, _: ActorCell) -> ActorResult<Self> {
        Ok(Self { context, next_sweep: Instant::now(), latest: None })
    }

    async fn step(&mut self) -> ActorResult {
        self.wait_and_act().await;
        Ok(())
    }
}

impl Timekeeper {
    /// The check parses every schedule, so it runs only for a new leader and after the time has stepped back.
    fn schedules_to_move_back(&mut self, state: &State, now: Timestamp) -> Option<Decision> {
        if state.version() < 2 {
            return None;
        }
        let latest = self.latest.filter(|latest| latest.since(now) < calendar::CATCH_UP);
        let moves = if latest.is_none() { calendar::too_far_ahead(state, now) } else { None };
        self.latest = moves.is_none().then(|| latest.unwrap_or(now).max(now));
        moves
    }

    async fn wait_and_act(&mut self) {
        let state = self.context.state();
        let deletion_time = self.context.log.deletion_time();
        let now = self.context.now();
        let firings = self.schedules_to_move_back(&state, now);
        if let Some(firings) = firings.or_else(|| calendar::due(&state, now, deletion_time)) {
            return self.context.decide(firings).await;
        }
        if self.next_sweep <= Instant::now() {
            match self.context.settings.retention.sweep(&state, deletion_time) {
                Some(decision) => return self.context.decide(decision).await,
                None => self.next_sweep = Instant::now() + SWEEP_INTERVAL,
            }
        }
        let timer = state.next_timer().map(|until| until.since(state.clock_at(now)));
        let is_in_doubt = state.unconfirmed_ms() > 0 || now.since(deletion_time) > UNCONFIRMED_TICK;
        if is_in_doubt && now.since(state.stamp()) > UNCONFIRMED_TICK {
            return self.context.decide(Decision::Tick).await;
        }
        if state.next_idle_entry().is_some_and(|due| due <= now) {
            return self.context.decide(Decision::Tick).await;
        }
        // After the time steps back, log time stands still until the next entry.
        if timer.is_some_and(|left| left.is_zero()) || now < state.stamp() {
            return self.context.decide(Decision::Tick).await;
        }
        let timer =
            timer.into_iter().chain(state.schedules().due().next().map(|(at, _)| at.since(now))).min();
        drop(state);
        let left = timer.unwrap_or(SWEEP_INTERVAL).min(SWEEP_INTERVAL);
        let wake = self.next_sweep.min(Instant::now() + left);
        let _ = tokio::time::timeout_at(wake, self.context.changed()).await;
    }
}

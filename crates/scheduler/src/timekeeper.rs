//! The timekeeper actor, which acts when time passes. It ends back-offs, enforces the deadlines of drains,
//! fires schedules, and removes old jobs and empty queues.

use std::time::Duration;

use allot_state::Decision;
use ractor::ActorCell;
use tokio::time::Instant;

use crate::actor::{ActorResult, Repeat};
use crate::context::{Context, wall_clock};

/// The pause between checks for old jobs, so that they are removed in batches.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Timekeeper {
    context: Context,
    next_sweep: Instant,
}

impl Repeat for Timekeeper {
    async fn start(context: Context, _: ActorCell) -> ActorResult<Self> {
        Ok(Self { context, next_sweep: Instant::now() })
    }

    async fn step(&mut self) -> ActorResult {
        self.wait_and_act().await;
        Ok(())
    }
}

impl Timekeeper {
    async fn wait_and_act(&mut self) {
        let state = self.context.state();
        let now = wall_clock();
        if let Some(firings) = crate::calendar::due(&state, now) {
            return self.context.decide(firings).await;
        }
        if self.next_sweep <= Instant::now() {
            match self.context.settings.retention.sweep(&state, now) {
                Some(decision) => return self.context.decide(decision).await,
                None => self.next_sweep = Instant::now() + SWEEP_INTERVAL,
            }
        }
        let timer = state.next_timer().map(|until| until.since(state.clock_at(now)));
        // After the wall clock steps back, log time stands still until the next entry.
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

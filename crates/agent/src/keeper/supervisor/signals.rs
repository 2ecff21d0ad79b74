//! Sends the signals that a user asks for, and the early signal that warns a task of its end.

use std::time::{Duration, Instant};

use allot_model::{EarlySignal, End, SignalTarget};
use rustix::process::{Pid, Signal, kill_process};

use super::{Supervisor, after};
use crate::keeper::steps::{self, Role};
use crate::tag::Tag;

impl Supervisor {
    pub(super) fn signal(&mut self, tag: Tag, signal: Signal, target: SignalTarget) {
        let Some(attempt) = self.attempts.get(&tag) else { return };
        match target {
            SignalTarget::Task => {
                if let Some(main) = attempt.tree.main().and_then(Pid::from_raw) {
                    let _ = kill_process(main, signal);
                }
            }
            SignalTarget::Steps => {
                let steps = self.steps.of(attempt.id).filter(|step| step.role == Role::Process);
                steps.for_each(|step| step.signal(signal));
            }
            SignalTarget::All => {
                for member in self.members(tag) {
                    let _ = member.process.signal(signal);
                }
            }
        }
    }

    /// Times the early signal. It is sent again only if the time limit is extended far enough.
    pub(super) fn schedule_early_signal(&mut self, tag: Tag) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        let Some(EarlySignal { before, .. }) = attempt.spec.extras.early_signal else { return };
        let due_in = attempt.time_limit.zip(attempt.time_left()).and_then(|(limit, left)| {
            // At the very start, the signal would kill the task before it had a handler.
            let before = if before < limit { before } else { limit / 2 };
            attempt.has_had_early_signal &= left <= before;
            (!attempt.has_had_early_signal).then(|| left.saturating_sub(before))
        });
        self.set_signal_timer(tag, due_in.map(after));
    }

    /// Returns how long SIGTERM waits for the task to act on its early signal, if this stop is one that has that.
    pub(super) fn term_delay(&self, tag: Tag, end: End, grace: Option<Duration>) -> Option<Duration> {
        let attempt = self.attempts.get(&tag)?;
        let is_delayed = attempt.spec.extras.early_signal.is_some()
            && matches!(end, End::Preempted | End::Drained)
            && attempt.paused_at.is_none()
            && (attempt.end.is_none() || attempt.signal_at.is_some());
        Some(grace.unwrap_or(attempt.spec.grace) / 2).filter(|delay| is_delayed && !delay.is_zero())
    }

    /// Sends the early signal, unless an earlier stop has, and makes SIGTERM due after `delay` at the latest.
    pub(super) fn delay_term(&mut self, tag: Tag, delay: Duration, is_first_stop: bool) {
        let earlier = self.attempts.get(&tag).and_then(|it| it.signal_at).filter(|_| !is_first_stop);
        self.set_signal_timer(tag, earlier.into_iter().chain([after(delay)]).min());
        if is_first_stop {
            self.send_early_signal(tag);
        }
    }

    fn send_early_signal(&mut self, tag: Tag) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        attempt.has_had_early_signal = true;
        if let Some(early) = attempt.spec.extras.early_signal
            && let Ok(signal) = steps::signal_of(early.signal.0.into())
        {
            self.signal(tag, signal, early.to);
        }
    }

    pub(super) fn set_signal_timer(&mut self, tag: Tag, at: Option<Instant>) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        if let Some(old) = std::mem::replace(&mut attempt.signal_at, at) {
            self.signal_timers.remove(&(old, tag));
        }
        self.signal_timers.extend(at.map(|at| (at, tag)));
    }

    pub(super) fn send_due_signals(&mut self, now: Instant) {
        while self.signal_timers.first().is_some_and(|(at, _)| *at <= now)
            && let Some((_, tag)) = self.signal_timers.pop_first()
            && let Some(attempt) = self.attempts.get_mut(&tag)
        {
            attempt.signal_at = None;
            if attempt.end.is_none() { self.send_early_signal(tag) } else { self.send_term(tag) }
        }
    }

    /// Makes SIGTERM due now.
    pub(super) fn send_term(&mut self, tag: Tag) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        attempt.tree.set_signal(Signal::TERM);
        self.needs_sweep = true;
        self.set_signal_timer(tag, None);
        self.hang_up_shells(tag);
    }

    /// A shell at its prompt would otherwise keep an attempt that is stopping for its whole grace period.
    pub(super) fn hang_up_shells(&self, tag: Tag) {
        if let Some(attempt) = self.attempts.get(&tag).filter(|attempt| attempt.tree.is_stopping()) {
            let shells = self.steps.of(attempt.id).filter(|step| step.is_at_prompt());
            shells.for_each(|shell| shell.signal(Signal::HUP));
        }
    }
}

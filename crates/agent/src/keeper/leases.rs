//! The attempts that run under a lease, and when each must be stopped, paused or resumed.
//!
//! During a network partition no renewal arrives, so the leases expire and the keeper stops or pauses these
//! attempts.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use allot_model::lease::KEEPER_ALLOWANCE;
use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use super::kill_switch::KillSwitch;
use crate::tag::Tag;
use crate::uptime::Uptime;

pub struct Leases {
    renewed: Option<Uptime>,
    attempts: HashMap<Tag, Lease>,
    /// The time that `alarm` is set for. Nothing is due before it.
    next: Option<Uptime>,
    /// Whether the timers may be out of date.
    changed: bool,
    /// This becomes readable when something is due. Unlike a poll's timeout, it counts time while the machine is
    /// suspended.
    pub alarm: OwnedFd,
    /// This timer sends SIGKILL to a keeper that is frozen or hung past a lease's end, which triggers the kill switches.
    /// It stands still while the machine is suspended, so that after a resume the keeper gets to act first.
    watchdog: Timer,
}

#[derive(Clone, Copy)]
pub struct Terms {
    pub length: Duration,
    /// How long after the end of the lease the attempt must be dead or paused.
    pub grace: Duration,
    /// Whether the attempt is paused when the lease ends, instead of being stopped.
    pub pauses: bool,
}

pub enum Due {
    /// The value is the rest of the grace period. The attempt is due again when that ends.
    Stop(Duration),
    Pause,
    Resume,
}

struct Lease {
    terms: Terms,
    ends: Uptime,
    stage: Stage,
    /// This stays armed during a pause, since no later keeper would resume the attempt.
    _kill_switch: KillSwitch,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    Paused,
    /// The attempt is paused, and a renewal has arrived.
    Renewed,
    /// The lease has expired, and no renewal can restore it.
    Stopping,
    Killed,
}

impl Lease {
    /// When the attempt must be dead, unless the keeper has paused it by then.
    fn kill_at(&self) -> Option<Uptime> {
        matches!(self.stage, Stage::Running | Stage::Stopping).then(|| self.ends + self.terms.grace)
    }

    fn due(&self) -> Option<Uptime> {
        match self.stage {
            Stage::Running => Some(self.ends),
            Stage::Renewed => Some(Uptime(0)),
            Stage::Paused | Stage::Stopping | Stage::Killed => self.kill_at(),
        }
    }

    fn advance(&mut self, now: Uptime) -> Option<Due> {
        let left = (self.ends + self.terms.grace).since(now);
        let (stage, due) = match self.stage {
            Stage::Renewed if now < self.ends => (Stage::Running, Some(Due::Resume)),
            // The renewal took longer to arrive than the lease lasts.
            Stage::Renewed => (Stage::Paused, None),
            _ if self.terms.pauses => (Stage::Paused, Some(Due::Pause)),
            _ => (if left.is_zero() { Stage::Killed } else { Stage::Stopping }, Some(Due::Stop(left))),
        };
        self.stage = stage;
        due
    }
}

impl Leases {
    pub fn new() -> io::Result<Self> {
        let alarm = timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let kill = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGKILL, si_value: 0 });
        let watchdog = Timer::new(ClockId::CLOCK_MONOTONIC, kill)?;
        Ok(Self { renewed: None, attempts: HashMap::new(), next: None, changed: false, alarm, watchdog })
    }

    /// Returns when a lease of this length ends, or `None` if it has already ended.
    pub fn end_of(&self, length: Duration) -> Option<Uptime> {
        Some(self.renewed? + length).filter(|ends| *ends > Uptime::now())
    }

    pub fn renew(&mut self, sent_at: Uptime) {
        self.renewed = self.renewed.max(Some(sent_at));
        for lease in self.attempts.values_mut() {
            match lease.stage {
                Stage::Running | Stage::Renewed => {}
                Stage::Paused => {
                    lease.stage = Stage::Renewed;
                    self.next = lease.due();
                }
                Stage::Stopping | Stage::Killed => continue,
            }
            lease.ends = lease.ends.max(sent_at + lease.terms.length);
        }
        self.changed = true;
    }

    /// Sets the timers at once, since the keeper may hang on the very next request.
    pub fn add(&mut self, tag: Tag, terms: Terms, kill_switch: KillSwitch) {
        let ends = self.renewed.unwrap_or(Uptime(0)) + terms.length;
        self.attempts.insert(tag, Lease { terms, ends, stage: Stage::Running, _kill_switch: kill_switch });
        self.set_timers();
    }

    pub fn remove(&mut self, tag: Tag) {
        self.changed |= self.attempts.remove(&tag).is_some();
    }

    pub fn take_due(&mut self) -> Vec<(Tag, Due)> {
        let Some(now) = self.next.and_then(|next| Some(Uptime::now()).filter(|now| *now >= next)) else {
            return Vec::new();
        };
        self.changed = true;
        let due = self.attempts.iter_mut().filter(|(_, lease)| lease.due().is_some_and(|due| due <= now));
        due.filter_map(|(tag, lease)| Some((*tag, lease.advance(now)?))).collect()
    }

    /// Call this after sending the signals that were due.
    pub fn update_timers(&mut self) {
        if self.changed {
            self.set_timers();
        }
    }

    fn set_timers(&mut self) {
        self.changed = false;
        self.next = self.attempts.values().filter_map(Lease::due).min();
        let kill_at = self.attempts.values().filter_map(Lease::kill_at).min();
        // Zero disarms a timer. Neither call can fail, since the timers exist and the times are well formed.
        let at = Duration::from_millis(self.next.map_or(0, |next| next.0.max(1)));
        let setting =
            Itimerspec { it_interval: Timespec::default(), it_value: at.try_into().unwrap_or_default() };
        let _ = timerfd_settime(&self.alarm, TimerfdTimerFlags::ABSTIME, &setting);
        let after = kill_at.map_or(Duration::ZERO, |at| at.since(Uptime::now()) + KEEPER_ALLOWANCE);
        let _ = self.watchdog.set(Expiration::OneShot(after.into()), TimerSetTimeFlags::empty());
    }
}

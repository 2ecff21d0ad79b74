//! The attempts that run under a lease, and when each must be stopped.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use allot_model::lease::KEEPER_ALLOWANCE;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use super::kill_switch::{KillSwitch, Watchdog};
use crate::tag::Tag;
use crate::uptime::Uptime;

pub struct Leases {
    renewed: Option<Uptime>,
    attempts: HashMap<Tag, Lease>,
    /// What `alarm` is set for. Nothing is due before it.
    next: Option<Uptime>,
    /// Whether the timers may be wrong.
    changed: bool,
    /// Unlike a poll's timeout, it counts the time for which the machine was suspended.
    alarm: OwnedFd,
    watchdog: Watchdog,
}

struct Lease {
    length: Duration,
    grace: Duration,
    ends: Uptime,
    stage: Stage,
    _tether: KillSwitch,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    /// No renewal brings it back.
    Stopping,
    Killed,
}

impl Lease {
    fn kill_at(&self) -> Option<Uptime> {
        (self.stage != Stage::Killed).then(|| self.ends + self.grace)
    }

    fn due(&self) -> Option<Uptime> {
        if self.stage == Stage::Running { Some(self.ends) } else { self.kill_at() }
    }
}

impl Leases {
    pub fn new() -> io::Result<Self> {
        let alarm = timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let watchdog = Watchdog::new()?;
        Ok(Self { renewed: None, attempts: HashMap::new(), next: None, changed: false, alarm, watchdog })
    }

    pub fn len(&self) -> usize {
        self.attempts.len()
    }

    /// When a lease of this length ends, unless it has.
    pub fn end_of(&self, length: Duration) -> Option<Uptime> {
        Some(self.renewed? + length).filter(|ends| *ends > Uptime::now())
    }

    pub fn renew(&mut self, sent_at: Uptime) {
        self.renewed = self.renewed.max(Some(sent_at));
        for lease in self.attempts.values_mut().filter(|lease| lease.stage == Stage::Running) {
            lease.ends = lease.ends.max(sent_at + lease.length);
        }
        self.changed = true;
    }

    /// Sets the timers at once, since the keeper may hang on the very next order.
    pub fn add(&mut self, tag: Tag, length: Duration, grace: Duration, tether: KillSwitch) {
        let ends = self.renewed.unwrap_or(Uptime(0)) + length;
        self.attempts.insert(tag, Lease { length, grace, ends, stage: Stage::Running, _tether: tether });
        self.set_timers();
    }

    pub fn remove(&mut self, tag: Tag) {
        self.changed |= self.attempts.remove(&tag).is_some();
    }

    /// The attempts to stop, each with what is left of its grace. One comes again when none is left.
    pub fn take_due(&mut self) -> Vec<(Tag, Duration)> {
        let Some(now) = self.next.and_then(|next| Some(Uptime::now()).filter(|now| *now >= next)) else {
            return Vec::new();
        };
        self.changed = true;
        let due = self.attempts.iter_mut().filter(|(_, lease)| lease.due().is_some_and(|due| due <= now));
        due.map(|(tag, lease)| {
            let left = (lease.ends + lease.grace).since(now);
            lease.stage = if left.is_zero() { Stage::Killed } else { Stage::Stopping };
            (*tag, left)
        })
        .collect()
    }

    /// Once the signals that were due have been sent.
    pub fn settle(&mut self) {
        if self.changed {
            self.set_timers();
        }
    }

    fn set_timers(&mut self) {
        self.changed = false;
        self.next = self.attempts.values().filter_map(Lease::due).min();
        let kill_at = self.attempts.values().filter_map(Lease::kill_at).min();
        // Zero turns it off. Neither call fails on a timer that exists and a time that is well formed.
        let at = Duration::from_millis(self.next.map_or(0, |next| next.0.max(1)));
        let setting =
            Itimerspec { it_interval: Timespec::default(), it_value: at.try_into().unwrap_or_default() };
        let _ = timerfd_settime(&self.alarm, TimerfdTimerFlags::ABSTIME, &setting);
        let _ = self
            .watchdog
            .set(kill_at.map_or(Duration::ZERO, |at| at.since(Uptime::now()) + KEEPER_ALLOWANCE));
    }
}

/// Readable when something is due.
impl AsFd for Leases {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }
}

//! The rules by which the cluster time follows wall clocks. They read no clock themselves.

use super::readings::{Readings, Span, TOLERANCE_MS};
use crate::store::{Jump, SavedBoot, SavedStep, SavedTime};

const MINUTE_MS: i64 = 60_000;
/// How long a jump of a majority's clocks must last. Servers may share a source of time, and its faults.
pub const MAJORITY_WAIT_MS: i64 = 10_000;
/// How long a jump must last if no other clock can confirm it.
pub const UNCONFIRMED_WAIT_MS: i64 = 15 * MINUTE_MS;
/// A shorter step forward, as over a reboot, does not delay deletion.
const TRUSTED_STEP_MS: i64 = 10 * MINUTE_MS;
/// An unconfirmed step delays deletion for its own length, up to this. It spans a weekend.
pub const LONGEST_DOUBT_MS: i64 = 3 * 24 * 60 * MINUTE_MS;
const MOST_STEPS: usize = 16;
/// The start of 2025. A clock that shows an earlier time has been reset, as by an empty battery.
const EARLIEST_MS: i64 = 1_735_689_600_000;

/// The cluster time and the deletion time, as offsets from the monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offsets {
    pub time: i64,
    pub deletion: i64,
    /// The total length of the steps that are not yet trusted.
    pub unconfirmed: i64,
}

/// A step forward that the cluster time took on the word of one clock.
#[derive(Clone, Copy)]
struct Step {
    length: i64,
    trusted_at: i64,
}

pub struct Estimate {
    boot_id: Option<String>,
    offset: Option<i64>,
    /// The offset when the server last ran, if the machine has not rebooted since. The monotonic clock has then
    /// measured the downtime.
    resumed: Option<i64>,
    /// The offset that the time would have if it had stood still while the server was down.
    last_run: Option<i64>,
    jump: Option<Jump>,
    /// The oldest comes first.
    unconfirmed: Vec<Step>,
}

impl Estimate {
    /// Here and below, `now` is the monotonic clock.
    pub fn new(saved: Option<SavedTime>, boot_id: Option<String>, now: i64) -> Self {
        let is_current = |boot: &&SavedBoot| Some(&boot.id) == boot_id.as_ref() && boot.monotonic_ms <= now;
        let boot = saved.as_ref().and_then(|saved| saved.boot.as_ref()).filter(is_current);
        let steps = saved.iter().flat_map(|saved| &saved.unconfirmed);
        let unconfirmed = steps.map(|step| Step { length: step.length_ms, trusted_at: now + step.left_ms });
        Self {
            boot_id,
            offset: None,
            resumed: saved.as_ref().zip(boot).map(|(saved, boot)| saved.time_ms - boot.monotonic_ms),
            last_run: saved.as_ref().map(|saved| saved.time_ms - now),
            jump: boot.and_then(|boot| boot.jump),
            unconfirmed: unconfirmed.collect(),
        }
    }

    pub fn to_saved(&self, now: i64) -> Option<SavedTime> {
        let save = |step: &Step| SavedStep { length_ms: step.length, left_ms: step.trusted_at - now };
        Some(SavedTime {
            time_ms: now + self.offset?,
            unconfirmed: self.unconfirmed.iter().map(save).collect(),
            boot: self.boot_id.clone().map(|id| SavedBoot { id, monotonic_ms: now, jump: self.jump }),
        })
    }

    /// The total length of the steps that are not yet trusted.
    pub fn unconfirmed_ms(&self) -> i64 {
        self.unconfirmed.iter().map(|step| step.length).sum()
    }

    /// Returns None while the time is not known.
    pub fn update(&mut self, readings: &Readings, now: i64) -> Option<Offsets> {
        self.unconfirmed.retain(|step| now < step.trusted_at);
        let range = readings.majority_range();
        let jump = self.jump.take();
        self.offset = match (self.offset, readings.leader, range) {
            (offset, Some(leader), _) => Some(leader.nearest_to(offset.unwrap_or(readings.own.middle()))),
            (None, None, Some(range)) => Some(range.nearest_to(self.likeliest(readings, now))),
            (Some(offset), None, Some(range)) => {
                Some(self.approach(offset, range.nearest_to(offset), jump, MAJORITY_WAIT_MS, now))
            }
            // A server that is cut off can write nothing, so it waits for the others' clocks.
            (offset, None, None) if !readings.has_quorum() => offset,
            (offset, None, None) => Some(match offset.or(self.resumed) {
                Some(offset) => self.follow_unconfirmed(offset, readings.own, jump, now),
                None => self.start_unconfirmed(readings.own.middle(), now),
            }),
        };
        let time = self.offset?;
        // Nothing is deleted by a time that a majority of the clocks, or the only one, has yet to reach.
        let reached = range.unwrap_or(readings.own).low;
        let is_reached = reached >= time - TOLERANCE_MS;
        if is_reached && range.is_some() {
            self.unconfirmed.clear();
        }
        let unconfirmed = self.unconfirmed_ms();
        let trusted = time - unconfirmed;
        Some(Offsets { time, deletion: if is_reached { trusted } else { trusted.min(reached) }, unconfirmed })
    }

    /// Chooses where to start among clocks that may disagree. A peer's cluster time has been checked already, and
    /// so has this server's from before a restart. Otherwise a clock is better if more agree with it, then if it has
    /// not gone back since the server last ran, and then if it is earlier, because an early time deletes nothing.
    fn likeliest(&self, readings: &Readings, now: i64) -> i64 {
        let earliest = self.last_run.map_or(EARLIEST_MS - now, |last| last - self.unconfirmed_ms());
        let clocks = || readings.wall_clocks.iter().flatten().copied();
        let rank = |clock: &Span| {
            let agreeing = clocks().filter(|other| other.agrees_with(clock.middle())).count();
            (agreeing, clock.high >= earliest - TOLERANCE_MS, -clock.low)
        };
        let resumed = self.resumed.map(|offset| Span { low: offset, high: offset });
        let best = readings.peer.or(resumed).or_else(|| clocks().max_by_key(rank)).unwrap_or(readings.own);
        // This server's own clock is read without a round trip.
        best.nearest_to(readings.own.middle())
    }

    /// After a reboot, one clock cannot tell a long downtime from a fault, so it is believed unless it has gone back.
    fn start_unconfirmed(&mut self, own: i64, now: i64) -> i64 {
        let Some(last_run) = self.last_run else { return own };
        if own < last_run - self.unconfirmed_ms() - TOLERANCE_MS {
            return last_run;
        }
        self.note_step(own - last_run, now);
        own
    }

    fn follow_unconfirmed(&mut self, offset: i64, own: Span, jump: Option<Jump>, now: i64) -> i64 {
        let target = own.nearest_to(offset);
        let undoes_steps = (offset - self.unconfirmed_ms() - TOLERANCE_MS..offset).contains(&target);
        let next = if undoes_steps {
            target
        } else if now + target < EARLIEST_MS {
            offset
        } else {
            self.approach(offset, target, jump, UNCONFIRMED_WAIT_MS, now)
        };
        self.note_step(next - offset, now);
        next
    }

    /// Follows drift at once, and a jump when it has lasted for `wait`.
    fn approach(&mut self, offset: i64, target: i64, jump: Option<Jump>, wait: i64, now: i64) -> i64 {
        let same_jump = jump.filter(|jump| (jump.to_ms - target).abs() <= TOLERANCE_MS);
        let since = same_jump.map_or(now, |jump| jump.since_ms);
        if (target - offset).abs() <= TOLERANCE_MS || now - since >= wait {
            return target;
        }
        self.jump = Some(Jump { to_ms: target, since_ms: since });
        offset
    }

    /// Records a step forward, or takes a step back off the newest steps.
    fn note_step(&mut self, mut length: i64, now: i64) {
        let mut trusted_at = now + length.clamp(0, LONGEST_DOUBT_MS);
        while (length < 0 || length > TRUSTED_STEP_MS && self.unconfirmed.len() >= MOST_STEPS)
            && let Some(newest) = self.unconfirmed.pop()
        {
            length += newest.length;
            trusted_at = trusted_at.max(newest.trusted_at);
        }
        if length > TRUSTED_STEP_MS {
            self.unconfirmed.push(Step { length, trusted_at });
        }
    }
}

//! Publishes the cluster time, saves it for the next start, and reports a wall clock that differs from it.

use std::path::PathBuf;

use super::Clock;
use super::estimate::{Estimate, Offsets};
use super::readings::{Readings, Span, TOLERANCE_MS, boot_id, monotonic_ms};
use crate::lifecycle::Lifecycle;
use crate::store::SavedTime;

const SAVE_INTERVAL_MS: i64 = 60_000;

pub struct Tracker {
    clock: Clock,
    dir: PathBuf,
    lifecycle: Lifecycle,
    estimate: Estimate,
    /// The monotonic time of the next routine save.
    next_save: i64,
    is_clock_wrong: bool,
    reported_unconfirmed_ms: i64,
}

impl Tracker {
    /// The last entry's stamp stands in for a saved time that the directory lacks.
    pub fn new(
        clock: Clock,
        dir: PathBuf,
        saved: Option<SavedTime>,
        last_stamp_ms: Option<u64>,
        lifecycle: Lifecycle,
    ) -> Self {
        let from_log = last_stamp_ms.and_then(|stamp| i64::try_from(stamp).ok());
        let saved =
            saved.or(from_log.map(|time_ms| SavedTime { time_ms, unconfirmed: Vec::new(), boot: None }));
        let now = monotonic_ms();
        let estimate = Estimate::new(saved, boot_id(), now);
        Self {
            clock,
            dir,
            lifecycle,
            estimate,
            next_save: now,
            is_clock_wrong: false,
            reported_unconfirmed_ms: 0,
        }
    }

    pub async fn update(&mut self, readings: &Readings) {
        let now = monotonic_ms();
        let Some(offsets) = self.estimate.update(readings, now) else { return };
        let before = *self.clock.0.borrow();
        let step = before.map_or(0, |before| offsets.time - before.time);
        let has_stepped = step.abs() > TOLERANCE_MS;
        let unconfirmed = self.estimate.unconfirmed_ms();
        let has_new_doubt = unconfirmed > self.reported_unconfirmed_ms;
        self.reported_unconfirmed_ms = unconfirmed;
        if has_new_doubt {
            // The doubt must be on disk before an entry is stamped, or a restart would take the stamp for
            // the truth.
            self.save(now).await;
            tracing::warn!(
                "the time has moved {} ahead, by a downtime or a wrong clock, and no other server confirms it; \
                 deletion by age runs that much late for now; check this machine's clock",
                describe(unconfirmed)
            );
        }
        self.clock.0.send_replace(Some(offsets));
        if has_stepped {
            let direction = if step > 0 { "forward" } else { "back" };
            tracing::warn!("the cluster time has stepped {direction} by {}", describe(step));
        }
        let was_clock_wrong = self.is_clock_wrong;
        self.report(readings.own, offsets);
        if has_stepped || self.is_clock_wrong != was_clock_wrong || now >= self.next_save {
            self.save(now).await;
        }
    }

    fn report(&mut self, own: Span, offsets: Offsets) {
        let ahead = own.nearest_to(offsets.time) - offsets.time;
        metrics::gauge!("allot_clock_offset_seconds").set(ahead as f64 / 1000.0);
        metrics::gauge!("allot_deletion_delay_seconds")
            .set((offsets.time - offsets.deletion) as f64 / 1000.0);
        let is_wrong = !own.agrees_with(offsets.time);
        match (std::mem::replace(&mut self.is_clock_wrong, is_wrong), is_wrong) {
            (false, true) => {
                metrics::counter!("allot_clock_faults_total").increment(1);
                let direction = if ahead > 0 { "ahead of" } else { "behind" };
                tracing::warn!(
                    "this machine's clock is {} {direction} the cluster time; the server goes by the cluster time",
                    describe(ahead)
                );
            }
            (true, false) => tracing::info!("this machine's clock agrees with the cluster time again"),
            _ => {}
        }
    }

    /// A failure does not stop the server, because the file matters only at the next start.
    async fn save(&mut self, now: i64) {
        self.next_save = now + SAVE_INTERVAL_MS;
        let Some(saved) = self.estimate.to_saved(now) else { return };
        let dir = self.dir.clone();
        if let Err(error) = self.lifecycle.blocking(move || saved.save(&dir)).await {
            tracing::warn!("cannot save the time in {}: {error}", self.dir.display());
        }
    }
}

/// A length of time, rounded to the largest unit of which it has at least two.
fn describe(ms: i64) -> String {
    let seconds = ms.abs() as f64 / 1000.0;
    let units = [(86_400.0, "days"), (3600.0, "hours"), (60.0, "minutes")];
    let (unit, name) = units.into_iter().find(|(unit, _)| seconds >= 2.0 * unit).unwrap_or((1.0, "seconds"));
    format!("{:.0} {name}", seconds / unit)
}

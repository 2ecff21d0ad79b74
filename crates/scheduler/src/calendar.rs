//! Computes when schedules fire.

use std::time::Duration;

use allot_model::{Invalid, Recurrence, Timestamp};
use allot_state::{Decision, Firing, State};
use croner::parser::{CronParser, FixedTimeRule};

/// All the firings that were missed by more than this, as when the cluster was down, result in a single run.
pub(crate) const CATCH_UP: Duration = Duration::from_secs(3600);
/// While the time is in doubt, a firing that seems later than this stands for all that seem to have been missed.
const CATCH_UP_IN_DOUBT: Duration = Duration::from_secs(600);
const FIRINGS_AT_ONCE: usize = 256;

/// The first firing after `time`, if there is one.
pub fn next_firing(recurrence: &Recurrence, time: Timestamp) -> Result<Option<Timestamp>, Invalid> {
    let Recurrence { cron, time_zone, .. } = recurrence;
    let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
    let pattern = parser.parse(cron).map_err(|error| {
        Invalid(format!("{cron:?} is not a cron expression, such as \"30 2 * * MON-FRI\": {error}"))
    })?;
    let zone = jiff::tz::TimeZone::get(time_zone)
        .map_err(|_| Invalid(format!("{time_zone:?} is not a time zone, such as UTC or Europe/Paris")))?;
    let start =
        jiff::Timestamp::from_second((time.0 / 1000) as i64).ok().map(|time| time.to_zoned_datetime(zone));
    let next = start.and_then(|start| pattern.find_next_occurrence(&start, false).ok());
    Ok(next.and_then(|next| next.timestamp().as_millisecond().try_into().ok()).map(Timestamp))
}

/// The time after which the firing that follows `at` is looked for. Time is known to have passed up to `confirmed`.
fn resume_after(at: Timestamp, now: Timestamp, confirmed: Timestamp) -> Timestamp {
    if now.since(at.max(confirmed)) > CATCH_UP_IN_DOUBT {
        return now;
    }
    at.max(Timestamp(now.0.saturating_sub(CATCH_UP.as_millis() as u64)))
}

pub(crate) fn due(state: &State, now: Timestamp, confirmed: Timestamp) -> Option<Decision> {
    let due = state.schedules().due().take_while(|(at, _)| *at <= now).take(FIRINGS_AT_ONCE);
    let firings = Vec::from_iter(due.map(|(at, schedule)| {
        let next = next_firing(&schedule.recurrence, resume_after(at, now, confirmed))
            .inspect_err(|error| tracing::warn!("schedule {} ends: {error}", schedule.recurrence.name));
        Firing { schedule: schedule.id, at, next: next.unwrap_or_default() }
    }));
    (!firings.is_empty()).then_some(Decision::Fire(firings))
}

/// Moves back the schedules that a wrong clock has left far ahead. After a step back of less than
/// [`CATCH_UP`] a schedule waits instead, so that no firing happens twice.
pub(crate) fn too_far_ahead(state: &State, now: Timestamp) -> Option<Decision> {
    let horizon = now + CATCH_UP;
    let distant = state.schedules().due().filter(|(at, _)| *at > horizon);
    let moves = distant.filter_map(|(at, schedule)| {
        let first_after = |time| next_firing(&schedule.recurrence, time).ok().flatten();
        first_after(horizon).filter(|expected| *expected < at)?;
        let next = first_after(now)?;
        tracing::warn!(
            "schedule {} was not due until {at}; it now fires at {next}",
            schedule.recurrence.name
        );
        Some(Firing { schedule: schedule.id, at, next: Some(next) })
    });
    let moves = Vec::from_iter(moves.take(FIRINGS_AT_ONCE));
    (!moves.is_empty()).then_some(Decision::Fire(moves))
}

#[cfg(test)]
mod tests {
    use allot_model::Overlap;

    use super::*;

    fn firings(cron: &str, from: &str) -> Vec<String> {
        let recurrence = Recurrence {
            name: "a".into(),
            cron: cron.into(),
            time_zone: "europe/paris".into(),
            overlap: Overlap::Allow,
        };
        let from = Timestamp(from.parse::<jiff::Timestamp>().unwrap().as_millisecond() as u64);
        let times = std::iter::successors(Some(from), |time| next_firing(&recurrence, *time).unwrap());
        times.skip(1).take(2).map(|time| time.to_string()[5..19].to_owned()).collect()
    }

    #[test]
    fn missed_firings_are_made_up_only_if_the_gap_is_short_or_confirmed() {
        let minute = |minutes: u64| Timestamp(minutes * 60_000);
        assert_eq!(resume_after(minute(1), minute(9000), minute(9000)), minute(8940));
        assert_eq!(resume_after(minute(1), minute(30), minute(30)), minute(1));
        assert_eq!(resume_after(minute(1), minute(9000), minute(0)), minute(9000));
        assert_eq!(resume_after(minute(8995), minute(9000), minute(0)), minute(8995));
    }

    #[test]
    fn a_fixed_time_fires_once_on_the_days_that_the_clocks_change() {
        assert_eq!(firings("30 2 * * *", "2027-03-27T12:00Z"), ["03-28T01:00:00", "03-29T00:30:00"]);
        assert_eq!(firings("30 2 * * *", "2027-10-30T12:00Z"), ["10-31T00:30:00", "11-01T01:30:00"]);
        assert_eq!(firings("*/2 * * * * *", "2027-01-01T00:00:02.5Z"), ["01-01T00:00:04", "01-01T00:00:06"]);
        assert!(firings("0 0 30 2 *", "2027-01-01T00:00Z").is_empty());
    }
}

//! Dates as people type them, for the bounds of a report.
//!
//! A date without an offset is in UTC. Allot prints its times in UTC and sums old usage by the UTC day, and a
//! report must be the same for the command line and for HTTP, where the caller's zone is unknown.

use std::str::FromStr;
use std::time::Duration;

use crate::name::require;
use crate::{Invalid, Period, Timestamp, parse_duration};

const DAY_MS: u64 = 86_400_000;

/// An instant, a day or a month. It may be relative to the present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Date {
    Ago(Duration),
    /// The whole of the day that was so many days before today.
    DaysBack(u64),
    /// `end` is the start of the next day or month. For an instant it equals `start`.
    Fixed {
        start: Timestamp,
        end: Timestamp,
    },
}

impl Date {
    /// Returns the period from the start of `since` to the end of `until`, so that it includes a day or a
    /// month that either names.
    pub fn period(since: Option<Self>, until: Option<Self>, now: Timestamp) -> Result<Period, Invalid> {
        let since = since.map(|date| date.bounds(now).0);
        let until = until.map(|date| date.bounds(now));
        if let (Some(since), Some((start, end))) = (since, until) {
            require!(since < end || since == start, "`since` ({since}) is later than `until` ({start})");
        }
        Ok(Period { since, until: until.map(|(_, end)| end) })
    }

    fn bounds(self, now: Timestamp) -> (Timestamp, Timestamp) {
        match self {
            Self::Ago(span) => {
                let time = Timestamp(now.0.saturating_sub(span.as_millis().try_into().unwrap_or(u64::MAX)));
                (time, time)
            }
            Self::DaysBack(days) => {
                let start = (now.0 / DAY_MS).saturating_sub(days) * DAY_MS;
                (Timestamp(start), Timestamp(start + DAY_MS))
            }
            Self::Fixed { start, end } => (start, end),
        }
    }
}

impl FromStr for Date {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let word = text.trim().to_ascii_lowercase();
        let span = word.strip_suffix("ago").unwrap_or(&word).trim_end();
        match word.as_str() {
            "now" => Ok(Self::Ago(Duration::ZERO)),
            "today" => Ok(Self::DaysBack(0)),
            "yesterday" => Ok(Self::DaysBack(1)),
            _ if humantime::parse_duration(span).is_ok() => parse_duration(span).map(Self::Ago),
            _ => parse_fixed(&word).ok_or_else(|| {
                Invalid(format!(
                    "{text:?} is not a date; write 2026-12-01, 2026-12, '2026-12-01 09:30', \
                     2026-12-01T09:30:00+01:00, today, or how long ago, as in 30d"
                ))
            }),
        }
    }
}

/// Reads a month, a day, or a day with a time. `text` must be in lower case.
fn parse_fixed(text: &str) -> Option<Date> {
    let (day, time) = text.split_once(['t', ' ']).map_or((text, None), |(day, time)| (day, Some(time)));
    let numbers = day.split(['-', '/']).map(number).collect::<Option<Vec<_>>>()?;
    let (start, end) = match (&numbers[..], time) {
        (&[year, 12], None) => (midnight(year, 12, 1)?, midnight(year, 12, 31)? + DAY_MS),
        (&[year, month], None) => (midnight(year, month, 1)?, midnight(year, month + 1, 1)?),
        (&[year, month, day], None) => midnight(year, month, day).map(|start| (start, start + DAY_MS))?,
        (&[year, month, day], Some(time)) => {
            let instant = midnight(year, month, day)?.saturating_add_signed(millis_after_midnight(time)?);
            (instant, instant)
        }
        _ => return None,
    };
    Some(Date::Fixed { start: Timestamp(start), end: Timestamp(end) })
}

/// A year before 1970 is refused, and so is a date such as 1/2/26, whose order of fields is a guess.
fn midnight(year: u16, month: u16, day: u16) -> Option<u64> {
    parse_utc(&format!("{year:04}-{month:02}-{day:02}T00:00:00"))
}

/// Reads a time of day with its zone, and returns how long that is after the date's midnight in UTC.
fn millis_after_midnight(text: &str) -> Option<i64> {
    let (clock, zone) = text.split_at(text.find(['z', 'u', '+', '-']).unwrap_or(text.len()));
    let offset = match zone.split_at_checked(1) {
        _ if matches!(zone, "" | "z" | "utc") => 0,
        Some(("+", offset)) => offset_millis(offset)?,
        Some(("-", offset)) => -offset_millis(offset)?,
        _ => return None,
    };
    let (hours, rest) = clock.trim().split_once(':')?;
    let (minutes, seconds) = rest.split_once(':').unwrap_or((rest, "00"));
    let clock = parse_utc(&format!("1970-01-01T{:02}:{minutes}:{seconds}", number(hours)?))?;
    Some(i64::try_from(clock).ok()? - offset)
}

/// Reads `01`, `0130` or `01:30`.
fn offset_millis(text: &str) -> Option<i64> {
    let (hours, minutes) = text.split_once(':').or_else(|| text.split_at_checked(2))?;
    let minutes = if minutes.is_empty() { "00" } else { minutes };
    parse_utc(&format!("1970-01-01T{hours}:{minutes}:00"))?.try_into().ok()
}

fn parse_utc(text: &str) -> Option<u64> {
    humantime::parse_rfc3339_weak(text).ok().map(|time| Timestamp::from(time).0)
}

fn number(digits: &str) -> Option<u16> {
    digits.parse().ok().filter(|_| !digits.starts_with('+'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn period(since: &str, until: &str) -> Result<String, Invalid> {
        let now = Timestamp(parse_utc("2026-12-30T12:00:00").unwrap());
        let Period { since, until } = Date::period(Some(since.parse()?), Some(until.parse()?), now)?;
        Ok(format!("{} {}", since.unwrap(), until.unwrap()).replace(":00.000Z", ""))
    }

    #[test]
    fn a_period_includes_the_day_or_month_that_ends_it() {
        for (text, expected) in [
            ("2026-12-01", "2026-12-01T00:00 2026-12-02T00:00"),
            (" 2028/2/29 ", "2028-02-29T00:00 2028-03-01T00:00"),
            ("2026-02", "2026-02-01T00:00 2026-03-01T00:00"),
            ("2026-12", "2026-12-01T00:00 2027-01-01T00:00"),
            ("Today", "2026-12-30T00:00 2026-12-31T00:00"),
            ("yesterday", "2026-12-29T00:00 2026-12-30T00:00"),
        ] {
            assert_eq!(period(text, text).unwrap(), expected);
        }
        assert!(period("2026-12-02", "2026-12-01").unwrap_err().0.contains("is later than"));
    }

    #[test]
    fn an_instant_is_in_utc_unless_it_has_an_offset() {
        for text in [
            "2026-12-29 9:30",
            "2026-12-29T09:30:00",
            "2026-12-29T09:30:00.000123Z",
            "2026-12-29 09:30 UTC",
            "2026-12-29T15:00:00+05:30",
            "2026-12-28 23:30:00 -1000",
            "2026-12-29T10:30+01",
            "1d 2h 30m",
            "1590 minutes ago",
        ] {
            assert_eq!(period(text, "now").unwrap(), "2026-12-29T09:30 2026-12-30T12:00", "{text}");
        }
    }

    #[test]
    fn what_is_unclear_or_impossible_is_refused() {
        let dates =
            ["", "7", "2026", "12/01/2026", "1/2/26", "2026-02-29", "2026-13", "2026-65535", "2026-12 9:30"];
        let times = ["24:00", "9", "9:30pm", "9:30 CET", "9:30+25:00", "9:30+", "9:30:00 01:00", "é:é+é"];
        for text in dates.map(String::from).into_iter().chain(times.map(|time| format!("2026-12-01 {time}")))
        {
            assert!(text.parse::<Date>().is_err_and(|error| error.0.contains("is not a date")), "{text}");
        }
    }
}

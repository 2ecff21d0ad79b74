//! Reads the times that archives give their entries. Each counts from the Unix epoch.

use std::time::Duration;

use zip::{DateTime, ExtraField};

/// Parses the `mtime` of a pax header, such as `1700000000.25`.
pub(super) fn of_pax(text: &str) -> Option<Duration> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds = format!("{fraction:0<9}").get(..9)?.parse().ok()?;
    Some(Duration::new(seconds.parse().ok()?, nanoseconds))
}

/// A zip's plain time has no time zone. Taking it as UTC keeps the entries in order.
pub(super) fn of_zip<'a>(
    mut fields: impl Iterator<Item = &'a ExtraField>,
    plain: Option<DateTime>,
) -> Duration {
    let extended = fields.find_map(|field| match field {
        ExtraField::ExtendedTimestamp(times) => times.mod_time().map(u64::from),
        _ => None,
    });
    Duration::from_secs(extended.or(plain.map(seconds)).unwrap_or(0))
}

fn seconds(time: DateTime) -> u64 {
    /// The days from 1 March of the year 0 to the epoch.
    const EPOCH_DAYS: u64 = 719_468;
    // Years start in March here, so that a leap day comes last.
    let year = u64::from(time.year()) - u64::from(time.month() <= 2);
    let month = (u64::from(time.month()) + 9) % 12;
    let days =
        year * 365 + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 + u64::from(time.day());
    let hours = days.saturating_sub(EPOCH_DAYS + 1) * 24 + u64::from(time.hour());
    (hours * 60 + u64::from(time.minute())) * 60 + u64::from(time.second())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_exactly() {
        let pax = ["7", "7.25", "7.0000000019", "-7", "7.é"].map(of_pax);
        let at = |nanoseconds| Some(Duration::new(7, nanoseconds));
        assert_eq!(pax, [at(0), at(250_000_000), at(1), None, None]);
        let leap_day = DateTime::from_date_and_time(2024, 2, 29, 1, 2, 4).ok();
        assert_eq!(of_zip(std::iter::empty(), leap_day).as_secs(), 1_709_168_524);
    }
}

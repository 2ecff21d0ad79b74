//! Budgets: how much a queue, or each of its users, may use in a calendar period.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::text::string_enum;
use crate::{Timestamp, Weight};

const DAY_MS: u64 = 86_400_000;
/// The Gregorian calendar repeats after this many days.
const DAYS_IN_400_YEARS: u64 = 146_097;

string_enum! {
    /// A period of the calendar, in UTC. A week starts on Monday.
    #[derive(Deserialize)]
    BudgetPeriod {
        Day = "day",
        Week = "week",
        Month = "month",
    }
}

string_enum! {
    /// What a budget counts. Each is the column of the same name in `allot usage`.
    BudgetUnit {
        CpuHours = "cpu_hours",
        GpuHours = "gpu_hours",
        Cost = "cost",
    }
}

/// Only the amounts that are set are limited. Each is in millionths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget {
    pub cpu_hours: Option<Weight>,
    pub gpu_hours: Option<Weight>,
    pub cost: Option<Weight>,
    pub period: BudgetPeriod,
}

impl Budget {
    pub fn limits(&self) -> impl Iterator<Item = (BudgetUnit, Weight)> + use<> {
        let amounts = BudgetUnit::ALL.iter().zip([self.cpu_hours, self.gpu_hours, self.cost]);
        amounts.filter_map(|(unit, amount)| Some((*unit, amount?)))
    }
}

impl BudgetUnit {
    /// Writes an amount for people, as in `12.5 CPU hours`.
    pub fn describe(self, amount: f64) -> String {
        // A small amount keeps three significant digits, so that it does not read as zero.
        let places = (2..9).find(|places| amount * 10_f64.powi(*places) >= 100.0).unwrap_or(9);
        let number = format!("{amount:.*}", places as usize);
        let number = number.trim_end_matches('0').trim_end_matches('.');
        let hours = if number == "1" { "hour" } else { "hours" };
        match self {
            Self::CpuHours => format!("{number} CPU {hours}"),
            Self::GpuHours => format!("{number} GPU {hours}"),
            Self::Cost => format!("{number} in cost"),
        }
    }
}

impl BudgetPeriod {
    /// The period that `time` is in.
    pub fn around(self, time: Timestamp) -> Range<Timestamp> {
        let day = time.0 / DAY_MS;
        let days = match self {
            Self::Day => day..day + 1,
            // Day 0 was a Thursday.
            Self::Week => day.saturating_sub((day + 3) % 7)..day + 7 - (day + 3) % 7,
            Self::Month => month_around(day),
        };
        Timestamp(days.start * DAY_MS)..Timestamp(days.end.saturating_mul(DAY_MS))
    }
}

/// Days are counted from the start of 1970.
fn month_around(day: u64) -> Range<u64> {
    let leap_days = |year: u64| {
        u64::from(year.is_multiple_of(4) && !year.is_multiple_of(100) || year.is_multiple_of(400))
    };
    let (mut start, mut year) = (day - day % DAYS_IN_400_YEARS, 1970);
    while day >= start + 365 + leap_days(year) {
        start += 365 + leap_days(year);
        year += 1;
    }
    for length in [31, 28 + leap_days(year), 31, 30, 31, 30, 31, 31, 30, 31, 30] {
        if day < start + length {
            return start..start + length;
        }
        start += length;
    }
    start..start + 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_follow_the_calendar() {
        let date = |time: Timestamp| time.to_string()[..10].to_owned();
        for day in (0..20_000).map(|step| step * 11) {
            let time = Timestamp(day * DAY_MS + day * 7919 % DAY_MS);
            let Range { start, end } = BudgetPeriod::Month.around(time);
            assert_eq!(date(start), format!("{}-01", &date(time)[..7]));
            assert!(date(end).ends_with("-01") && date(Timestamp(end.0 - 1))[..7] == date(time)[..7]);
        }
        let sunday_night = Timestamp::from(humantime::parse_rfc3339("2027-01-03T23:59:59Z").unwrap());
        let around =
            |period: BudgetPeriod| [period.around(sunday_night).start, period.around(sunday_night).end];
        assert_eq!(around(BudgetPeriod::Week).map(date), ["2026-12-28", "2027-01-04"]);
        assert_eq!(around(BudgetPeriod::Day).map(date), ["2027-01-03", "2027-01-04"]);
    }

    #[test]
    fn a_small_amount_does_not_read_as_zero() {
        let texts = [0.0, 0.000_277_8, 1.0, 1000.0, 1234.567].map(|it| BudgetUnit::CpuHours.describe(it));
        assert_eq!(
            texts,
            ["0 CPU hours", "0.000278 CPU hours", "1 CPU hour", "1000 CPU hours", "1234.57 CPU hours"]
        );
    }
}

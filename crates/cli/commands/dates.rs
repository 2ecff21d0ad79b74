//! The flags that choose a period, for `allot history` and `allot audit`.

use allot_model::{Date, Period};
use anyhow::Result;

use crate::show;

#[derive(clap::Args)]
pub struct Dates {
    /// Start at this date, such as 2026-12-01, '2026-12-01 09:30' or 30d for that long ago; it is in UTC
    /// unless it has an offset
    #[arg(long, value_name = "DATE")]
    since: Option<Date>,
    /// End at this date; a day or a month without a time is included whole
    #[arg(long, value_name = "DATE")]
    until: Option<Date>,
}

impl Dates {
    pub fn period(&self) -> Result<Period> {
        Ok(Date::period(self.since, self.until, show::now())?)
    }
}

//! Builds a usage query from what people type.

use std::str::FromStr;
use std::time::Duration;

use crate::{Date, Dimension, Invalid, Timestamp, UsageQuery, check_text};

/// One thing that a usage report is grouped by: `queue`, `user`, `pool` or `label:KEY`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grouping {
    Dimension(Dimension),
    Label(String),
}

impl FromStr for Grouping {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().split_once(':') {
            Some((word, key)) if word.eq_ignore_ascii_case("label") => {
                check_text("a label's key", key)?;
                Ok(Self::Label(key.trim().to_owned()))
            }
            _ => match text.trim().parse() {
                Ok(dimension) => Ok(Self::Dimension(dimension)),
                Err(Invalid(message)) => Err(Invalid(format!("{message} or label:KEY"))),
            },
        }
    }
}

impl UsageQuery {
    /// How far back from its end a report goes, if its start is not given.
    pub const DEFAULT_SPAN: Duration = Duration::from_secs(7 * 86_400);

    /// Returns a query with no filters. A grouping that is repeated counts once.
    pub fn grouped(
        groupings: &[Grouping],
        since: Option<Date>,
        until: Option<Date>,
        now: Timestamp,
    ) -> Result<Self, Invalid> {
        let period = Date::period(since, until, now)?;
        let end = period.until.map_or(now, |until| until.min(now));
        let default_since = Timestamp(end.0.saturating_sub(Self::DEFAULT_SPAN.as_secs() * 1000));
        let mut query =
            Self { since: period.since.unwrap_or(default_since), until: period.until, ..Self::default() };
        for grouping in groupings {
            match grouping {
                Grouping::Dimension(dimension) if !query.by.contains(dimension) => query.by.push(*dimension),
                Grouping::Label(key) if !query.by_labels.contains(key) => query.by_labels.push(key.clone()),
                _ => {}
            }
        }
        Ok(query)
    }
}

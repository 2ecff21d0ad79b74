//! The key and the flag that label a job.

use super::reader::{ParseError, Value};
use crate::name::require;
use crate::submission::check_label;
use crate::{Invalid, Labels};

pub(super) fn from_flags(flags: &[(String, String)]) -> Result<Labels, Invalid> {
    let mut labels = Labels::new();
    for (key, value) in flags {
        let earlier = labels.insert(key.clone(), value.clone());
        require!(earlier.is_none_or(|earlier| earlier == *value), "--label {key} is given two values");
    }
    Ok(labels)
}

pub(super) fn read(labels: Value) -> Result<Labels, ParseError> {
    let label = |entry: Value| {
        entry.locate(check_label(entry.key(), entry.text()?))?;
        Ok((entry.key().to_owned(), entry.string()?))
    };
    labels.entries()?.into_iter().map(label).collect()
}

//! Readers for the kinds of value that several of a scenario's tables have.

use std::time::Duration;

use allot_model::file::{ParseError, QueueFile, Table, Value};
use allot_model::{Invalid, QueueTree, check_identifier};

/// Reads the queue file that a scenario names.
pub(super) type Load<'a> = &'a dyn Fn(&str) -> Result<QueueFile, Invalid>;

/// Reads the queues from the file that the table names in `queues`, or from the table itself.
pub(super) fn read_queues(
    table: &Table,
    load: Load,
    warnings: &mut Vec<String>,
) -> Result<Option<QueueTree>, ParseError> {
    let file = match (table.get("queues"), QueueFile::KEYS.iter().find_map(|key| table.get(key))) {
        (None, None) => return Ok(None),
        (None, Some(_)) => QueueFile::read(table)?,
        (Some(path), _) if path.is_table() => {
            return Err(path
                .error("`queues` is the path of a queue file; to set up a queue here, write [queue.NAME]"));
        }
        (Some(path), None) => path.locate(load(path.text()?))?,
        (Some(_), Some(inline)) => {
            return Err(inline.error(format!("`{}` belongs in the file that `queues` names", inline.key())));
        }
    };
    warnings.extend(file.warnings);
    Ok(Some(file.tree))
}

pub(super) fn one_or_more(value: Value<'_>) -> Result<Vec<Value<'_>>, ParseError> {
    if value.text().is_ok() { Ok(vec![value]) } else { value.list(r#"["one", "another"]"#) }
}

pub(super) fn identifier(what: &str) -> impl Fn(Value) -> Result<String, ParseError> {
    move |value| value.locate(check_identifier(what, value.text()?)).and_then(|()| value.string())
}

/// A duration must be a whole number of milliseconds, since the clock has no finer unit.
pub(super) fn duration(value: Value) -> Result<Duration, ParseError> {
    let duration = value.duration()?;
    let is_whole = duration.subsec_nanos().is_multiple_of(1_000_000);
    is_whole.then_some(duration).ok_or_else(|| value.error(format!("`{}` is finer than 1ms", value.key())))
}

pub(super) fn positive_duration(value: Value) -> Result<Duration, ParseError> {
    Some(duration(value)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| value.error(format!("`{}` must be at least 1ms", value.key())))
}

pub(super) fn positive_count(value: Value) -> Result<u64, ParseError> {
    Some(value.integer()?)
        .filter(|count| *count > 0)
        .ok_or_else(|| value.error(format!("`{}` must be at least 1", value.key())))
}

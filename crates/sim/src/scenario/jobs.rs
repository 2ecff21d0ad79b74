//! The `[[job]]` tables of a scenario: a job file's keys, when the job arrives, and how its tasks behave.

use std::path::Path;
use std::time::Duration;

use allot_model::JobSpec;
use allot_model::file::{JobDraft, ParseError, Table, Value};

use super::values::{duration, identifier, one_or_more, positive_count, positive_duration};
use crate::{Behaviour, limits};

const KEYS: &[&str] = &["at", "user", "runs_for", "fails", "ignores_sigterm", "every", "times"];
const DEFAULT_USER: &str = "user";

/// A job, submitted `times` times.
pub(super) struct Arrivals {
    pub line: usize,
    pub at: Duration,
    pub every: Duration,
    pub times: u64,
    pub user: String,
    pub spec: JobSpec,
    pub behaviour: Behaviour,
    /// The most by which a task runs longer than `behaviour` says.
    pub spread: Duration,
}

pub(super) fn read(jobs: Value, until: Option<Duration>) -> Result<Vec<Arrivals>, ParseError> {
    let keys = [KEYS, &JobDraft::keys()].concat();
    let mut all = Vec::new();
    let mut submissions = 0u64;
    let mut starts = 0u64;
    for (line, value) in jobs.tables()? {
        let arrivals = read_one(line, value, &value.table(&keys)?, until)?;
        submissions = submissions.saturating_add(arrivals.times);
        if submissions > limits::JOBS {
            return Err(value.error(format!("the scenario passes the limit of {} jobs", limits::JOBS)));
        }
        // If the scenario has an end, or the tasks never end, most of a large backlog may never start.
        if until.is_none() && arrivals.behaviour.runs_for.is_some() {
            starts += arrivals.times * arrivals.spec.task_count();
        }
        if starts > limits::STARTS {
            let message =
                format!("the scenario passes the limit of {} tasks started; set `until`", limits::STARTS);
            return Err(value.error(message));
        }
        all.push(arrivals);
    }
    Ok(all)
}

fn read_one(
    line: usize,
    value: Value,
    table: &Table,
    until: Option<Duration>,
) -> Result<Arrivals, ParseError> {
    // Nothing is launched, so the directory and the command do not matter.
    let mut draft = JobDraft::read(table, Path::new("/"))?;
    draft.common.command.get_or_insert_with(|| vec!["job".into()]);
    let at = table.read("at", duration)?.unwrap_or_default();
    let every = table.read("every", positive_duration)?;
    let before_the_end = until.zip(every).map(|(until, every)| {
        (until.saturating_sub(at).as_millis().div_ceil(every.as_millis()) as u64).max(1)
    });
    let times = match (every, table.read("times", positive_count)?) {
        (None, None | Some(1)) => 1,
        (None, Some(_)) => return Err(value.error("`times` needs `every`, the time between submissions")),
        (Some(_), times) => times.into_iter().chain(before_the_end).min().ok_or_else(|| {
            value.error("the job repeats for ever; give it `times`, or give the scenario `until`")
        })?,
    };
    let run_time = table.read("runs_for", read_run_time)?;
    let fails = table.read("fails", Value::boolean)?.unwrap_or(false);
    if fails && run_time.is_none() {
        return Err(value.error("`fails` needs `runs_for`, the time until a task fails"));
    }
    Ok(Arrivals {
        line,
        at,
        every: every.unwrap_or_default(),
        times,
        user: table.read("user", identifier("user"))?.unwrap_or(DEFAULT_USER.into()),
        spec: value.locate(draft.resolve())?,
        behaviour: Behaviour {
            runs_for: run_time.map(|(least, _)| least),
            fails,
            ignores_sigterm: table.read("ignores_sigterm", Value::boolean)?.unwrap_or(false),
            gives_up: false,
        },
        spread: run_time.map(|(least, most)| most - least).unwrap_or_default(),
    })
}

/// Returns the shortest and the longest run time.
fn read_run_time(value: Value) -> Result<(Duration, Duration), ParseError> {
    let times = one_or_more(value)?.into_iter().map(positive_duration).collect::<Result<Vec<_>, _>>()?;
    match times[..] {
        [time] => Ok((time, time)),
        [least, most] if least <= most => Ok((least, most)),
        _ => {
            Err(value
                .error(r#"`runs_for` must be a duration, or the least and the most, as in ["1m", "5m"]"#))
        }
    }
}

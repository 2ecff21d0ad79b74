//! Runs cases, and compares what Allot does with what they expect.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, ensure};
use toml::{Table, Value};

use crate::case::{Case, Expectation, Measure};
use crate::measure;

/// The error that floating-point arithmetic may add to a tolerance.
const ROUNDING: f64 = 1e-9;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Agrees,
    Excused { tag: String, how: String },
    Differs(String),
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agrees => f.write_str("agrees"),
            Self::Excused { tag, .. } => write!(f, "excused ({tag})"),
            Self::Differs(how) => write!(f, "differs {how}"),
        }
    }
}

/// Each case's id and verdict. A file that cannot be read has one verdict, under its own `name`.
pub fn run_file(name: &str, text: Result<String>) -> Vec<(String, Verdict)> {
    let cases = text.and_then(|text| match text.parse::<Table>()?.remove("case") {
        Some(Value::Array(cases)) => Ok(cases),
        _ => Err(anyhow!("it has no [[case]]")),
    });
    let run_case = |(case, number): (Value, u32)| {
        let id = case.get("id").and_then(Value::as_str).map_or(format!("{name}#{number}"), str::to_owned);
        let verdict =
            catch_unwind(AssertUnwindSafe(|| run_case(case))).unwrap_or(Err(anyhow!("it panicked")));
        (id, verdict.unwrap_or_else(unusable))
    };
    match cases {
        Ok(cases) => cases.into_iter().zip(1..).map(run_case).collect(),
        Err(error) => vec![(name.to_owned(), unusable(error))],
    }
}

/// No tag excuses a case that was not run.
fn unusable(error: anyhow::Error) -> Verdict {
    let words: Vec<_> = format!("{error:#}").split_whitespace().map(str::to_owned).collect();
    Verdict::Differs(format!("since it cannot be run: {}", words.join(" ")))
}

fn run_case(case: Value) -> Result<Verdict> {
    let case: Case = case.try_into()?;
    ensure!(!case.expect.is_empty(), "it expects nothing");
    let mut differences = Vec::new();
    for expectation in &case.expect {
        // Allot does not limit the victims in one round, so only the figures at rest are checked.
        if expectation.measure != Measure::Victims || !case.has(Measure::SettledVictims) {
            differences.extend(check(&case, expectation)?);
        }
    }
    let how = differences.join("; ");
    Ok(match case.excuse() {
        _ if differences.is_empty() => Verdict::Agrees,
        Some(tag) => Verdict::Excused { tag: tag.to_owned(), how },
        None => Verdict::Differs(how),
    })
}

fn check(case: &Case, expectation: &Expectation) -> Result<Option<String>> {
    let Expectation { measure, values: expected, tolerance, .. } = expectation;
    let mut actual = measure::take(case, expectation)?;
    let mut expected = expected.clone();
    match (measure, &mut expected) {
        (Measure::Starved, Value::Array(apps)) => apps.sort_by_key(Value::to_string),
        (Measure::Order, _) => {}
        _ => actual = as_much_as(&expected, &actual)?,
    }
    let name = Value::try_from(measure)?;
    let name = name.as_str().unwrap_or_default();
    Ok((!is_close(&expected, &actual, *tolerance))
        .then(|| format!("in {name}: expected {expected}, got {actual}")))
}

/// Only the queues, apps, nodes and resources that are named are checked.
fn as_much_as(expected: &Value, actual: &Value) -> Result<Value> {
    Ok(match (expected, actual) {
        (Value::Table(expected), Value::Table(actual)) => {
            let entries = expected.iter().map(|(name, expected)| {
                let actual = actual.get(name).with_context(|| format!("it expects {name}, and has none"))?;
                Ok((name.clone(), as_much_as(expected, actual)?))
            });
            entries.collect::<Result<Table>>()?.into()
        }
        (Value::Array(expected), Value::Array(actual)) => {
            Value::Array(actual.iter().take(expected.len()).cloned().collect())
        }
        _ => actual.clone(),
    })
}

fn is_close(expected: &Value, actual: &Value, tolerance: f64) -> bool {
    let pair = |(expected, actual)| is_close(expected, actual, tolerance);
    let number = |value: &Value| value.as_float().or(value.as_integer().map(|integer| integer as f64));
    match (expected, actual) {
        (Value::Table(a), Value::Table(b)) => a.keys().eq(b.keys()) && a.values().zip(b.values()).all(pair),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(pair),
        // A float would confuse large integers.
        (Value::Integer(a), Value::Integer(b)) => a.abs_diff(*b) as f64 <= tolerance,
        _ => match number(expected).zip(number(actual)) {
            Some((a, b)) => (a - b).abs() <= tolerance + ROUNDING,
            None => expected == actual,
        },
    }
}

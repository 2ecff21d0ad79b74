//! The flags that select jobs, for `allot jobs`, `allot history` and `allot cancel`.

use allot_model::{JobFilter, Labels, Progress, QueuePath, SCHEDULE, parse_label};
use anyhow::{Result, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};

#[derive(clap::Args)]
#[group(id = "filters", multiple = true)]
#[command(next_help_heading = "Filters")]
pub struct JobFilters {
    /// Only jobs with this name, in which * matches any text
    #[arg(long)]
    name: Option<String>,
    /// Only jobs in this queue or a queue below it
    #[arg(long, short)]
    queue: Option<QueuePath>,
    /// Only this user's jobs
    #[arg(long, short)]
    user: Option<String>,
    /// Only jobs in any of these states
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',', ignore_case = true, value_parser = state_parser())]
    states: Vec<Progress>,
    /// Only jobs that this schedule submitted
    #[arg(long, value_name = "NAME")]
    schedule: Option<String>,
    /// Only jobs with this label, as in project=atlas (repeatable)
    #[arg(long = "label", short, value_name = "K=V", value_parser = parse_label)]
    labels: Vec<(String, String)>,
}

pub fn state_parser() -> impl TypedValueParser<Value = Progress> {
    PossibleValuesParser::new(Progress::ALL.iter().map(|state| state.as_str()))
        .try_map(|state| state.parse::<Progress>())
}

impl JobFilters {
    pub fn into_filter(self) -> Result<JobFilter> {
        let Self { name, queue, user, states, schedule, labels } = self;
        let labels = label_filter(labels.into_iter().chain(schedule.map(|name| (SCHEDULE.into(), name))))?;
        Ok(JobFilter { search: None, name, queue, user, states, labels })
    }
}

/// Collects the labels that a job must have. Two values for one key are refused, since no job has both.
pub fn label_filter(pairs: impl IntoIterator<Item = (String, String)>) -> Result<Labels> {
    let mut labels = Labels::new();
    for (key, value) in pairs {
        if let Some(other) = labels.insert(key.clone(), value.clone()).filter(|other| *other != value) {
            bail!("a job must match every --label, and none has both {key}={other} and {key}={value}");
        }
    }
    Ok(labels)
}

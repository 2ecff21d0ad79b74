//! What a job or a group waits for.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::name::require;
use crate::{GroupSpec, Invalid, Progress};

/// A dependency on another job, or on another group of the same job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependency<T> {
    pub on: T,
    pub condition: Condition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Condition {
    Succeeded,
    /// A cancelled job or group has not failed.
    Failed,
    Ended,
}

impl Condition {
    /// Each condition with its key in a job file.
    pub const KEYS: [(&str, Self); 3] =
        [("after", Self::Succeeded), ("after_failure", Self::Failed), ("after_any", Self::Ended)];

    /// Returns `None` until the job or group has finished.
    pub fn is_met_by(self, progress: Progress) -> Option<bool> {
        progress.is_finished().then_some(match self {
            Self::Succeeded => progress == Progress::Succeeded,
            Self::Failed => progress == Progress::Failed,
            Self::Ended => true,
        })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Succeeded => "succeed",
            Self::Failed => "fail",
            Self::Ended => "end",
        })
    }
}

/// Refuses a dependency on a group that does not exist, and names any cycle of dependencies.
pub(crate) fn check_order(groups: &[GroupSpec]) -> Result<(), Invalid> {
    let before = |at: usize| {
        groups[at]
            .after
            .iter()
            .map(|dependency| dependency.on)
            .chain(groups[at].after_each)
            .map(|on| on as usize)
    };
    require!(
        (0..groups.len()).flat_map(before).all(|on| on < groups.len()),
        "a group waits for one that is not there"
    );
    let mut stuck = vec![true; groups.len()];
    while let Some(free) = (0..groups.len()).find(|&at| stuck[at] && !before(at).any(|on| stuck[on])) {
        stuck[free] = false;
    }
    let mut path = Vec::new();
    for at in
        std::iter::successors(stuck.iter().position(|stuck| *stuck), |&at| before(at).find(|on| stuck[*on]))
    {
        if let Some(start) = path.iter().position(|earlier| *earlier == at) {
            let names: Vec<_> = path[start..].iter().chain([&at]).map(|at| &*groups[*at].name).collect();
            return Err(Invalid(format!(
                "the groups wait for each other in a cycle: {}",
                names.join(" after ")
            )));
        }
        path.push(at);
    }
    Ok(())
}

//! Checks a history, using only what clients were told and what tasks recorded.
//!
//! Every rule avoids false alarms. A task is known to be alive only between its marks. A call may take effect
//! at any time between its start and its reply. A call whose outcome is unknown may take effect at any later
//! time, or never.

mod attempts;
mod causes;
mod data;
mod jobs;
mod linear;
mod members;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;

use crate::history::{History, Job, Op, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Property {
    NothingLost,
    NothingDoubled,
    Linearizable,
    NoRefusal,
    StartsOnce,
    StopNeverOverlaps,
    NodeNotOverfilled,
    CapNotExceeded,
    StopHasCause,
    ResultIsTrue,
    DataIntact,
    ExitHasCause,
    ReplicasAgree,
    Progress,
}

impl fmt::Display for Property {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NothingLost => "no acknowledged job is lost",
            Self::NothingDoubled => "no submission makes more jobs than its client was told",
            Self::Linearizable => "calls are linearizable",
            Self::NoRefusal => "no valid call is refused",
            Self::StartsOnce => "no attempt starts twice",
            Self::StopNeverOverlaps => "attempts of a `stop` task never overlap",
            Self::NodeNotOverfilled => "no node is overfilled",
            Self::CapNotExceeded => "no queue passes its cap",
            Self::StopHasCause => "no task dies or runs again without a cause",
            Self::ResultIsTrue => "a job's result is what its tasks did",
            Self::DataIntact => "blobs, outputs and logs read back right",
            Self::ExitHasCause => "no process exits or panics without a cause",
            Self::ReplicasAgree => "replicas agree",
            Self::Progress => "the cluster makes progress",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Violation {
    pub property: Property,
    pub at: Time,
    pub evidence: String,
}

struct Checker<'a> {
    history: &'a History,
    /// Each job's submission, by name.
    jobs: BTreeMap<&'a str, (&'a Job, &'a Op)>,
    violations: Vec<Violation>,
}

impl Checker<'_> {
    fn report(&mut self, property: Property, at: Time, evidence: String) {
        self.violations.push(Violation { property, at, evidence });
    }
}

/// Returns the violations, sorted by property and then by time.
pub fn check(history: &History) -> Vec<Violation> {
    let jobs = history.submissions().map(|(job, op)| (job.name.as_str(), (job, op))).collect();
    let mut checker = Checker { history, jobs, violations: Vec::new() };
    checker.check_submissions();
    checker.check_results();
    checker.check_refusals();
    checker.check_linearizability();
    checker.check_repeats();
    checker.check_capacity();
    checker.check_stops();
    checker.check_data();
    checker.check_exits();
    checker.check_replicas();
    for (at, what) in &history.stuck {
        checker.report(Property::Progress, *at, format!("it never happened that {what}"));
    }
    checker.violations.sort();
    checker.violations
}

//! Checks that inputs, blobs, outputs and logs are read back as they were written.

use std::collections::BTreeSet;

use super::{Checker, Property};
use crate::history::{Call, Reply, Text};
use crate::task;

impl Checker<'_> {
    pub(super) fn check_data(&mut self) {
        for attempt in &self.history.attempts {
            if self.job_of(attempt).is_some_and(|job| job.input != attempt.origin.input) {
                let evidence = format!("{attempt} found the input {:?}", attempt.origin.input);
                self.report(Property::DataIntact, attempt.from, evidence);
            }
        }
        for op in &self.history.ops {
            let problem = match (&op.call, &op.reply) {
                (Call::Download(asked), Reply::Checksum(got)) if asked != got => Some(format!("got {got}")),
                (Call::Logs(name), Reply::Texts(texts)) => self.problem_in(name, texts),
                (Call::Outputs(name), Reply::Texts(texts)) => {
                    let has_outputs =
                        self.jobs.get(name.as_str()).is_some_and(|(job, _)| job.input.is_some());
                    self.problem_in(name, texts).filter(|_| has_outputs || !texts.is_empty())
                }
                _ => None,
            };
            if let Some(problem) = problem {
                self.report(Property::DataIntact, op.to, format!("{:?}: {problem}", op.call));
            }
        }
    }

    /// The job has succeeded, so each task's last text is from an attempt that ran to its end. An earlier attempt
    /// may have been stopped at any point.
    fn problem_in(&self, name: &str, texts: &[Text]) -> Option<String> {
        let (job, _) = self.jobs.get(name)?;
        let indexes: BTreeSet<_> = texts.iter().map(|read| read.index).collect();
        if !indexes.iter().copied().eq(0..job.tasks) {
            return Some(format!("of {} tasks, there are only {indexes:?}", job.tasks));
        }
        let is_valid = |read: &&Text| {
            let written = task::text(name, read.index, read.attempt);
            let finished = self.history.attempts.iter().any(|attempt| {
                let origin = &attempt.origin;
                attempt.done
                    && (&*origin.job, origin.index, origin.attempt) == (name, read.index, read.attempt)
            });
            let is_last =
                texts.iter().all(|other| other.index != read.index || other.attempt <= read.attempt);
            let is_whole = finished && !read.partial;
            (finished || !is_last)
                && if is_whole { written == read.text } else { written.starts_with(&read.text) }
        };
        texts.iter().find(|read| !is_valid(read)).map(|read| format!("no attempt accounts for {read:?}"))
    }
}

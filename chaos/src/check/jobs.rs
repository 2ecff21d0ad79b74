//! Compares the last listing of jobs with what clients were told and what tasks did.

use std::collections::{BTreeMap, BTreeSet};

use super::{Checker, Property};
use crate::history::{Call, JobStatus, Reply, Time};

impl<'a> Checker<'a> {
    /// Returns the last listing, with the time at which it was requested.
    fn last_listing(&self) -> Option<(Time, &'a [JobStatus])> {
        self.history.ops.iter().rev().find_map(|op| match &op.reply {
            Reply::Jobs(jobs) => Some((op.from, &jobs[..])),
            _ => None,
        })
    }

    pub(super) fn check_submissions(&mut self) {
        let Some((listed_at, listed)) = self.last_listing() else {
            return self.report(Property::Progress, self.history.end, "the jobs were never listed".into());
        };
        let mut ids = BTreeMap::<&str, BTreeSet<u64>>::new();
        let ran = self.history.attempts.iter().map(|attempt| (&attempt.origin.job, attempt.origin.id));
        for (name, id) in listed.iter().map(|job| (&job.name, job.id)).chain(ran) {
            ids.entry(name).or_default().insert(id);
        }
        let listed: BTreeSet<_> = listed.iter().map(|job| (&job.name, job.id)).collect();
        for (job, op) in self.history.submissions() {
            let name = &job.name;
            let ids = ids.remove(job.name.as_str()).unwrap_or_default();
            if let Reply::Submitted(id) = op.reply
                && op.to < listed_at
                && !listed.contains(&(name, id))
            {
                self.report(
                    Property::NothingLost,
                    op.to,
                    format!("{name} was acknowledged as job {id}, and is gone"),
                );
            }
            if ids.len() > usize::from(matches!(op.reply, Reply::Submitted(_) | Reply::Unknown(_))) {
                let evidence = format!("{name} was answered {:?}, and became jobs {ids:?}", op.reply);
                self.report(Property::NothingDoubled, op.to, evidence);
            }
        }
        for (name, ids) in ids {
            self.report(
                Property::NothingDoubled,
                listed_at,
                format!("nobody submitted {name}, jobs {ids:?}"),
            );
        }
    }

    pub(super) fn check_results(&mut self) {
        let Some((at, listed)) = self.last_listing() else { return };
        let done = self.history.attempts.iter().filter(|attempt| attempt.done);
        let done: BTreeSet<_> = done.map(|attempt| (attempt.origin.id, attempt.origin.index)).collect();
        for job in listed {
            let finished = done.range((job.id, 0)..=(job.id, u32::MAX)).count() as u32;
            let key = self.jobs.get(job.name.as_str()).and_then(|(job, _)| job.key.as_ref());
            let cancel = Call::Cancel(key.unwrap_or(&job.name).clone());
            let problem = if job.succeeded > finished {
                "more tasks succeeded than ran to their end"
            } else if job.failed > 0 {
                "a task failed, and none fails by itself"
            } else if job.cancelled > 0 && !self.history.ops.iter().any(|op| op.call == cancel) {
                "nobody cancelled it"
            } else {
                continue;
            };
            self.report(Property::ResultIsTrue, at, format!("{problem}: {job:?}"));
        }
    }

    pub(super) fn check_refusals(&mut self) {
        for op in &self.history.ops {
            if let Reply::Refused(cause) = &op.reply {
                self.report(Property::NoRefusal, op.to, format!("{}: {:?}: {cause}", op.client, op.call));
            }
        }
    }
}

//! Waits for an attempt's pipes to close after its main process has exited. Its last lines may still be in a filter,
//! such as the one that `exec > >(...)` starts. The remaining processes get SIGTERM when the wait is over.

use std::cell::LazyCell;
use std::time::{Duration, Instant};

use super::Supervisor;
use crate::procfs::{self, ProcessTable};
use crate::tag::Tag;

struct Patience {
    /// The wait is over once the pipes have been silent for this long.
    silence: Duration,
    /// It is over after this long in any case.
    limit: Duration,
}

const FOR_DAEMONS: Patience = Patience { silence: Duration::from_secs(1), limit: Duration::from_secs(5) };
/// A filter is a process whose standard input is a pipe. One that starts a program for each line can take many
/// seconds to empty that pipe.
const FOR_FILTERS: Patience = Patience { silence: Duration::from_secs(3), limit: Duration::from_secs(60) };

pub struct Linger {
    began: Instant,
    last_output: Instant,
    /// The search for a filter is expensive, so it is made only at a deadline.
    has_filter: bool,
}

impl Linger {
    pub fn new(now: Instant) -> Self {
        Self { began: now, last_output: now, has_filter: false }
    }

    pub fn note_output(&mut self, now: Instant) {
        self.last_output = now;
    }

    fn patience(&self) -> Patience {
        if self.has_filter { FOR_FILTERS } else { FOR_DAEMONS }
    }

    pub fn ends_at(&self) -> Instant {
        let Patience { silence, limit } = self.patience();
        (self.last_output + silence).min(self.began + limit)
    }

    /// Says so if the wait ends while output may still be coming.
    fn note(&self, now: Instant) -> Option<String> {
        let Patience { silence, limit } = self.patience();
        (now < self.last_output + silence).then(|| {
            format!("stopped the processes that were still printing or filtering {limit:?} after the command exited")
        })
    }
}

impl Supervisor {
    /// Ends the wait, or sets its next deadline.
    pub(super) fn check_linger(&mut self, tag: Tag, now: Instant, table: &LazyCell<ProcessTable>) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        let waits_for_reader = attempt.waits_for_reader();
        let Some(linger) = &mut attempt.linger else { return };
        let members = attempt.tree.members_below(table, |root| !self.steps.has_process(root));
        let pids = || members.iter().map(|member| member.process.pid);
        linger.has_filter |= pids().any(procfs::reads_a_pipe);
        // A filter whose input has ended will exit by itself. One such as `sort` or `xz` is silent until then.
        if waits_for_reader || pids().any(procfs::input_has_ended) {
            linger.note_output(now);
        }
        let ends_at = linger.ends_at();
        if now < ends_at {
            self.set_deadline(tag, Some(ends_at));
        } else {
            attempt.note = linger.note(now);
            self.terminate(tag, None);
        }
    }
}

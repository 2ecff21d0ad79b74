//! Pauses attempts whose leases have ended, and resumes them when a renewal comes.

use std::time::{Duration, Instant};

use allot_model::End;

use super::{Report, Supervisor};
use crate::procfs::{self, ProcessTable};
use crate::tag::Tag;

/// Each search for processes to stop finds those that were forked during the one before.
const MAX_SEARCHES: usize = 32;

impl Supervisor {
    /// Returns the attempts that must be killed now, because they are lost or cannot be paused.
    pub(super) fn pause(&mut self, tags: Vec<Tag>) -> Vec<Tag> {
        let mut to_kill = Vec::new();
        let mut to_signal = Vec::new();
        for tag in tags {
            if self.withdraw(tag, End::LeaseExpired) {
                continue;
            }
            let Some(attempt) = self.attempts.get_mut(&tag) else { continue };
            attempt.paused_at = Some(Instant::now());
            attempt.tree.is_paused = true;
            if attempt.is_lost {
                to_kill.push(tag);
                continue;
            }
            let warning = format!("pausing attempt {}, since its lease has ended", attempt.id);
            self.reports.push(Report::Warning(warning));
            self.schedule_time_limit(tag);
            if !self.cgroups.set_frozen(tag, true) {
                to_signal.push(tag);
            }
        }
        for _ in 0..MAX_SEARCHES {
            if to_signal.is_empty() {
                break;
            }
            let (Ok(table), Ok(children)) = (ProcessTable::read(), procfs::own_children()) else { continue };
            self.adopt(children);
            to_signal.retain(|tag| {
                self.attempts.get_mut(tag).is_some_and(|attempt| !attempt.tree.suspend(&table))
            });
        }
        for tag in to_signal {
            self.stop(tag, End::LeaseExpired, Some(Duration::ZERO));
            to_kill.push(tag);
        }
        to_kill
    }

    /// A stop that arrived during the pause takes effect now.
    pub(super) fn resume(&mut self, tag: Tag) {
        let Some(attempt) = self.attempts.get_mut(&tag).filter(|attempt| !attempt.is_lost) else { return };
        let Some(pause) = attempt.paused_at.take().map(|since| since.elapsed()) else { return };
        attempt.paused_for += pause;
        self.cgroups.set_frozen(tag, false);
        attempt.tree.resume();
        let warning = format!("resuming attempt {} after {}s", attempt.id, pause.as_secs());
        self.reports.push(Report::Warning(warning));
        self.schedule_time_limit(tag);
        self.needs_sweep = true;
    }
}

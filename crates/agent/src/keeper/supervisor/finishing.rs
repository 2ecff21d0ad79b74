//! Ends the attempts whose processes are gone: saves their last output, measures them, and frees what they had.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use allot_model::End;

use super::attempt::Attempt;
use super::{Report, Supervisor, after};
use crate::keeper::cgroups::OomKill;
use crate::tag::Tag;

const NODE_OUT_OF_MEMORY: &str =
    "the node ran out of memory, and its kernel killed a task that was within its request";
/// How long a failure waits for its client to hear that the task has consumed input.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);

impl Supervisor {
    /// A server forbids reruns as it tells the client that input was consumed. A failure that overtook that reply
    /// would start the task again. Returns whether the attempt must wait for this reason.
    pub(super) fn delays_failure(&mut self, tag: Tag) -> bool {
        let failed =
            self.attempts.get(&tag).filter(|attempt| attempt.end.is_some_and(|end| !end.is_success()));
        failed.is_some_and(|attempt| self.steps.has_unreported_input(attempt.id))
            && Instant::now() < *self.delayed_failures.entry(tag).or_insert_with(|| after(REPORT_TIMEOUT))
    }

    /// Makes a sweep due if a delayed failure need wait no longer.
    pub(super) fn check_delayed_failures(&mut self) {
        for tag in Vec::from_iter(self.delayed_failures.keys().copied()) {
            self.needs_sweep |= !self.delays_failure(tag);
        }
    }

    pub(super) fn remove(&mut self, tag: Tag) -> Option<Attempt> {
        self.set_deadline(tag, None);
        self.set_signal_timer(tag, None);
        self.ending.remove(&tag);
        self.delayed_failures.remove(&tag);
        self.leases.remove(tag);
        self.attempts.remove(&tag)
    }

    pub(super) fn release(&mut self, tag: Tag, temp_dir: Option<PathBuf>) {
        self.cgroups.remove(tag);
        self.isolation.release(tag);
        if let Some(dir) = temp_dir {
            self.scratch.discard(dir);
        }
    }

    pub(super) fn finish(&mut self, tag: Tag) {
        if let Some(attempt) = self.attempts.get(&tag) {
            self.steps.drain_first(attempt.id);
            self.log_terminals();
        }
        let Some(attempt) = self.remove(tag) else { return };
        if attempt.is_evicted {
            self.eviction.release_reserve();
        }
        let Attempt { id, output, end: Some(mut end), temp_dir, note, started, mut spent, .. } = attempt
        else {
            return;
        };
        let limit = (!end.is_success()).then(|| self.cgroups.process_limit_met(tag)).flatten();
        let limit = limit.map(|limit| {
            format!("the task met this node's limit of {limit} processes and threads (max_processes)")
        });
        let ended_by_itself = matches!(end, End::Exited(_) | End::Signalled(_) | End::OutOfMemory { .. });
        let oom_kill = if ended_by_itself { self.cgroups.oom_kill(tag) } else { None };
        let shortage = (oom_kill == Some(OomKill::NodeOutOfMemory)).then(|| NODE_OUT_OF_MEMORY.to_owned());
        let last_line = shortage.or(limit).or(note).map(|note| format!("allot: {note}\n"));
        let [stdout, stderr] = output;
        let saved = stdout.finish(&mut self.buffer, None).and(stderr.finish(&mut self.buffer, last_line));
        self.reports.extend(saved.err().map(|error| Report::LostOutput(id, error)));
        spent.run_time_us = started.elapsed().as_micros() as u64;
        self.cgroups.measure(tag, &mut spent);
        match oom_kill {
            Some(OomKill::OverLimit) => {
                end = End::OutOfMemory { peak_mib: ((spent.peak_memory + (1 << 19)) >> 20) as u32 };
            }
            // The servers of every release run a lost task again without using a retry, up to their limit on losses.
            Some(OomKill::NodeOutOfMemory) => {
                end = End::NodeLost;
                self.reports.push(Report::Warning(format!("attempt {id} is lost: {NODE_OUT_OF_MEMORY}")));
            }
            None => {}
        }
        self.release(tag, temp_dir);
        self.reports.push(Report::Ended(id, end, Some(spent)));
    }
}

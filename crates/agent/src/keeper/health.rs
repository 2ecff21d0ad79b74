//! Tracks whether this node can start tasks.

use std::fs;
use std::io;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::spawn::{StartError, is_resource_shortage};
use crate::directory::Directory;
use crate::protocol::one_line;

/// The shortest time for which a fault lasts. It doubles for a fault that keeps recurring, since a probe can pass
/// where a task cannot, and each recurrence loses some attempts.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A fault that comes this long after the last one does not count as a recurrence.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(300);
/// How long the node is faulty after a start has hung, which gives the task time to go elsewhere. This does not grow,
/// or a job that names a hung mount could keep the node from every other job.
const HUNG_START_BACKOFF: Duration = Duration::from_secs(5);
/// This is more than a file system stores inline in an inode.
const PROBE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Health {
    pub fault: Option<String>,
    /// When the last fault began or ended.
    since: Option<Instant>,
    backoff: Duration,
    is_hung_start: bool,
}

impl Health {
    /// Returns whether the fault is new. The first cause is kept until the node recovers.
    pub fn fail(&mut self, cause: &str, now: Instant) -> bool {
        if self.fault.is_some() {
            return false;
        }
        let is_recurring = self.since.is_some_and(|recovered| now < recovered + BACKOFF_RESET_AFTER);
        let doubled = (self.backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF);
        self.backoff = if is_recurring { doubled } else { FIRST_BACKOFF };
        self.is_hung_start = false;
        self.fault = Some(one_line(cause));
        self.since = Some(now);
        true
    }

    /// Like [`Self::fail`], for a start that hung.
    pub fn hang(&mut self, cause: &str, now: Instant) -> bool {
        let is_new = self.fail(cause, now);
        if is_new {
            self.backoff = HUNG_START_BACKOFF;
            self.is_hung_start = true;
        }
        is_new
    }

    /// A task's files have been removed. If they filled the disk, the node is not to blame, and need not wait.
    pub fn space_freed(&mut self) {
        if !self.is_hung_start {
            self.backoff = Duration::ZERO;
        }
    }

    pub fn is_probe_due(&self, now: Instant) -> bool {
        self.fault.is_some() && self.since.is_some_and(|failed| now >= failed + self.backoff)
    }

    pub fn recover(&mut self, now: Instant) {
        self.fault = None;
        self.since = Some(now);
    }
}

/// Checks that the machine can provide what a task needs: a directory, disk space for output, pipes and a process.
pub fn probe(directory: &Directory) -> Result<(), StartError> {
    let dir = directory.tasks().join("probe");
    let written = fs::create_dir_all(&dir).and_then(|()| fs::write(dir.join("output"), [1; PROBE_BYTES]));
    let _ = fs::remove_dir_all(&dir);
    written.map_err(StartError::disk)?;
    // This program cannot exist, but the failure comes only after a process has been created.
    let spawned: io::Result<_> =
        Command::new("/dev/null/probe").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    match spawned {
        Err(error) if is_resource_shortage(&error) => Err(StartError::node("cannot start a process", error)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_that_keeps_coming_back_lasts_longer_each_time() {
        let mut health = Health::default();
        let mut now = Instant::now();
        for (healthy_for, backoff) in [(0, 1), (1, 2), (1, 4), (300, 1)] {
            now += Duration::from_secs(healthy_for);
            assert!(health.fail("full", now) && !health.fail("still full", now));
            now += Duration::from_secs(backoff);
            assert!(health.is_probe_due(now) && !health.is_probe_due(now - Duration::from_millis(1)));
            health.recover(now);
        }
    }

    #[test]
    fn faults_that_tasks_cause_do_not_last_longer_each_time() {
        let mut health = Health::default();
        let mut now = Instant::now();
        for _ in 0..3 {
            health.hang("hung", now);
            health.space_freed();
            assert!(!health.is_probe_due(now));
            now += HUNG_START_BACKOFF;
            assert!(health.is_probe_due(now));
            health.recover(now);

            health.fail("full", now);
            health.space_freed();
            assert!(health.is_probe_due(now));
            health.recover(now);
        }
    }

    #[test]
    fn any_cause_is_shortened_to_a_valid_line() {
        let mut health = Health::default();
        health.fail(&"\né".repeat(200), Instant::now());
        allot_model::check_text("it", &health.fault.unwrap()).unwrap();
    }
}

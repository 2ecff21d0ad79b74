//! Whether this node can start tasks.

use std::fs;
use std::io;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use allot_model::limits;

use super::spawn::{Failure, is_shortage};
use crate::directory::Directory;

/// How long a fault lasts at least. It doubles for one that keeps coming back, since a probe can pass where
/// a task cannot, and each relapse costs some tasks a loss.
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(60);
/// A fault this long after the last one is no relapse.
const FORGIVEN_AFTER: Duration = Duration::from_secs(300);
/// More than a file system keeps in an inode.
const PROBE_BYTES: usize = 16 << 10;

pub struct Health {
    fault: Option<String>,
    /// When the last fault began or ended.
    since: Option<Instant>,
    rest: Duration,
}

impl Health {
    pub fn new() -> Self {
        Self { fault: None, since: None, rest: FIRST_REST }
    }

    pub fn fault(&self) -> Option<String> {
        self.fault.clone()
    }

    /// Returns whether this is news. The first cause stands until the node recovers.
    pub fn fail(&mut self, cause: &str, now: Instant) -> bool {
        if self.fault.is_some() {
            return false;
        }
        let relapse = self.since.is_some_and(|recovered| now < recovered + FORGIVEN_AFTER);
        self.rest = if relapse { (self.rest * 2).min(LONGEST_REST) } else { FIRST_REST };
        let line = cause.replace(char::is_control, " ");
        self.fault = Some(line[..line.floor_char_boundary(limits::NAME_BYTES)].into());
        self.since = Some(now);
        true
    }

    pub fn wants_probe(&self, now: Instant) -> bool {
        self.fault.is_some() && self.since.is_some_and(|failed| now >= failed + self.rest)
    }

    pub fn recover(&mut self, now: Instant) {
        self.fault = None;
        self.since = Some(now);
    }
}

/// Asks the machine for what a task needs: a directory, room for output, pipes and a process.
pub fn probe(directory: &Directory) -> Result<(), Failure> {
    let place = directory.tasks().join("probe");
    let written = fs::create_dir_all(&place).and_then(|()| fs::write(place.join("output"), [1; PROBE_BYTES]));
    let _ = fs::remove_dir_all(&place);
    written.map_err(Failure::of_disk)?;
    // There can be no such program, but that is found out only in a new process.
    let spawned: io::Result<_> =
        Command::new("/dev/null/probe").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    match spawned {
        Err(error) if is_shortage(&error) => Err(Failure::on_node("cannot start a process", error)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_that_keeps_coming_back_lasts_longer_each_time() {
        let mut health = Health::new();
        let mut now = Instant::now();
        for (healthy_for, rest) in [(0, 1), (1, 2), (1, 4), (300, 1)] {
            now += Duration::from_secs(healthy_for);
            assert!(health.fail("full", now) && !health.fail("still full", now));
            now += Duration::from_secs(rest);
            assert!(health.wants_probe(now) && !health.wants_probe(now - Duration::from_millis(1)));
            health.recover(now);
        }
    }

    #[test]
    fn any_cause_is_fit_to_send() {
        let mut health = Health::new();
        health.fail(&"\né".repeat(200), Instant::now());
        allot_model::check_text("it", &health.fault().unwrap()).unwrap();
    }
}

//! Notices a keeper that has stopped or hangs, and gets the node working again.
//!
//! A keeper repeats its health every second. When it falls silent, the node becomes faulty and gives back the attempts
//! that the keeper has not started. The keeper then gets SIGCONT, and at last SIGKILL, after which a new one starts.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use allot_model::{AttemptId, End, StartFailure};
use rustix::process::Signal;

use crate::directory::Directory;
use crate::procfs::Process;
use crate::protocol::KeeperEvent;

/// Silence is counted in checks, so that time in which the agent itself did not run does not count.
pub const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const FAULTY_AFTER: u32 = 5;
const CONTINUE_AFTER: u32 = 10;
/// This is long, since the keeper's tasks are lost with it, and a disk may only be slow.
const KILL_AFTER: u32 = 60;
const FAULT: &str = "its keeper does not answer";

pub struct Watchdog {
    directory: Directory,
    /// This is `None` if the keeper is in a PID namespace that the agent cannot see.
    pub keeper: Option<Process>,
    silent_checks: u32,
    /// The fault that the keeper itself last reported.
    pub keepers_fault: Option<String>,
    /// The attempts whose starts have been queued, and that have not ended.
    requested: HashSet<AttemptId>,
    /// The attempts that the watchdog has ended, and that the keeper has yet to end too.
    withdrawn: HashSet<AttemptId>,
    /// What the watchdog reports in the keeper's place.
    pub events: VecDeque<KeeperEvent>,
}

impl Watchdog {
    pub fn new(directory: Directory, keeper: Option<Process>) -> Self {
        Self {
            directory,
            keeper,
            silent_checks: 0,
            keepers_fault: None,
            requested: HashSet::new(),
            withdrawn: HashSet::new(),
            events: VecDeque::new(),
        }
    }

    pub fn start_queued(&mut self, id: AttemptId) {
        self.requested.insert(id);
    }

    /// Takes note of an event from the keeper, and returns whether it is news to the agent.
    pub fn observe(&mut self, event: &KeeperEvent) -> bool {
        match event {
            KeeperEvent::Health(fault) => self.keepers_fault.clone_from(fault),
            KeeperEvent::Ended(id, _) => {
                self.requested.remove(id);
                return !self.withdrawn.remove(id);
            }
            KeeperEvent::State(_)
            | KeeperEvent::Spent(..)
            | KeeperEvent::Warning(_)
            | KeeperEvent::Step(_) => {}
        }
        true
    }

    /// Call this at every sign that the keeper is at work.
    pub fn heard(&mut self) {
        if std::mem::take(&mut self.silent_checks) >= FAULTY_AFTER {
            self.events.push_back(KeeperEvent::Health(self.keepers_fault.clone()));
        }
    }

    pub fn check(&mut self) {
        self.silent_checks = self.silent_checks.saturating_add(1);
        if self.silent_checks == FAULTY_AFTER {
            self.events.push_back(KeeperEvent::Health(Some(FAULT.into())));
        }
        if self.silent_checks >= FAULTY_AFTER {
            self.withdraw_starts();
        }
        match self.silent_checks {
            CONTINUE_AFTER => self.signal(Signal::CONT, "SIGCONT"),
            KILL_AFTER => self.signal(Signal::KILL, "SIGKILL"),
            _ => {}
        }
    }

    /// A keeper starts an attempt only if it can create the attempt's directory. So whoever creates that first
    /// decides, even if the keeper reads the request later.
    fn withdraw_starts(&mut self) {
        for id in self.requested.drain().filter(|id| self.directory.create_attempt_dir(*id).is_ok()) {
            self.withdrawn.insert(id);
            self.events.push_back(KeeperEvent::Ended(id, End::CouldNotStart(StartFailure::NodeFault)));
        }
    }

    fn signal(&self, signal: Signal, name: &str) {
        let Some(keeper) = self.keeper else { return };
        tracing::warn!("sending {name} to the keeper, which has been silent for {}s", self.silent_checks);
        if let Err(error) = keeper.signal(signal) {
            tracing::warn!("cannot signal the keeper: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;
    use crate::procfs::Status;

    #[test]
    fn a_keeper_that_stays_silent_is_continued_and_then_killed() {
        let temp = tempfile::tempdir().unwrap();
        let mut child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        let keeper = Status::of(child.id() as i32).unwrap().process;
        let is_stopped = || Status::of(keeper.pid).unwrap().is_stopped;
        keeper.signal(Signal::STOP).unwrap();
        while !is_stopped() {
            std::thread::yield_now();
        }

        let mut watchdog = Watchdog::new(Directory::at(temp.path()).unwrap(), Some(keeper));
        (1..CONTINUE_AFTER).for_each(|_| watchdog.check());
        assert!(is_stopped());
        assert!(matches!(watchdog.events.pop_front(), Some(KeeperEvent::Health(Some(_)))));
        watchdog.check();
        assert!(!is_stopped());
        (CONTINUE_AFTER..KILL_AFTER).for_each(|_| watchdog.check());
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}

//! Checks the exits of servers and agents, and compares the replicas' digests.

use std::collections::BTreeSet;

use libc::{SIGKILL, SIGTERM};

use super::{Checker, Property};
use crate::history::{Exit, FaultKind, Reply};
use crate::rig::BALANCER;

impl Checker<'_> {
    pub(super) fn check_exits(&mut self) {
        for exit in &self.history.exits {
            let how = match (exit.code, exit.signal) {
                (Some(code), _) => format!("exited with code {code}"),
                (_, signal) => format!("died of signal {}", signal.unwrap_or_default()),
            };
            let evidence = match &exit.panic {
                // The store may panic on a damaged file, as long as the server then names it.
                _ if self.reported_disk_failure(exit) => continue,
                Some(panic) => format!("{}: {panic}", exit.member),
                None if self.was_asked_to_end(exit) => continue,
                None => format!("{} {how}: {}", exit.member, exit.last_words),
            };
            self.report(Property::ExitHasCause, exit.at, evidence);
        }
    }

    fn was_asked_to_end(&self, exit: &Exit) -> bool {
        match exit.sent {
            Some(SIGKILL) if exit.signal == Some(SIGKILL) => true,
            Some(SIGTERM) => exit.code == Some(0) || exit.member == BALANCER,
            _ => {
                exit.code.is_some()
                    && self.was_target_of(exit, &[FaultKind::Membership])
                    && exit.last_words.contains("removed")
            }
        }
    }

    fn reported_disk_failure(&self, exit: &Exit) -> bool {
        self.was_target_of(exit, &[FaultKind::FullDisk, FaultKind::Damage])
            && exit.code.is_some_and(|code| code != 0)
            && exit.last_words.contains(&exit.dir)
    }

    fn was_target_of(&self, exit: &Exit, kinds: &[FaultKind]) -> bool {
        self.history.faults.iter().any(|fault| {
            kinds.contains(&fault.kind)
                && fault.targets.contains(&exit.member)
                && (fault.from..=fault.to).contains(&exit.at)
        })
    }

    pub(super) fn check_replicas(&mut self) {
        for op in &self.history.ops {
            if let Reply::Digests(digests) = &op.reply
                && digests.values().collect::<BTreeSet<_>>().len() > 1
            {
                self.report(Property::ReplicasAgree, op.to, format!("{digests:?}"));
            }
        }
    }
}

//! The processes of one attempt.
//!
//! The keeper is a subreaper, so each of them descends from one of its own children: the main process,
//! or an orphan. These are the roots. The attempt is gone exactly when it has no root, the keeper hears
//! of every root's death, and a root's pid cannot be reused until the keeper has reaped it.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::io;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::procfs::{Process, ProcessTable, Status};

pub struct Tree {
    /// The main process's pid, which also names its group and its session.
    leader: i32,
    leader_reaped: bool,
    roots: HashSet<i32>,
    /// What every process is due, once the attempt is ending.
    signal: Option<Signal>,
    /// None of these gets SIGTERM again, as many programs take a second one as an order to hurry.
    signalled: HashSet<Process>,
    /// Whether the signal is new since the last delivery.
    all_owed: bool,
    /// The roots adopted since then.
    newcomers: Vec<i32>,
}

impl Tree {
    pub fn new(leader: i32) -> Self {
        Self {
            leader,
            leader_reaped: false,
            roots: HashSet::from([leader]),
            signal: None,
            signalled: HashSet::new(),
            all_owed: false,
            newcomers: Vec::new(),
        }
    }

    pub fn is_gone(&self) -> bool {
        self.roots.is_empty()
    }

    /// Whether an orphan that has lost its tag can be placed here all the same.
    pub fn recognises(&self, orphan: &Status) -> bool {
        orphan.session == self.leader || self.signalled.contains(&orphan.process)
    }

    pub fn adopt(&mut self, orphan: i32) {
        self.roots.insert(orphan);
        self.newcomers.push(orphan);
    }

    /// Returns whether that was the main process.
    pub fn reaped(&mut self, root: i32) -> bool {
        self.roots.remove(&root);
        self.newcomers.retain(|newcomer| *newcomer != root);
        let main = root == self.leader && !self.leader_reaped;
        self.leader_reaped |= main;
        main
    }

    /// Takes effect at the next [`Self::deliver`]. Nothing follows SIGKILL.
    pub fn order(&mut self, signal: Signal) {
        if self.signal != Some(signal) && self.signal != Some(Signal::KILL) {
            self.signal = Some(signal);
            self.all_owed = true;
        }
    }

    /// Signals whoever is due. An error means that some process may not be signalled.
    ///
    /// The census is taken before any signal, while the parents that link the tree are alive.
    pub fn deliver(&mut self, census: &LazyCell<ProcessTable>) -> io::Result<()> {
        let Some(signal) = self.signal else { return Ok(()) };
        let all_owed = std::mem::take(&mut self.all_owed);
        let mut roots = std::mem::take(&mut self.newcomers);
        if all_owed {
            roots = self.roots.iter().copied().collect();
        }
        if roots.is_empty() {
            return Ok(());
        }
        self.signalled.retain(|process| census.has(*process));

        // A signal to the group cannot miss a fork, but its number is ours only until the leader is reaped.
        let group = Pid::from_raw(self.leader).filter(|_| all_owed && !self.leader_reaped);
        if signal == Signal::KILL {
            self.kill(census, group, &roots)
        } else {
            self.terminate(census, group, roots)
        }
    }

    fn terminate(
        &mut self,
        census: &ProcessTable,
        group: Option<Pid>,
        mut roots: Vec<i32>,
    ) -> io::Result<()> {
        // A stopped process acts on SIGTERM only once it is continued.
        const ASKING: [Signal; 2] = [Signal::TERM, Signal::CONT];

        // What a process starts after it has been asked is part of its tidying up, and is left to finish.
        roots.retain(|root| census.process(*root).is_some_and(|root| !self.signalled.contains(&root)));
        if group.is_some_and(|group| ASKING.iter().all(|signal| kill_process_group(group, *signal).is_ok())) {
            let grouped = census.iter().filter(|member| member.group == self.leader);
            self.signalled.extend(grouped.map(|member| member.process));
        }
        let mut outcome = Ok(());
        for member in census.families(roots) {
            if self.signalled.insert(member.process) {
                outcome = outcome.and(ASKING.iter().try_for_each(|signal| member.process.signal(*signal)));
            }
        }
        outcome
    }

    fn kill(&mut self, census: &ProcessTable, group: Option<Pid>, roots: &[i32]) -> io::Result<()> {
        let mut outcome = group.map_or(Ok(()), |group| Ok(kill_process_group(group, Signal::KILL)?));
        for member in census.families(roots.iter().copied()) {
            self.signalled.insert(member.process);
            outcome = outcome.and(member.process.signal(Signal::KILL));
        }
        // Each death makes roots of the children, so this alone ends a tree that `/proc` hides.
        for root in roots.iter().copied().filter_map(Pid::from_raw) {
            outcome = outcome.and(kill_process(root, Signal::KILL).map_err(Into::into));
        }
        outcome
    }
}

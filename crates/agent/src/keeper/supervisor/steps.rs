//! Starts steps in attempts, connects to attempts' ports, and stops the tasks that cannot go on without a client.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use allot_api::proto::step_request::Operation;
use allot_api::proto::{FIRST_PROCESS, StepReply, StepRequest, StepStart};
use allot_model::{AttemptId, End, SignalTarget};
use rustix::process::Pid;
use tonic::Code;

use super::Supervisor;
use crate::journal::{Entry, JournalState};
use crate::keeper::kill_switch::KillSwitch;
use crate::keeper::spawn::{Command, Place, Start, StartError};
use crate::keeper::steps::{self, HANG_UP_GRACE, Refusal, Role, Step, StepId, Streams};
use crate::procfs::{self, ProcessTable, Status};
use crate::tag::Tag;

const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// How often a request is tried again while its attempt's first process is on the way to `exec`.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(2);
const MAX_DEFERRED: usize = 1024;
/// The search for a process that waits for input is expensive, so it is made only this often.
const SEARCH_EVERY_SECS: u32 = 5;

/// A request that needs a running attempt.
pub struct Deferred {
    request: u64,
    tag: Tag,
    id: StepId,
    operation: Operation,
    until: Instant,
}

fn ended() -> Refusal {
    Refusal(Code::FailedPrecondition, "the attempt has ended".into())
}

fn not_started() -> Refusal {
    Refusal(Code::Unavailable, "the attempt has not started yet".into())
}

fn shortage(what: &str, error: io::Error) -> Refusal {
    Refusal(Code::ResourceExhausted, format!("the node cannot {what}: {error}"))
}

impl Supervisor {
    /// Each request gets one reply, now or later.
    pub fn handle_step(&mut self, message: StepRequest, journal: &JournalState) {
        let StepRequest { id: request, attempt, step, wait_ms, operation } = message;
        let (Some(attempt), Ok(id), Some(operation)) = (attempt, StepId::try_from(&step[..]), operation)
        else {
            let refusal = Refusal(Code::InvalidArgument, "the request is incomplete".into());
            return self.steps.replies.push(refusal.reply(request));
        };
        let attempt = AttemptId::from(attempt);
        let until = Instant::now() + Duration::from_millis(wait_ms.into()).min(LONGEST_WAIT);
        let entry = journal.attempts.get(&attempt);
        let refusal = match operation {
            Operation::Start(_) | Operation::Connect(_) | Operation::SignalTask(_) => match entry {
                _ if id == FIRST_PROCESS => Refusal(Code::InvalidArgument, "the step has no name".into()),
                _ if self.steps.knows(attempt, id) => {
                    return self.steps.replies.push(StepReply::done(request));
                }
                Some(&Entry::Live { tag, .. }) => {
                    return self.try_request(Deferred { request, tag, id, operation, until });
                }
                Some(Entry::Ended(_)) => ended(),
                None => not_started(),
            },
            _ => {
                if self.steps.handle(request, (attempt, id), operation, until) {
                    return;
                }
                match entry {
                    Some(Entry::Ended(_)) => ended(),
                    _ if id != FIRST_PROCESS || self.steps.knows(attempt, id) => Refusal::no_step(),
                    Some(Entry::Live { tag, .. }) if !self.attempts.contains_key(tag) => ended(),
                    Some(_) => Refusal(Code::NotFound, "the task has neither input nor a terminal".into()),
                    None => not_started(),
                }
            }
        };
        self.steps.replies.push(refusal.reply(request));
    }

    fn try_request(&mut self, deferred: Deferred) {
        let Deferred { request, tag, id, ref operation, until } = deferred;
        let outcome = match (self.attempts.get(&tag), operation) {
            (None, _) => Err(ended()),
            (Some(attempt), _) if self.steps.knows(attempt.id, id) => Ok(()),
            // Until then the attempt may lack its mount namespace, and may yet fail to start.
            (Some(attempt), _) if attempt.is_starting() => {
                if Instant::now() < until && self.deferred.len() < MAX_DEFERRED {
                    return self.deferred.push(deferred);
                }
                Err(not_started())
            }
            (Some(attempt), _) if attempt.paused_at.is_some() => {
                Err(Refusal(Code::Unavailable, "the attempt is paused".into()))
            }
            (Some(attempt), Operation::SignalTask(wanted)) => {
                let attempt = attempt.id;
                steps::signal_of(wanted.signal).map(|signal| {
                    self.steps.finished.insert(attempt, id, Instant::now());
                    self.signal(tag, signal, SignalTarget::from(wanted.target()));
                })
            }
            (Some(attempt), _) if attempt.tree.is_stopping() || attempt.linger.is_some() => {
                Err(Refusal(Code::FailedPrecondition, "the attempt is ending".into()))
            }
            (Some(attempt), _) => {
                let affordable = self.spawner.affordable_steps(self.attempts.len());
                match (self.steps.budget.admit(&attempt.spec.user, affordable), operation) {
                    (Err(why), _) => Err(Refusal(Code::ResourceExhausted, why)),
                    (Ok(()), Operation::Start(start)) => self.start_step(tag, id, start),
                    (Ok(()), Operation::Connect(connect)) => self.connect(tag, id, &connect.port),
                    (Ok(()), _) => Err(Refusal::no_step()),
                }
            }
        };
        self.steps.replies.push(outcome.map_or_else(|it| it.reply(request), |()| StepReply::done(request)));
    }

    pub(super) fn advance_steps(&mut self, now: Instant) {
        for deferred in std::mem::take(&mut self.deferred) {
            self.try_request(deferred);
        }
        self.steps.advance(now);
        self.log_terminals();
    }

    pub(super) fn log_terminals(&mut self) {
        for (tag, bytes) in self.steps.logged.drain(..) {
            if let Some(attempt) = self.attempts.get_mut(&tag) {
                attempt.output[0].append(&bytes);
            }
        }
    }

    /// The agent that sent the waiting requests has gone.
    pub fn disconnected(&mut self) {
        self.deferred.clear();
        self.steps.disconnected();
    }

    fn start_step(&mut self, tag: Tag, id: StepId, wanted: &StepStart) -> Result<(), Refusal> {
        let waker = self.steps.new_waker();
        let attempt = self.attempts.get(&tag).ok_or_else(ended)?;
        let spec = &attempt.spec;
        let (streams, ends) = match wanted.terminal.map(steps::size_of_terminal) {
            Some(size) => Streams::terminal(&waker, spec.account.as_ref(), size),
            None => Streams::pipes(&waker, spec.account.as_ref(), wanted.has_input),
        }
        .map_err(|error| shortage("make the step's streams", error))?;
        let mut step = Step::new(attempt.id, tag, id, spec.user.clone(), Role::Process, streams);
        let kill_switch = spec.lease.map(|_| KillSwitch::new()).transpose();
        let kill_switch = kill_switch.map_err(|error| shortage("tie the step to its keeper", error))?;

        let mut env = spec.env.clone();
        if let Some(workdir) = &wanted.workdir
            && let Some(pwd) = env.remove(OsStr::new("PWD")).map(|pwd| Path::new(&pwd).join(workdir))
            // After a link, `..` leads somewhere else than the text suggests.
            && !pwd.components().any(|part| part == Component::ParentDir)
        {
            env.insert("PWD".into(), PathBuf::from_iter(pwd.components()).into());
        }
        for name in &wanted.unset {
            env.remove(OsStr::new(name));
        }
        env.extend(wanted.env.iter().map(|(name, value)| (name.into(), value.into())));
        let command = Command {
            arguments: &wanted.command,
            env: &env,
            workdir: wanted.workdir.as_deref(),
            streams: ends.each_ref().map(OwnedFd::as_fd),
            is_terminal: wanted.terminal.is_some(),
            pmi: None,
        };
        match self.spawn_within(tag, command, true) {
            Ok(start) => {
                let pid = start.process.pid;
                step.pid = Pid::from_raw(pid);
                step.start = Some(start);
                step.kill_switch = kill_switch.filter(|switch| switch.arm(pid).is_ok());
                if let Some(attempt) = self.attempts.get_mut(&tag) {
                    attempt.tree.adopt(pid);
                }
            }
            Err(error) => step.could_not_start(error),
        }
        self.steps.insert(waker, step);
        Ok(())
    }

    /// Starts a process with the attempt's cgroup, mounts, account, directory and CPUs.
    pub(super) fn spawn_within(
        &mut self,
        tag: Tag,
        command: Command,
        inherits_pmi: bool,
    ) -> Result<Start, StartError> {
        let failed = |error| StartError::node("cannot enter the task", error);
        let attempt = self.attempts.get_mut(&tag).ok_or_else(|| failed(io::ErrorKind::NotFound.into()))?;
        let cgroups = self.cgroups.entries(tag).map_err(failed)?;
        let own_dir = self.directory.work(attempt.id);
        let place = match attempt.namespace.open(attempt.tree.main()).map_err(failed)? {
            Some(namespace) => Place::Within(namespace, self.temp_dirs.absolute.join(&own_dir)),
            None => Place::Beside,
        };
        let pmi = attempt.pmi.as_ref().filter(|_| inherits_pmi).map(|pmi| pmi.task_end.as_fd());
        let start =
            self.spawner.spawn(&attempt.spec, Command { pmi, ..command }, place, &own_dir, tag, &cgroups)?;
        self.children.insert(start.process.pid, Some(tag));
        self.table_of_turn = None;
        Ok(start)
    }

    fn connect(&mut self, tag: Tag, id: StepId, name: &str) -> Result<(), Refusal> {
        let attempt = self.attempts.get(&tag).ok_or_else(ended)?;
        let port = attempt.spec.extras.held.ports.get(name).copied();
        let port = port.ok_or_else(|| Refusal(Code::NotFound, format!("the task has no port {name:?}")))?;
        let refused =
            |why: &str| Refusal(Code::FailedPrecondition, format!("{why} the port {name} ({port})"));
        let mut listeners = steps::listeners(port);
        if listeners.iter().any(|listener| !attempt.listeners.contains(&listener.inode)) {
            let members = self.members(tag);
            let own: HashSet<u64> = members.iter().flat_map(|it| procfs::sockets(it.process.pid)).collect();
            // The search takes a while, and another listener may have come meanwhile.
            listeners = steps::listeners(port);
            if listeners.iter().any(|listener| !own.contains(&listener.inode)) {
                return Err(refused("a process outside the task listens on"));
            }
        }
        let listener = listeners.first().ok_or_else(|| refused("nothing listens yet on"))?;
        let socket = steps::connect(*listener).map_err(|error| refused(&format!("{error}, on")))?;
        let waker = self.steps.new_waker();
        let streams = Streams::socket(&waker, socket).map_err(|error| shortage("use a socket", error))?;
        let attempt = self.attempts.get_mut(&tag).ok_or_else(ended)?;
        attempt.listeners = listeners.iter().map(|listener| listener.inode).collect();
        let user = attempt.spec.user.clone();
        self.steps.insert(waker, Step::new(attempt.id, tag, id, user, Role::Connection, streams));
        Ok(())
    }

    /// Returns all processes of the attempt, including its daemons. The first call of each turn is expensive.
    pub(super) fn members(&mut self, tag: Tag) -> Vec<Status> {
        let table = self.table_of_turn.take().unwrap_or_else(|| {
            let table = ProcessTable::read().unwrap_or_default();
            self.adopt(procfs::own_children().unwrap_or_default());
            self.needs_sweep = true;
            table
        });
        let table = self.table_of_turn.insert(table);
        self.attempts.get(&tag).map(|attempt| attempt.tree.members(table)).unwrap_or_default()
    }

    /// Call this once a second.
    pub fn check_steps(&mut self, now: Instant) {
        self.steps.check(now);
        self.ending.iter().for_each(|tag| self.hang_up_shells(*tag));
        let table: LazyCell<ProcessTable> = LazyCell::new(|| ProcessTable::read().unwrap_or_default());
        let mut to_stop = Vec::new();
        for step in self.steps.deserted() {
            let Some(attempt) = self.attempts.get(&step.tag).filter(|it| it.end.is_none()) else { continue };
            let is_awaited = |pipe: &OwnedFd| {
                let is_reader = |member: &Status| procfs::waits_to_read(member.process.pid, pipe);
                step.silence % SEARCH_EVERY_SECS == 0 && attempt.tree.members(&table).iter().any(is_reader)
            };
            if step.hung_up_at.is_some_and(|at| now >= at + HANG_UP_GRACE) {
                to_stop.push((step.tag, "the client of its terminal has gone", Some(Duration::ZERO)));
            } else if let Some(pipe) = step.streams.input.exhausted_pipe()
                && (step.streams.input.state().consumed > 0 || is_awaited(pipe))
            {
                to_stop.push((step.tag, "the client has gone before the end of its standard input", None));
            }
        }
        for (tag, why, grace) in to_stop {
            if let Some(attempt) = self.attempts.get_mut(&tag) {
                attempt.note = Some(format!("the task was stopped because {why}"));
            }
            self.stop(tag, End::Signalled(libc::SIGHUP as u8), grace);
        }
    }
}

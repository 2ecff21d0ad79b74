//! The keeper is the parent of every task, and outlives its agent.
//!
//! It knows nothing of servers. It carries out the agent's requests, journals its attempts, and reports their exits.
//! It is one thread around one `epoll`, with a second that only removes and measures files.

mod capture;
mod cgroups;
mod connection;
mod detach;
mod disk_usage;
mod exec;
mod health;
mod isolation;
mod kill_switch;
mod leases;
mod memory;
mod orphans;
mod process_tree;
mod progress;
mod read_only_cache;
mod reaping;
mod requests;
mod scratch;
mod shutdown;
mod spawn;
mod steps;
mod supervisor;
mod syscall;
mod temp_dirs;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use allot_model::{AttemptId, End, StartFailure};
use anyhow::Context;
use prost::Message;
use rustix::buffer::spare_capacity;
use rustix::event::epoll;
use rustix::io::Errno;
use rustix::process::Signal;

use self::connection::Connection;
use self::detach::Signals;
use self::health::Health;
use self::leases::Leases;
pub use self::memory::memory_in_use;
use self::orphans::Orphans;
pub use self::shutdown::{has_systemd, stop_tasks, stopped_boot};
use self::spawn::StartError;
use self::supervisor::{Report, Supervisor};
use crate::directory::Directory;
use crate::journal::{Entry, Journal, Record};
use crate::output;
use crate::protocol::{self, KeeperEvent, KeeperState};

/// How long a keeper with no agent and no task waits before it exits. The next keeper reads its journal.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The interval of the periodic checks. No start or end of a task waits for them.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The grace period of tasks when the agent's directory has been deleted.
const DELETED_GRACE: Duration = Duration::from_secs(2);
/// The first wait between searches for a dead keeper's tasks. It doubles up to [`CHECK_INTERVAL`].
const SEARCH_INTERVAL: Duration = Duration::from_millis(5);
const EVENTS_PER_TURN: usize = 64;

/// The tokens in the poll. The supervisor has all others.
const SIGNALS: u64 = 0;
const LISTENER: u64 = 1;
const AGENT: u64 = 2;
const LEASES: u64 = 3;

/// Runs the keeper. This takes over the process, which must have no other thread.
///
/// It returns once it has had no agent and no live task for a few seconds. On SIGTERM, or when the directory is
/// deleted, it stops its tasks and returns.
pub fn keep(dir: &Path) -> anyhow::Result<()> {
    let directory = Directory::at(dir)?;
    detach::detach().context("cannot detach the keeper")?;
    Keeper::open(&directory)?.run().context("the keeper cannot wait for events")
}

struct Keeper {
    directory: Directory,
    poll: Rc<OwnedFd>,
    signals: Signals,
    listener: UnixListener,
    agent: Option<Connection>,
    journal: Journal,
    supervisor: Supervisor,
    orphans: Orphans,
    health: Health,
    /// The events to send to the agent once the journal has been flushed.
    outbox: Vec<KeeperEvent>,
    /// Once set, nothing starts, and the keeper exits when its last task is gone.
    shutting_down: bool,
    /// Whether a signal began the shutdown, as it does when the machine goes down.
    was_signalled: bool,
    lock_path: PathBuf,
    /// This field is last, so that the lock is released last.
    lock: File,
}

impl Keeper {
    fn open(absolute: &Directory) -> anyhow::Result<Self> {
        let directory = absolute.enter()?;
        let lock = absolute.lock_for_keeper()?;
        let (mut journal, orphans) = orphans::recover(&directory)?;
        // Every turn of the loop retries the flush, and no attempt starts until it succeeds.
        let _ = journal.flush();
        let signals = Signals::install().context("cannot catch signals")?;
        let listener = directory.socket_dir().and_then(|sockets| {
            let path = &sockets.join(protocol::SOCKET);
            let _ = fs::remove_file(path);
            UnixListener::bind(path)
        });
        let listener =
            listener.with_context(|| format!("cannot listen in {}", absolute.keeper().display()))?;
        listener.set_nonblocking(true)?;
        let poll = Rc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let leases = Leases::new().context("cannot make the timers for leases")?;
        let sources = [signals.wakeups.as_fd(), listener.as_fd(), leases.alarm.as_fd()];
        for (source, token) in sources.into_iter().zip([SIGNALS, LISTENER, LEASES]) {
            epoll::add(&*poll, source, epoll::EventData::new_u64(token), epoll::EventFlags::IN)?;
        }
        let supervisor = Supervisor::open(directory.clone(), absolute, journal.state(), leases, poll.clone())
            .context("cannot start a thread")?;
        Ok(Self {
            supervisor,
            directory,
            poll,
            signals,
            listener,
            agent: None,
            journal,
            orphans,
            health: Health::default(),
            outbox: Vec::new(),
            shutting_down: false,
            was_signalled: false,
            lock_path: absolute.keeper_lock(),
            lock,
        })
    }

    fn run(mut self) -> io::Result<()> {
        let mut ready = Vec::with_capacity(EVENTS_PER_TURN);
        let mut now = Instant::now();
        let mut needed_at = now;
        let mut check_at = now;
        let mut search_at = now;
        let mut search_interval = SEARCH_INTERVAL;
        self.check_health();
        loop {
            let search = (!self.orphans.is_empty()).then_some(search_at);
            let wake_at =
                self.supervisor.next_deadline().into_iter().chain(search).fold(check_at, Instant::min);
            let timeout = wake_at.saturating_duration_since(Instant::now()).try_into().ok();
            match epoll::wait(&*self.poll, spare_capacity(&mut ready), timeout.as_ref()) {
                Ok(_) | Err(Errno::INTR) => self.handle(ready.drain(..).map(|event| event.data.u64())),
                Err(error) => return Err(error.into()),
            }

            now = Instant::now();
            if now >= check_at {
                check_at = now + CHECK_INTERVAL;
                self.check(now);
            }
            if search.is_some_and(|search| now >= search) {
                for (id, tag) in self.orphans.sweep(Signal::KILL) {
                    for dir in temp_dirs::places(&self.directory, id, tag) {
                        self.supervisor.scratch.discard(dir);
                    }
                    self.ended(id, End::NodeLost);
                }
                search_at = Instant::now() + search_interval;
                search_interval = (search_interval * 2).min(CHECK_INTERVAL);
            }
            for report in self.supervisor.advance(now) {
                self.handle_report(report);
            }
            // On a full disk, exits are still reported, and this keeper stays alive to remember them.
            let journalled = self.journal.flush().is_ok();
            self.report();

            let busy = !self.supervisor.is_empty() || !self.orphans.is_empty();
            if busy || self.agent.is_some() || !journalled {
                needed_at = now;
            }
            if !busy && (self.shutting_down || now >= needed_at + IDLE_TIMEOUT) {
                // Without this record, the node's next boot only waits for the leases of its tasks.
                if self.was_signalled {
                    let _ = shutdown::record_machine_shutdown(&self.directory);
                }
                return Ok(());
            }
        }
    }

    /// The periodic checks.
    fn check(&mut self, now: Instant) {
        self.supervisor.resume_unread();
        self.supervisor.check_cgroups();
        self.supervisor.check_starts();
        self.supervisor.check_isolation();
        self.supervisor.check_steps(now);
        if self.supervisor.scratch.take_freed() {
            self.health.space_freed();
        }
        if self.is_deleted() {
            self.shut_down(Some(DELETED_GRACE));
        } else if self.health.is_probe_due(now) {
            self.check_health();
        }
        // This tells the agent that the keeper is at work.
        self.report_health();
    }

    fn handle_report(&mut self, report: Report) {
        match report {
            Report::Ended(id, end, spent) => {
                if let Some(spent) = spent {
                    self.journal.record(Record::Spent(id, spent));
                    self.outbox.push(KeeperEvent::Spent(id, spent));
                }
                self.ended(id, end);
            }
            Report::NotStarted(id, error) => self.could_not_start(id, error),
            Report::Hung(id, error) => {
                if self.health.hang(&error.explanation, Instant::now()) {
                    self.report_health();
                }
                self.could_not_start(id, error);
            }
            Report::LostOutput(id, error) => {
                self.outbox
                    .push(KeeperEvent::Warning(format!("some output of attempt {id} was lost: {error}")));
                // The disk may be full, and still have space for a directory.
                if self.health.fault.is_none() {
                    self.check_health();
                }
            }
            Report::Warning(warning) => self.outbox.push(KeeperEvent::Warning(warning)),
        }
    }

    fn handle(&mut self, tokens: impl Iterator<Item = u64>) {
        let mut has_connection = false;
        let mut has_requests = false;
        for token in tokens {
            match token {
                SIGNALS => self.signals.acknowledge(),
                LISTENER => has_connection = true,
                AGENT => has_requests = true,
                // Every turn looks at the leases.
                LEASES => {}
                pipe => self.supervisor.pump(pipe),
            }
        }
        // This comes before reaping. When the machine shuts down, tasks die of the same SIGTERM, and must count as
        // lost.
        if self.signals.take_termination() {
            self.was_signalled = true;
            self.shut_down(None);
        }
        // This comes before any request, so that a task that has exited is not taken for one that was stopped.
        self.supervisor.reap();
        if has_requests {
            match self.agent.as_mut().map(Connection::receive) {
                Some(Ok(requests)) => requests.into_iter().for_each(|request| self.handle_request(request)),
                _ => self.disconnect(),
            }
        }
        if has_connection {
            self.accept();
        }
    }

    /// A new agent replaces the old one, whose unread requests are dropped.
    fn accept(&mut self) {
        let accepted =
            self.listener.accept().and_then(|(stream, _)| Connection::new(stream, self.poll.as_fd(), AGENT));
        let Ok(connection) = accepted else { return };
        self.disconnect();
        let state = self.journal.state();
        let attempts = state.attempts.iter().map(|(id, entry)| match entry {
            Entry::Live { .. } => (*id, None),
            Entry::Ended(end) => (*id, Some(*end)),
        });
        self.outbox = vec![KeeperEvent::State(KeeperState {
            observed: state.observed,
            attempts: attempts.collect(),
            spent: state.spent.clone(),
            unenforced: self.supervisor.cgroups.unenforced.clone(),
            max_attempts: self.supervisor.spawner.max_attempts,
            fault: self.health.fault.clone(),
            cache_is_read_only: self.supervisor.cache_is_read_only,
            why_unfenced: self.supervisor.cgroups.why_unfenced(),
            held: self.supervisor.held(),
        })];
        self.agent = Some(connection);
    }

    fn disconnect(&mut self) {
        self.agent = None;
        self.supervisor.disconnected();
    }

    fn report(&mut self) {
        let replies = self.supervisor.steps.replies.drain(..);
        self.outbox.extend(replies.map(|reply| KeeperEvent::Step(reply.encode_to_vec().into())));
        if self.agent.as_mut().is_some_and(|agent| agent.send(&self.outbox, self.poll.as_fd()).is_err()) {
            self.disconnect();
        }
        self.outbox.clear();
        self.supervisor.steps.room = self.agent.as_ref().map_or(0, Connection::room_for_output);
    }

    fn could_not_start(&mut self, id: AttemptId, StartError { kind, explanation }: StartError) {
        let explained =
            output::append_to_stderr(&self.directory.attempt(id), &format!("allot: {explanation}\n"));
        if kind == StartFailure::NodeFault {
            self.fail(&explanation);
        } else if explained.is_err() || kind == StartFailure::Other {
            self.outbox.push(KeeperEvent::Warning(format!("attempt {id} did not start: {explanation}")));
        }
        self.ended(id, End::CouldNotStart(kind));
    }

    fn check_health(&mut self) {
        let probed = (self.supervisor.check_withdrawn())
            .and_then(|()| self.journal.flush().map_err(StartError::disk))
            .and_then(|()| health::probe(&self.directory));
        match probed {
            Err(failure) => self.fail(&failure.explanation),
            Ok(()) if self.health.fault.is_some() => {
                self.health.recover(Instant::now());
                self.report_health();
            }
            Ok(()) => {}
        }
    }

    fn fail(&mut self, cause: &str) {
        if self.health.fail(cause, Instant::now()) {
            self.report_health();
        }
    }

    fn report_health(&mut self) {
        self.outbox.push(KeeperEvent::Health(self.health.fault.clone()));
    }

    fn ended(&mut self, id: AttemptId, end: End) {
        self.supervisor.scratch.ended(id);
        self.supervisor.steps.attempt_ended(id, end);
        self.journal.record(Record::Ended(id, end));
        self.outbox.push(KeeperEvent::Ended(id, end));
    }

    fn shut_down(&mut self, grace: Option<Duration>) {
        self.shutting_down = true;
        self.supervisor.stop_all(End::NodeLost, grace);
    }

    /// Whether the lock file that this keeper has open is no longer the one in the directory.
    fn is_deleted(&self) -> bool {
        match (fs::metadata(&self.lock_path), self.lock.metadata()) {
            (Ok(absolute), Ok(opened)) => (absolute.dev(), absolute.ino()) != (opened.dev(), opened.ino()),
            (Err(error), _) => error.kind() == io::ErrorKind::NotFound,
            (Ok(_), Err(_)) => false,
        }
    }
}

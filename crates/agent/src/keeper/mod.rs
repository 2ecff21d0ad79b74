//! The keeper: the parent of every task, which outlives its agent.
//!
//! It knows nothing of servers or views. It carries out orders, journals what it holds, and says what
//! has ended. It is one thread around one `epoll`.

mod capture;
mod cgroups;
mod connection;
mod detach;
mod exec;
mod health;
mod leases;
mod reaping;
mod remains;
mod shield;
mod shutdown;
mod spawn;
mod supervisor;
mod tether;
mod tree;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use allot_model::{AttemptId, End, JobId, StartFailure, TaskId};
use anyhow::Context;
use rustix::buffer::spare_capacity;
use rustix::event::epoll;
use rustix::io::Errno;
use rustix::process::Signal;

pub use self::cgroups::OFF_VARIABLE as WITHOUT_CGROUPS;
use self::connection::Connection;
use self::detach::Signals;
use self::health::Health;
use self::leases::Leases;
use self::remains::Remains;
pub use self::shutdown::stop_tasks;
use self::spawn::Failure;
use self::supervisor::Supervisor;
use crate::directory::Directory;
use crate::journal::{Entry, Journal, Record};
use crate::output::{Stream, Writer};
use crate::protocol::{Event, Holding, Order, Spec};
use crate::tag::Tag;

/// How long a keeper with no agent and no task waits for one. The next keeper has its journal.
const IDLE_LIFE: Duration = Duration::from_secs(5);
/// How often it checks that it is still needed. Nothing on a task's way waits for this.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The grace of tasks whose directory has been deleted.
const DELETED_GRACE: Duration = Duration::from_secs(2);
/// The first wait between searches for a dead keeper's tasks. It doubles up to [`CHECK_INTERVAL`].
const SEARCH_INTERVAL: Duration = Duration::from_millis(5);
const EVENTS_PER_TURN: usize = 64;

/// Tokens in the poll. Any other is a task's pipe.
const SIGNALS: u64 = 0;
const LISTENER: u64 = 1;
const AGENT: u64 = 2;
const LEASES: u64 = 3;

/// The keeper's whole life. It takes over the process, which must have no other thread.
///
/// It returns once it has had no agent and no live task for a few seconds. On SIGTERM, or when the
/// directory is deleted, it stops its tasks and returns.
pub fn keep(dir: &Path) -> anyhow::Result<()> {
    let directory = Directory::at(dir)?;
    detach::detach().context("cannot detach the keeper")?;
    Keeper::open(&directory)?.run().context("the keeper cannot wait for events")
}

struct Keeper {
    directory: Directory,
    poll: OwnedFd,
    signals: Signals,
    listener: UnixListener,
    agent: Option<Connection>,
    journal: Journal,
    supervisor: Supervisor,
    remains: Remains,
    health: Health,
    /// For the agent, once the journal has been flushed.
    outbox: Vec<Event>,
    /// Once set, nothing starts, and the keeper exits when its last task is gone.
    leaving: bool,
    lock_path: PathBuf,
    /// Last, so that it is released last.
    lock: File,
}

impl Keeper {
    fn open(named: &Directory) -> anyhow::Result<Self> {
        let directory = named.enter()?;
        let lock = named.lock_for_keeper()?;
        let (mut journal, remains) = remains::recover(&directory)?;
        // Every turn tries again, and no attempt starts until it works.
        let _ = journal.flush();
        let signals = Signals::install().context("cannot catch signals")?;
        let listener = directory.with_socket(|path| {
            let _ = fs::remove_file(path);
            UnixListener::bind(path)
        });
        let listener = listener.with_context(|| format!("cannot listen in {}", named.keeper().display()))?;
        listener.set_nonblocking(true)?;
        let poll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let leases = Leases::new().context("cannot make the timers for leases")?;
        for (source, token) in
            [(signals.as_fd(), SIGNALS), (listener.as_fd(), LISTENER), (leases.as_fd(), LEASES)]
        {
            epoll::add(&poll, source, epoll::EventData::new_u64(token), epoll::EventFlags::IN)?;
        }
        Ok(Self {
            supervisor: Supervisor::new(directory.clone(), leases),
            directory,
            poll,
            signals,
            listener,
            agent: None,
            journal,
            remains,
            health: Health::new(),
            outbox: Vec::new(),
            leaving: false,
            lock_path: named.keeper_lock(),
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
        self.examine();
        loop {
            let search = (!self.remains.is_empty()).then_some(search_at);
            let wake_at =
                self.supervisor.next_deadline().into_iter().chain(search).fold(check_at, Instant::min);
            let timeout = wake_at.saturating_duration_since(Instant::now()).try_into().ok();
            match epoll::wait(&self.poll, spare_capacity(&mut ready), timeout.as_ref()) {
                Ok(_) | Err(Errno::INTR) => self.handle(ready.drain(..).map(|event| event.data.u64())),
                Err(error) => return Err(error.into()),
            }

            now = Instant::now();
            if now >= check_at {
                check_at = now + CHECK_INTERVAL;
                self.supervisor.release_unread(self.poll.as_fd());
                self.supervisor.mind_cgroups();
                if self.is_deleted() {
                    self.leave(Some(DELETED_GRACE));
                } else if self.health.wants_probe(now) {
                    self.examine();
                }
            }
            if search.is_some_and(|search| now >= search) {
                self.remains.sweep(Signal::KILL).into_iter().for_each(|id| self.ended(id, End::NodeLost));
                search_at = Instant::now() + search_interval;
                search_interval = (search_interval * 2).min(CHECK_INTERVAL);
            }
            for event in self.supervisor.advance(now) {
                match event {
                    Event::Ended(id, end) => self.ended(id, end),
                    Event::Spent(id, spent) => {
                        self.journal.record(Record::Spent(id, spent));
                        self.outbox.push(event);
                    }
                    // It may be of lost output, where a disk is full and yet has room for a directory.
                    warning => {
                        self.outbox.push(warning);
                        if self.health.fault().is_none() {
                            self.examine();
                        }
                    }
                }
            }
            // On a full disk ends are reported all the same, and this keeper stays to remember them.
            let journalled = self.journal.flush().is_ok();
            self.report();

            let busy = !self.supervisor.is_empty() || !self.remains.is_empty();
            if busy || self.agent.is_some() || !journalled {
                needed_at = now;
            }
            if !busy && (self.leaving || now >= needed_at + IDLE_LIFE) {
                return Ok(());
            }
        }
    }

    fn handle(&mut self, tokens: impl Iterator<Item = u64>) {
        let mut called = false;
        let mut ordered = false;
        for token in tokens {
            match token {
                SIGNALS => self.signals.acknowledge(),
                LISTENER => called = true,
                AGENT => ordered = true,
                // Every turn looks at the leases.
                LEASES => {}
                pipe => self.supervisor.pump(pipe, self.poll.as_fd()),
            }
        }
        // Before reaping: when the machine shuts down, tasks die of the same SIGTERM through no fault of theirs.
        if self.signals.take_termination() {
            self.leave(None);
        }
        // Before any order, so that a task that has exited is not taken for one that was stopped.
        self.supervisor.reap();
        if ordered {
            match self.agent.as_mut().map(Connection::receive) {
                Some(Ok(orders)) => orders.into_iter().for_each(|order| self.obey(order)),
                _ => self.agent = None,
            }
        }
        if called {
            self.accept();
        }
    }

    /// A new agent replaces the old one, whose unread orders are dropped with it.
    fn accept(&mut self) {
        let accepted =
            self.listener.accept().and_then(|(stream, _)| Connection::new(stream, self.poll.as_fd(), AGENT));
        let Ok(connection) = accepted else { return };
        let ledger = self.journal.ledger();
        let attempts = ledger.attempts.iter().map(|(id, entry)| match entry {
            Entry::Live { .. } => (*id, None),
            Entry::Ended(end) => (*id, Some(*end)),
        });
        self.outbox = vec![Event::Holding(Holding {
            seen: ledger.seen,
            attempts: attempts.collect(),
            spent: ledger.spent.clone(),
            unenforced: self.supervisor.unenforced(),
            most_attempts: self.supervisor.most_attempts(),
            fault: self.health.fault(),
            shields_cache: self.supervisor.shields_cache(),
        })];
        self.agent = Some(connection);
    }

    fn report(&mut self) {
        if self.agent.as_mut().is_some_and(|agent| agent.send(&self.outbox, self.poll.as_fd()).is_err()) {
            self.agent = None;
        }
        self.outbox.clear();
    }

    fn entry(&self, id: AttemptId) -> Option<Entry> {
        self.journal.ledger().attempts.get(&id).copied()
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Saw(view) => self.journal.record(Record::Saw(view)),
            // A keeper that is leaving starts nothing. The agent orders it again from the next one.
            Order::Start(id, spec) => {
                if self.entry(id).is_none() && !self.leaving {
                    self.start(id, &spec);
                }
            }
            Order::Stop { id, end, grace } => match self.entry(id) {
                Some(Entry::Live { tag, .. }) => self.supervisor.stop(tag, end, Some(grace)),
                Some(Entry::Ended(_)) => {}
                None => self.end_unstarted(id, end),
            },
            Order::Abandon(id) => {
                if let Some(Entry::Live { tag, .. }) = self.entry(id) {
                    self.supervisor.stop(tag, End::NodeLost, None);
                }
            }
            Order::Limit(id, limit) => {
                if let Some(Entry::Live { tag, .. }) = self.entry(id) {
                    self.supervisor.limit(tag, limit);
                }
            }
            Order::Forget(id) => {
                if let Some(Entry::Ended(_)) = self.entry(id) {
                    self.journal.record(Record::Forgotten(id));
                }
            }
            Order::Attended { job, had } => self.attended(job, had),
            Order::Renew(sent_at) => self.supervisor.leases.renew(sent_at),
            Order::Shutdown { grace } => self.leave(Some(grace)),
        }
    }

    fn attended(&mut self, job: JobId, had: Vec<(AttemptId, [u64; 2])>) {
        let had: HashMap<_, _> = had.into_iter().collect();
        let first = AttemptId { task: TaskId { job, group: 0, index: 0 }, number: 0 };
        for (id, entry) in
            self.journal.ledger().attempts.range(first..).take_while(|(id, _)| id.task.job == job)
        {
            if let Entry::Live { tag, .. } = entry {
                self.supervisor.attended(*tag, had.get(id).copied().unwrap_or_default(), self.poll.as_fd());
            }
        }
    }

    fn start(&mut self, id: AttemptId, spec: &Spec) {
        if spec.lease.is_some_and(|length| self.supervisor.leases.end_of(length).is_none()) {
            return self.end_unstarted(id, End::LeaseExpired);
        }
        let tag = Tag::random();
        self.journal.record(Record::Starting(id, tag));
        let trace = self.directory.attempt(id);
        let started = match self.journal.flush().and_then(|()| self.directory.make_trace(id)) {
            Ok(()) => self.supervisor.start(id, tag, spec, self.poll.as_fd()),
            // It has been here before, though the journal has lost it.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return self.ended(id, End::NodeLost);
            }
            Err(error) => Err(Failure::of_disk(error)),
        };
        match started {
            Ok(main) => main.into_iter().for_each(|main| self.journal.record(Record::Started(id, main))),
            Err(Failure { kind, explanation }) => {
                let mut stderr = Writer::new(trace, Stream::Stderr, spec.output_limit);
                let explained = stderr.append(format!("allot: {explanation}\n").as_bytes());
                if kind == StartFailure::NodeFault {
                    self.fail(&explanation);
                } else if explained.is_err() || kind == StartFailure::Other {
                    self.outbox.push(Event::Warning(format!("attempt {id} did not start: {explanation}")));
                }
                self.ended(id, End::CouldNotStart(kind));
            }
        }
    }

    fn examine(&mut self) {
        match self.journal.flush().map_err(Failure::of_disk).and_then(|()| health::probe(&self.directory)) {
            Err(failure) => self.fail(&failure.explanation),
            Ok(()) if self.health.fault().is_some() => {
                self.health.recover(Instant::now());
                self.outbox.push(Event::Health(None));
            }
            Ok(()) => {}
        }
    }

    fn fail(&mut self, cause: &str) {
        if self.health.fail(cause, Instant::now()) {
            self.outbox.push(Event::Health(self.health.fault()));
        }
    }

    fn end_unstarted(&mut self, id: AttemptId, end: End) {
        // Without the trace its output is called missing rather than empty, which is no worse.
        let _ = self.directory.make_trace(id);
        self.ended(id, end);
    }

    fn ended(&mut self, id: AttemptId, end: End) {
        self.directory.mark_ended(id);
        self.journal.record(Record::Ended(id, end));
        self.outbox.push(Event::Ended(id, end));
    }

    fn leave(&mut self, grace: Option<Duration>) {
        self.leaving = true;
        self.supervisor.stop_all(End::NodeLost, grace);
    }

    /// Whether the lock that it holds has ceased to be the directory's.
    fn is_deleted(&self) -> bool {
        match (fs::metadata(&self.lock_path), self.lock.metadata()) {
            (Ok(named), Ok(held)) => (named.dev(), named.ino()) != (held.dev(), held.ino()),
            (Err(error), _) => error.kind() == io::ErrorKind::NotFound,
            (Ok(_), Err(_)) => false,
        }
    }
}

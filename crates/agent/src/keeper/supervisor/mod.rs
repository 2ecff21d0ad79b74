//! The attempts that this keeper started and that still have processes.

mod adoption;
mod attempt;
mod eviction;
mod finishing;
mod lingering;
mod pausing;
mod pmi;
mod signals;
mod starting;
mod steps;

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use allot_model::{AttemptId, End, Spent, limits};
use rustix::process::Signal;

use self::attempt::Attempt;
use self::eviction::Eviction;
use self::lingering::Linger;
use self::steps::{Deferred, RETRY_INTERVAL};
use super::cgroups::Cgroups;
use super::exec::Starting;
use super::isolation::Isolation;
use super::leases::{Due, Leases};
use super::read_only_cache;
use super::reaping::{self, ChildExit};
use super::scratch::Scratch;
use super::spawn::{Spawner, StartError};
use super::steps::{Steps, TOKENS as STEP_TOKENS};
use super::temp_dirs::TempDirs;
use crate::directory::Directory;
use crate::journal::JournalState;
use crate::procfs::{self, ProcessTable};
use crate::protocol::Held;
use crate::tag::Tag;

/// The size of a pipe.
const BUFFER_BYTES: usize = 64 << 10;
/// How long an attempt waits for an attached reader that is silent. This is long enough for the reader to change
/// servers.
const READER_TIMEOUT: Duration = Duration::from_secs(10);

pub enum Report {
    /// The measured usage is `None` if the program never ran.
    Ended(AttemptId, End, Option<Spent>),
    NotStarted(AttemptId, StartError),
    /// The attempt did not start either, because its start hung.
    Hung(AttemptId, StartError),
    LostOutput(AttemptId, io::Error),
    Warning(String),
}

pub struct Supervisor {
    directory: Directory,
    poll: Rc<OwnedFd>,
    pub spawner: Spawner,
    pub cache_is_read_only: bool,
    pub cgroups: Cgroups,
    pub leases: Leases,
    pub scratch: Scratch,
    pub steps: Steps,
    deferred: Vec<Deferred>,
    temp_dirs: TempDirs,
    isolation: Isolation,
    eviction: Eviction,
    attempts: HashMap<Tag, Attempt>,
    /// The keeper's known children, each with its attempt if that is known.
    children: HashMap<i32, Option<Tag>>,
    /// The children that were killed before `exec`, and have yet to die. They belong to no attempt.
    withdrawn: HashMap<i32, Starting>,
    /// The attempts whose exit reason is decided.
    ending: BTreeSet<Tag>,
    /// The failed attempts that have no process left and are not reported yet, each with the time when it must be.
    delayed_failures: HashMap<Tag, Instant>,
    deadlines: BTreeSet<(Instant, Tag)>,
    signal_timers: BTreeSet<(Instant, Tag)>,
    /// The attempts whose output is blocked until their readers catch up.
    blocked: BTreeSet<Tag>,
    /// Whether a process has died, or a signal has become due, since the last sweep.
    needs_sweep: bool,
    /// One turn may signal every process of hundreds of attempts, and reads the table only once for that.
    table_of_turn: Option<ProcessTable>,
    reports: Vec<Report>,
    buffer: Vec<u8>,
}

impl Supervisor {
    /// `directory` has the relative paths of `absolute`. The process must have no other thread.
    pub fn open(
        directory: Directory,
        absolute: &Directory,
        journal: &JournalState,
        leases: Leases,
        poll: Rc<OwnedFd>,
    ) -> io::Result<Self> {
        // This comes before `Scratch` starts its thread.
        let cache_is_read_only = read_only_cache::enable(&directory.cache()).is_ok();
        let temp_dirs = TempDirs::new(directory.clone(), absolute);
        Ok(Self {
            cache_is_read_only,
            spawner: Spawner::new(),
            cgroups: Cgroups::open(),
            leases,
            scratch: Scratch::open(&directory, journal)?,
            isolation: Isolation::new(directory.clone(), &temp_dirs.absolute, cache_is_read_only),
            eviction: Eviction::new(&directory),
            steps: Steps::new(poll.clone()),
            deferred: Vec::new(),
            temp_dirs,
            directory,
            poll,
            attempts: HashMap::new(),
            children: HashMap::new(),
            withdrawn: HashMap::new(),
            ending: BTreeSet::new(),
            delayed_failures: HashMap::new(),
            deadlines: BTreeSet::new(),
            signal_timers: BTreeSet::new(),
            blocked: BTreeSet::new(),
            needs_sweep: false,
            table_of_turn: None,
            reports: Vec::new(),
            buffer: vec![0; BUFFER_BYTES],
        })
    }

    pub fn is_empty(&self) -> bool {
        self.attempts.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let disk_check = (!self.attempts.is_empty()).then_some(self.eviction.check_at);
        let retry = (!self.deferred.is_empty()).then(|| after(RETRY_INTERVAL));
        let [deadline, signal] =
            [&self.deadlines, &self.signal_timers].map(|it| it.first().map(|(at, _)| *at));
        let failure = self.delayed_failures.values().min().copied();
        [disk_check, retry, deadline, signal, failure, self.steps.next_deadline()].into_iter().flatten().min()
    }

    pub fn held(&self) -> BTreeMap<AttemptId, Held> {
        let all = self.attempts.values().map(|attempt| (attempt.id, attempt.spec.extras.held.clone()));
        all.filter(|(_, held)| *held != Held::default()).collect()
    }

    pub fn pump(&mut self, token: u64) {
        if STEP_TOKENS.contains(&token) {
            return self.steps.wake(token);
        } else if token & pmi::TOKEN_BIT != 0 {
            return self.pump_pmi(Tag(token ^ pmi::TOKEN_BIT));
        }
        let tag = Tag(token >> 1);
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        attempt.output[(token & 1) as usize].pump(&mut self.buffer);
        if attempt.apply_backpressure() {
            self.blocked.insert(tag);
        }
        if let Some(linger) = &mut attempt.linger {
            linger.note_output(Instant::now());
            if !attempt.has_open_pipe() {
                self.terminate(tag, None);
            }
        }
    }

    /// Records that an attached attempt's reader is connected, and has read its streams at least up to `offsets`.
    pub fn reader_progressed(&mut self, tag: Tag, offsets: [u64; 2]) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        let Some(until) = &mut attempt.reader_until else { return };
        *until = after(READER_TIMEOUT);
        for (capture, offset) in attempt.output.iter_mut().zip(offsets) {
            capture.writer.keep_from(offset);
        }
        if attempt.apply_backpressure() {
            self.blocked.insert(tag);
        }
    }

    /// Unblocks the output of the attempts whose readers have gone.
    pub fn resume_unread(&mut self) {
        self.blocked.retain(|tag| self.attempts.get_mut(tag).is_some_and(Attempt::apply_backpressure));
    }

    /// With no `grace`, the attempt's own grace period applies. A second stop can only bring SIGKILL forward.
    ///
    /// A paused attempt gets SIGTERM only if a renewal resumes it within the grace period. One that is lost with its
    /// node is killed as it is, since another attempt may already be using its working directory.
    pub fn stop(&mut self, tag: Tag, end: End, grace: Option<Duration>) {
        if self.withdraw(tag, end) {
            return;
        }
        let term_delay = self.term_delay(tag, end, grace);
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        let is_first_stop = attempt.end.is_none();
        attempt.is_lost |= end == End::NodeLost;
        let grace = if attempt.is_lost && attempt.paused_at.is_some() { Some(Duration::ZERO) } else { grace };
        attempt.end = Some(attempt.end.map_or(end, |earlier| merge_reasons(earlier, end)));
        self.schedule_kill(tag, grace);
        match term_delay {
            Some(delay) => self.delay_term(tag, delay, is_first_stop),
            None => self.send_term(tag),
        }
    }

    /// Makes SIGTERM due now, and SIGKILL after the grace period.
    fn terminate(&mut self, tag: Tag, grace: Option<Duration>) {
        self.schedule_kill(tag, grace);
        self.send_term(tag);
    }

    fn schedule_kill(&mut self, tag: Tag, grace: Option<Duration>) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        let kill_at = after(grace.unwrap_or(attempt.spec.grace));
        let is_first = self.ending.insert(tag) || attempt.linger.take().is_some();
        let deadline =
            if is_first { Some(kill_at) } else { attempt.deadline.map(|earlier| earlier.min(kill_at)) };
        self.set_deadline(tag, deadline);
        self.needs_sweep = true;
    }

    /// Replaces an attempt's time limit, unless the attempt is already being stopped.
    pub fn limit(&mut self, tag: Tag, limit: Duration) {
        if let Some(attempt) = self.attempts.get_mut(&tag) {
            attempt.time_limit = Some(limit);
            self.schedule_time_limit(tag);
        }
    }

    fn schedule_time_limit(&mut self, tag: Tag) {
        if let Some(attempt) = self.attempts.get(&tag).filter(|attempt| attempt.end.is_none()) {
            self.set_deadline(tag, attempt.time_left().map(after));
            self.schedule_early_signal(tag);
        }
    }

    fn set_deadline(&mut self, tag: Tag, deadline: Option<Instant>) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        if let Some(old) = std::mem::replace(&mut attempt.deadline, deadline) {
            self.deadlines.remove(&(old, tag));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, tag)));
    }

    pub fn stop_all(&mut self, end: End, grace: Option<Duration>) {
        for tag in self.attempts.keys().copied().collect::<Vec<_>>() {
            self.stop(tag, end, grace);
        }
    }

    pub fn reap(&mut self) {
        while let Some(ChildExit { pid, end, spent }) = reaping::next() {
            self.needs_sweep = true;
            if let Some(process) = self.withdrawn.remove(&pid) {
                process.reaped();
            }
            let Some(Some(tag)) = self.children.remove(&pid) else { continue };
            let Some(attempt) = self.attempts.get_mut(&tag) else { continue };
            attempt.spent.add(spent);
            // A step that exits along with the first process, before any signal, keeps its own result.
            self.steps.reaped(pid, end, || attempt.tree.has_signalled(pid));
            if attempt.tree.reaped(pid) {
                self.main_exited(tag, end);
            } else {
                self.note_helper_exit(tag, pid);
            }
        }
    }

    /// An attempt that leaves no process behind ends in the next sweep, without waiting for its pipes.
    fn main_exited(&mut self, tag: Tag, end: End) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        let start = attempt.start.take().inspect(|start| start.process.reaped());
        if let Some(error) = start.and_then(|start| start.failure()) {
            let report = self.remove_unstarted(tag).map(|id| Report::NotStarted(id, error));
            self.reports.extend(report);
        } else if attempt.end.is_none() && attempt.has_open_pipe() {
            attempt.end = Some(end);
            let deadline = attempt.linger.insert(Linger::new(Instant::now())).ends_at();
            self.ending.insert(tag);
            self.set_deadline(tag, Some(deadline));
            self.set_signal_timer(tag, None);
        } else if attempt.end.is_none() {
            self.stop(tag, end, None);
        } else {
            // The task has finished acting on its early signal, if it had one.
            self.send_term(tag);
        }
    }

    /// Stops the attempts that are still running after the kernel's OOM killer took one of their processes.
    pub fn check_cgroups(&mut self) {
        self.cgroups.retry_removals();
        self.cgroups.refresh_devices();
        if self.cgroups.oom_kill_is_partial() {
            for tag in Vec::from_iter(self.attempts.keys().copied()) {
                if self.cgroups.oom_kill(tag).is_some() {
                    // Who is to blame is decided when the attempt is gone.
                    self.stop(tag, End::OutOfMemory { peak_mib: 0 }, Some(Duration::ZERO));
                } else {
                    self.cgroups.watch_memory(tag);
                }
            }
        }
    }

    pub fn check_isolation(&mut self) {
        let namespaces = |tag| self.attempts.get(&tag).map(|it| it.namespace.paths(it.tree.main()));
        self.isolation.check(&self.scratch, |tag| namespaces(tag).unwrap_or_default());
    }

    /// Acts on deadlines, sends the signals that are due, and ends the attempts that are gone.
    pub fn advance(&mut self, now: Instant) -> Vec<Report> {
        self.check_disk(now);
        self.advance_steps(now);
        self.check_delayed_failures();
        self.send_due_signals(now);
        let mut overdue = Vec::new();
        let mut to_pause = Vec::new();
        for (tag, due) in self.leases.take_due() {
            match due {
                Due::Stop(grace) => {
                    self.stop(tag, End::LeaseExpired, Some(grace));
                    overdue.extend(grace.is_zero().then_some(tag));
                }
                Due::Pause => to_pause.push(tag),
                Due::Resume => self.resume(tag),
            }
        }
        overdue.extend(self.pause(to_pause));
        let table: LazyCell<ProcessTable> = LazyCell::new(|| ProcessTable::read().unwrap_or_default());
        while self.deadlines.first().is_some_and(|(deadline, _)| *deadline <= now)
            && let Some((_, tag)) = self.deadlines.pop_first()
            && let Some(attempt) = self.attempts.get_mut(&tag)
        {
            attempt.deadline = None;
            match (attempt.end, &attempt.linger) {
                (None, _) => self.stop(tag, End::TimedOut, None),
                (Some(_), None) => overdue.push(tag),
                (Some(_), Some(_)) => self.check_linger(tag, now, &table),
            }
        }
        // Even with no grace, SIGTERM goes first.
        self.sweep();
        for tag in overdue {
            if let Some(attempt) = self.attempts.get_mut(&tag) {
                attempt.tree.set_signal(Signal::KILL);
                self.cgroups.kill(tag);
                self.needs_sweep = true;
            }
        }
        self.sweep();
        self.leases.update_timers();
        self.table_of_turn = None;
        std::mem::take(&mut self.reports)
    }

    fn sweep(&mut self) {
        if !std::mem::take(&mut self.needs_sweep) || self.ending.is_empty() {
            return;
        }
        // Without the list of children, no attempt is known to be gone, so the next turn tries again.
        let listed = procfs::own_children().map(|children| self.adopt(children)).is_ok();
        self.needs_sweep = !listed;

        let table: LazyCell<ProcessTable> = LazyCell::new(|| ProcessTable::read().unwrap_or_default());
        for tag in self.ending.clone() {
            let Some(attempt) = self.attempts.get_mut(&tag) else { continue };
            if let Err(error) = attempt.tree.deliver(&table)
                && !std::mem::replace(&mut attempt.warned, true)
            {
                let warning = format!("cannot stop a process of attempt {}: {error}", attempt.id);
                self.reports.push(Report::Warning(warning));
            }
            if listed && attempt.tree.is_gone() && !self.kill_helper(tag) && !self.delays_failure(tag) {
                self.finish(tag);
            }
        }
    }
}

fn after(wait: Duration) -> Instant {
    Instant::now() + wait.min(Duration::from_secs(limits::DURATION_SECS))
}

/// The servers may change their reason for a stop, but a reason that the attempt caused itself is final.
fn merge_reasons(earlier: End, later: End) -> End {
    match (earlier, later) {
        (End::Exited(_) | End::Signalled(_) | End::TimedOut | End::OutOfMemory { .. }, _)
        | (_, End::NodeLost | End::LeaseExpired | End::OutOfMemory { .. }) => earlier,
        _ => later,
    }
}

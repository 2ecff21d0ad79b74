//! The attempts that this keeper started and that still have processes.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap};
use std::fs::{self, DirBuilder};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::time::{Duration, Instant};

use allot_model::{AttemptId, End, Spent, StartFailure, limits};
use rustix::process::Signal;

use super::capture::Capture;
use super::cgroups::Cgroups;
use super::kill_switch::KillSwitch;
use super::leases::Leases;
use super::process_tree::ProcessTree;
use super::read_only_cache;
use super::reaping::{self, ChildExit};
use super::spawn::{Spawner, StartError};
use crate::directory::Directory;
use crate::output::{Stream, Writer};
use crate::procfs::{self, Process, ProcessTable, Status};
use crate::protocol::{Inputs, KeeperEvent, ProcessSpec};
use crate::tag::Tag;

/// The size of a pipe.
const BUFFER_BYTES: usize = 64 << 10;
/// How long an attempt waits for an attached reader that is silent. This is long enough for the reader to change
/// servers.
const READER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Supervisor {
    directory: Directory,
    pub spawner: Spawner,
    pub cache_is_read_only: bool,
    pub cgroups: Cgroups,
    pub leases: Leases,
    attempts: HashMap<Tag, Attempt>,
    /// The keeper's known children, each with its attempt if that is known.
    children: HashMap<i32, Option<Tag>>,
    /// The attempts whose exit reason is decided.
    ending: BTreeSet<Tag>,
    deadlines: BTreeSet<(Instant, Tag)>,
    /// The attempts whose output is paused until their readers catch up.
    paused: BTreeSet<Tag>,
    /// Whether a process has died, or a signal has become due, since the last sweep.
    needs_sweep: bool,
    buffer: Vec<u8>,
}

struct Attempt {
    id: AttemptId,
    grace: Duration,
    tree: ProcessTree,
    output: [Capture; 2],
    end: Option<End>,
    /// This is the time limit until the exit reason is decided, and after that the time for SIGKILL.
    deadline: Option<Instant>,
    warned: bool,
    started: Instant,
    /// The usage of the processes that the keeper has reaped, and of those that they reaped.
    spent: Spent,
    /// For an attached attempt, the time at which its reader counts as gone.
    reader_until: Option<Instant>,
}

impl Attempt {
    /// Pauses or resumes the pipes, and forgets a reader that has gone. Returns whether a pipe is paused.
    fn apply_backpressure(&mut self, poll: BorrowedFd) -> bool {
        let Some(until) = self.reader_until else { return false };
        let gone = Instant::now() >= until;
        for capture in &mut self.output {
            if gone {
                capture.writer.stop_keeping();
            }
            capture.apply_backpressure(poll);
        }
        self.output.iter().any(|capture| capture.paused)
    }
}

impl Supervisor {
    pub fn new(directory: Directory, leases: Leases) -> Self {
        Self {
            cache_is_read_only: read_only_cache::enable(&directory.cache()).is_ok(),
            directory,
            spawner: Spawner::new(),
            cgroups: Cgroups::open(),
            leases,
            attempts: HashMap::new(),
            children: HashMap::new(),
            ending: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            paused: BTreeSet::new(),
            needs_sweep: false,
            buffer: vec![0; BUFFER_BYTES],
        }
    }

    pub fn is_empty(&self) -> bool {
        self.attempts.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// The attempt's directory must exist. Its pipes are added to `poll`, with tokens for [`Self::pump`].
    pub fn start(
        &mut self,
        id: AttemptId,
        tag: Tag,
        spec: &ProcessSpec,
        poll: BorrowedFd,
    ) -> Result<Option<Process>, StartError> {
        // A kill switch takes half as many descriptors as the rest of an attempt.
        self.spawner.admit(self.attempts.len() + self.leases.len() / 2)?;
        self.make_directory(id, spec)?;
        let capture = |stream| {
            let writer = Writer::new(self.directory.attempt(id), stream, spec.output_limit);
            Capture::open(writer, poll, tag.0 << 1 | stream as u64)
                .map_err(|error| StartError::node("cannot capture output", error))
        };
        let (stdout, stdout_pipe) = capture(Stream::Stdout)?;
        let (stderr, stderr_pipe) = capture(Stream::Stderr)?;
        let kill_switch = spec.lease.map(|_| KillSwitch::new()).transpose();
        let kill_switch =
            kill_switch.map_err(|error| StartError::node("cannot tie a task to its keeper", error))?;
        // Creating the directory may have taken a long time.
        if spec.lease.is_some_and(|length| self.leases.end_of(length).is_none()) {
            return Err(StartError::node("cannot start a task in time", "its lease ran out meanwhile"));
        }
        let pipes = [stdout_pipe.as_fd(), stderr_pipe.as_fd()];
        let started = Instant::now();
        let pid = (self.cgroups.create(tag, &spec.limits))
            .map_err(|error| StartError::node("cannot make a cgroup", error))
            .and_then(|cgroups| self.spawner.spawn(spec, &self.directory.work(id), tag, &cgroups, pipes))
            .inspect_err(|_| self.cgroups.remove(tag))?;
        let mut is_unarmed = false;
        if let Some((length, kill_switch)) = spec.lease.zip(kill_switch) {
            is_unarmed = kill_switch.arm(pid).is_err();
            self.leases.add(tag, length, spec.grace, kill_switch);
        }

        let deadline = spec.time_limit.map(after);
        self.deadlines.extend(deadline.map(|deadline| (deadline, tag)));
        self.children.insert(pid, Some(tag));
        let tree = ProcessTree::new(pid);
        let output = [stdout, stderr];
        // The timeout starts now, since a task can exceed the output limit before the first read arrives.
        let reader_until = spec.attached.then(|| after(READER_TIMEOUT));
        let attempt = Attempt {
            id,
            grace: spec.grace,
            tree,
            output,
            end: None,
            deadline,
            warned: false,
            started,
            spent: Spent::default(),
            reader_until,
        };
        self.attempts.insert(tag, attempt);
        self.reader_progressed(tag, [0; 2], poll);
        if is_unarmed {
            self.stop(tag, End::CouldNotStart(StartFailure::Other), Some(Duration::ZERO));
        }
        Ok(Status::of(pid).map(|status| status.process))
    }

    fn make_directory(&self, id: AttemptId, spec: &ProcessSpec) -> Result<(), StartError> {
        let work = self.directory.work(id);
        let made = match &spec.inputs {
            Inputs::None => DirBuilder::new().mode(0o700).create(&work),
            Inputs::Failed(kind, explanation) => {
                return Err(StartError { kind: *kind, explanation: explanation.clone() });
            }
            Inputs::Staged { mounts } => {
                let moved = fs::rename(self.directory.staged(id), &work);
                for (item, name) in mounts.iter().filter(|_| moved.is_ok()) {
                    let allowed = if self.cache_is_read_only { Ok(()) } else { Err(rustix::io::Errno::PERM) };
                    allowed
                        .and_then(|()| {
                            read_only_cache::mount(&self.directory.cache(), item, &work.join(name))
                        })
                        .map_err(|error| StartError::node("cannot mount an input read-only", error))?;
                }
                moved
            }
        };
        // The owner changes last, so that no process of the account can swap a mount point for a link.
        let owned = made.and_then(|()| spec.account.as_ref().map_or(Ok(()), |account| account.chown(&work)));
        owned.map_err(|error| StartError::node("cannot make a working directory", error))
    }

    pub fn pump(&mut self, token: u64, poll: BorrowedFd) {
        let tag = Tag(token >> 1);
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        attempt.output[(token & 1) as usize].pump(&mut self.buffer);
        if attempt.apply_backpressure(poll) {
            self.paused.insert(tag);
        }
    }

    /// Records that an attached attempt's reader is connected, and has read its streams at least up to `offsets`.
    pub fn reader_progressed(&mut self, tag: Tag, offsets: [u64; 2], poll: BorrowedFd) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        let Some(until) = &mut attempt.reader_until else { return };
        *until = after(READER_TIMEOUT);
        for (capture, offset) in attempt.output.iter_mut().zip(offsets) {
            capture.writer.keep_from(offset);
        }
        if attempt.apply_backpressure(poll) {
            self.paused.insert(tag);
        }
    }

    /// Resumes the paused attempts whose readers have gone.
    pub fn resume_unread(&mut self, poll: BorrowedFd) {
        self.paused
            .retain(|tag| self.attempts.get_mut(tag).is_some_and(|attempt| attempt.apply_backpressure(poll)));
    }

    /// With no `grace`, the attempt's own grace period applies. A second stop can only bring SIGKILL forward.
    pub fn stop(&mut self, tag: Tag, end: End, grace: Option<Duration>) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        let kill_at = after(grace.unwrap_or(attempt.grace));
        let deadline = match attempt.end {
            None => Some(kill_at),
            Some(_) => attempt.deadline.map(|earlier| earlier.min(kill_at)),
        };
        if let Some(old) = std::mem::replace(&mut attempt.deadline, deadline) {
            self.deadlines.remove(&(old, tag));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, tag)));
        attempt.end = Some(attempt.end.map_or(end, |earlier| merge_reasons(earlier, end)));
        attempt.tree.set_signal(Signal::TERM);
        self.ending.insert(tag);
        self.needs_sweep = true;
    }

    /// Replaces an attempt's time limit, unless the attempt is already being stopped.
    pub fn limit(&mut self, tag: Tag, limit: Duration) {
        let Some(attempt) = self.attempts.get_mut(&tag).filter(|attempt| attempt.end.is_none()) else {
            return;
        };
        let deadline = after(limit.saturating_sub(attempt.started.elapsed()));
        if let Some(old) = attempt.deadline.replace(deadline) {
            self.deadlines.remove(&(old, tag));
        }
        self.deadlines.insert((deadline, tag));
    }

    pub fn stop_all(&mut self, end: End, grace: Option<Duration>) {
        for tag in self.attempts.keys().copied().collect::<Vec<_>>() {
            self.stop(tag, end, grace);
        }
    }

    pub fn reap(&mut self) {
        while let Some(ChildExit { pid, end, spent }) = reaping::next() {
            self.needs_sweep = true;
            let Some(Some(tag)) = self.children.remove(&pid) else { continue };
            let Some(attempt) = self.attempts.get_mut(&tag) else { continue };
            attempt.spent.add(spent);
            if attempt.tree.reaped(pid) && attempt.end.is_none() {
                self.stop(tag, end, None);
            }
        }
    }

    /// Stops the attempts that are still running after the kernel's OOM killer took one of their processes.
    pub fn check_cgroups(&mut self) {
        self.cgroups.retry_removals();
        if self.cgroups.oom_kill_is_partial() {
            let tags = self.attempts.keys().copied().filter(|tag| self.cgroups.ran_out_of_memory(*tag));
            for tag in Vec::from_iter(tags) {
                self.stop(tag, End::OutOfMemory { peak_mib: 0 }, Some(Duration::ZERO));
            }
        }
    }

    /// Acts on deadlines, sends the signals that are due, and ends the attempts that are gone.
    pub fn advance(&mut self, now: Instant) -> Vec<KeeperEvent> {
        let mut overdue = Vec::new();
        for (tag, grace) in self.leases.take_due() {
            self.stop(tag, End::LeaseExpired, Some(grace));
            overdue.extend(grace.is_zero().then_some(tag));
        }
        let mut events = Vec::new();
        while self.next_deadline().is_some_and(|deadline| deadline <= now)
            && let Some((_, tag)) = self.deadlines.pop_first()
            && let Some(attempt) = self.attempts.get_mut(&tag)
        {
            attempt.deadline = None;
            match attempt.end {
                None => self.stop(tag, End::TimedOut, None),
                Some(_) => overdue.push(tag),
            }
        }
        // Even with no grace, SIGTERM goes first.
        self.sweep(&mut events);
        for tag in overdue {
            if let Some(attempt) = self.attempts.get_mut(&tag) {
                attempt.tree.set_signal(Signal::KILL);
                self.cgroups.kill(tag);
                self.needs_sweep = true;
            }
        }
        self.sweep(&mut events);
        self.leases.update_timers();
        events
    }

    fn sweep(&mut self, events: &mut Vec<KeeperEvent>) {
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
                events.push(KeeperEvent::Warning(warning));
            }
            if listed && attempt.tree.is_gone() {
                self.finish(tag, events);
            }
        }
    }

    /// Finds the owners of the orphans among the keeper's children.
    fn adopt(&mut self, children: Vec<i32>) {
        // An unidentified orphan belongs to some attempt, so it can be killed once every attempt is ending.
        let fallback_owner =
            self.ending.first().copied().filter(|_| self.ending.len() == self.attempts.len());
        for pid in children {
            let owner = match self.children.get(&pid) {
                Some(Some(_)) => continue,
                Some(None) => fallback_owner,
                None => self.owner_of(pid).or(fallback_owner),
            };
            self.children.insert(pid, owner);
            if let Some(attempt) = owner.and_then(|tag| self.attempts.get_mut(&tag)) {
                attempt.tree.adopt(pid);
            }
        }
    }

    fn owner_of(&self, orphan: i32) -> Option<Tag> {
        Tag::all_of(orphan).into_iter().find(|tag| self.attempts.contains_key(tag)).or_else(|| {
            let orphan = Status::of(orphan)?;
            self.attempts.iter().find(|(_, attempt)| attempt.tree.owns(&orphan)).map(|(tag, _)| *tag)
        })
    }

    fn finish(&mut self, tag: Tag, events: &mut Vec<KeeperEvent>) {
        self.ending.remove(&tag);
        self.leases.remove(tag);
        let Some(attempt) = self.attempts.remove(&tag) else { return };
        let Attempt { id, output, end: Some(mut end), deadline, started, mut spent, .. } = attempt else {
            return;
        };
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, tag));
        }
        let limit = (!end.is_success()).then(|| self.cgroups.process_limit_met(tag)).flatten();
        let last_line = limit.map(|limit| {
            format!(
                "allot: the task met this node's limit of {limit} processes and threads (max_processes)\n"
            )
        });
        let [stdout, stderr] = output;
        let saved = stdout.finish(&mut self.buffer, None).and(stderr.finish(&mut self.buffer, last_line));
        if let Err(error) = saved {
            events.push(KeeperEvent::Warning(format!("some output of attempt {id} was lost: {error}")));
        }
        spent.run_time_us = started.elapsed().as_micros() as u64;
        self.cgroups.measure(tag, &mut spent);
        if matches!(end, End::Exited(_) | End::Signalled(_) | End::OutOfMemory { .. })
            && self.cgroups.ran_out_of_memory(tag)
        {
            end = End::OutOfMemory { peak_mib: ((spent.peak_memory + (1 << 19)) >> 20) as u32 };
        }
        self.cgroups.remove(tag);
        events.extend([KeeperEvent::Spent(id, spent), KeeperEvent::Ended(id, end)]);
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

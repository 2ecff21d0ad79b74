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
use super::process_tree::Tree;
use super::read_only_cache::Shield;
use super::reaping::{self, Death};
use super::spawn::{Failure, Spawner};
use crate::directory::Directory;
use crate::output::{Stream, Writer};
use crate::procfs::{self, Process, ProcessTable, Status};
use crate::protocol::{Inputs, KeeperEvent, ProcessSpec, Unenforced};
use crate::tag::Tag;

/// The size of a pipe.
const BUFFER_BYTES: usize = 64 << 10;
/// How long an attempt waits for an attached reader that is silent. It covers a change of server.
const READER_PATIENCE: Duration = Duration::from_secs(10);

pub struct Supervisor {
    directory: Directory,
    spawner: Spawner,
    shield: Option<Shield>,
    cgroups: Cgroups,
    pub leases: Leases,
    attempts: HashMap<Tag, Attempt>,
    /// The keeper's children as far as they are known, with their owners as far as those are.
    children: HashMap<i32, Option<Tag>>,
    /// The attempts whose end is decided.
    ending: BTreeSet<Tag>,
    deadlines: BTreeSet<(Instant, Tag)>,
    /// The attempts that wait for their readers.
    held_up: BTreeSet<Tag>,
    /// Whether a process has died or is owed a signal since the last sweep.
    stirred: bool,
    buffer: Vec<u8>,
}

struct Attempt {
    id: AttemptId,
    grace: Duration,
    tree: Tree,
    output: [Capture; 2],
    end: Option<End>,
    /// The time limit until the end is decided, and then the time for SIGKILL.
    deadline: Option<Instant>,
    warned: bool,
    started: Instant,
    /// By the processes that the keeper has reaped, and those that they did.
    spent: Spent,
    /// If it is attached, when its reader counts as gone.
    reader_until: Option<Instant>,
}

impl Attempt {
    /// Also forgets a reader that has gone. Returns whether the attempt is held up.
    fn pace(&mut self, poll: BorrowedFd) -> bool {
        let Some(until) = self.reader_until else { return false };
        let gone = Instant::now() >= until;
        for capture in &mut self.output {
            if gone {
                capture.reader_at(None);
            }
            capture.pace(poll);
        }
        self.output.iter().any(Capture::is_paused)
    }
}

impl Supervisor {
    pub fn new(directory: Directory, leases: Leases) -> Self {
        Self {
            shield: Shield::raise(&directory.cache()),
            directory,
            spawner: Spawner::new(),
            cgroups: Cgroups::open(),
            leases,
            attempts: HashMap::new(),
            children: HashMap::new(),
            ending: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            held_up: BTreeSet::new(),
            stirred: false,
            buffer: vec![0; BUFFER_BYTES],
        }
    }

    pub fn is_empty(&self) -> bool {
        self.attempts.is_empty()
    }

    pub fn max_attempts(&self) -> u32 {
        self.spawner.max_attempts()
    }

    pub fn cache_is_read_only(&self) -> bool {
        self.shield.is_some()
    }

    pub fn unenforced(&self) -> Option<Unenforced> {
        self.cgroups.unenforced()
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
    ) -> Result<Option<Process>, Failure> {
        // A tether takes half as many descriptors as the rest of an attempt.
        self.spawner.admit(self.attempts.len() + self.leases.len() / 2)?;
        self.make_directory(id, spec)?;
        let capture = |stream| {
            let writer = Writer::new(self.directory.attempt(id), stream, spec.output_limit);
            Capture::open(writer, poll, tag.0 << 1 | stream as u64)
                .map_err(|error| Failure::on_node("cannot capture output", error))
        };
        let (stdout, stdout_pipe) = capture(Stream::Stdout)?;
        let (stderr, stderr_pipe) = capture(Stream::Stderr)?;
        let tether = spec.lease.map(|_| KillSwitch::new()).transpose();
        let tether = tether.map_err(|error| Failure::on_node("cannot tie a task to its keeper", error))?;
        // Making the directory may have taken long.
        if spec.lease.is_some_and(|length| self.leases.end_of(length).is_none()) {
            return Err(Failure::on_node("cannot start a task in time", "its lease ran out meanwhile"));
        }
        let pipes = [stdout_pipe.as_fd(), stderr_pipe.as_fd()];
        let started = Instant::now();
        let pid = (self.cgroups.create(tag, &spec.limits))
            .map_err(|error| Failure::on_node("cannot make a cgroup", error))
            .and_then(|cgroups| self.spawner.spawn(spec, &self.directory.work(id), tag, &cgroups, pipes))
            .inspect_err(|_| self.cgroups.remove(tag))?;
        let mut is_loose = false;
        if let Some((length, tether)) = spec.lease.zip(tether) {
            is_loose = tether.tie(pid).is_err();
            self.leases.add(tag, length, spec.grace, tether);
        }

        let deadline = spec.time_limit.map(after);
        self.deadlines.extend(deadline.map(|deadline| (deadline, tag)));
        self.children.insert(pid, Some(tag));
        let tree = Tree::new(pid);
        let output = [stdout, stderr];
        // The wait begins now, since a task can pass the limit before the first read arrives.
        let reader_until = spec.attached.then(|| after(READER_PATIENCE));
        self.attempts.insert(
            tag,
            Attempt {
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
            },
        );
        self.attended(tag, [0; 2], poll);
        if is_loose {
            self.stop(tag, End::CouldNotStart(StartFailure::Other), Some(Duration::ZERO));
        }
        Ok(Status::of(pid).map(|status| status.process))
    }

    fn make_directory(&self, id: AttemptId, spec: &ProcessSpec) -> Result<(), Failure> {
        let work = self.directory.work(id);
        let made = match &spec.inputs {
            Inputs::None => DirBuilder::new().mode(0o700).create(&work),
            Inputs::Failed(kind, explanation) => {
                return Err(Failure { kind: *kind, explanation: explanation.clone() });
            }
            Inputs::Staged { mounts } => {
                let moved = fs::rename(self.directory.staged(id), &work);
                for (item, name) in mounts.iter().filter(|_| moved.is_ok()) {
                    let shield = self.shield.as_ref().ok_or(rustix::io::Errno::PERM);
                    shield
                        .and_then(|shield| shield.show(&self.directory.cache(), item, &work.join(name)))
                        .map_err(|error| Failure::on_node("cannot mount an input read-only", error))?;
                }
                moved
            }
        };
        // Last, so that no process of the account can swap a mount point for a link.
        let given = made.and_then(|()| spec.account.as_ref().map_or(Ok(()), |account| account.give(&work)));
        given.map_err(|error| Failure::on_node("cannot make a working directory", error))
    }

    pub fn pump(&mut self, token: u64, poll: BorrowedFd) {
        let tag = Tag(token >> 1);
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        attempt.output[(token & 1) as usize].pump(&mut self.buffer);
        if attempt.pace(poll) {
            self.held_up.insert(tag);
        }
    }

    /// An attached attempt's reader is there, and has had its streams at least up to `offsets`.
    pub fn attended(&mut self, tag: Tag, offsets: [u64; 2], poll: BorrowedFd) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        let Some(until) = &mut attempt.reader_until else { return };
        *until = after(READER_PATIENCE);
        attempt.output.iter_mut().zip(offsets).for_each(|(capture, offset)| capture.reader_at(Some(offset)));
        if attempt.pace(poll) {
            self.held_up.insert(tag);
        }
    }

    /// Lets the attempts go on whose readers have gone.
    pub fn release_unread(&mut self, poll: BorrowedFd) {
        self.held_up.retain(|tag| self.attempts.get_mut(tag).is_some_and(|attempt| attempt.pace(poll)));
    }

    /// With no `grace`, the attempt has its own. A second stop can only bring SIGKILL forward.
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
        attempt.end = Some(attempt.end.map_or(end, |earlier| prevailing(earlier, end)));
        attempt.tree.order(Signal::TERM);
        self.ending.insert(tag);
        self.stirred = true;
    }

    /// It comes too late for an attempt that is being stopped.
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
        while let Some(Death { pid, end, spent }) = reaping::next() {
            self.stirred = true;
            let Some(Some(tag)) = self.children.remove(&pid) else { continue };
            let Some(attempt) = self.attempts.get_mut(&tag) else { continue };
            attempt.spent.add(spent);
            if attempt.tree.reaped(pid) && attempt.end.is_none() {
                self.stop(tag, end, None);
            }
        }
    }

    /// Ends the attempts that have lost a process for want of memory, and run on without it.
    pub fn mind_cgroups(&mut self) {
        self.cgroups.retry_removals();
        if self.cgroups.leaves_survivors() {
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
                attempt.tree.order(Signal::KILL);
                self.cgroups.kill(tag);
                self.stirred = true;
            }
        }
        self.sweep(&mut events);
        self.leases.settle();
        events
    }

    fn sweep(&mut self, events: &mut Vec<KeeperEvent>) {
        if !std::mem::take(&mut self.stirred) || self.ending.is_empty() {
            return;
        }
        // Without the list nothing is known to be gone, so the next turn tries again.
        let listed = procfs::own_children().map(|children| self.adopt(children)).is_ok();
        self.stirred = !listed;

        let census: LazyCell<ProcessTable> = LazyCell::new(|| ProcessTable::take().unwrap_or_default());
        for tag in self.ending.clone() {
            let Some(attempt) = self.attempts.get_mut(&tag) else { continue };
            if let Err(error) = attempt.tree.deliver(&census)
                && !std::mem::replace(&mut attempt.warned, true)
            {
                events.push(KeeperEvent::Warning(format!(
                    "cannot stop a process of attempt {}: {error}",
                    attempt.id
                )));
            }
            if listed && attempt.tree.is_gone() {
                self.finish(tag, events);
            }
        }
    }

    /// Finds the owners of the orphans among the keeper's children.
    fn adopt(&mut self, children: Vec<i32>) {
        // An orphan that nobody recognises is some attempt's, so it may go when all of them do.
        let heir = self.ending.first().copied().filter(|_| self.ending.len() == self.attempts.len());
        for pid in children {
            let owner = match self.children.get(&pid) {
                Some(Some(_)) => continue,
                Some(None) => heir,
                None => self.owner_of(pid).or(heir),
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
            self.attempts.iter().find(|(_, attempt)| attempt.tree.recognises(&orphan)).map(|(tag, _)| *tag)
        })
    }

    fn finish(&mut self, tag: Tag, events: &mut Vec<KeeperEvent>) {
        self.ending.remove(&tag);
        self.leases.remove(tag);
        let Some(Attempt { id, output, end: Some(mut end), deadline, started, mut spent, .. }) =
            self.attempts.remove(&tag)
        else {
            return;
        };
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, tag));
        }
        let limit = (!end.is_success()).then(|| self.cgroups.process_limit_met(tag)).flatten();
        let last_words = limit.map(|most| {
            format!("allot: the task met this node's limit of {most} processes and threads (max_processes)\n")
        });
        let [stdout, stderr] = output;
        if let Err(error) =
            stdout.finish(&mut self.buffer, None).and(stderr.finish(&mut self.buffer, last_words))
        {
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

/// The servers may change their reason, but what the attempt brought on itself stands.
fn prevailing(earlier: End, later: End) -> End {
    match (earlier, later) {
        (End::Exited(_) | End::Signalled(_) | End::TimedOut | End::OutOfMemory { .. }, _)
        | (_, End::NodeLost | End::LeaseExpired | End::OutOfMemory { .. }) => earlier,
        _ => later,
    }
}

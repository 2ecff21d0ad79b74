//! Removes the files that ended attempts left behind, on a thread of its own, since that may take long.
//!
//! A temporary directory goes at once. A working directory stays for its user to look at, until the disk is low on
//! space. It goes only after the servers have the attempt's exit, which the agent reports once the attempt's outputs
//! and checkpoint are stored.

use std::collections::{HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io};

use allot_model::AttemptId;

use super::exec::set_signal_mask;
use super::isolation;
use crate::directory::Directory;
use crate::disk::Disk;
use crate::journal::JournalState;
use crate::remove;

/// How often the disk is measured, while there is something that could be removed.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// On a disk that is low on space, starts wait this long for the last attempt's files to go.
const START_DELAY: Duration = Duration::from_millis(250);
/// Beyond this many working directories, the oldest are removed. The agent keeps no more attempts than this.
const MAX_KEPT: usize = 100_000;

enum Request {
    Remove(PathBuf),
    /// The working directory may go. The sender is dropped once the disk has space, or nothing is left to remove.
    Release(AttemptId, Sender<()>),
    AfterRemovals(Box<dyn FnOnce() + Send>),
    Exit,
}

pub struct Scratch {
    directory: Directory,
    requests: Sender<Request>,
    thread: Option<JoinHandle<()>>,
    /// The attempts in the journal that may have left files in their working directories.
    unreleased: HashSet<AttemptId>,
    /// Tells when the last release has been dealt with, and how long to wait for that.
    last_release: Option<(Receiver<()>, Instant)>,
    has_freed: Arc<AtomicBool>,
}

impl Scratch {
    pub fn open(directory: &Directory, journal: &JournalState) -> io::Result<Self> {
        let unreleased = HashSet::from_iter(journal.attempts.keys().copied());
        let on_disk = directory.attempts().into_iter().flatten();
        let released = Vec::from_iter(on_disk.filter(|id| !unreleased.contains(id)));
        let has_freed = Arc::new(AtomicBool::new(false));
        let remover = Remover { directory: directory.clone(), has_freed: has_freed.clone() };
        let (requests, received) = mpsc::channel();
        let thread =
            thread::Builder::new().name("scratch".into()).spawn(move || remover.run(released, &received))?;
        let directory = directory.clone();
        Ok(Self { directory, requests, thread: Some(thread), unreleased, last_release: None, has_freed })
    }

    /// Removes a temporary directory, if it exists.
    pub fn discard(&self, dir: PathBuf) {
        if fs::remove_dir(&dir).is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
            let _ = self.requests.send(Request::Remove(dir));
        }
    }

    pub fn ended(&mut self, id: AttemptId) {
        isolation::remove_copies(&self.directory.attempt(id));
        self.directory.mark_ended(id);
        if self.directory.work(id).exists() {
            self.unreleased.insert(id);
        }
    }

    /// Call this when the servers no longer need anything of the attempt.
    pub fn release(&mut self, id: AttemptId) {
        if self.unreleased.remove(&id) {
            let (done, is_done) = mpsc::channel();
            let _ = self.requests.send(Request::Release(id, done));
            self.last_release = Some((is_done, Instant::now() + START_DELAY));
        }
    }

    /// The ended attempts whose working directories are still needed.
    pub fn unreleased(&self) -> impl Iterator<Item = AttemptId> {
        self.unreleased.iter().copied()
    }

    /// Runs `work` on the removing thread, once that has removed all that is due. It replaces any work that waits.
    pub fn after_removals(&self, work: impl FnOnce() + Send + 'static) {
        let _ = self.requests.send(Request::AfterRemovals(Box::new(work)));
    }

    /// Keeps a start from failing on a disk that the task before it has filled.
    pub fn wait_for_space(&mut self) {
        if let Some((is_done, until)) = self.last_release.take()
            && Disk::of(&self.directory.tasks()).is_low()
        {
            let _ = is_done.recv_timeout(until.saturating_duration_since(Instant::now()));
        }
    }

    /// Whether anything has been removed since the last call.
    pub fn take_freed(&self) -> bool {
        self.has_freed.swap(false, Ordering::Relaxed)
    }
}

/// No later keeper would know of the temporary directories that are still to be removed.
impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.requests.send(Request::Exit);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Remover {
    directory: Directory,
    has_freed: Arc<AtomicBool>,
}

impl Remover {
    fn run(&self, released: Vec<AttemptId>, requests: &Receiver<Request>) {
        // The main thread must see a SIGTERM before it sees the exits that the same signal caused.
        set_signal_mask(u64::MAX);
        let dated = |id| Some((fs::symlink_metadata(self.directory.work(id)).ok()?.modified().ok()?, id));
        let mut released = Vec::from_iter(released.into_iter().filter_map(dated));
        released.sort_unstable();
        let mut kept = VecDeque::from_iter(released.into_iter().map(|(_, id)| id));
        let mut waiting = None;
        let mut postponed: Option<Box<dyn FnOnce() + Send>> = None;
        loop {
            let is_due =
                !kept.is_empty() && (kept.len() > MAX_KEPT || Disk::of(&self.directory.tasks()).is_low());
            let wait = if let Some(oldest) = kept.pop_front_if(|_| is_due) {
                self.remove(&self.directory.work(oldest));
                Duration::ZERO
            } else {
                drop(waiting.take());
                if let Some(work) = postponed.take() {
                    work();
                }
                if kept.is_empty() { Duration::MAX } else { CHECK_INTERVAL }
            };
            match requests.recv_timeout(wait) {
                Ok(Request::Remove(dir)) => self.remove(&dir),
                Ok(Request::Release(id, done)) => {
                    kept.push_back(id);
                    waiting = Some(done);
                }
                Ok(Request::AfterRemovals(work)) => postponed = Some(work),
                Ok(Request::Exit) | Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    /// What cannot be removed is left to the agent's cleaner, which logs why.
    fn remove(&self, dir: &Path) {
        if fs::symlink_metadata(dir).is_ok() && remove::any(dir).is_ok() {
            self.has_freed.store(true, Ordering::Relaxed);
        }
    }
}

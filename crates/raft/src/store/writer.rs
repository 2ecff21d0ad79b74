//! The one thread that writes the log. It does jobs in order, and one sync covers all the jobs that were
//! waiting together.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use openraft::LogIdOptionExt;
use openraft::storage::IOFlushed;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::disk::Disk;
use super::files;
use super::tail::Tail;
use crate::lifecycle::stopped;
use crate::types::{Entry, LogId, Types, Vote};

/// Purged entries are deleted this many chunks at a time, so that an append never waits long behind them.
const DELETE_CHUNKS: usize = 64;
/// This bounds the jobs between two syncs, so that a steady flow of jobs cannot delay a sync for ever.
const MAX_GROUP: usize = 256;

pub enum Job {
    Append { entries: Vec<Entry>, flushed: IOFlushed<Types>, permit: OwnedSemaphorePermit },
    Vote { vote: Vote, flushed: oneshot::Sender<()> },
    Truncate { kept: Option<LogId>, flushed: oneshot::Sender<()> },
    Commit(Option<LogId>),
    Purge(LogId),
    Close,
}

/// What the writer shares with the readers. `disk` is locked before `tail`.
pub struct Shared {
    pub dir: PathBuf,
    pub tail: Mutex<Tail>,
    /// This is locked exclusively to remove entries, so that a read sees one version of the log. It is None
    /// once closed.
    disk: RwLock<Option<Disk>>,
}

impl Shared {
    pub fn new(disk: Disk, tail: Tail) -> Self {
        Self { dir: disk.dir.clone(), tail: Mutex::new(tail), disk: RwLock::new(Some(disk)) }
    }

    /// No entry is removed from the disk while `work` runs.
    pub fn with_disk<T>(&self, work: impl FnOnce(&Disk) -> io::Result<T>) -> io::Result<T> {
        work(self.disk.read().as_ref().ok_or_else(stopped)?)
    }

    fn with_disk_exclusive<T>(&self, work: impl FnOnce(&Disk) -> io::Result<T>) -> io::Result<T> {
        work(self.disk.write().as_ref().ok_or_else(stopped)?)
    }
}

/// A caller that waits for the next sync.
enum Waiter {
    Append { flushed: IOFlushed<Types>, _permit: OwnedSemaphorePermit },
    Other(oneshot::Sender<()>),
}

pub struct Writer {
    shared: Arc<Shared>,
    jobs: Receiver<Job>,
    waiters: Vec<Waiter>,
    /// This is set while purged entries before this index may still take up disk space.
    delete_before: Option<u64>,
    closing: bool,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, jobs: Receiver<Job>) -> Self {
        let delete_before = shared.tail.lock().purged.map(|id| id.index + 1);
        Self { shared, jobs, waiters: Vec::new(), delete_before, closing: false }
    }

    pub fn run(&mut self) -> io::Result<()> {
        self.work().map_err(|error| files::failure("write", &self.shared.dir, &error))
    }

    fn work(&mut self) -> io::Result<()> {
        while !self.closing {
            let first = self.delete_before.is_none().then(|| self.jobs.recv().unwrap_or(Job::Close));
            let group: Vec<Job> = first.into_iter().chain(self.jobs.try_iter().take(MAX_GROUP)).collect();
            // Deleting in proportion to the appends keeps the deletion ahead of them under any load.
            let mut appended_chunks = 0;
            for job in group {
                appended_chunks += self.write(job)?;
            }
            if self.closing || !self.waiters.is_empty() {
                self.sync()?;
            }
            if let Some(end) = self.delete_before
                && self.shared.with_disk_exclusive(|disk| {
                    disk.delete_before(end, DELETE_CHUNKS + 2 * appended_chunks)
                })?
            {
                self.delete_before = None;
            }
        }
        Ok(())
    }

    /// Returns how many chunks of entries the job added.
    fn write(&mut self, job: Job) -> io::Result<usize> {
        let mut chunks = 0;
        match job {
            Job::Append { entries, flushed, permit } => {
                for entry in &entries {
                    chunks += self.shared.with_disk(|disk| disk.append(entry))?;
                    self.shared.tail.lock().written(entry.log_id.index);
                }
                self.waiters.push(Waiter::Append { flushed, _permit: permit });
            }
            Job::Vote { vote, flushed } => {
                self.waiters.push(Waiter::Other(flushed));
                self.shared.with_disk(|disk| disk.set_vote(&vote))?;
            }
            Job::Truncate { kept, flushed } => {
                self.waiters.push(Waiter::Other(flushed));
                self.shared.with_disk_exclusive(|disk| {
                    self.shared.tail.lock().truncate_after(kept);
                    disk.remove_from(kept.next_index())
                })?;
            }
            Job::Commit(id) => self.shared.with_disk(|disk| disk.set_committed(id))?,
            Job::Purge(id) => {
                self.shared.with_disk(|disk| disk.set_purged(id))?;
                self.delete_before = Some(id.index + 1);
            }
            Job::Close => self.closing = true,
        }
        Ok(chunks)
    }

    fn sync(&mut self) -> io::Result<()> {
        let started = Instant::now();
        self.shared.with_disk(Disk::sync)?;
        metrics::histogram!("allot_raft_log_sync_seconds").record(started.elapsed());
        for waiter in self.waiters.drain(..) {
            match waiter {
                Waiter::Append { flushed, .. } => flushed.io_completed(Ok(())),
                Waiter::Other(flushed) => flushed.send(()).unwrap_or_default(),
            }
        }
        Ok(())
    }
}

impl Drop for Writer {
    /// Closes sled now, even if a reader still has the shared state.
    fn drop(&mut self) {
        self.shared.disk.write().take();
    }
}

//! Implements openraft's log storage traits. Nothing here touches the disk from an async thread.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Arc, mpsc};

use futures_util::{Stream, TryStreamExt, stream};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use tokio::sync::{Semaphore, oneshot};

use super::disk::{Disk, Recovered};
use super::files;
use super::tail::Tail;
use super::writer::{Job, Shared, Writer};
use crate::lifecycle::{Lifecycle, blocking, stopped};
use crate::types::{Entry, LogId, Types, Vote, entry_size};

/// A limited read ends with the entry that brings it to this size, so that it fits in one message.
const READ_BYTES: usize = 1 << 20;
/// Appends wait while this much is not yet flushed, as on a leader whose disk is slower than its followers'.
const UNFLUSHED_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Log {
    shared: Arc<Shared>,
    /// `unflushed` bounds this channel, because openraft sends few other jobs for each append.
    jobs: mpsc::Sender<Job>,
    unflushed: Arc<Semaphore>,
    lifecycle: Lifecycle,
}

impl Log {
    pub(super) fn start(disk: Disk, recovered: Recovered, lifecycle: &Lifecycle) -> io::Result<Self> {
        let shared = Arc::new(Shared::new(disk, Tail::new(recovered)));
        let (jobs, inbox) = mpsc::channel();
        lifecycle.spawn_thread("raft-log", Writer::new(shared.clone(), inbox), Writer::run)?;
        let unflushed = Arc::new(Semaphore::new(UNFLUSHED_BYTES));
        Ok(Self { shared, jobs, unflushed, lifecycle: lifecycle.clone() })
    }

    /// Tells the writer to flush what it has and end.
    pub(super) fn close(&self) {
        self.jobs.send(Job::Close).ok();
    }

    /// The stored vote, and the last entry that is known to be committed.
    pub fn vote_and_commit(&self) -> (Option<Vote>, Option<LogId>) {
        let tail = self.shared.tail.lock();
        (tail.vote, tail.committed)
    }

    pub fn last_id(&self) -> Option<LogId> {
        self.shared.tail.lock().last
    }

    fn submit(&self, job: Job) -> io::Result<()> {
        self.jobs.send(job).map_err(|_| stopped())
    }

    async fn flush(&self, job: impl FnOnce(oneshot::Sender<()>) -> Job) -> io::Result<()> {
        let (flushed, done) = oneshot::channel();
        self.submit(job(flushed))?;
        done.await.map_err(|_| stopped())
    }

    /// The first entries of `range`, up to and including the one that reaches `max_bytes`.
    async fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        {
            let tail = self.shared.tail.lock();
            if tail.on_disk_only(&range).is_empty() {
                return take_bytes(tail.in_memory(&range).cloned().map(Ok), max_bytes);
            }
        }
        let shared = self.shared.clone();
        let read = move |disk: &Disk, shared: &Shared| {
            let tail = shared.tail.lock();
            let older = tail.on_disk_only(&range);
            let newer = take_bytes(tail.in_memory(&range).cloned().map(Ok), max_bytes)?;
            drop(tail);
            let older = (!older.is_empty()).then(|| disk.entries(older)).into_iter().flatten();
            take_bytes(older.chain(newer.into_iter().map(Ok)), max_bytes)
        };
        let entries = blocking(move || shared.with_disk(|disk| read(disk, &shared))).await;
        entries.inspect_err(|error| self.lifecycle.fail(files::failure("read", &self.shared.dir, error)))
    }
}

fn take_bytes(entries: impl Iterator<Item = io::Result<Entry>>, max_bytes: usize) -> io::Result<Vec<Entry>> {
    let mut taken = Vec::new();
    let mut bytes = 0;
    for entry in entries {
        let entry = entry?;
        bytes += entry_size(&entry);
        taken.push(entry);
        if bytes >= max_bytes {
            break;
        }
    }
    Ok(taken)
}

fn half_open(range: impl RangeBounds<u64>) -> Range<u64> {
    let start = match range.start_bound() {
        Bound::Included(&index) => index,
        Bound::Excluded(&index) => index.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&index) => index.saturating_add(1),
        Bound::Excluded(&index) => index,
        Bound::Unbounded => u64::MAX,
    };
    start..end
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.read(half_open(range), usize::MAX).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, READ_BYTES).await
    }

    /// Reads in pieces, because a server that is catching up may have the whole log to apply.
    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let pieces = stream::try_unfold((self.clone(), half_open(range)), |(log, range)| async move {
            let entries = log.read(range.clone(), READ_BYTES).await?;
            let rest = entries.last().map(|last| last.log_id.index + 1..range.end);
            io::Result::Ok(rest.map(|rest| (stream::iter(entries.into_iter().map(Ok)), (log, rest))))
        });
        pieces.try_flatten()
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.shared.tail.lock().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let tail = self.shared.tail.lock();
        Ok(LogState { last_purged_log_id: tail.purged, last_log_id: tail.last })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, &vote: &Vote) -> io::Result<()> {
        self.flush(|flushed| Job::Vote { vote, flushed }).await?;
        self.shared.tail.lock().vote = Some(vote);
        Ok(())
    }

    /// This is not flushed. A crash that loses it only shortens the replay, and the leader supplies the rest.
    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.shared.tail.lock().committed = committed;
        self.submit(Job::Commit(committed))
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.shared.tail.lock().committed)
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let entries: Vec<Entry> = entries.into_iter().collect();
        let bytes = entries.iter().map(entry_size).sum::<usize>().min(UNFLUSHED_BYTES);
        let permit = self.unflushed.clone().acquire_many_owned(bytes as u32).await.map_err(|_| stopped())?;
        let mut tail = self.shared.tail.lock();
        entries.iter().for_each(|entry| tail.append(entry.clone()));
        drop(tail);
        self.submit(Job::Append { entries, flushed, permit })
    }

    async fn truncate_after(&mut self, kept: Option<LogId>) -> io::Result<()> {
        self.flush(|flushed| Job::Truncate { kept, flushed }).await
    }

    /// Hides the entries at once and leaves the deleting to the writer, because openraft's main loop waits
    /// here.
    async fn purge(&mut self, up_to: LogId) -> io::Result<()> {
        self.shared.tail.lock().purge(up_to);
        metrics::gauge!("allot_raft_purged_index").set(up_to.index as f64);
        self.submit(Job::Purge(up_to))
    }
}

//! Puts attempts' logs in the cluster.
//!
//! A small log travels with its attempt's exit. A larger one is uploaded in parts, while the attempt runs and when it
//! ends, and the exit waits for the last part. If the upload fails or stalls, the exit is sent anyway, and the log
//! joins a backlog that is retried until it is empty.
//!
//! The keeper's journal keeps the cleaner away from every attempt that it lists, so a short task needs nothing more.
//! A log that may outlast its entry in the journal gets a marker on disk, for the cleaner and for the next agent.
//!
//! How much has been uploaded is known only in memory. The next agent starts again from each log's first byte.

mod exits;
mod log;
mod pack;
mod queue;
mod transfer;
mod waiting;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};
use std::{fs, io};

use allot_api::{Client, proto};
use allot_model::{AttemptId, NodeId, plural};
use tokio::task::{self, JoinSet};
use tokio::time::{Interval, MissedTickBehavior};

use self::log::{Log, Stage};
use self::pack::{Goal, Outcome, Request};
use self::queue::{Owner, Queue};
use self::transfer::Transfer;
use self::waiting::Waiting;
use super::write::LEAST_ATTACHED_BYTES;
use super::{free_bytes, open_streams};
use crate::config::Config;
use crate::directory::Directory;
use crate::previous_release::old_logs;
use crate::protocol::{KeeperState, ProcessSpec, one_line};

const CONCURRENT_UPLOADS: usize = 4;
const ATTEMPTS_PER_UPLOAD: usize = 1024;
/// Running attempts are checked this many times in each interval, for output that has piled up.
const CHECKS_PER_INTERVAL: u32 = 8;
const SHORTEST_TICK: Duration = Duration::from_millis(10);
const LONGEST_TICK: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
/// How long one upload waits for a server.
const RETRY_FOR: Duration = Duration::from_secs(60);
/// A log that cannot be read this many times is given up.
const MAX_READ_ERRORS: u32 = 5;

pub struct LogUploader {
    directory: Directory,
    client: Client,
    interval: Duration,
    output_limit: u64,
    /// The node's id, while the cluster's version has logs.
    node: Option<NodeId>,
    epoch: Option<u64>,
    drain: Option<u64>,
    /// The attempts that the keeper knows, and those whose logs are not yet in the cluster.
    logs: BTreeMap<AttemptId, Log>,
    /// The attempts whose exits wait for a heartbeat.
    exits: VecDeque<AttemptId>,
    /// The attempts whose exits wait for an upload.
    held: BTreeSet<AttemptId>,
    queue: Queue,
    /// The ended logs that no exit waits for. They get at most one upload at a time.
    backlog: Queue,
    waiting: Waiting,
    /// When the last upload failed, and how long the backlog waits from then.
    backoff: Option<(Instant, Duration)>,
    uploads: JoinSet<anyhow::Result<Vec<Outcome>>>,
    transfers: HashMap<task::Id, Transfer>,
    /// At most one task, which reads the markers.
    loading: JoinSet<io::Result<Vec<AttemptId>>>,
    is_loaded: bool,
    /// The logs whose markers could not be made. While there are any, the cleaner is told not to rely on markers.
    unmarked: Option<Vec<AttemptId>>,
    ticks: Interval,
    checked_at: Instant,
    flushed_at: Instant,
    /// How many logs were given up as unreadable, and the last cause.
    unreadable: Option<(u64, String)>,
}

impl LogUploader {
    pub fn new(directory: Directory, client: Client, config: &Config) -> Self {
        let interval = config.log_interval;
        let mut ticks =
            tokio::time::interval((interval / CHECKS_PER_INTERVAL).clamp(SHORTEST_TICK, LONGEST_TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            directory,
            client: client.retrying_for(RETRY_FOR),
            interval,
            output_limit: config.output_limit,
            node: None,
            epoch: None,
            drain: None,
            logs: BTreeMap::new(),
            exits: VecDeque::new(),
            held: BTreeSet::new(),
            queue: Queue::default(),
            backlog: Queue::default(),
            waiting: Waiting::default(),
            backoff: None,
            uploads: JoinSet::new(),
            transfers: HashMap::new(),
            loading: JoinSet::new(),
            is_loaded: false,
            unmarked: None,
            ticks,
            checked_at: Instant::now(),
            flushed_at: Instant::now(),
            unreadable: None,
        }
    }

    /// Begins a stream. No exit is kept from the last one, since the restore epoch may differ.
    pub fn connected(&mut self, node: NodeId, cluster_version: u32) {
        self.node = (cluster_version >= 2).then_some(node);
        self.drain = None;
        self.exits.clear();
        self.held.clear();
        self.logs.values_mut().for_each(|log| log.exit = None);
        if self.node.is_none() {
            self.is_loaded = false;
            old_logs::expect_more(&self.directory);
        }
        self.load_markers();
    }

    /// Whether the cluster's version has logs.
    pub fn is_enabled(&self) -> bool {
        self.node.is_some()
    }

    /// Takes note of a desired state, before the attempts that it drops are forgotten.
    pub fn follow(&mut self, view: &proto::View) {
        self.drain = view.save_logs;
        if view.base.is_some() && !view.lost {
            return;
        }
        let is_restored = self.epoch.replace(view.epoch).is_some_and(|epoch| epoch != view.epoch);
        let users: HashMap<_, _> = view.groups.iter().map(|group| (group.job, &group.user)).collect();
        for log in self.logs.values_mut() {
            // Only a delta for a node that is not lost drops an attempt because its exit has been committed.
            if log.stage == Stage::Inline || (is_restored && log.stage == Stage::Done) {
                log.stage = Stage::Open;
            }
            if is_restored {
                log.saved = [0; 2];
            }
            if let Some(user) = users.get(&log.id.task.job.0) {
                log.owner = Owner::User(user.to_string());
            }
        }
    }

    pub fn sync_with_keeper(&mut self, state: &KeeperState) {
        let known: BTreeSet<_> = state.attempts.iter().map(|(id, _)| *id).collect();
        // The keeper never read the others' starts, so they have printed nothing.
        let unstarted = self.logs.values().filter(|log| !known.contains(&log.id) && !log.is_forgotten);
        Vec::from_iter(unstarted.map(|log| log.id)).into_iter().for_each(|id| self.remove(id));
        for id in known {
            self.logs.entry(id).or_insert_with(|| Log::new(id));
        }
    }

    /// Takes note of an attempt, and lowers its output limit if its user's logs are piling up on this node.
    pub fn starting(&mut self, id: AttemptId, user: &str, spec: &mut ProcessSpec) {
        self.logs.entry(id).or_insert_with(|| Log::new(id)).owner = Owner::User(user.to_owned());
        let limit = self.waiting.limit_for(user, || free_bytes(&self.directory.tasks()));
        let least = if spec.attached { LEAST_ATTACHED_BYTES } else { 0 };
        spec.output_limit = spec.output_limit.min(limit.max(least));
    }

    /// Must be called before the keeper is told to forget an attempt, which lets the cleaner remove its directory.
    pub fn forget(&mut self, id: AttemptId) {
        self.held.remove(&id);
        let log = self.logs.entry(id).or_insert_with(|| Log::new(id));
        log.is_forgotten = true;
        log.exit = None;
        if self.node.is_none() {
            // Every log is marked when the cluster's version rises.
            self.logs.remove(&id);
        } else if matches!(log.stage, Stage::Inline | Stage::Done) {
            self.finish(id);
        } else {
            log.stage = Stage::Ended;
            log.enqueue(&mut self.queue);
            self.mark(id);
        }
    }

    /// Returns the answer to a drain, once every log is in the cluster.
    pub fn saved_for_drain(&self) -> Option<proto::LogsSaved> {
        let drain = self.drain.filter(|_| self.is_enabled() && self.is_loaded && self.logs.is_empty())?;
        let unsaved = self.unreadable.as_ref().map(|(count, cause)| {
            one_line(&format!("the output of {} cannot be read: {cause}", plural(*count, "attempt")))
        });
        Some(proto::LogsSaved { drain, unsaved })
    }

    /// Starts the uploads that are due, as far as there is room.
    pub fn start_uploads(&mut self) {
        let Some(node) = self.node else { return };
        while self.transfers.len() < CONCURRENT_UPLOADS {
            let is_backlog = !self.backlog.is_empty()
                && self.backoff.is_none_or(|(since, wait)| since.elapsed() >= wait)
                && !self.transfers.values().any(|transfer| transfer.is_backlog);
            let queue = if is_backlog { &mut self.backlog } else { &mut self.queue };
            if queue.is_empty() {
                return;
            }
            let request = |id: AttemptId| {
                let log = self.logs.get_mut(&id)?;
                log.is_busy = matches!(log.stage, Stage::Open | Stage::Ended);
                let goal = if log.stage == Stage::Ended { Goal::End } else { log.goal };
                // This leaves room to note that an interval has passed during the upload.
                log.goal = Goal::IfPiledUp;
                log.is_busy.then_some(Request { id, saved: log.saved, goal })
            };
            let requests: Vec<_> = queue.take(ATTEMPTS_PER_UPLOAD).into_iter().filter_map(request).collect();
            if !requests.is_empty() {
                let transfer = Transfer::new(requests, is_backlog);
                let run = transfer.clone().run(
                    self.directory.clone(),
                    self.client.clone(),
                    node,
                    self.output_limit,
                );
                self.transfers.insert(self.uploads.spawn(run).id(), transfer);
            }
        }
    }

    /// Waits for the next thing to happen, and deals with it. It is safe to cancel.
    pub async fn advance(&mut self) {
        tokio::select! {
            Some(joined) = self.uploads.join_next_with_id() => {
                let (id, outcomes) = joined.unwrap_or_else(|error| (error.id(), Err(error.into())));
                if let Some(transfer) = self.transfers.remove(&id) {
                    self.uploaded(&transfer, outcomes);
                }
            }
            Some(joined) = self.loading.join_next() => match joined.unwrap_or_else(|error| Err(error.into())) {
                Ok(marked) => self.adopt(marked),
                Err(error) => tracing::warn!("cannot list the logs that are not yet in the cluster: {error}"),
            },
            _ = self.ticks.tick(), if self.node.is_some() => self.tick(),
            else => std::future::pending().await,
        }
    }

    fn load_markers(&mut self) {
        if self.is_enabled() && !self.is_loaded && self.loading.is_empty() {
            let directory = self.directory.clone();
            self.loading.spawn_blocking(move || match old_logs::mark_once(&directory)? {
                Some(all) => Ok(all),
                None => Ok(directory.attempts_with_unsaved_logs()?.collect()),
            });
        }
    }

    /// Takes over the logs that earlier agents left.
    fn adopt(&mut self, marked: Vec<AttemptId>) {
        self.is_loaded = self.is_enabled();
        for id in marked {
            let ended = || Log { stage: Stage::Ended, is_forgotten: true, has_waited: true, ..Log::new(id) };
            let log = self.logs.entry(id).or_insert_with(ended);
            log.is_marked = true;
            if log.stage == Stage::Ended {
                log.enqueue(&mut self.backlog);
            }
        }
    }

    fn tick(&mut self) {
        let stalled: Vec<_> = self.transfers.values().filter(|transfer| transfer.is_stalled()).collect();
        let stuck: Vec<_> = if stalled.len() == CONCURRENT_UPLOADS {
            self.held.iter().copied().collect()
        } else {
            stalled.iter().flat_map(|transfer| transfer.requests.iter()).map(|request| request.id).collect()
        };
        stuck.into_iter().for_each(|id| self.release(id));

        if self.checked_at.elapsed() < self.interval / CHECKS_PER_INTERVAL {
            return;
        }
        self.checked_at = Instant::now();
        self.load_markers();
        self.retry_markers();
        let is_flush_due = self.flushed_at.elapsed() >= self.interval;
        if is_flush_due {
            self.flushed_at = self.checked_at;
        }
        for log in self.logs.values_mut().filter(|log| log.stage == Stage::Open) {
            // An attempt that ends before its second check costs nothing here.
            if std::mem::take(&mut log.is_new) {
                continue;
            }
            if is_flush_due {
                log.goal = Goal::Written;
            }
            log.enqueue(&mut self.queue);
        }
    }

    fn uploaded(&mut self, transfer: &Transfer, outcomes: anyhow::Result<Vec<Outcome>>) {
        let outcomes = match outcomes {
            Ok(outcomes) => outcomes,
            Err(error) => {
                if self.backoff.is_none() {
                    tracing::warn!("logs wait on this node, since they cannot be stored yet: {error:#}");
                }
                self.back_off();
                // In reverse, so that a large log for which there is no space does not always go first.
                transfer.requests.iter().rev().for_each(|request| self.retry_later(request));
                return;
            }
        };
        if transfer.is_backlog && outcomes.iter().any(|outcome| matches!(outcome, Outcome::Packed(..))) {
            self.backoff = None;
        }
        // In reverse, so that those for which there was no room keep their order at the front.
        for (request, outcome) in transfer.requests.iter().zip(outcomes).rev() {
            let Some(log) = self.logs.get_mut(&request.id) else { continue };
            let queue = if transfer.is_backlog { &mut self.backlog } else { &mut self.queue };
            match outcome {
                // A restore has undone earlier uploads.
                Outcome::Packed(..) if log.saved != request.saved => queue.of(&log.owner).push_back(log.id),
                Outcome::Packed(_, None) if request.goal == Goal::End => self.finish(request.id),
                Outcome::Packed(saved, next) => {
                    log.saved = saved;
                    log.is_busy = false;
                    log.keep_goal(next.unwrap_or(Goal::IfPiledUp));
                    if next.is_some() || log.stage == Stage::Ended {
                        log.enqueue(queue);
                    }
                }
                Outcome::NoRoom => {
                    log.keep_goal(request.goal);
                    queue.of(&log.owner).push_front(log.id);
                }
                Outcome::Unreadable(cause) => {
                    log.read_errors += u32::from(request.goal == Goal::End);
                    if log.read_errors < MAX_READ_ERRORS {
                        self.back_off();
                        self.retry_later(request);
                        continue;
                    }
                    tracing::warn!(attempt = %request.id, "its log cannot be read, and is not saved: {cause}");
                    self.unreadable = Some((self.unreadable.take().map_or(0, |(count, _)| count) + 1, cause));
                    self.finish(request.id);
                }
            }
        }
    }

    /// Makes the backlog wait longer. Failures during a wait do not prolong it, or new exits could starve the backlog.
    fn back_off(&mut self) {
        let wait = match self.backoff {
            None => FIRST_BACKOFF,
            Some((since, wait)) if since.elapsed() >= wait => (wait * 2).min(LONGEST_BACKOFF),
            Some(_) => return,
        };
        self.backoff = Some((Instant::now(), wait));
    }

    /// An open log is tried again at the next check.
    fn retry_later(&mut self, request: &Request) {
        let Some(log) = self.logs.get_mut(&request.id) else { return };
        log.is_busy = false;
        log.keep_goal(request.goal);
        if log.stage == Stage::Ended {
            log.enqueue(&mut self.backlog);
            self.release(request.id);
        }
    }

    /// Records that nothing is left to upload.
    fn finish(&mut self, id: AttemptId) {
        let Some(log) = self.logs.get_mut(&id) else { return };
        log.stage = Stage::Done;
        log.is_busy = false;
        if log.is_forgotten { self.remove(id) } else { self.release(id) }
    }

    /// Records that an ended log waits on this node.
    fn mark(&mut self, id: AttemptId) {
        let Some(log) = self.logs.get_mut(&id).filter(|log| !log.is_marked) else { return };
        log.is_marked = true;
        if let Err(error) = self.directory.mark_log_unsaved(id) {
            tracing::warn!(attempt = %id, "cannot record that its log is not yet in the cluster: {error}");
            old_logs::expect_more(&self.directory);
            self.unmarked.get_or_insert_default().push(id);
        }
        if let Owner::User(user) = &log.owner
            && let Ok((stdout, stderr)) = open_streams(&self.directory.attempt(id))
        {
            self.waiting.add(id, user, stdout.bytes_on_disk() + stderr.bytes_on_disk());
        }
    }

    fn retry_markers(&mut self) {
        let Some(unmarked) = &mut self.unmarked else { return };
        unmarked.retain(|id| self.logs.contains_key(id) && self.directory.mark_log_unsaved(*id).is_err());
        if unmarked.is_empty() && self.is_loaded && old_logs::declare_marked(&self.directory).is_ok() {
            self.unmarked = None;
        }
    }

    fn remove(&mut self, id: AttemptId) {
        self.held.remove(&id);
        if self.logs.remove(&id).is_some_and(|log| log.is_marked) {
            self.waiting.remove(id);
            // A marker that stays only makes the next agent upload the log again.
            let _ = fs::remove_file(self.directory.unsaved_logs().join(id.to_string()));
        }
    }
}

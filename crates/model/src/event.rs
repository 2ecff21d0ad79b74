//! Events: what happened when a log entry was applied.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    AttemptId, Digest, End, Identity, JobChange, JobId, Name, Preempted, Progress, QueuePath, Resource,
    Timestamp, TokenId, format_duration, plural, round_amount,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    JobSubmitted {
        job: JobId,
        user: Name,
        by: Name,
        queue: QueuePath,
        tasks: u64,
    },
    JobCancelled {
        job: JobId,
        by: Name,
    },
    JobFinished {
        job: JobId,
        state: Progress,
    },
    JobChanged {
        job: JobId,
        by: Name,
        change: Arc<JobChange>,
        tasks: u32,
    },
    /// It had given up on `after`, which is retried.
    JobRevived {
        job: JobId,
        after: JobId,
    },
    JobGaveUp {
        job: JobId,
        failures: u32,
    },
    ScheduleSet {
        name: Name,
        by: Name,
    },
    ScheduleRemoved {
        name: Name,
        by: Name,
    },
    FiringSkipped {
        name: Name,
        at: Timestamp,
        cause: String,
    },
    TaskStarted {
        attempt: AttemptId,
        group: Name,
        node: Name,
    },
    TaskEnded {
        attempt: AttemptId,
        group: Name,
        node: Name,
        end: End,
        runs_again: bool,
    },
    TaskPreempted(Arc<Preempted>),
    NodeJoined {
        node: Name,
    },
    NodeLost {
        node: Name,
    },
    NodeReturned {
        node: Name,
    },
    NodeFaulty {
        node: Name,
        cause: Name,
    },
    NodeRecovered {
        node: Name,
    },
    AdapterAttached {
        adapter: Name,
    },
    AdapterGone {
        adapter: Name,
    },
    NodeDraining {
        node: Name,
        by: Name,
        deadline: Option<Duration>,
        reason: Option<Name>,
    },
    NodeDrained {
        node: Name,
        unsaved: Option<Name>,
    },
    NodeResumed {
        node: Name,
        by: Name,
    },
    NodeRemoved {
        node: Name,
        by: Name,
    },
    NodesOrdered {
        pool: Name,
        nodes: Vec<Name>,
    },
    /// Nodes that were ordered are given up.
    PoolBacksOff {
        pool: Name,
        cause: Name,
        pause: Duration,
    },
    /// It is not what the pool's `node` promised.
    NodeDiffers {
        node: Name,
        pool: Name,
    },
    BlobEvicted {
        digest: Digest,
        size: u64,
    },
    QueuesApplied {
        by: Name,
    },
    QueueCreated {
        queue: QueuePath,
    },
    QueueDrained {
        queue: QueuePath,
    },
    /// It was made on the fly, and has long been empty.
    QueueRemoved {
        queue: QueuePath,
    },
    TokenCreated {
        token: TokenId,
        holder: Identity,
        by: Name,
    },
    TokenRevoked {
        token: TokenId,
        user: Name,
        by: Name,
    },
    LeaderElected {
        leader: Name,
    },
    VersionRaised {
        version: u32,
    },
    Restored {
        by: Name,
        taken_at: Timestamp,
    },
    Recovered,
    Administered {
        act: Act,
        by: Name,
    },
}

/// What an admin did that the state does not otherwise show. It is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Act {
    Founded,
    AddedServer(Name),
    RemovedServer(Name),
    MovedLeadership(Name),
    TookBackup,
    RemovedBlob(Digest),
}

/// A position in the stream of events, which is the same on every server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct Cursor {
    pub epoch: u64,
    /// The index of the log entry.
    pub index: u64,
    /// The position of the event within that entry.
    pub ordinal: u32,
}

/// `EPOCH.INDEX.ORDINAL`.
impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.epoch, self.index, self.ordinal)
    }
}

impl std::str::FromStr for Cursor {
    type Err = crate::Invalid;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let cursor = || {
            let mut parts = text.splitn(3, '.');
            Some(Self {
                epoch: parts.next()?.parse().ok()?,
                index: parts.next()?.parse().ok()?,
                ordinal: parts.next()?.parse().ok()?,
            })
        };
        cursor()
            .ok_or_else(|| crate::Invalid("a cursor is three numbers with dots between, as in 0.12.3".into()))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct EventView {
    pub cursor: Cursor,
    pub time: Timestamp,
    /// The kind of event, such as `job_submitted` or `node_lost`.
    pub kind: String,
    pub job: Option<JobId>,
    pub group: Option<Name>,
    pub index: Option<u32>,
    pub attempt: Option<u32>,
    pub node: Option<Name>,
    /// Why an attempt ended. The values are those of a task's `reason`.
    pub reason: Option<String>,
    pub exit_code: Option<u8>,
    /// The user who caused the event.
    pub by: Option<Name>,
    pub message: String,
}

impl Event {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::JobSubmitted { .. } => "job_submitted",
            Self::JobCancelled { .. } => "job_cancelled",
            Self::JobFinished { .. } => "job_finished",
            Self::JobChanged { change, .. } => change.kind(),
            Self::JobRevived { .. } => "job_revived",
            Self::JobGaveUp { .. } => "job_gave_up",
            Self::ScheduleSet { .. } => "schedule_set",
            Self::ScheduleRemoved { .. } => "schedule_removed",
            Self::FiringSkipped { .. } => "firing_skipped",
            Self::TaskStarted { .. } => "task_started",
            Self::TaskEnded { .. } => "task_ended",
            Self::TaskPreempted(record) if record.observed => "preemption_observed",
            Self::TaskPreempted(_) => "task_preempted",
            Self::NodeJoined { .. } => "node_joined",
            Self::NodeLost { .. } => "node_lost",
            Self::NodeReturned { .. } => "node_returned",
            Self::NodeFaulty { .. } => "node_faulty",
            Self::NodeRecovered { .. } => "node_recovered",
            Self::AdapterAttached { .. } => "adapter_attached",
            Self::AdapterGone { .. } => "adapter_gone",
            Self::NodeDraining { .. } => "node_draining",
            Self::NodeDrained { .. } => "node_drained",
            Self::NodeResumed { .. } => "node_resumed",
            Self::NodeRemoved { .. } => "node_removed",
            Self::NodesOrdered { .. } => "nodes_ordered",
            Self::PoolBacksOff { .. } => "pool_backs_off",
            Self::NodeDiffers { .. } => "node_differs",
            Self::BlobEvicted { .. } => "blob_evicted",
            Self::QueuesApplied { .. } => "queues_applied",
            Self::QueueCreated { .. } => "queue_created",
            Self::QueueDrained { .. } => "queue_drained",
            Self::QueueRemoved { .. } => "queue_removed",
            Self::TokenCreated { .. } => "token_created",
            Self::TokenRevoked { .. } => "token_revoked",
            Self::LeaderElected { .. } => "leader_elected",
            Self::VersionRaised { .. } => "version_raised",
            Self::Restored { .. } => "cluster_restored",
            Self::Recovered => "cluster_recovered",
            Self::Administered { act, .. } => match act {
                Act::Founded => "cluster_founded",
                Act::AddedServer(_) => "server_added",
                Act::RemovedServer(_) => "server_removed",
                Act::MovedLeadership(_) => "leadership_transferred",
                Act::TookBackup => "backup_taken",
                Act::RemovedBlob(_) => "blob_removed",
            },
        }
    }

    pub fn job(&self) -> Option<JobId> {
        match self {
            Self::JobSubmitted { job, .. }
            | Self::JobCancelled { job, .. }
            | Self::JobChanged { job, .. }
            | Self::JobRevived { job, .. }
            | Self::JobGaveUp { job, .. }
            | Self::JobFinished { job, .. } => Some(*job),
            Self::TaskStarted { attempt, .. } | Self::TaskEnded { attempt, .. } => Some(attempt.task.job),
            Self::TaskPreempted(record) => Some(record.job),
            _ => None,
        }
    }

    fn author(&self) -> Option<&Name> {
        match self {
            Self::JobSubmitted { by, .. }
            | Self::JobCancelled { by, .. }
            | Self::JobChanged { by, .. }
            | Self::ScheduleSet { by, .. }
            | Self::ScheduleRemoved { by, .. }
            | Self::NodeDraining { by, .. }
            | Self::NodeResumed { by, .. }
            | Self::NodeRemoved { by, .. }
            | Self::QueuesApplied { by }
            | Self::TokenCreated { by, .. }
            | Self::TokenRevoked { by, .. }
            | Self::Restored { by, .. }
            | Self::Administered { by, .. } => Some(by),
            _ => None,
        }
    }

    pub fn view(&self, cursor: Cursor, time: Timestamp) -> EventView {
        let kind = self.kind().to_owned();
        let message = self.to_string();
        let end = match self {
            Self::TaskEnded { end, .. } => Some(*end),
            _ => None,
        };
        let view = EventView {
            reason: end.map(|end| end.reason().into()),
            exit_code: end.and_then(End::exit_code),
            cursor,
            time,
            kind,
            job: self.job(),
            by: self.author().cloned(),
            message,
            ..EventView::default()
        };
        match self {
            Self::TaskStarted { attempt, group, node } | Self::TaskEnded { attempt, group, node, .. } => {
                EventView {
                    group: Some(group.clone()),
                    index: Some(attempt.task.index),
                    attempt: Some(attempt.number),
                    node: Some(node.clone()),
                    ..view
                }
            }
            Self::TaskPreempted(record) => EventView {
                group: Some(record.group.clone()),
                index: Some(record.index),
                attempt: Some(record.attempt),
                node: Some(record.node.clone()),
                ..view
            },
            Self::NodeJoined { node }
            | Self::NodeLost { node }
            | Self::NodeReturned { node }
            | Self::NodeFaulty { node, .. }
            | Self::NodeDraining { node, .. }
            | Self::NodeDrained { node, .. }
            | Self::NodeResumed { node, .. }
            | Self::NodeRemoved { node, .. }
            | Self::NodeDiffers { node, .. }
            | Self::NodeRecovered { node } => EventView { node: Some(node.clone()), ..view },
            _ => view,
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let task = |attempt: &AttemptId, group| {
            format!("job {} task {group}.{} attempt {}", attempt.task.job, attempt.task.index, attempt.number)
        };
        match self {
            Self::JobSubmitted { job, user, by, queue, tasks } => {
                let proxy = if by == user { String::new() } else { format!(" for {user}") };
                write!(f, "{by} submitted job {job}{proxy} to {queue}: {}", plural(*tasks, "task"))
            }
            Self::JobCancelled { job, by } => write!(f, "{by} cancelled job {job}"),
            Self::JobFinished { job, state } => write!(f, "job {job} finished: {state}"),
            Self::TaskStarted { attempt, group, node } => {
                write!(f, "{} started on {node}", task(attempt, group))
            }
            Self::TaskEnded { attempt, group, node, end, runs_again } => {
                let again = if *runs_again { "; it will run again" } else { "" };
                write!(f, "{} ended on {node}: {end}{again}", task(attempt, group))
            }
            Self::TaskPreempted(record) => record.fmt(f),
            Self::NodeJoined { node } => write!(f, "node {node} joined"),
            Self::NodeLost { node } => write!(f, "node {node} fell silent and is lost"),
            Self::NodeReturned { node } => write!(f, "node {node} is back"),
            Self::NodeFaulty { node, cause } => write!(f, "node {node} is faulty and takes no work: {cause}"),
            Self::NodeRecovered { node } => write!(f, "node {node} can start tasks again"),
            Self::AdapterAttached { adapter } => write!(f, "adapter {adapter} has attached"),
            Self::AdapterGone { adapter } => {
                write!(f, "adapter {adapter} has gone: its tasks run on, and its nodes take no others")
            }
            Self::NodeDraining { node, by, deadline, reason } => {
                write!(f, "{by} is draining node {node}")?;
                deadline
                    .iter()
                    .try_for_each(|left| write!(f, ", with a deadline in {}", format_duration(*left)))?;
                reason.iter().try_for_each(|reason| write!(f, ": {reason}"))
            }
            Self::JobChanged { job, by, change, tasks } => {
                write!(f, "{by} {}", change.describe(*job, *tasks))
            }
            Self::JobRevived { job, after } => write!(f, "job {job} waits again, since job {after} does"),
            Self::JobGaveUp { job, failures } => {
                write!(f, "job {job} stops after {}", plural(*failures, "failure"))
            }
            Self::ScheduleSet { name, by } => write!(f, "{by} set schedule {name}"),
            Self::ScheduleRemoved { name, by } => write!(f, "{by} removed schedule {name}"),
            Self::FiringSkipped { name, at, cause } => {
                write!(f, "schedule {name} made no job for {at}: {cause}")
            }
            Self::NodeDrained { node, unsaved: None } => write!(f, "node {node} is drained"),
            Self::NodeDrained { node, unsaved: Some(cause) } => {
                write!(f, "node {node} is drained, but {cause}")
            }
            Self::NodeResumed { node, by } => write!(f, "{by} resumed node {node}"),
            Self::NodeRemoved { node, by } => write!(f, "{by} removed node {node}"),
            Self::NodesOrdered { pool, nodes } => match &nodes[..] {
                [first, .., last] => {
                    write!(f, "pool {pool} grows by {} nodes, {first} to {last}", nodes.len())
                }
                _ => write!(f, "pool {pool} grows by node {}", nodes.concat()),
            },
            Self::PoolBacksOff { pool, cause, pause } => {
                write!(f, "pool {pool} could not grow, and waits {}: {cause}", format_duration(*pause))
            }
            Self::NodeDiffers { node, pool } => {
                write!(f, "node {node} is not what the `node` of pool {pool} says; see `allot nodes`")
            }
            Self::BlobEvicted { digest, size } => {
                write!(f, "blob {digest} of {} is evicted", round_amount(&Resource::Memory, *size))
            }
            Self::QueuesApplied { by } => write!(f, "{by} applied a queue file"),
            Self::QueueCreated { queue } => write!(f, "queue {queue} is made by a placement rule"),
            Self::QueueRemoved { queue } => write!(f, "queue {queue} has long been empty and is removed"),
            Self::QueueDrained { queue } => write!(f, "queue {queue} has drained and is removed"),
            Self::TokenCreated { token, holder: Identity { user, groups, role }, by } => {
                let groups =
                    if groups.is_empty() { String::new() } else { format!(", in {}", groups.join(", ")) };
                write!(f, "{by} created token {token} for {} {user}{groups}", role.as_str())
            }
            Self::TokenRevoked { token, user, by } => write!(f, "{by} revoked token {token} of {user}"),
            Self::LeaderElected { leader } => write!(f, "server {leader} leads"),
            Self::VersionRaised { version } => write!(f, "the cluster version is now {version}"),
            Self::Restored { by, taken_at } => write!(f, "{by} restored a backup of {taken_at}"),
            Self::Recovered => write!(f, "the cluster was recovered from one server's log"),
            Self::Administered { act, by } => match act {
                Act::Founded => write!(f, "{by} founded the cluster"),
                Act::AddedServer(name) => write!(f, "{by} added server {name}"),
                Act::RemovedServer(name) => write!(f, "{by} removed server {name}"),
                Act::MovedLeadership(name) => write!(f, "{by} handed the leadership to server {name}"),
                Act::TookBackup => write!(f, "{by} took a backup"),
                Act::RemovedBlob(digest) => write!(f, "{by} removed blob {digest}"),
            },
        }
    }
}

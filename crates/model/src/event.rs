//! Events: what happened when a log entry was applied.

use std::sync::Arc;
use std::time::Duration;

use derive_more::Display;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::text::clause;
use crate::{
    AttemptId, Digest, End, Identity, JobAccess, JobChange, JobId, Name, Preempted, Progress, QueuePath,
    Resource, Timestamp, TokenId, format_duration, plural, round_amount,
};

/// An event's `kind` in JSON is its variant's name in snake case, unless `strum` gives another. The names of the
/// variants are therefore public.
#[derive(Clone, Debug, PartialEq, Eq, Display, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Event {
    #[display(
        "{by} submitted job {job}{} to {queue}: {}",
        clause(" for ", (by != user).then_some(user)),
        plural(*tasks, "task")
    )]
    JobSubmitted { job: JobId, user: Name, by: Name, queue: QueuePath, tasks: u64 },
    #[display("{by} cancelled job {job}")]
    JobCancelled { job: JobId, by: Name },
    #[display("job {job} finished: {state}")]
    JobFinished { job: JobId, state: Progress },
    #[display("{by} {}", change.describe(*job, *tasks))]
    JobChanged { job: JobId, by: Name, change: Arc<JobChange>, tasks: u32 },
    #[display("{by} {}", access.describe(*job))]
    JobAccessed { job: JobId, by: Name, access: JobAccess },
    /// The job depends on `after`, which is being retried. It had given up on that job, or used its results.
    #[display("job {job} waits again, since job {after} does")]
    JobRevived { job: JobId, after: JobId },
    #[display("job {job} stops after {}", plural(*failures, "failure"))]
    JobGaveUp { job: JobId, failures: u32 },
    #[display("{by} set schedule {name}")]
    ScheduleSet { name: Name, by: Name },
    #[display("{by} removed schedule {name}")]
    ScheduleRemoved { name: Name, by: Name },
    #[display("{by} set secret {name}")]
    SecretSet { name: Name, by: Name },
    #[display("{by} removed secret {name}{}", clause(" of ", (by != user).then_some(user)))]
    SecretRemoved { name: Name, user: Name, by: Name },
    #[display("schedule {name} made no job for {at}: {cause}")]
    FiringSkipped { name: Name, at: Timestamp, cause: String },
    #[display("{} started on {node}", attempt_name(attempt, group))]
    TaskStarted { attempt: AttemptId, group: Name, node: Name },
    #[display(
        "{} ended on {node}: {end}{}",
        attempt_name(attempt, group),
        if *runs_again { "; it will run again" } else { "" }
    )]
    TaskEnded { attempt: AttemptId, group: Name, node: Name, end: End, runs_again: bool },
    #[display("{_0}")]
    TaskPreempted(Arc<Preempted>),
    #[display("node {node} joined")]
    NodeJoined { node: Name },
    #[display("node {node} fell silent and is lost")]
    NodeLost { node: Name },
    #[display("node {node} is back")]
    NodeReturned { node: Name },
    #[display("node {node} is faulty and takes no work: {cause}")]
    NodeFaulty { node: Name, cause: Name },
    #[display("node {node} can start tasks again")]
    NodeRecovered { node: Name },
    #[display("adapter {adapter} has attached")]
    AdapterAttached { adapter: Name },
    #[display("adapter {adapter} has gone: its tasks run on, and its nodes take no others")]
    AdapterGone { adapter: Name },
    #[display(
        "{by} is draining node {node}{}{}",
        clause(", with a deadline in ", deadline.map(format_duration)),
        clause(": ", reason.as_ref())
    )]
    NodeDraining { node: Name, by: Name, deadline: Option<Duration>, reason: Option<Name> },
    #[display("node {node} is drained{}", clause(", but ", unsaved.as_ref()))]
    NodeDrained { node: Name, unsaved: Option<Name> },
    #[display("{by} resumed node {node}")]
    NodeResumed { node: Name, by: Name },
    #[display("{by} removed node {node}")]
    NodeRemoved { node: Name, by: Name },
    #[display("pool {pool} grows by {}", node_range(nodes))]
    NodesOrdered { pool: Name, nodes: Vec<Name> },
    /// The nodes that were requested from the provider are abandoned.
    #[display("pool {pool} could not grow, and waits {}: {cause}", format_duration(*pause))]
    PoolBacksOff { pool: Name, cause: Name, pause: Duration },
    #[display("node {node} is not what the `node` of pool {pool} says; see `allot nodes`")]
    NodeDiffers { node: Name, pool: Name },
    #[display("blob {digest} of {} is evicted", round_amount(&Resource::Memory, *size))]
    BlobEvicted { digest: Digest, size: u64 },
    #[display("{by} applied a queue file")]
    QueuesApplied { by: Name },
    #[display("queue {queue} is made by a placement rule")]
    QueueCreated { queue: QueuePath },
    #[display("queue {queue} has drained and is removed")]
    QueueDrained { queue: QueuePath },
    /// Only a queue that a placement rule created is removed in this way.
    #[display("queue {queue} has long been empty and is removed")]
    QueueRemoved { queue: QueuePath },
    #[display("{by} created token {token} for {}", holder_name(holder))]
    TokenCreated { token: TokenId, holder: Identity, by: Name },
    #[display("{by} revoked token {token} of {user}")]
    TokenRevoked { token: TokenId, user: Name, by: Name },
    #[display("{by} added user {user}{}", clause(", in ", group_list(groups)))]
    UserAdded { user: Name, groups: Vec<Name>, by: Name },
    #[display("{by} put user {user} in {}", group_list(groups).unwrap_or_else(|| "no group".into()))]
    UserUpdated { user: Name, groups: Vec<Name>, by: Name },
    #[display("{by} removed user {user}, who has {}", plural(*live_jobs, "live job"))]
    UserRemoved { user: Name, live_jobs: u64, by: Name },
    /// `node` is the login node, or None for the OpenID provider.
    #[display("{by} signed in{}, with token {token}", clause(" on ", node.as_ref()))]
    UserSignedIn { token: TokenId, groups: Vec<Name>, node: Option<Name>, by: Name },
    #[display("server {leader} leads")]
    LeaderElected { leader: Name },
    #[display("the cluster version is now {version}")]
    VersionRaised { version: u32 },
    #[display("{by} restored a backup of {taken_at}")]
    #[strum(serialize = "cluster_restored")]
    Restored { by: Name, taken_at: Timestamp },
    #[display("the cluster was recovered from one server's log")]
    #[strum(serialize = "cluster_recovered")]
    Recovered,
    #[display("{by} {act}")]
    Administered { act: AdminAction, by: Name },
}

/// An action of an admin that leaves no other trace in the state. This type is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr)]
pub enum AdminAction {
    #[display("founded the cluster")]
    #[strum(serialize = "cluster_founded")]
    Bootstrapped,
    #[display("added server {_0}")]
    #[strum(serialize = "server_added")]
    AddedServer(Name),
    #[display("removed server {_0}")]
    #[strum(serialize = "server_removed")]
    RemovedServer(Name),
    #[display("handed the leadership to server {_0}")]
    #[strum(serialize = "leadership_transferred")]
    TransferredLeadership(Name),
    #[display("took a backup")]
    #[strum(serialize = "backup_taken")]
    TookBackup,
    #[display("removed blob {_0}")]
    #[strum(serialize = "blob_removed")]
    RemovedBlob(Digest),
    #[display("let a first sign-in at the OpenID provider become user {_0}")]
    #[strum(serialize = "user_link_allowed")]
    #[serde(serialize_with = "crate::format::Since::<2>::variant")]
    AllowedLink(Name),
}

fn attempt_name(AttemptId { task, number }: &AttemptId, group: &str) -> String {
    format!("job {} task {group}.{} attempt {number}", task.job, task.index)
}

fn node_range(nodes: &[Name]) -> String {
    match nodes {
        [first, .., last] => format!("{} nodes, {first} to {last}", nodes.len()),
        _ => format!("node {}", nodes.concat()),
    }
}

fn holder_name(Identity { user, groups, role }: &Identity) -> String {
    format!("{} {user}{}", role.as_str(), clause(", in ", group_list(groups)))
}

fn group_list(groups: &[Name]) -> Option<String> {
    (!groups.is_empty()).then(|| groups.join(", "))
}

/// A position in the stream of events, which is the same on every server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema, Display)]
#[display("{epoch}.{index}.{ordinal}")]
pub struct Cursor {
    pub epoch: u64,
    /// The index of the log entry.
    pub index: u64,
    /// The position of the event within that entry.
    pub ordinal: u32,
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
            Self::JobChanged { change, .. } => change.kind(),
            Self::JobAccessed { access, .. } => access.kind(),
            Self::TaskPreempted(record) if record.observed => "preemption_observed",
            Self::Administered { act, .. } => act.into(),
            other => other.into(),
        }
    }

    pub fn job(&self) -> Option<JobId> {
        match self {
            Self::JobSubmitted { job, .. }
            | Self::JobCancelled { job, .. }
            | Self::JobChanged { job, .. }
            | Self::JobAccessed { job, .. }
            | Self::JobRevived { job, .. }
            | Self::JobGaveUp { job, .. }
            | Self::JobFinished { job, .. } => Some(*job),
            Self::TaskStarted { attempt, .. } | Self::TaskEnded { attempt, .. } => Some(attempt.task.job),
            Self::TaskPreempted(record) => Some(record.job),
            _ => None,
        }
    }

    /// The user who caused the event.
    pub fn author(&self) -> Option<&Name> {
        match self {
            Self::JobSubmitted { by, .. }
            | Self::JobCancelled { by, .. }
            | Self::JobChanged { by, .. }
            | Self::JobAccessed { by, .. }
            | Self::ScheduleSet { by, .. }
            | Self::ScheduleRemoved { by, .. }
            | Self::SecretSet { by, .. }
            | Self::SecretRemoved { by, .. }
            | Self::NodeDraining { by, .. }
            | Self::NodeResumed { by, .. }
            | Self::NodeRemoved { by, .. }
            | Self::QueuesApplied { by }
            | Self::TokenCreated { by, .. }
            | Self::TokenRevoked { by, .. }
            | Self::UserAdded { by, .. }
            | Self::UserUpdated { by, .. }
            | Self::UserRemoved { by, .. }
            | Self::UserSignedIn { by, .. }
            | Self::Restored { by, .. }
            | Self::Administered { by, .. } => Some(by),
            _ => None,
        }
    }

    fn node(&self) -> Option<&Name> {
        match self {
            Self::TaskStarted { node, .. }
            | Self::TaskEnded { node, .. }
            | Self::NodeJoined { node }
            | Self::NodeLost { node }
            | Self::NodeReturned { node }
            | Self::NodeFaulty { node, .. }
            | Self::NodeDraining { node, .. }
            | Self::NodeDrained { node, .. }
            | Self::NodeResumed { node, .. }
            | Self::NodeRemoved { node, .. }
            | Self::NodeDiffers { node, .. }
            | Self::NodeRecovered { node } => Some(node),
            Self::TaskPreempted(record) => Some(&record.node),
            _ => None,
        }
    }

    pub fn view(&self, cursor: Cursor, time: Timestamp) -> EventView {
        let end = if let Self::TaskEnded { end, .. } = self { Some(*end) } else { None };
        let (group, index, attempt) = match self {
            Self::TaskStarted { attempt, group, .. } | Self::TaskEnded { attempt, group, .. } => {
                (Some(group), Some(attempt.task.index), Some(attempt.number))
            }
            Self::TaskPreempted(record) => (Some(&record.group), Some(record.index), Some(record.attempt)),
            _ => (None, None, None),
        };
        EventView {
            cursor,
            time,
            kind: self.kind().to_owned(),
            job: self.job(),
            group: group.cloned(),
            index,
            attempt,
            node: self.node().cloned(),
            reason: end.map(|end| end.reason().into()),
            exit_code: end.and_then(End::exit_code),
            by: self.author().cloned(),
            message: self.to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn optional_parts_of_a_message_appear_only_when_set() {
        let submitted = |by: &str| Event::JobSubmitted {
            job: JobId(7),
            user: "ana".into(),
            by: by.into(),
            queue: QueuePath::default_leaf(),
            tasks: 2,
        };
        let draining =
            |deadline, reason| Event::NodeDraining { node: "n1".into(), by: "bo".into(), deadline, reason };
        let cases = [
            (submitted("ana"), "job_submitted: ana submitted job 7 to root.default: 2 tasks"),
            (submitted("kube"), "job_submitted: kube submitted job 7 for ana to root.default: 2 tasks"),
            (draining(None, None), "node_draining: bo is draining node n1"),
            (
                draining(Some(Duration::from_secs(60)), Some("disk".into())),
                "node_draining: bo is draining node n1, with a deadline in 1m: disk",
            ),
            (
                Event::Administered { act: AdminAction::TookBackup, by: "bo".into() },
                "backup_taken: bo took a backup",
            ),
        ];
        for (event, expected) in cases {
            assert_eq!(format!("{}: {event}", event.kind()), expected);
        }
    }
}

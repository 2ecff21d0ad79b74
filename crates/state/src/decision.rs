//! The leader's decisions, as the log has them. These types are stored, so they change only in the ways that
//! [`allot_model::format`] describes.

use std::time::Duration;

use allot_model::format::Since;
use allot_model::{
    AttemptId, Digest, Grounds, JobId, Name, NodeId, NominationId, QueueId, Timestamp, TokenHash,
};
use serde::{Deserialize, Serialize};

use crate::{Chunk, ClockId, Flush, GroupSize, ObjectId, ReadyPeriod, Reservation, SegmentSummary, Slip};

/// What the leader's actors decide.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    /// Starts tasks. Each placement is accepted or rejected independently, except that a gang's placements
    /// are consecutive and are accepted or rejected together.
    Plan(Vec<TaskPlacement>),
    /// Marks nodes or adapters as lost. An item is rejected if the ready period in which it was silent has
    /// ended.
    MarkLost(Vec<ReadyPeriod>),
    /// Drops finished jobs and their results. From version 2, servers archive jobs instead.
    PurgeJobs(Vec<JobId>),
    /// Carries only the time, so that back-offs end in a quiet cluster.
    Tick,
    /// Starts or stops starvation clocks.
    Clocks(Vec<(ClockId, bool)>),
    /// Preempts victims. Items are accepted or rejected as in a plan, and a gang has one item for each
    /// member.
    Preempt(Vec<Preemption>),
    /// Releases nominations whose tasks can no longer start.
    ReleaseNominations(Vec<(JobId, NominationId)>),
    /// Admits jobs that waited for a limit on running jobs. Each job is accepted or rejected independently.
    Admit(Vec<JobId>),
    /// Removes queues that a placement rule created, if they have no job.
    Retire(Vec<QueueId>),
    /// Evicts unreferenced blobs. A blob stays if it has been used since the given time.
    Evict(Vec<(Timestamp, Digest)>),
    /// Ends attempts on lost nodes whose leases have certainly expired.
    Expire(Vec<AttemptId>),
    /// Replaces the reservations of each named pool.
    Reserve(Vec<(Name, Vec<Reservation>)>),
    /// Autoscaling steps. Each is accepted or rejected independently.
    Scale(Vec<Scale>),
    /// Fires schedules. A firing is rejected unless it is its schedule's next one.
    Fire(Vec<Firing>),
    #[serde(serialize_with = "Since::<2>::variant")]
    Archive(Box<Archiving>),
    /// Records that blobs have been copied to S3. An item is ignored unless its blob is on the servers' disks.
    #[serde(serialize_with = "Since::<2>::variant")]
    MoveBlobs(Vec<(Digest, ObjectId)>),
    /// Records why promised starts have not been kept.
    #[serde(serialize_with = "Since::<2>::variant")]
    Slips(Vec<Slip>),
    /// Chooses the size of node for `exclusive` groups. A stale item is ignored.
    #[serde(serialize_with = "Since::<2>::variant")]
    SizeWholeNodes(Vec<GroupSize>),
}

/// Moves something from memory to a blob that the leader has stored, or deletes what has expired.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Archiving {
    Jobs {
        segment: SegmentSummary,
        /// The segment whose jobs the new one also has.
        replaces: Option<u64>,
        /// Each job with the revision that is in the segment. A job that has changed since stays in memory.
        jobs: Vec<(JobId, u64)>,
        log_packs: Vec<LogPack>,
    },
    Attempts {
        job: JobId,
        size: u64,
        flush: Flush,
    },
    Logs {
        job: JobId,
        size: u64,
        flush: Flush,
    },
    Audit(Chunk),
    Usage(Chunk),
    /// Deletes the results that expire by `results`, and the history from before `records`.
    Expire {
        results: Timestamp,
        records: Timestamp,
    },
}

/// The id and the revision of the first job in a pack. No other pack can have both.
pub type LogPackId = (JobId, u64);

/// A blob with the small logs of jobs that have one user and expire at about the same time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPack {
    pub id: LogPackId,
    /// How many jobs have their logs in the pack.
    pub jobs: u32,
    pub digest: Digest,
    pub size: u64,
    pub user: Name,
    pub expires_at: Timestamp,
}

/// One firing of a schedule. It carries the time of the next, because only the leader may evaluate cron
/// expressions: time zone rules can differ between servers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Firing {
    pub schedule: u64,
    pub at: Timestamp,
    pub next: Option<Timestamp>,
}

/// A step in the life of the nodes that a provider supplies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scale {
    Provision {
        pool: Name,
        count: u32,
    },
    /// Abandons those of the nodes that have not joined, and makes the pool back off.
    GiveUp {
        pool: Name,
        nodes: Vec<Name>,
        cause: Name,
    },
    /// Drains the node, if it is still idle.
    Retire(Name),
    /// Removes a node that is retiring.
    Deprovision(Name),
    /// The provider has deleted the node.
    Deleted(Name),
    /// Creates a token for a requested node. The token is revoked when the node is deleted.
    IssueNodeToken {
        node: Name,
        token: TokenHash,
    },
}

/// Starts a group's next `count` waiting tasks, lowest index first, on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskPlacement {
    pub job: JobId,
    pub group: u32,
    pub node: NodeId,
    pub count: u32,
    /// A mask of the GPUs that the task gets. If it is not zero, the count is 1.
    pub devices: u64,
    /// The nomination that this start uses up, which may be on another node of the pool. If it is set, the
    /// count is 1.
    pub nomination: Option<NominationId>,
}

/// Stops the victims, and nominates one waiting task of a group for one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preemption {
    pub job: JobId,
    pub group: u32,
    pub node: NodeId,
    pub devices: u64,
    /// The victims are on `node`, unless a cap blocks the claimant or they form a gang. Then they may be
    /// anywhere in the pool.
    pub victims: Vec<Victims>,
    /// If this is set, the victims are recorded but not stopped.
    pub observed: bool,
}

/// Attempts that are preempted on the same grounds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Victims {
    pub attempts: Vec<AttemptId>,
    pub grace: Duration,
    pub grounds: Grounds,
}

impl Preemption {
    pub fn attempts(&self) -> impl Iterator<Item = AttemptId> {
        self.victims.iter().flat_map(|victims| victims.attempts.iter().copied())
    }

    /// The placement that this preemption frees resources for.
    pub fn as_placement(&self) -> TaskPlacement {
        let Self { job, group, node, devices, .. } = *self;
        TaskPlacement { job, group, node, count: 1, devices, nomination: None }
    }
}

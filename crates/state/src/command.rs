//! What the log holds. These types are stored: append variants, and never change one.

use std::sync::Arc;
use std::time::Duration;

use allot_model::{
    Act, AttemptId, Digest, End, Grounds, Identity, JobChange, JobChanged, JobId, JobRef, JobSpec, Move,
    Name, NodeId, NominationId, QueueChanges, QueueId, QueuePath, QueueTree, Recurrence, RequestId, Spent,
    Timestamp, TokenHash, TokenId, TokenTerms,
};
use serde::{Deserialize, Serialize};

use crate::{ClockId, NodeSpec, ReadyPeriod, Rejection, Reservation, Stale};

/// One unbroken spell of leadership with a quorum, named by the index of the entry that opens it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaderEpoch(pub u64);

/// One log entry carries many of these.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Makes the first admin token.
    Bootstrap {
        admin: Name,
        token: TokenHash,
    },
    Request(Request),
    /// An agent is new, or differs from its record.
    Join(NodeSpec),
    /// Facts from agents. Those of attempts that are no longer live are ignored.
    Exits {
        exits: Vec<(NodeId, Exit)>,
        /// A plan that follows them, and stands only while its reign does.
        refill: Option<(LeaderEpoch, Vec<TaskPlacement>)>,
    },
    /// A lost node runs nothing outside the view at log index `settled`.
    NodeRejoined {
        node: NodeId,
        settled: u64,
    },
    BeginLeaderEpoch {
        leader: Name,
    },
    /// Stands only while its reign does.
    Decide {
        leader_epoch: LeaderEpoch,
        decision: Decision,
    },
    /// Why a node cannot start tasks, or that it can again.
    Health {
        node: NodeId,
        fault: Option<Name>,
    },
    /// Every server can apply this cluster version.
    RaiseVersion(u32),
    /// Changes nothing. Each server takes a digest of its state after this entry.
    ConsistencyCheck,
    /// The log has been cut off from its cluster, which may have gone further.
    Recover {
        skip_ids: u32,
    },
    /// A node has saved what it could of its tasks' output, for the drain that was ordered at log index `drain`.
    Drained {
        node: NodeId,
        drain: u64,
        unsaved: Option<Name>,
    },
    /// Changes nothing, and puts an act among the events.
    Record {
        act: Act,
        by: Name,
    },
}

impl Command {
    pub fn exits(node: NodeId, exits: impl IntoIterator<Item = Exit>) -> Self {
        Self::Exits { exits: exits.into_iter().map(|exit| (node, exit)).collect(), refill: None }
    }
}

/// A change that a client asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub id: RequestId,
    /// Looked up again when the entry is applied, so a revoked token changes nothing.
    pub author: TokenId,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Submit(Arc<JobSpec>),
    /// With no `grace`, each group has its own.
    Cancel {
        job: JobRef,
        grace: Option<Duration>,
    },
    /// `source` is the file's text, kept only to be shown.
    ApplyQueues {
        tree: QueueTree,
        source: Arc<str>,
    },
    CreateToken {
        identity: Identity,
        hash: TokenHash,
        terms: TokenTerms,
    },
    RevokeTokens(TokenChoice),
    /// The author has sent these bytes, and a majority of the servers has them on disk.
    StoreBlob(StoredBlob),
    PinBlob {
        digest: Digest,
        public: bool,
    },
    RemoveBlob(Digest),
    Restore(Restore),
    Node {
        name: Name,
        change: NodeChange,
        /// For a drain.
        reason: Option<Name>,
    },
    /// By an adapter or an admin.
    SubmitFor {
        owner: Identity,
        spec: Arc<JobSpec>,
    },
    /// By the process that holds the adapter's tenure, or wants to.
    Adapter {
        holder: u64,
        change: AdapterChange,
    },
    /// Makes a one-time link for a browser, or a browser's session.
    SignIn {
        hash: TokenHash,
        is_link: bool,
    },
    Job {
        job: JobRef,
        change: Arc<JobChange>,
    },
    /// Replaces the author's own of that name. The server has worked out the `first` firing.
    SetSchedule {
        recurrence: Recurrence,
        spec: Arc<JobSpec>,
        first: Timestamp,
    },
    RemoveSchedule {
        user: Name,
        name: Name,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AdapterChange {
    Attach,
    Detach,
    /// Each is accepted or refused on its own.
    Operations(Vec<Move>),
}

/// A backup's snapshot comes through the log in pieces, and then replaces the state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Restore {
    /// The piece at offset 0 starts afresh.
    Piece { offset: u64, data: Arc<[u8]> },
    /// `cluster` is the id that the backup's agents know.
    Finish { checksum: Digest, cluster: u64, skip_ids: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeChange {
    /// Replaces any earlier drain. With no deadline, it keeps that of the earlier one.
    Drain {
        deadline: Option<Duration>,
    },
    Resume,
    Remove,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredBlob {
    pub digest: Digest,
    pub size: u64,
    /// On the size of the whole cache.
    pub limit: u64,
    pub purpose: Purpose,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Input { label: Name },
    Outputs { attempt: AttemptId, missing: u64 },
    Logs { job: JobId, node: NodeId },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TokenChoice {
    Id(TokenId),
    User(Name),
}

/// What the leader's actors decide.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    /// Each run is accepted or rejected on its own, but a gang's follow each other and stand or fall together.
    Plan(Vec<TaskPlacement>),
    /// Declares nodes or adapters lost, each unless the spell in which it was silent is over.
    MarkLost(Vec<ReadyPeriod>),
    /// Drops finished jobs.
    PurgeJobs(Vec<JobId>),
    /// Carries only the time, so that back-offs end in a quiet cluster.
    Tick,
    /// Starts or stops starvation clocks.
    Clocks(Vec<(ClockId, bool)>),
    /// As the runs of a plan. A gang has one for each member.
    Preempt(Vec<Preemption>),
    /// Gives up holds whose tasks could no longer start.
    ReleaseNominations(Vec<(JobId, NominationId)>),
    /// Lets jobs past the limits on running jobs. Each is accepted or rejected on its own.
    Admit(Vec<JobId>),
    /// Removes created queues that have no job.
    Retire(Vec<QueueId>),
    /// Drops blobs that nothing keeps, each unless it has been used since that time.
    Evict(Vec<(Timestamp, Digest)>),
    /// Ends attempts on lost nodes whose leases have certainly run out.
    Expire(Vec<AttemptId>),
    /// By pool.
    Reserve(Vec<(Name, Vec<Reservation>)>),
    /// Each is accepted or rejected on its own.
    Scale(Vec<Scale>),
    /// Each stands only if it is its schedule's next.
    Fire(Vec<Firing>),
}

/// Only the leader reads cron expressions and time zones, whose rules may differ from server to server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Firing {
    pub schedule: u64,
    pub at: Timestamp,
    pub next: Option<Timestamp>,
}

/// A step in the life of a provider's nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scale {
    Provision {
        pool: Name,
        count: u32,
    },
    /// Those that have not joined are no longer wanted, and the pool backs off.
    GiveUp {
        pool: Name,
        nodes: Vec<Name>,
        cause: Name,
    },
    /// Drains the node, if it is still idle.
    Retire(Name),
    /// Removes a node that is retiring.
    Deprovision(Name),
    /// Its provider has deleted it.
    Deleted(Name),
    /// Makes a token for a node that has been ordered. It goes with the node.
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
    /// The GPUs that the task gets. With any, the count is 1.
    pub devices: u64,
    /// Spends this hold, which may be on another node of the pool. The count is then 1.
    pub nomination: Option<NominationId>,
}

/// Stops the victims, and holds room on one node for one waiting task of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preemption {
    pub job: JobId,
    pub group: u32,
    pub node: NodeId,
    pub devices: u64,
    /// On that node or, if a cap stops the claimant or they are a gang, on any in its pool.
    pub victims: Vec<Victims>,
    /// Only records who would be stopped.
    pub observed: bool,
}

/// Attempts that are taken on the same grounds.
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

    /// The start that it makes room for.
    pub fn as_placement(&self) -> TaskPlacement {
        TaskPlacement {
            job: self.job,
            group: self.group,
            node: self.node,
            count: 1,
            devices: self.devices,
            nomination: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub attempt: AttemptId,
    pub end: End,
    pub spent: Spent,
}

impl Exit {
    pub fn unmeasured(attempt: AttemptId, end: End) -> Self {
        Self { attempt, end, spent: Spent::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Submitted {
        job: JobId,
        queue: QueuePath,
    },
    Cancelled {
        job: JobId,
        already_finished: bool,
    },
    QueuesApplied(Box<QueueChanges>),
    TokenCreated(TokenId),
    TokensRevoked(Vec<TokenId>),
    Joined(NodeId),
    LeaderEpochBegan(LeaderEpoch),
    /// The parts of a decision that no longer stood, by position.
    Decided {
        stale: Vec<(u32, Stale)>,
    },
    /// The state's index.
    ConsistencyCheck(u64),
    /// By position.
    OperationsApplied {
        refused: Vec<(u32, Rejection)>,
    },
    SignedIn {
        expires_at: Timestamp,
    },
    JobChanged(Box<JobChanged>),
}

pub type CommandResult = Result<Reply, Rejection>;

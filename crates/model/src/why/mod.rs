//! Why a job waits, as `allot why` explains it.

mod wording;

use std::time::Duration;

use schemars::JsonSchema;

use serde::{Serialize, Serializer};

use crate::words::words;
use crate::{
    Condition, JobId, JobView, Name, Preempted, PreemptionView, QueuePath, Resources, Selector, Taints,
    Timestamp,
};

words! {
    /// What a queue may be starved of.
    #[derive(serde::Deserialize, PartialOrd, Ord)]
    Clock {
        Guarantee = "guarantee",
        FairShare = "fair_share",
    }
}

words! {
    /// Why a running task may not be a victim.
    #[derive(PartialOrd, Ord)]
    Spared {
        Protected = "protected",
        SameSide = "same_side",
        WithinGuarantee = "within_guarantee",
        WithinShare = "within_share",
        WouldBeWorseOff = "would_be_worse_off",
        NotOutranked = "not_outranked",
        Driver = "driver",
        JustClaimed = "just_claimed",
    }
}

words! {
    /// Why one job's task goes before another's.
    Ahead {
        Guarantee = "guarantee",
        QueueLoad = "queue_load",
        UserLoad = "user_load",
        Priority = "priority",
        JobLoad = "job_load",
        TimeLimit = "time_limit",
        Age = "age",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Explanation {
    pub job: JobView,
    pub reasons: Vec<ReasonView>,
    /// The job's most recently preempted attempts, oldest first.
    #[serde(serialize_with = "with_messages")]
    #[schemars(with = "Vec<PreemptionView>")]
    pub preemptions: Vec<Preempted>,
}

words! {
    Start {
        Now = "now",
        Later = "later",
        /// The job cannot start with the present nodes, queues and jobs.
        Never = "never",
    }
}

/// The result of a dry run: what would happen to a job if it were submitted now.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Rehearsal {
    pub queue: QueuePath,
    pub starts: Start,
    /// How many tasks would start in the first scheduling round.
    pub tasks_now: u64,
    /// Why the other tasks would wait.
    pub reasons: Vec<ReasonView>,
    pub warnings: Vec<String>,
}

fn with_messages<S: Serializer>(records: &[Preempted], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(records.iter().cloned().map(PreemptionView::from))
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    OnHold,
    MaxRunning {
        limit: u32,
    },
    /// These tasks wait for those of their indexes in that job, or else in that group.
    AfterEach {
        tasks: u32,
        job: Option<JobId>,
        group: Name,
    },
    /// `user` is set if the limit is on that user's jobs.
    JobLimit {
        queue: QueuePath,
        user: Option<Name>,
        limit: u32,
    },
    BackingOff {
        tasks: u32,
        left: Duration,
    },
    /// Room is held for these tasks until their victims are gone.
    Held {
        tasks: u32,
        node: Name,
        victims: u32,
    },
    NoNodes {
        pool: Option<Name>,
    },
    /// So many nodes that could hold the task are draining or drained, `node` among them.
    Draining {
        node: Name,
        nodes: u64,
    },
    /// These tasks' nodes are lost, and their leases may not have run out.
    Leased {
        tasks: u32,
        node: Name,
    },
    TooLarge {
        request: Resources,
        largest: Resources,
    },
    /// `taints` are those of the nodes that the selector matches.
    Unmatched {
        selector: Selector,
        taints: Taints,
    },
    /// Empty nodes would hold only `most` of them.
    GangTooLarge {
        tasks: u64,
        request: Resources,
        most: u64,
    },
    /// It could hold the task, but the job may not use it. `by_name` if it could by naming it.
    PoolClosed {
        pool: Name,
        by_name: bool,
    },
    AfterJob {
        job: JobId,
        condition: Condition,
        others: u64,
    },
    AfterGroup {
        group: Name,
        condition: Condition,
    },
    /// Room is kept for it on so many nodes, `node` among them. `left` is unknown if a task there has no time limit.
    Reserved {
        node: Name,
        nodes: u64,
        left: Option<Duration>,
    },
    /// It would fit, but for the room that is kept for another.
    KeptFor {
        job: JobId,
        left: Option<Duration>,
    },
    GangNoRoom {
        tasks: u64,
        request: Resources,
    },
    /// So many nodes are on their way, or none if they have yet to be asked for.
    Growing {
        pool: Name,
        nodes: u32,
    },
    PoolAtLimit {
        pool: Name,
        limit: u32,
    },
    PoolTooBusy {
        pool: Name,
        limit: u32,
    },
    PoolBackingOff {
        pool: Name,
        cause: Name,
        left: Duration,
    },
    /// `user` is set for `user_max`. The amounts are of the resources that bind.
    Capped {
        queue: QueuePath,
        user: Option<Name>,
        request: Resources,
        usage: Resources,
        limit: Resources,
    },
    /// Nothing stops it.
    Starting,
    NoRoom {
        request: Resources,
        most_free: Resources,
    },
    /// Where its queue stands.
    Share {
        queue: QueuePath,
        usage: Resources,
        share: Resources,
        /// Some of `usage` is room that is held.
        holds: bool,
    },
    Behind {
        job: JobId,
        user: Name,
        queue: QueuePath,
        because: Ahead,
    },
    /// `left` is zero once the clock has fired.
    Starving {
        queue: QueuePath,
        clock: Clock,
        usage: Resources,
        owed: Resources,
        left: Duration,
    },
    /// It outranks something that runs in its own queue.
    WithinQueue {
        queue: QueuePath,
        left: Duration,
    },
    /// It outranks something that runs in its own queue, but may not take from it.
    WithinQueueOff {
        queue: QueuePath,
        protected: bool,
    },
    /// No clock runs for it. `under_share` if one would, were there a `fair_share_timeout`.
    NoClaim {
        queue: QueuePath,
        under_share: bool,
    },
    /// Its claim is due, but no node has enough lawful victims.
    NoVictims {
        lawful: u64,
        spared: Vec<(Spared, u64)>,
    },
    /// Its claim is due and can be met.
    Preempting {
        victims: u32,
        observed: bool,
    },
    /// Tasks that are already stopping will free enough.
    RoomComing,
}

/// A reason why a job waits, as a message and as separate facts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct ReasonView {
    /// The kind of reason, such as `queue_max` or `starving`.
    pub kind: String,
    pub message: String,
    /// What the user or an admin could do about it.
    pub remedy: Option<String>,
    pub group: Option<Name>,
    pub pool: Option<Name>,
    #[serde(flatten)]
    pub facts: Facts,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Facts {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<QueuePath>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<JobId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<Name>,
    /// A number of tasks, jobs or nodes, depending on the kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Resources>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Resources>,
    /// What `request` or `usage` is compared with: a cap, a share, a node's size or its free resources.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Resources>,
    /// When a starvation clock fires, or when the job is expected to start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at: Option<Timestamp>,
}

impl Reason {
    pub fn view(&self, group: Option<Name>, pool: Option<Name>, now: Timestamp) -> ReasonView {
        let kind = self.kind().to_owned();
        let message = self.message();
        let remedy = self.remedy();
        ReasonView { kind, message, remedy, group, pool, facts: self.clone().facts(now) }
    }

    fn kind(&self) -> &'static str {
        match self {
            Self::JobLimit { user: None, .. } => "max_running_jobs",
            Self::JobLimit { .. } => "user_max_running_jobs",
            Self::OnHold => "on_hold",
            Self::MaxRunning { .. } => "max_running",
            Self::AfterEach { .. } => "dependency",
            Self::BackingOff { .. } => "backing_off",
            Self::Held { .. } => "held",
            Self::NoNodes { .. } => "no_nodes",
            Self::Draining { .. } => "draining",
            Self::Leased { .. } => "lease",
            Self::TooLarge { .. } => "too_large",
            Self::Unmatched { .. } => "unmatched",
            Self::GangTooLarge { .. } => "gang_too_large",
            Self::PoolClosed { .. } => "pool_closed",
            Self::AfterJob { .. } | Self::AfterGroup { .. } => "dependency",
            Self::Reserved { .. } => "reserved",
            Self::KeptFor { .. } => "kept_for_another",
            Self::GangNoRoom { .. } => "no_room",
            Self::Growing { .. } => "pool_growing",
            Self::PoolAtLimit { .. } | Self::PoolTooBusy { .. } => "max_nodes",
            Self::PoolBackingOff { .. } => "pool_backing_off",
            Self::Capped { user: None, .. } => "queue_max",
            Self::Capped { .. } => "user_max",
            Self::Starting => "starting",
            Self::NoRoom { .. } => "no_room",
            Self::Share { .. } => "share",
            Self::Behind { .. } => "behind",
            Self::Starving { clock: Clock::Guarantee, .. } => "under_guarantee",
            Self::Starving { .. } => "under_share",
            Self::WithinQueue { .. } => "within_queue",
            Self::WithinQueueOff { .. } => "within_queue_off",
            Self::NoClaim { .. } => "no_claim",
            Self::NoVictims { .. } => "no_victims",
            Self::Preempting { observed: true, .. } => "observe_only",
            Self::Preempting { .. } => "preempting",
            Self::RoomComing => "room_coming",
        }
    }

    fn facts(self, now: Timestamp) -> Facts {
        let none = Facts::default();
        match self {
            Self::JobLimit { queue, user, limit } => {
                Facts { queue: Some(queue), user, count: Some(limit.into()), ..none }
            }
            Self::BackingOff { tasks, left } => {
                Facts { count: Some(tasks.into()), at: Some(now + left), ..none }
            }
            Self::Draining { node, nodes } => Facts { count: Some(nodes), node: Some(node), ..none },
            Self::Held { tasks, node, .. } | Self::Leased { tasks, node } => {
                Facts { count: Some(tasks.into()), node: Some(node), ..none }
            }
            Self::TooLarge { request, largest: limit } | Self::NoRoom { request, most_free: limit } => {
                Facts { request: Some(request), limit: Some(limit), ..none }
            }
            Self::Capped { queue, user, request, usage, limit } => {
                let request = Some(request);
                let usage = Some(usage);
                let limit = Some(limit);
                Facts { queue: Some(queue), user, request, usage, limit, ..none }
            }
            Self::Share { queue, usage, share, .. } => {
                Facts { queue: Some(queue), usage: Some(usage), limit: Some(share), ..none }
            }
            Self::Behind { job, user, queue, .. } => {
                Facts { job: Some(job), user: Some(user), queue: Some(queue), ..none }
            }
            Self::Starving { queue, usage, owed, left, .. } => Facts {
                queue: Some(queue),
                usage: Some(usage),
                limit: Some(owed),
                at: Some(now + left),
                ..none
            },
            Self::WithinQueue { queue, left } => Facts { queue: Some(queue), at: Some(now + left), ..none },
            Self::NoClaim { queue, .. } | Self::WithinQueueOff { queue, .. } => {
                Facts { queue: Some(queue), ..none }
            }
            Self::NoVictims { lawful, .. } => Facts { count: Some(lawful), ..none },
            Self::Preempting { victims, .. } => Facts { count: Some(victims.into()), ..none },
            Self::GangTooLarge { tasks, request, .. } | Self::GangNoRoom { tasks, request } => {
                Facts { count: Some(tasks), request: Some(request), ..none }
            }
            Self::AfterEach { tasks, job, .. } => Facts { count: Some(tasks.into()), job, ..none },
            Self::MaxRunning { limit } => Facts { count: Some(limit.into()), ..none },
            Self::AfterJob { job, .. } => Facts { job: Some(job), ..none },
            Self::Reserved { node, nodes, left } => {
                Facts { node: Some(node), count: Some(nodes), at: left.map(|left| now + left), ..none }
            }
            Self::KeptFor { job, left } => Facts { job: Some(job), at: left.map(|left| now + left), ..none },
            Self::Growing { nodes: count, .. }
            | Self::PoolAtLimit { limit: count, .. }
            | Self::PoolTooBusy { limit: count, .. } => Facts { count: Some(count.into()), ..none },
            Self::PoolBackingOff { left, .. } => Facts { at: Some(now + left), ..none },
            Self::NoNodes { .. }
            | Self::OnHold
            | Self::Starting
            | Self::RoomComing
            | Self::Unmatched { .. }
            | Self::PoolClosed { .. }
            | Self::AfterGroup { .. } => none,
        }
    }
}

//! The running tasks as victim candidates. They are listed lazily, only for the nodes and groups that a claim
//! visits.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::ops::Range;

use allot_model::{AttemptId, GroupSpec, JobId, NodeId, QueueId, Resources, TaskId, Timestamp};
use allot_state::{Attempt, Job, State};
use rustc_hash::{FxHashMap, FxHashSet};

use super::cost::{size_of, work_of};
use crate::ledger::accounts::Accounts;
use crate::ledger::ask::{Entity, UserId};
use crate::nodes::PoolNodes;

impl Entity {
    pub(super) fn usage(self, accounts: &Accounts) -> &Resources {
        match self {
            Self::Queue(id) => &accounts.queues[&id].usage.projected,
            Self::User(id) => &accounts.users[id].usage.projected,
            Self::Job(id) => &accounts.jobs[&id].usage.projected,
        }
    }
}

/// The group, job, user and leaf queue that a task belongs to.
#[derive(Clone, Copy)]
pub(crate) struct Owner<'a> {
    pub(crate) job: JobId,
    pub(crate) group: u32,
    pub(crate) spec: &'a GroupSpec,
    pub(crate) priority: i32,
    pub(crate) user: UserId,
    pub(crate) leaf: QueueId,
    /// The size of one task, or of its whole gang, as [`size_of`] defines it.
    pub(super) size: f64,
    /// The first group of the task's gang, and the group after its last.
    gang: Option<(u32, u32)>,
}

/// One attempt that is stopped when a candidate is preempted.
#[derive(Clone, Copy)]
pub(super) struct VictimAttempt<'a> {
    pub(super) id: AttemptId,
    pub(super) node: NodeId,
    pub(super) request: &'a Resources,
    pub(super) devices: u64,
}

impl<'a> Owner<'a> {
    pub(crate) fn new(job: &'a Job, group: u32, accounts: &Accounts) -> Option<Self> {
        let spec = job.spec.groups.get(group as usize)?;
        let user = accounts.jobs.get(&job.id)?.user;
        let gang = job.spec.gang_of(group).map(|gang| (gang.start, gang.end));
        let size_of_one = |group: &GroupSpec| size_of(&group.request, &accounts.capacity);
        let size = gang.map_or(size_of_one(spec), |(start, end)| {
            let members = job.spec.groups[start as usize..end as usize].iter();
            members.map(|group| size_of_one(group) * f64::from(group.count)).sum()
        });
        Some(Self {
            job: job.id,
            group,
            spec,
            priority: job.spec.priority,
            user,
            leaf: job.queue,
            size,
            gang,
        })
    }

    pub(super) fn gang(self) -> Option<Range<u32>> {
        self.gang.map(|(start, end)| start..end)
    }

    /// How many attempts stop when one task is preempted, and what they free. That is the task alone, or its
    /// whole gang.
    pub(super) fn preempted_with(self, accounts: &Accounts) -> (usize, Cow<'a, Resources>) {
        let Some(gang) = self.gang() else { return (1, Cow::Borrowed(&self.spec.request)) };
        let job = &accounts.jobs[&self.job];
        let mut count = 0;
        let mut sum = Resources::ZERO;
        for group in gang.map(|group| group as usize) {
            let here = job.groups[group].tasks.here;
            count += (here.live - here.stopping) as usize;
            sum.add_times(&job.spec.groups[group].request, (here.live - here.stopping).into());
        }
        (count, Cow::Owned(sum))
    }

    /// The entities from the root down to the job.
    pub(super) fn path(self, accounts: &Accounts) -> impl DoubleEndedIterator<Item = Entity> {
        let queues = accounts.queues[&self.leaf].path.iter().map(|queue| Entity::Queue(*queue));
        queues.chain([Entity::User(self.user), Entity::Job(self.job)])
    }

    pub(super) fn is(self, other: Self) -> bool {
        (self.job, self.group) == (other.job, other.group)
    }
}

/// A running task that could be a victim. A member of a gang stands for the whole gang.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub(super) owner: Owner<'a>,
    pub(super) id: AttemptId,
    pub(super) node: NodeId,
    pub(super) devices: u64,
    pub(super) started_at: Timestamp,
    /// The work that would be lost, as [`work_of`] defines it.
    pub(super) work: f64,
    /// The strength of the claim that started the task, while that still protects it. Only a stronger claim
    /// may preempt it.
    pub(super) protection: Option<u8>,
    /// The task was cancelled, and has a long grace period.
    pub(super) is_cancelled: bool,
}

impl<'a> Candidate<'a> {
    fn new(owner: Owner<'a>, index: u32, attempt: &Attempt, state: &State, now: Timestamp) -> Option<Self> {
        let task = TaskId { job: owner.job, group: owner.group, index };
        let claim = attempt.claim.filter(|claim| claim.protects_in(state.generation()));
        let is_cancelled = attempt.stop.is_some();
        let size = if is_cancelled { 0.0 } else { owner.size };
        (attempt.stop_cause.is_none() && !attempt.protected).then(|| Self {
            owner,
            id: AttemptId { task, number: attempt.number },
            node: attempt.node,
            devices: attempt.devices,
            started_at: attempt.started_at,
            work: work_of(size, now.since(attempt.started_at)),
            protection: claim.map(|claim| claim.rule.strength()),
            is_cancelled,
        })
    }

    /// A younger task has the greater key.
    pub(super) fn start_order(&self) -> (Timestamp, AttemptId) {
        (self.started_at, self.id)
    }

    /// Whether the two differ only in age, as far as the rules and the order of victims are concerned.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let key = |task: &Self| (task.protection, task.is_cancelled, task.devices);
        self.owner.is(other.owner) && key(self) == key(other)
    }

    /// Whether preempting the candidate may free a GPU.
    pub(super) fn has_devices(&self) -> bool {
        self.devices != 0 || self.owner.gang.is_some()
    }

    pub(super) fn is_in_gang_of(&self, other: &Self) -> bool {
        self.owner.gang.is_some() && (self.owner.job, self.owner.gang) == (other.owner.job, other.owner.gang)
    }

    /// The attempts that stop with this candidate: all of them, or only those `on` one node.
    pub(super) fn attempts(
        &self,
        state: &'a State,
        on: Option<NodeId>,
    ) -> impl Iterator<Item = VictimAttempt<'a>> + use<'a> {
        let request = &self.owner.spec.request;
        let own = VictimAttempt { id: self.id, node: self.node, request, devices: self.devices };
        let own = (self.owner.gang.is_none() && on.is_none_or(|node| node == self.node)).then_some(own);
        let gang = self.owner.gang().and_then(|gang| Some((state.jobs().get(self.owner.job)?, gang)));
        own.into_iter().chain(gang.into_iter().flat_map(move |(job, gang)| {
            let first = |group| AttemptId { task: TaskId { job: job.id, group, index: 0 }, number: 0 };
            let ids: Vec<_> = match on.and_then(|node| state.nodes().get(node)) {
                Some(node) => {
                    node.attempts.range(first(gang.start)..first(gang.end)).map(|(id, _)| *id).collect()
                }
                None => job.attempts_in(gang).map(|(id, _)| id).collect(),
            };
            ids.into_iter().filter_map(|id| {
                let attempt = job.attempt(id).filter(|attempt| attempt.stop_cause.is_none())?;
                let request = &job.spec.groups[id.task.group as usize].request;
                Some(VictimAttempt { id, node: attempt.node, request, devices: attempt.devices })
            })
        }))
    }
}

#[derive(Default)]
pub(super) struct Candidates<'a> {
    /// The log time up to which their work is counted.
    pub(super) now: Timestamp,
    /// Candidates that are alike are adjacent, youngest first.
    by_node: FxHashMap<NodeId, Vec<Candidate<'a>>>,
    /// Each group's candidates are sorted with the youngest last.
    by_group: FxHashMap<(JobId, u32), Vec<Candidate<'a>>>,
    taken: FxHashSet<AttemptId>,
}

impl<'a> Candidates<'a> {
    pub(super) fn on(&mut self, node: NodeId, state: &'a State, accounts: &Accounts) -> &[Candidate<'a>] {
        let candidates = self.by_node.entry(node).or_insert_with(|| {
            let attempts = state.nodes().get(node).into_iter().flat_map(|node| node.attempts.keys());
            let mut candidates = Vec::from_iter(attempts.filter_map(|id| {
                let job = state.jobs().get(id.task.job)?;
                let owner = Owner::new(job, id.task.group, accounts)?;
                Candidate::new(owner, id.task.index, job.attempt(*id)?, state, self.now)
            }));
            candidates.sort_by_key(|task| {
                Reverse((task.owner.job, task.owner.group, task.protection, task.devices, task.start_order()))
            });
            candidates.dedup_by(|a, b| a.is_in_gang_of(b));
            candidates
        });
        candidates.retain(|candidate| !self.taken.contains(&candidate.id));
        candidates
    }

    /// The group's candidates in one pool, youngest last. A few of them may already be taken.
    pub(super) fn in_group(
        &mut self,
        owner: Owner<'a>,
        state: &'a State,
        nodes: &PoolNodes,
    ) -> &[Candidate<'a>] {
        let candidates = self.by_group.entry((owner.job, owner.group)).or_insert_with(|| {
            let group = state.jobs().get(owner.job).map(|job| &job.groups[owner.group as usize]);
            let attempts = group.into_iter().flat_map(|group| group.live_attempts());
            let here = attempts.filter(|(_, attempt)| nodes.info(attempt.node).is_some());
            let mut candidates = Vec::from_iter(
                here.filter_map(|(at, live)| Candidate::new(owner, at, live, state, self.now)),
            );
            candidates.sort_by_key(Candidate::start_order);
            candidates
        });
        while candidates.pop_if(|candidate| self.taken.contains(&candidate.id)).is_some() {}
        candidates
    }

    /// The candidate at `position` in the list from [`Self::in_group`], unless it is already taken.
    pub(super) fn nth_in_group(&self, owner: Owner, position: usize) -> Option<Candidate<'a>> {
        let candidate = *self.by_group.get(&(owner.job, owner.group))?.get(position)?;
        (!self.taken.contains(&candidate.id)).then_some(candidate)
    }

    pub(super) fn take(&mut self, id: AttemptId) {
        self.taken.insert(id);
    }

    pub(super) fn is_taken(&self, candidate: &Candidate) -> bool {
        self.taken.contains(&candidate.id)
    }

    /// Undoes [`Self::take`].
    pub(super) fn restore(&mut self, id: AttemptId, node: NodeId) {
        self.taken.remove(&id);
        self.by_node.remove(&node);
        self.by_group.remove(&(id.task.job, id.task.group));
    }
}

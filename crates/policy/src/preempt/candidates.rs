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
use crate::need::TaskSize;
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
    /// In a sweep of gangs, which of the group's gangs the task is in.
    in_sweep: Option<SweepGang>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct SweepGang {
    index: u32,
    /// How many of its members run, and are not stopping.
    members: u32,
}

/// A job, the first group of a gang, and the gang's index in a sweep.
pub(super) type GangId = (JobId, u32, Option<u32>);

/// One attempt that is stopped when a candidate is preempted.
#[derive(Clone, Copy)]
pub(super) struct VictimAttempt<'a> {
    pub(super) id: AttemptId,
    pub(super) node: NodeId,
    pub(super) size: TaskSize<'a>,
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
            members.map(|group| size_of_one(group) * f64::from(group.tasks_per_gang())).sum()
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
            // Until the owner is that of one candidate, it stands for any whole gang of the sweep.
            in_sweep: spec.gang_size.map(|members| SweepGang { index: 0, members }),
        })
    }

    pub(super) fn gang(self) -> Option<Range<u32>> {
        self.gang.map(|(start, end)| start..end)
    }

    pub(super) fn gang_id(self) -> Option<GangId> {
        Some((self.job, self.gang?.0, self.in_sweep.map(|gang| gang.index)))
    }

    /// How many attempts stop when one task is preempted, and what they free. That is the task alone, or its
    /// whole gang.
    pub(super) fn preempted_with(self, accounts: &Accounts) -> (usize, Cow<'a, Resources>) {
        let Some(gang) = self.gang() else { return (1, Cow::Borrowed(&self.spec.request)) };
        let mut sum = Resources::ZERO;
        if let Some(SweepGang { members, .. }) = self.in_sweep {
            sum.add_times(&self.spec.request, members.into());
            return (members as usize, Cow::Owned(sum));
        }
        let job = &accounts.jobs[&self.job];
        let mut count = 0;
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

    /// The indexes of the task's gang in each of its groups.
    fn gang_indexes(self) -> Range<u32> {
        let size = self.spec.tasks_per_gang();
        self.in_sweep.map_or(0..u32::MAX, |gang| gang.index * size..(gang.index * size).saturating_add(size))
    }

    /// The owner of the group's task with this index. `known` has the gangs of sweeps that have been counted.
    fn of_task(mut self, index: u32, state: &State, known: &mut FxHashMap<GangId, u32>) -> Self {
        if self.in_sweep.is_some() {
            let index = self.spec.sweep_index(index);
            self.in_sweep = Some(SweepGang { index, members: 0 });
            let members = *known.entry((self.job, self.group, Some(index))).or_insert_with(|| {
                let tasks = state.jobs().get(self.job).map(|job| &job.groups[self.group as usize]);
                let live = self.gang_indexes().filter_map(|index| tasks?.live(index));
                live.filter(|attempt| attempt.stop_cause.is_none()).count() as u32
            });
            self.in_sweep = Some(SweepGang { index, members });
        }
        self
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
        let key = |task: &Self| (task.protection, task.is_cancelled, task.devices, task.owner.in_sweep);
        self.owner.is(other.owner) && key(self) == key(other)
    }

    /// Whether preempting the candidate may free a GPU.
    pub(super) fn has_devices(&self) -> bool {
        self.devices != 0 || self.owner.gang.is_some()
    }

    pub(super) fn is_in_gang_of(&self, other: &Self) -> bool {
        self.owner.gang.is_some() && self.owner.gang_id() == other.owner.gang_id()
    }

    /// The attempts that stop with this candidate: all of them, or only those `on` one node.
    pub(super) fn attempts(
        &self,
        state: &'a State,
        on: Option<NodeId>,
    ) -> impl Iterator<Item = VictimAttempt<'a>> + use<'a> {
        let owner = self.owner;
        let own = VictimAttempt {
            id: self.id,
            node: self.node,
            size: TaskSize::of(owner.spec),
            devices: self.devices,
        };
        let own = (self.owner.gang.is_none() && on.is_none_or(|node| node == self.node)).then_some(own);
        let gang = self.owner.gang().and_then(|gang| Some((state.jobs().get(self.owner.job)?, gang)));
        own.into_iter().chain(gang.into_iter().flat_map(move |(job, gang)| {
            let id = |group, index, number| AttemptId { task: TaskId { job: job.id, group, index }, number };
            let indexes = owner.gang_indexes();
            let ids: Vec<_> = match on.and_then(|node| state.nodes().get(node)) {
                Some(node) => {
                    let members = id(gang.start, indexes.start, 0)..id(gang.end - 1, indexes.end, 0);
                    node.attempts.range(members).map(|(id, _)| *id).collect()
                }
                None if owner.in_sweep.is_some() => {
                    let live = |index| {
                        Some(id(owner.group, index, job.groups[owner.group as usize].live(index)?.number))
                    };
                    indexes.filter_map(live).collect()
                }
                None => job.attempts_in(gang).map(|(id, _)| id).collect(),
            };
            ids.into_iter().filter_map(|id| {
                let attempt = job.attempt(id).filter(|attempt| attempt.stop_cause.is_none())?;
                let size = TaskSize::of(&job.spec.groups[id.task.group as usize]);
                Some(VictimAttempt { id, node: attempt.node, size, devices: attempt.devices })
            })
        }))
    }
}

/// Keeps the first member of each gang, which stands for the others.
pub(super) fn keep_one_of_each_gang(candidates: &mut Vec<Candidate>) {
    let mut seen = FxHashSet::default();
    candidates.retain(|candidate| candidate.owner.gang_id().is_none_or(|gang| seen.insert(gang)));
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
    /// The number of running members of each gang of a sweep that has been visited.
    members: FxHashMap<GangId, u32>,
}

impl<'a> Candidates<'a> {
    pub(super) fn on(&mut self, node: NodeId, state: &'a State, accounts: &Accounts) -> &[Candidate<'a>] {
        let candidates = self.by_node.entry(node).or_insert_with(|| {
            let attempts = state.nodes().get(node).into_iter().flat_map(|node| node.attempts.keys());
            let mut candidates = Vec::from_iter(attempts.filter_map(|id| {
                let job = state.jobs().get(id.task.job)?;
                let owner = Owner::new(job, id.task.group, accounts)?.of_task(
                    id.task.index,
                    state,
                    &mut self.members,
                );
                Candidate::new(owner, id.task.index, job.attempt(*id)?, state, self.now)
            }));
            candidates.sort_by_key(|task| {
                Reverse((task.owner.job, task.owner.group, task.protection, task.devices, task.start_order()))
            });
            keep_one_of_each_gang(&mut candidates);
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
            let mut candidates = Vec::from_iter(here.filter_map(|(at, live)| {
                Candidate::new(owner.of_task(at, state, &mut self.members), at, live, state, self.now)
            }));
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

//! The running tasks, as possible victims. They are listed only where a claim looks.

use std::borrow::Cow;
use std::ops::Range;

use allot_model::{AttemptId, GroupSpec, JobId, NodeId, QueueId, Resources, TaskId, Timestamp};
use allot_state::{Attempt, Job, State};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ledger::accounts::Accounts;
use crate::ledger::offer::{Party, UserId};

impl Party {
    pub(super) fn usage(self, accounts: &Accounts) -> &Resources {
        match self {
            Self::Queue(id) => &accounts.queues[&id].stakes.usage,
            Self::User(id) => &accounts.users[id].stakes.usage,
            Self::Job(id) => &accounts.jobs[&id].stakes.usage,
        }
    }
}

/// What all the tasks of a group have in common.
#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    pub(crate) job: JobId,
    pub(crate) group: u32,
    pub(crate) spec: &'a GroupSpec,
    pub(crate) priority: i32,
    pub(crate) user: UserId,
    pub(crate) leaf: QueueId,
    /// The first of its gang's groups, and the one after the last.
    gang: Option<(u32, u32)>,
}

/// One attempt that goes when a tenant is taken.
#[derive(Clone, Copy)]
pub(super) struct Body<'a> {
    pub(super) id: AttemptId,
    pub(super) node: NodeId,
    pub(super) request: &'a Resources,
    pub(super) devices: u64,
}

impl<'a> Member<'a> {
    pub(crate) fn new(job: &'a Job, group: u32, accounts: &Accounts) -> Option<Self> {
        let spec = job.spec.groups.get(group as usize)?;
        let user = accounts.jobs.get(&job.id)?.user;
        Some(Self {
            job: job.id,
            group,
            spec,
            priority: job.spec.priority,
            user,
            leaf: job.queue,
            gang: job.spec.gang_of(group).map(|gang| (gang.start, gang.end)),
        })
    }

    fn gang(self) -> Option<Range<u32>> {
        self.gang.map(|(start, end)| start..end)
    }

    /// How many attempts go when one is taken, and what they give back: its own, or all of its gang's.
    pub(super) fn weight(self, accounts: &Accounts) -> (usize, Cow<'a, Resources>) {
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

    /// From the root down.
    pub(super) fn path(self, accounts: &Accounts) -> impl DoubleEndedIterator<Item = Party> {
        let queues = accounts.queues[&self.leaf].path.iter().map(|queue| Party::Queue(*queue));
        queues.chain([Party::User(self.user), Party::Job(self.job)])
    }

    pub(super) fn is(self, other: Self) -> bool {
        (self.job, self.group) == (other.job, other.group)
    }
}

/// A member of a gang stands for all of it.
#[derive(Clone, Copy)]
pub(crate) struct Tenant<'a> {
    pub(super) of: Member<'a>,
    pub(super) id: AttemptId,
    pub(super) node: NodeId,
    devices: u64,
    pub(super) started_at: Timestamp,
    /// The strength of the claim that started it, while that shields it.
    pub(super) shield: Option<u8>,
    /// It was cancelled, with a long grace period.
    pub(super) doomed: bool,
}

impl<'a> Tenant<'a> {
    fn new(of: Member<'a>, index: u32, attempt: &Attempt, state: &State) -> Option<Self> {
        (attempt.stop_cause.is_none() && !attempt.protected).then(|| Self {
            of,
            id: AttemptId { task: TaskId { job: of.job, group: of.group, index }, number: attempt.number },
            node: attempt.node,
            devices: attempt.devices,
            started_at: attempt.started_at,
            shield: attempt
                .claim
                .filter(|claim| claim.protects_in(state.generation()))
                .map(|claim| claim.rule.strength()),
            doomed: attempt.stop.is_some(),
        })
    }

    /// Greater is younger.
    pub(super) fn youth(&self) -> (Timestamp, AttemptId) {
        (self.started_at, self.id)
    }

    /// Whether the rules and the order of victims can tell the two apart only by age.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.of.is(other.of)
            && (self.shield, self.doomed, self.devices) == (other.shield, other.doomed, other.devices)
    }

    pub(super) fn is_in_gang_of(&self, other: &Self) -> bool {
        self.of.gang.is_some() && (self.of.job, self.of.gang) == (other.of.job, other.of.gang)
    }

    /// All that go with it, or only those `on` one node.
    pub(super) fn bodies(
        &self,
        state: &'a State,
        on: Option<NodeId>,
    ) -> impl Iterator<Item = Body<'a>> + use<'a> {
        let own =
            Body { id: self.id, node: self.node, request: &self.of.spec.request, devices: self.devices };
        let own = (self.of.gang.is_none() && on.is_none_or(|node| node == self.node)).then_some(own);
        let gang = self.of.gang().and_then(|gang| Some((state.jobs().get(self.of.job)?, gang)));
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
                Some(Body { id, node: attempt.node, request, devices: attempt.devices })
            })
        }))
    }
}

#[derive(Default)]
pub(super) struct Tenants<'a> {
    /// Those that are alike stand together, youngest first.
    by_node: FxHashMap<NodeId, Vec<Tenant<'a>>>,
    /// Youngest last.
    by_group: FxHashMap<(JobId, u32), Vec<Tenant<'a>>>,
    taken: FxHashSet<AttemptId>,
}

impl<'a> Tenants<'a> {
    pub(super) fn on(&mut self, node: NodeId, state: &'a State, accounts: &Accounts) -> &[Tenant<'a>] {
        let tenants = self.by_node.entry(node).or_insert_with(|| {
            let attempts = state.nodes().get(node).into_iter().flat_map(|node| node.attempts.keys());
            let mut tenants = Vec::from_iter(attempts.filter_map(|id| {
                let job = state.jobs().get(id.task.job)?;
                Tenant::new(
                    Member::new(job, id.task.group, accounts)?,
                    id.task.index,
                    job.attempt(*id)?,
                    state,
                )
            }));
            tenants.sort_by_key(|tenant| {
                std::cmp::Reverse((
                    tenant.of.job,
                    tenant.of.group,
                    tenant.shield,
                    tenant.devices,
                    tenant.youth(),
                ))
            });
            tenants.dedup_by(|a, b| a.is_in_gang_of(b));
            tenants
        });
        tenants.retain(|tenant| !self.taken.contains(&tenant.id));
        tenants
    }

    /// The group's tenants in a pool, youngest last. A few may have been taken.
    pub(super) fn of(
        &mut self,
        of: Member<'a>,
        state: &'a State,
        is_here: impl Fn(NodeId) -> bool,
    ) -> &[Tenant<'a>] {
        let tenants = self.by_group.entry((of.job, of.group)).or_insert_with(|| {
            let attempts = state
                .jobs()
                .get(of.job)
                .into_iter()
                .flat_map(|job| job.groups[of.group as usize].live_attempts());
            let here = attempts.filter(|(_, attempt)| is_here(attempt.node));
            let mut tenants =
                Vec::from_iter(here.filter_map(|(index, attempt)| Tenant::new(of, index, attempt, state)));
            tenants.sort_by_key(Tenant::youth);
            tenants
        });
        while tenants.pop_if(|tenant| self.taken.contains(&tenant.id)).is_some() {}
        tenants
    }

    /// The one at `position` in the list that [`Self::of`] gave, unless it has been taken.
    pub(super) fn nth_of(&self, of: Member, position: usize) -> Option<Tenant<'a>> {
        self.by_group
            .get(&(of.job, of.group))?
            .get(position)
            .copied()
            .filter(|tenant| !self.taken.contains(&tenant.id))
    }

    pub(super) fn take(&mut self, id: AttemptId) {
        self.taken.insert(id);
    }

    pub(super) fn give_back(&mut self, ids: impl Iterator<Item = AttemptId>) {
        ids.for_each(|id| _ = self.taken.remove(&id));
        self.by_node.clear();
        self.by_group.clear();
    }
}

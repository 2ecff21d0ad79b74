//! Who uses what in one pool.
//!
//! The tree runs from the root through queues to a leaf's users, their lines, and the groups in each line.

mod caps;
mod doubts;
mod rivalry;
mod turns;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{GroupSpec, JobId, JobSpec, Name, QueueId, Resource, Resources, Timestamp};
use allot_state::{Job, Queue, Queues, TaskUsage};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::offer::{Lanes, LineId, Offer, Offers, ShapeId, UserId};
use super::room::Kind;
use super::shapes::Shapes;
use crate::bounds::{Limit, QueueLimits};
use crate::load::{Level, Ratio, load};
use crate::need::Need;
use crate::shares::{Division, Entitlement};
use crate::starvation::Floors;
use doubts::Doubts;

pub(crate) struct Accounts {
    pool: Name,
    capacity: Resources,
    pub(crate) shapes: Shapes,
    /// Opened when a job first comes below each.
    pub(crate) queues: FxHashMap<QueueId, QueueAccount>,
    pub(crate) users: Slab<UserAccount>,
    /// Each person has an account in each leaf.
    namesakes: FxHashMap<Name, Vec<UserId>>,
    pub(crate) jobs: FxHashMap<JobId, JobAccount>,
    /// The leaves whose demand may have changed.
    pub(crate) stirred: BTreeSet<QueueId>,
    /// The queues with parked lines whose usage has fallen.
    relieved: BTreeSet<QueueId>,
    retired: Vec<QueueId>,
    pub(crate) doubts: Doubts,
    /// How many of each kind run or wait.
    pub(crate) gpu_tasks: BTreeMap<Kind, u64>,
}

pub(crate) struct QueueAccount {
    pub(crate) queue: Arc<Queue>,
    pub(crate) limits: QueueLimits,
    /// From the root down to itself.
    pub(crate) path: Box<[QueueId]>,
    pub(crate) stakes: Stakes,
    pub(crate) users: BTreeMap<Name, UserId>,
    pub(crate) entitlement: Entitlement,
    /// Its guarantee as claims count it: only up to its share.
    pub(crate) owed: Limit,
    /// Each set of resources that a waiting task asks for, and in how many leaves. Kept only where a clock may run.
    pub(crate) asks: BTreeMap<Resources, u32>,
    /// Of its children.
    level: Level,
    /// The children whose load depends on `level`.
    subtrees: BTreeSet<QueueId>,
    offers: Lanes<Offers>,
    filed: Lanes<Option<Offer>>,
    /// How many lines of each shape wait below it.
    shapes: BTreeMap<ShapeId, u32>,
    /// The lines that its cap stops.
    parked: BTreeSet<LineId>,
}

/// One user in one leaf.
pub(crate) struct UserAccount {
    pub(crate) name: Name,
    pub(crate) leaf: QueueId,
    jobs: usize,
    /// Its jobs that have some usage.
    pub(crate) running: BTreeSet<JobId>,
    pub(crate) stakes: Stakes,
    pub(crate) lines: BTreeMap<ShapeId, Line>,
    offers: Lanes<Offers>,
    filed: Lanes<Option<Offer>>,
}

#[derive(Default)]
pub(crate) struct Line {
    pub(crate) waiting: u64,
    lane: Lane,
    pub(crate) offers: Offers,
    filed: Lanes<Option<Offer>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Lane {
    #[default]
    Open,
    Stuck,
    Aside,
}

pub(crate) struct JobAccount {
    pub(crate) spec: Arc<JobSpec>,
    submitted_at: Timestamp,
    pub(crate) user: UserId,
    pub(crate) stakes: Stakes,
    pub(crate) groups: Vec<GroupAccount>,
}

#[derive(Clone, Default)]
pub(crate) struct GroupAccount {
    pub(crate) tasks: Tasks,
    filed: Option<Offer>,
    /// If it asks for GPUs.
    kind: Option<Kind>,
}

/// A group's tasks that are in this pool, and that could start in it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Tasks {
    pub(crate) here: TaskUsage,
    /// A gang is one, and counts in its first group.
    pub(crate) waiting: u32,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Stakes {
    /// What fairness goes by: held room counts, and that of attempts on their way out does not.
    pub(crate) usage: Resources,
    pub(crate) leaving: Resources,
    pub(crate) held: Resources,
}

impl Stakes {
    /// What counts against a cap when an ordinary task would start.
    pub(crate) fn committed(&self) -> Resources {
        self.usage.plus(&self.leaving)
    }

    pub(crate) fn live(&self) -> Resources {
        self.committed().minus(&self.held)
    }

    fn add(
        &mut self,
        request: &Resources,
        TaskUsage { live, stopping: leaving, nominated: held }: TaskUsage,
    ) {
        self.usage.add_times(request, (live - leaving + held).into());
        self.leaving.add_times(request, leaving.into());
        self.held.add_times(request, held.into());
    }

    fn shift(&mut self, before: &Self, after: &Self) {
        let parts = [
            (&mut self.usage, &before.usage, &after.usage),
            (&mut self.leaving, &before.leaving, &after.leaving),
            (&mut self.held, &before.held, &after.held),
        ];
        for (sum, before, after) in parts {
            sum.subtract(before);
            sum.add(after);
        }
    }
}

impl QueueAccount {
    pub(crate) fn floors(&self) -> Floors<'_> {
        Floors::new(&self.queue, &self.limits, &self.entitlement)
    }

    pub(crate) fn has_waiting(&self) -> bool {
        !self.shapes.is_empty()
    }

    pub(crate) fn is_capped(&self) -> bool {
        !self.limits.cap.is_empty() || !self.limits.user_cap.is_empty()
    }

    /// `level` is its parent's.
    fn load(&self, level: &Level, usage: &Resources, request: &Resources, capacity: &Resources) -> Ratio {
        let weight = self.queue.settings.weight;
        if self.queue.leaf {
            load(usage, request, capacity, weight)
        } else {
            level.load(usage, request, capacity, weight)
        }
    }

    fn entitle(&mut self, entitlement: Entitlement) {
        self.owed = self.limits.guarantee.up_to(&entitlement.share);
        self.entitlement = entitlement;
    }
}

impl Accounts {
    pub(crate) fn new(pool: Name, capacity: Resources) -> Self {
        Self {
            pool,
            capacity,
            shapes: Shapes::default(),
            queues: FxHashMap::default(),
            users: Slab::new(),
            namesakes: FxHashMap::default(),
            jobs: FxHashMap::default(),
            stirred: BTreeSet::new(),
            relieved: BTreeSet::new(),
            retired: Vec::new(),
            doubts: Doubts::default(),
            gpu_tasks: BTreeMap::new(),
        }
    }

    pub(crate) fn pool(&self) -> &Name {
        &self.pool
    }

    pub(crate) fn capacity(&self) -> &Resources {
        &self.capacity
    }

    pub(crate) fn entitlement(&self, queue: QueueId) -> Option<&Entitlement> {
        self.queues.get(&queue).map(|account| &account.entitlement)
    }

    /// The load that the queue would have among its siblings with this usage.
    pub(crate) fn load_of(&self, account: &QueueAccount, usage: &Resources, request: &Resources) -> Ratio {
        match account.queue.parent.filter(|_| !account.queue.leaf).and_then(|parent| self.queues.get(&parent))
        {
            Some(parent) => account.load(&parent.level, usage, request, &self.capacity),
            None => load(usage, request, &self.capacity, account.queue.settings.weight),
        }
    }

    /// A queue's account, its parent's, and so on up to the root.
    pub(crate) fn lineage(&self, queue: QueueId) -> impl Iterator<Item = &QueueAccount> {
        std::iter::successors(self.queues.get(&queue), |account| self.queues.get(&account.queue.parent?))
    }

    /// Makes the job's account match the state. `None` for a job that has no business in this pool.
    pub(crate) fn read_job(
        &mut self,
        id: JobId,
        job: Option<&Job>,
        may_start: impl Fn(&Job, u32) -> bool,
        queues: &Queues,
    ) {
        let Some(job) = job else { return self.close_job(id) };
        if self.jobs.get(&id).is_none_or(|account| !Arc::ptr_eq(&account.spec, &job.spec)) {
            // Before a driven job's old account is closed, so that its user's stays.
            let user = self.open_user(job, queues);
            self.close_job(id);
            let account = |(spec, group): (&GroupSpec, u32)| {
                let filter =
                    || job.spec.filter(group, queues.ancestors(job.queue).map(|queue| &queue.settings));
                let kind = (spec.request.get(&Resource::Gpu) > 0)
                    .then(|| Arc::new((spec.request.clone(), filter())));
                GroupAccount { kind, ..GroupAccount::default() }
            };
            let groups = job.spec.groups.iter().zip(0..).map(account).collect();
            let submitted_at = job.submitted_at;
            self.jobs.insert(
                id,
                JobAccount { spec: job.spec.clone(), submitted_at, user, stakes: Stakes::default(), groups },
            );
        }
        let is_ready = |at: u32| job.groups[at as usize].startable() == job.spec.groups[at as usize].count;
        let waiting = |at: usize| match job.spec.gang_of(at as u32) {
            Some(gang) if gang.start != at as u32 => 0,
            _ if !may_start(job, at as u32) => 0,
            Some(mut gang) => gang.all(is_ready).into(),
            None => job.groups[at].startable(),
        };
        let pool = self.pool.clone();
        self.update(id, |at, _| Tasks { here: job.groups[at].task_usage(&pool), waiting: waiting(at) });
    }

    /// Writes a decision about one group into the accounts.
    pub(crate) fn amend(&mut self, job: JobId, group: u32, change: impl Fn(&mut Tasks)) {
        self.amend_unit(job, |at, tasks| {
            if at == group {
                change(tasks)
            }
        });
    }

    /// The same, of each of the job's groups.
    pub(crate) fn amend_unit(&mut self, job: JobId, change: impl Fn(u32, &mut Tasks)) {
        self.update(job, |at, mut tasks| {
            change(at as u32, &mut tasks);
            tasks
        });
    }

    /// Gives each of the job's groups the counts that `recount` makes of its present ones.
    fn update(&mut self, id: JobId, recount: impl Fn(usize, Tasks) -> Tasks) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let user = &mut self.users[job.user];
        let mut stakes = Stakes::default();
        let mut changed = false;
        for (at, (group, spec)) in job.groups.iter().zip(&job.spec.groups).enumerate() {
            let tasks = recount(at, group.tasks);
            changed |= tasks != group.tasks;
            stakes.add(&spec.request, tasks.here);
        }
        if !changed {
            return;
        }
        let leaf = self.queues[&user.leaf].queue.clone();
        for (at, group) in job.groups.iter_mut().enumerate() {
            let tasks = recount(at, group.tasks);
            let before = std::mem::replace(&mut group.tasks, tasks);
            if let Some(kind) = &group.kind {
                let count = |tasks: Tasks| u64::from(tasks.waiting) + u64::from(tasks.here.live);
                match self.gpu_tasks.remove(kind).unwrap_or(0) + count(tasks) - count(before) {
                    0 => {}
                    tasks => drop(self.gpu_tasks.insert(kind.clone(), tasks)),
                }
            }
            let shape = match group.filed {
                Some(filed) => filed.line.shape,
                None if tasks.waiting > 0 => {
                    let above =
                        || self.queues[&leaf.id].path.iter().rev().map(|id| &self.queues[id].queue.settings);
                    self.shapes
                        .acquire(Need::new(&job.spec, at as u32, |group| job.spec.filter(group, above())))
                }
                None => continue,
            };
            let offer = (tasks.waiting > 0).then(|| Offer {
                class: -i64::from(job.spec.priority),
                load: turns::job_load(
                    &leaf.settings,
                    (&stakes.usage, job.submitted_at),
                    self.shapes.need(shape),
                    &self.capacity,
                ),
                priority: Reverse(job.spec.priority),
                job: id,
                group: at as u32,
                line: LineId { user: job.user, shape },
            });
            let had_line = user.lines.contains_key(&shape);
            let line = user.lines.entry(shape).or_default();
            line.waiting = line.waiting + u64::from(tasks.waiting) - u64::from(before.waiting);
            line.offers.refile(&mut group.filed, offer);
            user.refile_line(shape);
            if had_line != user.lines.contains_key(&shape) {
                count_line(&mut self.queues, user.leaf, shape, !had_line);
            }
            if offer.is_none() {
                self.shapes.release(shape);
            }
        }
        match (job.stakes.usage.is_zero(), stakes.usage.is_zero()) {
            (true, false) => drop(user.running.insert(id)),
            (false, true) => drop(user.running.remove(&id)),
            _ => {}
        }
        let before = std::mem::replace(&mut job.stakes, stakes.clone());
        let user = job.user;
        self.shift_stakes(user, &before, &stakes);
        self.refile_user(user);
    }

    pub(crate) fn adopt(&mut self, division: Division) {
        for (queue, entitlement) in division.entitlements {
            if let Some(account) = self.queues.get_mut(&queue) {
                account.entitle(entitlement);
            }
        }
        if let Some(parent) =
            self.queues.get_mut(&division.parent).filter(|parent| parent.level != division.level)
        {
            parent.level = division.level;
            for child in parent.subtrees.clone() {
                self.refile_queue(child);
            }
            self.refile_lineage(division.parent);
        }
    }

    /// Notes that a queue is gone. Its account stays until its last jobs have been read.
    pub(crate) fn retire(&mut self, queue: QueueId) {
        self.retired.push(queue);
    }

    pub(crate) fn close_retired(&mut self) {
        for id in std::mem::take(&mut self.retired) {
            self.stirred.remove(&id);
            self.set_asks(id, BTreeSet::new());
            let parent = self.queues.remove(&id).and_then(|account| account.queue.parent);
            if let Some(parent) = parent.and_then(|parent| self.queues.get_mut(&parent)) {
                parent.subtrees.remove(&id);
            }
        }
    }

    /// Replaces what a leaf's waiting tasks ask for, there and above.
    pub(crate) fn set_asks(&mut self, leaf: QueueId, asks: BTreeSet<Resources>) {
        let Some(account) =
            self.queues.get(&leaf).filter(|account| account.queue.leaf && !account.asks.keys().eq(&asks))
        else {
            return;
        };
        let before: Vec<_> = account.asks.keys().cloned().collect();
        for queue in account.path.clone() {
            let Some(account) = self.queues.get_mut(&queue) else { continue };
            asks.iter().for_each(|ask| *account.asks.entry(ask.clone()).or_default() += 1);
            account.asks.retain(|ask, leaves| {
                *leaves -= u32::from(before.contains(ask));
                *leaves > 0
            });
        }
    }

    pub(crate) fn forget_entitlements(&mut self) {
        self.queues.values_mut().for_each(|account| account.entitle(Entitlement::default()));
    }

    fn open_user(&mut self, job: &Job, queues: &Queues) -> UserId {
        let mut subtree = None;
        for queue in queues.ancestors(job.queue) {
            let account = self.queues.entry(queue.id).or_insert_with(|| QueueAccount {
                queue: queue.clone(),
                limits: QueueLimits::new(&queue.settings, queues.rules(), &self.pool, &self.capacity),
                path: queues
                    .ancestors(queue.id)
                    .map(|above| above.id)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .rev()
                    .collect(),
                stakes: Stakes::default(),
                users: BTreeMap::new(),
                owed: Limit::default(),
                asks: BTreeMap::new(),
                shapes: BTreeMap::new(),
                entitlement: Entitlement::default(),
                level: Level::default(),
                subtrees: BTreeSet::new(),
                offers: Lanes::default(),
                filed: Lanes::default(),
                parked: BTreeSet::new(),
            });
            account.subtrees.extend(subtree);
            subtree = (!queue.leaf).then_some(queue.id);
        }
        let leaf = self.queues.get_mut(&job.queue).expect("a live job's queue exists");
        let user = *leaf.users.entry(job.user.clone()).or_insert_with(|| {
            let id = self.users.insert(UserAccount {
                name: job.user.clone(),
                leaf: job.queue,
                jobs: 0,
                running: BTreeSet::new(),
                stakes: Stakes::default(),
                lines: BTreeMap::new(),
                offers: Lanes::default(),
                filed: Lanes::default(),
            });
            self.namesakes.entry(job.user.clone()).or_default().push(id);
            id
        });
        self.users[user].jobs += 1;
        user
    }

    fn close_job(&mut self, id: JobId) {
        self.update(id, |_, _| Tasks::default());
        let Some(job) = self.jobs.remove(&id) else { return };
        self.users[job.user].jobs -= 1;
        if self.users[job.user].jobs == 0 {
            let user = self.users.remove(job.user);
            if let Some(leaf) = self.queues.get_mut(&user.leaf) {
                leaf.users.remove(&user.name);
            }
            if let Some(namesakes) = self.namesakes.get_mut(&user.name) {
                namesakes.retain(|id| *id != job.user);
                if namesakes.is_empty() {
                    self.namesakes.remove(&user.name);
                }
            }
        }
    }

    /// Carries a job's change of usage up to the root.
    fn shift_stakes(&mut self, user: UserId, before: &Stakes, after: &Stakes) {
        let fell = !before.committed().fits_in(&after.committed());
        let user = &mut self.users[user];
        user.stakes.shift(before, after);
        self.stirred.insert(user.leaf);
        let mut next = Some(user.leaf);
        while let Some(account) = next.and_then(|queue| self.queues.get_mut(&queue)) {
            account.stakes.shift(before, after);
            if fell && !account.parked.is_empty() {
                self.relieved.insert(account.queue.id);
            }
            next = account.queue.parent;
        }
    }
}

fn count_line(queues: &mut FxHashMap<QueueId, QueueAccount>, leaf: QueueId, shape: ShapeId, opens: bool) {
    let mut next = Some(leaf);
    while let Some(account) = next.and_then(|queue| queues.get_mut(&queue)) {
        let lines = account.shapes.entry(shape).or_default();
        *lines = if opens { *lines + 1 } else { *lines - 1 };
        if *lines == 0 {
            account.shapes.remove(&shape);
        }
        next = account.queue.parent;
    }
}

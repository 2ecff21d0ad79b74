//! Opens, updates and closes accounts, as jobs change in the state and as decisions are made.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{Filter, GroupSpec, JobId, QueueId, Resource};
use allot_state::{Job, Queues, State};
use rustc_hash::FxHashMap;

use super::Accounts;
use super::records::{GroupAccount, JobAccount, QueueAccount, Tasks, Usage, UserAccount};
use crate::bounds::{Entitlement, Limit, QueueLimits};
use crate::dominant_share::Contention;
use crate::ledger::ask::{Ask, ByState, LineId, ShapeId, UserId};
use crate::need::Need;
use crate::order::job_score;

impl Accounts {
    /// Makes the job's account match the state. `job` is `None` if the job can neither run nor start in this
    /// pool.
    pub(crate) fn read_job(
        &mut self,
        id: JobId,
        job: Option<&Job>,
        may_start: impl Fn(&Job, u32) -> bool,
        state: &State,
    ) {
        let Some(job) = job else { return self.close_job(id) };
        if self.jobs.get(&id).is_none_or(|account| !Arc::ptr_eq(&account.spec, &job.spec)) {
            // A driven job's spec can change. The user is opened before the job's old account is closed, so
            // that the user's account survives.
            let user = self.open_user(job, state.queues());
            self.close_job(id);
            let account = |(spec, group): (&GroupSpec, u32)| {
                let kind = (spec.request.get(&Resource::Gpu) > 0)
                    .then(|| Arc::new((spec.request.clone(), state.filter(job, group))));
                GroupAccount { kind, ..GroupAccount::default() }
            };
            let groups = job.spec.groups.iter().zip(0..).map(account).collect();
            let spec = job.spec.clone();
            let submitted_at = job.submitted_at;
            let owner = state.owner_class(job);
            self.jobs
                .insert(id, JobAccount { spec, submitted_at, owner, user, usage: Usage::default(), groups });
        }
        let is_ready = |at: u32| job.groups[at as usize].startable() == job.spec.groups[at as usize].count;
        let waiting = |at: u32| match job.spec.gang_of(at) {
            Some(gang) if gang.start != at => 0,
            _ if !may_start(job, at) => 0,
            Some(mut gang) => gang.all(is_ready).into(),
            None => job.groups[at as usize].startable(),
        };
        let pool = self.pool.clone();
        let here = |at: u32| job.groups[at as usize].task_usage(&pool);
        self.update_job(id, |at, tasks| *tasks = Tasks { here: here(at), waiting: waiting(at) });
    }

    /// Applies `change` to one group's task counts, to record a decision.
    pub(crate) fn update(&mut self, job: JobId, group: u32, change: impl Fn(&mut Tasks)) {
        self.update_job(job, |at, tasks| {
            if at == group {
                change(tasks)
            }
        });
    }

    /// Applies `change` to the task counts of each of the job's groups, and updates everything that depends on
    /// them.
    pub(crate) fn update_job(&mut self, id: JobId, change: impl Fn(u32, &mut Tasks)) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let user = &mut self.users[job.user];
        let mut usage = Usage::default();
        let mut changed = false;
        for ((group, spec), at) in job.groups.iter().zip(&job.spec.groups).zip(0..) {
            let mut tasks = group.tasks;
            change(at, &mut tasks);
            changed |= tasks != group.tasks;
            usage.add(&spec.request, tasks.here);
        }
        if !changed {
            return;
        }
        let leaf = self.queues[&user.leaf].queue.clone();
        for (group, at) in job.groups.iter_mut().zip(0..) {
            let before = group.tasks;
            change(at, &mut group.tasks);
            let tasks = group.tasks;
            if let Some(kind) = &group.kind {
                let count = |tasks: Tasks| u64::from(tasks.waiting) + u64::from(tasks.here.live);
                match self.gpu_tasks.remove(kind).unwrap_or(0) + count(tasks) - count(before) {
                    0 => {}
                    tasks => drop(self.gpu_tasks.insert(kind.clone(), tasks)),
                }
            }
            let shape = match group.indexed {
                Some(indexed) => indexed.line.shape,
                None if tasks.waiting > 0 => {
                    let above =
                        || self.queues[&leaf.id].path.iter().rev().map(|id| &self.queues[id].queue.settings);
                    let filter =
                        |group| Filter { owner: job.owner.clone(), ..job.spec.filter(group, above()) };
                    self.shapes.acquire(Need::new(&job.spec, at, filter))
                }
                None => continue,
            };
            let need = self.shapes.need(shape);
            let ask = (tasks.waiting > 0).then(|| Ask {
                class: -i64::from(job.spec.priority),
                score: job_score(&leaf.settings, &usage.projected, job.submitted_at, need, &self.capacity),
                priority: Reverse(job.spec.priority),
                job: id,
                group: at,
                line: LineId { user: job.user, shape },
            });
            let had_line = user.lines.contains_key(&shape);
            let line = user.lines.entry(shape).or_default();
            line.waiting = line.waiting + u64::from(tasks.waiting) - u64::from(before.waiting);
            line.asks.reindex(&mut group.indexed, ask);
            user.reindex_line(shape);
            if had_line != user.lines.contains_key(&shape) {
                count_line(&mut self.queues, user.leaf, shape, !had_line);
            }
            if ask.is_none() {
                self.shapes.release(shape);
            }
        }
        match (job.usage.projected.is_zero(), usage.projected.is_zero()) {
            (true, false) => drop(user.running.insert(id)),
            (false, true) => drop(user.running.remove(&id)),
            _ => {}
        }
        let before = std::mem::replace(&mut job.usage, usage.clone());
        let user = job.user;
        self.propagate_usage(user, &before, &usage);
        self.reindex_user(user);
    }

    fn open_user(&mut self, job: &Job, queues: &Queues) -> UserId {
        let mut subtree = None;
        for queue in queues.ancestors(job.queue) {
            let account = self.queues.entry(queue.id).or_insert_with(|| QueueAccount {
                queue: queue.clone(),
                limits: QueueLimits::new(queue, queues.rules(), &self.pool, &self.capacity),
                path: Vec::from_iter(queues.ancestors(queue.id)).iter().rev().map(|above| above.id).collect(),
                usage: Usage::default(),
                users: BTreeMap::new(),
                protected: Limit::default(),
                request_kinds: BTreeMap::new(),
                shapes: BTreeMap::new(),
                entitlement: Entitlement::default(),
                contention: Contention::default(),
                subtrees: BTreeSet::new(),
                asks: ByState::default(),
                indexed: ByState::default(),
                parked: BTreeSet::new(),
            });
            account.subtrees.extend(subtree);
            subtree = (!queue.leaf).then_some(queue.id);
        }
        let leaf = self.queues.get_mut(&job.queue).expect("a live job's queue exists");
        let user = *leaf.users.entry(job.user.clone()).or_insert_with(|| {
            let account = UserAccount { name: job.user.clone(), leaf: job.queue, ..Default::default() };
            let id = self.users.insert(account);
            self.users_by_name.entry(job.user.clone()).or_default().push(id);
            id
        });
        self.users[user].jobs += 1;
        user
    }

    fn close_job(&mut self, id: JobId) {
        self.update_job(id, |_, tasks| *tasks = Tasks::default());
        let Some(job) = self.jobs.remove(&id) else { return };
        self.users[job.user].jobs -= 1;
        if self.users[job.user].jobs == 0 {
            let user = self.users.remove(job.user);
            if let Some(leaf) = self.queues.get_mut(&user.leaf) {
                leaf.users.remove(&user.name);
            }
            if let Some(ids) = self.users_by_name.get_mut(&user.name) {
                ids.retain(|id| *id != job.user);
                if ids.is_empty() {
                    self.users_by_name.remove(&user.name);
                }
            }
        }
    }

    /// Applies a change in one job's usage to its user and to every queue up to the root.
    fn propagate_usage(&mut self, user: UserId, before: &Usage, after: &Usage) {
        let fell = !before.committed().fits_in(&after.committed());
        let user = &mut self.users[user];
        user.usage.replace(before, after);
        self.dirty_leaves.insert(user.leaf);
        let mut next = Some(user.leaf);
        while let Some(account) = next.and_then(|queue| self.queues.get_mut(&queue)) {
            account.usage.replace(before, after);
            if fell && !account.parked.is_empty() {
                self.usage_fell.insert(account.queue.id);
            }
            next = account.queue.parent;
        }
    }
}

/// Counts a line that opens or closes in the leaf and in every queue above it.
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

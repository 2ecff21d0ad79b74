//! Jobs, and the table of all jobs with its indexes.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use allot_model::format::Since;
use allot_model::limits::Limits;
use allot_model::{
    AttemptId, Dependency, Digest, GroupSpec, Identity, JobId, JobRef, JobSpec, Name, NodeId, Preempted,
    Progress, QueueId, QueuePath, TaskCounts, TaskId, Timestamp,
};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::constants::{AMBIGUOUS_JOBS_NAMED, FOLLOWERS_PER_JOB, PREEMPTIONS_KEPT_PER_JOB};
use crate::job_cost::spec_cost;
use crate::{Attempt, AttemptLog, AttemptRecord, Group, IdMap, Rejection, Results};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub spec: Arc<JobSpec>,
    pub user: Name,
    /// The user's role at the time of submission, and their groups, which determine the pools that the job may use.
    pub owner: Arc<Identity>,
    /// The adapter that submitted the job for the user.
    pub adapter: Option<Name>,
    pub queue: QueueId,
    /// The path is stored because a finished job may outlast its queue.
    pub queue_path: QueuePath,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub cancelled: bool,
    /// Whether the job was cancelled because it reached its `max_failures`.
    pub gave_up: bool,
    /// Whether the job's adapter may give it more tasks.
    pub open: bool,
    /// The spec's `after` dependencies, resolved to job ids at submission.
    pub after: Vec<Dependency<JobId>>,
    /// The spec's `after_each` dependency, resolved to a job id at submission.
    pub after_each: Option<JobId>,
    /// The `after` dependencies that the job still waits for.
    pub awaits: Vec<Dependency<JobId>>,
    pub unmet: Option<UnmetDependency>,
    /// Whether the job is past its `after` dependencies and the limits on running jobs. Until then it has no
    /// demand.
    pub admitted: bool,
    pub preemptions: u64,
    /// The most recent preemptions of the job's tasks, oldest first.
    pub preempted: Vec<Arc<Preempted>>,
    /// For each drained node, the blob in which it saved the logs of the job's attempts.
    pub logs: BTreeMap<NodeId, Digest>,
    /// The tasks of each group, in the same order as the spec's groups.
    pub groups: Vec<Group>,
    #[serde(with = "Since::<2>")]
    pub attempts: AttemptLog<AttemptRecord>,
    #[serde(with = "Since::<2>")]
    pub results: Results,
    /// The part of [`Self::cost`] that is for its tasks, as of the last change in their counts.
    #[serde(with = "Since::<2>")]
    pub(crate) tasks_cost: u32,
    /// The owner's [`User::number`](crate::User::number). It stays when the user is removed, and so tells this job
    /// from those of a later user with the same name. It is 0 if the job has not been live at version 2.
    #[serde(with = "Since::<2>")]
    pub user_number: u64,
}

/// The dependency that ended a job, and how the other job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnmetDependency {
    pub dependency: Dependency<JobId>,
    pub progress: Progress,
}

impl Job {
    pub fn is_live(&self) -> bool {
        self.finished_at.is_none()
    }

    pub fn is_held(&self) -> bool {
        self.is_live() && self.groups.iter().any(|group| group.is_held)
    }

    /// Whether no task runs, and none can start before the `after_each` job has made progress.
    pub(crate) fn waits_only_for_upstream(&self) -> bool {
        let is_idle = |group: &Group| {
            group.counts().running == 0
                && (group.is_blocked() || group.counts().waiting == group.unreleased())
        };
        self.after_each.is_some() && self.groups.iter().all(is_idle)
    }

    pub fn counts(&self) -> TaskCounts {
        self.groups.iter().map(Group::counts).sum()
    }

    /// A skipped group, such as one that runs only if another fails, does not affect the job's state.
    pub fn progress(&self) -> Progress {
        if self.spec.driven && self.counts().progress().is_finished() {
            return self.idle_driven_progress();
        }
        let counted = self.groups.iter().filter(|group| self.unmet.is_some() || !group.is_skipped());
        let counts: TaskCounts = counted.map(Group::counts).sum();
        match counts.progress() {
            // Tasks that were cancelled because of a failure must not hide that failure.
            Progress::Cancelled if counts.failed > 0 && (self.gave_up || !self.cancelled) => Progress::Failed,
            progress => progress,
        }
    }

    /// The state of a driven job that has no waiting or running task. If the job had a driver, only the
    /// driver's result counts.
    fn idle_driven_progress(&self) -> Progress {
        let drivers = self.groups.iter().zip(&self.spec.groups).filter(|(_, spec)| spec.driver);
        let drivers: TaskCounts = drivers.map(|(group, _)| group.counts()).sum();
        match self.started_at {
            _ if self.cancelled => Progress::Cancelled,
            Some(_) if self.open => Progress::Running,
            None if self.open => Progress::Waiting,
            None => Progress::Cancelled,
            Some(_) => if drivers.total() > 0 { drivers } else { self.counts() }.progress(),
        }
    }

    pub fn live_attempts(&self) -> impl Iterator<Item = (AttemptId, &Attempt)> {
        self.attempts_in(0..self.groups.len() as u32)
    }

    /// The live attempts of these groups.
    pub fn attempts_in(&self, groups: Range<u32>) -> impl Iterator<Item = (AttemptId, &Attempt)> {
        groups.filter(|group| (*group as usize) < self.groups.len()).flat_map(move |group| {
            let id = move |index, number| AttemptId { task: TaskId { job: self.id, group, index }, number };
            let live = self.groups[group as usize].live_attempts();
            live.map(move |(index, attempt)| (id(index, attempt.number), attempt))
        })
    }

    /// Returns the attempt only if it is live.
    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        self.groups.get(id.task.group as usize)?.live(id.task.index).filter(|live| live.number == id.number)
    }

    pub(crate) fn attempt_mut(&mut self, id: AttemptId) -> Option<&mut Attempt> {
        let group = self.groups.get_mut(id.task.group as usize)?;
        group.live_mut(id.task.index).filter(|live| live.number == id.number)
    }

    /// The outputs of other groups that the task receives. Each comes with its group's name and its task's
    /// index. The index is None if the groups are paired by `after_each`, since it is then the task's own.
    pub fn outputs_for(&self, task: TaskId) -> impl Iterator<Item = (&Name, Option<u32>, Digest)> {
        let spec = self.spec.groups.get(task.group as usize);
        let sources = spec.into_iter().flat_map(|spec| spec.outputs_of.iter().map(move |on| (spec, *on)));
        sources.flat_map(move |(spec, on)| {
            let is_paired = spec.after_each == Some(on);
            let name = &self.spec.groups[on as usize].name;
            let indexes = if is_paired { task.index..=task.index } else { 0..=u32::MAX };
            let outputs = self.groups[on as usize].outputs.range(indexes);
            outputs.map(move |(index, outputs)| (name, (!is_paired).then_some(*index), outputs.digest))
        })
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        for (group, spec) in self.groups.iter_mut().zip(&self.spec.groups) {
            group.rebuild_indexes(spec.count, self.cancelled);
        }
    }

    pub(crate) fn record_preemption(&mut self, record: Arc<Preempted>) {
        if self.preempted.len() >= PREEMPTIONS_KEPT_PER_JOB {
            self.preempted.remove(0);
        }
        self.preempted.push(record);
    }

    pub(crate) fn backoffs(&self) -> impl Iterator<Item = (Timestamp, TaskId)> {
        self.groups.iter().zip(0..).flat_map(move |(tasks, group)| {
            tasks.backoffs().map(move |(index, until)| (until, TaskId { job: self.id, group, index }))
        })
    }
}

/// The sums over some live jobs that the limits on a user apply to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    jobs: usize,
    launch_bytes: usize,
    cost: usize,
}

impl Load {
    pub(crate) fn of_new(spec: &JobSpec, owner: &Identity) -> Self {
        Self { jobs: 1, launch_bytes: spec.launch_bytes(), cost: spec_cost(spec, owner) }
    }

    pub(crate) fn of(job: &Job) -> Self {
        Self { jobs: 1, launch_bytes: job.spec.launch_bytes(), cost: job.cost() }
    }

    /// Version 1 counts only commands, environments and selectors.
    pub(crate) fn bytes(self, version: u32) -> usize {
        if version < 2 { self.launch_bytes } else { self.cost }
    }

    fn replace(&mut self, old: Self, new: Self) {
        self.jobs = self.jobs + new.jobs - old.jobs;
        self.launch_bytes = self.launch_bytes + new.launch_bytes - old.launch_bytes;
        self.cost = self.cost + new.cost - old.cost;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Jobs {
    last_id: JobId,
    by_id: IdMap<JobId, Arc<Job>>,
    #[serde(skip)]
    live: OrdSet<JobId>,
    #[serde(skip)]
    finished: OrdSet<(Timestamp, JobId)>,
    #[serde(skip)]
    finished_bytes: usize,
    /// Users with no live job are left out.
    #[serde(skip)]
    live_by_user: OrdMap<Name, Load>,
    /// The key, owner and id of each job that has a key.
    #[serde(skip)]
    keys: OrdSet<(Name, Name, JobId)>,
    /// Pairs of a job and another that waits for it with `after`.
    #[serde(skip)]
    dependents: OrdSet<(JobId, JobId)>,
    /// Pairs of a job and a live job that waits for it with `after_each`.
    #[serde(skip)]
    index_dependents: OrdSet<(JobId, JobId)>,
    /// The tasks that are backing off, in order of the log time at which the back-off ends.
    #[serde(skip)]
    pub(crate) backoffs: OrdSet<(Timestamp, TaskId)>,
}

impl Jobs {
    pub fn get(&self, id: JobId) -> Option<&Arc<Job>> {
        self.by_id.get(&id)
    }

    /// A key refers to `user`'s newest job with that key. If `user` has none, it refers to another user's
    /// job, unless that would be ambiguous.
    pub fn find(&self, job: &JobRef, user: &Name) -> Result<&Arc<Job>, Rejection> {
        let found = match job {
            JobRef::Id(id) => self.get(*id),
            JobRef::Key(key) => {
                let key = Name::from(key.as_str());
                match self.newest_with_key(&key, user) {
                    None => self.sole_with_key(key)?,
                    own => own,
                }
            }
        };
        found.ok_or_else(|| Rejection::NoSuchJob(job.clone()))
    }

    pub(crate) fn newest_of_each_owner(&self, key: &Name) -> impl Iterator<Item = &Arc<Job>> + use<'_> {
        let key = key.clone();
        let same_key = key.clone();
        let owner_after = move |user: &Name| {
            let (found, owner, _) = self.keys.get_next(&(key.clone(), user.clone(), JobId(u64::MAX)))?;
            (*found == key).then_some(owner)
        };
        let owners = std::iter::successors(owner_after(&Name::default()), move |owner| owner_after(owner));
        owners.filter_map(move |owner| self.newest_with_key(&same_key, owner))
    }

    /// Looks at each user's newest job with the key. Returns the only live one or, if none is live, the only
    /// one.
    fn sole_with_key(&self, key: Name) -> Result<Option<&Arc<Job>>, Rejection> {
        let mut jobs: Vec<_> = self.newest_of_each_owner(&key).collect();
        if jobs.iter().any(|job| job.is_live()) {
            jobs.retain(|job| job.is_live());
        }
        if jobs.len() <= 1 {
            return Ok(jobs.pop());
        }
        let first = jobs.iter().take(AMBIGUOUS_JOBS_NAMED).map(|job| (job.id, job.user.clone())).collect();
        Err(Rejection::AmbiguousKey { key, users: jobs.len() as u32, first })
    }

    pub fn spec_of(&self, attempt: AttemptId) -> Option<&GroupSpec> {
        self.get(attempt.task.job)?.spec.groups.get(attempt.task.group as usize)
    }

    pub fn all(&self) -> &IdMap<JobId, Arc<Job>> {
        &self.by_id
    }

    pub fn live(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.live_in(JobId(0)..=JobId(u64::MAX))
    }

    pub fn live_in(&self, ids: RangeInclusive<JobId>) -> impl DoubleEndedIterator<Item = &Arc<Job>> {
        self.live.range(ids).filter_map(|id| self.get(*id))
    }

    /// Visits every live job, unless the user has none.
    pub(crate) fn live_of(&self, user: &Name) -> impl Iterator<Item = &Arc<Job>> {
        self.live().filter(move |job| job.user == *user).take(self.load_of(user).jobs)
    }

    pub fn live_count(&self) -> usize {
        self.live.len()
    }

    pub fn live_count_of(&self, user: &Name) -> usize {
        self.load_of(user).jobs
    }

    pub(crate) fn load_of(&self, user: &Name) -> Load {
        self.live_by_user.get(user).copied().unwrap_or_default()
    }

    /// Checks that the cluster and the user may have one more live job.
    pub(crate) fn check_limits(&self, user: &Name, job: Load, version: u32) -> Result<(), Rejection> {
        let limits = Limits::at(version);
        let own = self.load_of(user);
        ensure!(self.live.len() < limits.live_jobs, Rejection::TooManyJobs);
        ensure!(own.jobs < limits.jobs_per_user, Rejection::TooManyJobsOf(user.clone()));
        let fits = own.bytes(version) + job.bytes(version) <= limits.launch_bytes_per_user;
        ensure!(fits, Rejection::TooManyBytesOf(user.clone()));
        Ok(())
    }

    /// Checks that the user's bytes stay within the limit, or do not grow, if `spec` replaces the job's.
    pub(crate) fn check_growth(&self, job: &Job, spec: &JobSpec, version: u32) -> Result<(), Rejection> {
        let bytes = self.load_of(&job.user).bytes(version);
        let [old, new] = [&*job.spec, spec].map(|spec| Load::of_new(spec, &job.owner).bytes(version));
        let allowed = Limits::at(version).launch_bytes_per_user.max(bytes);
        ensure!(bytes + new <= allowed + old, Rejection::TooManyBytesOf(job.user.clone()));
        Ok(())
    }

    /// Checks that the user may have one more live job, with this spec, that follows `upstream` index by index.
    pub(crate) fn check_followers(
        &self,
        upstream: Option<JobId>,
        user: &Name,
        spec: &JobSpec,
        version: u32,
    ) -> Result<(), Rejection> {
        let Some(upstream) = upstream.filter(|_| version >= 2) else { return Ok(()) };
        let others = self.index_dependents_of(upstream).into_iter().filter_map(|id| self.get(id));
        let groups: usize = others.filter(|job| job.user == *user).map(|job| job.groups.len()).sum();
        ensure!(groups + spec.groups.len() <= FOLLOWERS_PER_JOB, Rejection::TooManyFollowers(upstream));
        Ok(())
    }

    /// Replaces a live job's spec. `update_groups` must make the job's groups match the new spec.
    pub(crate) fn replace_spec(
        &mut self,
        id: JobId,
        spec: JobSpec,
        update_groups: impl FnOnce(&mut Vec<Group>, &JobSpec),
    ) {
        let Some(job) = self.by_id.get_mut(&id).map(Arc::make_mut) else { return };
        if let Some(load) = self.live_by_user.get_mut(&job.user) {
            load.replace(Load::of_new(&job.spec, &job.owner), Load::of_new(&spec, &job.owner));
        }
        update_groups(&mut job.groups, &spec);
        job.spec = spec.into();
    }

    /// Gives a live job's owner other groups.
    pub(crate) fn replace_owner(&mut self, id: JobId, owner: Identity) {
        let Some(job) = self.by_id.get_mut(&id).map(Arc::make_mut) else { return };
        if let Some(load) = self.live_by_user.get_mut(&job.user) {
            load.replace(Load::of_new(&job.spec, &job.owner), Load::of_new(&job.spec, &owner));
        }
        job.owner = owner.into();
    }

    /// Brings the cost of a live job's tasks up to date.
    pub(crate) fn update_cost(&mut self, id: JobId) {
        let Some((old, new)) = self.get(id).map(|job| (job.tasks_cost, job.measure_tasks())) else { return };
        if old != new
            && let Some(job) = self.by_id.get_mut(&id).map(Arc::make_mut)
            && let Some(load) = self.live_by_user.get_mut(&job.user)
        {
            job.tasks_cost = new;
            load.cost = load.cost + new as usize - old as usize;
        }
    }

    /// Makes a live job wait for one of its `after` dependencies again.
    pub(crate) fn await_again(&mut self, id: JobId, dependency: Dependency<JobId>) {
        if let Some(job) = self.get_mut(id).filter(|job| !job.awaits.contains(&dependency)) {
            job.awaits.push(dependency);
            self.dependents.insert((dependency.on, id));
        }
    }

    /// The sum of [`Job::cost`] over the finished jobs in memory.
    pub fn finished_bytes(&self) -> usize {
        self.finished_bytes
    }

    /// The finished jobs, in the order in which they finished.
    pub fn finished(&self) -> &OrdSet<(Timestamp, JobId)> {
        &self.finished
    }

    /// The log time at which the next back-off ends.
    pub fn next_backoff(&self) -> Option<Timestamp> {
        self.backoffs.get_min().map(|(until, _)| *until)
    }

    pub fn newest_with_key(&self, key: &Name, user: &Name) -> Option<&Arc<Job>> {
        let (found_key, found_user, id) =
            self.keys.get_prev(&(key.clone(), user.clone(), JobId(u64::MAX)))?;
        self.get(*id).filter(|_| found_key == key && found_user == user)
    }

    pub(crate) fn has_had_any(&self) -> bool {
        self.last_id != JobId::default()
    }

    /// Skips the job ids and attempt numbers that a lost stretch of history may have used.
    pub(crate) fn skip_ahead(&mut self, ids: u64, attempts: u32, cluster_version: u32) {
        self.last_id.0 = self.last_id.0.saturating_add(ids);
        // A finished job may have been retried in that stretch too. Version 1 overlooks this.
        let finished = self.finished.iter().map(|(_, id)| *id).filter(|_| cluster_version >= 2);
        for id in Vec::from_iter(self.live.iter().copied().chain(finished)) {
            if let Some(job) = self.get_mut(id) {
                job.groups.iter_mut().for_each(|group| group.skip_attempts(attempts));
            }
        }
    }

    /// The highest id that any job has had.
    pub fn last_id(&self) -> JobId {
        self.last_id
    }

    pub(crate) fn next_id(&self) -> JobId {
        JobId(self.last_id.0 + 1)
    }

    pub(crate) fn get_mut(&mut self, id: JobId) -> Option<&mut Job> {
        self.by_id.get_mut(&id).map(Arc::make_mut)
    }

    pub(crate) fn insert(&mut self, mut job: Job) {
        // All of a user's jobs share one copy of the name, to save memory.
        if let Some((user, _)) = self.live_by_user.get_key_value(&job.user) {
            job.user = user.clone();
        }
        self.last_id = self.last_id.max(job.id);
        match job.finished_at {
            Some(time) => {
                self.finished.insert((time, job.id));
                self.finished_bytes += job.cost();
            }
            None => {
                self.live.insert(job.id);
                self.index_dependents.extend(job.after_each.map(|upstream| (upstream, job.id)));
                self.live_by_user
                    .entry(job.user.clone())
                    .or_default()
                    .replace(Load::default(), Load::of(&job));
            }
        }
        self.keys.extend(key_entry(&job));
        self.dependents.extend(job.awaits.iter().map(|dependency| (dependency.on, job.id)));
        self.backoffs.extend(job.backoffs());
        self.by_id.insert(job.id, Arc::new(job));
    }

    pub(crate) fn finish(&mut self, id: JobId, now: Timestamp) {
        let Some(job) = self.by_id.get_mut(&id).map(Arc::make_mut) else { return };
        job.finished_at = Some(now);
        for dependency in std::mem::take(&mut job.awaits) {
            self.dependents.remove(&(dependency.on, id));
        }
        if let Some(upstream) = job.after_each {
            self.index_dependents.remove(&(upstream, id));
        }
        self.live.remove(&id);
        self.finished.insert((now, id));
        let own = Load::of(job);
        self.finished_bytes += own.cost;
        if let Some(mut load) = self.live_by_user.remove(&job.user).filter(|load| load.jobs > 1) {
            load.replace(own, Load::default());
            self.live_by_user.insert(job.user.clone(), load);
        }
    }

    pub(crate) fn index_dependents_of(&self, id: JobId) -> Vec<JobId> {
        self.index_dependents
            .range((id, JobId(0))..=(id, JobId(u64::MAX)))
            .map(|(_, dependent)| *dependent)
            .collect()
    }

    pub(crate) fn take_dependents(&mut self, id: JobId) -> Vec<JobId> {
        let pairs = Vec::from_iter(self.dependents.range((id, JobId(0))..=(id, JobId(u64::MAX))).copied());
        pairs.iter().filter_map(|pair| self.dependents.remove(pair)).map(|(_, dependent)| dependent).collect()
    }

    /// Drops the job, unless it is live.
    pub(crate) fn purge(&mut self, id: JobId) {
        if let Some(time) = self.get(id).and_then(|job| job.finished_at)
            && let Some(job) = self.by_id.remove(&id)
        {
            self.finished.remove(&(time, id));
            self.finished_bytes -= job.cost();
            if let Some(entry) = key_entry(&job) {
                self.keys.remove(&entry);
            }
        }
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        let jobs = Vec::from_iter(std::mem::take(&mut self.by_id).values().cloned());
        for job in jobs {
            let mut job = Arc::unwrap_or_clone(job);
            job.rebuild_indexes();
            self.insert(job);
        }
    }
}

fn key_entry(job: &Job) -> Option<(Name, Name, JobId)> {
    Some((job.spec.key.clone()?, job.user.clone(), job.id))
}

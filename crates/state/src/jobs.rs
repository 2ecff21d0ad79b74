use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use allot_model::{
    AttemptId, Dependency, Digest, GroupSpec, Identity, JobId, JobRef, JobSpec, Name, NodeId, Preempted,
    Progress, QueueId, QueuePath, TaskCounts, TaskId, Timestamp, limits,
};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::{Attempt, Group, IdMap, Rejection};

const CANDIDATES_NAMED: usize = 8;
const PREEMPTIONS_REMEMBERED: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub spec: Arc<JobSpec>,
    pub user: Name,
    /// The user as they were when they submitted it, which says which pools are open to it.
    pub owner: Arc<Identity>,
    /// The adapter that submitted it for them.
    pub adapter: Option<Name>,
    pub queue: QueueId,
    /// Kept here because a finished job may outlast its queue.
    pub queue_path: QueuePath,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub cancelled: bool,
    /// It was cancelled by its `max_failures`.
    pub gave_up: bool,
    /// Its adapter may give it more tasks.
    pub open: bool,
    /// The jobs that its spec names, as they were found.
    pub after: Vec<Dependency<JobId>>,
    pub follows: Option<JobId>,
    /// The jobs that it still waits for.
    pub awaits: Vec<Dependency<JobId>>,
    pub unmet: Option<UnmetDependency>,
    /// Past those, and the limits on running jobs. Until then it has no demand.
    pub admitted: bool,
    pub preemptions: u64,
    /// The latest of its tasks to be preempted, oldest first.
    pub preempted: Vec<Arc<Preempted>>,
    /// The blob in which each drained node has saved the output of its attempts there.
    pub logs: BTreeMap<NodeId, Digest>,
    /// One for each of the spec's.
    pub groups: Vec<Group>,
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

    pub fn counts(&self) -> TaskCounts {
        self.groups.iter().map(Group::counts).sum()
    }

    /// A group that was skipped, such as one for when another fails, does not count against it.
    pub fn progress(&self) -> Progress {
        if self.spec.driven && self.counts().progress().is_finished() {
            return self.progress_at_rest();
        }
        let counted = self.groups.iter().filter(|group| self.unmet.is_some() || !group.is_skipped());
        let counts: TaskCounts = counted.map(Group::counts).sum();
        match counts.progress() {
            // What a failure has cut short does not hide it.
            Progress::Cancelled if counts.failed > 0 && (self.gave_up || !self.cancelled) => Progress::Failed,
            progress => progress,
        }
    }

    /// Of a driven job with no task that waits or runs. If it had a driver, that answers for the rest.
    fn progress_at_rest(&self) -> Progress {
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
        groups.filter_map(|group| Some((self.groups.get(group as usize)?, group))).flat_map(
            move |(tasks, group)| {
                tasks.live_attempts().map(move |(index, attempt)| {
                    (
                        AttemptId { task: TaskId { job: self.id, group, index }, number: attempt.number },
                        attempt,
                    )
                })
            },
        )
    }

    /// `None` unless it is live.
    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        self.groups.get(id.task.group as usize)?.live(id.task.index).filter(|live| live.number == id.number)
    }

    pub(crate) fn attempt_mut(&mut self, id: AttemptId) -> Option<&mut Attempt> {
        self.groups
            .get_mut(id.task.group as usize)?
            .live_mut(id.task.index)
            .filter(|live| live.number == id.number)
    }

    /// What other groups have left that the task is to be given: each with its group, and its index unless that is the task's own.
    pub fn outputs_for(&self, task: TaskId) -> impl Iterator<Item = (&Name, Option<u32>, Digest)> {
        let own = self.spec.groups.get(task.group as usize);
        own.into_iter()
            .flat_map(|own| own.outputs_of.iter().map(move |on| (*on as usize, own.after_each == Some(*on))))
            .flat_map(move |(on, is_paired)| {
                let outputs = self.groups[on].outputs.range(if is_paired {
                    task.index..=task.index
                } else {
                    0..=u32::MAX
                });
                outputs.map(move |(index, outputs)| {
                    (&self.spec.groups[on].name, (!is_paired).then_some(*index), outputs.digest)
                })
            })
    }

    pub(crate) fn remember(&mut self, record: Arc<Preempted>) {
        if self.preempted.len() >= PREEMPTIONS_REMEMBERED {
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
    /// Each user's live jobs and their launch bytes. No zeros.
    #[serde(skip)]
    loads: OrdMap<Name, (usize, usize)>,
    /// Key, owner and id.
    #[serde(skip)]
    keys: OrdSet<(Name, Name, JobId)>,
    /// A job, and one that waits for it.
    #[serde(skip)]
    dependents: OrdSet<(JobId, JobId)>,
    /// A job, and a live one that goes with it index by index.
    #[serde(skip)]
    followers: OrdSet<(JobId, JobId)>,
    /// By the log time at which each ends.
    #[serde(skip)]
    pub(crate) backoffs: OrdSet<(Timestamp, TaskId)>,
}

impl Jobs {
    pub fn get(&self, id: JobId) -> Option<&Arc<Job>> {
        self.by_id.get(&id)
    }

    /// A key means `user`'s newest job with that key. Failing that it means another user's, unless that
    /// would be a guess.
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
        let (key, same_key) = (key.clone(), key.clone());
        let owner_after = move |user: &Name| {
            let (found, owner, _) = self.keys.get_next(&(key.clone(), user.clone(), JobId(u64::MAX)))?;
            (*found == key).then_some(owner)
        };
        let owners = std::iter::successors(owner_after(&Name::default()), move |owner| owner_after(owner));
        owners.filter_map(move |owner| self.newest_with_key(&same_key, owner))
    }

    /// Of each user's newest job with the key, the only live one, or else the only one.
    fn sole_with_key(&self, key: Name) -> Result<Option<&Arc<Job>>, Rejection> {
        let mut jobs: Vec<_> = self.newest_of_each_owner(&key).collect();
        if jobs.iter().any(|job| job.is_live()) {
            jobs.retain(|job| job.is_live());
        }
        if jobs.len() <= 1 {
            return Ok(jobs.pop());
        }
        let first = jobs.iter().take(CANDIDATES_NAMED).map(|job| (job.id, job.user.clone())).collect();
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

    pub fn live_count(&self) -> usize {
        self.live.len()
    }

    /// Whether the user may have one more live job, such as this.
    pub(crate) fn check_room(&self, user: &Name, spec: &JobSpec) -> Result<(), Rejection> {
        let (jobs, bytes) = self.loads.get(user).copied().unwrap_or_default();
        if self.live.len() >= limits::LIVE_JOBS {
            Err(Rejection::TooManyJobs)
        } else if jobs >= limits::JOBS_PER_USER {
            Err(Rejection::TooManyJobsOf(user.clone()))
        } else if bytes + spec.launch_bytes() > limits::LAUNCH_BYTES_PER_USER {
            Err(Rejection::TooManyBytesOf(user.clone()))
        } else {
            Ok(())
        }
    }

    pub(crate) fn check_growth(&self, job: &Job, spec: &JobSpec) -> Result<(), Rejection> {
        let (_, bytes) = self.loads.get(&job.user).copied().unwrap_or_default();
        let fits =
            bytes + spec.launch_bytes() <= limits::LAUNCH_BYTES_PER_USER.max(bytes) + job.spec.launch_bytes();
        fits.then_some(()).ok_or_else(|| Rejection::TooManyBytesOf(job.user.clone()))
    }

    /// Of a live job. `follow` makes its groups match.
    pub(crate) fn respecify(
        &mut self,
        id: JobId,
        spec: JobSpec,
        follow: impl FnOnce(&mut Vec<Group>, &JobSpec),
    ) {
        let Some(job) = self.by_id.get_mut(&id).map(Arc::make_mut) else { return };
        if let Some((_, bytes)) = self.loads.get_mut(&job.user) {
            *bytes = *bytes + spec.launch_bytes() - job.spec.launch_bytes();
        }
        follow(&mut job.groups, &spec);
        job.spec = spec.into();
    }

    /// The launch bytes of the finished jobs that are kept.
    pub fn finished_bytes(&self) -> usize {
        self.finished_bytes
    }

    /// In the order in which they finished.
    pub fn finished(&self) -> &OrdSet<(Timestamp, JobId)> {
        &self.finished
    }

    /// The log time at which the next back-off ends.
    pub fn next_backoff(&self) -> Option<Timestamp> {
        self.backoffs.get_min().map(|(until, _)| *until)
    }

    pub(crate) fn newest_with_key(&self, key: &Name, user: &Name) -> Option<&Arc<Job>> {
        let (found_key, found_user, id) =
            self.keys.get_prev(&(key.clone(), user.clone(), JobId(u64::MAX)))?;
        self.get(*id).filter(|_| found_key == key && found_user == user)
    }

    pub(crate) fn has_had_any(&self) -> bool {
        self.last_id != JobId::default()
    }

    /// Skips the job ids and the attempts' numbers that a lost stretch of history may have used.
    pub(crate) fn skip_ahead(&mut self, ids: u64, attempts: u32) {
        self.last_id.0 = self.last_id.0.saturating_add(ids);
        for id in self.live.clone() {
            self.get_mut(id)
                .into_iter()
                .flat_map(|job| &mut job.groups)
                .for_each(|group| group.skip_attempts(attempts));
        }
    }

    pub(crate) fn next_id(&self) -> JobId {
        JobId(self.last_id.0 + 1)
    }

    pub(crate) fn get_mut(&mut self, id: JobId) -> Option<&mut Job> {
        self.by_id.get_mut(&id).map(Arc::make_mut)
    }

    pub(crate) fn insert(&mut self, mut job: Job) {
        // One copy of the name serves all the user's jobs.
        if let Some((user, _)) = self.loads.get_key_value(&job.user) {
            job.user = user.clone();
        }
        self.last_id = self.last_id.max(job.id);
        match job.finished_at {
            Some(time) => {
                self.finished.insert((time, job.id));
                self.finished_bytes += job.spec.launch_bytes();
            }
            None => {
                self.live.insert(job.id);
                self.followers.extend(job.follows.map(|leader| (leader, job.id)));
                let (jobs, bytes) = self.loads.entry(job.user.clone()).or_default();
                *jobs = *jobs + 1;
                *bytes = *bytes + job.spec.launch_bytes();
            }
        }
        self.keys.extend(key_entry(&job));
        self.dependents.extend(job.awaits.iter().map(|dependency| (dependency.on, job.id)));
        self.backoffs.extend(job.backoffs());
        self.by_id.insert(job.id, Arc::new(job));
    }

    pub(crate) fn finish(&mut self, id: JobId, now: Timestamp) {
        if let Some(job) = self.get_mut(id) {
            job.finished_at = Some(now);
            let user = job.user.clone();
            let own_bytes = job.spec.launch_bytes();
            let leader = job.follows;
            for dependency in std::mem::take(&mut job.awaits) {
                self.dependents.remove(&(dependency.on, id));
            }
            leader.into_iter().for_each(|leader| _ = self.followers.remove(&(leader, id)));
            self.live.remove(&id);
            self.finished.insert((now, id));
            self.finished_bytes += own_bytes;
            if let Some((jobs @ 2.., bytes)) = self.loads.remove(&user) {
                self.loads.insert(user, (jobs - 1, bytes - own_bytes));
            }
        }
    }

    pub(crate) fn followers_of(&self, id: JobId) -> Vec<JobId> {
        self.followers.range((id, JobId(0))..=(id, JobId(u64::MAX))).map(|(_, follower)| *follower).collect()
    }

    pub(crate) fn take_dependents(&mut self, id: JobId) -> Vec<JobId> {
        let pairs = Vec::from_iter(self.dependents.range((id, JobId(0))..=(id, JobId(u64::MAX))).copied());
        pairs.iter().filter_map(|pair| self.dependents.remove(pair)).map(|(_, dependent)| dependent).collect()
    }

    /// Drops the job, unless it is live.
    pub(crate) fn forget(&mut self, id: JobId) {
        if let Some(time) = self.get(id).and_then(|job| job.finished_at)
            && let Some(job) = self.by_id.remove(&id)
        {
            self.finished.remove(&(time, id));
            self.finished_bytes -= job.spec.launch_bytes();
            if let Some(entry) = key_entry(&job) {
                self.keys.remove(&entry);
            }
        }
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        let jobs = Vec::from_iter(std::mem::take(&mut self.by_id).values().cloned());
        for job in jobs {
            let mut job = Arc::unwrap_or_clone(job);
            for (group, spec) in job.groups.iter_mut().zip(&job.spec.groups) {
                group.rebuild_indexes(spec.count, job.cancelled);
            }
            self.insert(job);
        }
    }
}

fn key_entry(job: &Job) -> Option<(Name, Name, JobId)> {
    Some((job.spec.key.clone()?, job.user.clone(), job.id))
}

//! A job as it is stored. Every default is resolved, so that the job means the same to every release.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::dependency::check_order;
use crate::name::require;
use crate::quantity::check_duration;
use crate::words::words;
use crate::{
    Dependency, Digest, Filter, Indexes, Input, Invalid, JobRef, Labels, Name, QueuePath, QueueSettings,
    Resource, Resources, Sweep, check_identifier, check_text, limits,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: Name,
    /// A name that can be used in place of the id. It is unique among the owner's live jobs.
    pub key: Option<Name>,
    pub queue: Option<QueuePath>,
    /// A job with a higher priority goes first within its queue.
    pub priority: i32,
    /// The only pool that the job may use. None means every pool that is open to its owner.
    pub pool: Option<Name>,
    /// Placement rules and job filters can match these.
    pub labels: Labels,
    /// The jobs that this job waits for. A key refers to the job that has it at submission.
    pub after: Vec<Dependency<JobRef>>,
    /// Each task waits for the task with the same index in that job to succeed. A group's own `after_each`
    /// takes precedence.
    pub after_each: Option<JobRef>,
    /// When this many tasks have failed, the rest are cancelled.
    pub max_failures: Option<u32>,
    /// Whether all the groups form one gang.
    pub gang: bool,
    /// Whether an adapter drives the job. The adapter sizes the groups, and ended tasks are not replaced.
    pub driven: bool,
    pub groups: Vec<GroupSpec>,
    /// The server that accepts the job sets this.
    pub provenance: Provenance,
}

/// Identifies the call that submitted a job, so that attempts can be traced back to that call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance {
    pub request: crate::RequestId,
    /// A W3C `traceparent`, if the server exports spans.
    pub trace: Option<Name>,
}

/// A number of identical tasks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupSpec {
    pub name: Name,
    pub count: u32,
    /// The resources that each task asks for.
    pub request: Resources,
    /// The nodes that the tasks may use. [`JobSpec::filter`] adds the selectors of the job's queues.
    pub filter: Filter,
    /// The other groups that this group waits for, by position.
    pub after: Vec<Dependency<u32>>,
    /// Each task waits for the task with the same index in that group to succeed.
    pub after_each: Option<u32>,
    /// The groups whose outputs the tasks receive as inputs. The tasks also wait for those groups.
    pub outputs_of: Vec<u32>,
    /// The tasks' indexes, of which there are `count`. None means `0..count`.
    pub indexes: Option<Indexes>,
    pub max_running: Option<u32>,
    /// What the tasks run. Only a driven job is granted resources with nothing to launch.
    pub launch: Option<Launch>,
    pub retry: Retry,
    pub time_limit: Option<Duration>,
    /// The time from SIGTERM to SIGKILL, when a task is cancelled or reaches its time limit.
    pub grace: Duration,
    /// With `on_disconnect = "stop"`, how long a task may keep running after its node last reached a leader.
    /// The keeper and every leader read the value here, so they agree even if their own settings differ.
    pub lease: Option<Duration>,
    /// Whether the tasks start all together or not at all.
    pub gang: bool,
    /// Whether the rest of the job depends on this group, which is then preempted last.
    pub driver: bool,
}

words! {
    /// What a task does when a network partition disconnects its node from the servers.
    OnDisconnect {
        /// The task keeps running, and may overlap with the attempt that replaces it.
        Continue = "continue",
        Stop = "stop",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// The program and its arguments, passed through no shell.
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// An absolute path. None gives each attempt a new directory.
    pub workdir: Option<String>,
    /// Whether the submitter reads the output live. If so, a task that gets ahead of the reader waits for it.
    pub attached: bool,
    /// The inputs, sorted by name. They go in the attempt's own directory, even if there is a `workdir`.
    pub inputs: Vec<Input>,
    /// Paths or globs, relative to the directory in which the task runs. The files that they match are kept.
    pub outputs: Vec<String>,
    /// In a sweep, `command` and `outputs` are templates.
    pub sweep: Option<Sweep>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retry {
    /// How many more attempts a task gets after a failure.
    pub limit: u32,
    /// The wait before the first retry.
    pub backoff: Duration,
}

impl Default for Retry {
    fn default() -> Self {
        Self { limit: 0, backoff: Self::DEFAULT_BACKOFF }
    }
}

impl Retry {
    pub const DEFAULT_BACKOFF: Duration = Duration::from_secs(1);
    const LONGEST_DOUBLED: Duration = Duration::from_secs(300);

    /// The wait after the given failure, counted from 1. It doubles, up to five minutes.
    pub fn delay(&self, failures: u32) -> Duration {
        let doubled = self.backoff.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
        doubled.min(Self::LONGEST_DOUBLED).max(self.backoff)
    }
}

impl JobSpec {
    pub fn task_count(&self) -> u64 {
        self.groups.iter().map(|group| u64::from(group.count)).sum()
    }

    /// The name of the group at this position, or an empty string if there is none.
    pub fn group_name(&self, group: u32) -> String {
        self.groups.get(group as usize).map(|group| group.name.to_string()).unwrap_or_default()
    }

    /// Marks the job as one whose submitter will read all of its output.
    pub fn attached(mut self) -> Self {
        self.groups.iter_mut().flat_map(|group| &mut group.launch).for_each(|launch| launch.attached = true);
        self
    }

    /// Sets the length of the lease of every group that has one.
    pub fn with_leases_of(mut self, length: Duration) -> Self {
        self.groups.iter_mut().flat_map(|group| &mut group.lease).for_each(|lease| *lease = length);
        self
    }

    /// The blobs that the tasks need.
    pub fn blobs(&self) -> BTreeSet<Digest> {
        let lists = self.groups.iter().filter_map(|group| group.sweep()?.blob());
        self.groups.iter().flat_map(GroupSpec::inputs).map(|input| input.digest).chain(lists).collect()
    }

    /// The groups that start, fail and are preempted together with this one, if it is in a gang.
    pub fn gang_of(&self, group: u32) -> Option<Range<u32>> {
        let own = self.groups.get(group as usize)?.gang.then_some(group..group + 1);
        if self.gang { Some(0..self.groups.len() as u32) } else { own }
    }

    /// The groups that are scheduled as one unit with this group: its gang, or else the group alone.
    pub fn unit_of(&self, group: u32) -> Range<u32> {
        self.gang_of(group).unwrap_or(group..group + 1)
    }

    /// The group's filter, with the selectors that its `queues` add. Give the queues from the leaf up.
    pub fn filter<'a>(&self, group: u32, queues: impl Iterator<Item = &'a QueueSettings>) -> Filter {
        let mut filter =
            self.groups.get(group as usize).map(|group| group.filter.clone()).unwrap_or_default();
        let mut defaults = crate::Selector::default();
        for queue in queues {
            filter.selector.add(&queue.required_selector);
            defaults.add(&queue.default_selector.yielding_to(&defaults));
        }
        filter.selector.add(&defaults.yielding_to(&filter.selector));
        filter
    }

    /// The approximate size of the commands, environments, selectors and file names.
    pub fn launch_bytes(&self) -> usize {
        let launches = self.groups.iter().filter_map(|group| group.launch.as_ref());
        launches.map(Launch::bytes).chain(self.groups.iter().map(GroupSpec::filter_bytes)).sum()
    }

    /// The number of tasks in the largest gang.
    pub fn largest_gang(&self) -> u64 {
        let gangs = self.groups.iter().filter(|group| group.gang).map(|group| group.count.into());
        if self.gang { self.task_count() } else { gangs.max().unwrap_or(0) }
    }

    pub fn check(&self) -> Result<(), Invalid> {
        check_text("the job's name", &self.name)?;
        self.key.as_deref().map_or(Ok(()), check_key)?;
        self.pool.as_deref().map_or(Ok(()), |pool| check_identifier("pool", pool))?;
        require!(
            self.after.len() <= limits::DEPENDENCIES,
            "the job waits for more than {} others",
            limits::DEPENDENCIES
        );

        require!(!self.groups.is_empty(), "the job has no group of tasks");
        require!(self.groups.len() <= limits::GROUPS_PER_JOB, "more than {} groups", limits::GROUPS_PER_JOB);
        let mut names = BTreeSet::new();
        for group in &self.groups {
            check_identifier("group", &group.name)?;
            require!(names.insert(&group.name), "two groups are named `{}`", group.name);
            group.check().map_err(|error| match self.groups.len() {
                1 => error,
                _ => Invalid(format!("group `{}`: {error}", group.name)),
            })?;
        }
        check_count(self.task_count())?;
        check_order(&self.groups)?;
        (0..self.groups.len()).try_for_each(|at| self.check_links(at))?;
        require!(self.largest_gang() <= limits::GANG, "a gang has more than {} tasks", limits::GANG);
        require!(
            !self.gang || self.groups.iter().all(|group| group.after.is_empty()),
            "the job is one gang, so none of its groups can wait for another; put `gang` in a [[group]] instead"
        );
        require!(
            self.launch_bytes() <= limits::LAUNCH_BYTES,
            "the job's commands, environments, selectors and names of files pass the limit of {} KiB",
            limits::LAUNCH_BYTES >> 10
        );
        Ok(())
    }

    /// Checks a group's references to other groups. `check_order` has already found those in `after_each`.
    fn check_links(&self, at: usize) -> Result<(), Invalid> {
        let group = &self.groups[at];
        let name = &self.groups[at].name;
        let follows = group.after_each.is_some() || self.after_each.is_some();
        require!(
            self.gang_of(at as u32).is_none()
                || !follows && group.max_running.is_none() && group.indexes.is_none(),
            "a gang's tasks all start together, so it takes no `max_running`, `after_each` or `indexes`"
        );
        require!(
            !follows || group.count <= limits::FOLLOWING_TASKS,
            "more than {} tasks wait index by index",
            limits::FOLLOWING_TASKS
        );
        if let Some(leader) = group.after_each.map(|on| &self.groups[on as usize]) {
            require!(
                leader.all_indexes() == group.all_indexes(),
                "group `{name}` goes index by index with `{}`, so they must have the same count and indexes",
                leader.name
            );
        }
        let mut inputs = group.inputs().len();
        for &on in &group.outputs_of {
            let source = self
                .groups
                .get(on as usize)
                .ok_or_else(|| Invalid("a group takes the outputs of one that is not there".into()))?;
            require!(
                !source.outputs().is_empty(),
                "group `{name}` takes the outputs of `{}`, which has no `outputs`",
                source.name
            );
            let clashes = |input: &Input| input.name.split('/').next() == Some(&source.name);
            require!(
                !group.inputs().iter().any(clashes),
                "group `{name}` has a file named `{}`, where that group's outputs go",
                source.name
            );
            inputs += if group.after_each == Some(on) { 1 } else { source.count as usize };
        }
        require!(
            inputs <= limits::INPUTS,
            "a task of `{name}` would get more than {} files and other tasks' outputs",
            limits::INPUTS
        );
        Ok(())
    }
}

/// The values that a job file may leave out.
impl Default for GroupSpec {
    fn default() -> Self {
        Self {
            name: Self::DEFAULT_NAME.into(),
            count: 1,
            request: Self::default_request(),
            filter: Filter::default(),
            after: Vec::new(),
            after_each: None,
            outputs_of: Vec::new(),
            indexes: None,
            max_running: None,
            launch: None,
            retry: Retry::default(),
            time_limit: None,
            grace: Self::DEFAULT_GRACE,
            lease: None,
            gang: false,
            driver: false,
        }
    }
}

impl GroupSpec {
    pub const DEFAULT_NAME: &str = "main";
    pub const DEFAULT_GRACE: Duration = Duration::from_secs(15);
    /// A placeholder. The server that accepts the job replaces it with its own `node_timeout`.
    pub const DEFAULT_LEASE: Duration = Duration::from_secs(15);

    pub fn inputs(&self) -> &[Input] {
        self.launch.as_ref().map_or(&[], |launch| &launch.inputs)
    }

    pub fn outputs(&self) -> &[String] {
        self.launch.as_ref().map_or(&[], |launch| &launch.outputs)
    }

    pub fn sweep(&self) -> Option<&Sweep> {
        self.launch.as_ref()?.sweep.as_ref()
    }

    pub fn all_indexes(&self) -> Indexes {
        self.indexes.clone().unwrap_or_else(|| Indexes::below(self.count))
    }

    /// One core and 256 MiB.
    pub fn default_request() -> Resources {
        [(Resource::Cpu, 1000), (Resource::Memory, 256 << 20)].into_iter().collect()
    }

    fn filter_bytes(&self) -> usize {
        let texts = self.filter.selector.0.iter().flat_map(|test| test.values.iter().chain([&test.key]));
        texts
            .map(String::as_str)
            .chain(self.filter.tolerations.iter().map(crate::Taint::as_str))
            .map(|text| text.len() + 8)
            .sum()
    }

    pub(crate) fn check_asks(&self) -> Result<(), Invalid> {
        self.request.check()?;
        require!(!self.request.is_zero(), "a task must ask for some resource");
        require!(self.request.has_sound_gpus(), "a task may have whole GPUs, or part of one, but not both");
        self.filter.selector.check()?;
        require!(self.filter.tolerations.len() <= limits::LABELS, "more than {} tolerations", limits::LABELS);
        Ok(())
    }

    fn check(&self) -> Result<(), Invalid> {
        check_count(self.count.into())?;
        self.check_asks()?;
        check_retries(self.retry.limit)?;
        require!(self.max_running != Some(0), "max_running is zero; to start no task, hold the job");
        check_duration("the back-off", self.retry.backoff)?;
        check_duration("the grace period", self.grace)?;
        self.time_limit.map_or(Ok(()), check_time_limit)?;
        self.launch.as_ref().ok_or_else(|| Invalid("there is no command to run".into()))?.check()
    }
}

impl Launch {
    fn texts(&self) -> impl Iterator<Item = &String> {
        self.command
            .iter()
            .chain(self.env.keys())
            .chain(self.env.values())
            .chain(&self.workdir)
            .chain(self.sweep.iter().flat_map(Sweep::texts))
    }

    /// The size as `execve` counts it, with a pointer for each string, so that empty strings are not free.
    fn bytes(&self) -> usize {
        let inputs = self.inputs.iter().map(|input| input.name.len() + size_of::<Digest>());
        self.texts().chain(&self.outputs).map(String::len).chain(inputs).map(|bytes| bytes + 8).sum()
    }

    fn check(&self) -> Result<(), Invalid> {
        require!(self.command.first().is_some_and(|program| !program.is_empty()), "the command is empty");
        require!(
            !self.texts().any(|text| text.contains('\0')),
            "the command or environment has a NUL character"
        );
        self.env.keys().try_for_each(|name| check_variable(name))?;
        self.sweep.iter().try_for_each(|sweep| sweep.check(self.command.iter().chain(&self.outputs)))?;
        if let Some(workdir) = &self.workdir {
            require!(workdir.starts_with('/'), "workdir {workdir:?} is not an absolute path");
        }
        Ok(())
    }
}

pub(crate) fn check_key(key: &str) -> Result<(), Invalid> {
    check_text("the key", key)?;
    require!(!key.bytes().all(|byte| byte.is_ascii_digit()), "key {key:?} is all digits, like a job's id");
    Ok(())
}

pub(crate) fn check_count(count: u64) -> Result<(), Invalid> {
    require!(count > 0, "the count must be at least 1");
    require!(
        count <= limits::TASKS_PER_JOB.into(),
        "{count} tasks pass the limit of {} in a job",
        limits::TASKS_PER_JOB
    );
    Ok(())
}

pub(crate) fn check_retries(retries: u32) -> Result<(), Invalid> {
    require!(retries <= limits::RETRIES, "{retries} retries pass the limit of {}", limits::RETRIES);
    Ok(())
}

pub(crate) fn check_time_limit(limit: Duration) -> Result<(), Invalid> {
    require!(limit >= Duration::from_millis(1), "the time limit is zero; for no limit, leave it out");
    check_duration("the time limit", limit)
}

pub(crate) fn check_variable(name: &str) -> Result<(), Invalid> {
    check_text("a variable's name", name)?;
    require!(!name.contains('='), "variable {name:?} has = in its name");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_back_off_doubles_up_to_five_minutes_but_never_shrinks() {
        let delays = |seconds| {
            let retry = Retry { backoff: Duration::from_secs(seconds), ..Retry::default() };
            [1, 2, 3, 1000].map(|failures| retry.delay(failures).as_secs())
        };
        assert_eq!(delays(1), [1, 2, 4, 300]);
        assert_eq!(delays(3600), [3600; 4]);
    }
}

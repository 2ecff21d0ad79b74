use std::time::Duration;

use allot_model::file::{GroupDraft, JobDraft};
use allot_model::{
    Dependency, GroupSpec, GroupView, Invalid, JobFilter, JobId, JobRef, JobSpec, JobView, OnDisconnect,
    Progress, Resource, Selector, Sweep, Taint, TaskCounts, TaskView, Timestamp,
};

use super::{all, millis, required, same_variants};
use crate::proto;

same_variants!(Progress, proto::Progress, "state", [Waiting, Running, Succeeded, Failed, Cancelled]);

impl From<&JobSpec> for proto::JobSpec {
    fn from(spec: &JobSpec) -> Self {
        Self {
            name: Some(spec.name.to_string()),
            key: spec.key.as_deref().map(Into::into),
            queue: spec.queue.as_ref().map(ToString::to_string),
            priority: spec.priority,
            pool: spec.pool.as_deref().map(Into::into),
            groups: spec.groups.iter().map(|group| group_spec(group, spec)).collect(),
            after: spec.after.iter().map(Into::into).collect(),
            gang: spec.gang,
            after_each: spec.after_each.as_ref().map(Into::into),
            max_failures: spec.max_failures,
        }
    }
}

fn group_spec(group: &GroupSpec, job: &JobSpec) -> proto::GroupSpec {
    let name = |at: &u32| job.groups.get(*at as usize).map(|on| on.name.to_string()).unwrap_or_default();
    let after = |dependency: &Dependency<u32>| proto::GroupDependency {
        group: name(&dependency.on),
        condition: proto::Condition::from(dependency.condition).into(),
    };
    let mut request = proto::Resources::from(&group.request);
    // Left out, these two would take their defaults.
    for resource in [Resource::Cpu, Resource::Memory] {
        request.amounts.entry(resource.name().into()).or_insert(0);
    }
    proto::GroupSpec {
        name: Some(group.name.to_string()),
        count: Some(group.count),
        request: Some(request),
        launch: group.launch.clone().map(Into::into),
        retries: group.retry.limit,
        backoff_ms: Some(millis(group.retry.backoff)),
        time_limit_ms: group.time_limit.map(millis),
        grace_ms: Some(millis(group.grace)),
        stop_on_disconnect: group.lease.is_some(),
        selector: group.filter.selector.0.iter().map(Into::into).collect(),
        tolerations: group.filter.tolerations.iter().map(|taint| taint.as_str().into()).collect(),
        after: group.after.iter().map(after).collect(),
        after_each: group.after_each.as_ref().map(name),
        outputs_of: group.outputs_of.iter().map(name).collect(),
        indexes: group.indexes.as_ref().map(ToString::to_string),
        max_running: group.max_running,
        gang: group.gang,
    }
}

/// Resolves the defaults as for a job file, and checks the result.
impl TryFrom<proto::JobSpec> for JobSpec {
    type Error = Invalid;

    fn try_from(spec: proto::JobSpec) -> Result<Self, Invalid> {
        let attached = spec.groups.iter().flat_map(|group| &group.launch).any(|launch| launch.attached);
        JobDraft {
            name: spec.name,
            key: spec.key,
            queue: spec.queue.as_deref().map(str::parse).transpose()?,
            priority: Some(spec.priority),
            pool: spec.pool,
            after: all(spec.after)?,
            gang: Some(spec.gang),
            after_each: spec.after_each.map(TryInto::try_into).transpose()?,
            max_failures: spec.max_failures,
            common: GroupDraft::default(),
            groups: all(spec.groups)?,
        }
        .resolve()
        .map(|job| if attached { job.attached() } else { job })
    }
}

impl TryFrom<proto::GroupSpec> for GroupDraft {
    type Error = Invalid;

    fn try_from(group: proto::GroupSpec) -> Result<Self, Invalid> {
        let launch = group.launch.unwrap_or_default();
        let fills_in = launch.sweep.is_some();
        let Sweep { list, params } = launch.sweep.unwrap_or_default().try_into()?;
        Ok(Self {
            name: group.name,
            count: group.count,
            command: Some(launch.command),
            resources: group.request.unwrap_or_default().parse_one()?.into_iter().collect(),
            selector: Selector(group.selector.into_iter().map(Into::into).collect()),
            tolerations: Taint::parse_all(group.tolerations)?,
            after: all(group.after)?,
            gang: group.gang,
            env: launch.env,
            workdir: launch.workdir.map(Into::into),
            retries: Some(group.retries),
            backoff: group.backoff_ms.map(Duration::from_millis),
            time_limit: group.time_limit_ms.map(Duration::from_millis),
            grace: group.grace_ms.map(Duration::from_millis),
            on_disconnect: group.stop_on_disconnect.then_some(OnDisconnect::Stop),
            shipments: Vec::new(),
            list_file: None,
            executables: Vec::new(),
            fills_in,
            list,
            params,
            indexes: group.indexes.as_deref().map(str::parse).transpose()?,
            max_running: group.max_running,
            after_each: group.after_each,
            outputs_of: group.outputs_of,
            inputs: all(launch.inputs)?,
            outputs: launch.outputs,
        })
    }
}

impl From<&JobRef> for proto::JobRef {
    fn from(job: &JobRef) -> Self {
        let by = match job {
            JobRef::Id(id) => proto::job_ref::By::Id(id.0),
            JobRef::Key(key) => proto::job_ref::By::Key(key.clone()),
        };
        Self { by: Some(by) }
    }
}

impl TryFrom<proto::JobRef> for JobRef {
    type Error = Invalid;

    fn try_from(job: proto::JobRef) -> Result<Self, Invalid> {
        match required(job.by, "job id or key")? {
            proto::job_ref::By::Id(id) => Ok(Self::Id(JobId(id))),
            proto::job_ref::By::Key(key) => {
                allot_model::check_text("the job's key", &key).map(|()| Self::Key(key))
            }
        }
    }
}

impl From<JobFilter> for proto::JobFilter {
    fn from(JobFilter { search, name, queue, user, states, labels }: JobFilter) -> Self {
        let states = states.into_iter().map(|state| proto::Progress::from(state).into()).collect();
        Self { search, name, queue: queue.map(|queue| queue.to_string()), user, states, labels }
    }
}

impl TryFrom<proto::JobFilter> for JobFilter {
    type Error = Invalid;

    fn try_from(filter: proto::JobFilter) -> Result<Self, Invalid> {
        let named = std::collections::BTreeSet::from_iter(
            filter.states.iter().map(|state| proto::Progress::try_from(*state).unwrap_or_default()),
        );
        let proto::JobFilter { search, name, queue, user, labels, .. } = filter;
        let queue = queue.as_deref().map(str::parse).transpose()?;
        let filter = Self { search, name, queue, user, states: all(named.into_iter().collect())?, labels };
        filter.check().map(|()| filter)
    }
}

impl From<TaskCounts> for proto::TaskCounts {
    fn from(TaskCounts { waiting, running, succeeded, failed, cancelled }: TaskCounts) -> Self {
        Self { waiting, running, succeeded, failed, cancelled }
    }
}

impl From<proto::TaskCounts> for TaskCounts {
    fn from(proto::TaskCounts { waiting, running, succeeded, failed, cancelled }: proto::TaskCounts) -> Self {
        Self { waiting, running, succeeded, failed, cancelled }
    }
}

impl From<JobView> for proto::Job {
    fn from(job: JobView) -> Self {
        Self {
            id: job.id.0,
            key: job.key.as_deref().map(Into::into),
            name: job.name.to_string(),
            queue: job.queue.to_string(),
            user: job.user.to_string(),
            priority: job.priority,
            state: proto::Progress::from(job.state).into(),
            reason: job.reason,
            held: job.held,
            labels: job.labels,
            preemptions: job.preemptions,
            tasks: Some(job.tasks.into()),
            submitted_at: job.submitted_at.0,
            started_at: job.started_at.map(|time| time.0),
            finished_at: job.finished_at.map(|time| time.0),
            groups: job.groups.into_iter().map(Into::into).collect(),
        }
    }
}

impl TryFrom<proto::Job> for JobView {
    type Error = Invalid;

    fn try_from(job: proto::Job) -> Result<Self, Invalid> {
        Ok(Self {
            id: JobId(job.id),
            state: job.state().try_into()?,
            reason: job.reason,
            held: job.held,
            labels: job.labels,
            key: job.key.map(Into::into),
            name: job.name.into(),
            queue: job.queue.parse()?,
            user: job.user.into(),
            priority: job.priority,
            preemptions: job.preemptions,
            tasks: required(job.tasks, "task counts")?,
            submitted_at: Timestamp(job.submitted_at),
            started_at: job.started_at.map(Timestamp),
            finished_at: job.finished_at.map(Timestamp),
            groups: all(job.groups)?,
        })
    }
}

impl From<GroupView> for proto::JobGroup {
    fn from(group: GroupView) -> Self {
        Self {
            name: group.name.to_string(),
            request: Some((&group.request).into()),
            command: group.command,
            tasks: Some(group.tasks.into()),
            used: Some(group.used.into()),
            indexes: group.indexes.map(|indexes| indexes.to_string()),
            started: group.started,
            has_outputs: group.has_outputs,
        }
    }
}

impl TryFrom<proto::JobGroup> for GroupView {
    type Error = Invalid;

    fn try_from(group: proto::JobGroup) -> Result<Self, Invalid> {
        Ok(Self {
            name: group.name.into(),
            request: required(group.request, "request")?,
            command: group.command,
            tasks: required(group.tasks, "task counts")?,
            used: group.used.unwrap_or_default().into(),
            indexes: group.indexes.as_deref().map(str::parse).transpose()?,
            started: group.started,
            has_outputs: group.has_outputs,
        })
    }
}

impl From<TaskView> for proto::Task {
    fn from(task: TaskView) -> Self {
        Self {
            group: task.group.to_string(),
            index: task.index,
            state: proto::Progress::from(task.state).into(),
            attempt: task.attempt,
            values: task.values,
            node: task.node.as_deref().map(Into::into),
            end: task.end.map(Into::into),
        }
    }
}

impl TryFrom<proto::Task> for TaskView {
    type Error = Invalid;

    fn try_from(task: proto::Task) -> Result<Self, Invalid> {
        Ok(Self {
            state: task.state().try_into()?,
            group: task.group.into(),
            index: task.index,
            attempt: task.attempt,
            values: task.values,
            node: task.node.map(Into::into),
            end: task.end.map(TryInto::try_into).transpose()?,
        })
    }
}

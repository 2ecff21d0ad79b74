//! Converts jobs and tasks. The conversions of specs name every field, with no `..`, so that a new field does
//! not compile until it is converted in both directions.

use std::time::Duration;

use allot_model::file::{GroupDraft, JobDraft};
use allot_model::{
    Dependency, Filter, GroupSpec, GroupView, Indexes, Invalid, JobFilter, JobId, JobRef, JobSpec, JobView,
    OnDisconnect, Progress, Resource, Retry, Selector, Spent, Sweep, Taint, TaskCounts, TaskView,
};

use super::field::{fields, messages, nested, same_fields};
use super::{all, millis, required, same_variants};
use crate::proto;

same_variants!(Progress, proto::Progress, "state", [Waiting, Running, Succeeded, Failed, Cancelled]);

impl From<&JobSpec> for proto::JobSpec {
    fn from(spec: &JobSpec) -> Self {
        let JobSpec {
            name,
            key,
            queue,
            priority,
            pool,
            after,
            after_each,
            max_failures,
            gang,
            groups,
            labels,
            keep,
            // Only a server or an adapter sets these.
            driven: _,
            provenance: _,
        } = spec;
        Self {
            name: Some(name.to_string()),
            key: key.as_deref().map(Into::into),
            queue: queue.as_ref().map(ToString::to_string),
            priority: *priority,
            pool: pool.as_deref().map(Into::into),
            groups: groups.iter().map(|group| group_spec(group, spec)).collect(),
            after: after.iter().map(Into::into).collect(),
            gang: *gang,
            after_each: after_each.as_ref().map(Into::into),
            max_failures: *max_failures,
            labels: labels.clone(),
            keep_ms: keep.map(millis),
        }
    }
}

fn group_spec(group: &GroupSpec, job: &JobSpec) -> proto::GroupSpec {
    let GroupSpec {
        name,
        count,
        request,
        filter: Filter { selector, tolerations, adapter: _, min_agent_version: _ },
        after,
        after_each,
        outputs_of,
        indexes,
        max_running,
        launch,
        retry: Retry { limit, backoff },
        time_limit,
        grace,
        lease,
        gang,
        driver: _,
        no_rerun,
        optional_outputs,
        pauses: _,
    } = group;
    let dependency = |dependency: &Dependency<u32>| proto::GroupDependency {
        group: job.group_name(dependency.on),
        condition: proto::Condition::from(dependency.condition).into(),
    };
    let mut request = proto::Resources::from(request);
    // A zero must be sent for these two, or they would take their defaults.
    for resource in [Resource::Cpu, Resource::Memory] {
        request.amounts.entry(resource.name().into()).or_insert(0);
    }
    proto::GroupSpec {
        name: Some(name.to_string()),
        count: Some(*count),
        request: Some(request),
        launch: launch.clone().map(Into::into),
        retries: *limit,
        backoff_ms: Some(millis(*backoff)),
        time_limit_ms: time_limit.map(millis),
        grace_ms: Some(millis(*grace)),
        stop_on_disconnect: lease.is_some(),
        selector: selector.0.iter().map(Into::into).collect(),
        tolerations: tolerations.iter().map(|taint| taint.as_str().into()).collect(),
        after: after.iter().map(dependency).collect(),
        after_each: after_each.map(|on| job.group_name(on)),
        outputs_of: outputs_of.iter().map(|&on| job.group_name(on)).collect(),
        indexes: indexes.as_ref().map(ToString::to_string),
        max_running: *max_running,
        no_rerun: *no_rerun,
        optional_outputs: optional_outputs.clone(),
        gang: *gang,
    }
}

/// A message may leave fields out, so it is resolved as a job file is, with the same defaults and checks.
impl TryFrom<proto::JobSpec> for JobSpec {
    type Error = Invalid;

    fn try_from(spec: proto::JobSpec) -> Result<Self, Invalid> {
        let proto::JobSpec {
            name,
            key,
            queue,
            priority,
            pool,
            groups,
            after,
            gang,
            after_each,
            max_failures,
            labels,
            keep_ms,
        } = spec;
        let attached = groups.iter().flat_map(|group| &group.launch).any(|launch| launch.attached);
        let draft = JobDraft {
            name,
            key,
            queue: queue.as_deref().map(str::parse).transpose()?,
            priority: Some(priority),
            pool,
            after: all(after)?,
            gang: Some(gang),
            after_each: after_each.map(TryInto::try_into).transpose()?,
            max_failures,
            labels,
            keep: keep_ms.map(Duration::from_millis),
            common: GroupDraft::default(),
            groups: all(groups)?,
        };
        draft.resolve().map(|job| if attached { job.attached() } else { job })
    }
}

impl TryFrom<proto::GroupSpec> for GroupDraft {
    type Error = Invalid;

    fn try_from(group: proto::GroupSpec) -> Result<Self, Invalid> {
        let proto::GroupSpec {
            name,
            count,
            request,
            launch,
            retries,
            backoff_ms,
            time_limit_ms,
            grace_ms,
            stop_on_disconnect,
            selector,
            tolerations,
            after,
            gang,
            indexes,
            max_running,
            after_each,
            outputs_of,
            no_rerun,
            optional_outputs,
        } = group;
        let proto::Launch { command, env, workdir, attached: _, inputs, outputs, sweep, checkpoints } =
            launch.unwrap_or_default();
        let fills_in = sweep.is_some();
        let Sweep { list, params } = sweep.unwrap_or_default().try_into()?;
        Ok(Self {
            name,
            count,
            command: Some(command),
            resources: request.unwrap_or_default().parse_one()?.into_iter().collect(),
            selector: Selector(selector.into_iter().map(Into::into).collect()),
            tolerations: Taint::parse_all(tolerations)?,
            after: all(after)?,
            gang,
            env,
            workdir: workdir.map(Into::into),
            retries: Some(retries),
            no_rerun: Some(no_rerun),
            backoff: backoff_ms.map(Duration::from_millis),
            time_limit: time_limit_ms.map(Duration::from_millis),
            grace: grace_ms.map(Duration::from_millis),
            on_disconnect: stop_on_disconnect.then_some(OnDisconnect::Stop),
            file_refs: Vec::new(),
            list_file: None,
            executables: Vec::new(),
            fills_in,
            list,
            params,
            indexes: indexes.as_deref().map(str::parse).transpose()?,
            max_running,
            after_each,
            outputs_of,
            inputs: all(inputs)?,
            outputs,
            optional_outputs,
            checkpoints,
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

same_fields! { TaskCounts as proto::TaskCounts { waiting, running, succeeded, failed, cancelled } }
nested! { TaskCounts as proto::TaskCounts }

fields! {
    Indexes as String: |indexes| indexes.to_string(), |text| text.parse();
    Spent as Option<proto::Spent>: |spent| Some(spent.into()), |spent| Ok(spent.unwrap_or_default().into());
}

messages! {
    JobView as proto::Job {
        id, key, name, queue, user, priority, state, reason, held, labels, preemptions, tasks, submitted_at,
        started_at, finished_at, expires_at, groups,
    };
    GroupView as proto::JobGroup { name, request, command, tasks, used, indexes, started, has_outputs };
    TaskView as proto::Task {
        group, index, state, attempt, values, node, end, started_at, finished_at, cpu_time_us, peak_memory, memory,
    };
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use allot_model::{Input, InputKind};

    use super::*;

    /// Keys that are other spellings of `resources`, `selector` and `each_row`, and so are never printed.
    const SHORT_KEYS: [&str; 5] = ["cpu", "memory", "gpu", "gpu_model", "each_line"];

    /// Jobs as `to_file` prints them. Between them they give every key a value that is not its default.
    const FILES: [&str; 2] = [
        r#"name = "etl"
key = "nightly"
queue = "root.prod"
priority = -3
pool = "spot"
max_failures = 4
after = ["1"]
after_failure = ["2"]
after_any = ["other"]
after_each = "3"

[[group]]
name = "map"
indexes = "1,3"
command = ["work", "{size}", "{seed}"]
each_row = [["size"], ["1"], ["2"]]
param.seed = ["7", "8"]
env.MODE = "full"
workdir = "/data"
files = ["sha256:DIGEST#tool"]
archives = ["sha256:DIGEST#lib"]
executables = ["tool"]
outputs = ["part"]
resources.cpu = "2"
resources.memory = "4Gi"
selector = ["zone=a"]
tolerations = ["spot"]
max_running = 1
retries = 2
backoff = "3s"
time_limit = "1h"
grace = "5s"
on_disconnect = "stop"

[[group]]
name = "merge"
indexes = "1,3"
command = ["merge", "{index}"]
resources.cpu = "1"
resources.memory = "256Mi"
after_any = ["map"]
after_each = "map"
outputs_of = ["map"]
no_rerun = true
"#,
        r#"name = "train"
gang = true

[[group]]
name = "main"
count = 2
command = ["train"]
resources.cpu = "1"
resources.memory = "256Mi"
gang = true
"#,
    ];

    fn resolve(file: &str) -> JobSpec {
        let mut draft = JobDraft::parse(file, Path::new("/")).unwrap();
        for group in &mut draft.groups {
            for file_ref in std::mem::take(&mut group.file_refs) {
                let (digest, name) = file_ref.text.split_once('#').unwrap();
                let kind = if file_ref.is_archive { InputKind::Archive } else { InputKind::File };
                group.inputs.push(Input { digest: digest.parse().unwrap(), name: name.into(), kind });
            }
        }
        draft.resolve().unwrap()
    }

    #[test]
    fn every_declared_field_survives_from_a_file_through_protobuf_and_back() {
        for key in JobDraft::keys().into_iter().filter(|key| !SHORT_KEYS.contains(key)) {
            let sets_key = |line: &str| line.trim_matches(['[', ']']).split([' ', '.']).next() == Some(key);
            assert!(FILES.concat().lines().any(sets_key), "add `{key}` to FILES");
        }
        for file in FILES.map(|file| file.replace("DIGEST", &"ab".repeat(32))) {
            let spec = resolve(&file);
            let received = JobSpec::try_from(proto::JobSpec::from(&spec)).unwrap();
            assert_eq!(received, spec);
            assert_eq!(received.to_file(), file);
        }
    }
}

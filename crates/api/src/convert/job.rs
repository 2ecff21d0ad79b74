//! Converts jobs and tasks. The conversions of specs name every field, with no `..`, so that a new field does
//! not compile until it is converted in both directions.

use std::collections::BTreeSet;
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
same_variants!(OnDisconnect, proto::OnDisconnect, "`on_disconnect`", [Continue, Stop, Pause]);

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
        filter: Filter { selector, tolerations, adapter: _, min_agent_version: _, owner: _ },
        after,
        after_each,
        outputs_of,
        indexes,
        max_running,
        launch,
        retry: Retry { limit, backoff },
        time_limit,
        grace,
        gang,
        driver: _,
        no_rerun,
        optional_outputs,
        // These two make up `on_disconnect`.
        lease: _,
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
        stop_on_disconnect: group.on_disconnect() == OnDisconnect::Stop,
        on_disconnect: proto::OnDisconnect::from(group.on_disconnect()).into(),
        tiny_memory: Resource::Memory.is_implausible(group.request.get(&Resource::Memory)),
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

    fn try_from(mut spec: proto::JobSpec) -> Result<Self, Invalid> {
        spec.groups.iter_mut().try_for_each(proto::GroupSpec::read_as_new)?;
        spec.resolve(JobDraft::resolve)
    }
}

impl proto::JobSpec {
    /// Decodes a job that a cluster has stored. It may be older than some of the rules and defaults for new jobs.
    pub fn into_stored(self) -> Result<JobSpec, Invalid> {
        self.resolve(JobDraft::resolve_stored)
    }

    fn resolve(self, resolve: fn(JobDraft) -> Result<JobSpec, Invalid>) -> Result<JobSpec, Invalid> {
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
        } = self;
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
        resolve(draft).map(|job| if attached { job.attached() } else { job })
    }
}

impl proto::GroupSpec {
    /// Undoes what resolving added to the message, so that it resolves to the same group again.
    fn read_as_new(&mut self) -> Result<(), Invalid> {
        for (resource, amount) in self.request.clone().unwrap_or_default().parse_one()? {
            if resource.is_implausible(amount) && !self.tiny_memory {
                return Err(Invalid(format!(
                    "memory: {amount} is bytes; did you mean {amount}Mi? For so few bytes, set `tiny_memory`"
                )));
            }
        }
        let Some(launch) = &mut self.launch else { return Ok(()) };
        let has_no_values = |sweep: &mut proto::Sweep| {
            self.indexes.is_none()
                && sweep.params.is_empty()
                && sweep.columns.is_empty()
                && sweep.sha256.is_empty()
        };
        // A sweep with no values stands for `{index}` and a count. Clients send a count of 1 even if the
        // submitter gave none, so without a sweep it does not make `{index}` a placeholder.
        if launch.sweep.take_if(has_no_values).is_some() {
            self.count.get_or_insert(1);
        } else if launch.sweep.is_none() && self.indexes.is_none() && self.after_each.is_none() {
            self.count.take_if(|count| *count == 1);
        }
        Ok(())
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
            on_disconnect,
            tiny_memory: _,
        } = group;
        let proto::Launch {
            command,
            env,
            workdir,
            attached: _,
            inputs,
            mut outputs,
            sweep,
            checkpoints,
            secrets,
        } = launch.unwrap_or_default();
        // A launch lists the optional outputs too.
        let optional = BTreeSet::from_iter(&optional_outputs);
        outputs.retain(|path| !optional.contains(path));
        let is_sweep = sweep.is_some();
        let Sweep { list, params, placeholders } = sweep.unwrap_or_default().try_into()?;
        let on_disconnect = match proto::OnDisconnect::try_from(on_disconnect) {
            _ if stop_on_disconnect => Some(OnDisconnect::Stop),
            Ok(proto::OnDisconnect::Unspecified) => None,
            known => Some(OnDisconnect::try_from(known.unwrap_or_default())?),
        };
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
            on_disconnect,
            file_refs: Vec::new(),
            list_file: None,
            passed_on: BTreeSet::new(),
            executables: Vec::new(),
            placeholders: is_sweep.then_some(placeholders),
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
            secrets: secrets.into_iter().collect(),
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
        let named = BTreeSet::from_iter(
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
labels."cost centre" = "7"
labels.team = "data"
keep = "7days"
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
env.MODE = "{size}"
secrets = ["DB_PASSWORD", "HF_TOKEN"]
workdir = "/data"
files = ["sha256:DIGEST#tool"]
archives = ["sha256:DIGEST#lib"]
executables = ["tool"]
outputs = ["part-{index}"]
optional_outputs = ["core.{index}"]
checkpoints = ["state-{size}-{seed}"]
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
command = ["awk", "{print}", "{index}"]
workdir = "/data"
resources.cpu = "1"
resources.memory = "4001B"
gang = true
on_disconnect = "continue"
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
            assert_eq!(proto::JobSpec::from(&spec).into_stored().unwrap(), spec);
        }
    }

    /// A job as a client of release 0.1 sends it, and as a server of that release returns it.
    fn message(count: u32, command: &[&str], change: impl FnOnce(&mut proto::Launch)) -> proto::JobSpec {
        let command = command.iter().map(ToString::to_string).collect();
        let mut launch = proto::Launch { command, ..Default::default() };
        change(&mut launch);
        let group = proto::GroupSpec { count: Some(count), launch: Some(launch), ..Default::default() };
        proto::JobSpec { groups: vec![group], ..Default::default() }
    }

    fn sweep_of(values: [&str; 2]) -> Option<proto::Sweep> {
        let params = vec![("x".to_owned(), values.map(String::from).into())];
        Some(Sweep { params, ..Sweep::default() }.into())
    }

    #[test]
    fn a_new_job_gets_the_new_defaults_and_a_stored_job_keeps_its_meaning() {
        let array = message(2, &["echo", "{index}"], |launch| launch.workdir = Some("/data".into()));
        let new = JobSpec::try_from(array.clone()).unwrap();
        assert!(new.groups[0].pauses && new.groups[0].sweep().is_some());
        assert_eq!(allot_model::format::required_version(&new.for_cluster_version(1)), 1);
        let file = array.into_stored().unwrap().to_file();
        assert!(file.contains(r#"["echo", "{{index}}"]"#), "{file}");
        assert!(file.contains(r#"on_disconnect = "continue""#), "{file}");
        assert_eq!(
            JobSpec::try_from(message(1, &["echo", "{index}"], |_| ())).unwrap().groups[0].sweep(),
            None
        );

        let with_env = message(2, &["env"], |launch| {
            launch.sweep = sweep_of(["1", "2"]);
            launch.env.insert("X".into(), "{x}".into());
        });
        let x_in = |spec: JobSpec| {
            let launch = spec.groups[0].launch.as_ref().unwrap();
            launch.for_task(0, &[("x".into(), "1".into())].into()).env["X"].clone()
        };
        let stored = with_env.clone().into_stored().unwrap();
        let specs = [with_env.try_into().unwrap(), resolve(&stored.to_file()), stored];
        assert_eq!(specs.map(x_in), ["1", "{x}", "{x}"]);
    }

    #[test]
    fn what_a_new_job_may_not_do_a_stored_job_still_shows() {
        let mut scheduled = message(1, &["true"], |_| ());
        scheduled.labels.insert("schedule".into(), "nightly".into());
        let mut tiny = message(1, &["true"], |_| ());
        tiny.groups[0].request = Some(proto::Resources { amounts: [("memory".into(), 4000)].into() });
        let in_code = message(2, &["sh", "-c", "wc {x}"], |launch| launch.sweep = sweep_of(["a", "b;c"]));
        let shared = message(2, &["true"], |launch| {
            (launch.workdir, launch.outputs) = (Some("/data".into()), vec!["out".into()]);
        });
        for (job, cause) in
            [(scheduled, "reserved"), (tiny, "4000Mi"), (in_code, "as code"), (shared, "overwrite")]
        {
            assert!(JobSpec::try_from(job.clone()).unwrap_err().0.contains(cause), "{cause}");
            assert!(!job.into_stored().unwrap().to_file().contains("nightly"));
        }
    }
}

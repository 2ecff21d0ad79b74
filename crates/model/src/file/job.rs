//! Job files, and the flags that override them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::mem::take;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use super::sweep::{self, ListFile, Listed};
use super::{ParseError, Table, Value, read};
use crate::blob::settle_inputs;
use crate::job::{check_count, check_key, check_retries, check_time_limit, check_variable};
use crate::name::require;
use crate::{
    Condition, Dependency, Filter, GPU_MODEL, GroupSpec, Indexes, Input, InputKind, Invalid, JobRef, JobSpec,
    Launch, List, OnDisconnect, QueuePath, Resource, Retry, Selector, Sweep, Taints, check_identifier,
    check_text, inner_path, limits, nearest,
};

const JOB_KEYS: &[&str] = &["queue", "key", "priority", "pool", "max_failures", "group"];
const GROUP_KEYS: &[&str] = &[
    "name",
    "count",
    "command",
    "cpu",
    "memory",
    "gpu",
    "gpu_model",
    "resources",
    "selector",
    "tolerations",
    "gang",
    "after",
    "after_failure",
    "after_any",
    "after_each",
    "outputs_of",
    "param",
    "each_line",
    "each_row",
    "indexes",
    "max_running",
    "executables",
    "env",
    "workdir",
    "retries",
    "backoff",
    "time_limit",
    "grace",
    "on_disconnect",
    "files",
    "archives",
    "outputs",
];

/// A job with only what someone wrote, in a file or as flags.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobDraft {
    pub name: Option<String>,
    pub key: Option<String>,
    pub queue: Option<QueuePath>,
    pub priority: Option<i32>,
    pub pool: Option<String>,
    pub after: Vec<Dependency<JobRef>>,
    pub after_each: Option<JobRef>,
    pub max_failures: Option<u32>,
    /// Whether all its groups are one gang.
    pub gang: Option<bool>,
    /// Holds for every group that does not say otherwise. With no groups, it is the only one.
    pub common: GroupDraft,
    pub groups: Vec<GroupDraft>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupDraft {
    pub name: Option<String>,
    pub count: Option<u32>,
    pub command: Option<Vec<String>>,
    pub resources: BTreeMap<Resource, u64>,
    pub selector: Selector,
    pub tolerations: Taints,
    /// On other groups, by name.
    pub after: Vec<Dependency<String>>,
    pub after_each: Option<String>,
    pub outputs_of: Vec<String>,
    pub params: Vec<(String, Vec<String>)>,
    /// The caller must turn it into `list`, as it does `shipments`.
    pub list_file: Option<ListFile>,
    pub list: Option<List>,
    pub indexes: Option<Indexes>,
    /// It is a sweep even with none of the last four.
    pub fills_in: bool,
    pub max_running: Option<u32>,
    /// The names of those of its files that may be run, whatever their modes.
    pub executables: Vec<String>,
    pub gang: bool,
    pub env: BTreeMap<String, String>,
    /// Absolute.
    pub workdir: Option<PathBuf>,
    pub retries: Option<u32>,
    pub backoff: Option<Duration>,
    pub time_limit: Option<Duration>,
    pub grace: Option<Duration>,
    pub on_disconnect: Option<OnDisconnect>,
    /// The caller, who can read files, must turn each into one of `inputs` before drafts are joined or resolved.
    pub shipments: Vec<Shipment>,
    pub inputs: Vec<Input>,
    pub outputs: Vec<String>,
}

/// `PATH`, `PATH#NAME` or `sha256:HEX#NAME`, as it was written. Only the disk can tell whether a `#` is part of the path.
#[derive(Clone, Debug, PartialEq)]
pub struct Shipment {
    pub text: String,
    /// Where a relative path starts.
    pub folder: PathBuf,
    pub is_archive: bool,
}

impl JobDraft {
    /// Reads a job file. Its relative paths start from `folder`, which must be absolute.
    pub fn parse(text: &str, folder: &Path) -> Result<Self, ParseError> {
        read(text, &Self::keys(), |file| Self::read(&file, folder))
    }

    pub fn keys() -> Vec<&'static str> {
        [JOB_KEYS, GROUP_KEYS].concat()
    }

    /// Reads a job file's keys out of a table that may have others.
    pub fn read(file: &Table, folder: &Path) -> Result<Self, ParseError> {
        let groups = file.read("group", |groups| read_groups(groups, folder))?.unwrap_or_default();
        Ok(Self {
            name: file.read("name", checked(|name| check_text("the job's name", name)))?,
            key: file.read("key", checked(check_key))?,
            queue: file.read("queue", Value::parse)?,
            priority: file.read("priority", Value::integer)?,
            pool: file.read("pool", checked(|pool| check_identifier("pool", pool)))?,
            after: read_after(file)?,
            after_each: file.read("after_each", Value::parse)?,
            max_failures: file.read("max_failures", Value::integer)?,
            gang: file.read("gang", Value::boolean)?,
            common: match file.get("outputs_of") {
                Some(entry) => {
                    return Err(
                        entry.error("`outputs_of` names other groups of the job; move it into a [[group]]")
                    );
                }
                None => GroupDraft::read(file, folder)?,
            },
            groups,
        })
    }

    /// Lets what `flags` has win. Its group settings win in every group.
    pub fn overridden_by(mut self, mut flags: Self) -> Self {
        let is_wide = |group: &GroupDraft| group.is_sweep() || group.count > Some(1);
        if !is_wide(&self.common) && self.groups.iter().any(is_wide) {
            // The single tasks before and after a sweep stay single.
            let sweep = GroupDraft {
                params: take(&mut flags.common.params),
                list: flags.common.list.take(),
                indexes: flags.common.indexes.take(),
                ..GroupDraft::default()
            };
            for group in self.groups.iter_mut().filter(|group| is_wide(group)) {
                *group = sweep.clone().over(group);
            }
        }
        for group in self.groups.iter_mut().chain([&mut self.common]) {
            group.selector = group.selector.yielding_to(&flags.common.selector);
        }
        Self {
            name: flags.name.or(self.name),
            key: flags.key.or(self.key),
            queue: flags.queue.or(self.queue),
            priority: flags.priority.or(self.priority),
            pool: flags.pool.or(self.pool),
            after: if flags.after.is_empty() { self.after } else { flags.after },
            gang: flags.gang.or(self.gang),
            after_each: flags.after_each.or(self.after_each),
            max_failures: flags.max_failures.or(self.max_failures),
            groups: self.groups.into_iter().map(|group| flags.common.clone().over(&group)).collect(),
            common: flags.common.over(&self.common),
        }
    }

    /// Fills in the defaults and checks the whole.
    pub fn resolve(mut self) -> Result<JobSpec, Invalid> {
        if self.groups.is_empty() {
            self.groups.push(GroupDraft::default());
        }
        let alone = self.groups.len() == 1;
        let name = |(group, number): (&GroupDraft, usize)| {
            group.name.clone().unwrap_or_else(|| {
                if alone { GroupSpec::DEFAULT_NAME.to_owned() } else { format!("group{number}") }
            })
        };
        require!(self.groups.len() <= limits::GROUPS_PER_JOB, "more than {} groups", limits::GROUPS_PER_JOB);
        let names: Vec<_> = self.groups.iter().zip(1..).map(name).collect();
        self.groups = self.groups.into_iter().map(|group| group.over(&self.common)).collect();
        self.lend_sweeps(&names);
        let groups = self.groups.into_iter().zip(&names).map(|(group, name)| group.resolve(name, &names));
        let groups = groups.collect::<Result<Vec<_>, _>>()?;
        let spec = JobSpec {
            provenance: Default::default(),
            labels: Default::default(),
            name: self.name.unwrap_or_else(|| name_after_program(&groups)).into(),
            key: self.key.map(Into::into),
            queue: self.queue,
            priority: self.priority.unwrap_or(0),
            pool: self.pool.map(Into::into),
            after: self.after,
            after_each: self.after_each,
            max_failures: self.max_failures,
            gang: self.gang.unwrap_or(false),
            driven: false,
            groups,
        };
        spec.check()?;
        Ok(spec)
    }

    /// A group that goes index by index with an earlier one, and has no count of its own, has that one's tasks and values.
    fn lend_sweeps(&mut self, names: &[String]) {
        for at in 0..self.groups.len() {
            let (earlier, [own, ..]) = self.groups.split_at_mut(at) else { break };
            let leader = earlier.iter().zip(names).find(|(_, name)| own.after_each.as_ref() == Some(name));
            if let Some((leader, _)) = leader.filter(|_| own.count.is_none() && !own.is_sweep()) {
                own.count = leader.count;
                own.indexes = leader.indexes.clone();
                own.list = leader.list.clone();
                own.params = leader.params.clone();
            }
        }
    }
}

fn name_after_program(groups: &[GroupSpec]) -> String {
    let program = groups.iter().find_map(|group| group.launch.as_ref()?.command.first()?.rsplit('/').next());
    program.filter(|name| check_text("name", name).is_ok()).unwrap_or("job").to_owned()
}

fn checked(check: impl Fn(&str) -> Result<(), Invalid>) -> impl Fn(Value) -> Result<String, ParseError> {
    move |value| value.blame(check(value.text()?)).and_then(|()| value.string())
}

fn read_after<T: FromStr<Err: Display>>(table: &Table) -> Result<Vec<Dependency<T>>, ParseError> {
    let mut after = Vec::new();
    for (key, condition) in Condition::KEYS {
        for name in table.read(key, |value| value.one_or_more(r#"["fetch", "build"]"#))?.unwrap_or_default() {
            after.push(Dependency { on: name.parse()?, condition });
        }
    }
    Ok(after)
}

fn read_groups(value: Value, folder: &Path) -> Result<Vec<GroupDraft>, ParseError> {
    let tables = if value.is_table() { vec![value] } else { value.list("[[group]]")? };
    if tables.len() > limits::GROUPS_PER_JOB {
        return Err(value.error(format!("more than {} groups", limits::GROUPS_PER_JOB)));
    }
    let read_group = |group: Value| {
        let (table, others) = group.partition(GROUP_KEYS)?;
        match others.first() {
            Some(entry) if JOB_KEYS.contains(&entry.key()) => Err(entry
                .error(format!("`{}` is for the whole job; move it above the first [[group]]", entry.key()))),
            Some(entry) => Err(entry.unknown(GROUP_KEYS)),
            None => Ok(GroupDraft {
                name: table.read("name", checked(|name| check_identifier("group", name)))?,
                after: read_after(&table)?,
                after_each: table.read("after_each", Value::string)?,
                outputs_of: table
                    .read("outputs_of", |names| {
                        names.one_or_more(r#"["map"]"#)?.into_iter().map(Value::string).collect()
                    })?
                    .unwrap_or_default(),
                gang: table.read("gang", Value::boolean)?.unwrap_or(false),
                ..GroupDraft::read(&table, folder)?
            }),
        }
    };
    tables.into_iter().map(read_group).collect()
}

impl GroupDraft {
    /// All but the keys that at the top of a file are the job's.
    fn read(table: &Table, folder: &Path) -> Result<Self, ParseError> {
        let resources = table.resources()?;
        let texts = |key| {
            Ok::<_, ParseError>(
                table.read(key, |value| value.one_or_more(r#"["a.txt", "lib"]"#))?.unwrap_or_default(),
            )
        };
        let shipments = |key, is_archive| -> Result<Vec<_>, ParseError> {
            texts(key)?
                .into_iter()
                .map(|text| Ok(Shipment { text: text.string()?, folder: folder.into(), is_archive }))
                .collect()
        };
        let variable = |entry: Value| {
            entry.blame(check_variable(entry.key()))?;
            Ok((entry.key().to_owned(), entry.string()?))
        };
        let (list_file, list) = match sweep::read_list(table, folder)? {
            Some(Listed::File(file)) => (Some(file), None),
            Some(Listed::Here(list)) => (None, Some(list)),
            None => (None, None),
        };
        Ok(Self {
            name: None,
            after_each: None,
            outputs_of: Vec::new(),
            list_file,
            list,
            fills_in: false,
            params: table.read("param", sweep::read_params)?.unwrap_or_default(),
            indexes: table.read("indexes", sweep::read_indexes)?,
            max_running: table.read("max_running", Value::integer)?,
            executables: texts("executables")?
                .into_iter()
                .map(|name| name.blame(inner_path("the name", name.text()?)))
                .collect::<Result<_, _>>()?,
            count: table
                .read("count", |value| value.blame(check_count(value.integer()?)).and(value.integer()))?,
            command: table.read("command", |value| {
                value.list(r#"["sh", "-c", "echo hi"]"#)?.into_iter().map(Value::string).collect()
            })?,
            resources,
            selector: [
                table.read("selector", Value::selector)?,
                table.read("gpu_model", |models| models.one_of(GPU_MODEL))?,
            ]
            .into_iter()
            .flatten()
            .collect(),
            tolerations: table.read("tolerations", Value::taints)?.unwrap_or_default(),
            after: Vec::new(),
            gang: false,
            env: table
                .read("env", |env| env.entries()?.into_iter().map(variable).collect())?
                .unwrap_or_default(),
            workdir: table.read("workdir", |value| Ok(folder.join(value.text()?)))?,
            retries: table
                .read("retries", |value| value.blame(check_retries(value.integer()?)).and(value.integer()))?,
            backoff: table.read("backoff", Value::duration)?,
            time_limit: table.read("time_limit", |value| {
                value.blame(check_time_limit(value.duration()?)).and(value.duration())
            })?,
            grace: table.read("grace", Value::duration)?,
            on_disconnect: table.read("on_disconnect", Value::parse)?,
            shipments: [shipments("files", false)?, shipments("archives", true)?].concat(),
            inputs: Vec::new(),
            outputs: texts("outputs")?
                .into_iter()
                .map(|path| path.blame(inner_path("the output", path.text()?)))
                .collect::<Result<_, _>>()?,
        })
    }

    /// This draft, with `base` filling in what it leaves out.
    fn over(self, base: &Self) -> Self {
        let base = base.clone();
        let taken: BTreeSet<_> = self.inputs.iter().map(|own| own.name.clone()).collect();
        let mut params = base.params;
        for (name, values) in self.params {
            match params.iter_mut().find(|(known, _)| known.eq_ignore_ascii_case(&name)) {
                Some((_, known)) => *known = values,
                None => params.push((name, values)),
            }
        }
        Self {
            params,
            after_each: self.after_each.or(base.after_each),
            outputs_of: [base.outputs_of, self.outputs_of].concat(),
            list_file: self.list_file.or(base.list_file),
            list: self.list.or(base.list),
            indexes: self.indexes.or(base.indexes),
            fills_in: self.fills_in || base.fills_in,
            max_running: self.max_running.or(base.max_running),
            executables: [base.executables, self.executables].concat(),
            inputs: base
                .inputs
                .into_iter()
                .filter(|input| !taken.contains(&input.name))
                .chain(self.inputs)
                .collect(),
            shipments: [base.shipments, self.shipments].concat(),
            outputs: [base.outputs, self.outputs].concat(),
            name: self.name.or(base.name),
            count: self.count.or(base.count),
            command: self.command.or(base.command),
            resources: base.resources.into_iter().chain(self.resources).collect(),
            selector: [base.selector, self.selector].into_iter().collect(),
            tolerations: &base.tolerations | &self.tolerations,
            after: [base.after, self.after].concat(),
            gang: base.gang || self.gang,
            env: base.env.into_iter().chain(self.env).collect(),
            workdir: self.workdir.or(base.workdir),
            retries: self.retries.or(base.retries),
            backoff: self.backoff.or(base.backoff),
            time_limit: self.time_limit.or(base.time_limit),
            grace: self.grace.or(base.grace),
            on_disconnect: self.on_disconnect.or(base.on_disconnect),
        }
    }

    fn is_sweep(&self) -> bool {
        self.fills_in || self.list.is_some() || !self.params.is_empty() || self.indexes.is_some()
    }

    /// Its sweep, and how many tasks it has.
    fn take_sweep(&mut self) -> Result<(Option<Sweep>, u32), Invalid> {
        if let Some(file) = &self.list_file {
            return Err(Invalid(format!("{:?}: files cannot be read here; write the list out", file.path)));
        }
        let sweep = self.is_sweep().then(|| Sweep { list: self.list.take(), params: take(&mut self.params) });
        let size = sweep.as_ref().and_then(Sweep::size);
        require!(size != Some(0), "the sweep has no values");
        if let Some((size, last)) = size.zip(self.indexes.as_ref().map(Indexes::last)) {
            require!(
                u64::from(last) < size,
                "the sweep has no index {last}: its indexes run from 0 to {}",
                size - 1
            );
        }
        let own = self.indexes.as_ref().map(|indexes| indexes.count().into()).or(size);
        if let Some((own, count)) = own.zip(self.count) {
            let chooses =
                size.is_none() && self.indexes.as_ref().is_some_and(|indexes| indexes.last() < count);
            require!(
                own == u64::from(count) || chooses,
                "the sweep has {own} tasks, so leave the count of {count} out"
            );
        }
        let count = own.or(self.count.map(Into::into)).unwrap_or(1);
        check_count(count).map(|()| (sweep, count as u32))
    }

    fn resolve(mut self, name: &str, names: &[String]) -> Result<GroupSpec, Invalid> {
        require!(
            self.after.len().max(self.outputs_of.len()) <= limits::GROUPS_PER_JOB,
            "group `{name}` waits for more than {} others",
            limits::GROUPS_PER_JOB
        );
        let position = |on: &String| {
            names.iter().position(|name| name == on).map(|at| at as u32).ok_or_else(|| {
            let nearest = nearest(on, names.iter().map(String::as_str)).unwrap_or_default();
            let hint = "and `after` for another job goes above the first [[group]]";
            Invalid(format!("group `{name}` waits for {on:?}, which is no group of this job; the nearest is `{nearest}`, {hint}"))
        })
        };
        let (sweep, count) = self.take_sweep()?;
        let after_each = self.after_each.as_ref().map(position).transpose()?;
        let outputs_of: BTreeSet<_> = self.outputs_of.iter().map(position).collect::<Result<_, _>>()?;
        let mut after: Vec<_> = self
            .after
            .iter()
            .map(|it| Ok(Dependency { on: position(&it.on)?, condition: it.condition }))
            .collect::<Result<_, Invalid>>()?;
        for &on in &outputs_of {
            if after_each != Some(on) && after.iter().all(|it| it.on != on) {
                after.push(Dependency { on, condition: Condition::Succeeded });
            }
        }
        let executables = BTreeSet::from_iter(&self.executables);
        for input in self
            .inputs
            .iter_mut()
            .filter(|input| input.kind == InputKind::File && executables.contains(&input.name))
        {
            input.kind = InputKind::Executable;
        }
        let workdir = self.workdir.map(|path| path.into_os_string().into_string()).transpose();
        let workdir = workdir.map_err(|path| Invalid(format!("workdir {path:?} is not UTF-8")))?;
        if let Some(shipment) = self.shipments.first() {
            return Err(Invalid(format!("{:?}: files cannot be shipped here", shipment.text)));
        }
        let outputs: BTreeSet<_> =
            self.outputs.iter().map(|path| inner_path("the output", path)).collect::<Result<_, _>>()?;
        require!(
            outputs.len() <= limits::OUTPUTS,
            "more than {} outputs for a task; a folder or a glob is one",
            limits::OUTPUTS
        );
        let inputs = settle_inputs(self.inputs)?;
        let outputs = outputs.into_iter().collect();
        Ok(GroupSpec {
            name: name.into(),
            filter: Filter { selector: self.selector, tolerations: self.tolerations, adapter: None },
            after,
            after_each,
            outputs_of: outputs_of.into_iter().collect(),
            count,
            indexes: self.indexes,
            max_running: self.max_running,
            request: GroupSpec::default_request().iter().chain(self.resources).collect(),
            launch: self.command.map(|command| Launch {
                command,
                env: self.env,
                workdir,
                attached: false,
                inputs,
                outputs,
                sweep,
            }),
            retry: Retry {
                limit: self.retries.unwrap_or(0),
                backoff: self.backoff.unwrap_or(Retry::DEFAULT_BACKOFF),
            },
            time_limit: self.time_limit,
            grace: self.grace.unwrap_or(GroupSpec::DEFAULT_GRACE),
            lease: (self.on_disconnect == Some(OnDisconnect::Stop)).then_some(GroupSpec::DEFAULT_LEASE),
            gang: self.gang,
            driver: false,
        })
    }
}

//! A scenario file: queues, nodes, and what happens to them when.

mod changes;
mod jobs;
mod nodes;
mod play;

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::file::{ParseError, QueueFile, Table, Value, read};
use allot_model::{Invalid, QueueTree, Resource, Resources, check_identifier, check_text, limits, nearest};

use changes::Change;
use jobs::Arrivals;
use nodes::Fleet;

const KEYS: &[&str] = &["title", "until", "boot_time", "queues", "groups", "node", "job", "change"];

/// Reads the queue file that a scenario names.
type Load<'a> = &'a dyn Fn(&str) -> Result<QueueFile, Invalid>;

pub struct Scenario {
    pub title: Option<String>,
    /// With none, it runs until it comes to rest.
    until: Option<Duration>,
    /// Of the nodes that pools buy.
    boot_time: Option<Duration>,
    queues: QueueTree,
    /// Each user's groups.
    users: BTreeMap<String, Vec<String>>,
    fleets: Vec<Fleet>,
    jobs: Vec<Arrivals>,
    changes: Vec<Change>,
    warnings: Vec<String>,
}

impl Scenario {
    /// `load` is given each path that `queues` names, as it is written.
    pub fn parse(text: &str, load: impl Fn(&str) -> Result<QueueFile, Invalid>) -> Result<Self, ParseError> {
        read(text, &[KEYS, QueueFile::KEYS].concat(), |file| {
            let title = file.read("title", |title| {
                title.blame(check_text("the title", title.text()?)).and(title.string())
            })?;
            let until = file.read("until", positive_duration)?;
            let mut warnings = Vec::new();
            let queues = read_queues(&file, &load, &mut warnings)?.unwrap_or_default();
            let users = file.read("groups", read_groups)?.unwrap_or_default();
            let fleets = file.read("node", nodes::read)?.unwrap_or_default();
            let jobs = file.read("job", |jobs| jobs::read(jobs, until))?.unwrap_or_default();
            if fleets.is_empty() && queues.rules.scaled().is_empty() {
                return Err(Invalid(
                    "there is no node; add [[node]] with, say, cpu = 8 and memory = \"32Gi\"".into(),
                )
                .into());
            }
            if jobs.is_empty() {
                return Err(
                    Invalid("there is no job; add [[job]] with, say, runs_for = \"5m\"".into()).into()
                );
            }
            let changes =
                file.read("change", |changes| changes::read(changes, &fleets, &jobs, &load, &mut warnings))?;
            Ok(Self {
                title,
                until,
                boot_time: file.read("boot_time", duration)?,
                queues,
                users,
                fleets,
                jobs,
                changes: changes.unwrap_or_default(),
                warnings,
            })
        })
    }

    /// Of all the nodes, whenever they join, and all that pools may buy.
    pub fn capacity(&self) -> Resources {
        let mut capacity = Resources::ZERO;
        self.fleets
            .iter()
            .for_each(|fleet| capacity.add_times(&fleet.node.resources, fleet.names.len() as u64));
        self.queues
            .rules
            .scaled()
            .iter()
            .for_each(|(_, pool)| capacity.add_times(&pool.node.resources, pool.max_nodes.into()));
        capacity
    }

    /// The resource of which the tasks together ask for the most, against what the nodes have.
    pub fn scarcest(&self) -> Resource {
        let pressure = |resource: &Resource, capacity: u64| {
            let groups =
                self.jobs.iter().flat_map(|jobs| jobs.spec.groups.iter().map(|group| (jobs.times, group)));
            let asked = groups.map(|(times, group)| {
                times as f64 * f64::from(group.count) * group.request.get(resource) as f64
            });
            asked.sum::<f64>() / capacity as f64
        };
        let capacity = self.capacity();
        let pressures = capacity.iter().map(|(resource, amount)| (pressure(&resource, amount), resource));
        // Of equals, `min_by` gives the first, which is CPU.
        pressures.min_by(|a, b| b.0.total_cmp(&a.0)).map_or(Resource::Cpu, |(_, resource)| resource)
    }
}

/// Those that a table names in `queues`, or has written in it.
fn read_queues(
    table: &Table,
    load: Load,
    warnings: &mut Vec<String>,
) -> Result<Option<QueueTree>, ParseError> {
    let file = match (table.get("queues"), QueueFile::KEYS.iter().find_map(|key| table.get(key))) {
        (None, None) => return Ok(None),
        (None, Some(_)) => QueueFile::read(table)?,
        (Some(path), _) if path.is_table() => {
            return Err(path
                .error("`queues` is the path of a queue file; to set up a queue here, write [queue.NAME]"));
        }
        (Some(path), None) => path.blame(load(path.text()?))?,
        (Some(_), Some(inline)) => {
            return Err(inline.error(format!("`{}` belongs in the file that `queues` names", inline.key())));
        }
    };
    warnings.extend(file.warnings);
    Ok(Some(file.tree))
}

/// Turns the groups' lists of members into the members' lists of groups.
fn read_groups(groups: Value) -> Result<BTreeMap<String, Vec<String>>, ParseError> {
    let mut users = BTreeMap::<String, Vec<String>>::new();
    for group in groups.entries()? {
        group.blame(check_identifier("group", group.key()))?;
        for member in one_or_more(group)? {
            let groups = users.entry(identifier("user")(member)?).or_default();
            if groups.len() == limits::GROUPS_PER_USER {
                return Err(
                    member.error(format!("a user is in more than {} groups", limits::GROUPS_PER_USER))
                );
            }
            groups.push(group.key().to_owned());
        }
    }
    Ok(users)
}

fn one_or_more(value: Value<'_>) -> Result<Vec<Value<'_>>, ParseError> {
    if value.text().is_ok() { Ok(vec![value]) } else { value.list(r#"["one", "another"]"#) }
}

fn identifier(what: &str) -> impl Fn(Value) -> Result<String, ParseError> {
    move |value| value.blame(check_identifier(what, value.text()?)).and_then(|()| value.string())
}

/// In whole milliseconds, which is how the clock ticks.
fn duration(value: Value) -> Result<Duration, ParseError> {
    let duration = value.duration()?;
    let is_whole = duration.subsec_nanos().is_multiple_of(1_000_000);
    is_whole.then_some(duration).ok_or_else(|| value.error(format!("`{}` is finer than 1ms", value.key())))
}

fn positive_duration(value: Value) -> Result<Duration, ParseError> {
    Some(duration(value)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| value.error(format!("`{}` must be at least 1ms", value.key())))
}

fn positive_count(value: Value) -> Result<u64, ParseError> {
    Some(value.integer()?)
        .filter(|count| *count > 0)
        .ok_or_else(|| value.error(format!("`{}` must be at least 1", value.key())))
}

/// The complaint that `value` names no `what`.
fn not_found<'a>(value: Value, what: &str, known: impl IntoIterator<Item = &'a str>) -> ParseError {
    let name: String = value.text().unwrap_or_default().chars().take(limits::NAME_BYTES).collect();
    let hint = nearest(&name, known).map(|name| format!("; the nearest is {name:?}")).unwrap_or_default();
    value.error(format!("there is no {what} named {name:?}{hint}"))
}

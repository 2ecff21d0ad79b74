//! A scenario file: queues, nodes, and what happens to them when.

mod changes;
mod jobs;
mod nodes;
mod run;
mod values;

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::file::{ParseError, QueueFile, Value, read};
use allot_model::{
    Invalid, NodeTemplate, QueueTree, Resource, Resources, check_identifier, check_text, limits,
};

use changes::Change;
use jobs::Arrivals;
use nodes::Fleet;
use values::{duration, identifier, one_or_more, positive_duration, read_queues};

const KEYS: &[&str] =
    &["title", "until", "boot_time", "delivered", "queues", "groups", "node", "job", "change"];

pub struct Scenario {
    pub title: Option<String>,
    /// When the simulation ends. With `None`, it runs until nothing more happens.
    until: Option<Duration>,
    /// How long a provisioned node takes to join.
    boot_time: Option<Duration>,
    /// The machines that some pools get, in place of their `node`.
    deliveries: Vec<(String, NodeTemplate)>,
    queues: QueueTree,
    /// Each user's groups.
    users: BTreeMap<String, Vec<String>>,
    fleets: Vec<Fleet>,
    jobs: Vec<Arrivals>,
    changes: Vec<Change>,
    warnings: Vec<String>,
}

impl Scenario {
    /// `load` is called with each path that `queues` names, exactly as written.
    pub fn parse(text: &str, load: impl Fn(&str) -> Result<QueueFile, Invalid>) -> Result<Self, ParseError> {
        read(text, &[KEYS, QueueFile::KEYS].concat(), |file| {
            let title = file.read("title", |title| {
                title.locate(check_text("the title", title.text()?)).and(title.string())
            })?;
            let until = file.read("until", positive_duration)?;
            let mut warnings = Vec::new();
            let queues = read_queues(&file, &load, &mut warnings)?.unwrap_or_default();
            let users = file.read("groups", read_groups)?.unwrap_or_default();
            let fleets = file.read("node", nodes::read)?.unwrap_or_default();
            let jobs = file.read("job", |jobs| jobs::read(jobs, until))?.unwrap_or_default();
            if fleets.is_empty() && queues.rules.scaled().is_empty() {
                let message = "there is no node; add [[node]] with, say, cpu = 8 and memory = \"32Gi\"";
                return Err(Invalid(message.into()).into());
            }
            if jobs.is_empty() {
                let message = "there is no job; add [[job]] with, say, runs_for = \"5m\"";
                return Err(Invalid(message.into()).into());
            }
            let changes =
                file.read("change", |changes| changes::read(changes, &fleets, &jobs, &load, &mut warnings))?;
            let changes = changes.unwrap_or_default();
            let is_scaled = |pool: &str| {
                let later = changes.iter().filter_map(|change| change.queues.as_ref());
                later.chain([&queues]).any(|tree| tree.rules.scaling(pool).is_some())
            };
            let deliveries = file.read("delivered", |pools| nodes::read_deliveries(pools, is_scaled))?;
            Ok(Self {
                title,
                until,
                boot_time: file.read("boot_time", duration)?,
                deliveries: deliveries.unwrap_or_default(),
                queues,
                users,
                fleets,
                jobs,
                changes,
                warnings,
            })
        })
    }

    /// The capacity of all the nodes, whenever they join, and of all the nodes that pools may provision.
    pub fn capacity(&self) -> Resources {
        let mut capacity = Resources::ZERO;
        for fleet in &self.fleets {
            capacity.add_times(&fleet.node.resources, fleet.names.len() as u64);
        }
        for (_, pool) in self.queues.rules.scaled() {
            capacity.add_times(&pool.node.resources, pool.max_nodes.into());
        }
        capacity
    }

    /// The resource with the highest ratio of total requests to capacity.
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
        // Among equals `min_by` returns the first, which is CPU.
        pressures.min_by(|a, b| b.0.total_cmp(&a.0)).map_or(Resource::Cpu, |(_, resource)| resource)
    }
}

/// Turns the groups' lists of members into the members' lists of groups.
fn read_groups(groups: Value) -> Result<BTreeMap<String, Vec<String>>, ParseError> {
    let mut users = BTreeMap::<String, Vec<String>>::new();
    for group in groups.entries()? {
        group.locate(check_identifier("group", group.key()))?;
        for member in one_or_more(group)? {
            let groups = users.entry(identifier("user")(member)?).or_default();
            if groups.len() == limits::GROUPS_PER_USER {
                let message = format!("a user is in more than {} groups", limits::GROUPS_PER_USER);
                return Err(member.error(message));
            }
            groups.push(group.key().to_owned());
        }
    }
    Ok(users)
}

//! The `[[node]]` tables of a scenario.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::file::{ParseError, Value};
use allot_model::{DEFAULT_POOL, Name, NodeTemplate, check_identifier, limits};

use super::values::{duration, identifier, positive_count, positive_duration};

const KEYS: &[&str] = &["name", "count", "pool", "at", "fails_after"];
const DEFAULT_NAME: &str = "n";

/// A set of identical nodes that join together.
pub(super) struct Fleet {
    pub line: usize,
    pub at: Duration,
    /// The name as written in the scenario, which refers to all these nodes.
    pub name: Option<String>,
    pub names: Vec<Name>,
    pub pool: String,
    pub node: NodeTemplate,
    /// Every task on these nodes fails after this long.
    pub fails_after: Option<Duration>,
}

pub(super) fn read(nodes: Value) -> Result<Vec<Fleet>, ParseError> {
    let mut fleets = Vec::new();
    let mut taken = BTreeSet::new();
    let mut numbers = BTreeMap::<String, u64>::new();
    for (line, value) in nodes.tables()? {
        let table = value.table(&[KEYS, NodeTemplate::KEYS].concat())?;
        let name = table.read("name", identifier("node"))?;
        let count = table.read("count", positive_count)?;
        if count.unwrap_or(1) > (limits::NODES - taken.len()) as u64 {
            return Err(value.error(format!("the scenario passes the limit of {} nodes", limits::NODES)));
        }
        let names: Vec<Name> = match (name.as_deref(), count) {
            (Some(name), None) => vec![name.into()],
            (stem, count) => {
                let stem = stem.unwrap_or(DEFAULT_NAME);
                let last = numbers.entry(stem.to_owned()).or_default();
                let first = *last + 1;
                *last += count.unwrap_or(1);
                (first..=*last).map(|number| format!("{stem}{number}").into()).collect()
            }
        };
        if let Some(name) = names.iter().find(|name| !taken.insert(Name::clone(name))) {
            return Err(value.error(format!("two nodes are named {name}")));
        }
        let node = NodeTemplate::read(value, &table)?;
        let pool = table.read("pool", identifier("pool"))?.unwrap_or(DEFAULT_POOL.into());
        let at = table.read("at", duration)?.unwrap_or_default();
        let fails_after = table.read("fails_after", positive_duration)?;
        fleets.push(Fleet { line, at, name, names, pool, node, fails_after });
    }
    Ok(fleets)
}

/// Reads the machine that each named pool's provider really delivers. `is_scaled` says which pools have a provider.
pub(super) fn read_deliveries(
    pools: Value,
    is_scaled: impl Fn(&str) -> bool,
) -> Result<Vec<(String, NodeTemplate)>, ParseError> {
    let read_one = |pool: Value| {
        let name = pool.key();
        pool.locate(check_identifier("pool", name))?;
        if !is_scaled(name) {
            return Err(pool.error(format!("there is no pool {name} with a `provider`")));
        }
        Ok((name.to_owned(), NodeTemplate::read(pool, &pool.table(NodeTemplate::KEYS)?)?))
    };
    pools.entries()?.into_iter().map(read_one).collect()
}

//! The `[[node]]` tables of a scenario.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::file::{ParseError, Value};
use allot_model::{DEFAULT_POOL, Name, NodeTemplate, limits};

use super::values::{duration, identifier, positive_count};

const KEYS: &[&str] = &["name", "count", "pool", "at"];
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
        fleets.push(Fleet { line, at, name, names, pool, node });
    }
    Ok(fleets)
}

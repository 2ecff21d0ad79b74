//! The `[pool.NAME]` tables of a queue file.

use std::collections::BTreeMap;

use super::queue_settings::read_access;
use super::{ParseError, Table, Value};
use crate::{Name, NodeTemplate, PoolSettings, Resource, Resources, Scaling, check_identifier, limits};

const KEYS: &[&str] = &["allow", "cost", "packing", "provider"];
const SCALING_KEYS: &[&str] = &["node", "min_nodes", "max_nodes", "idle_timeout", "boot_timeout"];

pub(super) fn read(
    pools: Value,
    warnings: &mut Vec<String>,
) -> Result<BTreeMap<Name, PoolSettings>, ParseError> {
    let entries = pools.entries()?;
    pools.at_most(entries.len(), limits::POOLS, "pools")?;
    entries.into_iter().map(|pool| Ok((pool.key().into(), read_pool(pool, warnings)?))).collect()
}

fn read_pool(pool: Value, warnings: &mut Vec<String>) -> Result<PoolSettings, ParseError> {
    pool.locate(check_identifier("pool", pool.key()))?;
    let table = pool.table(&[KEYS, SCALING_KEYS].concat())?;
    let cost =
        |value: Value| value.parse().map_err(|_| value.error("`cost` must be a number from 0 to 1000000"));
    let scaling = read_scaling(pool, &table)?;
    if let Some(key) = SCALING_KEYS.iter().find(|key| scaling.is_none() && table.get(key).is_some()) {
        warnings.push(format!("pool {} has no `provider`, so its `{key}` has no effect", pool.key()));
    }
    for resource in [Resource::Cpu, Resource::Memory] {
        if scaling.as_ref().is_some_and(|scaling| scaling.node.resources.get(&resource) == 0) {
            warnings.push(format!(
                "the `node` of pool {} has no {resource}, so no task that asks for some will grow it",
                pool.key()
            ));
        }
    }
    Ok(PoolSettings {
        allow: table.read("allow", read_access)?,
        cost: table.read_or_default("cost", cost)?,
        packing: table.read_or_default("packing", Value::parse)?,
        scaling,
    })
}

fn read_scaling(pool: Value, table: &Table) -> Result<Option<Scaling>, ParseError> {
    let count = |value: Value| match value.integer::<u32>()? {
        count if count as usize <= limits::NODES => Ok(count),
        _ => Err(value.error(format!("`{}` passes the limit of {} nodes", value.key(), limits::NODES))),
    };
    let timeout = |value: Value| {
        Some(value.duration()?)
            .filter(|timeout| timeout.as_secs() > 0)
            .ok_or_else(|| value.error(format!("`{}` must be at least 1s", value.key())))
    };
    let node = table.read("node", |node| NodeTemplate::read(node, &node.table(NodeTemplate::KEYS)?))?;
    let min_nodes = table.read("min_nodes", count)?.unwrap_or(0);
    let max_nodes = table.read("max_nodes", count)?;
    let idle_timeout = table.read("idle_timeout", timeout)?.unwrap_or(Scaling::DEFAULT_IDLE_TIMEOUT);
    let boot_timeout = table.read("boot_timeout", timeout)?.unwrap_or(Scaling::DEFAULT_BOOT_TIMEOUT);
    let Some(provider) = table.get("provider") else { return Ok(None) };
    provider.locate(check_identifier("provider", provider.text()?))?;
    let needs = |key| pool.error(format!("pool {} has a provider, so it needs `{key}`", pool.key()));
    let node = node.ok_or_else(|| needs("node"))?.into();
    let max_nodes = max_nodes.ok_or_else(|| needs("max_nodes"))?;
    if max_nodes as usize > limits::NODES {
        return Err(pool.error(format!(
            "pool {} has a `max_nodes` above the limit of {}",
            pool.key(),
            limits::NODES
        )));
    }
    if min_nodes > max_nodes {
        return Err(pool.error(format!("pool {} has a `min_nodes` above its `max_nodes`", pool.key())));
    }
    Ok(Some(Scaling {
        provider: provider.text()?.into(),
        node,
        min_nodes,
        max_nodes,
        idle_timeout,
        boot_timeout,
    }))
}

impl NodeTemplate {
    pub const KEYS: &[&str] = &["resources", "cpu", "memory", "gpu", "labels", "taints"];

    /// Reads the template's keys from `table`, which may have others. Errors are reported at `node`.
    pub fn read(node: Value, table: &Table) -> Result<Self, ParseError> {
        let resources = Resources::from_iter(table.resources()?);
        node.locate(resources.check_node())?;
        if resources.is_zero() {
            return Err(node.error("the node has nothing; give it, say, cpu = 8 and memory = \"32Gi\""));
        }
        Ok(Self {
            resources,
            labels: table.read_or_default("labels", Value::labels)?,
            taints: table.read_or_default("taints", Value::taints)?,
        })
    }
}

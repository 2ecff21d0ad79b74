//! Restricts a pod's node affinity to the nodes on which its job may run.

use allot_model::{DEFAULT_POOL, Name, Preview, Requirement};
use anyhow::{Result, ensure};
use serde_json::{Value, json};

pub fn restrict(spec: &mut Value, preview: &Preview, pool_label: &str) -> Result<()> {
    let pools = |names: &[Name], negated| Requirement {
        key: pool_label.into(),
        values: names.iter().map(Name::to_string).collect(),
        negated,
    };
    let mut required = Vec::from_iter(preview.required_selector.0.iter().cloned());
    if preview.closed_pools.iter().any(|pool| **pool == *DEFAULT_POOL) {
        // A node without the pool label is in the default pool, and would pass a `NotIn`.
        ensure!(!preview.open_pools.is_empty(), "no pool is open to this user in {}", preview.queue);
        required.push(pools(&preview.open_pools, false));
    } else if !preview.closed_pools.is_empty() {
        required.push(pools(&preview.closed_pools, true));
    }
    let mut affinity = spec["affinity"].clone();
    let terms =
        &mut affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
    let tests = |term: &Value, kind: &str| term[kind].as_array().cloned().unwrap_or_default();
    let existing = terms.as_array().cloned().unwrap_or_default();
    let is_tested = |key: &str| {
        spec["nodeSelector"].get(key).is_some()
            || existing.iter().flat_map(|term| tests(term, "matchExpressions")).any(|test| test["key"] == key)
    };
    required.extend(preview.default_selector.0.iter().filter(|test| !is_tested(&test.key)).cloned());
    if required.is_empty() {
        return Ok(());
    }
    // A node need match only one term, so the requirements are added to every term.
    let restricted = |mut term: Value| {
        let mut all = tests(&term, "matchExpressions");
        let missing = Vec::from_iter(required.iter().map(expression).filter(|test| !all.contains(test)));
        all.extend(missing);
        term["matchExpressions"] = all.into();
        term
    };
    // A term with no requirements matches no node. Adding requirements to it would make it match some.
    let is_empty =
        |term: &Value| tests(term, "matchExpressions").is_empty() && tests(term, "matchFields").is_empty();
    *terms = if existing.is_empty() {
        json!([restricted(json!({}))])
    } else {
        existing.into_iter().map(|term| if is_empty(&term) { term } else { restricted(term) }).collect()
    };
    spec["affinity"] = affinity;
    Ok(())
}

fn expression(Requirement { key, values, negated }: &Requirement) -> Value {
    if values.is_empty() {
        json!({ "key": key, "operator": if *negated { "DoesNotExist" } else { "Exists" } })
    } else {
        json!({ "key": key, "operator": if *negated { "NotIn" } else { "In" }, "values": values })
    }
}

//! The `[[placement]]` rules of a queue file.

use super::queue_settings::read_access;
use super::{ParseError, Value};
use crate::{PlacementRule, QueuePath, QueuePlacement, QueueTree, limits};

/// Returns each rule with the value that it was read from, for the lines of errors.
pub(super) fn read(value: Value<'_>) -> Result<Vec<(Value<'_>, QueuePlacement)>, ParseError> {
    let tables = if value.is_table() { vec![value] } else { value.list("[[placement]]")? };
    value.at_most(tables.len(), limits::PLACEMENT_RULES, "placement rules")?;
    tables.into_iter().map(|table| Ok((table, read_rule(table)?))).collect()
}

fn read_rule(value: Value) -> Result<QueuePlacement, ParseError> {
    let table = value.table(&["rule", "parent", "under", "create", "queue", "only", "except", "lenient"])?;
    let plain = PlacementRule::plain();
    let plain = plain.iter().map(|(word, rule)| (*word, Some(rule)));
    let words = Vec::from_iter(plain.clone().chain([("fixed", None)]));
    let rule = match (table.read("rule", |value| value.choice(&words))?, table.read("queue", Value::parse)?) {
        (None, _) => {
            return Err(
                value.error("a placement has no `rule`: requested, user, group, namespace, fixed or reject")
            );
        }
        (Some(None), Some(queue)) => PlacementRule::Fixed(queue),
        (Some(None), None) => return Err(value.error("the rule `fixed` needs a `queue`")),
        (Some(_), Some(_)) => {
            return Err(value.error("only the rule `fixed` takes a `queue`; did you mean `parent`?"));
        }
        (Some(Some(rule)), None) => rule.clone(),
    };
    let naming = Vec::from_iter(plain.filter(|(_, rule)| *rule != Some(&PlacementRule::Reject)));
    Ok(QueuePlacement {
        rule,
        parent: table.read("parent", Value::parse)?.unwrap_or_else(QueuePath::root),
        under: table.read("under", |value| value.choice(&naming))?.flatten().cloned(),
        create: table.read_or_default("create", Value::boolean)?,
        only: table.read("only", read_access)?,
        except: table.read("except", read_access)?,
        lenient: table.read_or_default("lenient", Value::boolean)?,
    })
}

/// Refuses a rule that could never place a job, and warns of rules and templates that have no effect.
pub(super) fn check(
    rules: Vec<(Value, QueuePlacement)>,
    tree: &QueueTree,
    warnings: &mut Vec<String>,
) -> Result<Vec<QueuePlacement>, ParseError> {
    let is_leaf = |path: &QueuePath| tree.queues.contains_key(path).then(|| tree.is_leaf(path));
    for (value, placement) in &rules {
        let parent = &placement.parent;
        match is_leaf(parent) {
            None => return Err(value.error(format!("the rule's parent, {parent}, is not in the file"))),
            Some(true) => {
                return Err(value.error(format!(
                    "the rule's parent, {parent}, has no queue below it; add `create = true`"
                )));
            }
            Some(false) => {}
        }
        if let Some(path) = placement.fixed_queue().filter(|path| !is_leaf(path).unwrap_or(placement.create))
        {
            return Err(value.error(format!("the rule's queue, {path}, is not a leaf in the file")));
        }
    }
    let rules: Vec<_> = rules.into_iter().map(|(_, placement)| placement).collect();
    if rules.iter().rev().skip(1).any(|placement| {
        placement.rule == PlacementRule::Reject && placement.only.is_none() && placement.except.is_none()
    }) {
        warnings.push("the placement rules after `reject` are never reached".into());
    }
    let idle =
        tree.templates.keys().filter(|path| !rules.iter().any(|placement| placement.may_create_under(path)));
    warnings.extend(
        idle.map(|path| format!("{path} has a template, but no placement rule creates queues there")),
    );
    Ok(rules)
}

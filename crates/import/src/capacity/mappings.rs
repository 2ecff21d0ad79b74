//! Reads `queue-mappings`, and the JSON rules that replace them.

use std::collections::{BTreeSet, HashMap};

use allot_model::file::ParseError;
use allot_model::{Access, Grantee, PlacementRule, QueuePath, QueuePlacement, limits};
use serde_json::Value;

use super::properties::{Properties, items};
use crate::access::grantees;
use crate::plan::Plan;
use crate::tree::Node;

/// A mapping in the older format: `u` or `g`, the user or group that it is for, and the target queue.
struct Mapping {
    kind: String,
    name: String,
    target: String,
    may_create: bool,
}

struct Mapper<'a> {
    node: &'a Node,
    auto_parents: &'a BTreeSet<QueuePath>,
    /// The queues by the last part of their paths. YARN accepts that short name if only one queue has it.
    short: HashMap<String, Option<QueuePath>>,
}

pub fn read(
    properties: &Properties,
    auto_parents: &BTreeSet<QueuePath>,
    plan: &mut Plan,
) -> Result<(), ParseError> {
    let is_json = properties.global("mapping-rule-format").is_some_and(|format| format.value_is("json"));
    let overrides =
        properties.global("queue-mappings-override.enable").is_some_and(|flag| flag.value_is("true"));
    let mut short = HashMap::new();
    for path in plan.queues.keys() {
        short.entry(path.name().to_owned()).and_modify(|only| *only = None).or_insert(Some(path.clone()));
    }
    let requests = requested(plan, &short);
    if !overrides {
        plan.placement.extend(requests.iter().cloned());
    }
    if let Some(node) = properties.global(if is_json { "mapping-rule-json" } else { "queue-mappings" }) {
        let mappings = if is_json { from_json(node, plan)? } else { from_list(node)? };
        Mapper { node, auto_parents, short }.add(mappings, plan)?;
    }
    if overrides {
        plan.placement.extend(requests);
    }
    plan.fall_back();
    Ok(())
}

/// The rules for a job that names a queue, by its full path or by its short name.
fn requested(plan: &mut Plan, short: &HashMap<String, Option<QueuePath>>) -> Vec<QueuePlacement> {
    let strict = QueuePlacement::new(PlacementRule::Requested, false);
    let leaves =
        short.values().flatten().filter(|path| plan.is_parent(path) == Some(false) && path.depth() > 1);
    let mut parents = BTreeSet::from_iter(leaves.filter_map(QueuePath::parent));
    if parents.len() > limits::PLACEMENT_RULES / 2 {
        plan.remark_at(None, "there are too many parents for a job to name its queue by the last part alone");
        parents.clear();
    }
    parents.extend((!parents.is_empty()).then(QueuePath::root));
    let lenient = |parent| QueuePlacement { parent, lenient: true, ..strict.clone() };
    parents.into_iter().map(lenient).chain([strict.clone()]).collect()
}

fn from_list(node: &Node) -> Result<Vec<Mapping>, ParseError> {
    let mapping = |item: &str| match Vec::from_iter(item.split(':').map(str::trim))[..] {
        [kind, name, target] => Ok(Mapping {
            kind: kind.to_lowercase(),
            name: name.replace("%user", "*"),
            target: target.into(),
            may_create: true,
        }),
        _ => Err(node.error(format!("the mapping {item:?} is not written u:NAME:QUEUE or g:NAME:QUEUE"))),
    };
    items(node).map(mapping).collect()
}

fn from_json(node: &Node, plan: &mut Plan) -> Result<Vec<Mapping>, ParseError> {
    let json: Value = serde_json::from_str(node.value())
        .map_err(|error| node.error(format!("`{}` is not JSON: {error}", node.name)))?;
    let mapping = |rule: &Value| {
        let text = |key: &str| rule[key].as_str().unwrap_or_default();
        let target = match text("policy") {
            "user" => "%user",
            "primaryGroup" | "secondaryGroup" => "%primary_group",
            "primaryGroupUser" | "secondaryGroupUser" => "%primary_group.%user",
            "specified" => "%specified",
            "defaultQueue" => "root.default",
            "reject" => "%reject",
            "custom" => text("customPlacement"),
            other => &format!("%{other}"),
        };
        if !["", "skip"].contains(&text("fallbackResult")) {
            plan.remark(
                node,
                format!(
                    "the `fallbackResult` {:?} is left out: a rule that finds no queue passes to the next",
                    text("fallbackResult")
                ),
            );
        }
        let parent = Some(text("parentQueue")).filter(|parent| !parent.is_empty() && target.starts_with('%'));
        Mapping {
            kind: text("type").chars().take(1).collect(),
            name: text("matches").into(),
            target: parent.map_or(target.into(), |parent| format!("{parent}.{target}")),
            may_create: rule["create"].as_bool().unwrap_or(true),
        }
    };
    let rules = json["rules"].as_array().ok_or_else(|| node.error("the JSON has no list of `rules`"))?;
    Ok(rules.iter().map(mapping).collect())
}

impl Mapper<'_> {
    fn add(&self, mappings: Vec<Mapping>, plan: &mut Plan) -> Result<(), ParseError> {
        // The order of consecutive rules for named users does not matter, so those with the same target
        // merge.
        let mut mergeable_from = plan.placement.len();
        let mut seen = BTreeSet::new();
        for mapping in mappings {
            let placement = self.placement(&mapping, plan).filter(|_| ["u", "g"].contains(&&*mapping.kind));
            let Some(placement) = placement else {
                let Mapping { kind, name, target, .. } = mapping;
                plan.remark(self.node, format!("the mapping {kind}:{name}:{target} is left out: it names no queue that Allot can find"));
                continue;
            };
            let users = grantees([(&*mapping.name, mapping.kind == "g")], self.node, plan).0;
            let is_new_user = matches!(users[..], [Grantee::User(_)]) && seen.insert(mapping.name);
            let alike = plan.placement[mergeable_from..]
                .iter_mut()
                .find(|other| QueuePlacement { only: None, ..QueuePlacement::clone(other) } == placement);
            match alike.and_then(|other| other.only.as_mut()).filter(|_| is_new_user) {
                Some(only) => only.0.extend(users),
                None => {
                    let only = (users != [Grantee::Everyone]).then_some(Access(users));
                    plan.place(QueuePlacement { only, ..placement }, self.node)?;
                }
            }
            if !is_new_user {
                mergeable_from = plan.placement.len();
            }
        }
        Ok(())
    }

    fn placement(&self, mapping: &Mapping, plan: &mut Plan) -> Option<QueuePlacement> {
        let mut variable = |part: &str| match part {
            "%user" => Some(PlacementRule::User),
            "%specified" => Some(PlacementRule::Requested),
            "%reject" => Some(PlacementRule::Reject),
            "%primary_group" | "%secondary_group" => {
                plan.remark(self.node, "Allot has no primary group: a mapping takes the first of a user's groups that has a queue");
                Some(PlacementRule::Group)
            }
            _ => None,
        };
        let parts = Vec::from_iter(mapping.target.split('.'));
        let (fixed, variables) =
            parts.split_at(parts.iter().position(|part| part.starts_with('%')).unwrap_or(parts.len()));
        let start = match fixed {
            [] | ["root", ..] => QueuePath::root(),
            [first, ..] => self.short.get(*first).cloned().flatten().or_else(|| first.parse().ok())?,
        };
        let path = fixed.iter().skip(1).try_fold(start, |path, part| path.join(part).ok())?;
        let placement = match variables {
            [] => QueuePlacement::new(PlacementRule::Fixed(path), true),
            [last] => QueuePlacement { parent: path, ..QueuePlacement::new(variable(last)?, true) },
            [outer, last] => QueuePlacement {
                parent: path,
                under: Some(variable(outer)?),
                ..QueuePlacement::new(variable(last)?, true)
            },
            _ => return None,
        };
        let create =
            mapping.may_create && self.auto_parents.iter().any(|parent| placement.may_create_under(parent));
        Some(QueuePlacement { create, lenient: placement.rule == PlacementRule::Requested, ..placement })
    }
}

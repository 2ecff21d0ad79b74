//! Reads `queuePlacementPolicy`.

use allot_model::file::ParseError;
use allot_model::{PlacementRule, QueuePath, QueuePlacement};

use crate::plan::Plan;
use crate::tree::Node;

pub fn read(top: &Node, plan: &mut Plan) -> Result<(), ParseError> {
    let Some(policy) = top.get("queuePlacementPolicy") else {
        plan.remark_at(None, "with no `queuePlacementPolicy`, a job goes to the queue that it names, or else to one named after its user, as by YARN's defaults");
        plan.placement = [PlacementRule::Requested, PlacementRule::User]
            .map(|rule| QueuePlacement::new(rule, true))
            .into();
        return Ok(());
    };
    for node in policy.all(&["rule"]) {
        if let Some(placement) = rule(node, plan, false)? {
            plan.place(placement, node)?;
        }
    }
    if plan.placement.is_empty() {
        return Err(policy.error("no rule can place a job"));
    }
    Ok(())
}

fn rule(node: &Node, plan: &mut Plan, is_nested: bool) -> Result<Option<QueuePlacement>, ParseError> {
    let name = node.get("name").ok_or_else(|| node.error("a rule has no `name`"))?;
    let create = node.get("create").is_none_or(|create| create.value_is("true"));
    let plain = |rule| QueuePlacement::new(rule, create);
    Ok(Some(match &*name.value().to_lowercase() {
        "specified" => QueuePlacement { lenient: !create, ..plain(PlacementRule::Requested) },
        "user" => plain(PlacementRule::User),
        "primarygroup" | "secondarygroupexistingqueue" => {
            plan.remark(
                node,
                "Allot has no primary group: the rule takes the first of a user's groups that has a queue",
            );
            QueuePlacement::new(PlacementRule::Group, create && name.value_is("primaryGroup"))
        }
        "default" => {
            let queue = node.get("queue").map(|queue| queue.locate(queue.value().parse())).transpose()?;
            plain(PlacementRule::Fixed(queue.unwrap_or_else(QueuePath::default_leaf)))
        }
        "reject" => QueuePlacement::new(PlacementRule::Reject, false),
        "nesteduserqueue" if !is_nested => {
            let inner =
                node.get("rule").ok_or_else(|| node.error("`nestedUserQueue` has no rule inside it"))?;
            let Some(parent) = rule(inner, plan, true)? else { return Ok(None) };
            plan.nest(plain(PlacementRule::User), parent, inner)
        }
        _ => {
            plan.leave_out(node, &format!("Allot has no rule like {:?}", name.value()));
            return Ok(None);
        }
    }))
}

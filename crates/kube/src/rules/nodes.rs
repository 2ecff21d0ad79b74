//! The rules that look at a node alone: selectors, node affinity and taints.

use std::collections::BTreeSet;

use allot_model::{Filter, Labels, Requirement, Selector, Taints, limits};
use k8s_openapi::api::core::v1::{
    NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm, Taint, Toleration,
};

use crate::node::{NAME_LABEL, Node, spell_taint};

#[derive(Clone, Debug, PartialEq)]
pub struct NodeRules {
    selector: Labels,
    /// One must match.
    terms: Option<Vec<NodeSelectorTerm>>,
    tolerations: Vec<Toleration>,
    /// It passes every node that the rules do.
    pub filter: Filter,
    /// And, but for oddities, no other.
    pub is_plain: bool,
}

impl NodeRules {
    pub fn new(selector: &Labels, affinity: &NodeAffinity, tolerations: Vec<Toleration>) -> Self {
        let terms = affinity
            .required_during_scheduling_ignored_during_execution
            .clone()
            .map(|it| it.node_selector_terms);
        let in_ours = |term: &NodeSelectorTerm| {
            let labels = term.match_expressions.iter().flatten().map(|it| requirement(&it.key, it));
            BTreeSet::from_iter(
                labels.chain(term.match_fields.iter().flatten().map(|it| requirement(NAME_LABEL, it))),
            )
        };
        let common = terms.iter().flatten().map(in_ours).reduce(|a, b| &a & &b).unwrap_or_default();
        let is_one_term = terms.as_ref().is_none_or(|terms| terms.len() == 1 && !common.is_empty());
        let all = Vec::from_iter(
            common
                .into_iter()
                .chain(selector.iter().map(|(key, value)| Requirement::one_of(key, [value]).ok())),
        );
        let ours = Selector(all.iter().flatten().cloned().collect());
        let tolerated: Taints = tolerations.iter().flat_map(tolerated).collect();
        let is_small = ours.check().is_ok();
        let are_few = tolerated.len() <= limits::LABELS;
        let filter = Filter {
            selector: if is_small { ours } else { Selector::default() },
            tolerations: if are_few { tolerated } else { "*".parse().into_iter().collect() },
            adapter: None,
        };
        let is_plain = is_one_term && all.iter().all(Option::is_some) && is_small && are_few;
        Self { selector: selector.clone(), terms, tolerations, filter, is_plain }
    }

    pub fn unknown(&self) -> Option<String> {
        let tests = self
            .terms
            .iter()
            .flatten()
            .flat_map(|term| term.match_expressions.iter().chain(&term.match_fields).flatten());
        let operators = tests
            .map(|test| &test.operator)
            .chain(self.tolerations.iter().filter_map(|it| it.operator.as_ref()));
        let known = ["", "In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt", "Equal"];
        operators
            .into_iter()
            .find(|it| !known.contains(&it.as_str()))
            .map(|operator| format!("the operator {operator}"))
    }

    pub fn selects(&self, node: &Node) -> bool {
        self.selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && self.terms.as_ref().is_none_or(|terms| matches_any(terms, node))
    }

    pub fn tolerates(&self, node: &Node) -> bool {
        node.taints.iter().all(|taint| self.tolerations.iter().any(|toleration| covers(toleration, taint)))
    }

    pub fn check(&self, node: &Node) -> Result<(), &'static str> {
        match (self.selects(node), self.tolerates(node)) {
            (false, _) => Err("its node selector or affinity"),
            (_, false) => Err("a taint or a cordon"),
            _ => Ok(()),
        }
    }
}

/// A term that tests nothing matches nothing.
pub fn matches_any(terms: &[NodeSelectorTerm], node: &Node) -> bool {
    terms.iter().any(|term| {
        let labels = term
            .match_expressions
            .iter()
            .flatten()
            .map(|test| holds(test, node.labels.get(&test.key).map(String::as_str)));
        let fields = term.match_fields.iter().flatten().map(|test| holds(test, Some(&node.name)));
        labels.chain(fields).reduce(|a, b| a && b).unwrap_or(false)
    })
}

fn holds(test: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let mut values = test.values.iter().flatten().map(String::as_str);
    match &*test.operator {
        "In" => values.any(|listed| Some(listed) == value),
        "NotIn" => values.all(|listed| Some(listed) != value),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        operator => compares(value, operator, values.next()),
    }
}

fn compares(value: Option<&str>, operator: &str, bound: Option<&str>) -> bool {
    let number = |text: Option<&str>| text?.parse::<i64>().ok();
    number(value)
        .zip(number(bound))
        .is_some_and(|(value, bound)| operator == "Gt" && value > bound || operator == "Lt" && value < bound)
}

fn covers(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |text: &Option<String>| text.clone().unwrap_or_default();
    let is_about_it = [(&toleration.effect, &taint.effect), (&toleration.key, &taint.key)]
        .iter()
        .all(|(own, its)| own.as_ref().is_none_or(|own| own.is_empty() || own == *its));
    is_about_it
        && match toleration.operator.as_deref().unwrap_or_default() {
            "Exists" => true,
            "Equal" | "" => text(&toleration.value) == text(&taint.value),
            operator => compares(taint.value.as_deref(), operator, toleration.value.as_deref()),
        }
}

fn requirement(key: &str, test: &NodeSelectorRequirement) -> Option<Requirement> {
    let negated = ["NotIn", "DoesNotExist"].contains(&&*test.operator);
    match &*test.operator {
        "In" | "NotIn" => {
            Some(Requirement { negated, ..Requirement::one_of(key, test.values.as_ref()?).ok()? })
        }
        "Exists" | "DoesNotExist" => Some(Requirement { key: key.into(), values: BTreeSet::new(), negated }),
        _ => None,
    }
}

fn tolerated(toleration: &Toleration) -> Vec<allot_model::Taint> {
    let Some(key) = toleration.key.as_deref().filter(|key| !key.is_empty()) else {
        return "*".parse().into_iter().collect();
    };
    let value = toleration
        .value
        .as_deref()
        .filter(|_| matches!(toleration.operator.as_deref(), None | Some("" | "Equal")));
    let effects = ["NoSchedule", "NoExecute"]
        .into_iter()
        .filter(|effect| toleration.effect.as_ref().is_none_or(|own| own.is_empty() || own == effect));
    effects.filter_map(|effect| spell_taint(key, value, effect)).collect()
}

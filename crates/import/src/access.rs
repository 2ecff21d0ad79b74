//! Access lists, which all three schedulers write in the same way.

use allot_model::{Access, Grantee};

use crate::plan::{Acl, Plan};
use crate::tree::Node;

impl Acl {
    /// Reads `user,user group,group`. A space at the start means that there is no user.
    pub fn read(node: &Node, plan: &mut Plan) -> Self {
        // If the value is on its own line, the space before it is only indentation.
        let text = if node.text.contains('\n') { node.value() } else { &node.text };
        let text = Vec::from_iter(text.split(',').map(|name| name.strip_prefix(' ').unwrap_or(name)))
            .join(",")
            .replace(" ,", ",");
        let (users, groups) = if node.text.starts_with(' ') && !node.text.contains('\n') {
            ("", &*text)
        } else {
            text.split_once(' ').unwrap_or((&text, ""))
        };
        if node.text.contains('\n') && !text.is_empty() && text != "*" && groups.is_empty() {
            plan.remark(node, format!("`{}` is on a line of its own, so it is unclear whether it names users or groups; it is read as users", node.name));
        }
        if node.text.contains(", ") {
            plan.remark(node, format!("`{}` has a space after a comma, which starts the groups; it is read as if there were none", node.name));
        }
        let names =
            users.split(',').map(|name| (name, false)).chain(groups.split(',').map(|name| (name, true)));
        Self { line: node.line, grantees: grantees(names, node, plan).0 }
    }
}

/// Parses names, each paired with whether it names a group. An invalid name is left out with a remark.
pub fn grantees<'a>(
    names: impl IntoIterator<Item = (&'a str, bool)>,
    node: &Node,
    plan: &mut Plan,
) -> Access {
    let grantee = |(name, is_group): (&str, bool)| {
        let name = Some(name.trim()).filter(|name| !name.is_empty())?;
        let grantee = if is_group && name != "*" { format!("@{name}").parse() } else { name.parse() };
        if grantee.is_err() {
            plan.remark(
                node,
                format!("{name:?} is left out, since it cannot be the name of a user or a group"),
            );
        }
        grantee.ok()
    };
    Access(names.into_iter().filter_map(grantee).collect())
}

/// Formats a grantee as a queue file writes it.
pub fn format_grantee(grantee: &Grantee) -> String {
    match grantee {
        Grantee::Everyone => "*".into(),
        Grantee::User(user) => user.to_string(),
        Grantee::Group(group) => format!("@{group}"),
    }
}

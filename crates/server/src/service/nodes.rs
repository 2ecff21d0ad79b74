//! Listing pools and nodes, and draining, resuming and removing nodes.

use std::time::Duration;

use allot_model::{
    Name, NodeState, NodeView, PoolView, RequestId, check_identifier, check_text, contains, limits,
};
use allot_state::{Change, Node, NodeChange, State};

use super::{Page, page_size};
use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::threads::run_blocking;

/// Keeps a page small when its nodes have many labels.
const LABEL_BYTES_IN_A_PAGE: usize = 1 << 20;

pub struct NodeQuery {
    /// A part of a node's name, or a label as `KEY=VALUE`.
    pub search: String,
    pub pool: Option<String>,
    pub state: Option<NodeState>,
    /// The name at which the page starts.
    pub from: String,
    pub limit: u32,
}

impl Caller {
    pub fn list_pools(&self) -> Vec<PoolView> {
        self.state.pool_views(self.identity())
    }

    pub async fn list_nodes(self, query: NodeQuery) -> Result<Page<NodeView, String>> {
        let list = move || {
            let page = find_nodes(&self.state, &query);
            self.check_pool_exists(query.pool.as_deref().filter(|_| page.items.is_empty())).map(|()| page)
        };
        run_blocking(list).await?
    }

    /// Only a drain has a `reason`.
    pub async fn change_node(
        &self,
        id: RequestId,
        name: Name,
        change: NodeChange,
        reason: Option<Name>,
    ) -> Result<()> {
        check_identifier("node", &name)?;
        let longest = Duration::from_secs(limits::DURATION_SECS);
        if matches!(change, NodeChange::Drain { deadline } if deadline > Some(longest)) {
            return Err(Error::invalid_argument("the deadline is more than ten years away"));
        }
        reason.iter().try_for_each(|reason| check_text("the reason", reason))?;
        self.commit_expecting_done(id, Change::Node { name, change, reason }).await
    }
}

fn find_nodes(state: &State, query: &NodeQuery) -> Page<NodeView, String> {
    let size = page_size(query.limit);
    let label = query.search.split_once('=');
    let matches = |node: &Node| {
        let is_found = match label {
            Some((key, value)) => node.spec.labels.get(key).is_some_and(|own| own == value),
            None => contains(&node.spec.name, &query.search),
        };
        is_found
            && query.state.is_none_or(|state| node.state() == state)
            && query.pool.as_ref().is_none_or(|pool| **pool == *node.spec.pool)
    };
    let nodes = state.nodes().starting_at(&query.from).filter(|node| matches(node));
    let nodes = Vec::from_iter(nodes.take(size + 1));
    let mut bytes = 0;
    let fitting = nodes.iter().take(size).take_while(|node| {
        bytes += node.spec.labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
        bytes <= LABEL_BYTES_IN_A_PAGE
    });
    Page::of(nodes.iter(), fitting.count(), |node| node.view(state), |node| node.spec.name.to_string())
}

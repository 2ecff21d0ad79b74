//! Nodes and events.

use allot_api::proto;
use allot_model::{Cursor, NodeState, contains};
use allot_state::{Node, State};

use super::{aside, deadline, page, page_size};
use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::server::Server;

/// Keeps a page of nodes with many labels a small message.
const LABEL_BYTES_IN_A_PAGE: usize = 1 << 20;

fn list(state: &State, request: &proto::ListNodesRequest) -> proto::ListNodesResponse {
    let only = NodeState::try_from(request.state()).ok();
    let label = request.search.split_once('=');
    let passes = |node: &Node| {
        let is_found = match label {
            Some((key, value)) => node.spec.labels.get(key).is_some_and(|own| own == value),
            None => contains(&node.spec.name, &request.search),
        };
        is_found
            && only.is_none_or(|state| node.state() == state)
            && request.pool.as_ref().is_none_or(|pool| **pool == *node.spec.pool)
    };
    let nodes = Vec::from_iter(
        state
            .nodes()
            .starting_at(&request.from)
            .filter(|node| passes(node))
            .take(page_size(request.limit) + 1),
    );
    let mut bytes = 0;
    let fitting = nodes.iter().take(page_size(request.limit)).take_while(|node| {
        bytes += node.spec.labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
        bytes <= LABEL_BYTES_IN_A_PAGE
    });
    let (nodes, next) = page(nodes.iter(), fitting.count());
    proto::ListNodesResponse {
        nodes: nodes.iter().map(|node| node.view(state).into()).collect(),
        next: next.map(|node| node.spec.name.to_string()),
    }
}

impl Server {
    pub(crate) async fn list_nodes(
        &self,
        caller: Caller,
        request: proto::ListNodesRequest,
    ) -> Result<proto::ListNodesResponse> {
        aside(move || list(&caller.state, &request)).await
    }

    pub(crate) async fn list_events(
        &self,
        caller: Caller,
        request: proto::ListEventsRequest,
    ) -> Result<proto::ListEventsResponse> {
        let job = request.job.map(|job| caller.job(job.try_into())).transpose()?.map(|job| job.id);
        let auth = caller.release_state();
        let read = |after, limit| {
            let expired = |_| Error::out_of_range("some events after that cursor are no longer kept");
            self.events.read(after, job, limit).map_err(expired)
        };
        let mut states = self.states.clone();
        states.mark_unchanged();
        let mut page = read(request.after.map(Cursor::from), page_size(request.limit))?;
        if page.events.is_empty() && request.wait_ms > 0 {
            let deadline = deadline(request.wait_ms);
            let mut after = page.cursor;
            let waiting = async {
                while self.hold(&mut states, deadline).await {
                    match read(Some(after), 1) {
                        Ok(next) if next.events.is_empty() => after = next.cursor,
                        _ => break,
                    }
                }
            };
            self.idly(&auth, waiting).await?;
            page = read(Some(after), page_size(request.limit))?;
        }
        let events = page.events.into_iter().map(Into::into).collect();
        Ok(proto::ListEventsResponse { events, cursor: Some(page.cursor.into()) })
    }
}

//! Remembers which server has each node's stream.

use std::collections::HashMap;
use std::sync::Arc;

use allot_model::NodeId;
use allot_raft::ServerId;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

/// Nodes come and go, so the routes are dropped when there are this many. Each costs one call to find again.
const MOST_ROUTES: usize = 16_384;

/// The outcome of one search for a node, which all the requests that need it share.
pub type Route = Arc<OnceCell<Option<ServerId>>>;

#[derive(Default)]
pub struct StepRoutes(Mutex<HashMap<NodeId, Route>>);

impl StepRoutes {
    pub fn to(&self, node: NodeId) -> Route {
        let mut routes = self.0.lock();
        if routes.len() >= MOST_ROUTES {
            routes.clear();
        }
        routes.entry(node).or_default().clone()
    }

    /// Forgets a route that has failed, unless a newer one has replaced it.
    pub fn forget(&self, node: NodeId, route: &Route) {
        let mut routes = self.0.lock();
        if routes.get(&node).is_some_and(|current| Arc::ptr_eq(current, route)) {
            routes.remove(&node);
        }
    }
}

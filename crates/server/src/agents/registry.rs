//! The sessions of the agents that are connected to this server.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use allot_api::proto::{OutputReply, OutputRequest};
use allot_model::NodeId;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use super::exits::Outbox;
use super::leases::Renewals;

const READS_QUEUED: usize = 64;
const READ_TIMEOUT: Duration = Duration::from_millis(1500);

pub(super) type OutputRead = (OutputRequest, oneshot::Sender<OutputReply>);

#[derive(Default)]
pub(crate) struct Sessions {
    open: Mutex<HashMap<NodeId, Handle>>,
    /// The nodes that have sent a heartbeat since the last report to the leader.
    heartbeats: Mutex<HashSet<NodeId>>,
    pub(super) renewals: Renewals,
    pub(super) exits: Outbox,
}

struct Handle {
    changed: Arc<Notify>,
    reads: mpsc::Sender<OutputRead>,
}

/// A session's entry in [`Sessions`]. Dropping it removes the entry.
pub(super) struct Registration<'a> {
    sessions: &'a Sessions,
    node: NodeId,
    pub(super) changed: Arc<Notify>,
}

impl Sessions {
    /// Replaces any earlier session of the node. That session ends, because its channel of reads closes.
    pub(super) fn register(&self, node: NodeId) -> (Registration<'_>, mpsc::Receiver<OutputRead>) {
        let changed = Arc::new(Notify::new());
        let (reads, queued) = mpsc::channel(READS_QUEUED);
        let mut open = self.open.lock();
        open.insert(node, Handle { changed: changed.clone(), reads });
        metrics::gauge!("allot_agent_streams").set(open.len() as f64);
        (Registration { sessions: self, node, changed }, queued)
    }

    pub(crate) fn count(&self) -> u32 {
        self.open.lock().len().try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn wake(&self, node: NodeId) {
        if let Some(handle) = self.open.lock().get(&node) {
            handle.changed.notify_one();
        }
    }

    pub(crate) fn note_heartbeat(&self, node: NodeId) {
        metrics::counter!("allot_heartbeats_total").increment(1);
        self.heartbeats.lock().insert(node);
    }

    pub(super) fn take_heartbeats(&self) -> HashSet<NodeId> {
        std::mem::take(&mut self.heartbeats.lock())
    }

    /// `None` if the node's stream is not here, or its agent does not answer in time.
    pub(crate) async fn read_output(&self, node: NodeId, request: OutputRequest) -> Option<OutputReply> {
        let (reply, answer) = oneshot::channel();
        self.open.lock().get(&node)?.reads.try_send((request, reply)).ok()?;
        tokio::time::timeout(READ_TIMEOUT, answer).await.ok()?.ok()
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let mut open = self.sessions.open.lock();
        if open.get(&self.node).is_some_and(|handle| Arc::ptr_eq(&handle.changed, &self.changed)) {
            open.remove(&self.node);
            metrics::gauge!("allot_agent_streams").set(open.len() as f64);
        }
    }
}

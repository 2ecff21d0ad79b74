//! The agents whose streams end at this server.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use allot_api::proto::{OutputReply, OutputRequest};
use allot_model::NodeId;
use tokio::sync::{Notify, mpsc, oneshot};

use super::exits::Outbox;
use super::leases::Renewals;

const READS_QUEUED: usize = 64;
const READ_TIMEOUT: Duration = Duration::from_millis(1500);

pub(super) type OutputRead = (OutputRequest, oneshot::Sender<OutputReply>);

#[derive(Default)]
pub(crate) struct Sessions {
    open: Mutex<HashMap<NodeId, Handle>>,
    /// Since the leader was last told.
    heard: Mutex<HashSet<NodeId>>,
    pub(super) renewals: Renewals,
    pub(super) exits: Outbox,
}

struct Handle {
    changed: Arc<Notify>,
    reads: mpsc::Sender<OutputRead>,
}

/// A session's end of its entry, which it removes when it is dropped.
pub(super) struct Registration<'a> {
    sessions: &'a Sessions,
    node: NodeId,
    pub(super) changed: Arc<Notify>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sessions {
    /// Displaces any earlier session of the node, whose channel of reads then closes.
    pub(super) fn register(&self, node: NodeId) -> (Registration<'_>, mpsc::Receiver<OutputRead>) {
        let changed = Arc::new(Notify::new());
        let (reads, queued) = mpsc::channel(READS_QUEUED);
        let mut open = lock(&self.open);
        open.insert(node, Handle { changed: changed.clone(), reads });
        metrics::gauge!("allot_agent_streams").set(open.len() as f64);
        (Registration { sessions: self, node, changed }, queued)
    }

    pub(crate) fn count(&self) -> u32 {
        lock(&self.open).len().try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn wake(&self, node: NodeId) {
        if let Some(handle) = lock(&self.open).get(&node) {
            handle.changed.notify_one();
        }
    }

    pub(crate) fn note_heartbeat(&self, node: NodeId) {
        metrics::counter!("allot_heartbeats_total").increment(1);
        lock(&self.heard).insert(node);
    }

    pub(super) fn take_heard(&self) -> HashSet<NodeId> {
        std::mem::take(&mut lock(&self.heard))
    }

    /// `None` if the node's stream is not here, or its agent does not answer in time.
    pub(crate) async fn read_output(&self, node: NodeId, request: OutputRequest) -> Option<OutputReply> {
        let (reply, answer) = oneshot::channel();
        lock(&self.open).get(&node)?.reads.try_send((request, reply)).ok()?;
        tokio::time::timeout(READ_TIMEOUT, answer).await.ok()?.ok()
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let mut open = lock(&self.sessions.open);
        if open.get(&self.node).is_some_and(|handle| Arc::ptr_eq(&handle.changed, &self.changed)) {
            open.remove(&self.node);
            metrics::gauge!("allot_agent_streams").set(open.len() as f64);
        }
    }
}

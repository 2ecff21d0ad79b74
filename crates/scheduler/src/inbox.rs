//! Exits on their way to the log. They pass through the allocator, so that they share an entry with its next plan.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use allot_model::NodeId;
use allot_state::Exit;
use tokio::sync::{Notify, oneshot};

/// With the largest plan, they stay well inside one command.
pub const EXITS_AT_ONCE: usize = 8192;

pub(crate) type Exits = Vec<(NodeId, Exit)>;

/// It needs no bound, since each server hands in one batch at a time.
#[derive(Default)]
pub(crate) struct Inbox {
    batches: Mutex<VecDeque<(Exits, oneshot::Sender<()>)>>,
    bell: Notify,
}

impl Inbox {
    /// Returns once they have been taken. If it is dropped before, so are they.
    pub(crate) async fn hand_in(&self, mut exits: Exits) {
        exits.truncate(EXITS_AT_ONCE);
        let (receipt, taken) = oneshot::channel();
        self.batches().push_back((exits, receipt));
        self.bell.notify_one();
        let _ = taken.await;
    }

    pub(crate) fn take(&self) -> Exits {
        let mut batches = self.batches();
        let mut exits = Vec::new();
        while let Some((batch, _)) =
            batches.pop_front_if(|(batch, _)| exits.len() + batch.len() <= EXITS_AT_ONCE)
        {
            exits.extend(batch);
        }
        exits
    }

    pub(crate) async fn has_some(&self) {
        while self.batches().is_empty() {
            self.bell.notified().await;
        }
    }

    fn batches(&self) -> MutexGuard<'_, VecDeque<(Exits, oneshot::Sender<()>)>> {
        let mut batches = self.batches.lock().unwrap_or_else(PoisonError::into_inner);
        batches.retain(|(_, receipt)| !receipt.is_closed());
        batches
    }
}

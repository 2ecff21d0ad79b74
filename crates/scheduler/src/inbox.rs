//! Exits that wait to be written to the log. They pass through the allocator, so that they share an entry
//! with its next plan.

use std::collections::VecDeque;

use allot_model::NodeId;
use allot_state::Exit;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, oneshot};

/// Exits of this total [weight](Exit::weight) and the largest plan together stay well inside one command.
pub const EXITS_AT_ONCE: usize = 8192;

pub(crate) type Exits = Vec<(NodeId, Exit)>;

/// The inbox needs no bound, since each server submits one batch at a time.
#[derive(Default)]
pub(crate) struct Inbox {
    batches: Mutex<VecDeque<(Exits, oneshot::Sender<()>)>>,
    notify: Notify,
}

impl Inbox {
    /// Returns once the allocator has taken the exits. If the future is dropped before that, the exits are
    /// discarded.
    pub(crate) async fn submit(&self, mut exits: Exits) {
        let mut total = 0;
        exits.retain(|(_, exit)| {
            total += exit.weight();
            total <= EXITS_AT_ONCE
        });
        let (receipt, taken) = oneshot::channel();
        self.batches().push_back((exits, receipt));
        self.notify.notify_one();
        let _ = taken.await;
    }

    pub(crate) fn take(&self) -> Exits {
        let mut batches = self.batches();
        let mut exits = Vec::new();
        let mut total = 0;
        while let Some((batch, _)) = batches.pop_front_if(|(batch, _)| {
            total += batch.iter().map(|(_, exit)| exit.weight()).sum::<usize>();
            total <= EXITS_AT_ONCE
        }) {
            exits.extend(batch);
        }
        exits
    }

    pub(crate) async fn wait_for_exits(&self) {
        while self.batches().is_empty() {
            self.notify.notified().await;
        }
    }

    fn batches(&self) -> MutexGuard<'_, VecDeque<(Exits, oneshot::Sender<()>)>> {
        let mut batches = self.batches.lock();
        batches.retain(|(_, receipt)| !receipt.is_closed());
        batches
    }
}

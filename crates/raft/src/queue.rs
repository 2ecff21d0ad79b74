//! The queue in which proposals wait to be batched. It uses no timer: a batch is sent as soon as a slot is
//! free, with every proposal that arrived while all the slots were taken.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::{Error, MAX_PROPOSAL_BYTES};

const BATCH_BYTES: usize = MAX_PROPOSAL_BYTES;
const BATCH_PROPOSALS: usize = 1024;
/// One batch is sent while the previous one is flushed. More slots would only make the batches smaller.
const BATCHES_IN_FLIGHT: usize = 2;

const BUDGET_BYTES: usize = 32 << 20;
/// Each proposal is charged at least this much, which bounds the number of proposals.
const MIN_COST_BYTES: usize = 2 << 10;

/// A proposal that a majority has flushed and the leader's state machine has applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Applied {
    /// The index of its entry, which it may share with other proposals.
    pub index: u64,
    pub reply: Bytes,
}

pub type Outcome = Result<Applied, Error>;

/// Bounds the memory of the proposals that are under way.
pub struct Budget(Arc<Semaphore>);

/// A proposal that has been charged to a budget. The bytes are returned when the last clone is dropped.
#[derive(Clone)]
pub struct Admitted {
    proposal: Bytes,
    permit: Arc<OwnedSemaphorePermit>,
}

impl Default for Budget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(BUDGET_BYTES)))
    }
}

impl Budget {
    pub fn admit(&self, proposal: Bytes) -> Result<Admitted, Error> {
        Error::check_size(proposal.len(), MAX_PROPOSAL_BYTES)?;
        let cost = proposal.len().max(MIN_COST_BYTES) as u32;
        let Ok(permit) = self.0.clone().try_acquire_many_owned(cost) else {
            metrics::counter!("allot_raft_proposals_refused_total").increment(1);
            return Err(Error::Busy);
        };
        // Copy the bytes, because a slice would keep its whole buffer alive while it is in the log's tail.
        // tonic's buffers are 8 KiB.
        Ok(Admitted { proposal: Bytes::copy_from_slice(&proposal), permit: Arc::new(permit) })
    }
}

struct Waiting {
    admitted: Admitted,
    outcome: oneshot::Sender<Outcome>,
}

/// The channel needs no bound of its own, since only admitted proposals enter it.
pub struct Queue(mpsc::UnboundedSender<Waiting>);

pub struct Batches {
    waiting: mpsc::UnboundedReceiver<Waiting>,
    /// A proposal that did not fit in the previous batch.
    overflow: Option<Waiting>,
    slots: Arc<Semaphore>,
}

pub struct ReadyBatch {
    pub proposals: Vec<Bytes>,
    pub callers: Callers,
    /// Dropping this lets another batch be sent.
    pub slot: OwnedSemaphorePermit,
}

/// The callers that wait for a batch. If this is dropped without an answer, they get [`Error::Unknown`].
pub struct Callers(Vec<(oneshot::Sender<Outcome>, Arc<OwnedSemaphorePermit>)>);

pub fn channel() -> (Queue, Batches) {
    let (queue, waiting) = mpsc::unbounded_channel();
    (Queue(queue), Batches { waiting, overflow: None, slots: Arc::new(Semaphore::new(BATCHES_IN_FLIGHT)) })
}

impl Queue {
    /// Queues the proposal at once, before the future is polled.
    pub fn push(&self, admitted: Admitted) -> impl Future<Output = Outcome> + use<> {
        let (outcome, answer) = oneshot::channel();
        let queued = self.0.send(Waiting { admitted, outcome }).map_err(|_| Error::Stopped);
        async move {
            queued?;
            answer.await.unwrap_or(Err(Error::Unknown))
        }
    }
}

impl Batches {
    pub async fn next(&mut self) -> Option<ReadyBatch> {
        let slot = self.slots.clone().acquire_owned().await.ok()?;
        let mut proposals = Vec::new();
        let mut callers = Vec::new();
        let mut bytes = 0;
        while proposals.len() < BATCH_PROPOSALS {
            let next = match self.overflow.take().or_else(|| self.waiting.try_recv().ok()) {
                Some(next) => next,
                None if proposals.is_empty() => self.waiting.recv().await?,
                None => break,
            };
            if next.outcome.is_closed() {
                continue;
            }
            bytes += next.admitted.proposal.len();
            if bytes > BATCH_BYTES {
                self.overflow = Some(next);
                break;
            }
            proposals.push(next.admitted.proposal);
            callers.push((next.outcome, next.admitted.permit));
        }
        Some(ReadyBatch { proposals, callers: Callers(callers), slot })
    }
}

impl Callers {
    pub fn answer(self, outcomes: impl IntoIterator<Item = Outcome>) {
        for ((caller, permit), outcome) in self.0.into_iter().zip(outcomes) {
            drop(permit);
            caller.send(outcome).ok();
        }
    }

    pub fn refuse(self, error: Error) {
        self.answer(std::iter::repeat(Err(error)));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn proposal(bytes: usize) -> Bytes {
        vec![0; bytes].into()
    }

    fn next_batch(batches: &mut Batches) -> Option<ReadyBatch> {
        tokio::task::unconstrained(batches.next()).now_or_never().flatten()
    }

    #[test]
    fn a_batch_is_sent_at_once_and_later_proposals_wait_for_a_slot() {
        let budget = Budget::default();
        let (queue, mut batches) = channel();
        let push = |bytes| queue.push(budget.admit(proposal(bytes)).unwrap());
        let _first = push(1);
        let first = next_batch(&mut batches).unwrap();
        let _second = push(1);
        let _in_flight = next_batch(&mut batches).unwrap();
        let _rest: Vec<_> = [1; BATCH_PROPOSALS + 5].into_iter().chain([BATCH_BYTES]).map(push).collect();
        assert!(next_batch(&mut batches).is_none(), "no slot is free");

        drop(first);
        let sizes: Vec<_> = std::iter::from_fn(|| Some(next_batch(&mut batches)?.proposals.len())).collect();
        assert_eq!(sizes, [BATCH_PROPOSALS, 5, 1]);
    }

    #[test]
    fn a_proposal_whose_caller_left_is_not_sent_and_a_lost_one_is_unknown() {
        let budget = Budget::default();
        let (queue, mut batches) = channel();
        drop(queue.push(budget.admit(proposal(1)).unwrap()));
        let waiting = queue.push(budget.admit(proposal(2)).unwrap());
        assert_eq!(next_batch(&mut batches).unwrap().proposals, [proposal(2)]);
        assert_eq!(waiting.now_or_never(), Some(Err(Error::Unknown)));
    }

    #[test]
    fn an_admitted_proposal_does_not_keep_its_buffer_alive() {
        let buffer = proposal(8 << 10);
        let admitted = Budget::default().admit(buffer.slice(..20)).unwrap();
        assert_eq!(admitted.proposal, buffer[..20]);
        assert!(buffer.is_unique());
    }

    #[test]
    fn admission_is_bounded_in_bytes_and_in_count() {
        let budget = Budget::default();
        for (size, fit) in [(MAX_PROPOSAL_BYTES, 32), (0, 16_384)] {
            let proposal = proposal(size);
            let admitted: Vec<_> = std::iter::from_fn(|| budget.admit(proposal.clone()).ok()).collect();
            assert_eq!(admitted.len(), fit);
            assert_eq!(budget.admit(proposal).err(), Some(Error::Busy));
        }
    }
}

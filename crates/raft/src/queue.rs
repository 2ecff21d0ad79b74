//! Where proposals wait to be batched. No timer is involved: a batch leaves as soon as a slot is free, with whatever
//! gathered while none was.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::{Applied, Error, MAX_PROPOSAL_BYTES};

const BATCH_BYTES: usize = MAX_PROPOSAL_BYTES;
const BATCH_PROPOSALS: usize = 1024;
/// One batch travels while the one before it is flushed. More would only make the batches smaller.
const BATCHES_IN_FLIGHT: usize = 2;

const BUDGET_BYTES: usize = 32 << 20;
/// The least that a proposal costs, which bounds their number.
const MIN_COST_BYTES: usize = 2 << 10;

pub type Outcome = Result<Applied, Error>;

/// Bounds the memory of the proposals that are under way.
pub struct Budget(Arc<Semaphore>);

/// A proposal that has been paid for. The room is given back when the last clone is dropped.
#[derive(Clone)]
pub struct Admitted {
    proposal: Bytes,
    room: Arc<OwnedSemaphorePermit>,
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
        let Ok(room) = self.0.clone().try_acquire_many_owned(cost) else {
            metrics::counter!("allot_raft_proposals_refused_total").increment(1);
            return Err(Error::Busy);
        };
        // A slice keeps its whole buffer alive for as long as the log's tail has it: 8 KiB, if it came through tonic.
        Ok(Admitted { proposal: Bytes::copy_from_slice(&proposal), room: Arc::new(room) })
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
    /// Did not fit in the previous batch.
    held_over: Option<Waiting>,
    slots: Arc<Semaphore>,
}

pub struct Departure {
    pub proposals: Vec<Bytes>,
    pub callers: Callers,
    /// Dropping it lets another batch leave.
    pub slot: OwnedSemaphorePermit,
}

/// Those who wait for a batch. Any that are dropped unanswered learn that the outcome is unknown.
pub struct Callers(Vec<(oneshot::Sender<Outcome>, Arc<OwnedSemaphorePermit>)>);

pub fn channel() -> (Queue, Batches) {
    let (queue, waiting) = mpsc::unbounded_channel();
    (Queue(queue), Batches { waiting, held_over: None, slots: Arc::new(Semaphore::new(BATCHES_IN_FLIGHT)) })
}

impl Queue {
    /// Takes the proposal's place in the queue at once, before the future is polled.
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
    pub async fn next(&mut self) -> Option<Departure> {
        let slot = self.slots.clone().acquire_owned().await.ok()?;
        let mut proposals = Vec::new();
        let mut callers = Vec::new();
        let mut bytes = 0;
        while proposals.len() < BATCH_PROPOSALS {
            let next = match self.held_over.take().or_else(|| self.waiting.try_recv().ok()) {
                Some(next) => next,
                None if proposals.is_empty() => self.waiting.recv().await?,
                None => break,
            };
            if next.outcome.is_closed() {
                continue;
            }
            bytes += next.admitted.proposal.len();
            if bytes > BATCH_BYTES {
                self.held_over = Some(next);
                break;
            }
            proposals.push(next.admitted.proposal);
            callers.push((next.outcome, next.admitted.room));
        }
        Some(Departure { proposals, callers: Callers(callers), slot })
    }
}

impl Callers {
    pub fn answer(self, outcomes: impl IntoIterator<Item = Outcome>) {
        for ((caller, room), outcome) in self.0.into_iter().zip(outcomes) {
            drop(room);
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

    fn depart(batches: &mut Batches) -> Option<Departure> {
        tokio::task::unconstrained(batches.next()).now_or_never().flatten()
    }

    #[test]
    fn a_batch_leaves_at_once_and_the_rest_gather_behind_it() {
        let budget = Budget::default();
        let (queue, mut batches) = channel();
        let push = |bytes| queue.push(budget.admit(proposal(bytes)).unwrap());
        let _first = push(1);
        let first = depart(&mut batches).unwrap();
        let _second = push(1);
        let _in_flight = depart(&mut batches).unwrap();
        let _rest: Vec<_> = [1; BATCH_PROPOSALS + 5].into_iter().chain([BATCH_BYTES]).map(push).collect();
        assert!(depart(&mut batches).is_none(), "no slot is free");

        drop(first);
        let sizes: Vec<_> = std::iter::from_fn(|| Some(depart(&mut batches)?.proposals.len())).collect();
        assert_eq!(sizes, [BATCH_PROPOSALS, 5, 1]);
    }

    #[test]
    fn a_proposal_whose_caller_left_is_not_sent_and_a_lost_one_is_unknown() {
        let budget = Budget::default();
        let (queue, mut batches) = channel();
        drop(queue.push(budget.admit(proposal(1)).unwrap()));
        let waiting = queue.push(budget.admit(proposal(2)).unwrap());
        assert_eq!(depart(&mut batches).unwrap().proposals, [proposal(2)]);
        assert_eq!(waiting.now_or_never(), Some(Err(Error::Unknown)));
    }

    #[test]
    fn an_admitted_proposal_lets_go_of_the_buffer_that_it_came_in() {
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

//! The step requests that wait for one agent's stream, or for its replies.

use std::collections::HashMap;
use std::sync::Arc;

use allot_api::proto::{StepReply, StepRequest};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

/// Other requests wait their turn in their callers, which have reserved memory for them.
const QUEUED: usize = 8;
/// This is half of what an agent takes, so that one user's steps cannot keep out another's.
const REQUESTS_PER_OWNER: usize = 2048;

pub struct AgentSteps {
    queue: mpsc::Sender<StepRequest>,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    last_id: u64,
    callers: HashMap<u64, oneshot::Sender<StepReply>>,
    by_owner: HashMap<u64, usize>,
}

/// A request's entry in [`Waiting`]. Dropping it removes the entry.
struct Entry<'a> {
    steps: &'a AgentSteps,
    id: u64,
    owner: u64,
}

impl AgentSteps {
    /// The session sends what the receiver gives. When it drops the receiver, every request fails.
    pub fn new() -> (Arc<Self>, mpsc::Receiver<StepRequest>) {
        let (queue, queued) = mpsc::channel(QUEUED);
        (Arc::new(Self { queue, waiting: Mutex::default() }), queued)
    }

    /// `owner` is the number of the user whose job it is. `None` if the session ends first.
    pub async fn ask(&self, owner: u64, request: StepRequest) -> Option<StepReply> {
        let (caller, reply) = oneshot::channel();
        let Some(entry) = self.enter(owner, caller) else {
            let message =
                format!("one user may have at most {REQUESTS_PER_OWNER} step requests open on a node");
            return Some(StepReply::failure(0, tonic::Code::Unavailable, message));
        };
        self.queue.send(StepRequest { id: entry.id, ..request }).await.ok()?;
        tokio::select! {
            biased;
            reply = reply => reply.ok(),
            () = self.queue.closed() => None,
        }
    }

    pub fn deliver(&self, reply: StepReply) {
        if let Some(caller) = self.waiting.lock().callers.remove(&reply.id) {
            let _ = caller.send(reply);
        }
    }

    fn enter(&self, owner: u64, caller: oneshot::Sender<StepReply>) -> Option<Entry<'_>> {
        let mut waiting = self.waiting.lock();
        let open = waiting.by_owner.entry(owner).or_default();
        if *open >= REQUESTS_PER_OWNER {
            return None;
        }
        *open += 1;
        waiting.last_id += 1;
        let id = waiting.last_id;
        waiting.callers.insert(id, caller);
        Some(Entry { steps: self, id, owner })
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        let mut waiting = self.steps.waiting.lock();
        waiting.callers.remove(&self.id);
        match waiting.by_owner.get_mut(&self.owner) {
            Some(open) if *open > 1 => *open -= 1,
            _ => _ = waiting.by_owner.remove(&self.owner),
        }
    }
}

#[cfg(test)]
mod tests {
    use allot_api::proto::step_reply::Outcome;
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn one_owner_cannot_keep_out_another_and_the_end_of_the_session_fails_every_request() {
        let (steps, queued) = AgentSteps::new();
        let ask = |owner| Box::pin(steps.ask(owner, StepRequest::default()));
        let mut flood = Vec::from_iter((0..REQUESTS_PER_OWNER).map(|_| ask(1)));
        assert!(flood.iter_mut().all(|request| request.now_or_never().is_none()));
        let refusal = ask(1).now_or_never().flatten().and_then(|reply| reply.outcome);
        assert!(matches!(refusal, Some(Outcome::Failure(_))));
        assert!(ask(2).now_or_never().is_none());

        drop(queued);
        assert!(flood.into_iter().all(|request| request.now_or_never() == Some(None)));
        let waiting = steps.waiting.lock();
        assert!(waiting.callers.is_empty() && waiting.by_owner.is_empty());
    }
}

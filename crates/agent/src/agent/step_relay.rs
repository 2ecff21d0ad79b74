//! Passes step requests from a server to the keeper, and the replies back. This module does no I/O.
//!
//! The agent takes a message from here only when it has nothing else to send, so steps delay no start, stop, lease or
//! heartbeat by more than one message. Every request may be repeated, so whatever exceeds a bound is answered with
//! UNAVAILABLE, and nothing here outlives a session.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use allot_api::proto::{StepReply, StepRequest};
use allot_model::AttemptId;
use bytes::Bytes;
use prost::Message;
use tokio::time::Instant;
use tonic::Code;

/// This is as many as the keeper lets wait.
const MAX_CALLS: usize = 8192;
/// The bound on the requests that wait here, and on the replies.
const MAX_BYTES: usize = 32 << 20;
const MAX_WAIT: Duration = Duration::from_secs(10);
/// How much longer than a request's own wait the keeper may take.
const KEEPER_TIMEOUT: Duration = Duration::from_secs(1);
/// How often [`StepRelay::expire`] is due.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// Keystrokes and control messages are smaller than this.
const SMALL_BYTES: usize = 4 << 10;
const NOT_STARTED: &str = "the attempt has not started yet";

#[derive(Default)]
pub struct StepRelay {
    /// The keeper sees ids of the agent's own, since a reply to an earlier session may still be on its way.
    last_id: u64,
    calls: HashMap<u64, Call>,
    /// The requests for attempts that are to start here, but have not gone to the keeper yet.
    early: BTreeMap<AttemptId, Vec<StepRequest>>,
    early_bytes: usize,
    requests: Lanes<StepRequest>,
    replies: Lanes<StepReply>,
}

struct Call {
    servers_id: u64,
    /// When the request's wait is over.
    until: Instant,
}

impl StepRelay {
    /// `is_early` tells whether an attempt has yet to start.
    pub fn receive(&mut self, mut request: StepRequest, now: Instant, is_early: impl Fn(AttemptId) -> bool) {
        let bytes = request.encoded_len();
        if self.calls.len() >= MAX_CALLS || self.requests.bytes + self.early_bytes + bytes > MAX_BYTES {
            return self.refuse(request.id, "the node is busy with other steps");
        }
        self.last_id += 1;
        let until = now + Duration::from_millis(request.wait_ms.into()).min(MAX_WAIT);
        self.calls.insert(self.last_id, Call { servers_id: request.id, until });
        request.id = self.last_id;
        match request.attempt.map(AttemptId::from).filter(|id| is_early(*id)) {
            // A download of inputs may take hours, so the requests that wait for one must not use up all the room.
            Some(_) if self.early_bytes + early_cost(&request) > MAX_BYTES / 4 => {
                self.fail(request.id, NOT_STARTED)
            }
            Some(id) => {
                self.early_bytes += early_cost(&request);
                self.early.entry(id).or_default().push(request);
            }
            None => self.requests.push(request),
        }
    }

    /// Queues the requests whose attempts have gone to the keeper, or never will.
    pub fn release_early(&mut self, is_early: impl Fn(AttemptId) -> bool) {
        for request in self.early.extract_if(.., |id, _| !is_early(*id)).flat_map(|(_, requests)| requests) {
            self.early_bytes -= early_cost(&request);
            self.requests.push(request);
        }
    }

    /// Returns the next encoded request for the keeper.
    pub fn next_request(&mut self) -> Option<Bytes> {
        loop {
            let mut request = self.requests.pop()?;
            let Some(call) = self.calls.get(&request.id) else { continue };
            request.wait_ms = call.until.saturating_duration_since(Instant::now()).as_millis() as u32;
            return Some(request.encode_to_vec().into());
        }
    }

    pub fn keeper_replied(&mut self, encoded: Bytes) {
        let Ok(reply) = StepReply::decode(encoded) else { return };
        let Some(call) = self.calls.remove(&reply.id) else { return };
        let bytes = reply.encoded_len();
        if bytes >= SMALL_BYTES && self.replies.bytes + bytes > MAX_BYTES {
            return self.refuse(call.servers_id, "the node's connection to its server is congested");
        }
        self.queue_reply(StepReply { id: call.servers_id, ..reply });
    }

    pub fn has_replies(&self) -> bool {
        self.replies.len() > 0
    }

    pub fn next_reply(&mut self) -> Option<StepReply> {
        self.replies.pop()
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Answers the requests that have waited for too long.
    pub fn expire(&mut self, now: Instant) {
        let mut late = Vec::new();
        self.early.retain(|_, requests| {
            late.extend(
                requests.extract_if(.., |it| self.calls.get(&it.id).is_none_or(|it| it.until <= now)),
            );
            !requests.is_empty()
        });
        for request in late {
            self.early_bytes -= early_cost(&request);
            self.fail(request.id, NOT_STARTED);
        }
        for (_, call) in Vec::from_iter(self.calls.extract_if(|_, call| call.until + KEEPER_TIMEOUT <= now)) {
            self.refuse(call.servers_id, "the node's keeper does not answer");
        }
        // A keeper that hangs takes no request, so those that have been answered must not pile up.
        self.requests.retain(|request| self.calls.contains_key(&request.id));
    }

    /// The keeper answers nothing that it was sent over an earlier connection.
    pub fn keeper_lost(&mut self) {
        for (_, call) in std::mem::take(&mut self.calls) {
            self.refuse(call.servers_id, "the node's agent has lost its keeper");
        }
        *self = Self { last_id: self.last_id, replies: std::mem::take(&mut self.replies), ..Self::default() };
    }

    pub fn session_ended(&mut self) {
        *self = Self { last_id: self.last_id, ..Self::default() };
    }

    pub fn refuse(&mut self, servers_id: u64, why: &str) {
        self.queue_reply(StepReply::failure(servers_id, Code::Unavailable, why));
    }

    fn fail(&mut self, id: u64, why: &str) {
        if let Some(call) = self.calls.remove(&id) {
            self.refuse(call.servers_id, why);
        }
    }

    /// A server that asks without ever reading gets no more replies, and its requests time out.
    fn queue_reply(&mut self, reply: StepReply) {
        if self.replies.len() < 2 * MAX_CALLS {
            self.replies.push(reply);
        }
    }
}

/// Small requests count for more than their size, so that a share of the bytes is the same share of the calls.
fn early_cost(request: &StepRequest) -> usize {
    request.encoded_len().max(MAX_BYTES / MAX_CALLS)
}

/// A queue in which small and large messages take turns, so that a terminal stays responsive beside a bulk transfer.
#[derive(Default)]
struct Lanes<T> {
    lanes: [VecDeque<T>; 2],
    turn: usize,
    bytes: usize,
}

impl<T: Message> Lanes<T> {
    fn len(&self) -> usize {
        self.lanes.iter().map(VecDeque::len).sum()
    }

    fn push(&mut self, message: T) {
        let bytes = message.encoded_len();
        self.bytes += bytes;
        self.lanes[usize::from(bytes >= SMALL_BYTES)].push_back(message);
    }

    fn pop(&mut self) -> Option<T> {
        let lane = if self.lanes[self.turn].is_empty() { 1 - self.turn } else { self.turn };
        let message = self.lanes[lane].pop_front()?;
        self.turn = 1 - lane;
        self.bytes -= message.encoded_len();
        Some(message)
    }

    fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.lanes.iter_mut().for_each(|lane| lane.retain(&keep));
        self.bytes = self.lanes.iter().flatten().map(Message::encoded_len).sum();
    }
}

#[cfg(test)]
mod tests {
    use allot_api::proto::{self, step_reply, step_request};

    use super::*;

    fn write(id: u64, bytes: usize) -> StepRequest {
        let write = proto::StepWrite { data: vec![0; bytes].into(), ..Default::default() };
        let operation = Some(step_request::Operation::Write(write));
        StepRequest { id, attempt: Some(Default::default()), wait_ms: 5000, operation, ..Default::default() }
    }

    /// Answers the next request as the keeper would, with this much output.
    fn answer(relay: &mut StepRelay, bytes: usize) -> Bytes {
        let id = StepRequest::decode(relay.next_request().unwrap()).unwrap().id;
        let stdout = Some(proto::Output { data: vec![0; bytes].into(), ..Default::default() });
        let output = proto::StepOutput { stdout, ..Default::default() };
        StepReply { id, outcome: Some(step_reply::Outcome::Output(output)) }.encode_to_vec().into()
    }

    /// The id of each reply, and whether it is a failure.
    fn replies(relay: &mut StepRelay) -> Vec<(u64, bool)> {
        let summary = |it: StepReply| (it.id, matches!(it.outcome, Some(step_reply::Outcome::Failure(_))));
        std::iter::from_fn(|| relay.next_reply()).map(summary).collect()
    }

    #[test]
    fn a_reply_to_an_earlier_session_is_not_taken_for_one_of_the_next() {
        let mut relay = StepRelay::default();
        relay.receive(write(1, 0), Instant::now(), |_| false);
        let stale = answer(&mut relay, 0);
        relay.session_ended();
        relay.receive(write(1, 0), Instant::now(), |_| false);
        relay.keeper_replied(stale);
        assert_eq!(replies(&mut relay), []);
        relay.keeper_lost();
        assert_eq!((replies(&mut relay), relay.next_request()), (vec![(1, true)], None));
    }

    #[test]
    fn a_request_waits_for_its_attempt_and_for_the_keeper_but_not_for_ever() {
        let (mut relay, now) = (StepRelay::default(), Instant::now());
        relay.receive(write(1, 9), now, |_| true);
        relay.receive(write(2, 9), now + Duration::from_secs(1), |_| true);
        relay.expire(now + Duration::from_secs(5));
        assert_eq!((replies(&mut relay), relay.next_request()), (vec![(1, true)], None));
        relay.release_early(|_| false);
        let late = answer(&mut relay, 0);
        relay.expire(now + Duration::from_secs(7));
        relay.keeper_replied(late);
        assert_eq!((replies(&mut relay), relay.early_bytes), (vec![(2, true)], 0));
    }

    #[test]
    fn requests_for_attempts_that_have_not_started_leave_room_for_the_others() {
        let mut relay = StepRelay::default();
        (0..MAX_CALLS as u64).for_each(|id| relay.receive(write(id, 0), Instant::now(), |_| true));
        assert_eq!(replies(&mut relay).len(), MAX_CALLS * 3 / 4);
        relay.receive(write(0, 0), Instant::now(), |_| false);
        assert!(relay.next_request().is_some());
    }

    #[test]
    fn a_slow_keeper_or_server_grows_no_queue_and_small_messages_pass_large_ones() {
        const LARGE: usize = 512 << 10;
        let mut relay = StepRelay::default();
        (1..=100).for_each(|id| relay.receive(write(id, LARGE), Instant::now(), |_| false));
        assert_eq!(replies(&mut relay), Vec::from_iter((64..=100).map(|id| (id, true))));
        relay.receive(write(101, 1), Instant::now(), |_| false);
        assert!(relay.next_request().unwrap().len() < SMALL_BYTES);

        for _ in 0..63 {
            let reply = answer(&mut relay, 2 * LARGE);
            relay.keeper_replied(reply);
            assert!(relay.replies.bytes <= MAX_BYTES);
        }
        assert_eq!(replies(&mut relay).iter().filter(|(_, failed)| *failed).count(), 63 - 31);
    }
}

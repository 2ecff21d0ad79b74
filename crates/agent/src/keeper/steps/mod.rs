//! The steps of all attempts: further processes, connections to ports, and first processes that have a client.
//!
//! A step's bytes are buffered here, and requests name them by offset, so a client loses nothing when the agent or a
//! server restarts. A step stays until its client closes it or falls silent, which may be after its attempt has ended.

mod budget;
mod input;
mod listeners;
mod output;
mod polled;
mod requests;
mod step;
mod streams;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Instant;

use allot_api::proto::{FIRST_PROCESS, StepReply};
use allot_model::{AttemptId, End};
use rustix::process::Signal;

use self::budget::{Budget, Finished};
pub use self::listeners::{connect, listeners};
pub use self::output::Output;
pub use self::polled::{Polled, Waker};
pub use self::requests::{Refusal, signal_of, size_of_terminal};
use self::step::Wait;
pub use self::step::{HANG_UP_GRACE, Role, Step};
pub use self::streams::{Streams, pipe};
use crate::tag::Tag;

/// A step's name, which its client chooses.
pub type StepId = [u8; 16];
/// A step's token in the poll.
type Token = u64;

/// The poll's tokens in this range are those of steps.
pub const TOKENS: std::ops::Range<u64> = 16..1 << 60;
/// A client has gone once it has been silent for this many seconds.
const CLIENT_TIMEOUT_SECS: u32 = 60;
const SCRATCH_BYTES: usize = 64 << 10;

pub struct Steps {
    poll: Rc<OwnedFd>,
    steps: HashMap<Token, Step>,
    /// A step that has been closed leaves this at once, although its process may take a while to die.
    names: BTreeMap<(AttemptId, StepId), Token>,
    pids: HashMap<i32, Token>,
    next_token: Token,
    pub budget: Budget,
    pub finished: Finished,
    /// The steps for which something has happened.
    due: BTreeSet<Token>,
    timers: BTreeSet<(Instant, Token)>,
    /// The steps whose output waits for room in the connection to the agent, in the order of their turns.
    starved: VecDeque<Token>,
    is_starved: HashSet<Token>,
    /// How many more bytes of output the connection to the agent takes.
    pub room: usize,
    /// Whether clients can reach this node.
    pub is_reachable: bool,
    pub replies: Vec<StepReply>,
    /// The output of first processes' terminals, for their attempts' logs.
    pub logged: Vec<(Tag, Vec<u8>)>,
    scratch: Vec<u8>,
}

impl Steps {
    pub fn new(poll: Rc<OwnedFd>) -> Self {
        Self {
            poll,
            steps: HashMap::new(),
            names: BTreeMap::new(),
            pids: HashMap::new(),
            next_token: TOKENS.start,
            budget: Budget::default(),
            finished: Finished::default(),
            due: BTreeSet::new(),
            timers: BTreeSet::new(),
            starved: VecDeque::new(),
            is_starved: HashSet::new(),
            room: 0,
            is_reachable: false,
            replies: Vec::new(),
            logged: Vec::new(),
            scratch: vec![0; SCRATCH_BYTES],
        }
    }

    /// Returns the waker for the streams of a new step.
    pub fn new_waker(&mut self) -> Waker {
        self.next_token += 1;
        Waker { poll: self.poll.clone(), token: self.next_token }
    }

    pub fn insert(&mut self, Waker { token, .. }: Waker, step: Step) {
        self.budget.add_step(&step.user);
        self.names.insert((step.attempt, step.id), token);
        self.pids.extend(step.pid.map(|pid| (pid.as_raw_pid(), token)));
        self.steps.insert(token, step);
        self.due.insert(token);
    }

    /// Whether the step exists, or has existed.
    pub fn knows(&self, attempt: AttemptId, id: StepId) -> bool {
        self.names.contains_key(&(attempt, id)) || self.finished.contains(attempt, id)
    }

    fn tokens_of(&self, attempt: AttemptId) -> Vec<Token> {
        self.names.range((attempt, [0; 16])..=(attempt, [u8::MAX; 16])).map(|(_, token)| *token).collect()
    }

    pub fn of(&self, attempt: AttemptId) -> impl Iterator<Item = &Step> {
        self.tokens_of(attempt).into_iter().filter_map(|token| self.steps.get(&token))
    }

    /// Whether this child of the keeper leads a step other than a first process.
    pub fn has_process(&self, pid: i32) -> bool {
        self.pids.get(&pid).and_then(|token| self.steps.get(token)).is_some_and(|it| it.role == Role::Process)
    }

    pub fn wake(&mut self, token: Token) {
        self.due.insert(token);
    }

    pub fn reaped(&mut self, pid: i32, end: End, with_attempt: impl FnOnce() -> bool) {
        let Some(token) = self.pids.remove(&pid) else { return };
        match self.steps.get_mut(&token) {
            Some(step) if step.role == Role::First => step.pid = None,
            Some(step) => step.exited(end, with_attempt()),
            None => {}
        }
        self.wake(token);
    }

    /// Adds the rest of the first process's terminal to [`Self::logged`]. Call this when the attempt is gone.
    pub fn drain_first(&mut self, attempt: AttemptId) {
        let step = self.names.get(&(attempt, FIRST_PROCESS)).and_then(|token| self.steps.get_mut(token));
        let Some(step) = step else { return };
        step.streams.output[0].seal();
        self.logged.push((step.tag, step.streams.output[0].pump(&mut self.scratch, usize::MAX).to_vec()));
    }

    /// Whether the first process has consumed input, and has a client that is yet to hear of that.
    pub fn has_unreported_input(&mut self, attempt: AttemptId) -> bool {
        let Some(&token) = self.names.get(&(attempt, FIRST_PROCESS)) else { return false };
        let Some(step) = self.steps.get_mut(&token) else { return false };
        let before = step.streams.input.state();
        let is_unreported = step.streams.input.has_unreported_use();
        self.due.extend((step.streams.input.state() != before).then_some(token));
        is_unreported && self.is_reachable && step.silence < CLIENT_TIMEOUT_SECS
    }

    pub fn attempt_ended(&mut self, attempt: AttemptId, end: End) {
        for token in self.tokens_of(attempt) {
            // A connection ends by itself, after the last bytes that were sent.
            let Some(step) = self.steps.get_mut(&token).filter(|it| it.role != Role::Connection) else {
                continue;
            };
            if let Some(pid) = step.pid {
                self.pids.remove(&pid.as_raw_pid());
            }
            step.exited(end, step.role != Role::First);
            step.streams.output.iter_mut().for_each(Output::seal);
            // The client has the full time to fetch the rest.
            step.silence = 0;
            self.wake(token);
        }
    }

    /// The agent that sent the waiting requests has gone.
    pub fn disconnected(&mut self) {
        self.is_reachable = false;
        self.replies.clear();
        self.steps.values_mut().for_each(|step| step.waiting.clear());
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        if !self.due.is_empty() || (self.room > 0 && !self.starved.is_empty()) {
            return Some(Instant::now());
        }
        self.timers.first().map(|(at, _)| *at)
    }

    /// Moves bytes, and answers the requests that can be answered.
    pub fn advance(&mut self, now: Instant) {
        while self.timers.first().is_some_and(|(at, _)| *at <= now) {
            self.due.extend(self.timers.pop_first().map(|(_, token)| token));
        }
        while self.room > 0
            && let Some(token) = self.starved.pop_front()
        {
            self.is_starved.remove(&token);
            self.serve(token, now);
        }
        while let Some(token) = self.due.pop_first() {
            self.serve(token, now);
        }
    }

    fn serve(&mut self, token: Token, now: Instant) {
        let Some(step) = self.steps.get_mut(&token) else { return };
        let capacity = self.budget.capacity(&step.user);
        let tag = step.tag;
        step.pump(&mut self.scratch, capacity, now, |bytes| self.logged.push((tag, bytes.to_vec())));
        for waiting in std::mem::take(&mut step.waiting) {
            let is_late = now >= waiting.until;
            let is_ready = step.is_ready(waiting.wait, capacity);
            let bytes = match waiting.wait {
                Wait::Output(wanted) => wanted.min(step.unacknowledged()),
                Wait::Room | Wait::Consumed(_) => 0,
            };
            let is_starved = bytes > 0 && self.room == 0;
            if is_starved && self.is_starved.insert(token) {
                self.starved.push_back(token);
            }
            if is_late || (is_ready && !is_starved) {
                let outcome = step.answer(if is_starved { Wait::Output(0) } else { waiting.wait });
                self.replies.push(StepReply { id: waiting.request, outcome: Some(outcome) });
                self.room = self.room.saturating_sub(bytes);
            } else {
                step.waiting.push(waiting);
            }
        }
        let buffered = step.streams.buffered();
        self.budget.replace_bytes(&step.user, std::mem::replace(&mut step.counted, buffered), buffered);
        let wake_at = step.next_deadline(now);
        if let Some(old) = std::mem::replace(&mut step.wake_at, wake_at) {
            self.timers.remove(&(old, token));
        }
        self.timers.extend(wake_at.map(|at| (at, token)));
    }

    /// Call this once a second. It gives up on silent clients, and kills the steps that outlive their SIGHUP.
    pub fn check(&mut self, now: Instant) {
        self.finished.expire(now);
        for token in Vec::from_iter(self.steps.keys().copied()) {
            let Some(step) = self.steps.get_mut(&token) else { continue };
            step.streams.input.measure();
            step.streams.input.shrink();
            step.streams.output.iter_mut().for_each(Output::shrink);
            step.silence = step.silence.saturating_add(self.is_reachable.into());
            match step.hung_up_at.filter(|_| step.role == Role::Process) {
                Some(at) if now >= at + HANG_UP_GRACE => {
                    step.signal(Signal::KILL);
                    self.remove(token);
                }
                None if step.silence >= CLIENT_TIMEOUT_SECS => self.close(token, now),
                _ => {}
            }
        }
    }

    /// The first processes that still run, and whose clients have gone.
    pub fn deserted(&self) -> impl Iterator<Item = &Step> {
        let first = self.steps.values().filter(|step| step.role == Role::First && !step.has_exited());
        first.filter(|step| step.silence >= CLIENT_TIMEOUT_SECS || step.hung_up_at.is_some())
    }

    fn close(&mut self, token: Token, now: Instant) {
        let Some(step) = self.steps.get_mut(&token) else { return };
        step.silence = step.silence.max(CLIENT_TIMEOUT_SECS);
        self.due.insert(token);
        if step.role == Role::First && !step.has_exited() {
            if step.streams.is_terminal && step.hung_up_at.is_none() {
                step.hang_up(now);
            }
            return;
        }
        self.names.remove(&(step.attempt, step.id));
        self.finished.insert(step.attempt, step.id, now);
        self.replies.extend(step.waiting.drain(..).map(|waiting| Refusal::no_step().reply(waiting.request)));
        if step.pid.is_some() { step.hang_up(now) } else { self.remove(token) }
    }

    fn remove(&mut self, token: Token) {
        let Some(mut step) = self.steps.remove(&token) else { return };
        if let Some(pid) = step.pid {
            self.pids.remove(&pid.as_raw_pid());
        }
        if let Some(at) = step.wake_at {
            self.timers.remove(&(at, token));
        }
        self.budget.remove_step(&step.user, step.counted);
        // This kills the process group, which must come before its input is closed.
        drop(step.kill_switch.take());
    }
}

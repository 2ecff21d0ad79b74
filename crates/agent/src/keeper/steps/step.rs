//! One step: its streams, its process, and the requests that wait for them.

use std::time::{Duration, Instant};

use allot_api::proto::step_reply::Outcome;
use allot_api::proto::{StepEnd, StepOutput};
use allot_model::{AttemptId, End};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::StepId;
use super::output::Output;
use super::streams::Streams;
use crate::keeper::kill_switch::KillSwitch;
use crate::keeper::spawn::{Start, StartError};
use crate::procfs;
use crate::tag::Tag;

/// The time from SIGHUP to SIGKILL, for a step whose client has gone.
pub const HANG_UP_GRACE: Duration = Duration::from_secs(5);
/// A background process may hold the pipes of a step that has exited, and may still be passing on its last lines. The
/// step ends once they have been silent for this long.
const PIPE_SILENCE: Duration = Duration::from_secs(1);
const TERMINAL_SILENCE: Duration = Duration::from_millis(100);
/// It ends after this long in any case, unless its client is behind.
const LONGEST_LINGER: Duration = Duration::from_secs(5);
const CUT_OFF: &str =
    "allot: a background process still has the command's output open, and what it prints from now is lost\n";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The attempt's first process. As a step it ends only with the attempt.
    First,
    Process,
    Connection,
}

pub struct Step {
    pub attempt: AttemptId,
    pub tag: Tag,
    pub id: StepId,
    pub user: String,
    pub role: Role,
    pub streams: Streams,
    /// The leader of the step's session, until it has been reaped.
    pub pid: Option<Pid>,
    pub start: Option<Start>,
    pub kill_switch: Option<KillSwitch>,
    exit: Option<Exit>,
    /// This is set once no more output can come.
    end: Option<StepEnd>,
    pub last_signal: u64,
    /// The seconds for which no request has come, although one could have.
    pub silence: u32,
    pub hung_up_at: Option<Instant>,
    pub waiting: Vec<Waiting>,
    /// What the table has recorded of this step: its buffered bytes, and its entry among the timers.
    pub counted: usize,
    pub wake_at: Option<Instant>,
}

struct Exit {
    end: StepEnd,
    at: Instant,
    last_output: Instant,
}

pub struct Waiting {
    pub request: u64,
    pub until: Instant,
    pub wait: Wait,
}

#[derive(Clone, Copy)]
pub enum Wait {
    /// For room for more input.
    Room,
    /// For the process to have read more than this.
    Consumed(u64),
    /// For output, of which this many bytes are wanted.
    Output(usize),
}

impl Step {
    pub fn new(attempt: AttemptId, tag: Tag, id: StepId, user: String, role: Role, streams: Streams) -> Self {
        Self {
            attempt,
            tag,
            id,
            user,
            role,
            streams,
            pid: None,
            start: None,
            kill_switch: None,
            exit: None,
            end: None,
            last_signal: 0,
            silence: 0,
            hung_up_at: None,
            waiting: Vec::new(),
            counted: 0,
            wake_at: None,
        }
    }

    pub fn has_exited(&self) -> bool {
        self.exit.is_some()
    }

    /// Signals the step's process group.
    pub fn signal(&self, signal: Signal) {
        // A process that has only just been created leads no group yet.
        let _ = self.pid.map(|pid| kill_process_group(pid, signal).or_else(|_| kill_process(pid, signal)));
    }

    /// Whether the step is a shell with job control that waits at its prompt. Such a shell ignores SIGTERM.
    pub fn is_at_prompt(&self) -> bool {
        self.pid.zip(self.streams.master()).is_some_and(|(pid, master)| {
            rustix::termios::tcgetpgrp(master) == Ok(pid) && procfs::ignores(pid.as_raw_pid(), Signal::TTOU)
        })
    }

    pub fn exited(&mut self, end: End, with_attempt: bool) {
        self.pid = None;
        // The poll would report a terminal that nothing has open again and again, while input waits for it.
        if self.streams.slave.take().is_some() {
            self.streams.input.close();
        }
        if let Some(error) = self.start.take().and_then(|start| start.failure()) {
            return self.could_not_start(error);
        }
        let now = Instant::now();
        let end = StepEnd { end: Some(end.into()), with_attempt };
        self.exit.get_or_insert(Exit { end, at: now, last_output: now });
    }

    pub fn could_not_start(&mut self, StartError { kind, explanation }: StartError) {
        let (stream, line_end) = if self.streams.is_terminal { (0, "\r\n") } else { (1, "\n") };
        self.streams.output[stream].append(format!("allot: {explanation}{line_end}").as_bytes());
        self.exited(End::CouldNotStart(kind), false);
    }

    /// A pipe of input stays open, so that the process cannot mistake the loss of its client for the end of its input.
    pub fn hang_up(&mut self, now: Instant) {
        self.hung_up_at.get_or_insert(now);
        if self.streams.is_terminal {
            self.streams.input.close();
            self.streams.output[0].close();
        }
        if let Some(pid) = self.pid.filter(|_| self.role == Role::Process && self.kill_switch.is_none()) {
            // This reaches the group safely even after its leader has been reaped.
            self.kill_switch = KillSwitch::new().ok().filter(|switch| switch.arm(pid.as_raw_pid()).is_ok());
        }
        self.signal(Signal::HUP);
        self.signal(Signal::CONT);
    }

    /// Moves bytes both ways. `log` gets the output that also belongs in the attempt's log.
    pub fn pump(&mut self, scratch: &mut [u8], capacity: usize, now: Instant, mut log: impl FnMut(&[u8])) {
        self.streams.input.pump();
        let is_cut_off = self.linger_ends_at().is_some_and(|at| now >= at);
        if is_cut_off {
            self.streams.output.iter_mut().for_each(Output::seal);
        }
        let is_discarded = self.hung_up_at.is_some() && self.role == Role::Process;
        let capacity = if is_discarded { usize::MAX } else { capacity };
        for output in &mut self.streams.output {
            let was_blocked = output.is_blocked;
            let new = output.pump(scratch, capacity);
            let has_new = !new.is_empty();
            if has_new && self.role == Role::First {
                log(new);
            }
            if is_discarded {
                output.acknowledge(u64::MAX);
            }
            match &mut self.exit {
                Some(exit) if was_blocked => (exit.at, exit.last_output) = (now, now),
                Some(exit) if has_new => exit.last_output = now,
                _ => {}
            }
        }
        if is_cut_off
            && !self.streams.is_terminal
            && self.exit.as_ref().is_some_and(|it| !it.end.with_attempt)
        {
            self.streams.output[1].append(CUT_OFF.as_bytes());
        }
        if self.end.is_none() && !self.streams.output.iter().any(Output::is_open) {
            self.conclude();
        }
    }

    /// Call this once the output has ended.
    fn conclude(&mut self) {
        if self.role == Role::Connection {
            // The other direction may still be in use.
            let end = End::Exited((self.streams.output[0].has_failed || self.streams.input.was_reset).into());
            self.end = Some(StepEnd { end: Some(end.into()), with_attempt: false });
        } else if let Some(exit) = &self.exit {
            self.end = Some(exit.end);
            if self.hung_up_at.is_none() || self.role == Role::First {
                self.streams.input.close();
                // What the step has left in the background runs on with the attempt.
                if let Some(kill_switch) = self.kill_switch.take() {
                    kill_switch.disarm();
                }
            }
        }
    }

    fn linger_ends_at(&self) -> Option<Instant> {
        let output = &self.streams.output;
        let is_waiting = output.iter().any(Output::is_open) && !output.iter().any(|it| it.is_blocked);
        let silence = if self.streams.is_terminal { TERMINAL_SILENCE } else { PIPE_SILENCE };
        let exit = self.exit.as_ref().filter(|_| is_waiting)?;
        Some((exit.last_output + silence).min(exit.at + LONGEST_LINGER))
    }

    /// Whether a request that waits for this can be answered.
    pub fn is_ready(&self, wait: Wait, capacity: usize) -> bool {
        let input = self.streams.input.state();
        match wait {
            Wait::Room => self.streams.input.buffered() < capacity,
            Wait::Consumed(bytes) => input.closed || input.consumed > bytes,
            Wait::Output(wanted) => wanted == 0 || self.end.is_some() || self.unacknowledged() > 0,
        }
    }

    pub fn unacknowledged(&self) -> usize {
        self.streams.output.iter().map(Output::buffered).sum()
    }

    pub fn answer(&self, wait: Wait) -> Outcome {
        let Wait::Output(wanted) = wait else { return Outcome::Input(self.streams.input.state()) };
        let [stdout, stderr] = &self.streams.output;
        // Neither stream can keep the other waiting.
        let stdout = stdout.peek(wanted - stderr.buffered().min(wanted / 2));
        let stderr = stderr.peek(wanted - stdout.data.len());
        let end = self.end.filter(|_| self.unacknowledged() <= wanted);
        Outcome::Output(StepOutput { stdout: Some(stdout), stderr: Some(stderr), end })
    }

    /// When the step needs attention although none of its descriptors is ready.
    pub fn next_deadline(&mut self, now: Instant) -> Option<Instant> {
        let is_watched = self.waiting.iter().any(|waiting| matches!(waiting.wait, Wait::Consumed(_)));
        let measure_at = is_watched.then(|| self.streams.input.next_interval()).flatten().map(|it| now + it);
        let timeouts = self.waiting.iter().map(|waiting| waiting.until);
        timeouts.chain(measure_at).chain(self.linger_ends_at()).min()
    }
}

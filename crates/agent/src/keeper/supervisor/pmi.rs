//! Gives a gang's member its PMI socket, and starts the program that serves it when the task first writes there.
//!
//! That program is not in the attempt's process tree. It gets no signal but SIGKILL, once the other processes are gone.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::Supervisor;
use crate::keeper::spawn::{Command, Start, StartError};
use crate::keeper::steps::{self, Output, Polled, Waker};
use crate::tag::Tag;

/// The poll's token for an attempt's PMI socket and helper is its tag with this bit.
pub const TOKEN_BIT: u64 = 1 << 63;

pub struct PmiSocket {
    /// The end that the first process and the steps inherit.
    pub task_end: OwnedFd,
    /// This is `None` once the helper has it, so that the task sees the helper's exit.
    helper_end: Option<Polled>,
    waker: Waker,
    helper: Option<Start>,
    stderr: Output,
}

impl PmiSocket {
    pub fn open(waker: Waker) -> io::Result<Self> {
        let (task_end, helper_end) = UnixStream::pair()?;
        // The helper must learn which process wrote first, and that is before the helper starts.
        rustix::net::sockopt::set_socket_passcred(&helper_end, true)?;
        let helper_end = Some(waker.reader(helper_end.into())?);
        Ok(Self { task_end: task_end.into(), helper_end, waker, helper: None, stderr: Output::default() })
    }
}

impl Supervisor {
    pub(super) fn pump_pmi(&mut self, tag: Tag) {
        let Some(attempt) = self.attempts.get_mut(&tag) else { return };
        let Some(pmi) = &mut attempt.pmi else { return };
        attempt.output[1].append(pmi.stderr.pump(&mut self.buffer, usize::MAX));
        pmi.stderr.acknowledge(u64::MAX);
        if let Some(socket) = pmi.helper_end.take()
            && let Err(error) = self.start_helper(tag, &socket)
        {
            self.explain_helper(tag, error);
        }
    }

    fn start_helper(&mut self, tag: Tag, socket: &Polled) -> Result<(), StartError> {
        let failed = |error| StartError::node("cannot make its streams", error);
        let Some(attempt) = self.attempts.get_mut(&tag) else { return Ok(()) };
        let Some((pmi, helper)) = attempt.pmi.as_mut().zip(attempt.spec.extras.pmi.take()) else {
            return Ok(());
        };
        rustix::io::ioctl_fionbio(socket, false).map_err(|error| failed(io::Error::from(error)))?;
        let stdout = File::create("/dev/null").map_err(failed)?;
        let (errors, stderr) = steps::pipe(attempt.spec.account.as_ref()).map_err(failed)?;
        pmi.stderr = Output::new(pmi.waker.reader(errors).map_err(failed)?);
        let env = attempt.spec.env.clone().into_iter().chain(helper.env).collect();
        let streams = [socket.as_fd(), stdout.as_fd(), stderr.as_fd()];
        let command = Command {
            arguments: &helper.command,
            env: &env,
            workdir: None,
            streams,
            is_terminal: false,
            pmi: None,
        };
        let start = self.spawn_within(tag, command, false)?;
        if let Some(pmi) = self.attempts.get_mut(&tag).and_then(|attempt| attempt.pmi.as_mut()) {
            pmi.helper = Some(start);
        }
        Ok(())
    }

    fn explain_helper(&mut self, tag: Tag, error: StartError) {
        if let Some(attempt) = self.attempts.get_mut(&tag) {
            let line = format!("allot: the PMI server did not start: {}\n", error.explanation);
            attempt.output[1].append(line.as_bytes());
        }
    }

    /// Call this for each of the attempt's processes that the keeper reaps.
    pub(super) fn note_helper_exit(&mut self, tag: Tag, pid: i32) {
        let Some(pmi) = self.attempts.get_mut(&tag).and_then(|attempt| attempt.pmi.as_mut()) else { return };
        let Some(helper) = pmi.helper.take_if(|helper| helper.process.pid == pid) else { return };
        pmi.stderr.seal();
        self.pump_pmi(tag);
        if let Some(error) = helper.failure() {
            self.explain_helper(tag, error);
        }
    }

    /// Returns whether the attempt still has a helper to wait for.
    pub(super) fn kill_helper(&self, tag: Tag) -> bool {
        let helper = self.attempts.get(&tag).and_then(|attempt| attempt.pmi.as_ref()?.helper.as_ref());
        let Some(pid) = helper.and_then(|helper| Pid::from_raw(helper.process.pid)) else { return false };
        let _ = kill_process_group(pid, Signal::KILL).or_else(|_| kill_process(pid, Signal::KILL));
        true
    }
}

//! The socket to the task, and the process that uses it.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg, sockopt};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::select;
use tokio::time::timeout;

/// MPICH's lines are at most a little over 1 KiB.
const MAX_LINE: usize = 16 << 10;

/// A line such as `cmd=put key=K value=V`.
pub struct Request(String);

impl Request {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn command(&self) -> &str {
        self.get("cmd").unwrap_or_default()
    }
}

pub struct Client {
    socket: UnixStream,
    buffer: Vec<u8>,
    /// Whether the lines belong to `mcmd=spawn`, the one request that has several.
    is_in_spawn: bool,
    /// The process that wrote last. Its script holds the socket too, so the socket does not show its exit.
    sender: Option<Pid>,
    /// The process of the present program. Before Linux 5.3 there is none.
    program: Option<AsyncFd<OwnedFd>>,
}

impl Client {
    pub fn new(socket: std::os::unix::net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        sockopt::set_socket_passcred(&socket, true)?;
        let socket = UnixStream::from_std(socket)?;
        Ok(Self { socket, buffer: Vec::new(), is_in_spawn: false, sender: None, program: None })
    }

    /// Returns `None` once the socket has closed. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Request>> {
        self.program = None;
        let request = self.next_of_program().await?;
        let process = self.sender.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        self.program = process.and_then(watch);
        Ok(request)
    }

    /// Returns `None` once the process that sent the request of [`Self::next`] has exited, too.
    pub async fn next_of_program(&mut self) -> Result<Option<Request>> {
        loop {
            while let Some(end) = self.buffer.iter().position(|byte| *byte == b'\n') {
                let line = String::from_utf8_lossy(&self.buffer[..end]).into_owned();
                // The script may have started its next program before the exit of the last one was seen.
                if line.starts_with("cmd=init ") && self.has_exited() {
                    return Ok(None);
                }
                self.buffer.drain(..=end);
                self.is_in_spawn |= line.starts_with("mcmd=spawn");
                if !self.is_in_spawn {
                    return Ok(Some(Request(line)));
                } else if line == "endcmd" {
                    self.is_in_spawn = false;
                    return Ok(Some(Request("cmd=spawn".into())));
                }
            }
            ensure!(self.buffer.len() <= MAX_LINE, "the task wrote something other than PMI to PMI_FD");
            let mut bytes = [0; 4096];
            let (length, sender) = select! {
                // What a process wrote before it exited is read first.
                biased;
                received = self.socket.async_io(Interest::READABLE, || receive(&self.socket, &mut bytes)) => received?,
                () = self.exited() => return Ok(None),
            };
            if length == 0 {
                return Ok(None);
            }
            self.sender = sender;
            self.buffer.extend(&bytes[..length]);
        }
    }

    pub async fn reply(&mut self, reply: &str) -> Result<()> {
        Ok(self.socket.write_all(format!("cmd={reply}\n").as_bytes()).await?)
    }

    pub async fn exited(&self) {
        match &self.program {
            Some(process) => drop(process.readable().await),
            None => std::future::pending().await,
        }
    }

    fn has_exited(&self) -> bool {
        let is_ready =
            |process| poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        self.program.as_ref().is_some_and(is_ready)
    }

    pub fn kill_sender(&self) {
        let _ = self.sender.map(|pid| kill_process(pid, Signal::KILL));
    }

    /// Kills the program unless it exits in time. It would otherwise wait for ever for a rank that has gone.
    pub async fn end_program(&mut self, delay: Duration) {
        if timeout(delay, self.exited()).await.is_err()
            && let Some(process) = &self.program
        {
            let _ = pidfd_send_signal(process, Signal::KILL);
            self.exited().await;
        }
    }
}

#[expect(unsafe_code, reason = "tokio has no safe way to wait for a pidfd")]
fn watch(process: OwnedFd) -> Option<AsyncFd<OwnedFd>> {
    // SAFETY: An `OwnedFd` stays open, and keeps its number, until it is dropped.
    unsafe { AsyncFd::register_with_interest(process, Interest::READABLE) }.ok()
}

fn receive(socket: &UnixStream, bytes: &mut [u8]) -> io::Result<(usize, Option<Pid>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let length = recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::DONTWAIT)?.bytes;
    let sender = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmCredentials(credentials) => Some(credentials.pid),
        _ => None,
    });
    Ok((length, sender))
}

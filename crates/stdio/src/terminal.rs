//! Joins the user's terminal to a remote one.

use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};

use allot_api::{StepControl, StepInput};
use allot_model::TerminalSize;
use rustix::stdio::{stderr, stdin, stdout};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::select;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

use crate::escape::{Escape, Escapes, HELP};
use crate::raw_mode::RawMode;
use crate::source::{is_readable, watch};
use crate::{Error, Input, Result, unless_ended};

const READ_BYTES: usize = 4096;
/// Keys wait in a queue of this many reads, so that an escape is still seen while the cluster does not answer.
const QUEUED_READS: usize = 1024;
const DEFAULT_SIZE: TerminalSize = TerminalSize { rows: 24, columns: 80 };

/// Returns the size of the user's window, or 24 by 80 if there is none.
pub fn window_size() -> TerminalSize {
    let sizes =
        [stdin(), stdout(), stderr()].into_iter().filter_map(|fd| rustix::termios::tcgetwinsize(fd).ok());
    let mut sizes = sizes.map(|size| TerminalSize { rows: size.ws_row, columns: size.ws_col });
    sizes.find(|size| size.rows > 0 && size.columns > 0).unwrap_or(DEFAULT_SIZE)
}

/// The local side of a session on a remote terminal. If standard input is a terminal, it is in raw mode until this
/// is dropped. The owner must catch SIGINT, SIGTERM and SIGHUP, and drop this on them.
pub struct Terminal {
    keyboard: Option<Keyboard>,
}

struct Keyboard {
    fd: AsyncFd<OwnedFd>,
    mode: RawMode,
}

impl Terminal {
    pub fn open() -> Result<Self> {
        let keyboard = io::stdin().is_terminal().then(Keyboard::open).transpose().map_err(Error::Terminal)?;
        Ok(Self { keyboard })
    }

    /// Sends input and window sizes to the step. It returns only if the user disconnects or their terminal has gone.
    pub async fn drive(&self, input: StepInput, control: &StepControl) -> Result<()> {
        select! {
            Err(error) = follow_window(control) => Err(error),
            left = self.send_input(input, control) => left,
        }
    }

    async fn send_input(&self, mut input: StepInput, control: &StepControl) -> Result<()> {
        if let Some(keyboard) = &self.keyboard {
            let (keys, queue) = mpsc::channel(QUEUED_READS);
            return select! {
                left = keyboard.read(keys) => left.map_err(Error::Terminal),
                Err(error) = keyboard.follow_job_control() => Err(Error::Terminal(error)),
                Err(error) = send_keys(queue, input) => Err(error),
            };
        }
        match Input::from_stdin()? {
            Some(piped) => piped.feed(vec![(input, control.clone())]).await?,
            None => _ = unless_ended(input.finish().await)?,
        }
        std::future::pending().await
    }
}

impl Keyboard {
    fn open() -> io::Result<Self> {
        Ok(Self { fd: watch(io::stdin().as_fd().try_clone_to_owned()?)?, mode: RawMode::enter()? })
    }

    async fn read(&self, queue: mpsc::Sender<Vec<u8>>) -> io::Result<()> {
        let mut escapes = Escapes::default();
        let mut buffer = [0; READ_BYTES];
        loop {
            let read = self.fd.async_io(Interest::READABLE, |fd| {
                if !is_readable(fd)? {
                    return Err(io::ErrorKind::WouldBlock.into());
                }
                Ok(rustix::io::retry_on_intr(|| rustix::io::read(fd, &mut buffer))?)
            });
            // A terminal that has been closed gives the end of the file, or EIO.
            let Ok(count @ 1..) = read.await else { return Ok(()) };
            let mut keys = Vec::new();
            for &byte in &buffer[..count] {
                match escapes.filter(byte, &mut keys) {
                    Some(Escape::Disconnect) => return Ok(()),
                    Some(Escape::Suspend) => self.mode.suspend()?,
                    Some(Escape::Help) => _ = io::stderr().write_all(HELP.as_bytes()),
                    None => {}
                }
            }
            if !keys.is_empty() {
                // The queue closes when the remote process has ended, and its output will say so.
                let _ = queue.send(keys).await;
            }
        }
    }

    async fn follow_job_control(&self) -> io::Result<()> {
        let mut stops = signal(SignalKind::from_raw(signal_hook::consts::SIGTSTP))?;
        let mut continues = continues()?;
        loop {
            select! {
                _ = stops.recv() => self.mode.suspend()?,
                _ = continues.recv() => self.mode.apply()?,
            }
        }
    }
}

fn continues() -> io::Result<Signal> {
    signal(SignalKind::from_raw(signal_hook::consts::SIGCONT))
}

async fn send_keys(mut queue: mpsc::Receiver<Vec<u8>>, mut input: StepInput) -> Result<()> {
    let mut reads = Vec::new();
    while queue.recv_many(&mut reads, QUEUED_READS).await > 0 {
        unless_ended(input.write(std::mem::take(&mut reads).concat().into()).await)?;
    }
    Ok(())
}

async fn follow_window(control: &StepControl) -> Result<()> {
    let mut changes = signal(SignalKind::window_change()).map_err(Error::Terminal)?;
    // A stopped program is not told of a change.
    let mut continues = continues().map_err(Error::Terminal)?;
    loop {
        // The first turn covers a change between the step's start and now.
        unless_ended(control.resize(window_size()).await)?;
        select! {
            _ = changes.recv() => {}
            _ = continues.recv() => {}
        }
    }
}

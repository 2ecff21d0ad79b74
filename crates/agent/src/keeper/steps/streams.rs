//! Makes the pipes, the pseudo-terminal or the socket between the keeper and a step.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::time::Duration;

use allot_model::TerminalSize;
use rustix::fs::{Mode, fchmod};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

use super::input::{Input, Kind};
use super::output::Output;
use super::polled::Waker;
use crate::account::Account;

/// The keeper's ends.
#[derive(Default)]
pub struct Streams {
    pub input: Input,
    pub output: [Output; 2],
    pub is_terminal: bool,
    /// A copy of the process's end of the terminal, until it exits. Without one, a process that redirects all its
    /// streams would be hung up.
    pub slave: Option<OwnedFd>,
}

/// Each constructor also returns the process's ends.
impl Streams {
    pub fn input_only(waker: &Waker, account: Option<&Account>) -> io::Result<(Self, OwnedFd)> {
        let (read_end, write_end) = pipe(account)?;
        let input = Input::new(Kind::Pipe(read_end.try_clone()?), waker.writer(write_end)?);
        Ok((Self { input, ..Self::default() }, read_end))
    }

    pub fn pipes(
        waker: &Waker,
        account: Option<&Account>,
        has_input: bool,
    ) -> io::Result<(Self, [OwnedFd; 3])> {
        let (streams, stdin) = if has_input {
            Self::input_only(waker, account)?
        } else {
            (Self::default(), File::open("/dev/null")?.into())
        };
        let ((first, stdout), (second, stderr)) = (pipe(account)?, pipe(account)?);
        let output = [Output::new(waker.reader(first)?), Output::new(waker.reader(second)?)];
        Ok((Self { output, ..streams }, [stdin, stdout, stderr]))
    }

    pub fn terminal(
        waker: &Waker,
        account: Option<&Account>,
        size: TerminalSize,
    ) -> io::Result<(Self, [OwnedFd; 3])> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        let slave = ioctl_tiocgptpeer(&master, flags)?;
        give_to(account, &slave);
        fchmod(&slave, Mode::RUSR | Mode::WUSR)?;
        // Otherwise a backspace would erase only one byte of a character.
        let mut modes = tcgetattr(&slave)?;
        modes.input_modes |= InputModes::IUTF8;
        tcsetattr(&slave, OptionalActions::Now, &modes)?;
        let duplex = Self::duplex(waker, Kind::Terminal, master)?;
        let streams = Self { is_terminal: true, slave: Some(slave.try_clone()?), ..duplex };
        streams.resize(size);
        Ok((streams, [slave.try_clone()?, slave.try_clone()?, slave]))
    }

    pub fn socket(waker: &Waker, socket: OwnedFd) -> io::Result<Self> {
        rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
        // Closing the socket then resets the connection, so that a lost client does not look like the end of a request.
        rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        Self::duplex(waker, Kind::Socket, socket)
    }

    fn duplex(waker: &Waker, kind: Kind, fd: OwnedFd) -> io::Result<Self> {
        let input = Input::new(kind, waker.writer(fd.try_clone()?)?);
        Ok(Self { input, output: [Output::new(waker.reader(fd)?), Output::default()], ..Self::default() })
    }

    /// The terminal's master, for as long as it is open.
    pub fn master(&self) -> Option<impl AsFd> {
        self.output[0].source().filter(|_| self.is_terminal)
    }

    /// The kernel tells the terminal's foreground processes.
    pub fn resize(&self, TerminalSize { rows, columns }: TerminalSize) {
        if let Some(master) = self.master() {
            let _ =
                tcsetwinsize(master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 });
        }
    }

    pub fn buffered(&self) -> usize {
        self.input.buffered() + self.output.iter().map(Output::buffered).sum::<usize>()
    }
}

/// Returns the end to read and the end to write.
pub fn pipe(account: Option<&Account>) -> io::Result<(OwnedFd, OwnedFd)> {
    let ends = pipe_with(PipeFlags::CLOEXEC)?;
    give_to(account, &ends.0);
    Ok(ends)
}

/// Without this, a process of the account could not open its own `/dev/stdout` or terminal.
fn give_to(account: Option<&Account>, stream: impl AsFd) {
    if let Some(Account { uid, gid, .. }) = account {
        let _ = fchown(stream, Some(*uid), Some(*gid));
    }
}

//! A command on a real pseudo-terminal, at which the test types.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;

use parking_lot::Mutex;
use pty_process::Size;
use pty_process::blocking::Pty;
use rustix::termios::{LocalModes, tcgetattr};

use super::{eventually, eventually_some};

/// Dropping it kills the command.
pub struct Terminal {
    pty: Pty,
    child: Child,
    /// What the command has printed since the last text that the test waited for.
    unseen: Arc<Mutex<Vec<u8>>>,
    modes_at_start: String,
}

impl Terminal {
    pub(super) fn spawn(command: Command) -> Self {
        let (pty, pts) = pty_process::blocking::open().unwrap();
        pty.resize(Size::new(24, 80)).unwrap();
        let modes_at_start = modes(&pty);
        let child = pty_process::blocking::Command::from(command).spawn(pts).unwrap();
        let unseen = Arc::<Mutex<Vec<u8>>>::default();
        let (mut screen, printed) = (File::from(pty.as_fd().try_clone_to_owned().unwrap()), unseen.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(read @ 1..) = screen.read(&mut buffer) {
                printed.lock().extend(&buffer[..read]);
            }
        });
        Self { pty, child, unseen, modes_at_start }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn press(&self, keys: &str) {
        (&self.pty).write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        self.pty.resize(Size::new(rows, columns)).unwrap();
    }

    /// Waits until `text` is printed, and returns what came between the last such text and this.
    #[track_caller]
    pub fn expect(&self, text: &str) -> String {
        eventually_some(&format!("the terminal shows {text:?}"), || {
            let mut unseen = self.unseen.lock();
            let at = unseen.windows(text.len()).position(|window| window == text.as_bytes())?;
            let seen: Vec<_> = unseen.drain(..at + text.len()).collect();
            Some(String::from_utf8_lossy(&seen[..at]).into_owned())
        })
    }

    #[track_caller]
    pub fn await_raw_mode(&self) {
        let cooked = LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        eventually("the terminal is raw", || !tcgetattr(&self.pty).unwrap().local_modes.intersects(cooked));
    }

    pub fn is_restored(&self) -> bool {
        modes(&self.pty) == self.modes_at_start
    }

    /// Waits for the command to end, and asserts that it has left the terminal as it found it.
    #[track_caller]
    pub fn finish(&mut self) -> ExitStatus {
        let status = eventually_some("the command on the terminal ends", || self.child.try_wait().unwrap());
        assert_eq!(modes(&self.pty), self.modes_at_start, "the terminal was not restored");
        status
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- the terminal\n{:?}", String::from_utf8_lossy(&self.unseen.lock()));
        }
    }
}

fn modes(pty: &Pty) -> String {
    format!("{:?}", tcgetattr(pty).unwrap())
}

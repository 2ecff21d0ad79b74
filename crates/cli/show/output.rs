//! Writes results to standard output, and everything else to standard error. A failed write never panics.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use indicatif::MultiProgress;

use serde::Serialize;

use super::values::printable;

/// The progress bars, which are hidden during every write.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Whether a task's output has left standard error in the middle of a line.
static MID_LINE: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long, global = true, help_heading = None)]
    pub json: bool,
}

impl Format {
    /// Reports what a command did: as `value` with --json, and otherwise as `message` on standard error.
    pub fn report(self, value: impl Serialize, message: impl Display) -> Result<()> {
        if self.json {
            return json(&value);
        }
        write_note(format!("{}\n", printable(&message.to_string())).as_bytes());
        Ok(())
    }

    /// Prints a command's result: as `value` with --json, and otherwise as `text`, exactly as it is.
    pub fn print(self, value: impl Serialize, text: impl Display) -> Result<()> {
        if self.json { json(&value) } else { write_stdout(text.to_string().as_bytes()) }
    }
}

/// The error for a standard output whose reader has gone.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct PipeClosed;

/// Writes a line to standard error.
macro_rules! note {
    ($($text:tt)+) => { $crate::show::write_note((format!($($text)+) + "\n").as_bytes()) };
}
pub(crate) use note;

/// Writes a line to standard output.
macro_rules! say {
    ($($text:tt)+) => { $crate::show::write_stdout((format!($($text)+) + "\n").as_bytes()) };
}
pub(crate) use say;

/// Prints an error with its causes, and never with a backtrace.
pub fn print_error(error: &anyhow::Error) {
    let lines: Vec<_> = format!("{error:#}").lines().map(printable).collect();
    note!("{} {}", console::style("error:").for_stderr().red().bold(), lines.join("\n"));
}

/// Prints the error and returns `None` if the cluster refused a call, so that a command with several targets
/// can continue with the others, as `kill` does. Any other error is returned.
pub fn unless_refused<T>(result: allot_api::Result<T>) -> Result<Option<T>> {
    if let Err(error @ allot_api::Error::Refused { .. }) = result {
        print_error(&error.into());
        return Ok(None);
    }
    Ok(Some(result?))
}

pub fn warn(warnings: impl IntoIterator<Item = impl Display>) {
    for warning in warnings {
        let warning = printable(&warning.to_string());
        note!("{} {warning}", console::style("warning:").for_stderr().yellow().bold());
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    say!("{}", serde_json::to_string_pretty(value)?)
}

pub fn write_stdout(bytes: &[u8]) -> Result<()> {
    match write(io::stdout(), bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(PipeClosed.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// Writes this program's own text to standard error, starting on a new line.
pub fn write_note(bytes: &[u8]) {
    if allot_stdio::is_raw() && io::stderr().is_terminal() {
        return write_stderr(
            format!("\n{}", String::from_utf8_lossy(bytes)).replace('\n', "\r\n").as_bytes(),
        );
    }
    if MID_LINE.load(Relaxed) {
        write_stderr(b"\n");
    }
    write_stderr(bytes);
}

pub fn write_stderr(bytes: &[u8]) {
    MID_LINE.store(!bytes.ends_with(b"\n"), Relaxed);
    // There is nowhere left to report a failure.
    let _ = write(io::stderr(), bytes);
}

fn write(mut stream: impl Write, bytes: &[u8]) -> io::Result<()> {
    let mut write = || stream.write_all(bytes).and_then(|()| stream.flush());
    if io::stderr().is_terminal() { BARS.suspend(write) } else { write() }
}

//! The signals that ask a command to stop.

use std::process::ExitCode;

use anyhow::{Context, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The code that a shell reports for a process that died writing to a closed pipe.
pub const PIPE_CLOSED_CODE: u8 = 128 + 13;

/// Catches the signals from the moment that it is created.
pub struct StopSignals(Vec<(SignalKind, Signal)>);

impl StopSignals {
    /// Catches SIGINT and SIGTERM.
    pub fn catch() -> Result<Self> {
        Self::of([SignalKind::interrupt(), SignalKind::terminate()])
    }

    /// Also catches SIGHUP, unless `nohup` has set it to be ignored.
    pub fn catch_with_hangup() -> Result<Self> {
        let hangup = (!ignores_hangup()).then(SignalKind::hangup);
        Self::of([SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup))
    }

    /// Also catches SIGQUIT, SIGUSR1 and SIGUSR2, for a command that passes its signals on to a remote process.
    pub fn catch_to_forward() -> Result<Self> {
        let mut signals = Self::catch_with_hangup()?;
        let others =
            Self::of([SignalKind::quit(), SignalKind::user_defined1(), SignalKind::user_defined2()])?;
        signals.0.extend(others.0);
        Ok(signals)
    }

    fn of(kinds: impl IntoIterator<Item = SignalKind>) -> Result<Self> {
        let signals = kinds.into_iter().map(|kind| Ok((kind, signal(kind).context("cannot catch signals")?)));
        signals.collect::<Result<_>>().map(Self)
    }

    /// Waits for a signal, and returns the exit code that a shell reports for a process which that signal
    /// killed.
    pub async fn next(&mut self) -> ExitCode {
        ExitCode::from(128 + self.next_number().await)
    }

    pub async fn next_number(&mut self) -> u8 {
        let arrivals = self.0.iter_mut().map(|(kind, signal)| {
            Box::pin(async move {
                signal.recv().await;
                kind.as_raw_value() as u8
            })
        });
        futures_util::future::select_all(arrivals).await.0
    }
}

fn ignores_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 != 0)
}

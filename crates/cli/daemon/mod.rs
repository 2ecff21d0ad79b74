//! The long-running parts and the provider that starts agents, with what they share: logging, stopping and default places.

mod agent;
mod kube;
mod provider;
mod server;
mod telemetry;

use std::path::PathBuf;

pub use agent::Agent;
use allot_model::file::{ParseError, Value};
use allot_model::{Invalid, Resource, parse_amount};
use anyhow::{Context, Result, ensure};
pub use kube::Kube;
pub use provider::{LocalNodes, Provider};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, Pid, PidfdFlags, Signal};
pub use server::Server;
use telemetry::Telemetry;
use tokio::sync::oneshot;

/// Ties a member of a development cluster to the `allot dev` that started it.
#[derive(clap::Args, Clone, Copy, Default)]
struct Tether {
    #[arg(long, hide = true)]
    dies_with: Option<i32>,
}

impl Tether {
    /// Has the kernel send `signal` when the parent dies, however it does.
    fn fasten(self, signal: Signal) -> Result<()> {
        if self.dies_with.is_some() {
            process::set_parent_process_death_signal(Some(signal))
                .context("cannot watch the parent process")?;
            ensure!(!self.is_cut(), "the process that started this one has gone");
        }
        Ok(())
    }

    fn is_cut(self) -> bool {
        self.dies_with.is_some_and(|parent| Pid::as_raw(process::getppid()) != parent)
    }
}

/// Resolves when the process has gone.
fn exit_of(pid: i32) -> Result<oneshot::Receiver<()>> {
    let process = process::pidfd_open(Pid::from_raw(pid).context("that is no process")?, PidfdFlags::empty());
    let process = process.context("the process to follow has gone")?;
    let (gone, exit) = oneshot::channel();
    std::thread::spawn(move || {
        let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], None));
        gone.send(())
    });
    Ok(exit)
}

fn directory(given: Option<PathBuf>, role: &str) -> Result<PathBuf> {
    let default = || Some(dirs::data_local_dir()?.join("allot").join(role));
    crate::files::absolute(
        &given.or_else(default).context("there is no home directory to keep data in; give --dir")?,
    )
}

fn parse_name(text: &str) -> Result<String, Invalid> {
    allot_model::check_identifier("the name", text).map(|()| text.to_owned())
}

fn parse_size(text: &str) -> Result<u64, Invalid> {
    match parse_amount(&Resource::Memory, text) {
        Ok(0) => Err(Invalid("the size is zero".into())),
        result => result.map_err(|Invalid(cause)| Invalid(cause.trim_start_matches("memory: ").into())),
    }
}

/// Reads a file's value with the parser of its flag.
fn like_flag<T>(parse: fn(&str) -> Result<T, Invalid>) -> impl Fn(Value) -> Result<T, ParseError> {
    move |value| parse(value.text()?).map_err(|error| value.error(format!("`{}`: {error}", value.key())))
}

/// A configuration file as shipped, with the settings that are commented out switched on.
#[cfg(test)]
fn uncommented(text: &str) -> String {
    let is_setting = |line: &&str| line.split_once(" = ").is_some_and(|(key, _)| !key.contains(' '));
    let lines = text.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line));
    lines.collect::<Vec<_>>().join("\n")
}

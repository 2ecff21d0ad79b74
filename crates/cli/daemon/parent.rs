//! Stops a daemon when the `allot dev` that started it has exited.

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, Pid, PidfdFlags, Signal};
use tokio::sync::oneshot;

#[derive(clap::Args, Clone, Copy)]
pub struct Parent {
    /// The id of the parent process, which this process must not outlive
    #[arg(long, hide = true)]
    dies_with: Option<i32>,
}

impl Parent {
    /// Asks the kernel to send `signal` to this process when the parent exits, even if the parent is killed.
    pub fn signal_on_exit(self, signal: Signal) -> Result<()> {
        if self.dies_with.is_some() {
            process::set_parent_process_death_signal(Some(signal))
                .context("cannot watch the parent process")?;
            ensure!(!self.has_exited(), "the process that started this one has gone");
        }
        Ok(())
    }

    pub fn has_exited(self) -> bool {
        self.dies_with.is_some_and(|parent| Pid::as_raw(process::getppid()) != parent)
    }
}

/// Returns a future that completes when the process `pid` exits. That process need not be the parent.
pub fn exit_of(pid: i32) -> Result<oneshot::Receiver<()>> {
    let process = process::pidfd_open(Pid::from_raw(pid).context("that is no process")?, PidfdFlags::empty());
    let process = process.context("the process to follow has gone")?;
    let (sender, exit) = oneshot::channel();
    std::thread::spawn(move || {
        let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], None));
        sender.send(())
    });
    Ok(exit)
}
